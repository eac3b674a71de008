"""The MXNet side of the comparison: gluon_noisy, nn.Dense, and the article's formulation."""

from __future__ import annotations

from typing import Any

from worker import Case, Work, serve

import gluon_noisy as gn

# isort: split
import mxnet as mx
from mxnet.gluon import nn


class ArticleFormulation(gn.Noisy):
    """Independent noise computed as the article does, mended just enough to hybridize."""

    def hybrid_forward(self, F: Any, x: Any, weight: Any, weight_sigma: Any, **bias: Any) -> Any:
        q, p = self.weight.shape
        noisy_weight = weight + F.random.normal(shape=(q, p)) * weight_sigma
        noisy_bias = bias["bias"] + F.random.normal(shape=(q,)) * bias["bias_sigma"]
        return F.FullyConnected(x, noisy_weight, noisy_bias, num_hidden=q)


def network(name: str, case: Case) -> nn.HybridSequential:
    """One layer inside a parent, which is how a model holds it."""
    options = {"in_units": case.inputs, "dtype": case.dtype, "flatten": not case.sequence}
    net = nn.HybridSequential()
    if name == "Dense":
        net.add(nn.Dense(case.outputs, **options))
    else:
        options.update(noisy_distribution=case.kind, per_sample=case.noise == "per_sample")
        net.add((ArticleFormulation if name == "article" else gn.Noisy)(case.outputs, **options))
    net.initialize()
    static = case.execution == "static"
    net.hybridize(case.execution != "imperative", static_alloc=static, static_shape=static)
    return gn.to_dense(net) if case.noise == "to_dense" else net


def prepare(name: str, case: Case) -> Work:
    net = network(name, case)
    if name == "ours" and case.noise in ("off", "held", "rows"):
        rows = case.rows if case.noise == "rows" else None
        mode = gn.no_noise(net) if case.noise == "off" else gn.hold_noise(net, rows=rows)
        mode.__enter__()
    x = mx.nd.random.normal(shape=(*case.batch_shape, case.inputs), dtype=case.dtype)
    upstream = mx.nd.ones((*case.batch_shape, case.outputs), dtype=case.dtype)
    x.attach_grad()

    def act() -> None:
        net(x).wait_to_read()

    def train() -> None:
        with mx.autograd.record():
            y = net(x)
        y.backward(upstream)
        mx.nd.waitall()

    def resample() -> None:
        gn.resample_noise(net)
        mx.nd.waitall()

    def resample_return() -> None:
        gn.resample_noise(net)

    def switch() -> None:
        with gn.no_noise(net):
            act()
        act()

    return {f.__name__: f for f in (act, train, resample, resample_return, switch)}[case.work]


if __name__ == "__main__":
    serve(prepare, mx.nd.waitall)

"""Train a noisy model, hybridize it, export its graph and load that again."""

import tempfile

from gluon_noisy import Noisy, export, hold_noise, no_noise, sigma_bar, try_gpu

# isort: split
import mxnet as mx  # after gluon_noisy, which Python 3.12 needs
from mxnet import autograd, gluon

mx.random.seed(0)
ctx = try_gpu()

net = gluon.nn.HybridSequential()
net.add(
    Noisy(32, activation="tanh", in_units=1, noisy_distribution="factorised"),
    Noisy(1, in_units=32, noisy_distribution="factorised"),
)
net.initialize(ctx=ctx)

x = mx.nd.linspace(-3, 3, 128, ctx=ctx).reshape((-1, 1))
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.02})
for step in range(601):
    with autograd.record():
        loss = (net(x) - x.sin()).square().mean()
    loss.backward()
    trainer.step(1)
    if step % 200 == 0:
        noise = ", ".join(f"{value:.3f}" for value in sigma_bar(net).values())
        print(f"step {step:3}: loss {loss.asscalar():.4f}, mean |sigma| by layer {noise}")


def compare(what: str, a: mx.nd.NDArray, b: mx.nd.NDArray) -> None:
    gap = (a - b).abs().max().asscalar()
    assert gap < 1e-5, f"{what} differ by {gap}"
    print(f"{what} agree: the largest difference is {gap:.1e}")


with hold_noise(net):
    imperative = net(x)
    net.hybridize()
    compare("Imperative and hybridized outputs", imperative, net(x))

with tempfile.TemporaryDirectory() as folder:
    symbol_file, params_file = export(net, f"{folder}/model", x)
    graph = gluon.SymbolBlock(mx.sym.load(symbol_file), mx.sym.var("data", dtype="float32"))
    graph.collect_params().load(params_file, ctx)
with no_noise(net):
    compare("The reloaded graph and the noise-free network", graph(x), net(x))

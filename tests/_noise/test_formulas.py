"""Every formula gives the mathematics' outputs and gradients, on every execution path."""

import mxnet as mx
import numpy as np
import pytest

from gluon_noisy import Noisy, no_noise

from helpers import (
    EXECUTIONS,
    TwoHeads,
    assert_all_close,
    assert_close,
    batch,
    execute,
    layer,
    noise_mode,
    outputs_and_gradients,
    randomise,
    run_python,
    seeded_noise,
    sequential,
    values,
)

TOLERANCE = {"float32": 1e-5, "float64": 1e-12}


@pytest.mark.parametrize("structure", ["layer", "chain", "two heads"])
@pytest.mark.parametrize("mode", ["fresh", "per_sample", "held", "off"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_execution_paths_agree(kind, structure, mode, dtype):
    every_pair_of_options = [
        (True, True, "tanh"),
        (True, False, None),
        (False, True, None),
        (False, False, "tanh"),
    ]
    for use_bias, flatten, activation in every_pair_of_options:
        options = {"noisy_distribution": kind, "per_sample": mode == "per_sample"}
        first, second, third = (
            Noisy(q, activation, use_bias, flatten, dtype, in_units=p, **options)
            for p, q in [(6 if flatten else 3, 5), (5, 4), (5, 1)]
        )
        net = {
            "layer": first,
            "chain": sequential(first, second),
            "two heads": TwoHeads(first, second, third),
        }[structure]
        randomise(net)
        for rows in (1, 170):  # the formula changes with the batch size
            x = batch(rows, 2, 3, dtype=dtype)
            results = []
            for execution in EXECUTIONS:
                execute(net, execution)
                mx.random.seed(3)
                with noise_mode(net, mode):
                    results.append(outputs_and_gradients(net, x) + outputs_and_gradients(net, x))
            assert_all_close(results[1], results[0], TOLERANCE[dtype])
            assert_all_close(results[2], results[0], TOLERANCE[dtype])


@pytest.mark.parametrize("rows", [1, 20, 170])
@pytest.mark.parametrize("mode", ["held", "off"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_outputs_and_gradients_match_numpy(kind, execution, rows, mode, dtype):
    net = execute(layer(kind, dtype=dtype), execution)
    x = batch(rows, 4, dtype=dtype)
    mean, sigma, bias, bias_sigma = values(net)
    noise = seeded_noise(np.random.default_rng(7), kind, 3, 4)
    weight_noise, bias_noise = (e * (mode == "held") for e in noise)
    weight = mean + sigma * weight_noise
    y = x.asnumpy() @ weight.T + bias + bias_sigma * bias_noise
    d_weight, d_bias = y.T @ x.asnumpy(), y.sum(0)
    expected = [y, y @ weight, d_weight, d_weight * weight_noise, d_bias, d_bias * bias_noise]
    with noise_mode(net, mode):
        assert_all_close(outputs_and_gradients(net, x), expected, TOLERANCE[dtype])
        assert_close(net(x), y, TOLERANCE[dtype])


@pytest.mark.parametrize("rows", [2, 17])
@pytest.mark.parametrize("mode", ["fresh", "per_sample", "held"])
def test_gradients_match_finite_differences(kind, execution, mode, rows):
    net = layer(kind, 2, 3, activation="tanh", dtype="float64", per_sample=mode == "per_sample")
    execute(net, execution)
    x = batch(rows, 3, dtype="float64")

    def loss():
        mx.random.seed(5)
        return (net(x).asnumpy() ** 2).sum() / 2

    with noise_mode(net, mode):
        mx.random.seed(5)
        gradients = outputs_and_gradients(net, x)[1:]
        for array, gradient in zip([x, *(p.data() for p in net.params.values())], gradients):
            centre = array.asnumpy()
            direction = np.random.default_rng(0).normal(size=centre.shape)
            losses = []
            for step in (1e-6, -1e-6, 0):
                array[:] = centre + step * direction
                losses.append(loss())
            slope = (losses[0] - losses[1]) / 2e-6
            assert slope == pytest.approx((gradient * direction).sum(), rel=1e-6, abs=1e-8)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_zero_row_has_finite_gradients(kind, execution, dtype):
    net = execute(layer(kind, use_bias=False, per_sample=True, dtype=dtype), execution)
    x = mx.nd.zeros((2, 4), dtype=dtype)
    x.attach_grad()
    with mx.autograd.record():
        y = net(x)
    y.backward()
    assert_close(y, np.zeros((2, 3)), 1e-12)
    for gradient in (x.grad, net.weight.grad(), net.weight_sigma.grad()):
        assert np.isfinite(gradient.asnumpy()).all()


def test_no_noise_overwrites_an_earlier_sigma_gradient(kind, execution):
    net = execute(layer(kind), execution)
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
    assert outputs_and_gradients(net, batch(2, 4))[3].any()
    before = values(net)
    with no_noise(net):
        outputs_and_gradients(net, batch(2, 4))
    trainer.step(1)
    assert [(a != b).any() for a, b in zip(before, values(net))] == [True, False, True, False]


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("size", [1e-6, 1e20, 1e36])
def test_independent_noise_takes_any_input_that_dense_does(execution, per_sample, size):
    net, x = layer("independent", use_bias=False, per_sample=per_sample), batch(1, 4)
    outputs = []
    for scale in (1, size):
        mx.random.seed(1)
        outputs.append(execute(net, execution)(x * scale).asnumpy() / scale)
    assert_close(*outputs)


ROOT_TYPES = """
import sys, numpy as np, gluon_noisy, mxnet as mx
from mxnet.contrib import amp

def root_types(dtype):
    net = gluon_noisy.Noisy(3, in_units=4, per_sample=True, dtype=dtype)
    nodes = net(mx.sym.var("data")).get_internals()
    types = dict(zip(nodes.list_outputs(), nodes.infer_type(data=dtype)[1]))
    wanted = [name for part in ("fwd", "fully_connected", "sqrt") for name in types if part in name]
    print(*(np.dtype(types[name]).name for name in wanted))

root_types("float16")
amp.init()
root_types("float32")
"""


def test_the_variance_stays_in_float32_in_half_precision_and_under_amp():
    """The CPU cannot run float16 products, so this reads the graph."""
    for line in run_python(ROOT_TYPES).stdout.splitlines():
        assert line.split() == ["float16"] + ["float32"] * 3


AFTER_A_DENSE = """
import itertools, numpy as np, gluon_noisy as gn, mxnet as mx
from mxnet.contrib import amp

amp.init()
for kind, per_sample in itertools.product(["independent", "factorised"], [False, True]):
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Dense(4, in_units=4))
    net.add(gn.Noisy(3, in_units=4, noisy_distribution=kind, per_sample=per_sample))
    net.initialize()
    net.hybridize()
    mx.nd.CachedOp.__call__ = lambda *arrays: None
    for rows, recording in itertools.product([1, 3, 70], [False, True]):
        mx.autograd.set_recording(recording)
        net(mx.nd.ones((rows, 4)))
        (output,) = net._cached_graph[1].infer_type(data="float32")[1]
        print(np.dtype(output).kind)
"""


def test_every_formula_takes_the_half_precision_output_of_a_dense_under_amp():
    """The CPU cannot run these graphs either, but inferring their types shows a misfit."""
    assert run_python(AFTER_A_DENSE).stdout.split() == ["f"] * 24

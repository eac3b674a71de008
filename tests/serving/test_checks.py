"""An export is run beside its network, and an ONNX model beside MXNet."""

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from gluon_noisy import Noisy, export, export_onnx, hold_noise, no_noise, to_dense

from helpers import (
    Program,
    assert_close,
    batch,
    differ,
    execute,
    imported,
    layer,
    needs_onnx,
    randomise,
    sequential,
    served,
)

X = batch(2, 4)


@pytest.mark.parametrize("noise", ["off", "held", "input", "fresh"])
@pytest.mark.parametrize("mask", [0, -1e9])
def test_a_graph_that_differs_from_its_network_is_refused(noise, mask, tmp_path):
    def program(F, n, x):
        return F.concat(n(x) * (1 if F is mx.nd else 1.01), x * mask)

    net = Program(program, layer("factorised"))
    with hold_noise(net), pytest.raises(ValueError, match="graph and net disagree on example"):
        export(net, tmp_path / "net", X, noise)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "random",
    [
        lambda F, y: F.sample_multinomial(F.softmax(y)),
        lambda F, y: y + F.random.normal_like(y),
        lambda F, y: F.Dropout(y, mode="always"),
        lambda F, y: F.BlockGrad(F.shuffle(y)),
    ],
)
def test_a_random_network_exports_and_leaves_the_stream_alone(random, tmp_path):
    net, x = Program(lambda F, n, x: random(F, n(x)), layer("factorised")), batch(50, 4)
    mx.random.seed(1)
    block = imported(export(net, tmp_path / "net", x))
    actual = block(x)
    mx.random.seed(1)
    with no_noise(net):
        assert_close(actual, net(x))


def test_the_check_draws_no_noise(kind, execution, tmp_path):
    net, outputs = execute(layer(kind), execution), []
    for noises in ([], ["off", "fresh"]):
        mx.random.seed(1)
        for noise in noises:
            export(net, tmp_path / "net", X, noise)
        outputs.append(net(X))
    assert_close(*outputs, 0)
    assert differ(net(X), net(X))


def test_contexts_whose_statistics_differ_are_averaged(tmp_path):
    net = randomise(
        sequential(nn.BatchNorm(in_channels=4), Noisy(2, in_units=4)), [mx.cpu(1), mx.cpu(2)]
    )
    for array, value in zip(net[0].running_mean.list_data(), (1, 3)):
        array[:] = value
    block = imported(export(net, tmp_path / "net", X))
    net.collect_params().reset_ctx(mx.cpu())
    assert_close(block(X), to_dense(net)(X))


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16"])
def test_an_example_of_another_type_exports(dtype, tmp_path):
    net = layer("factorised")
    block = imported(export(net, tmp_path / "net", np.ones((1, 4), dtype)))
    assert_close(block(X), to_dense(net)(X))


def test_an_operator_with_no_gradient_exports(tmp_path):
    net = Program(
        lambda F, n, x: F.ravel_multi_index(n(x) > 0, shape=(2, 2)),
        layer("factorised"),
    )
    symbol = mx.sym.load(export(net, tmp_path / "net", X)[0])
    assert symbol.infer_shape(data=X.shape)[1] == [(3,)]


def test_a_network_that_takes_symbols_alone_exports(tmp_path):
    net = Program(lambda F, n, x: mx.sym.relu(n(x)), layer("factorised"))
    block = imported(export(net, tmp_path / "net", X))
    assert_close(block(X), to_dense(net.body)(X).relu())


def test_a_float16_network_exports_on_a_cpu(tmp_path):
    files = export(layer("factorised", dtype="float16"), tmp_path / "net", X.astype("float16"))
    assert {x.dtype for x in mx.nd.load(files[1]).values()} == {np.float16}


def centred(F, q, correctly):
    """MXNet's converter drops `exclude`."""
    mean = q.mean(axis=1, keepdims=True) if correctly else q.mean(0, True, exclude=True)
    return F.broadcast_sub(q, mean)


# How outputs are swamped, and the example's second input.
SWAMPS = {
    "legal flags": (lambda F, q, m: q + (1 - m) * -1e9, [[1, 0, 1], [0, 0, 1]]),
    "no legal action": (lambda F, q, m: q + (1 - m) * -1e9, [[0, 0, 0]] * 2),
    "illegal flags": (lambda F, q, m: q - m * 1e4, [[0, 0, 0]] * 2),
    "added mask": (lambda F, q, m: q + m, [[0, -1e9, -1e9]] * 2),
    "large neighbour": (lambda F, q, m: F.concat(q, m * 1e6), [[1, 2, 3]] * 2),
    "large offset": (lambda F, q, m: q + m + 2000, [[0, 0, 0]] * 2),
}


@needs_onnx
@pytest.mark.parametrize("swamp", SWAMPS)
@pytest.mark.parametrize("size", [0, 1])
def test_large_outputs_hide_no_fault_from_onnx(swamp, size, tmp_path):
    combine, mask = SWAMPS[swamp]

    def network(correctly):
        def program(F, n, x, m):
            return combine(F, centred(F, n(x), correctly), m)

        return Program(program, layer("factorised", use_bias=False))

    example = X * size, mx.nd.array(mask)
    with pytest.raises(ValueError, match="onnxruntime and MXNet disagree"):
        export_onnx(network(False), tmp_path / "net", example)
    file = export_onnx(network(True), tmp_path / "net", example)
    expected = to_dense(network(True))(X, example[1]).asnumpy()
    np.testing.assert_allclose(served(file, X, example[1])[0], expected, 1e-6, 1e-5)


@needs_onnx
@pytest.mark.parametrize("size", [1e-4, 1, 1e6])
def test_rounding_in_wide_layers_is_no_fault(size, tmp_path):
    net = sequential(Noisy(300, "relu", in_units=1000), Noisy(1000, in_units=300))
    net.initialize()
    x = batch(20, 1000) * size
    with hold_noise(net):
        assert_close(served(export_onnx(net, tmp_path / "net", x, "held"), x)[0], net(x))

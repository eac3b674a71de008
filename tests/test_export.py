import importlib.util
import json
import os
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from gluon_noisy import Noisy, export, export_onnx, hold_noise, no_noise, to_noisy

from helpers import (
    as_list,
    assert_all_close,
    assert_close,
    batch,
    chain,
    differ,
    execute,
    layer,
    noise_mode,
    output_variance,
    randomise,
    run_stock_mxnet,
    sequential,
)

X = batch(2, 4)
needs_onnx = pytest.mark.skipif(not importlib.util.find_spec("onnx"), reason="needs onnx")


class Dueling(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.torso = sequential(nn.Conv2D(4, 3, activation="relu"), nn.BatchNorm(), nn.MaxPool2D())
        self.value = sequential(nn.Dense(8, "relu"), nn.Dense(1))
        self.advantage = sequential(nn.Dense(8, "relu"), nn.Dense(5))

    def hybrid_forward(self, F, x):
        features = self.torso(x)
        advantage = self.advantage(features)
        baseline = self.value(features) - advantage.mean(axis=1, keepdims=True)
        return F.broadcast_add(advantage, baseline)


class Crossed(nn.HybridBlock):
    """Reads its inputs and returns its outputs against graph order, and uses a layer twice."""

    def __init__(self, kind):
        super().__init__()
        self.left, self.right = layer(kind, 4, 2, flatten=False), layer(kind, 4, 4)

    def hybrid_forward(self, F, first, second):
        hidden = self.left(second)
        return self.right(self.right(hidden + first)), hidden


def imported(files, inputs="data"):
    return nn.SymbolBlock.imports(files[0], inputs, files[1])


def served(file, *inputs):
    import onnx
    import onnxruntime

    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    names = [value.name for value in session.get_inputs()]
    return session.run(None, {name: x.asnumpy() for name, x in zip(names, inputs)})


RUN_EXPORT = """
block = mx.gluon.SymbolBlock.imports(sys.argv[1], "data", sys.argv[2])
mx.nd.save(sys.argv[3], [block(mx.nd.load(sys.argv[3])[0])])
"""


@needs_onnx
@pytest.mark.parametrize("mode", ["off", "held"])
@pytest.mark.parametrize(
    "model", [lambda: mx.gluon.model_zoo.vision.resnet18_v1(classes=10), Dueling]
)
def test_from_dense_to_served(model, mode, tmp_path, capfd):
    dense, x = model(), batch(3, 3, 32, 32)
    dense.initialize(mx.init.Xavier())
    dense(x)
    net = to_noisy(dense, noisy_distribution="factorised")
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-3})
    with mx.autograd.record():
        loss = net(x).square().mean()
    loss.backward()
    trainer.step(1)
    with noise_mode(net, mode):
        files = export(net, tmp_path / "net", x[:1], mode)
        onnx_file = export_onnx(net, tmp_path / "net.onnx", x[:1], mode)
        expected = net(x)
    mx.nd.save(exchange := str(tmp_path / "exchange"), [x])
    run_stock_mxnet(RUN_EXPORT, *files, exchange)
    assert_close(mx.nd.load(exchange)[0], expected)
    assert_close(served(onnx_file, x)[0], expected)
    assert "onnxruntime" not in capfd.readouterr().err


@pytest.mark.parametrize("mode", ["off", "held"])
def test_a_noise_free_graph_is_plain(kind, execution, mode, tmp_path):
    net = execute(chain(kind), execution)
    with hold_noise(net):
        held = net(X)
        files = export(net, tmp_path / "net", X.asnumpy().astype(float), mode)
        assert_close(net(X), held, 0)
    assert files == (f"{tmp_path}/net-symbol.json", f"{tmp_path}/net-0000.params")
    nodes = json.loads(Path(files[0]).read_text())["nodes"]
    assert {node["op"] for node in nodes} == {"null", "FullyConnected", "Activation"}
    assert len(mx.nd.load(files[1])) == 4
    with no_noise(net):
        assert_close(imported(files)(X), held if mode == "held" else net(X))


@pytest.mark.parametrize("per_sample", [False, True])
def test_a_fresh_graph_draws_in_any_mode_and_for_any_batch(kind, per_sample, tmp_path):
    net = layer(kind, per_sample=per_sample)
    with no_noise(net):
        block = imported(export(net, tmp_path / "net", batch(100, 4), "fresh"))
    outputs = np.stack([block(X).asnumpy() for _ in range(3000)])
    np.testing.assert_allclose(outputs.var(0), output_variance(kind, net, X), rtol=0.13)


@pytest.mark.parametrize(
    ("flatten", "shape"), [(True, (2, 2, 2)), (False, (4,)), (False, (2, 3, 4))]
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_fresh_graph_equals_the_network_after_the_same_seed(
    kind, flatten, shape, dtype, tmp_path
):
    net, x = chain(kind, flatten=flatten, dtype=dtype), batch(*shape, dtype=dtype)
    outputs = []
    for block in (net, imported(export(net, tmp_path / "net", x, "fresh"))):
        mx.random.seed(4)
        outputs.append(block(x))
    assert_close(*outputs)


@needs_onnx
def test_several_inputs_and_outputs_keep_their_order(kind, tmp_path):
    net, inputs = Crossed(kind), (batch(5, 4), batch(5, 2))
    example = tuple(x[:2] for x in inputs)
    with no_noise(net):
        expected = net(*inputs)
    block = imported(export(net, tmp_path / "net", example), ["data0", "data1"])
    assert_all_close(block(*inputs), expected)
    assert_all_close(served(export_onnx(net, tmp_path / "net.onnx", example), *inputs), expected)


def test_a_network_that_never_ran_exports(tmp_path):
    net = nn.Sequential()
    net.add(nn.Dense(3), Noisy(2, in_units=3))
    net.initialize()
    net[0].register_forward_hook(lambda block, inputs, output: output.asnumpy())
    block = imported(export(net, tmp_path / "net", X))
    with no_noise(net):
        assert_close(block(X), net(X))


@pytest.mark.parametrize("noise", ["off", "fresh"])
def test_export_in_numpy_mode(kind, noise, numpy_mode, tmp_path):
    net, x = Noisy(3, "tanh", in_units=4, noisy_distribution=kind), mx.np.ones((2, 4))
    net.initialize()
    block = imported(export(net, tmp_path / "net", x, noise))
    assert differ(*as_list(block(x)), block(x)) == (noise == "fresh")


@pytest.mark.parametrize("failing_move", [0, 1])
@pytest.mark.parametrize("earlier", [False, True])
def test_a_failed_export_keeps_the_earlier_files(earlier, failing_move, tmp_path, monkeypatch):
    if earlier:
        export(layer("factorised"), tmp_path / "net", X)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    moves, replace = iter(range(2)), os.replace

    def flaky_replace(source, target):
        if next(moves) == failing_move:
            raise OSError("disk full")
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky_replace)
    with pytest.raises(OSError, match="disk full"):
        export(chain("factorised"), tmp_path / "net", X)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("write", [export, pytest.param(export_onnx, marks=needs_onnx)])
def test_bad_exports_name_the_cause_and_write_nothing(write, tmp_path):
    net, path = chain("factorised"), tmp_path / "net"
    for arguments, error, message in [
        ((net, tmp_path / "absent" / "net", X), FileNotFoundError, "absent.*create it"),
        ((net, path, X, "loud"), ValueError, "noise must be one of"),
        ((net, path, X, "held"), ValueError, "inside `with hold_noise"),
        ((net, path, batch(2, 5)), ValueError, "example does not fit"),
        ((net, path, (X, X)), ValueError, "2 input"),
        ((net, path, (2, 4)), TypeError, "example must be"),
        ((Noisy(2, in_units=4), path, X), ValueError, "not initialized"),
    ]:
        with pytest.raises(error, match=message):
            write(*arguments)
    assert not list(tmp_path.iterdir())


@needs_onnx
@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (lambda F, x: F.sign(x), "operator that ONNX export lacks.*sign"),
        (
            lambda F, x: F.FullyConnected(x.reshape((2, 1, 3)), x, no_bias=True, num_hidden=2),
            "disagree",
        ),
    ],
)
def test_onnx_refuses_what_it_cannot_convert_faithfully(operator, message, tmp_path):
    net = randomise(sequential(Noisy(3, in_units=4), nn.HybridLambda(operator)))
    with pytest.raises(ValueError, match=message):
        export_onnx(net, tmp_path / "net.onnx", X)
    assert not list(tmp_path.iterdir())


def test_onnx_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "gluon_noisy.serving.onnx_model", raising=False)
    with pytest.raises(ImportError, match=r"\[onnx\]"):
        export_onnx(layer("factorised"), tmp_path / "net.onnx", X)

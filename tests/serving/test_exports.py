import json
import os
import resource
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from gluon_noisy import (
    Noisy,
    export,
    export_onnx,
    fresh_noise,
    hold_noise,
    no_noise,
    to_dense,
    to_noisy,
)

from helpers import (
    CONTROL_FLOW,
    Program,
    as_list,
    assert_all_close,
    assert_close,
    batch,
    chain,
    differ,
    execute,
    imported,
    layer,
    needs_onnx,
    noise_mode,
    output_variance,
    randomise,
    run_stock_mxnet,
    sequential,
    served,
)

X = batch(2, 4)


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


RUN_EXPORT = """
block = mx.gluon.SymbolBlock.imports(sys.argv[1], "data", sys.argv[2])
mx.nd.save(sys.argv[3], [block(mx.nd.load(sys.argv[3])[0])])
"""


@needs_onnx
@pytest.mark.parametrize(
    ("model", "mode"),
    [(lambda: mx.gluon.model_zoo.vision.resnet18_v1(classes=10), "off"), (Dueling, "held")],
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
        with mx.autograd.record():  # or the network would take a short cut for one vector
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


@pytest.mark.parametrize("missing", [1, 3000, 20_000])
def test_a_full_disk_never_leaves_a_cut_file(missing, tmp_path):
    net, x = layer("factorised", 100, 100), batch(1, 100)
    files = [Path(name) for name in export(net, tmp_path / "net", x)]
    before = [file.read_bytes() for file in files]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[1]) - missing, limits[1]))
    try:
        with pytest.raises(OSError, match="disk full"):
            export(net, tmp_path / "net", x)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in files] == before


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


def noisy_torso(kind, source, folder):
    """A SymbolBlock whose graph has our noise in it."""
    torso, prefix = layer(kind, 4, per_sample=source == "per_sample"), str(folder / "torso")
    if source == "held":
        with hold_noise(execute(torso, "hybridized")):
            torso(X)
            torso.export(prefix)
        return imported((f"{prefix}-symbol.json", f"{prefix}-0000.params"))
    files = export(
        Program(CONTROL_FLOW["foreach"], torso) if source == "loop" else torso, prefix, X, "fresh"
    )
    if source == "0.1.0":  # its samplers had an empty context
        graph = json.loads(Path(files[0]).read_text())
        for node in graph["nodes"]:
            if node["op"] == "_npi_normal":
                node["attrs"]["ctx"] = ""
        Path(files[0]).write_text(json.dumps(graph))
    return imported(files)


@pytest.mark.parametrize("source", ["fresh", "per_sample", "loop", "held", "0.1.0"])
def test_noise_in_an_imported_graph_is_never_left_on(kind, source, tmp_path):
    net = sequential(noisy_torso(kind, source, tmp_path), layer(kind))
    allowed, refused = (hold_noise, fresh_noise)[:: 1 if source == "held" else -1]
    with allowed(net):
        assert differ(net(X), net(X)) == (source != "held")
    for job in (no_noise, refused, to_dense, lambda net: export(net, tmp_path / "net", X)):
        with pytest.raises(ValueError, match=r"net\.0 is an imported graph.*noise='off'"):
            job(net)
    assert not list(tmp_path.glob("net*"))


def test_other_randomness_in_an_imported_graph_is_not_our_noise(tmp_path):
    def jitter(F, x):
        own = F.np.random.normal(size=(2, 3)).as_nd_ndarray() + F.random.normal(shape=(2, 3))
        return x + own

    torso = sequential(layer("factorised"), nn.Dropout(0.5), nn.HybridLambda(jitter))
    with no_noise(execute(torso, "hybridized")):
        torso(X)
        torso.export(prefix := str(tmp_path / "torso"))  # it keeps σ
    net = sequential(
        imported((f"{prefix}-symbol.json", f"{prefix}-0000.params")), layer("factorised", 2, 3)
    )
    with no_noise(net):
        assert imported(export(net, tmp_path / "net", X))(X).shape == (2, 2)


def test_a_forward_pass_that_switches_noise_off_exports(kind, tmp_path):
    def program(F, body, x):
        with no_noise(body[0]):
            return body(x)

    net = Program(program, chain(kind))
    with no_noise(net):
        assert_all_close(
            [to_dense(net)(X), imported(export(net, tmp_path / "net", X))(X)], [net(X)] * 2
        )
    with hold_noise(net), pytest.raises(ValueError, match=r"use Gluon's net\.export"):
        export(net, tmp_path / "held", X, "held")


def test_an_export_made_while_recording_is_for_inference(tmp_path):
    net = Program(lambda F, n, x: n(x) * (1 + mx.autograd.is_training()), layer("factorised"))
    with mx.autograd.record():
        files = export(net, tmp_path / "net", X)
    assert_close(imported(files)(X), to_dense(net)(X))


@needs_onnx
@pytest.mark.parametrize(
    ("program", "example", "message"),
    [
        (
            lambda F, n, x: F.broadcast_sub(n(x), n(x).mean(axis=0, exclude=True, keepdims=True)),
            mx.nd.zeros((1, 4)),
            "disagree on random inputs",
        ),
        (
            lambda F, n, x: n(x).reshape((2, 3)),
            X,
            r"fails on random inputs of shape \(1, 4\).*batch_axis",
        ),
    ],
)
def test_onnx_is_checked_beyond_the_example(program, example, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export_onnx(
            Program(program, layer("factorised", use_bias=False)), tmp_path / "net", example
        )
    assert not list(tmp_path.iterdir())


@needs_onnx
@pytest.mark.parametrize(
    ("first", "example"),
    [
        (lambda: nn.Embedding(5, 2), [[0, 4], [3, 1]]),
        (lambda: nn.HybridLambda(lambda F, x: F.relu(F.log(x))), [[1, 2, 3, 4]]),
    ],
)
def test_onnx_checks_keep_to_the_inputs_that_a_network_takes(first, example, tmp_path):
    net, x = randomise(sequential(first(), Noisy(2, in_units=4))), mx.nd.array(example)
    assert_close(served(export_onnx(net, tmp_path / "net", x), x)[0], to_dense(net)(x))


@needs_onnx
@pytest.mark.parametrize("layout", ["TNC", "NTC"])
@pytest.mark.parametrize(("cell", "states"), [("GRU", 0), ("GRU", 1), ("LSTM", 0), ("LSTM", 2)])
def test_onnx_frees_the_batch_axis_of_recurrent_inputs(cell, states, layout, tmp_path, capfd):
    def program(F, body, x, state=None):
        if state is None:
            return body[1](body[0](x))
        y, state = body[0](x, state)
        return body[1](y), *state

    def inputs(rows):
        x = batch(6, rows, 2) if layout == "TNC" else batch(rows, 6, 2)
        return x, *(batch(1, rows, 4, seed=seed) for seed in range(states))

    def nested(arrays):
        return (arrays[0], list(arrays[1:])) if states else arrays

    recurrent = getattr(mx.gluon.rnn, cell)(4, layout=layout, input_size=2)
    net = randomise(Program(program, sequential(recurrent, Noisy(3, in_units=4, flatten=False))))
    if states:
        with pytest.raises(ValueError, match="batch_axis must give"):
            export_onnx(net, tmp_path / "net", nested(inputs(2)))
    axes = 1 if layout == "TNC" else [0, *[1] * states]
    file = export_onnx(net, tmp_path / "net", nested(inputs(2)), batch_axis=axes)
    for rows in (1, 7):
        assert_all_close(served(file, *inputs(rows)), as_list(to_dense(net)(*nested(inputs(rows)))))
    assert capfd.readouterr() == ("", "")


@needs_onnx
def test_onnx_takes_a_fixed_shape_and_an_imported_graph(tmp_path):
    net = Program(lambda F, n, x: n(x).reshape((2, 3)), layer("factorised"))
    block = imported(export(net, tmp_path / "net", X))
    file = export_onnx(block, tmp_path / "net.onnx", X, batch_axis=None)
    assert_close(served(file, X)[0], to_dense(net)(X))


@needs_onnx
@pytest.mark.parametrize("batch_axis", [2, -3, 0.0, "0", [0, 0], []])
def test_a_bad_batch_axis_is_named(batch_axis, tmp_path):
    with pytest.raises(ValueError, match=r"^batch_axis"):
        export_onnx(layer("factorised"), tmp_path / "net", X, batch_axis=batch_axis)


@needs_onnx
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_onnx_names_a_type_that_cannot_run(dtype, tmp_path, capfd):
    net = randomise(sequential(nn.Conv2D(1, 1, in_channels=1), Noisy(2, in_units=4)))
    net.cast(dtype)
    with pytest.raises(ValueError, match=r"float32|float16"):
        export_onnx(net, tmp_path / "net", batch(2, 1, 2, 2, dtype=dtype))
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


@needs_onnx
def test_onnx_refuses_a_model_that_protobuf_cannot_hold(tmp_path, monkeypatch):
    monkeypatch.setattr("gluon_noisy.serving.onnx_model._MAX_WEIGHT_BYTES", 4 * 15 - 1)
    with pytest.raises(ValueError, match="GiB of weights"):
        export_onnx(layer("factorised"), tmp_path / "net", X)


@needs_onnx
def test_the_onnx_converter_prints_nothing(tmp_path, capfd):
    net = Program(lambda F, n, x: 1 - n(x), layer("factorised"))
    export_onnx(net, tmp_path / "net", X)
    assert capfd.readouterr() == ("", "")

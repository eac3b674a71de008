"""Exports that take their noise as an input."""

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from gluon_noisy import Noisy, export, export_onnx, hold_noise, no_noise

from helpers import (
    CONTROL_FLOW,
    Program,
    TwoHeads,
    as_list,
    assert_all_close,
    assert_close,
    batch,
    chain,
    execute,
    imported,
    layer,
    needs_onnx,
    randomise,
    run_stock_mxnet,
    sequential,
    served,
)

WRITERS = [export, pytest.param(export_onnx, marks=needs_onnx)]
SEEDS = [4, 9, 4, 0, 2**40]


def noise_rows(width, seeds=SEEDS):
    rows = [np.random.default_rng(s).standard_normal(width, dtype=np.float32) for s in seeds]
    return mx.nd.array(np.stack(rows))


def serve(write, files, *inputs):
    if write is export_onnx:
        return served(files, *inputs)
    return as_list(imported(files, ["data", "noise"])(*inputs))


def replayed(net, x):
    """Each request alone, under its own seed."""
    outputs = []
    for row, seed in enumerate(SEEDS):
        with hold_noise(net, seed=seed):
            outputs.append([y.asnumpy() for y in as_list(net(x[row : row + 1]))])
    return [np.concatenate(parts) for parts in zip(*outputs)]


def square(**options):
    return layer("factorised", 4, 4, **options)


def partly_off(F, body, x):
    with no_noise(body[0]):
        return body(x)


def tied():
    first = square()
    return sequential(
        first, Noisy(4, in_units=4, noisy_distribution="factorised", params=first.params)
    )


# Each network, the shape of one request, and the width of its noise.
NETWORKS = {
    "chain": (lambda: chain("factorised", per_sample=True), (2, 2), 17),
    "sequence": (lambda: chain("factorised", flatten=False), (3, 2, 4), 17),
    "flatten=False": (lambda: chain("factorised", flatten=False, use_bias=False), (4,), 17),
    "heads": (lambda: TwoHeads(square(), layer("factorised", 1), layer("factorised")), (4,), 20),
    "reused": (lambda: Program(lambda F, n, x: n(F.tanh(n(x))), square()), (4,), 8),
    "tied": (tied, (4,), 16),
    "partly off": (lambda: Program(partly_off, chain("factorised")), (4,), 17),
}


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("example_rows", [1, 2])
def test_a_served_request_replays_under_its_seed(write, network, example_rows, tmp_path, capfd):
    build, shape, width = NETWORKS[network]
    net, x = execute(build(), "static"), batch(len(SEEDS), *shape)
    with hold_noise(net, scale=3):  # which the export ignores, and keeps
        held = as_list(net(x))
        files = write(net, tmp_path / "net", x[:example_rows], "input")
        assert_all_close(as_list(net(x)), held, 0)
    assert_all_close(serve(write, files, x, noise_rows(width)), replayed(net, x))
    with no_noise(net):
        assert_all_close(serve(write, files, x, noise_rows(width) * 0), as_list(net(x)))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("flow", CONTROL_FLOW)
def test_every_iteration_uses_the_requests_draw(flow, tmp_path):
    net, x = Program(CONTROL_FLOW[flow], square()), batch(len(SEEDS), 4)
    files = export(net, tmp_path / "net", x[:2], "input")
    assert_all_close(serve(export, files, x, noise_rows(8)), replayed(net, x))


def test_a_float64_network_takes_float32_noise(tmp_path):
    net, x = chain("factorised", dtype="float64"), batch(len(SEEDS), 4, dtype="float64")
    files = export(net, tmp_path / "net", x, "input")
    assert_all_close(serve(export, files, x, noise_rows(17)), replayed(net, x), 1e-12)


def test_in_numpy_mode(numpy_mode, tmp_path):
    net, x = Noisy(3, in_units=4, noisy_distribution="factorised"), batch(5, 4).as_np_ndarray()
    net.initialize()
    files = export(net, tmp_path / "net", x, "input")
    assert_all_close(serve(export, files, x, noise_rows(7).as_np_ndarray()), replayed(net, x))


RUN_MODULE = """
x, noise = mx.nd.load(sys.argv[1] + ".arrays")
symbol, arguments, auxiliary = mx.model.load_checkpoint(sys.argv[1], 0)
module = mx.mod.Module(symbol, ["data", "noise"], label_names=None)
module.bind([("data", x.shape), ("noise", noise.shape)], for_training=False)
module.set_params(arguments, auxiliary)
for scale in (0, 1):  # `Module` must not keep the first call's noise
    module.forward(mx.io.DataBatch([x, noise * scale]))
mx.nd.save(sys.argv[1] + ".arrays", module.get_outputs())
"""


def test_stock_mxnet_serves_it(tmp_path):
    net, x, prefix = chain("factorised"), batch(len(SEEDS), 4), str(tmp_path / "net")
    export(net, prefix, x[:1], "input")
    mx.nd.save(f"{prefix}.arrays", [x, noise_rows(17)])
    run_stock_mxnet(RUN_MODULE, prefix)
    assert_all_close(mx.nd.load(f"{prefix}.arrays"), replayed(net, x))


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(("rows", "width"), [(5, 16), (5, 18), (5, 34), (4, 17)])
def test_noise_of_another_shape_is_an_error(write, rows, width, tmp_path):
    x = batch(5, 4)
    files = write(chain("factorised"), tmp_path / "net", x, "input")
    with pytest.raises(Exception, match=r"(?i)incompatible|dimension|broadcast"):
        serve(write, files, x, batch(rows, width))


@needs_onnx
def test_onnx_takes_a_time_major_input_if_its_noisy_layer_sees_the_batch_first(tmp_path):
    net, x = Program(lambda F, n, x: n(x.sum(axis=0)), square()), batch(3, 5, 4)
    file = export_onnx(net, tmp_path / "net", x[:, :2], "input", batch_axis=1)
    assert_close(served(file, x, noise_rows(8))[0], replayed(net.body, x.sum(axis=0))[0])


@pytest.mark.parametrize("write", WRITERS)
def test_refusals_name_the_cause_and_write_nothing(write, tmp_path):
    time_major = Program(lambda F, n, x: n(x.swapaxes(0, 1)), square(flatten=False))
    for net, example, message in [
        (layer("independent"), batch(2, 4), "noise='input' needs factorised noise"),
        (randomise(nn.Dense(2, in_units=4)), batch(2, 4), "needs a Noisy layer"),
        (time_major, batch(2, 3, 4), "the batch as the first axis"),
        (time_major, batch(1, 3, 4), "the batch as the first axis"),
    ]:
        with pytest.raises(ValueError, match=message):
            write(net, tmp_path / "net", example, "input")
    assert not list(tmp_path.iterdir())

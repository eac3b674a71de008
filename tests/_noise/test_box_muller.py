"""Wide independent layers, whose noise is drawn in NumPy."""

import math

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from gluon_noisy import Noisy, export, hold_noise, resample_noise
from gluon_noisy._noise import box_muller

from helpers import (
    CONTROL_FLOW,
    Program,
    assert_close,
    assert_standard_normal,
    assert_uncorrelated,
    batch,
    differ,
    execute,
    imported,
    run_python,
    sequential,
)

WIDTH = 257  # odd, and a draw takes more than one block


def pure_noise(dtype="float32"):
    """On the identity matrix, it gives its ε transposed."""
    options = {"weight_initializer": "zeros", "sigma_init": 1, "use_bias": False, "dtype": dtype}
    net = sequential(Noisy(WIDTH, in_units=WIDTH, **options))
    net.initialize()
    return net


def test_box_muller_has_normal_moments_and_tails():
    sample = np.full(4_000_001, np.nan, np.float32)
    box_muller.fill_with_normals(sample, np.random.SFC64(0))
    sample = sample.astype(float)
    for power, moment, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs((sample**power).mean() - moment) < 4.5 * math.sqrt(variance / len(sample))
    for bound in (0.01, 1, 3, 4):
        expected = len(sample) * math.erfc(bound / math.sqrt(2))
        assert abs((np.abs(sample) > bound).sum() - expected) < 4.5 * math.sqrt(expected)
    sines, cosines = sample[:65_536].reshape(2, -1)  # each pair shares its radius
    assert_uncorrelated(np.column_stack([sines, cosines, sines**2, cosines**2]))


@pytest.mark.parametrize("bits", [0, 2**31, 2**31 - 1, 2**32 - 1])
def test_box_muller_is_finite_at_the_ends(bits):
    class Constant:
        def random_raw(self, count):
            return np.full(count, bits * (2**32 + 1), np.uint64)

    box_muller.fill_with_normals(sample := np.full(3, np.nan, np.float32), Constant())
    assert np.abs(sample).max() < 7


@pytest.mark.parametrize("mode", ["fresh", "held"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_draw_is_new_normal_and_fixed_by_the_seed(execution, mode, dtype, ctx):
    net, x = execute(pure_noise(dtype), execution), mx.nd.eye(WIDTH, dtype=dtype, ctx=ctx)
    net.collect_params().reset_ctx(ctx)

    def draws(seed):
        mx.random.seed(seed)
        run = hold_noise(net)(net.forward) if mode == "held" else net
        return [run(x).asnumpy().ravel() for _ in range(2)]

    first, other = draws(1), draws(2)
    assert np.array_equal(first, draws(1))
    assert_standard_normal(first[1])
    assert_uncorrelated(np.column_stack([*first, *other]))


def test_mxnet_draws_nothing_for_a_wide_layer(execution):
    net = execute(pure_noise(), execution)
    expected = mx.np.random.normal(size=3).asnumpy()
    mx.random.seed(0)
    net(batch(2, WIDTH))
    with hold_noise(net):
        resample_noise(net)
    assert_close(mx.np.random.normal(size=3), expected, 0)


def test_late_backwards_keep_their_own_fresh_draw(execution):
    net, x = execute(pure_noise(), execution), mx.nd.eye(WIDTH)
    with mx.autograd.record():
        outputs = [net(x.copy()) for _ in range(3)]
    for y in outputs:
        noise = y.asnumpy().T
        y.backward()
        assert_close(net[0].weight_sigma.grad(), noise)


def test_loops_and_exports_draw_inside_their_graph(tmp_path):
    net, x = execute(Program(CONTROL_FLOW["foreach"], pure_noise()), "static"), batch(2, WIDTH)
    assert differ(net(x), net(x))
    plain = execute(pure_noise(), "static")
    plain(x)
    plain.export(prefix := str(tmp_path / "gluon"))
    assert len(mx.nd.load(f"{prefix}-0000.params")) == 2
    for block in (
        nn.SymbolBlock.imports(f"{prefix}-symbol.json", "data", f"{prefix}-0000.params"),
        imported(export(plain, tmp_path / "ours", x, "fresh")),
    ):
        assert differ(block(x), block(x))


def test_a_seed_from_before_the_import_decides_the_numbers():
    code = """
import sys, numpy; numpy.bool = bool
import mxnet as mx
mx.random.seed(1)
import gluon_noisy
net = gluon_noisy.Noisy(257, in_units=257, use_bias=False, weight_initializer="zeros", sigma_init=1)
net.initialize()
print(*net(mx.nd.eye(257)).asnumpy()[0])
"""
    net = pure_noise()
    mx.random.seed(1)
    assert_close(np.array(run_python(code).stdout.split(), float), net(mx.nd.eye(WIDTH))[0])


def test_a_loop_that_never_waits_does_not_pile_up_draws(monkeypatch):
    awaited, net, x = [], execute(pure_noise(), "static"), batch(2, WIDTH)
    net(x)
    monkeypatch.setattr(box_muller, "wait_for_readers", awaited.append)
    outputs = [net(mx.nd.eye(WIDTH)) for _ in range(3)]
    for draw, y in zip(awaited[1:], outputs):
        assert_close(draw.T, y)
    assert len(awaited) == 3

"""A seed for each row, and `scale=`."""

import mxnet as mx
import numpy as np
import pytest

from gluon_noisy import clone, hold_noise, no_noise, resample_noise, to_dense

from helpers import (
    Counting,
    assert_all_close,
    assert_close,
    batch,
    chain,
    execute,
    layer,
    outputs_and_gradients,
    values,
)

X = batch(4, 4)
SEEDS = [5, 2**31 - 1, 5, 0]


def one_at_a_time(net, x, seeds, scale=1):
    outputs = []
    for row, seed in enumerate(seeds):
        with hold_noise(net, seed, scale=scale):
            outputs.append(net(x[row : row + 1]).asnumpy())
    return np.concatenate(outputs)


@pytest.mark.parametrize(
    "seeds",
    [
        SEEDS,
        (2**100, 2**63, 1, np.int8(2)),
        range(4),
        np.array([7, 2**64 - 1, 7, 7], np.uint64),
        mx.nd.array(SEEDS, dtype="int32"),
    ],
    ids=lambda seeds: type(seeds).__name__,
)
def test_each_row_gets_the_draw_of_its_seed(execution, seeds):
    net = execute(chain("factorised"), execution)
    expected = one_at_a_time(net, X, seeds.asnumpy() if hasattr(seeds, "asnumpy") else seeds)
    with hold_noise(net, seeds):
        assert_close(net(X), expected)
    for rows in (None, 2, 4):
        with hold_noise(net, rows=rows):
            resample_noise(net, seeds)
            assert_close(net(X), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_rows_draw_is_the_same_to_the_last_bit(dtype):
    net = chain("factorised", dtype=dtype)

    def draws(seed):
        with hold_noise(net, seed):
            return [x.asnumpy() for part in net for x in part._modes.current.unscaled]

    for row, seed in enumerate(SEEDS):
        assert_all_close([x[row] for x in draws(SEEDS)], draws(seed), 0)


def test_a_shuffled_minibatch_replays_sequences_and_their_gradients(execution):
    net, x = execute(chain("factorised", flatten=False), execution), batch(4, 3, 4)
    picked, total = [3, 0, 2], 0
    for row in picked:
        with hold_noise(net, SEEDS[row]):
            gradients = outputs_and_gradients(net, x[row : row + 1])[2:]
        total = total + np.concatenate([g.ravel() for g in gradients])
    with hold_noise(net, [SEEDS[row] for row in picked]):
        y, _, *gradients = outputs_and_gradients(net, x[picked])
    assert_close(y, one_at_a_time(net, x, SEEDS)[picked])
    assert_close(np.concatenate([g.ravel() for g in gradients]), total)


def test_rows_that_share_a_seed_cost_one_draw(monkeypatch):
    net, used, default_rng = chain("factorised"), [], np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda x: used.append(x) or default_rng(x))
    with hold_noise(net, [3, 8] * 500):
        assert used == [3, 8]
        resample_noise(net, range(1000), rows=np.arange(1000) == 9)
    assert used == [3, 8, 9]


def test_seeds_are_read_when_they_are_passed():
    net, seeds = chain("factorised"), np.array(SEEDS)
    hold = hold_noise(net, seeds)
    seeds[:] = 1
    with hold:
        assert_close(net(X), one_at_a_time(net, X, SEEDS))


@pytest.mark.parametrize("scale", [0, 0.3, 2])
@pytest.mark.parametrize("rows", [2, 70])
def test_a_scale_acts_as_a_larger_sigma(kind, execution, scale, rows):
    net, x = execute(chain(kind), execution), batch(rows, 4)
    before, larger = values(net), clone(net)
    for sigma in larger.collect_params(".*sigma").values():
        sigma.set_data(sigma.data() * scale)
    with hold_noise(net, 1, scale=scale), hold_noise(larger, 1):
        actual, expected = outputs_and_gradients(net, x), outputs_and_gradients(larger, x)
        assert_close(to_dense(net, "held")(x), expected[0])
    expected[3::2] = [gradient * scale for gradient in expected[3::2]]  # the chain rule, for σ
    assert_all_close(actual, expected)
    assert_all_close(values(net), before, 0)


def test_a_scaled_draw_made_while_recording_serves_several_backwards(kind, execution):
    net = execute(chain(kind), execution)
    with hold_noise(net, 1, scale=2):
        expected = outputs_and_gradients(net, X)
    with mx.autograd.record(), hold_noise(net, 1, scale=2):
        losses = [net(X.copy()).square().sum() / 2 for _ in range(2)]
    for loss in losses:
        loss.backward()
        assert_all_close([p.grad() for p in net.collect_params().values()], expected[2:])


def test_resampling_keeps_the_scale_or_takes_a_new_one_with_no_new_trace(kind):
    body = chain(kind)
    net = execute(Counting(body), "static")
    body.hybridize(False)
    with hold_noise(net, scale=0):
        net(X)
        traces = net.traces
        for seed, new_scale, scale in [(1, None, 0), (2, 3, 3), (3, None, 3), (4, 0, 0)]:
            resample_noise(net, seed, scale=new_scale)
            assert_close(net(X), one_at_a_time(body, X, [seed] * 4, scale))
    assert net.traces == traces


@pytest.mark.parametrize("mask", [[True, False, False, True], [False] * 4])
def test_a_mask_picks_the_new_seeds_and_a_new_scale_reaches_every_row(execution, mask):
    net, new = execute(chain("factorised"), execution), [10, 11, 12, 13]
    with hold_noise(net, SEEDS, scale=0):
        with no_noise(net):
            off = net(X)
        assert_close(net(X), off)
        resample_noise(net, new, rows=mask, scale=2)
        assert_close(net(X), one_at_a_time(net, X, np.where(mask, new, SEEDS), 2))
        resample_noise(net, new, rows=np.logical_not(mask))
        assert_close(net(X), one_at_a_time(net, X, new, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": []}, "seed .* is empty"),
        *[({"seed": [1, bad]}, "each row's seed must be") for bad in (-1, 1.0, True, [1], None)],
        ({"seed": mx.nd.array([1, 2])}, "seed must be a non-negative integer, got 1.0"),
        *[({"seed": bad}, "seed must be") for bad in ("12", {1, 2})],
        *[({"scale": bad}, "scale must be") for bad in (-1, np.nan, np.inf, "2", [1, 2], True)],
    ],
)
def test_bad_seeds_and_scales_are_named_and_change_nothing(options, message):
    net = chain("factorised")
    with hold_noise(net):
        before = net(X)
        for control in (hold_noise, resample_noise):
            with pytest.raises(ValueError, match=message):
                control(net, **options)
        assert_close(net(X), before, 0)


def test_seeds_must_fit_the_noise_the_rows_and_the_batch(execution):
    net, independent = execute(chain("factorised"), execution), layer("independent")
    for control, rows in [(hold_noise, 3), (resample_noise, [True] * 3)]:
        with hold_noise(independent), pytest.raises(ValueError, match="needs factorised noise"):
            control(independent, SEEDS)
        with hold_noise(net, rows=3), pytest.raises(ValueError, match="each of the 3 rows, got 4"):
            control(net, SEEDS, rows=rows)
    with hold_noise(net, [1]), pytest.raises(ValueError, match="rows=1, but got a batch"):
        net(X)

import sys
import threading

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from gluon_noisy import Noisy, fresh_noise, hold_noise, no_noise, resample_noise, to_dense

from helpers import (
    ROOT,
    TwoHeads,
    assert_all_close,
    assert_close,
    batch,
    chain,
    differ,
    execute,
    layer,
    outputs_and_gradients,
    run_python,
    seeded_noise,
    sequential,
    values,
)

X = batch(4, 4)


def test_modes_nest_and_restore(kind, execution):
    net = execute(chain(kind), execution)
    assert differ(net(X), net(X))
    with hold_noise(net):
        held = net(X)
        with fresh_noise(net):
            assert differ(net(X), net(X))
            with no_noise(net):
                off = net(X)
                assert_close(net(X), off, 0)
        with hold_noise(net):
            inner = net(X)
            resample_noise(net)
            assert differ(inner, net(X))
        with pytest.raises(KeyError), no_noise(net):
            raise KeyError
        assert_close(net(X), held, 0)
    assert differ(held, inner)
    assert differ(held, off)
    assert differ(net(X), net(X))


def test_a_child_of_a_hybridized_parent_obeys(kind, execution):
    net = execute(sequential(chain(kind)), execution)
    first, second = net[0]
    net(X)
    with no_noise(first), hold_noise(second):
        before = net(X)
        assert_close(before, second(first(X)))
        resample_noise(net)
        assert differ(net(X), before)
        assert_close(net(X), second(first(X)))


def test_a_seed_fixes_the_draw_across_processes(kind):
    code = """
import sys, gluon_noisy, helpers
net = helpers.execute(helpers.chain(sys.argv[1]), "static")
with gluon_noisy.hold_noise(net, seed=11):
    print(*net(helpers.batch(4, 4)).asnumpy().ravel())
"""
    printed = run_python(code, kind, cwd=ROOT / "tests").stdout
    net = chain(kind)
    with hold_noise(net):
        resample_noise(net, seed=np.int64(11))
        assert_close(net(X), np.array(printed.split(), float).reshape(4, 3))


def test_a_seed_leaves_the_global_stream_alone(kind):
    net = layer(kind)
    mx.random.seed(1)
    expected = net(X)
    mx.random.seed(1)
    with hold_noise(net, seed=5):
        net(X)
    assert_close(net(X), expected, 0)


def test_an_unseeded_draw_follows_the_global_seed(kind):
    net = chain(kind)
    outputs = []
    with hold_noise(net):
        for seed in (1, 1, 2):
            mx.random.seed(seed)
            resample_noise(net)
            outputs.append(net(X))
    assert_close(outputs[0], outputs[1], 0)
    assert differ(outputs[0], outputs[2])


@pytest.mark.parametrize("seed", [None, 3])
def test_two_layers_never_share_a_draw(kind, execution, seed):
    left = layer(kind, prefix="same_")
    right = Noisy(3, in_units=4, noisy_distribution=kind, prefix="same_", params=left.params)
    net = execute(TwoHeads(nn.Flatten(), left, right), execution)
    with hold_noise(net, seed):
        assert differ(*net(X))


def test_a_layer_used_twice_holds_one_draw(kind, execution):
    twice = layer(kind)
    net = execute(TwoHeads(nn.Flatten(), twice, twice), execution)
    assert differ(*net(X))
    with hold_noise(net):
        assert_close(*net(X), 0)


@pytest.mark.parametrize("rows", [4, 30])
def test_late_backwards_keep_their_own_noise(kind, execution, rows):
    net, x = execute(chain(kind), execution), batch(rows, 4)
    with hold_noise(net, seed=1):
        expected = outputs_and_gradients(net, x)[2:]
        with mx.autograd.record():
            losses = [(net(x.copy()) ** 2).sum() / 2 for _ in range(2)]
            resample_noise(net)
            net(x)
    for loss in losses:
        loss.backward()
        assert_all_close([p.grad() for p in net.collect_params().values()], expected)


def test_held_noise_ignores_per_sample(kind, execution):
    shared, separate = (execute(chain(kind, per_sample=x), execution) for x in (False, True))
    with hold_noise(shared, seed=1), hold_noise(separate, seed=1):
        assert_close(shared(X), separate(X), 0)


@pytest.mark.parametrize(
    ("flatten", "shape"),
    [(True, (5, 4)), (True, (5, 2, 2)), (False, (5, 4)), (False, (5, 5, 2, 4))],
)
def test_each_row_uses_its_own_weights(execution, flatten, shape):
    net = execute(layer("factorised", flatten=flatten), execution)
    x = batch(*shape)
    mean, sigma, bias, bias_sigma = values(net)
    noise = seeded_noise(np.random.default_rng(2), "factorised", 3, 4, rows=5)
    expected = [
        (row.ravel() if flatten else row) @ (mean + sigma * e).T + bias + bias_sigma * e_bias
        for row, e, e_bias in zip(x.asnumpy(), *noise)
    ]
    with hold_noise(net, seed=2, rows=5):
        assert_close(net(x), np.stack(expected))


@pytest.mark.parametrize("seed", [None, 9])
@pytest.mark.parametrize("as_mask", [list, np.array, mx.nd.array])
@pytest.mark.parametrize("mask", [[False, True, False, True], [False] * 4, [True] * 4])
def test_only_masked_rows_change(execution, seed, as_mask, mask):
    net = execute(chain("factorised"), execution)
    with hold_noise(net, rows=4):
        before = net(X)
        resample_noise(net, seed, rows=as_mask(mask))
        assert (net(X) != before).asnumpy().any(axis=1).tolist() == mask
        resample_noise(net)
        assert (net(X) != before).asnumpy().all()


@pytest.mark.parametrize("length", [1, 3])
def test_a_batch_must_have_the_held_rows(execution, length):
    net = execute(chain("factorised"), execution)
    net(batch(length, 4))
    with hold_noise(net, rows=4), pytest.raises(ValueError, match="rows=4, but got a batch"):
        net(batch(length, 4))


@pytest.mark.parametrize("control", [no_noise, hold_noise, fresh_noise, resample_noise])
def test_control_needs_an_initialised_noisy_network(control):
    with pytest.raises(ValueError, match="net has no Noisy"):
        control(nn.Dense(2))
    with pytest.raises(ValueError, match="not initialized"):
        control(Noisy(2, in_units=2))
    with pytest.raises(TypeError, match="net must be a Gluon Block"):
        control(layer("factorised").collect_params())


def test_bad_control_arguments_change_nothing():
    net = chain("factorised")
    with pytest.raises(ValueError, match=r"inside `with hold_noise"):
        resample_noise(net)
    with pytest.raises(ValueError, match="rows= needs factorised noise"):
        hold_noise(chain("independent"), rows=2)
    for name, bad in [("seed", -1), ("seed", 1.5), ("rows", 0), ("rows", [True])]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            hold_noise(net, **{name: bad})
    with hold_noise(net), pytest.raises(ValueError, match=r"hold_noise\(net, rows=n\)"):
        resample_noise(net, rows=[True])
    with hold_noise(net, rows=4):
        before = net(X)
        for bad, message in [([True], "length 4"), (4, "length 4"), ([0, 1, 2, 3], "not indices")]:
            with pytest.raises(ValueError, match=message):
                resample_noise(net, rows=bad)
        assert_close(net(X), before, 0)


def test_holds_close_in_any_order(kind, execution):
    net = execute(chain(kind), execution)

    def episode(seed):
        with hold_noise(net, seed):
            while True:
                yield net(X)

    first, second = episode(1), episode(2)
    next(first)
    held = next(second)
    first.close()
    assert_close(next(second), held, 0)
    second.close()
    assert differ(net(X), net(X))


def test_a_decorator_holds_the_seeds_draw_at_every_call(kind):
    net = chain(kind)
    seeded, unseeded = (hold_noise(net, seed)(lambda: net(X)) for seed in (1, None))
    with hold_noise(net, 1):
        expected = net(X)
    assert_all_close([seeded(), seeded()], [expected] * 2, 0)
    assert differ(unseeded(), unseeded())
    assert differ(net(X), net(X))


@pytest.mark.parametrize("control", [no_noise, hold_noise])
def test_a_switch_reaches_a_layer_that_was_added_after_it_was_made(kind, execution, control):
    net = execute(chain(kind), execution)
    decorated, block = control(net)(lambda: (net(X), net(X))), control(net)
    decorated()
    net.add(layer(kind, 2, 3))
    assert_close(*decorated(), 0)
    with block:
        assert_close(net(X), net(X), 0)
    assert differ(net(X), net(X))


def test_a_decorator_refuses_a_body_that_would_run_outside_it():
    def generator():
        yield

    async def coroutine():
        pass

    for function in (generator, coroutine):
        with pytest.raises(TypeError, match="put a `with` block inside"):
            no_noise(layer("factorised"))(function)


@pytest.mark.parametrize("job", ["call", "resample", "to_dense"])
def test_work_keeps_its_modes_when_another_thread_leaves_the_hold(kind, job):
    net = execute(TwoHeads(chain(kind), layer(kind, 2, 3), layer(kind, 2, 3)), "static")
    with hold_noise(net, seed=1):
        held = net(X)
    with no_noise(net):
        off = net(X)
    stop = threading.Event()

    def enter_and_leave():
        while not stop.is_set():
            with hold_noise(net, seed=1):
                stop.wait(1e-4)

    def work():
        if job == "resample":
            resample_noise(net, seed=1)
        return (to_dense(net, "held") if job == "to_dense" else net)(X)

    other, interval, refusals = (
        threading.Thread(target=enter_and_leave),
        sys.getswitchinterval(),
        [],
    )
    sys.setswitchinterval(1e-6)
    with no_noise(net):
        other.start()
        try:
            for _ in range(300):
                try:
                    outputs = work()
                except ValueError as error:
                    refusals.append(str(error))
                else:
                    assert_all_close(outputs, held if differ(outputs[0], off[0]) else off)
        finally:
            stop.set()
            other.join()
            sys.setswitchinterval(interval)
    assert all("needs held noise" in refusal for refusal in refusals)


def test_a_hybridized_call_reads_its_held_noise_before_it_lets_other_threads_in(kind, monkeypatch):
    net = execute(chain(kind), "static")
    hold = hold_noise(net)

    class Interrupted:
        """The lock, after which another thread leaves the hold at once."""

        def __enter__(self):
            pass

        def __exit__(self, *error):
            hold.__exit__(None, None, None)

    hold.__enter__()
    expected = net(X)
    monkeypatch.setattr("gluon_noisy._gluon.graph_cache.LOCK", Interrupted())
    assert_close(net(X), expected, 0)

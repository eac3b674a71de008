import mxnet as mx
import pytest

from gluon_noisy import Noisy, hold_noise, resample_noise, to_dense, to_noisy, try_gpu

from helpers import (
    assert_all_close,
    assert_close,
    batch,
    chain,
    differ,
    execute,
    outputs_and_gradients,
    values,
)


@pytest.mark.parametrize(
    ("gpus", "index", "expected"), [(0, 0, mx.cpu()), (2, 1, mx.gpu(1)), (2, 2, mx.cpu())]
)
def test_try_gpu(monkeypatch, gpus, index, expected):
    monkeypatch.setattr(mx.context, "num_gpus", lambda: gpus)
    assert try_gpu(index) == expected


def test_try_gpu_names_the_repair_of_an_overwritten_cuda_build(monkeypatch, tmp_path):
    (tmp_path / "mxnet_cu112-1.9.1.dist-info").mkdir()
    monkeypatch.setattr(mx, "__file__", str(tmp_path / "mxnet" / "__init__.py"))
    monkeypatch.setattr(mx.runtime.Features, "is_enabled", lambda self, name: False)
    with pytest.raises(RuntimeError, match=r"--force-reinstall --no-deps mxnet-cu112==1\.9\.1`"):
        try_gpu()
    monkeypatch.setattr(mx.runtime.Features, "is_enabled", lambda self, name: True)
    monkeypatch.setattr(mx.context, "num_gpus", lambda: 0)
    assert try_gpu() == mx.cpu()


def test_try_gpu_rejects_a_negative_index():
    with pytest.raises(ValueError, match="index"):
        try_gpu(-1)


def test_the_articles_example_runs_on_its_context(ctx):
    net = Noisy(5, in_units=10, weight_initializer=mx.init.Uniform(0.1))
    net.initialize(mx.init.Xavier(), ctx=ctx)
    y = net(mx.nd.arange(200, ctx=ctx).reshape((20, 10)))
    assert (y.asnumpy().shape, y.ctx) == ((20, 5), ctx)


@pytest.mark.parametrize("per_sample", [False, True])
def test_noise_follows_the_input(kind, execution, ctx, per_sample):
    net = execute(chain(kind, per_sample=per_sample), execution)
    net(batch(2, 4))
    with hold_noise(net):
        expected = outputs_and_gradients(net, batch(2, 4))
        net.collect_params().reset_ctx(ctx)
        x = batch(2, 4, ctx=ctx)
        assert_all_close(outputs_and_gradients(net, x), expected)
    assert net(x).ctx == ctx
    assert differ(net(x), net(x))


def train_step(net, contexts):
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    parts = mx.gluon.utils.split_and_load(batch(8, 4), contexts)
    with mx.autograd.record():
        losses = [(net(part) ** 2).sum() for part in parts]
    for loss in losses:
        loss.backward()
    trainer.step(8)


def test_data_parallel_training_equals_training_on_one_context(kind, execution, ctx):
    contexts = [mx.cpu(0), ctx]
    single, parallel = chain(kind), execute(chain(kind, contexts), execution)
    with hold_noise(single), hold_noise(parallel):
        for seed in range(3):
            for net, where in ((single, contexts[:1]), (parallel, contexts)):
                resample_noise(net, seed)
                train_step(net, where)
    assert_all_close(values(parallel), values(single))
    train_step(parallel, contexts)  # with fresh noise, which differs between the contexts
    for parameter in parallel.collect_params().values():
        assert_close(*parameter.list_data(), 1e-6)


def test_an_unseeded_draw_is_the_same_on_every_context(kind, execution, ctx):
    net = execute(chain(kind, [mx.cpu(0), ctx]), execution)
    with hold_noise(net):
        assert_close(net(batch(2, 4)), net(batch(2, 4, ctx=ctx)))


def test_conversion_keeps_the_contexts(kind, ctx):
    contexts = [mx.cpu(0), ctx]
    net = chain(kind, contexts)
    with hold_noise(net):
        dense = to_dense(net, "held")
        assert_close(dense(batch(2, 4, ctx=ctx)), net(batch(2, 4)))
    noisy = to_noisy(dense)
    assert all(p.list_ctx() == contexts for p in noisy.collect_params().values())
    train_step(noisy, contexts)

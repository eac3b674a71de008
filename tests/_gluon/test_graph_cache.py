"""Cached graphs follow the noise mode, and Gluon's own export stays right."""

import gc
import itertools
import weakref

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from gluon_noisy import hold_noise, no_noise, resample_noise

from helpers import (
    Counting,
    assert_all_close,
    assert_close,
    batch,
    chain,
    differ,
    execute,
    layer,
    noise_mode,
    output_variance,
    outputs_and_gradients,
    run_stock_mxnet,
    sequential,
)

X = batch(2, 4)
NEEDS_1_9 = pytest.mark.skipif(not hasattr(nn.Block, "save"), reason="needs MXNet 1.9")


def test_a_mode_that_was_used_before_is_not_traced_again(kind):
    net = execute(Counting(chain(kind)), "static")
    for rows in (2, 3, 2):
        for mode in ("held", "fresh", "off"):
            with noise_mode(net, mode, seed=rows):
                net(batch(rows, 4))
        assert net.traces == 1 + 3  # the first finds the layers' shapes


def test_a_switch_inside_a_forward_pass_applies_to_its_part_alone(kind):
    class Both(Counting):
        switch = staticmethod(no_noise)

        def hybrid_forward(self, F, x):
            outside = super().hybrid_forward(F, x)
            with self.switch(self.body):
                return outside, self.body(x)

    net = execute(Both(layer(kind)), "static")
    for _ in range(3):
        assert differ(*net(X))
        with no_noise(net):
            assert_close(*net(X), 0)
    assert net.traces == 1 + 2


@pytest.mark.parametrize("outer", ["fresh", "held"])
@pytest.mark.parametrize("draw", [lambda x: hold_noise(x, seed=7).__enter__(), resample_noise])
def test_a_draw_inside_a_traced_forward_pass_is_refused(kind, outer, draw):
    class Drawing(Counting):
        def hybrid_forward(self, F, x):
            draw(self.body)
            return self.body(x)

    net = execute(Drawing(layer(kind)), "static")
    with noise_mode(net, outer), pytest.raises(ValueError, match="must wrap the call"):
        net(X)


@pytest.mark.parametrize(
    "replace_arrays",
    [
        lambda net: net.collect_params().reset_ctx(mx.cpu()),
        lambda net: net[0].cast("float32"),
        lambda net: [net.collect_params().setattr("grad_req", x) for x in ("null", "write")],
    ],
)
def test_gradients_reach_replaced_arrays(kind, execution, replace_arrays):
    net = execute(chain(kind), execution)
    with hold_noise(net):
        expected = outputs_and_gradients(net, X)
        with no_noise(net):
            outputs_and_gradients(net, X)
        replace_arrays(net)
        net.collect_params().zero_grad()
        assert_all_close(outputs_and_gradients(net, X), expected)


def test_two_parents_of_one_layer_both_obey(kind):
    shared = layer(kind)
    parents = [execute(sequential(shared), "hybridized") for _ in range(2)]
    assert differ(parents[0](X), parents[1](X))
    with hold_noise(parents[0]):
        assert_close(parents[0](X), parents[1](X), 0)


def test_a_layer_added_after_hybridize_obeys(kind):
    net = execute(chain(kind), "hybridized")
    net(X)
    net.add(layer(kind, 2, 3))
    assert net(X).shape == (2, 2)
    with no_noise(net):
        assert_close(net(X), net(X), 0)


def test_a_plain_block_around_hybridized_children_obeys(kind):
    net = nn.Sequential()
    net.add(chain(kind), nn.Lambda("relu"))
    net.hybridize()
    net(X)
    with hold_noise(net):
        assert_close(net(X), net(X), 0)


def test_a_dropped_network_is_collected(kind):
    shared = layer(kind)
    net = execute(Counting(shared), "static")
    with hold_noise(net):
        net(X)
    reference = weakref.ref(net)
    del net
    gc.collect()
    assert reference() is None


@NEEDS_1_9
def test_a_restored_architecture_is_not_frozen(kind, tmp_path):
    saved = execute(chain(kind), "hybridized")
    with no_noise(saved):
        expected = saved(X)
        saved.save(str(tmp_path / "net"))
    net = chain(kind)
    net.load(str(tmp_path / "net"))
    assert differ(net(X), net(X))
    with no_noise(net):
        assert_close(net(X), expected)


def test_a_bare_symbol_refuses_held_noise(kind):
    net = layer(kind)
    assert net(mx.sym.var("data")).infer_shape(data=(7, 4))[1] == [(7, 3)]
    with hold_noise(net), pytest.raises(ValueError, match="noise='held'"):
        net(mx.sym.var("data"))


@pytest.mark.parametrize("mode", ["held", "off"])
def test_gluon_export_takes_the_current_mode_without_a_forward(kind, mode, tmp_path):
    net, prefix = execute(chain(kind), "static"), str(tmp_path / "net")
    net(batch(100, 4))
    with noise_mode(net, mode):
        net.export(prefix)
        loaded = nn.SymbolBlock.imports(f"{prefix}-symbol.json", "data", f"{prefix}-0000.params")
        assert_close(loaded(X), net(X))
    assert differ(net(X), net(X))


SAMPLE_EXPORTS = """
for prefix in sys.argv[1:]:
    x = mx.nd.load(prefix + ".input")[0]
    block = mx.gluon.SymbolBlock.imports(prefix + "-symbol.json", "data", prefix + "-0000.params")
    symbol, arguments, auxiliary = mx.model.load_checkpoint(prefix, 0)
    module = mx.mod.Module(symbol, label_names=None)
    module.bind([("data", x.shape)], for_training=False)
    module.set_params(arguments, auxiliary)
    def predict(x):
        module.forward(mx.io.DataBatch([x]))
        return module.get_outputs()[0]
    np.save(prefix, [[run(x).asnumpy() for _ in range(4000)] for run in (block, predict)])
"""


def test_exported_weight_noise_has_the_right_variance_in_stock_mxnet(tmp_path):
    variances = {}  # one process samples every export, since starting it takes seconds
    for kind, per_sample in itertools.product(["independent", "factorised"], [False, True]):
        noisy = layer(kind, use_bias=False, per_sample=per_sample)
        net, prefix = execute(sequential(noisy), "static"), str(tmp_path / f"{kind}-{per_sample}")
        net(batch(100, 4))  # a batch for which the graph in use builds its weights
        net.export(prefix)
        mx.nd.save(f"{prefix}.input", [X])
        variances[prefix] = output_variance(kind, noisy, X)
    run_stock_mxnet(SAMPLE_EXPORTS, *variances)
    for prefix, variance in variances.items():
        for outputs in np.load(f"{prefix}.npy"):
            np.testing.assert_allclose(outputs.var(0), variance, rtol=0.12, err_msg=prefix)


@pytest.mark.skipif(not mx.runtime.Features().is_enabled("MKLDNN"), reason="needs MKLDNN")
def test_mkldnn_partitioning_does_not_freeze_the_noise(kind):
    noisy = layer(kind, use_bias=False)
    net, x = execute(sequential(noisy), "static"), batch(60, 4)
    net(x)
    net.optimize_for(x, backend="MKLDNN", static_alloc=True, static_shape=True)
    outputs = np.stack([net(x).asnumpy() for _ in range(4000)])
    np.testing.assert_allclose(outputs.var(0), output_variance(kind, noisy, x), rtol=0.15)
    with hold_noise(net):
        for _ in range(2):
            assert_close(net(x), noisy(x))
            resample_noise(net)


def test_graphs_made_for_one_shape_do_not_block_another():
    large = sequential(layer("factorised", 1024, 512), layer("factorised", 2, 1024))
    net = execute(Counting(large), "static")

    def visit_every_graph():
        with hold_noise(net, rows=4):
            net(batch(4, 512))
        with hold_noise(net):
            for rows in (2, 3, 5, 64):
                assert_close(net(batch(rows, 512)), large[1](large[0](batch(rows, 512))))
        return net.traces

    assert visit_every_graph() == visit_every_graph()


def test_every_number_of_held_rows_shares_one_graph(execution):
    body = chain("factorised")
    net, traces = execute(Counting(body), execution), set()
    body.hybridize(False)
    for rows in range(1, 9):
        with hold_noise(net, rows=rows):
            x = batch(rows, 4)
            assert_all_close(outputs_and_gradients(net, x), outputs_and_gradients(body, x))
        traces.add(net.traces)
    assert len(traces) == (8 if execution == "imperative" else 1)


def test_the_work_of_tracing_is_linear_in_the_layers(monkeypatch):
    def nodes_inferred(depth):
        sizes, infer = [], mx.sym.Symbol.infer_shape_partial

        def counted(symbol, **shapes):
            sizes.append(len(symbol.get_internals()))
            return infer(symbol, **shapes)

        parts = [(layer("factorised", 4), nn.Activation("tanh")) for _ in range(depth)]
        net = execute(sequential(*(block for part in parts for block in part)), "hybridized")
        with monkeypatch.context() as patch:
            patch.setattr(mx.sym.Symbol, "infer_shape_partial", counted)
            net(X)
        return sum(sizes)

    assert nodes_inferred(50) < 13 * nodes_inferred(5)


def test_a_forward_pass_that_differs_at_each_trace_never_takes_a_batch_for_one_row():
    class Restless(Counting):
        def hybrid_forward(self, F, x):
            self.traces += 1
            parts = [x.slice_axis(0, 0, 1), x][:: (-1) ** self.traces]
            return [self.body(part) for part in parts][:: (-1) ** self.traces]

    net = execute(Restless(layer("independent")), "hybridized")
    y = net(batch(1, 4).tile((3, 1)))[1].asnumpy()
    assert_close(y, np.tile(y[0], (3, 1)))


@NEEDS_1_9
def test_a_layer_put_in_a_block_that_was_hybridized_empty_obeys(kind):
    net = execute(sequential(), "static")
    net.add(noisy := layer(kind))
    with hold_noise(net):
        for _ in range(2):
            assert_close(net(X), noisy(X))
    assert differ(net(X), net(X))

"""Noisy goes wherever Dense goes: each Gluon usage, under every formula and execution mode.

The reference is a stock Dense that is not hybridized, with the noise in its weights. It gets a held
draw from NumPy. For fresh noise, each normal number is made a constant; _noise/ tests the law.
"""

import copy
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from gluon_noisy import Noisy, export, fresh_noise, hold_noise, no_noise
from gluon_noisy._noise import box_muller, draws, formulas
from gluon_noisy._noise.samplers import Sampler

from helpers import (
    CONTROL_FLOW,
    Program,
    assert_all_close,
    assert_close,
    batch,
    execute,
    layer,
    noise_mode,
    seeded_noise,
    sequential,
    values,
)

NAMES = ("weight", "weight_sigma", "bias", "bias_sigma")
NORMAL = 0.7  # the constant


class Case(NamedTuple):
    formula: str  # when no gradient is recorded
    kind: str
    mode: str
    rows: int

    def noisy(self, **options):
        return layer(self.kind, 4, 4, per_sample=self.mode == "per_sample", **options)

    def open(self, net):
        if self.mode == "rows":
            return hold_noise(net, seed=[7] * self.rows)
        return noise_mode(net, self.mode)

    def noise(self):
        """(εw, εb)"""
        if self.mode in ("held", "rows"):
            return seeded_noise(np.random.default_rng(7), self.kind, 4, 4)
        if self.mode == "off":
            return 0, 0
        return NORMAL, NORMAL**0.5 if self.kind == "factorised" else NORMAL

    def pair(self, **options):
        """A Noisy, the Dense that it must equal, and (εw, εb) if they give σ's gradients."""
        noisy, dense = self.noisy(**options), nn.Dense(4, in_units=4, **options)
        noise = self.noise()
        # Noise from a variance is linear in x, as a Dense is, only if the bias alone has it.
        is_known = self.formula != "independent_per_sample"
        if not is_known:
            noisy.weight_sigma.data()[:] = 0
        dense.initialize()
        arrays = values(noisy)
        for parameter, mean, sigma, e in zip(
            dense.params.values(), arrays[::2], arrays[1::2], noise
        ):
            parameter.data()[:] = mean + sigma * e
        return noisy, dense, (noise if is_known else None)


CASES = [
    Case("means", "factorised", "off", 3),
    Case("factorised_two_products", "factorised", "held", 3),
    Case("factorised_two_products", "factorised", "fresh", 1),
    Case("factorised_two_products", "factorised", "rows", 70),
    Case("built", "factorised", "held", 70),
    Case("built", "factorised", "fresh", 70),
    Case("factorised_per_sample", "factorised", "per_sample", 3),
    Case("independent_two_products", "independent", "held", 1),
    Case("independent_two_products", "independent", "fresh", 2),
    Case("built", "independent", "held", 20),
    Case("independent_per_sample", "independent", "fresh", 1),
    Case("independent_per_sample", "independent", "per_sample", 3),
]


@pytest.fixture(params=CASES, ids=lambda case: "-".join(map(str, case)))
def case(request, monkeypatch):
    sample = Sampler._sample
    monkeypatch.setattr(Sampler, "_sample", lambda *args, **kw: sample(*args, **kw) * 0 + NORMAL)
    monkeypatch.setattr(box_muller, "fill_with_normals", lambda out, bits: out.fill(NORMAL))
    monkeypatch.setattr(draws, "_factor_graphs", draws._FactorGraphs())  # they contain samplers
    return request.param


def results(net, inner, x):
    """The output, without and with recording, and the gradients by name."""
    x = x.copy()
    x.attach_grad()
    found = {"inference": net(x)}
    with mx.autograd.record():
        found["output"] = net(x)
        loss = (found["output"] * found["output"]).sum()
    loss.backward()
    found["x"] = x.grad
    for name in NAMES:
        if (parameter := getattr(inner, name, None)) is not None and parameter.grad_req != "null":
            found[name] = parameter.grad(x.ctx)
    return {name: array.asnumpy() for name, array in found.items()}


def assert_conforms(actual, expected, noise):
    for name, value in actual.items():
        if not name.endswith("_sigma"):
            assert_close(value, expected[name], 3e-5)
        elif noise is not None:
            mean_gradient = expected[name.removesuffix("_sigma")]
            assert_close(value, mean_gradient * noise[name == "bias_sigma"], 3e-5)


def test_each_case_runs_its_formula(case, execution, monkeypatch):
    used = []

    def spy(formula, *arguments):
        used.append(formula.__name__)
        return formula(*arguments)

    for name in {case.formula for case in CASES}:
        monkeypatch.setattr(formulas, name, partial(spy, getattr(formulas, name)))
    net = execute(sequential(nn.Flatten(), case.noisy()), execution)
    with case.open(net):
        net(batch(case.rows, 4))
        assert used[-1] == case.formula
        if case.formula == "built":
            with mx.autograd.record():
                net(batch(16, 4))
            assert used[-1] == "built"


PROGRAMS = {
    "one call": lambda F, n, x: n(x),
    "reuse": lambda F, n, x: n(F.tanh(n(x))),
    "residual": lambda F, n, x: x + n(x),
    "three axes": lambda F, n, x: n(x.reshape((0, 2, 2))),
    "stop_gradient": lambda F, n, x: (n(x) - F.stop_gradient(n(2 * x))) ** 2,
    "double Q": lambda F, n, x: n(x).max(axis=1) - n(2 * x).pick(n(-x).argmax(axis=1)),
    **CONTROL_FLOW,
    "stacked outputs": lambda F, n, x: F.contrib.foreach(
        lambda row, _: (n(row), []), F.stack(x, -x), []
    )[0],
    "in and after a loop": lambda F, n, x: n(CONTROL_FLOW["foreach"](F, n, x)),
    "in and after a branch": lambda F, n, x: n(CONTROL_FLOW["cond"](F, n, x)),
    "after a mask": lambda F, n, x: n(n(F.contrib.boolean_mask(x, F.ones_like(x.sum(axis=1))))),
}


@pytest.mark.parametrize(
    ("program", "use_bias"),
    [*((x, True) for x in PROGRAMS), *((x, False) for x in ("reuse", "stop_gradient", "foreach"))],
)
def test_programs(case, execution, program, use_bias):
    noisy, dense, noise = case.pair(use_bias=use_bias)
    net, x = execute(Program(PROGRAMS[program], noisy), execution), batch(case.rows, 4)
    expected = results(Program(PROGRAMS[program], dense), dense, x)
    with case.open(net):
        for _ in range(2):
            assert_conforms(results(net, noisy, x), expected, noise)


@pytest.mark.parametrize("use_bias", [True, False])
def test_a_layer_hybridized_alone_under_stop_gradient(case, execution, use_bias):
    """Gluon runs the smallest graphs operator by operator."""
    noisy, dense, noise = case.pair(use_bias=use_bias)
    x, program = batch(case.rows, 4), PROGRAMS["stop_gradient"]
    with case.open(execute(noisy, execution)):
        actual = results(Program(program, noisy), noisy, x)
    assert_conforms(actual, results(Program(program, dense), dense, x), noise)


def recast(net, x, folder):
    net[0].cast("float64")  # the parent's graph is not told
    return x.astype("float64")


def move(net, x, folder):
    net.collect_params().reset_ctx(mx.cpu(1))
    return x.as_in_context(mx.cpu(1))


def reload(net, x, folder):
    net.save_parameters(str(folder / "net"))
    net.initialize(force_reinit=True)
    net.load_parameters(str(folder / "net"))
    return x


def infer(net, x, folder):
    net.infer_shape(x)
    net.infer_type(x)
    return x


def hook(net, x, folder):
    net.register_op_hook(lambda *_: None)
    return x


@pytest.mark.filterwarnings("ignore:register_op_hook")
@pytest.mark.parametrize("change", [recast, move, reload, infer, hook])
@pytest.mark.parametrize("has_run", [False, True])
def test_changes_to_a_network(case, execution, change, has_run, tmp_path):
    noisy, dense, noise = case.pair()
    net, x = execute(sequential(noisy), execution), batch(case.rows, 4)
    expected = results(dense, dense, x)
    with case.open(net):
        if has_run:
            results(net, noisy, x)
        assert_conforms(results(net, noisy, change(net, x, tmp_path)), expected, noise)


@pytest.mark.parametrize("storage", ["csr", "row_sparse"])
def test_sparse_inputs(case, execution, storage):
    net, x = execute(sequential(case.noisy()), execution), batch(case.rows, 4).relu()
    outputs = []
    with case.open(net):
        for array in (x.tostype(storage), x):
            mx.random.seed(1)
            outputs.append(net(array))
    assert_close(*outputs)


def test_a_copy_made_before_the_first_call(case, execution):
    noisy, dense, _ = case.pair()
    net, x = copy.deepcopy(execute(sequential(noisy), execution)), batch(case.rows, 4)
    noisy.weight.data()[:] = 0
    with case.open(net):
        assert_close(net(x), dense(x))


def test_numpy_mode(case, execution, sampler, request):
    noisy, dense, noise = case.pair()
    x, weights = batch(case.rows, 4), values(noisy)
    expected = results(dense, dense, x)
    request.getfixturevalue("numpy_mode")
    noisy = Noisy(4, in_units=4, noisy_distribution=case.kind, per_sample=case.mode == "per_sample")
    noisy.initialize()
    for parameter, value in zip(noisy.params.values(), weights):
        parameter.set_data(mx.np.array(value))
    with case.open(net := execute(sequential(noisy), execution)):
        assert_conforms(results(net, noisy, x.as_np_ndarray()), expected, noise)


def test_nested_inputs_and_deferred_neighbours(case, execution):
    class Step(nn.HybridBlock):
        def __init__(self, head):
            super().__init__()
            self.cell, self.head, self.last = mx.gluon.rnn.LSTMCell(4), head, nn.Dense(2)

        def hybrid_forward(self, F, x, states):
            hidden, states = self.cell(x, states)
            return self.last(self.head(hidden)), states

    noisy, dense, _ = case.pair()
    net = execute(Step(noisy), execution)
    for neighbour in (net.cell, net.last):
        neighbour.initialize()
    x, states = batch(case.rows, 7), [batch(case.rows, 4, seed=seed) for seed in (2, 3)]
    with case.open(net):
        y, new_states = net(x, states)
    hidden, expected_states = net.cell(x, states)
    assert_all_close([y, *new_states], [net.last(dense(hidden)), *expected_states])


@pytest.mark.parametrize("program", ["one call", "foreach"])
def test_gluon_export_after_a_change_of_mode(case, program, tmp_path):
    noisy, dense, _ = case.pair()
    net, prefix = execute(Program(PROGRAMS[program], noisy), "static"), str(tmp_path / "net")
    with no_noise(net):
        net(batch(100, 4))
    with case.open(net):
        net.export(prefix)
    loaded = nn.SymbolBlock.imports(f"{prefix}-symbol.json", "data", f"{prefix}-0000.params")
    x = batch(case.rows, 4)
    assert_close(loaded(x), Program(PROGRAMS[program], dense)(x))


@pytest.mark.skipif(not mx.runtime.Features().is_enabled("MKLDNN"), reason="needs MKLDNN")
def test_optimize_for_after_a_change_of_mode(case):
    noisy, dense, _ = case.pair()
    net, x = execute(sequential(noisy), "static"), batch(case.rows, 4)
    with no_noise(net):
        net(x)
    with case.open(net):
        net.optimize_for(x, backend="MKLDNN", static_alloc=True, static_shape=True)
        assert_close(net(x), dense(x))
    with no_noise(net):
        assert_close(net(x), x.asnumpy() @ values(noisy)[0].T + values(noisy)[2])


def test_any_subset_can_be_frozen_or_accumulated(case, execution):
    noisy, x = case.noisy(), batch(case.rows, 4)
    net, parameters = execute(sequential(noisy), execution), list(noisy.params.values())
    x.attach_grad()

    def loss():
        mx.random.seed(1)
        with mx.autograd.record():
            return net(x).square().sum()

    with case.open(net):
        loss().backward()  # test_formulas.py checks these gradients against the mathematics
        whole = {p: p.grad().asnumpy() for p in parameters}
        subsets = [s for size in (1, 2, 3) for s in itertools.combinations(parameters, size)]
        for subset in subsets:
            gradients = mx.autograd.grad(loss(), [p.data() for p in subset])
            assert_all_close(gradients, [whole[p] for p in subset])
        for subset, request in zip([*subsets, parameters], itertools.cycle(["add", "write"])):
            for parameter in parameters:
                parameter.grad_req = request if parameter in subset else "null"
            net.collect_params().zero_grad()
            for _ in range(2):
                loss().backward()
            times = 2 if request == "add" else 1
            assert_all_close([p.grad() for p in subset], [whole[p] * times for p in subset])


def test_a_gradient_penalty(case, sampler):
    def penalised(inner):
        x = batch(case.rows, 4)
        x.attach_grad()
        with mx.autograd.record():
            (slope,) = mx.autograd.grad(mx.nd.sin(inner(x)), [x], create_graph=True)
            penalty = slope.square().sum()
        penalty.backward()
        names = [name for name in NAMES if hasattr(inner, name)]
        return {"x": x.grad.asnumpy()} | {n: getattr(inner, n).grad().asnumpy() for n in names}

    noisy, dense, noise = case.pair()
    with case.open(noisy):
        if case.mode in ("rows", "per_sample"):  # a stated limit, at any batch size
            with pytest.raises(mx.MXNetError, match="non-differentiable"):
                penalised(noisy)
        else:
            assert_conforms(penalised(noisy), penalised(dense), noise)


def test_threads_share_a_network_at_different_batch_sizes(case, execution):
    if (case.kind, case.mode) == ("independent", "fresh"):  # one of the batches has a single row
        case = case._replace(formula="independent_per_sample")
    noisy, dense, _ = case.pair()
    inner_switch = execution != "imperative"  # which other threads would see

    def program(F, n, x):
        with no_noise(n) if inner_switch and isinstance(n, Noisy) else nullcontext():
            n(x)
        return n(x)

    net = execute(Program(program, noisy), execution)
    sizes = [case.rows] * 4 if case.mode == "rows" else [1, 2, 20, 70]

    def serve(rows):
        x = batch(rows, 4)
        for _ in range(10):
            assert_close(net(x), dense(x))

    with case.open(net), ThreadPoolExecutor(4) as pool:
        serve(case.rows)
        list(pool.map(serve, sizes))
        serve(case.rows)


def test_no_thread_joins_the_first_run_of_a_graph(execution, monkeypatch):
    """MXNet infers its shapes then without a lock: a second thread can crash the process."""
    run, has_run, intruders = mx.nd.CachedOp.__call__, {}, []

    def slow_first_run(graph, *args, **options):
        if graph not in has_run:
            has_run[graph] = False
            time.sleep(0.05)
        elif not has_run[graph]:
            intruders.append(graph)
        result = run(graph, *args, **options)
        has_run[graph] = True
        return result

    monkeypatch.setattr(mx.nd.CachedOp, "__call__", slow_first_run)
    net, x = execute(sequential(layer("factorised")), execution), batch(3, 4)
    net(x)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(net, [x] * 4))
    assert len(has_run) > 1
    assert not intruders


LOOPS = {
    "foreach": lambda F, n, x: F.contrib.foreach(lambda row, _: (n(row), []), F.stack(x, x), [])[0],
    "while_loop": lambda F, n, x: F.contrib.while_loop(
        lambda v: v.sum() == v.sum(), lambda v: ([n(v)], [v + 0]), [x], max_iterations=2
    )[0][0],
    "cond": lambda F, n, x: F.stack(
        *[F.contrib.cond(x.sum() == x.sum(), lambda: n(x), lambda: x) for _ in range(2)]
    ),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("per_sample", [False, True])
def test_control_flow_draws_anew_at_each_iteration(kind, execution, loop, per_sample, tmp_path):
    net = Program(LOOPS[loop], layer(kind, 4, 4, use_bias=False, per_sample=per_sample))
    x = batch(1, 4).tile((2, 1))
    files = export(execute(net, execution), tmp_path / "net", x, "fresh")
    for block in (net, nn.SymbolBlock.imports(files[0], "data", files[1])):
        outputs = np.concatenate([block(x).asnumpy() for _ in range(2)])
        assert len(np.unique(outputs[:, 0, 0])) == 4
        assert np.allclose(outputs[:, 0], outputs[:, 1]) != per_sample


def test_a_switch_inside_an_off_network_keeps_the_law_at_every_batch_size(execution):
    def program(F, n, x):
        with fresh_noise(n):
            return n(x)

    net = execute(Program(program, layer("independent")), execution)
    with no_noise(net):
        net(batch(1, 4))
        y = net(batch(1, 4).tile((3, 1))).asnumpy()
        next_call = net(batch(1, 4)).asnumpy()
    assert_close(y, np.tile(y[0], (3, 1)))
    assert np.abs(y[0] - next_call[0]).min() > 1e-4


@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
def test_weight_decay_shrinks_the_means_alone(kind, optimiser):
    net = layer(kind)
    before = values(net)
    trainer = mx.gluon.Trainer(net.collect_params(), optimiser, {"wd": 0.1})
    with mx.autograd.record():
        loss = net(batch(2, 4)) * 0
    loss.backward()
    trainer.step(1)
    changed = [(a != b).any() for a, b in zip(before, values(net))]
    assert changed == [True, False, True, False]

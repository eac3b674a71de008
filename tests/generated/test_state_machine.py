"""Random sequences of operations on one network, each output checked against a NumPy model.

Set GLUON_NOISY_SEQUENCES for a longer run.
"""

import os
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial

import mxnet as mx
import numpy as np
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from mxnet.gluon import nn

import gluon_noisy as gn

from helpers import (
    EXECUTIONS,
    Program,
    assert_close,
    batch,
    execute,
    f,
    randomise,
    seeded_noise,
    sequential,
    values,
)

WIDTHS = [3, 4, 1, 2]
HELD_ROWS = 3
TOLERANCE = 2e-4
# Each block that can be controlled, hybridized or called, and the layers in it.
BLOCKS = {"net": [0, 1, 2], "body": [0, 1], "first": [0], "second": [1], "last": [2]}


def flow_program(flow, width, F, n, x):
    """A loop calls `n` twice and returns the second output; `cond` calls it once.

    The output is a state whose first value depends on x. With Dense too, MXNet's while_loop cannot
    record stacked outputs, and gives wrong gradients if a state starts as a constant.
    """
    zero = F.BlockGrad(x.sum() * 0).astype("float32")  # `cond` takes no other type
    start = x.sum(axis=1, keepdims=True).tile((1, width))
    if flow == "foreach":
        return F.contrib.foreach(lambda row, y: ([], y * 0 + n(row)), F.stack(x, x), start)[1]
    if flow == "cond":
        return F.contrib.cond(zero == 0, lambda: n(x), lambda: -n(x))
    steps = F.contrib.while_loop(
        lambda i, y: i < 2, lambda i, y: ([], [i + 1, y * 0 + n(x)]), [zero, start], 2
    )
    return steps[1][1]


blocks = st.sampled_from(["net", *BLOCKS])
batch_sizes = st.sampled_from([1, 3, 20, 70])
seeds = st.integers(0, 9)
row_seeds = st.lists(st.integers(0, 3), min_size=HELD_ROWS, max_size=HELD_ROWS)
scales = st.sampled_from([1, 0, 0.5, 2])


class GlobalStream:
    """MXNet's normal numbers after `mx.random.seed(seed)`, with the interface of NumPy's."""

    def __init__(self, seed):
        self.seed, self.shapes = seed, ()

    def standard_normal(self, shape, dtype=None):
        self.shapes += (shape,)
        return last_draw(self.seed, self.shapes)


class StreamByRow:
    """Each row's numbers come from a generator of its own."""

    def __init__(self, seeds):
        self.generators = [np.random.default_rng(seed) for seed in seeds]

    def standard_normal(self, shape, dtype):
        return np.stack([rng.standard_normal(shape[1], dtype) for rng in self.generators])


def seeded_stream(seed):
    return StreamByRow(seed) if isinstance(seed, list) else np.random.default_rng(seed)


@cache  # seeding MXNet takes milliseconds
def last_draw(seed, shapes):
    mx.random.seed(seed)
    return [mx.np.random.normal(size=shape) for shape in shapes][-1].asnumpy()


@dataclass
class ModelLayer:
    kind: str
    use_bias: bool
    per_sample: bool
    weights: list  # μw, σw, μb, σb
    opened: dict = field(default_factory=dict)  # the noise of each open block, oldest first

    @property
    def noise(self):
        """Either "fresh", "off", or (εw, εb, scale), with a leading axis if held by rows."""
        return [*self.opened.values()][-1] if self.opened else "fresh"

    @property
    def rows(self):
        return HELD_ROWS if isinstance(self.noise, tuple) and self.noise[1].ndim == 2 else None

    def draw(self, rng, rows=None):
        return seeded_noise(rng, self.kind, *self.weights[0].shape, self.use_bias, rows)

    def noise_by_row(self, x, stream, one_vector):
        """(εw, εb) for each row."""
        (q, p), n = self.weights[0].shape, len(x)
        if self.noise == "off":
            noise = np.zeros((q, p)), np.zeros(q)
        elif self.noise != "fresh":
            noise = [e * self.noise[2] for e in self.noise[:2]]
        elif not (self.per_sample or (one_vector and self.kind == "independent")):
            noise = self.draw(stream)
        elif self.kind == "factorised":
            b, a = (f(stream.standard_normal((n, width))) for width in (p, q))
            noise = a[:, :, None] * b[:, None, :], a
        else:  # the smallest ε that moves each output by its drawn number of deviations
            weight_part, bias_part = self.weights[1] * x[:, None, :], self.weights[3]
            deviation = np.sqrt((weight_part**2).sum(2) + bias_part**2 + 1e-30)
            z = stream.standard_normal((n, q)) / deviation
            noise = z[:, :, None] * weight_part, z * bias_part
        return np.broadcast_to(noise[0], (n, q, p)), np.broadcast_to(noise[1], (n, q))


def model_pass(layers, x, stream, one_vector):
    """The output of a tanh chain, and the gradients of its sum for the parameters."""
    tape = []
    for layer in layers:
        weight_noise, bias_noise = layer.noise_by_row(x, stream, one_vector)
        mean, sigma, bias, bias_sigma = layer.weights
        weight = mean + sigma * weight_noise
        y = np.tanh(np.einsum("nqp,np->nq", weight, x) + bias + bias_sigma * bias_noise)
        tape.append((layer, x, y, weight, weight_noise, bias_noise))
        x = y
    output, upstream, gradients = x, 1, []
    for layer, x, y, weight, weight_noise, bias_noise in reversed(tape):
        dz = upstream * (1 - y**2)
        dw = dz[:, :, None] * x[:, None, :]
        own = [dw, dw * weight_noise, dz, dz * bias_noise][: 4 if layer.use_bias else 2]
        gradients = [g.sum(0) for g in own] + gradients
        upstream = np.einsum("nq,nqp->np", dz, weight)
    return output, gradients


class NoisyNetwork(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.prefix = os.path.join(self.folder.name, "net")
        self.entered, self.recorded, self.saved = [], [], None
        self.dtype, self.contexts = "float32", [mx.cpu(0)]
        self.last_call = ("net", 1)

    @initialize(
        kinds=st.sampled_from(
            [["factorised"] * 3, ["independent"] * 3, ["factorised", "factorised", "independent"]]
        ),
        options=st.lists(st.tuples(st.booleans(), st.booleans()), min_size=3, max_size=3),
        execution=st.sampled_from(list(EXECUTIONS)),
    )
    def build(self, kinds, options, execution):
        self.layers, self.model = [], []
        for i, (kind, (use_bias, per_sample)) in enumerate(zip(kinds, options)):
            p, q = WIDTHS[i : i + 2]
            layer = gn.Noisy(
                q, "tanh", use_bias, in_units=p, noisy_distribution=kind, per_sample=per_sample
            )
            weights = [*values(randomise(layer, seed=i)), np.zeros(q), np.zeros(q)][:4]
            self.layers.append(layer)
            self.model.append(ModelLayer(kind, use_bias, per_sample, weights))
        body = sequential(*self.layers[:2])
        self.net = execute(sequential(body, self.layers[2]), execution)
        self.blocks = dict(zip(BLOCKS, [self.net, body, *self.layers]))
        self.programs = {}

    def teardown(self):
        while self.entered:
            self.leave(0, False)
        self.folder.cleanup()

    def models(self, name):
        return [self.model[i] for i in BLOCKS[name]]

    def check(
        self, run, name, size, seed, models=None, recording=False, knows_shape=True, passes=1
    ):
        models = models or self.models(name)
        size = HELD_ROWS if any(m.rows for m in models) else size
        ctx = self.contexts[seed % len(self.contexts)]
        x = batch(size, WIDTHS[BLOCKS[name][0]], dtype=self.dtype, ctx=ctx, seed=seed)
        stream, one_vector = GlobalStream(seed), size == 1 and knows_shape and not recording
        for _ in range(passes):
            expected, gradients = model_pass(models, x.asnumpy(), stream, one_vector)
        if any(m.noise == "fresh" for m in models):
            mx.random.seed(seed)
        x.attach_grad()  # so that a backward pass exists when every parameter is frozen
        with mx.autograd.record() if recording else nullcontext():
            y = run(x)
        assert (y.ctx, np.dtype(y.dtype)) == (ctx, self.dtype)
        assert_close(y, expected, TOLERANCE)
        return y, gradients

    @invariant()
    def the_last_call_is_still_right(self):
        name, size = self.last_call
        self.check(self.blocks[name], name, size, 0)

    @rule(name=blocks, size=batch_sizes, seed=seeds)
    def call(self, name, size, seed):
        self.check(self.blocks[name], name, size, seed)
        self.last_call = name, size

    @rule(name=blocks, execution=st.sampled_from(list(EXECUTIONS)))
    def hybridize(self, name, execution):
        execute(self.blocks[name], execution)

    def enter(self, name, manager, noises):
        manager.__enter__()
        self.entered.append(manager)
        for model, noise in zip(self.models(name), noises):
            model.opened[manager] = noise

    @rule(name=blocks, mode=st.sampled_from(["off", "fresh"]))
    def switch(self, name, mode):
        manager = (gn.no_noise if mode == "off" else gn.fresh_noise)(self.blocks[name])
        self.enter(name, manager, [mode] * 3)

    def usable(self, seed, models):
        """Only factorised noise takes a seed for each row."""
        is_refused = isinstance(seed, list) and any(m.kind == "independent" for m in models)
        return seed[0] if is_refused else seed

    @rule(name=blocks, seed=st.none() | seeds | row_seeds, by_rows=st.booleans(), scale=scales)
    def hold(self, name, seed, by_rows, scale):
        seed = self.usable(seed, self.models(name))
        factorised = all(m.kind == "factorised" for m in self.models(name))
        rows = HELD_ROWS if by_rows and factorised else None
        rng = GlobalStream(len(self.entered)) if seed is None else seeded_stream(seed)
        held_rows = HELD_ROWS if isinstance(seed, list) else rows
        noises = [(*m.draw(rng, held_rows), scale) for m in self.models(name)]
        mx.random.seed(len(self.entered))
        self.enter(name, gn.hold_noise(self.blocks[name], seed, rows=rows, scale=scale), noises)

    @precondition(lambda self: self.entered)
    @rule(index=st.integers(-1, 3), by_exception=st.booleans())
    def leave(self, index, by_exception):
        manager = self.entered.pop(index % len(self.entered))
        manager.__exit__(*((KeyError, KeyError(), None) if by_exception else [None] * 3))
        for model in self.model:
            model.opened.pop(manager, None)

    @precondition(lambda self: any(isinstance(m.noise, tuple) for m in self.model))
    @rule(
        name=blocks,
        seed=seeds | row_seeds,
        mask=st.none() | st.tuples(*[st.booleans()] * HELD_ROWS),
        scale=st.none() | scales,
    )
    def resample(self, name, seed, mask, scale):
        held = [m for m in self.models(name) if isinstance(m.noise, tuple)]
        if not held:
            return
        seed, mask = self.usable(seed, held), mask if all(m.rows for m in held) else None
        gn.resample_noise(self.blocks[name], seed, rows=mask, scale=scale)
        rng = seeded_stream(seed)
        for model in held:
            *old, old_scale = model.noise
            new = model.draw(rng, HELD_ROWS if isinstance(seed, list) else model.rows)
            if mask is not None:
                new = [np.where(mask, a.T, b.T).T for a, b in zip(new, old)]
            model.opened[[*model.opened][-1]] = (*new, old_scale if scale is None else scale)

    @rule(name=blocks, size=batch_sizes, seed=seeds)
    def record(self, name, size, seed):
        checked = self.check(self.blocks[name], name, size, seed, recording=True)
        self.recorded.append((name, *checked))

    @precondition(lambda self: self.recorded)
    @rule(index=st.integers(0, 5))
    def backward(self, index):
        name, y, expected = self.recorded.pop(index % len(self.recorded))
        y.backward()
        # With Dense too, MXNet then fails on any other recording that shares a frozen parameter.
        if any(p.grad_req == "null" for p in self.blocks[name].collect_params().values()):
            self.recorded.clear()
        for parameter, gradient in zip(self.blocks[name].collect_params().values(), expected):
            if parameter.grad_req != "null":
                assert_close(parameter.grad(y.ctx), gradient, TOLERANCE)

    @rule(requests=st.lists(st.sampled_from(["write", "null"]), min_size=12, max_size=12))
    def freeze(self, requests):
        self.recorded.clear()
        for parameter, request in zip(self.net.collect_params().values(), requests):
            parameter.grad_req = request

    @rule(
        flow=st.sampled_from(["foreach", "while_loop", "cond"]),
        name=blocks,
        execution=st.sampled_from(list(EXECUTIONS)),
        size=batch_sizes,
        seed=seeds,
        recording=st.booleans(),
    )
    def control_flow(self, flow, name, execution, size, seed, recording):
        if (flow, name, execution) not in self.programs:
            program = Program(
                partial(flow_program, flow, WIDTHS[BLOCKS[name][-1] + 1]), self.blocks[name]
            )
            self.programs[flow, name, execution] = execute(program, execution)
        program = self.programs[flow, name, execution]
        # Inside a traced loop, a layer cannot know that its input is one vector.
        is_known = execution == "imperative"
        self.recorded.clear()
        options = {"recording": recording, "knows_shape": is_known, "passes": 1 + (flow != "cond")}
        y, gradients = self.check(program, name, size, seed, **options)
        if recording:
            self.recorded.append((name, y, gradients))
            self.backward(0)

    @rule(size=batch_sizes, seed=seeds)
    def train(self, size, seed):
        self.recorded.clear()  # MXNet updates weights in place, under any pending backward
        total = []
        for i in range(len(self.contexts)):
            self.record("net", size, seed + i)
            total.append(self.recorded[0][2])
            self.backward(0)
        mx.gluon.Trainer(self.net.collect_params(), "sgd", {"learning_rate": 0.1}).step(size)
        gradients = (sum(parts) for parts in zip(*total))
        for model, layer in zip(self.model, self.layers):
            for i, (parameter, gradient) in enumerate(zip(layer.params.values(), gradients)):
                if parameter.grad_req != "null":
                    model.weights[i] = model.weights[i] - 0.1 / size * gradient

    @rule(dtype=st.sampled_from(["float32", "float64"]), layer_by_layer=st.booleans())
    def cast(self, dtype, layer_by_layer):
        self.recorded.clear()
        self.dtype = dtype
        for block in self.layers if layer_by_layer else [self.net]:
            block.cast(dtype)

    @rule(devices=st.sampled_from([[0], [1], [1, 0]]))
    def reset_ctx(self, devices):
        self.recorded.clear()
        self.contexts = [mx.cpu(i) for i in devices]
        self.net.collect_params().reset_ctx(self.contexts)

    @rule()
    def save(self):
        self.net.save_parameters(f"{self.prefix}.params")
        self.saved = [list(m.weights) for m in self.model]

    @precondition(lambda self: self.saved)
    @rule()
    def load(self):
        self.recorded.clear()
        self.net.load_parameters(f"{self.prefix}.params", cast_dtype=True)
        for model, weights in zip(self.model, self.saved):
            model.weights = list(weights)

    def models_for(self, noise):
        """The `noise=` to pass, since "held" is not always allowed, and the model for it."""
        modes = [m.noise for m in self.model]
        one_draw = "fresh" not in modes and not any(m.rows for m in self.model)
        if noise == "held" and one_draw and modes != ["off"] * 3:
            return noise, self.model
        noise = "off" if noise == "held" else noise
        return noise, [
            ModelLayer(m.kind, m.use_bias, m.per_sample, m.weights, {0: noise}) for m in self.model
        ]

    @rule(noise=st.sampled_from(["off", "held"]), size=batch_sizes, seed=seeds)
    def convert(self, noise, size, seed):
        noise, models = self.models_for(noise)
        dense = gn.to_dense(self.net, noise)
        self.check(dense, "net", size, seed, models)
        with gn.no_noise(noisy := gn.to_noisy(dense)):
            self.check(noisy, "net", size, seed, models)

    def imported(self, x):
        files = f"{self.prefix}-symbol.json", f"{self.prefix}-0000.params"
        block = nn.SymbolBlock.imports(files[0], "data", files[1], x.ctx)
        return block(x)

    @rule(noise=st.sampled_from(["off", "held", "fresh"]), size=batch_sizes, seed=seeds)
    def export(self, noise, size, seed):
        noise, models = self.models_for(noise)
        gn.export(self.net, self.prefix, batch(1, WIDTHS[0], dtype=self.dtype), noise)
        self.check(self.imported, "net", size, seed, models, knows_shape=False)

    @precondition(lambda self: self.net._cached_graph)
    @rule(size=batch_sizes, seed=seeds)
    def export_with_gluon(self, size, seed):
        self.net.export(self.prefix)
        self.check(self.imported, "net", size, seed, knows_shape=False)


TestNoisyNetwork = NoisyNetwork.TestCase
TestNoisyNetwork.settings = settings(
    max_examples=int(os.environ.get("GLUON_NOISY_SEQUENCES", 100)),
    stateful_step_count=15,
    phases=[Phase.generate],  # shrinking takes minutes, and the sequences are short
)

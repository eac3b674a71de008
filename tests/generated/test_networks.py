"""Random networks keep the contract's promises."""

import math
import tempfile
from dataclasses import dataclass
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mxnet.gluon import nn

import gluon_noisy as gn
from gluon_noisy._noise import draws

from helpers import (
    EXECUTIONS,
    Program,
    TwoHeads,
    as_list,
    assert_all_close,
    batch,
    execute,
    noise_mode,
    outputs_and_gradients,
    randomise,
    seeded_noise,
    sequential,
    values,
)

ACTIVATIONS = {None: lambda x: x, "tanh": np.tanh, "softrelu": lambda x: np.logaddexp(x, 0)}


@dataclass
class Recipe:
    shape: tuple
    dtype: str
    parts: list  # the options of each layer: in one chain, or in a body and two heads

    def build(self):
        parts = [sequential(*(gn.Noisy(dtype=self.dtype, **o) for o in p)) for p in self.parts]
        net = randomise(parts[0] if len(parts) == 1 else TwoHeads(*parts))
        return net, batch(*self.shape, dtype=self.dtype)

    @property
    def tolerance(self):
        return 1e-4 if self.dtype == "float32" else 1e-10

    def reference(self, weights, x, seed):
        """The outputs with the noise that `seed` holds, or with none."""
        weights, rng = iter(weights), np.random.default_rng(seed)

        def run(part, x):
            for o in part:
                noise = seeded_noise(
                    rng, o["noisy_distribution"], o["units"], o["in_units"], o["use_bias"]
                )
                noise = [e * (seed is not None) for e in noise]
                x = x.reshape(len(x), -1) if o["flatten"] else x
                x = x @ (next(weights) + next(weights) * noise[0]).T
                if o["use_bias"]:
                    x = x + next(weights) + next(weights) * noise[1]
                x = ACTIVATIONS[o["activation"]](x)
            return x

        hidden = run(self.parts[0], x.asnumpy())
        return [run(head, hidden) for head in self.parts[1:]] or [hidden]


@st.composite
def recipes(draw):
    def part(shape):
        layers = []
        for _ in range(draw(st.integers(1, 3))):
            flatten, units = draw(st.booleans()), draw(st.integers(1, 5))
            layers.append(
                {
                    "units": units,
                    "in_units": math.prod(shape[1:]) if flatten else shape[-1],
                    "flatten": flatten,
                    "use_bias": draw(st.booleans()),
                    "per_sample": draw(st.booleans()),
                    "activation": draw(st.sampled_from(list(ACTIVATIONS))),
                    "noisy_distribution": draw(st.sampled_from(["factorised", "independent"])),
                }
            )
            shape = (shape[0], units) if flatten else (*shape[:-1], units)
        return layers, shape

    shape = (draw(st.sampled_from([1, 2, 17, 60])), *draw(st.lists(st.integers(1, 4), max_size=3)))
    body, hidden = part(shape)
    heads = [part(hidden)[0] for _ in range(2 * draw(st.booleans()))]
    return Recipe(shape, draw(st.sampled_from(["float32", "float64"])), [body, *heads])


@settings(max_examples=80)
@given(recipes(), st.sampled_from([None, 1, 2]))
def test_held_and_off_match_numpy_on_every_path(recipe, seed):
    net, x = recipe.build()
    expected = recipe.reference(values(net), x, seed)
    with noise_mode(net, "off" if seed is None else "held", seed):
        imperative = outputs_and_gradients(net, x)
        for execution in EXECUTIONS:
            assert_all_close(as_list(execute(net, execution)(x)), expected, recipe.tolerance)
            assert_all_close(outputs_and_gradients(net, x), imperative, recipe.tolerance)
    if seed is None:
        gradients = [p.grad().asnumpy() for p in net.collect_params(".*sigma").values()]
        assert not any(gradient.any() for gradient in gradients)


def assert_fresh_paths_agree(net, x, tolerance):
    """Calls in a row, recorded or not, so that each must leave the stream where Python does."""
    results = []
    for execution in EXECUTIONS:
        execute(net, execution)
        mx.random.seed(1)
        results.append([*as_list(net(x)), *outputs_and_gradients(net, x), *as_list(net(x))])
    assert_all_close(results[1], results[0], tolerance)
    assert_all_close(results[2], results[0], tolerance)
    assert (results[0][0].asnumpy() != as_list(net(x))[0].asnumpy()).any()


@settings(max_examples=50)
@given(recipes())
def test_fresh_networks_agree_after_the_same_seed(recipe):
    assert_fresh_paths_agree(*recipe.build(), recipe.tolerance)


@st.composite
def tangles(draw):
    """Any wiring of a few layers: branches, layers used again, and results that are dropped."""
    options = st.fixed_dictionaries(
        {
            "noisy_distribution": st.sampled_from(["factorised", "independent"]),
            "per_sample": st.booleans(),
            "use_bias": st.booleans(),
            "units": st.sampled_from([4, 5]),
        }
    )
    layers = draw(st.lists(options, min_size=1, max_size=3))
    # Each step calls a layer on the sum of two earlier values.
    steps = [
        (draw(st.integers(0, len(layers) - 1)), *draw(st.tuples(*[st.integers(0, step)] * 2)))
        for step in range(draw(st.integers(2, 6)))
    ]
    outputs = draw(st.lists(st.integers(1, len(steps)), min_size=1, max_size=3, unique=True))
    return layers, steps, outputs


@pytest.mark.filterwarnings("ignore:Parameter .* is not used")
@settings(max_examples=80)
@given(tangles(), st.sampled_from([1, 3, 60]))
def test_any_wiring_agrees_after_the_same_seed(tangle, rows):
    layers, steps, outputs = tangle

    def program(F, body, x):
        results = [x]
        for index, left, right in steps:
            results.append(body[index](results[left] + results[right]).slice_axis(1, 0, 4))
        return [results[index] for index in outputs]

    body = sequential(*(gn.Noisy(activation="tanh", in_units=4, **options) for options in layers))
    # Five units count as wide, so NumPy's draws and MXNet's are mixed.
    with mock.patch.object(draws, "NUMPY_FROM_NUMBERS", 20):
        assert_fresh_paths_agree(randomise(Program(program, body)), batch(rows, 4), 1e-4)


@settings(max_examples=50)
@given(recipes(), st.sampled_from(list(EXECUTIONS)), st.sampled_from(["off", "held"]))
def test_copies_checkpoints_and_exports_match_numpy(recipe, execution, noise):
    net, x = recipe.build()
    execute(net, execution)(x)
    expected = recipe.reference(values(net), x, 3 if noise == "held" else None)
    with tempfile.TemporaryDirectory() as folder, gn.hold_noise(net, seed=3):
        dense = gn.to_dense(net, noise)
        symbol, parameters = gn.export(net, f"{folder}/net", x, noise)
        for block in (dense, nn.SymbolBlock.imports(symbol, "data", parameters)):
            assert_all_close(as_list(block(x)), expected, recipe.tolerance)
        noisy = gn.to_noisy(dense)
        assert_all_close(as_list(gn.to_dense(noisy)(x)), as_list(dense(x)), 0)
        net.save_parameters(f"{folder}/checkpoint")
        noisy.load_parameters(f"{folder}/checkpoint")
        assert gn.sigma_bar(noisy) == gn.sigma_bar(net)

"""Random networks keep the contract's promises."""

import math
import tempfile
from dataclasses import dataclass

import mxnet as mx
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from mxnet.gluon import nn

import gluon_noisy as gn

from helpers import (
    EXECUTIONS,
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
def recipes(draw, branches=(False, True)):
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
    heads = [part(hidden)[0] for _ in range(2 * draw(st.sampled_from(branches)))]
    return Recipe(shape, draw(st.sampled_from(["float32", "float64"])), [body, *heads])


@settings(max_examples=120)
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


@settings(max_examples=120)
@given(recipes(branches=[False]))
def test_fresh_chains_agree_after_the_same_seed(recipe):
    net, x = recipe.build()
    results = []
    for execution in EXECUTIONS:
        mx.random.seed(1)
        results.append([execute(net, execution)(x), *outputs_and_gradients(net, x)])
    assert_all_close(results[1], results[0], recipe.tolerance)
    assert_all_close(results[2], results[0], recipe.tolerance)
    assert (results[0][0].asnumpy() != results[0][1]).any()


@settings(max_examples=80)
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

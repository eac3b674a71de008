"""Switching the noise of a whole network: off, held or fresh."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Callable

import mxnet as mx
import numpy as np
from mxnet.gluon import Block

from ._checks import check_initialised, check_integer
from .layer import Noisy, noisy_layers
from .noise import FRESH, OFF, NoiseState, draw_arrays, draw_seeded


def no_noise(net: Block) -> AbstractContextManager[None]:
    """Use the means alone inside the block. The output equals Dense's; σ gets a zero gradient."""
    return _switched(_layers(net), lambda layer: OFF)


def fresh_noise(net: Block) -> AbstractContextManager[None]:
    """Draw new noise at every call inside the block: the default, restored within another mode."""
    return _switched(_layers(net), lambda layer: FRESH)


def hold_noise(
    net: Block, seed: int | None = None, *, rows: int | None = None
) -> AbstractContextManager[None]:
    """Use one draw for every call inside the block, on every context.

    Parameters
    ----------
    net : Block
    seed : int, optional
        Fixes the draw, and leaves MXNet's random stream alone. Without it, the draw follows
        ``mx.random.seed``.
    rows : int, optional
        Hold a separate draw for each of this many rows. Every batch must then have that length,
        and the noise must be factorised.
    """
    layers = _layers(net)
    generator = _generator(seed)
    if rows is not None:
        rows = check_integer("rows", rows, minimum=1)
        for layer in layers:
            if not layer.spec.factorised:
                raise ValueError(
                    f"rows= needs factorised noise, but {layer.name} has independent noise: build "
                    "it with noisy_distribution='factorised', or use per_sample=True unheld"
                )
    return _switched(layers, lambda layer: _new_draw(layer, rows, generator))


def resample_noise(net: Block, seed: int | None = None, *, rows: Any = None) -> None:
    """Give a new draw to each layer of `net` that is under `hold_noise`.

    Parameters
    ----------
    net : Block
    seed : int, optional
        As for `hold_noise`.
    rows : array of bool, optional
        Under ``hold_noise(net, rows=n)``, a mask of length n: only its true rows change.
    """
    layers = [layer for layer in _layers(net) if layer.noise_state.mode == "held"]
    if not layers:
        raise ValueError("resample_noise needs held noise: call it inside `with hold_noise(net):`")
    generator = _generator(seed)
    if rows is None:
        for layer in layers:
            layer.noise_state = _new_draw(layer, layer.noise_state.rows, generator)
        return
    indices = _masked_indices(rows, layers)
    if indices.size:
        with mx.autograd.pause():
            for layer in layers:
                layer.noise_state = _new_rows(layer, indices, generator)


@contextmanager
def _switched(layers: list[Noisy], state_for: Callable[[Noisy], NoiseState]) -> Iterator[None]:
    before = [layer.noise_state for layer in layers]
    try:
        for layer in layers:
            layer.noise_state = state_for(layer)
        yield
    finally:
        for layer, state in zip(layers, before):
            layer.noise_state = state


def _layers(net: Block) -> list[Noisy]:
    layers = list(dict.fromkeys(noisy_layers(net).values()))
    if not layers:
        raise ValueError("net has no Noisy layer: build it with Noisy, or convert it with to_noisy")
    check_initialised(p for layer in layers for p in (layer.weight, layer.weight_sigma))
    return layers


def _generator(seed: int | None) -> np.random.Generator | None:
    return None if seed is None else np.random.default_rng(check_integer("seed", seed, minimum=0))


def _placement(layer: Noisy) -> tuple[Any, mx.Context]:
    return layer.weight.dtype, layer.weight.list_ctx()[0]


def _new_draw(layer: Noisy, rows: int | None, generator: np.random.Generator | None) -> NoiseState:
    dtype, ctx = _placement(layer)
    if generator is None:
        draw = draw_arrays(layer.spec, dtype, ctx, rows)
    else:
        draw = draw_seeded(layer.spec, dtype, ctx, rows, generator)
    return NoiseState("held", draw, rows)


def _new_rows(
    layer: Noisy, indices: np.ndarray, generator: np.random.Generator | None
) -> NoiseState:
    dtype, ctx = _placement(layer)
    state = layer.noise_state
    where = mx.nd.array(indices, ctx, dtype="int64")
    if generator is None:
        new = draw_arrays(layer.spec, dtype, ctx, len(indices))
    else:
        # A seed gives each row its own draw, whichever rows are picked.
        every_row = draw_seeded(layer.spec, dtype, ctx, state.rows, generator)
        new = tuple(factor.take(where) for factor in every_row)
    old = state.held(ctx, dtype)
    draw = tuple(mx.nd.contrib.index_copy(a, where, b) for a, b in zip(old, new))
    return NoiseState("held", draw, state.rows)


def _masked_indices(rows: Any, layers: list[Noisy]) -> np.ndarray:
    mask = rows.asnumpy() if isinstance(rows, mx.nd.NDArray) else np.asarray(rows)
    for layer in layers:
        held_rows = layer.noise_state.rows
        if held_rows is None:
            raise ValueError(
                f"rows= needs a draw for each row, but {layer.name} holds one for the whole "
                "batch: use hold_noise(net, rows=n)"
            )
        if mask.shape != (held_rows,):
            raise ValueError(
                f"rows must be a mask of length {held_rows}, one flag for each held row, "
                f"got shape {mask.shape}"
            )
    if mask.dtype.kind not in "biuf" or (mask != mask.astype(bool)).any():
        raise ValueError(f"rows must be a mask of true and false values, not indices, got {mask}")
    return np.flatnonzero(mask)

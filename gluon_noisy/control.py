"""Switching the noise of a whole network: off, held or fresh."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any, Callable

import mxnet as mx
import numpy as np
from mxnet.gluon import Block

from ._checks import check_initialised, check_integer
from ._gluon.stack import current_trace
from ._imported import check_imported_noise
from ._noise.draws import draw_arrays, draw_seeded
from ._noise.modes import FRESH, LOCK, OFF, Mode
from .layer import Noisy, blocks_by_path, noisy_layers


class Switch:
    """A context manager, or a decorator, that puts some layers in a mode."""

    def __init__(self, layers: list[Noisy], new_modes: Callable[[], Sequence[Mode]]) -> None:
        self._layers, self._new_modes = layers, new_modes
        self._entries: list[object] = []

    def __enter__(self) -> None:
        modes, entry = self._new_modes(), object()
        with LOCK:
            self._entries.append(entry)
            for layer, mode in zip(self._layers, modes):
                layer._modes.open(entry, mode)

    def __exit__(self, *error: object) -> None:
        with LOCK:
            entry = self._entries.pop()
            for layer in self._layers:
                layer._modes.close(entry)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        deferred = inspect.isgeneratorfunction, inspect.iscoroutinefunction
        if any(test(function) for test in (*deferred, inspect.isasyncgenfunction)):
            raise TypeError(
                f"the body of {function.__name__} runs after its call returns, so a decorator "
                "cannot set its noise: put a `with` block inside it"
            )

        @functools.wraps(function)
        def switched(*args: Any, **kwargs: Any) -> Any:
            with Switch(self._layers, self._new_modes):
                return function(*args, **kwargs)

        return switched


def no_noise(net: Block) -> Switch:
    """Use the means alone inside the block. The output equals Dense's; σ gets a zero gradient."""
    layers = _layers(net, "off")
    return Switch(layers, lambda: [OFF] * len(layers))


def fresh_noise(net: Block) -> Switch:
    """Draw new noise at every call inside the block: the default, restored within another mode."""
    layers = _layers(net, "fresh")
    return Switch(layers, lambda: [FRESH] * len(layers))


def hold_noise(net: Block, seed: int | None = None, *, rows: int | None = None) -> Switch:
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
    layers = _layers(net, "held")
    _generator(seed)  # a bad seed fails here, not on entry
    if rows is not None:
        rows = check_integer("rows", rows, minimum=1)
        for layer in layers:
            if not layer._spec.factorised:
                raise ValueError(
                    f"rows= needs factorised noise, but {layer.name} has independent noise: build "
                    "it with noisy_distribution='factorised', or use per_sample=True unheld"
                )

    def new_modes() -> list[Mode]:
        _refuse_inside_a_trace("hold_noise")
        generator = _generator(seed)
        return [_new_draw(layer, rows, generator) for layer in layers]

    return Switch(layers, new_modes)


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
    _refuse_inside_a_trace("resample_noise")
    with LOCK:
        layers = noisy_layers(net).values()
        held = {x: x._modes.current for x in layers if x._modes.current.kind == "held"}
        owners = [layer._modes.owner() for layer in held]
    if not held:
        _layers(net, "held")  # it may name a deeper cause
        raise ValueError("resample_noise needs held noise: call it inside `with hold_noise(net):`")
    generator = _generator(seed)
    if rows is None:
        modes = [_new_draw(layer, mode.rows, generator) for layer, mode in held.items()]
    else:
        indices = _masked_indices(rows, held)
        if not indices.size:
            return
        with mx.autograd.pause():
            modes = [_new_rows(layer, mode, indices, generator) for layer, mode in held.items()]
    with LOCK:
        for layer, owner, mode in zip(held, owners, modes):
            layer._modes.replace(owner, mode)


def _refuse_inside_a_trace(name: str) -> None:
    if current_trace() is not None:
        raise ValueError(
            f"{name} must wrap the call of a hybridized block, not lie inside it: "
            "hybrid_forward runs only when the graph is traced"
        )


def _layers(net: Block, mode: str) -> list[Noisy]:
    blocks = blocks_by_path(net)
    check_imported_noise(blocks, mode)
    layers = list(dict.fromkeys(x for x in blocks.values() if isinstance(x, Noisy)))
    if layers:
        check_initialised(p for layer in layers for p in (layer.weight, layer.weight_sigma))
        return layers
    made_dense = [x._keeps_noisy_means for x in blocks.values() if hasattr(x, "_keeps_noisy_means")]
    if not made_dense:
        raise ValueError("net has no Noisy layer: build it with Noisy, or convert it with to_noisy")
    if mode != "off" or not all(made_dense):
        raise ValueError(
            f"net has no Noisy layer to switch to {mode!r}: to_dense or export has fixed its "
            "noise. If a forward pass makes this switch, use Gluon's net.export, which keeps σ"
        )
    return []


def _generator(seed: int | None) -> np.random.Generator | None:
    return None if seed is None else np.random.default_rng(check_integer("seed", seed, minimum=0))


def _placement(layer: Noisy) -> tuple[Any, mx.Context]:
    return layer.weight.dtype, layer.weight.list_ctx()[0]


def _new_draw(layer: Noisy, rows: int | None, generator: np.random.Generator | None) -> Mode:
    dtype, ctx = _placement(layer)
    if generator is None:
        draw = draw_arrays(layer._spec, dtype, ctx, rows)
    else:
        draw = draw_seeded(layer._spec, dtype, ctx, rows, generator)
    return Mode("held", draw, rows)


def _new_rows(
    layer: Noisy, mode: Mode, indices: np.ndarray, generator: np.random.Generator | None
) -> Mode:
    dtype, ctx = _placement(layer)
    where = mx.nd.array(indices, ctx, dtype="int64")
    if generator is None:
        new = draw_arrays(layer._spec, dtype, ctx, len(indices))
    else:
        # A seed gives each row its own draw, whichever rows are picked.
        every_row = draw_seeded(layer._spec, dtype, ctx, mode.rows, generator)
        new = tuple(factor.take(where) for factor in every_row)
    old = mode.draw(ctx, dtype)
    draw = tuple(mx.nd.contrib.index_copy(a, where, b) for a, b in zip(old, new))
    return Mode("held", draw, mode.rows)


def _masked_indices(rows: Any, held: dict[Noisy, Mode]) -> np.ndarray:
    mask = rows.asnumpy() if isinstance(rows, mx.nd.NDArray) else np.asarray(rows)
    for layer, mode in held.items():
        held_rows = mode.rows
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

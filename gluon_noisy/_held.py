"""The draws of `hold_noise` and `resample_noise`: their seeds, rows, masks and scales."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Union

import mxnet as mx
import numpy as np

from ._checks import check_integer
from ._noise.draws import Drawer, draw_arrays, drawer_by_row, seeded_drawer
from ._noise.laws import Draw, scaled
from ._noise.modes import Mode
from .layer import Noisy

Seed = Union[int, list[int], None]  # a list has one for each row


def check_seed(seed: Any) -> Seed:
    if seed is None:
        return None
    if isinstance(seed, mx.nd.NDArray):
        seed = seed.asnumpy()
    if isinstance(seed, np.ndarray):
        seed = seed.tolist()
    if not isinstance(seed, (list, tuple, range)):
        return check_integer("seed", seed, minimum=0)
    if not seed:
        raise ValueError("seed must be an integer, or have one for each row, but it is empty")
    return [check_integer("each row's seed", x, minimum=0) for x in seed]


def count_rows(seed: Seed, rows: int | None) -> int | None:
    rows = None if rows is None else check_integer("rows", rows, minimum=1)
    if not isinstance(seed, list):
        return rows
    if rows not in (None, len(seed)):
        raise ValueError(f"seed must have one integer for each of the {rows} rows, got {len(seed)}")
    return len(seed)


def check_factorised(layers: Iterable[Noisy], feature: str = "a list of seeds or rows=") -> None:
    for layer in layers:
        if not layer._spec.factorised:
            raise ValueError(
                f"{feature} needs factorised noise, but {layer.name} has independent noise: "
                "build it with noisy_distribution='factorised'"
            )


def hold(layers: list[Noisy], seed: Seed, rows: int | None, scale: float) -> dict[Noisy, Mode]:
    if rows:
        check_factorised(layers)
    drawer = _drawer(seed)
    return {x: _mode(x, drawer(x._spec, *_placement(x), rows), rows, scale) for x in layers}


def resample(
    held: dict[Noisy, Mode], seed: Seed, mask: Any, scale: float | None
) -> dict[Noisy, Mode]:
    """The modes that replace `held`."""
    if isinstance(seed, list):
        check_factorised(held)
    if mask is not None:
        return _resample_rows(held, seed, mask, scale)
    drawer, modes = _drawer(seed), {}
    for layer, old in held.items():
        rows = len(seed) if isinstance(seed, list) else old.rows
        draw = drawer(layer._spec, *_placement(layer), rows)
        modes[layer] = _mode(layer, draw, rows, old.scale if scale is None else scale)
    return modes


def _resample_rows(
    held: dict[Noisy, Mode], seed: Seed, mask: Any, scale: float | None
) -> dict[Noisy, Mode]:
    indices = _masked_indices(mask, held)
    rows = count_rows(seed, len(mask))
    if not indices.size and scale is None:
        return {}
    with mx.autograd.pause():
        draws = _with_new_rows(held, seed, indices)
    return {
        layer: _mode(layer, draws[layer], rows, old.scale if scale is None else scale)
        for layer, old in held.items()
    }


def _drawer(seed: Seed) -> Drawer:
    if seed is None:
        return draw_arrays
    return drawer_by_row(seed) if isinstance(seed, list) else seeded_drawer(seed)


def _placement(layer: Noisy) -> tuple[Any, mx.Context]:
    return layer.weight.dtype, layer.weight.list_ctx()[0]


def _mode(layer: Noisy, draw: Draw, rows: int | None, scale: float) -> Mode:
    return Mode("held", scaled(layer._spec, draw, scale), rows, scale, draw)


def _with_new_rows(held: dict[Noisy, Mode], seed: Seed, indices: np.ndarray) -> dict[Noisy, Draw]:
    if not indices.size:
        return {layer: mode.unscaled for layer, mode in held.items()}
    drawer = _drawer([seed[i] for i in indices] if isinstance(seed, list) else seed)
    draws = {}
    for layer, mode in held.items():
        dtype, ctx = _placement(layer)
        where = mx.nd.array(indices, ctx, dtype="int64")
        if isinstance(seed, int):
            # One seed gives each row its own draw, whichever rows are picked.
            new = tuple(x.take(where) for x in drawer(layer._spec, dtype, ctx, mode.rows))
        else:
            new = drawer(layer._spec, dtype, ctx, len(indices))
        old = (x.as_in_context(ctx).astype(dtype, copy=False) for x in mode.unscaled)
        draws[layer] = tuple(mx.nd.contrib.index_copy(a, where, b) for a, b in zip(old, new))
    return draws


def _masked_indices(rows: Any, held: dict[Noisy, Mode]) -> np.ndarray:
    mask = rows.asnumpy() if isinstance(rows, mx.nd.NDArray) else np.asarray(rows)
    for layer, mode in held.items():
        if mode.rows is None:
            raise ValueError(
                f"rows= needs a draw for each row, but {layer.name} holds one for the whole "
                "batch: use hold_noise(net, rows=n)"
            )
        if mask.shape != (mode.rows,):
            raise ValueError(
                f"rows must be a mask of length {mode.rows}, one flag for each held row, "
                f"got shape {mask.shape}"
            )
    if mask.dtype.kind not in "biuf" or (mask != mask.astype(bool)).any():
        raise ValueError(f"rows must be a mask of true and false values, not indices, got {mask}")
    return np.flatnonzero(mask)

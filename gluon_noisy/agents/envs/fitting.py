"""Whether an observation fits its space. Gymnasium would silently cast or wrap a misfit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces


def misfit(space: Any, value: Any) -> str | None:
    """What is wrong with `value`, if anything. A value may exceed the bounds of a Box."""
    if isinstance(space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        return _numbers_misfit(space, np.asarray(value))
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or not value.keys() >= set(space.keys()):
            return f"no dict with the keys {list(space.keys())}"
        parts = [(space[key], value[key]) for key in space]
    elif isinstance(space, spaces.Tuple):
        if not isinstance(value, (tuple, list, np.ndarray)) or len(value) != len(space):
            return f"no tuple of length {len(space)}"
        parts = list(zip(space, value))
    elif isinstance(space, spaces.OneOf):
        index = spaces.Discrete(len(space))
        if not isinstance(value, (tuple, list)) or len(value) != 2 or misfit(index, value[0]):
            return "no pair of an index and a value"
        parts = [(space[value[0]], value[1])]
    elif isinstance(space, spaces.Text):
        is_text = isinstance(value, str) and set(value) <= space.character_set
        return None if is_text and len(value) <= space.max_length else f"{value!r} for {space}"
    else:
        return None  # a space of the user's own, which knows how to flatten itself
    return next(filter(None, (misfit(*part) for part in parts)), None)


def _numbers_misfit(space: Any, array: np.ndarray) -> str | None:
    if array.dtype.kind not in "biuf":
        return f"something other than numbers for {space}"
    if array.shape != space.shape and _long_axes(array.shape) != _long_axes(space.shape):
        return f"shape {array.shape} for a space of shape {space.shape}"
    if isinstance(space, spaces.Box):
        if space.dtype.kind == "f" or array.dtype == space.dtype:
            return None
        changed = array[array.astype(space.dtype) != array]
        if changed.size:
            return f"{changed[0]} for a Box of dtype {space.dtype} (float32 would hold it)"
        return None
    array = array.reshape(space.shape)
    if isinstance(space, spaces.MultiBinary):
        fits = ((array == 0) | (array == 1)).all()
    else:
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        in_range = (space.start <= array) & (array < space.start + counts)
        fits = array.dtype.kind != "f" and in_range.all()
    return None if fits else f"{array.tolist()} for {space}"


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]

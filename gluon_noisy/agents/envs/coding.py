"""Between an environment's own spaces and the network's arrays and action numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from .errors import WRAP_IT, Misfit
from .fitting import misfit

_MAX_ACTIONS = 100_000
_SMALLEST_SIDE = 3  # of an image: the size of the smallest kernel


class Image(NamedTuple):
    channels: int
    sides: tuple[int, ...]
    channels_last: bool


def as_image(space: Any, image_channels: str) -> Image | None:
    """How to read an observation, if it is a three-axis array of bytes or booleans."""
    has_pixels = isinstance(space, spaces.Box) and space.dtype in (np.uint8, np.bool_)
    if not has_pixels or len(space.shape) != 3:
        return None
    first, middle, last = space.shape
    if image_channels in ("first", "last"):
        channels_last = image_channels == "last"
    elif middle in (first, last):  # two equal neighbours are the sides
        channels_last = middle == first
    else:
        channels_last = last <= first  # the smaller end counts the channels
    image = (
        Image(last, (first, middle), True) if channels_last else Image(first, (middle, last), False)
    )
    return image if min(image.sides) >= _SMALLEST_SIDE else None


class Coding:
    def __init__(self, observation_space: Any, action_space: Any, image_channels: str) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.image = as_image(observation_space, image_channels)
        features = _count_features(observation_space)
        self.shape: tuple[int, ...] = observation_space.shape if self.image else (features,)
        self._choices = _choices(action_space)
        self.actions = math.prod(self._choices)
        if self.actions > _MAX_ACTIONS and len(self._choices) > 1:
            raise ValueError(f"has over {_MAX_ACTIONS} combinations of actions: too many")

    def array_space(self) -> Any:
        """The Box of what `array` returns."""
        space = self.observation_space
        return space if self.image else spaces.flatten_space(space)

    def array(self, observation: Any) -> np.ndarray:
        if fault := misfit(self.observation_space, observation):
            raise Misfit(f"an observation with {fault}")
        # Both forms copy, since some environments write each observation into the same array.
        if self.image:
            return np.array(observation, np.uint8).reshape(self.shape)
        array = np.array(spaces.flatten(self.observation_space, observation), np.float32)
        if not np.isfinite(array).all():
            index = np.flatnonzero(~np.isfinite(array))[0]
            raise Misfit(f"an observation whose feature {index}, as float32, is {array[index]}")
        return array

    def action(self, number: int) -> Any:
        return _action(self.action_space, iter(np.unravel_index(number, self._choices)))


def _parts(space: Any) -> list[Any] | None:
    if isinstance(space, spaces.Dict):
        return list(space.values())
    return list(space.spaces) if isinstance(space, spaces.Tuple) else None


def _count_features(space: Any) -> int:
    if (parts := _parts(space)) is not None:
        return sum(map(_count_features, parts))
    try:
        return int(spaces.flatdim(space))
    except (NotImplementedError, ValueError):
        raise ValueError(
            f"has observations in a {type(space).__name__}, which has no fixed length. {WRAP_IT}: "
            "gymnasium.wrappers.FilterObservation drops such a part of a Dict"
        ) from None


def _choices(space: Any) -> list[int]:
    """How many values each component of an action can take."""
    if (parts := _parts(space)) is not None:
        return [count for part in parts for count in _choices(part)]
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    raise ValueError(f"has actions {space}, but the agents need discrete actions")


def _action(space: Any, offsets: Iterator[Any]) -> Any:
    """It takes one of `offsets` for each component."""
    if isinstance(space, spaces.Discrete):
        return int(space.start) + int(next(offsets))
    if isinstance(space, spaces.Tuple):
        return tuple(_action(part, offsets) for part in space.spaces)
    if isinstance(space, spaces.Dict):
        return {key: _action(part, offsets) for key, part in space.items()}
    own = np.fromiter(offsets, int, math.prod(space.shape)).reshape(space.shape)
    return (getattr(space, "start", 0) + own).astype(space.dtype)

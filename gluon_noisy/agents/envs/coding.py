"""Between an environment's own spaces and the network's arrays and action numbers."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ..memory import check_fits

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
    elif image_channels == "auto" and middle in (first, last):
        channels_last = middle == first
    else:
        channels_last = first >= last
    image = (
        Image(last, (first, middle), True) if channels_last else Image(first, (middle, last), False)
    )
    return image if min(image.sides) >= _SMALLEST_SIDE else None


class Coding:
    def __init__(self, observation_space: Any, action_space: Any, image_channels: str) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.image = as_image(observation_space, image_channels)
        if not observation_space.is_np_flattenable:
            raise ValueError(f"has observations {observation_space}, which have no fixed length")
        check_fits({f"observations {observation_space}": 64 * spaces.flatdim(observation_space)})
        self.array_space: Any = (
            observation_space if self.image else spaces.flatten_space(observation_space)
        )

        if isinstance(action_space, spaces.Discrete):
            self._sizes = [int(action_space.n)]
        elif isinstance(action_space, spaces.MultiDiscrete):
            self._sizes = action_space.nvec.ravel().tolist()
        elif isinstance(action_space, spaces.MultiBinary):
            self._sizes = [2] * math.prod(action_space.shape)
        else:
            raise ValueError(f"has actions {action_space}, but the agents need discrete actions")
        self.actions = math.prod(self._sizes)
        if self.actions > _MAX_ACTIONS and len(self._sizes) > 1:
            raise ValueError(f"has over {_MAX_ACTIONS} combinations of actions: too many")

    def array(self, observation: Any) -> np.ndarray:
        # Both forms copy, since some environments write each observation into the same array.
        if self.image:
            return np.array(observation, np.uint8)
        return np.array(spaces.flatten(self.observation_space, observation), np.float32)

    def action(self, number: int) -> Any:
        space = self.action_space
        if isinstance(space, spaces.Discrete):
            return int(space.start) + number
        offsets = np.reshape(np.unravel_index(number, self._sizes), space.shape)
        return (getattr(space, "start", 0) + offsets).astype(space.dtype)

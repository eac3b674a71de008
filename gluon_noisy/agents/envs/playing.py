"""Playing episodes, repeatably."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Callable, NamedTuple

import numpy as np

from ..settings import Settings


class Step(NamedTuple):
    observation: np.ndarray
    action: int
    reward: float
    next_observation: np.ndarray
    terminated: bool  # false at a time limit, where the future still has value
    episode_return: float | None  # None until the episode is over


def play(
    env: Any, act: Callable[[np.ndarray], int], seed: int, settings: Settings
) -> Iterator[Step]:
    """Run episode after episode. Rewards may be clipped, but returns stay true."""
    for episode in count():
        observation, _ = env.reset(seed=None if episode else seed)
        total, over = 0.0, False
        while not over:
            action = act(observation)
            following, reward, terminated, truncated, _ = env.step(action)
            over = terminated or truncated
            total += reward
            reward = min(max(reward, -1), 1) if settings.clip_rewards else reward
            yield Step(observation, action, reward, following, terminated, total if over else None)
            observation = following


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Many environments draw from ``np.random`` or ``random``. The caller gets its streams back."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)

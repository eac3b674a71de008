"""A corridor whose only real reward is at the far end: a test of sustained exploration."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np


class Chain(gym.Env):
    """Start in the second of `length` states and take ``length + 9`` steps, left or right.

    Pushing against the left end pays 0.001, against the right end 1, so the best return is 11.
    If `shuffled`, a fixed half of the states swap the two actions, so that no constant action wins.
    """

    def __init__(self, length: int, shuffled: bool = False) -> None:
        self.length = length
        self.right = np.ones(length, dtype=int)
        if shuffled:
            self.right = np.random.RandomState(0).permutation(length) % 2
        self.observation_space = gym.spaces.Box(0, 1, (length,), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self.state = 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = 1
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        target = self.state + (1 if action == self.right[self.state] else -1)
        reward = {-1: 0.001, self.length: 1.0}.get(target, 0.0)
        self.state = min(max(target, 0), self.length - 1)
        return self._observe(), reward, False, False, {}

    def _observe(self) -> np.ndarray:
        return (np.arange(self.length) <= self.state).astype(np.float32)


for _length in (10, 20, 50):
    for _name in ("Chain", "ShuffledChain"):
        gym.register(
            f"gluon_noisy/{_name}{_length}-v0",
            f"{__name__}:Chain",
            max_episode_steps=_length + 9,
            kwargs={"length": _length, "shuffled": _name != "Chain"},
        )

"""A grid in which one sequence of actions out of 2^size pays: a test of deep exploration."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from ..settings import check_number


class DeepSea(gym.Env):
    """Start at the top left of a `size` × `size` grid, and sink one row at each step.

    An action moves left or right, and which one means right is fixed at random for each cell.
    Going right costs ``0.01 / size``, and pays 1 in the last column, so the best return is 0.99.
    """

    def __init__(self, size: int = 14) -> None:
        self.size = check_number("size", size, whole=True, low=1)
        self.right = np.random.RandomState(0).randint(2, size=(self.size, self.size))
        self.observation_space = gym.spaces.Box(0, 1, self.right.shape, np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self.row = self.column = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.row = self.column = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if action == self.right[self.row, self.column]:
            reward = float(self.column == self.size - 1) - 0.01 / self.size
            self.column = min(self.column + 1, self.size - 1)
        else:
            reward, self.column = 0.0, max(self.column - 1, 0)
        self.row += 1
        return self._observe(), reward, self.row == self.size, False, {}

    def _observe(self) -> np.ndarray:
        grid = np.zeros(self.right.shape, np.float32)
        if self.row < self.size:
            grid[self.row, self.column] = 1
        return grid


gym.register("gluon_noisy/DeepSea-v0", f"{__name__}:DeepSea")

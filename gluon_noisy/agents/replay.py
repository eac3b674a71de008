"""A replay buffer of multi-step transitions."""

from __future__ import annotations

from collections import deque

import numpy as np

from .environments import Step


class Replay:
    """Keeps observations in their own dtype, so images stay bytes."""

    def __init__(self, capacity: int, return_steps: int, discount: float) -> None:
        self.capacity, self.return_steps, self.discount = capacity, return_steps, discount
        self.added = 0
        self.pending: deque[Step] = deque()
        self.observations = np.empty(0)  # [first or last of the transition, slot, ...]
        self.outcomes = np.empty((3, capacity), np.float32)  # action, reward, weight of the future

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, step: Step) -> None:
        if not self.observations.size:
            shape = (2, self.capacity, *step.observation.shape)
            self.observations = np.empty(shape, step.observation.dtype)
        self.pending.append(step)
        still_open = self.return_steps - 1 if step.episode_return is None else 0
        while len(self.pending) > still_open:
            reward = sum(s.reward * self.discount**i for i, s in enumerate(self.pending))
            future_weight = 0 if step.terminated else self.discount ** len(self.pending)
            first, slot = self.pending.popleft(), self.added % self.capacity
            self.observations[0, slot] = first.observation
            self.observations[1, slot] = step.next_observation
            self.outcomes[:, slot] = first.action, reward, future_weight
            self.added += 1

    def sample(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        slots = rng.integers(len(self), size=size)
        return self.observations[:, slots], self.outcomes[:, slots]

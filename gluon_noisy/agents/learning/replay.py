"""A replay buffer of multi-step transitions."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from ..envs.playing import Step


class Batch(NamedTuple):
    """Arrays with a row for each transition."""

    observations: Any
    actions: Any
    rewards: Any  # the discounted sum up to the next observation
    discounts: Any  # the weight of the next observation's value: 0 if it is terminal
    next_observations: Any


class Replay:
    """Keeps observations in their own dtype, so images stay bytes."""

    def __init__(self, capacity: int, return_steps: int, discount: float) -> None:
        self.capacity, self.return_steps, self.discount = capacity, return_steps, discount
        self.added = 0
        self.pending: deque[Step] = deque()
        self.columns: list[np.ndarray] = []  # one for each field of a Batch

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, step: Step, is_last: bool = False) -> None:
        self.pending.append(step)
        still_open = 0 if is_last or step.episode_return is not None else self.return_steps - 1
        while len(self.pending) > still_open:
            reward = sum(s.reward * self.discount**i for i, s in enumerate(self.pending))
            discount = 0 if step.terminated else self.discount ** len(self.pending)
            first = self.pending.popleft()
            self._store(
                first.observation,
                first.action,
                float(reward),
                float(discount),
                step.next_observation,
            )

    def sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> Batch:
        slots = rng.integers(len(self), size=shape)
        return Batch(*(column.take(slots, axis=0) for column in self.columns))

    def _store(self, *row: Any) -> None:
        if not self.columns:
            arrays = map(np.asarray, row)
            self.columns = [np.empty((self.capacity, *x.shape), x.dtype) for x in arrays]
        for column, value in zip(self.columns, row):
            column[self.added % self.capacity] = value
        self.added += 1

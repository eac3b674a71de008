"""Bringing rewards of any size into the range that a network learns well."""

from __future__ import annotations

import mmap

import numpy as np

from ..envs.environments import Step
from ..settings import Settings


class RewardScale:
    """The factor for rewards: `reward_scale`, or else one that follows the rewards seen so far."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.discounted_sum = 0.0
        # In shared memory, since A3C's forked workers must agree on what a value means.
        self.largest_sum = np.frombuffer(mmap.mmap(-1, 8), np.float64)

    def observe(self, step: Step) -> None:
        self.discounted_sum = self.settings.discount * self.discounted_sum + step.reward
        if abs(self.discounted_sum) > self.largest_sum[0]:
            self.largest_sum[0] = abs(self.discounted_sum)
        if step.episode_return is not None:
            self.discounted_sum = 0.0

    @property
    def value(self) -> float:
        if self.settings.reward_scale is not None:
            return self.settings.reward_scale
        return self.settings.largest_value / float(self.largest_sum[0] or 1)

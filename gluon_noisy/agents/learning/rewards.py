"""Bringing rewards of any size into the range that a network learns well."""

from __future__ import annotations

import math
import mmap

import numpy as np

from ..envs.playing import Step
from ..settings import Settings

# An episode's peak is its discounted sum of rewards where that is furthest from 0. A peak is an
# outlier, and does not set the scale, if it is over four times as large as the fifth largest.
PEAKS_KEPT = 5
_OUTLIER_RATIO = 4
# Outliers are clipped, in units of the usual peak. A prize keeps its lead over all other rewards,
# so that the agent seeks it again. A penalty must not frighten the agent off for good.
_CLIPPED_TO = (-1, 3)
_DEEP_PRIZE_SHARE = 0.3  # of the largest value


class RewardScale:
    """The factor for rewards: `reward_scale`, or else one that follows the rewards seen so far."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # In shared memory, since A3C's forked workers must agree on what a value means.
        self.peaks = np.frombuffer(mmap.mmap(-1, 8 * PEAKS_KEPT), np.float64)
        # An endless episode counts as several, each long enough for its sum to level off.
        self._longest_episode = 5 / (1 - settings.discount) if settings.discount < 1 else math.inf
        self._steps, self._sum, self._peak = 0, 0.0, 0.0  # of the running episode
        self._last_reward = 0.0

    def observe(self, step: Step) -> None:
        self._steps += 1
        self._sum = self.settings.discount * self._sum + step.reward
        self._peak = max(self._peak, self._sum, key=abs)
        if self.settings.exploration == "deep" and self._cuts_off_a_steady_prize(step):
            # The network learns the value of taking that prize for ever, so that is its size.
            self._peak = max(self._peak, step.reward / (1 - self.settings.discount), key=abs)
        self._last_reward = step.reward
        if step.episode_return is not None or self._steps >= self._longest_episode:
            smallest = np.abs(self.peaks).argmin()
            self.peaks[smallest] = max(self.peaks[smallest], self._peak, key=abs)
            self._steps, self._sum, self._peak = 0, 0.0, 0.0

    def scaled(self, rewards: np.ndarray) -> np.ndarray:
        if self.settings.reward_scale is not None:
            return rewards * self.settings.reward_scale
        values = np.clip(rewards / self._largest_usual_peak(), *_CLIPPED_TO)
        return values * self.settings.largest_value

    def _cuts_off_a_steady_prize(self, step: Step) -> bool:
        at_time_limit = step.episode_return is not None and not step.terminated
        is_steady = self._steps > 1 and step.reward == self._last_reward > 0
        would_level_off_later = self._steps < self._longest_episode < math.inf
        return at_time_limit and is_steady and would_level_off_later

    def _largest_usual_peak(self) -> float:
        peaks = [peak for peak in self.peaks.tolist() if peak]
        limit = _OUTLIER_RATIO * min(map(abs, peaks), default=math.inf)
        peaks.append(self._peak)
        largest = max(abs(peak) for peak in peaks if abs(peak) <= limit)
        if self.settings.exploration == "deep":
            # A rare prize is what an explorer is for, so it is never an outlier. It is scaled to
            # less, since a prize that can be taken again and again is worth far more than its peak.
            largest = max(largest, max(peaks) / _DEEP_PRIZE_SHARE)
        return largest or 1

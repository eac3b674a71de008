"""An environment as the agents see it. It stops at the first value that would spoil a run."""

from __future__ import annotations

import math
from typing import Any

import gymnasium as gym
import numpy as np

from .. import stops
from .coding import Coding
from .errors import Misfit, is_gymnasiums_own

_INTERFACE = {
    "reset": "reset(self, *, seed=None, options=None) must return (observation, info)",
    "step": "step must return (observation, reward, terminated, truncated, info)",
}


class CodedEnv(gym.Wrapper):
    """Its observations are arrays, and its actions are the numbers 0 to n - 1."""

    def __init__(self, env: gym.Env, env_id: str, coding: Coding) -> None:
        super().__init__(env)
        self.env_id, self.coding, self.steps = env_id, coding, 0
        self.action_space = gym.spaces.Discrete(coding.actions)

    @property  # type: ignore[misc]
    def observation_space(self) -> Any:  # type: ignore[override]
        return self.coding.array_space()  # not kept, since it may be too large to make

    def reset(self, **options: Any) -> Any:
        self.steps = 0
        observation, info = self._call("reset", 2, **options)
        return self._array(observation), info

    def step(self, action: Any) -> Any:
        self.steps += 1
        observation, reward, *rest = self._call("step", 5, self.coding.action(action))
        if not _is_finite_number(reward):
            raise self._misfit(f"a reward of {reward}")
        return self._array(observation), float(reward), *rest

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        try:
            self.env.close()
        except Exception:
            if not stops.is_pending():  # or the same signal has probably ended its simulator
                raise

    def _call(self, method: str, length: int, *args: Any, **options: Any) -> Any:
        try:
            result = stops.interruptible(getattr(self.env, method), *args, **options)
        except (TypeError, ValueError, AssertionError, gym.error.Error) as error:
            if not is_gymnasiums_own(error):
                raise
            raise self._wrong_interface(method, str(error).rstrip(".")) from error
        if not isinstance(result, (tuple, list)) or len(result) != length:
            raise self._wrong_interface(method, f"it did not return {length} values")
        return result

    def _array(self, observation: Any) -> np.ndarray:
        try:
            return self.coding.array(observation)
        except Misfit as error:
            raise self._misfit(error.args[0]) from None

    def _misfit(self, found: str) -> Misfit:
        return Misfit(f"{self.env_id} gave {found} at step {self.steps} of an episode")

    def _wrong_interface(self, method: str, cause: str) -> Misfit:
        return Misfit(
            f"{self.env_id} does not follow Gymnasium's interface, which differs from the old "
            f"Gym's: {_INTERFACE[method]}, but {method} failed ({cause})"
        )


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except TypeError:
        return False

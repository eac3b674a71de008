"""Everything that decides a run."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import mxnet as mx

from .. import try_gpu


@dataclass(frozen=True)
class Settings:
    env_id: str
    agent: str = "dqn"
    exploration: str = "noisy"
    steps: int = 30_000
    seed: int = 0
    device: str = "cpu"

    hidden_units: int = 64
    sigma_init: float | None = None
    learning_rate: float = 3e-3
    discount: float = 0.99
    clip_rewards: bool = False
    reward_scale: float = 0.1

    evaluate_every: int = 1500
    evaluation_episodes: int = 10
    evaluation_step_limit: int = 10_000  # for environments with no time limit of their own

    # DQN and Dueling
    noise_per: str = "action"
    batch_size: int = 128
    replay_size: int = 10_000
    return_steps: int = 5
    warmup_steps: int = 1000
    update_every: int = 4
    target_every: int = 100
    final_epsilon: float = 0.05
    epsilon_decay_share: float = 0.2

    # A3C
    workers: int = 4
    rollout_steps: int = 16
    entropy_bonus: float = 0.01

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in _CHOICES and value not in _CHOICES[field.name]:
                raise ValueError(f"{field.name} must be one of {_CHOICES[field.name]}: {value!r}")
            if field.type == "int" or (str(field.type).startswith("float") and value is not None):
                object.__setattr__(
                    self, field.name, _number(field.name, value, field.type == "int")
                )
        if self.noise_per == "episode" and (self.agent == "a3c" or not self.noisy):
            raise ValueError("noise_per='episode' is for dqn and dueling with noisy exploration")
        if not re.fullmatch(r"cpu|gpu(:\d+)?", str(self.device)):
            raise ValueError(f"device must be cpu or gpu:N, got {self.device!r}")

    @property
    def noisy(self) -> bool:
        return self.exploration == "noisy"

    def context(self) -> mx.Context:
        if self.device == "cpu":
            return mx.cpu()
        ctx = try_gpu(int(self.device.partition(":")[2] or 0))
        if ctx == mx.cpu():
            raise ValueError(f"device {self.device}: MXNet finds no such GPU; use cpu")
        if self.agent == "a3c":
            raise ValueError(f"device {self.device}: a3c's workers share CPU memory; use cpu")
        return ctx


_CHOICES = {
    "agent": ("dqn", "dueling", "a3c"),
    "exploration": ("noisy", "classic"),
    "noise_per": ("action", "episode"),
    "clip_rewards": (False, True),
}
_UPPER_LIMITS = {"seed": 2**31 - 1, "discount": 1, "final_epsilon": 1, "epsilon_decay_share": 1}


def _number(name: str, value: Any, integer: bool) -> float:
    low = 1 if integer and name not in ("seed", "warmup_steps") else 0
    high = _UPPER_LIMITS.get(name, math.inf)
    number: Any = value if isinstance(value, Integral if integer else Real) else math.nan
    if not (low <= number <= high and math.isfinite(number)):
        limits = f"from {low} to {high}" if high < math.inf else f"of {low} or more"
        kind = "an integer" if integer else "a number"
        raise ValueError(f"{name} must be {kind} {limits}, got {value!r}")
    return int(number) if integer else float(number)


A3C_DEFAULTS = {"steps": 60_000, "learning_rate": 1e-3, "evaluate_every": 3000}
IMAGE_DEFAULTS = {
    "steps": 100_000,
    "hidden_units": 128,
    "learning_rate": 2.5e-4,
    "reward_scale": 1,
    "evaluate_every": 10_000,
    "batch_size": 32,
    "replay_size": 50_000,
    "return_steps": 3,
    "target_every": 1000,
}
ATARI_DEFAULTS = {
    "hidden_units": 512,
    "clip_rewards": True,
    "evaluation_episodes": 3,
    "evaluation_step_limit": 5000,
}

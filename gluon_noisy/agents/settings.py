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
    learning_rate: float = 2e-3
    discount: float = 0.99
    clip_rewards: bool = False
    reward_scale: float | None = None  # None scales the largest return so far to `largest_value`
    largest_value: float = 10

    evaluate_every: int = 1500
    evaluation_episodes: int = 10
    evaluation_step_limit: int = 10_000  # for environments with no time limit of their own

    # DQN and Dueling
    noise_per: str | None = None  # None is "span" for exploration="noisy", else "action"
    shortest_span: int = 4
    double_q: bool | None = None  # None is True, except for dqn with exploration="paper"
    learning_rate_decay: float = 1.0  # the share of the rate that is gone by the last step
    batch_size: int = 128
    replay_size: int = 100_000
    return_steps: int = 5
    warmup_steps: int = 1000
    update_every: int = 4
    updates_per_round: int = 8  # updates are saved up, and made this many at a time
    target_every: int = 128
    final_epsilon: float = 0.05
    epsilon_decay_share: float = 0.2
    repeat_random_actions: bool = False  # ε-greedy keeps a random action for a span

    # A3C
    workers: int = 4
    rollout_steps: int = 16
    entropy_bonus: float = 0.01

    def __post_init__(self) -> None:
        if self.noise_per is None:
            spans = self.exploration == "noisy" and self.agent != "a3c"
            object.__setattr__(self, "noise_per", "span" if spans else "action")
        if self.double_q is None:
            plain = self.agent == "dqn" and self.exploration == "paper"
            object.__setattr__(self, "double_q", not plain)
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in _CHOICES and value not in _CHOICES[field.name]:
                raise ValueError(f"{field.name} must be one of {_CHOICES[field.name]}: {value!r}")
            optional_number = field.type == "float | None" and value is not None
            if field.type in ("int", "float") or optional_number:
                object.__setattr__(
                    self, field.name, _number(field.name, value, field.type == "int")
                )
        if self.noise_per != "action" and (self.agent == "a3c" or not self.noisy):
            raise ValueError(f"noise_per={self.noise_per!r} is for dqn and dueling with noise")
        if self.repeat_random_actions and (self.agent == "a3c" or self.noisy):
            raise ValueError(
                "repeat_random_actions is for dqn and dueling with exploration='classic'"
            )
        if not re.fullmatch(r"cpu|gpu(:\d+)?", str(self.device)):
            raise ValueError(f"device must be cpu or gpu:N, got {self.device!r}")

    @property
    def noisy(self) -> bool:
        return self.exploration != "classic"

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
    "exploration": ("noisy", "paper", "classic"),
    "noise_per": ("span", "action", "episode"),
    "double_q": (False, True),
    "repeat_random_actions": (False, True),
    "clip_rewards": (False, True),
}
_UPPER_LIMITS = {
    "seed": 2**31 - 1,
    "discount": 1,
    "final_epsilon": 1,
    "epsilon_decay_share": 1,
    "learning_rate_decay": 1,
}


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
    "learning_rate": 1e-3,
    "largest_value": 5,
    "evaluate_every": 10_000,
    "batch_size": 64,
    "update_every": 8,
    "replay_size": 50_000,
    "return_steps": 3,
    "target_every": 1000,
}
ATARI_DEFAULTS = {
    "hidden_units": 512,
    "learning_rate": 2.5e-4,
    "clip_rewards": True,
    "evaluation_episodes": 3,
    "evaluation_step_limit": 5000,
}

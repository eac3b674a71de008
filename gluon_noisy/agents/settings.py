"""Everything that decides a run. A setting is declared here alone, for Python and the command."""

from __future__ import annotations

import ast
import math
import re
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from typing import Any

import mxnet as mx

from .. import try_gpu

# The headings of `train --help`, in order.
FIRST = "what most runs need"
ENVIRONMENT = "the environment"
EVALUATION = "evaluation and saving"
REWARDS = "rewards"
NETWORK = "the network"
ACTING = "how dqn and dueling act"
LEARNING = "how dqn and dueling learn"
A3C = "a3c"
TOPICS = (FIRST, ENVIRONMENT, EVALUATION, REWARDS, NETWORK, ACTING, LEARNING, A3C)


def _setting(topic: str, default: Any, meaning: str, **allowed: Any) -> Any:
    """`allowed` is `choices`, or the `low` and `high` limits of a number."""
    return field(default=default, metadata={"topic": topic, "meaning": meaning, **allowed})


@dataclass(frozen=True)
class Settings:
    env_id: str
    env_options: dict[str, Any] = field(default_factory=dict)  # for `gym.make`
    agent: str = _setting(FIRST, "dqn", "the algorithm", choices=("dqn", "dueling", "a3c"))
    exploration: str = _setting(
        FIRST,
        "noisy",
        "noisy: our use of noise; deep: a noisy explorer seeks novelty (dqn and dueling); "
        "paper: the paper's use of noise; classic: ε-greedy, or a3c's entropy bonus",
        choices=("noisy", "deep", "paper", "classic"),
    )
    steps: int = _setting(FIRST, 30_000, "environment steps in all")
    seed: int = _setting(FIRST, 0, "fixes the run, except for a3c", low=0, high=2**31 - 1)
    device: str = _setting(NETWORK, "cpu", "cpu or gpu:N")

    hidden_units: int = _setting(NETWORK, 64, "the width of each hidden layer")
    sigma_init: float | None = _setting(
        NETWORK, None, "the first size of the noise; unset, the layer's own"
    )
    learning_rate: float = _setting(NETWORK, 2e-3, "Adam's step size")
    discount: float = _setting(
        REWARDS, 0.99, "the weight of a reward that comes one step later", high=1
    )
    clip_rewards: bool = _setting(REWARDS, False, "learn from rewards clipped to [-1, 1]")
    reward_scale: float | None = _setting(
        REWARDS, None, "a factor for rewards; unset, see largest_value"
    )
    largest_value: float = _setting(
        REWARDS, 10, "rewards are scaled to give the largest return this size"
    )
    image_channels: str = _setting(
        ENVIRONMENT,
        "auto",
        "which end of an image's shape counts its channels; auto looks for two equal sides, "
        "and else takes the smaller end",
        choices=("auto", "first", "last"),
    )

    evaluate_every: int = _setting(
        EVALUATION, 1500, "steps between evaluations, which also save the run"
    )
    evaluation_episodes: int = _setting(EVALUATION, 10, "episodes in each evaluation")
    evaluation_envs: int = _setting(
        EVALUATION,
        20,
        "the most copies of the environment to open for evaluation; with 0, it is done on the "
        "training instance, between episodes",
        low=0,
    )
    evaluation_step_limit: int = _setting(
        EVALUATION,
        10_000,
        "where to cut an evaluation episode, if the environment has no time limit",
    )

    noise_per: str | None = _setting(
        ACTING,
        None,
        "how long to act under one draw; unset, a random span, or one action "
        "with exploration paper",
        choices=("span", "action", "episode"),
    )
    shortest_span: int = _setting(
        ACTING, 4, "the fewest steps in a random span of one way of acting"
    )
    double_q: bool | None = _setting(
        LEARNING, None, "double Q-learning; unset, on except for dqn with exploration paper"
    )
    learning_rate_decay: float = _setting(
        LEARNING, 1.0, "the share of the rate that is gone by the last step", high=1
    )
    batch_size: int = _setting(LEARNING, 128, "transitions in each update")
    replay_size: int = _setting(LEARNING, 100_000, "transitions kept for replay")
    return_steps: int = _setting(LEARNING, 5, "rewards summed in each target")
    warmup_steps: int = _setting(
        LEARNING, 1000, "steps before the first update; at most a quarter of those to take", low=0
    )
    update_every: int = _setting(LEARNING, 4, "steps for each update")
    updates_per_round: int = _setting(LEARNING, 8, "updates that are made together")
    target_every: int = _setting(LEARNING, 128, "steps between target network copies")
    final_epsilon: float = _setting(ACTING, 0.05, "classic: where ε ends", high=1)
    epsilon_decay_share: float = _setting(
        ACTING, 0.2, "classic: the share of the run over which ε falls", high=1
    )
    repeat_random_actions: bool = _setting(
        ACTING, False, "classic: keep a random action for a random span"
    )

    workers: int = _setting(A3C, 4, "worker processes")
    rollout_steps: int = _setting(A3C, 16, "steps for each update")
    entropy_bonus: float = _setting(A3C, 0.01, "classic: the weight of the policy's entropy")

    def __post_init__(self) -> None:
        if not isinstance(self.env_id, str):
            raise ValueError(
                f"env_id must be a Gymnasium id, got {self.env_id!r}. {HOW_TO_REGISTER}"
            )
        _check_env_options(self.env_options)
        for option in options():
            object.__setattr__(self, option.name, _checked(option, getattr(self, option.name)))
        if self.noise_per is None:
            spans = self.exploration == "noisy" and self.agent != "a3c"
            object.__setattr__(self, "noise_per", "span" if spans else "action")
        if self.double_q is None:
            plain = self.agent == "dqn" and self.exploration == "paper"
            object.__setattr__(self, "double_q", not plain)
        if self.noise_per != "action" and (self.agent == "a3c" or not self.noisy):
            raise ValueError(f"noise_per={self.noise_per!r} is for a noisy dqn or dueling network")
        if self.repeat_random_actions and (self.agent == "a3c" or self.exploration != "classic"):
            raise ValueError(
                "repeat_random_actions is for dqn and dueling with exploration='classic'"
            )
        if self.agent == "a3c" and self.exploration == "deep":
            raise ValueError("exploration='deep' is for dqn and dueling, which learn off-policy")
        if self.agent == "a3c" and not self.evaluation_envs:
            raise ValueError(
                "evaluation_envs=0 is for dqn and dueling: each a3c worker opens an environment"
            )
        if not re.fullmatch(r"cpu|gpu(:\d+)?", str(self.device)):
            raise ValueError(f"device must be cpu or gpu:N, got {self.device!r}")

    @property
    def noisy(self) -> bool:
        """Whether the agent's own network has noise. With "deep", only the explorer has."""
        return self.exploration in ("noisy", "paper")

    def context(self) -> mx.Context:
        if self.device == "cpu":
            return mx.cpu()
        ctx = try_gpu(int(self.device.partition(":")[2] or 0))
        if ctx == mx.cpu():
            raise ValueError(f"device {self.device}: MXNet finds no such GPU; use cpu")
        if self.agent == "a3c":
            raise ValueError(f"device {self.device}: a3c's workers share CPU memory; use cpu")
        return ctx


HOW_TO_REGISTER = (
    "Give your own environment an id with gymnasium.register('Name-v0', entry_point=YourEnv); "
    "if mymodule.py does that, the command takes mymodule:Name-v0, or --import mymodule"
)


def options() -> list[Field]:
    """The settings that are a single value with a default."""
    return [x for x in fields(Settings) if x.metadata]


def kind_of(option: Field) -> str:
    """One of "int", "float", "bool" and "str"."""
    return str(option.type).removesuffix(" | None")


def _checked(option: Field, value: Any) -> Any:
    kind = kind_of(option)
    if value is None and option.default is None:
        return None
    if kind in ("int", "float"):
        whole = kind == "int"
        low = option.metadata.get("low", 1 if whole else 0)
        return check_number(option.name, value, whole, low, option.metadata.get("high", math.inf))
    value = value.lower() if isinstance(value, str) else value
    choices = (False, True) if kind == "bool" else option.metadata.get("choices")
    if choices and value not in choices:
        raise ValueError(f"{option.name} must be one of {choices}: {value!r}")
    return bool(value) if kind == "bool" else value


def check_number(name: str, value: Any, whole: bool, low: float, high: float = math.inf) -> Any:
    number: Any = value if isinstance(value, Real) else math.nan
    if not (low <= number <= high and math.isfinite(number)) or (whole and number % 1):
        limits = f"from {low} to {high}" if high < math.inf else f"of {low} or more"
        kind = "an integer" if whole else "a number"
        raise ValueError(f"{name} must be {kind} {limits}, got {value!r}")
    return int(number) if whole else float(number)


def _check_env_options(env_options: Any) -> None:
    """They are stored as Python literals, which keeps a tuple a tuple and runs no code."""
    if not isinstance(env_options, dict) or not all(isinstance(key, str) for key in env_options):
        raise ValueError(f"env_options must be a dict of keyword arguments, got {env_options!r}")
    for key, value in env_options.items():
        try:
            ast.literal_eval(repr(value))
        except (ValueError, SyntaxError):
            raise ValueError(
                f"env_options[{key!r}] cannot be stored with the run: {value!r} is not made of "
                "finite numbers, text, True, False, None, tuples, lists and dicts. Put it in the "
                "kwargs of gymnasium.register instead"
            ) from None


A3C_DEFAULTS = {"steps": 60_000, "learning_rate": 1e-3, "evaluate_every": 3000}
DEEP_DEFAULTS = {"warmup_steps": 256, "target_every": 64, "shortest_span": 32}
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


def defaults_for(given: Settings, is_image: bool, is_atari: bool) -> dict[str, Any]:
    return {
        **(A3C_DEFAULTS if given.agent == "a3c" else {}),
        **(DEEP_DEFAULTS if given.exploration == "deep" else {}),
        **(IMAGE_DEFAULTS if is_image else {}),
        **(ATARI_DEFAULTS if is_atari else {}),
    }

"""Any Gymnasium environment, seen as array observations and actions 0 to n - 1."""

from __future__ import annotations

import importlib
import importlib.util
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import count
from typing import Any, Callable, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from ..settings import HOW_TO_REGISTER, Settings
from . import chain  # noqa: F401  (registers its environments)
from .coding import Coding


class NotFinite(ValueError):
    """An environment gave NaN or an infinity."""


class Step(NamedTuple):
    observation: np.ndarray
    action: int
    reward: float
    next_observation: np.ndarray
    terminated: bool  # false at a time limit, where the future still has value
    episode_return: float | None  # None until the episode is over


def play(
    env: gym.Env, act: Callable[[np.ndarray], int], seed: int, settings: Settings
) -> Iterator[Step]:
    """Run episode after episode. Rewards may be clipped, but returns stay true."""
    for episode in count():
        observation, _ = env.reset(seed=None if episode else seed)
        total, over = 0.0, False
        while not over:
            action = act(observation)
            following, raw_reward, terminated, truncated, _ = env.step(action)
            reward, over = float(raw_reward), terminated or truncated
            total += reward
            reward = min(max(reward, -1), 1) if settings.clip_rewards else reward
            yield Step(observation, action, reward, following, terminated, total if over else None)
            observation = following


def open_envs(stack: ExitStack, settings: Settings, count: int, **more: Any) -> list[Any]:
    """A run's environment, `count` times over. `stack` closes them."""
    arguments = settings.env_id, settings.env_options | more, settings.image_channels
    return [stack.enter_context(closing(make_env(*arguments))) for _ in range(count)]


def make_env(
    env_id: str, options: dict[str, Any] | None = None, image_channels: str = "auto"
) -> gym.Env:
    env = _make(env_id, options or {})
    try:
        coding = Coding(env.observation_space, env.action_space, image_channels)
    except ValueError as error:
        env.close()
        raise ValueError(f"{env_id} {error}") from None
    env = wrappers.TransformAction(env, coding.action, gym.spaces.Discrete(coding.actions))
    env = wrappers.TransformObservation(env, coding.array, coding.array_space)
    return _Checked(env, env_id, coding)


class _Checked(gym.Wrapper):
    """Stops at the first value that would turn every weight into NaN."""

    def __init__(self, env: gym.Env, env_id: str, coding: Coding) -> None:
        super().__init__(env)
        self.env_id, self.coding, self.steps = env_id, coding, 0

    def reset(self, **options: Any) -> Any:
        self.steps = 0
        result = self.env.reset(**options)
        self._check(result[0], 0)
        return result

    def step(self, action: Any) -> Any:
        self.steps += 1
        result = self.env.step(action)
        self._check(result[0], result[1])
        return result

    def _check(self, observation: np.ndarray, reward: Any) -> None:
        if not math.isfinite(reward):
            found = f"a reward of {reward}"
        elif observation.dtype == np.float32 and not np.isfinite(observation).all():
            index = np.flatnonzero(~np.isfinite(observation))[0]
            found = f"an observation whose feature {index}, as float32, is {observation[index]}"
        else:
            return
        raise NotFinite(f"{self.env_id} gave {found} at step {self.steps} of an episode")


def is_atari(env: gym.Env) -> bool:
    return hasattr(env.unwrapped, "ale")


def _make(env_id: str, options: dict[str, Any]) -> gym.Env:
    try:
        _register_games(env_id)
        env = gym.make(env_id, **options)
    except gym.error.DependencyNotInstalled as error:
        raise ImportError(f"{env_id} cannot start: {error}") from error
    except gym.error.Error as error:
        raise ValueError(f"unknown environment {env_id!r}: {error} {HOW_TO_REGISTER}") from error
    except (TypeError, KeyError) as error:
        if not options:
            raise
        cause = str(error).partition(" was raised from")[0]
        raise ValueError(f"{env_id} does not take env_options {options}: {cause}") from error
    if not _is_bare_atari_screen(env):
        return env
    import_extra("cv2", "atari")
    skips_frames = "frameskip" in options
    if not skips_frames:  # the wrapper does it instead, and takes the maximum of the last two
        env.close()
        env = gym.make(env_id, frameskip=1, **options)
    has_noop = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
    env = wrappers.AtariPreprocessing(env, 30 if has_noop else 0, 1 if skips_frames else 4)
    return wrappers.FrameStackObservation(env, 4)


def _is_bare_atari_screen(env: Any) -> bool:
    """`AtariPreprocessing` reads the emulator's screen, past any wrapper that the user added."""
    if not is_atari(env):
        return False
    inner = env
    while isinstance(
        inner, (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
    ):
        inner = inner.env
    takes_frameskip = "AtariEnv" in str(env.spec.entry_point) or "frameskip" in env.spec.kwargs
    return inner is env.unwrapped and takes_frameskip and len(env.observation_space.shape) > 1


def _register_games(env_id: str) -> None:
    if env_id in gym.registry or ":" in env_id:
        return
    if env_id.startswith("MinAtar/"):
        import_extra("minatar.gym", "minatar").register_envs()
    elif env_id.startswith("ALE/") or "NoFrameskip" in env_id or importlib.util.find_spec("ale_py"):
        ale = import_extra("ale_py", "atari")  # older ids, such as Pong-v4, look like any other
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs the {extra} extra ({error}): "
            f"run `pip install '.[{extra}]'` in the gluon_noisy folder"
        ) from error

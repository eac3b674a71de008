"""Any Gymnasium environment, seen as array observations and actions 0 to n - 1."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator
from itertools import count
from typing import Any, Callable, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

from . import chain  # noqa: F401  (registers its environments)
from .settings import Settings

_MAX_ACTIONS = 100_000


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
            if not math.isfinite(reward):
                raise ValueError(f"{settings.env_id} gave a reward of {reward}")
            total += reward
            reward = min(max(reward, -1), 1) if settings.clip_rewards else reward
            yield Step(observation, action, reward, following, terminated, total if over else None)
            observation = following


def make_env(env_id: str) -> gym.Env:
    try:
        _register_games(env_id)
        env = gym.make(env_id)
    except gym.error.DependencyNotInstalled as error:
        raise ImportError(f"{env_id} cannot start: {error}") from error
    except gym.error.Error as error:
        raise ValueError(f"unknown environment {env_id!r}: {error}") from error
    if is_atari(env):
        env.close()
        env = wrappers.AtariPreprocessing(gym.make(env_id, frameskip=1))
        env = wrappers.FrameStackObservation(env, 4)
    return _with_array_observations(_with_numbered_actions(env, env_id), env_id)


def is_atari(env: gym.Env) -> bool:
    return hasattr(env.unwrapped, "ale")


def is_image(space: Any) -> bool:
    has_pixels = isinstance(space, spaces.Box) and space.dtype in (np.uint8, np.bool_)
    return has_pixels and len(space.shape) == 3 and sorted(space.shape)[1] >= 3


def _register_games(env_id: str) -> None:
    if env_id in gym.registry:
        return
    if env_id.startswith("MinAtar/"):
        _import_extra("minatar.gym", "minatar").register_envs()
    elif env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        _import_extra("cv2", "atari")
        ale = _import_extra("ale_py", "atari")
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)


def _import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this environment needs the {extra} extra ({error}): "
            f"run `pip install '.[{extra}]'` in the gluon_noisy folder"
        ) from error


def _with_numbered_actions(env: gym.Env, env_id: str) -> gym.Env:
    space: Any = env.action_space
    if isinstance(space, spaces.Discrete):
        first = int(space.start)
        return wrappers.TransformAction(env, lambda i: first + i, spaces.Discrete(space.n))
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), np.int8)
    if not isinstance(space, spaces.MultiDiscrete):
        raise ValueError(f"{env_id} has actions {space}, but the agents need discrete actions")
    sizes = space.nvec.ravel().tolist()
    if math.prod(sizes) > _MAX_ACTIONS:
        raise ValueError(f"{env_id} has over {_MAX_ACTIONS} combinations of actions: too many")

    def combination(index: int) -> np.ndarray:
        offsets = np.reshape(np.unravel_index(index, sizes), space.shape)
        return (space.start + offsets).astype(space.dtype)

    return wrappers.TransformAction(env, combination, spaces.Discrete(math.prod(sizes)))


def _with_array_observations(env: gym.Env, env_id: str) -> gym.Env:
    space = env.observation_space
    # Both forms copy, since some environments write each observation into the same array.
    if is_image(space):
        return wrappers.TransformObservation(env, lambda x: np.array(x, np.uint8), space)
    if not space.is_np_flattenable:
        raise ValueError(f"{env_id} has observations {space}, which have no fixed length")
    return wrappers.TransformObservation(
        env, lambda x: np.array(spaces.flatten(space, x), np.float32), spaces.flatten_space(space)
    )

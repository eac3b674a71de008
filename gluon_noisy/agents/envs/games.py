"""Atari and MinAtar: registering them, and preparing Atari's screen."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any
from unittest import mock

import gymnasium as gym
from gymnasium import wrappers

from .ids import module_of


def register_games(env_id: str) -> None:
    if env_id in gym.registry or module_of(env_id):
        return
    if env_id.startswith("MinAtar/"):
        import_extra("minatar.gym", "minatar").register_envs()
    elif env_id.startswith("ALE/") or "NoFrameskip" in env_id or importlib.util.find_spec("ale_py"):
        ale = import_extra("ale_py", "atari")  # older ids, such as Pong-v4, look like any other
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)


def is_atari(env: gym.Env) -> bool:
    return hasattr(env.unwrapped, "ale")


def is_bare_atari_screen(env: Any) -> bool:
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


def make_prepared_atari(env_id: str, options: dict[str, Any], step_limit: int | None) -> gym.Env:
    import_extra("cv2", "atari")
    # By default the wrapper skips the frames, since it also takes the maximum of the last two.
    frames_per_step = 1 if "frameskip" in options else 4
    env = gym.make(env_id, **{"frameskip": 1, **options, "max_episode_steps": -1})
    has_noop = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
    # Gymnasium 1.1 insists on NOOP even where it will not use it.
    with mock.patch.object(env.unwrapped, "get_action_meanings", return_value=["NOOP"]):
        env = wrappers.AtariPreprocessing(env, 30 if has_noop else 0, frames_per_step)
    env = wrappers.FrameStackObservation(env, 4)
    # Further inside, the limit would count frames.
    return env if step_limit is None else wrappers.TimeLimit(env, step_limit)


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs the {extra} extra ({error}): "
            f"run `pip install '.[{extra}]'` in the gluon_noisy folder"
        ) from error

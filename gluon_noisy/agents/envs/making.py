"""Making an environment from its id, and naming the cause if that fails."""

from __future__ import annotations

from contextlib import ExitStack, closing
from typing import Any

import gymnasium as gym

from .. import stops
from ..settings import HOW_TO_REGISTER, Settings
from . import chain, deep_sea, games  # noqa: F401  (the first two register environments)
from .coded import CodedEnv
from .coding import Coding
from .errors import WRAP_IT, is_gymnasiums_own


def open_envs(stack: ExitStack, settings: Settings, count: int, **more: Any) -> list[CodedEnv]:
    """A run's environment, `count` times over. `stack` closes them."""
    arguments = settings.env_id, settings.env_options | more, settings.image_channels
    return [stack.enter_context(closing(make_env(*arguments))) for _ in range(count)]


def make_env(
    env_id: str, options: dict[str, Any] | None = None, image_channels: str = "auto"
) -> CodedEnv:
    env = _make(env_id, options or {})
    if games.is_bare_atari_screen(env):
        env.close()
        env = games.make_prepared_atari(env_id, options or {}, env.spec.max_episode_steps)
    try:
        coding = Coding(env.observation_space, env.action_space, image_channels)
    except ValueError as error:
        env.close()
        raise ValueError(f"{env_id} {error}") from None
    return CodedEnv(env, env_id, coding)


def _make(env_id: str, options: dict[str, Any]) -> Any:
    games.register_games(env_id)
    try:
        return stops.interruptible(gym.make, env_id, **options)
    except gym.error.DependencyNotInstalled as error:
        raise ImportError(f"{env_id} cannot start: {error}") from error
    except (gym.error.Error, TypeError, KeyError, AttributeError, AssertionError) as error:
        cause = error.__context__ or error  # Gymnasium raises a constructor's TypeError anew
        if not is_gymnasiums_own(error) or not is_gymnasiums_own(cause):
            raise
        if isinstance(error, gym.error.Error):
            message = f"unknown environment {env_id!r}: {error} {HOW_TO_REGISTER}"
        elif options and isinstance(error, (TypeError, KeyError)):
            message = f"{env_id} does not take env_options {options}: {cause}"
        else:
            message = f"Gymnasium cannot make {env_id}: {cause}. {WRAP_IT}"
        raise ValueError(message) from error

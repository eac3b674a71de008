"""Scoring a greedy policy."""

from __future__ import annotations

import os
import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import mxnet as mx
import numpy as np

from ..envs.making import open_envs
from ..envs.playing import seeded_globals
from ..networks import new_network
from ..settings import Settings, check_number
from .folder import RunFolder
from .policy import Scorer, exported_policy, greedy_actions


class EpisodesCut(UserWarning):
    """Some evaluation episodes had not ended at `evaluation_step_limit`."""


def evaluate(
    folder: str | os.PathLike[str],
    episodes: int = 100,
    seed: int = 0,
    *,
    evaluation_envs: int | None = None,
    with_noise: bool = True,
) -> dict[str, list[float]]:
    """Return the returns of a run's best policy on new episodes, on the CPU.

    ``"off"`` holds those of the exported graph. ``"on"``, for a noisy run and `with_noise`, holds
    those of the same weights with new noise for every action. `evaluation_envs` is the most
    copies of the environment to open, by default the run's own setting; 0 opens one.
    """
    run = RunFolder(folder)
    settings = replace(run.settings_to_run(), seed=seed)
    episodes = check_number("episodes", episodes, whole=True, low=1)
    copies = settings.evaluation_envs if evaluation_envs is None else evaluation_envs
    copies = check_number("evaluation_envs", copies, whole=True, low=0)
    policies = {"off": exported_policy(run)}
    mx.random.seed(settings.seed)
    with seeded_globals(settings.seed), ExitStack() as stack:
        envs = open_envs(stack, settings, min(episodes, copies or 1))
        run.check_spaces(envs[0].coding)
        if settings.noisy and with_noise:
            net = new_network(envs[0], settings, mx.cpu(), per_sample=True)
            run.load_network(net, "best.params")
            policies["on"] = net.policy()
        seeds = new_seeds(settings.seed, episodes)
        return {
            noise: greedy_returns(policy, envs, seeds, settings, mx.cpu())
            for noise, policy in policies.items()
        }


def new_seeds(seed: int, episodes: int) -> np.ndarray:
    """For episodes that no run was trained or evaluated on."""
    return np.random.default_rng([seed, 0, 1]).integers(2**31, size=episodes)


def greedy_returns(
    policy: Scorer, envs: list[Any], seeds: np.ndarray, settings: Settings, ctx: mx.Context
) -> list[float]:
    """Play one episode for each seed, as many at a time as there are `envs`."""
    limit = envs[0].spec.max_episode_steps or settings.evaluation_step_limit
    returns, cut = [0.0] * len(seeds), 0
    for start in range(0, len(seeds), len(envs)):
        group = zip(envs, seeds[start:])
        observations = np.stack([env.reset(seed=int(seed))[0] for env, seed in group])
        running = list(range(len(observations)))
        for _ in range(limit):
            actions = greedy_actions(policy, observations, ctx)
            for i in running.copy():
                observations[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
                returns[start + i] += reward
                if terminated or truncated:
                    running.remove(i)
            if not running:
                break
        cut += len(running)
    if cut:
        warnings.warn(
            f"{cut} of {len(seeds)} evaluation episodes of {settings.env_id} were cut at "
            f"{limit:,} steps (evaluation_step_limit), so their returns are partial",
            EpisodesCut,
            stacklevel=2,
        )
    return returns

"""Scoring a greedy policy."""

from __future__ import annotations

import os
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Callable

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

from .environments import make_env
from .folder import RunFolder
from .networks import new_network, to_device
from .settings import Settings


def evaluate(
    folder: str | os.PathLike[str], episodes: int = 100, seed: int = 0
) -> dict[str, list[float]]:
    """Return the episode returns of a run's best policy, on the CPU.

    ``"off"`` holds those of the exported graph. ``"on"``, for a noisy run, holds those of the
    same weights with new noise for every action.
    """
    run = RunFolder(folder)
    settings = replace(run.read_settings(), seed=seed)
    if not isinstance(episodes, (int, np.integer)) or episodes < 1:
        raise ValueError(f"episodes must be a positive integer, got {episodes!r}")
    mx.random.seed(settings.seed)
    seeds = np.random.default_rng([settings.seed, 0, 1]).integers(2**31, size=episodes)
    with ExitStack() as stack:
        envs = open_envs(stack, settings.env_id, min(episodes, 20))
        try:
            graph = mx.sym.load(run.existing("policy-symbol.json"))
            exported = nn.SymbolBlock(graph, mx.sym.var("data", dtype="float32"))
            exported.collect_params().load(run.existing("policy-0000.params"))
            policies = {"off": exported}
            if settings.noisy:
                net = new_network(envs[0], settings, mx.cpu(), per_sample=True)
                net.load_parameters(run.existing("best.params"))
                policies["on"] = net.policy()
        except (mx.MXNetError, AssertionError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise ValueError(f"the policy in {folder} is damaged: {cause}") from error
        return {
            noise: greedy_returns(policy, envs, seeds, settings, mx.cpu())
            for noise, policy in policies.items()
        }


def open_envs(stack: ExitStack, env_id: str, count: int) -> list[Any]:
    return [stack.enter_context(closing(make_env(env_id))) for _ in range(count)]


def greedy_returns(
    policy: Callable[[Any], Any],
    envs: list[Any],
    seeds: np.ndarray,
    settings: Settings,
    ctx: mx.Context,
) -> list[float]:
    """Play one episode for each seed, as many at a time as there are `envs`."""
    limit = envs[0].spec.max_episode_steps or settings.evaluation_step_limit
    returns = [0.0] * len(seeds)
    for start in range(0, len(seeds), len(envs)):
        group = zip(envs, seeds[start:])
        observations = np.stack([env.reset(seed=int(seed))[0] for env, seed in group])
        running = list(range(len(observations)))
        for _ in range(limit):
            actions = policy(to_device(observations, ctx)).asnumpy().argmax(axis=1)
            for i in running.copy():
                observations[i], reward, terminated, truncated, _ = envs[i].step(int(actions[i]))
                returns[start + i] += float(reward)
                if terminated or truncated:
                    running.remove(i)
            if not running:
                break
    return returns

"""A run's best policy, for use."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Any, Callable

import mxnet as mx
import numpy as np
from gymnasium import spaces
from mxnet.gluon import nn

from ..envs.coding import Coding
from ..envs.environments import open_envs
from ..networks import to_device
from .folder import RunFolder, check_finite

Scorer = Callable[[mx.nd.NDArray], mx.nd.NDArray]


class BadScores(ValueError):
    """A policy gave NaN or an infinity, of which `argmax` would make an ordinary action."""


def load_policy(folder: str | os.PathLike[str]) -> Callable[[Any], Any]:
    """Return a run's best policy, with noise off, on the CPU.

    It takes one observation as the environment gives it, and returns an action as it takes it.
    """
    run = RunFolder(folder)
    settings, graph = run.read_settings(), exported_policy(run)
    if run.has("spaces.json"):
        observations, actions = run.read_spaces()
        coding = Coding(observations, actions, settings.image_channels)
    else:  # format 1 did not record them
        with ExitStack() as stack:
            coding = open_envs(stack, run.settings_to_run(), 1)[0].coding

    def policy(observation: Any) -> Any:
        if not _fits(coding.observation_space, observation):
            raise ValueError(f"observation {observation!r} is not of {coding.observation_space}")
        (number,) = greedy_actions(graph, coding.array(observation)[None], mx.cpu())
        return coding.action(number)

    return policy


def exported_policy(run: RunFolder) -> nn.SymbolBlock:
    with run.reading("policy-symbol.json") as file:
        graph = nn.SymbolBlock(mx.sym.load(file), mx.sym.var("data", dtype="float32"))
    with run.reading("policy-0000.params") as file:
        graph.collect_params().load(file)
        check_finite(graph)
    return graph


def greedy_actions(policy: Scorer, observations: np.ndarray, ctx: mx.Context) -> list[int]:
    scores = policy(to_device(observations, ctx)).asnumpy()
    for value in scores[~np.isfinite(scores)][:1]:
        raise BadScores(f"the policy gave an action a score of {value}")
    return scores.argmax(axis=1).tolist()


def _fits(space: Any, value: Any) -> bool:
    """Like `contains`, but a Box takes any finite numbers, and a list is as good as an array."""
    if isinstance(space, spaces.Dict):
        has_keys = isinstance(value, dict) and value.keys() == space.keys()
        return has_keys and all(_fits(space[key], value[key]) for key in value)
    if isinstance(space, spaces.Tuple):
        has_parts = isinstance(value, (tuple, list, np.ndarray)) and len(value) == len(space)
        return has_parts and all(map(_fits, space, value))
    if isinstance(space, spaces.Box):
        array = np.asarray(value)
        is_numeric = array.dtype.kind in "biuf" and bool(np.isfinite(array).all())
        # Pixels scaled to [0, 1] would all become 0.
        return is_numeric and array.shape == space.shape and _survives(array, space.dtype)
    return space.contains(value)


def _survives(array: np.ndarray, dtype: Any) -> bool:
    return dtype.kind == "f" or bool((array.astype(dtype) == array).all())

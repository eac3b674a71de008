"""A run's best policy, for use."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Any, Callable

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

from ..envs.coding import Coding
from ..envs.errors import Misfit
from ..envs.making import open_envs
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
        try:
            array = coding.array(observation)
        except Misfit as error:
            space = coding.observation_space
            raise ValueError(f"observation is not of {space}: got {error.args[0]}") from None
        (number,) = greedy_actions(graph, array[None], mx.cpu())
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
    bad = scores[~np.isfinite(scores)]
    if bad.size:
        raise BadScores(f"the policy gave an action a score of {bad[0]}")
    return scores.argmax(axis=1).tolist()

"""Starting and resuming a run, and the loop that all agents share."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields, replace
from typing import Any

import mxnet as mx
import numpy as np

from .. import stops
from ..envs.errors import WRAP_IT, Misfit
from ..envs.games import is_atari
from ..envs.making import open_envs
from ..envs.playing import seeded_globals
from ..learning import a3c, dqn
from ..networks import Network, new_network
from ..settings import Settings, defaults_for
from . import memory, space_records
from .folder import RunFolder
from .progress import Progress
from .recorder import Diverged, Recorder


def train(
    env_id: str, *, out: str | os.PathLike[str], progress: bool = True, **options: Any
) -> float:
    """Train an agent, write the run to the folder `out`, and return its best evaluation return.

    That is the best of many noisy scores, so it flatters the policy: `evaluate` does not.
    `options` are the fields of `Settings`, such as `agent`, `steps` and `env_options`. An
    interrupt or an error is raised after what was learned is saved.
    """
    unknown = options.keys() - {field.name for field in fields(Settings)}
    if unknown:
        raise ValueError(f"train has no option {', '.join(sorted(unknown))}")
    given, folder = Settings(env_id, **options), RunFolder(out)
    given.context()
    folder.check_is_new()
    with stops.deferred(), seeded_globals(given.seed), ExitStack() as stack:
        (env,) = open_envs(stack, given, 1)
        _check_spaces_can_be_saved(env)
        defaults = defaults_for(given, bool(env.coding.image), is_atari(env))
        settings = Settings(env_id, **{**defaults, **options})
        net, envs = _prepare(stack, env, settings, calibrate=True)
        stack.enter_context(folder.locked())
        folder.check_is_new()  # another run may have come and gone meanwhile
        recorder = Recorder(folder, net, envs, settings)
        try:
            _run(recorder, env, progress)
        except Exception:
            if not recorder.state.has_learned:  # nothing is lost, and the folder is free again
                folder.remove_run()
            raise
    return recorder.best_return


def resume(
    folder: str | os.PathLike[str], steps: int | None = None, *, progress: bool = True
) -> float:
    """Continue a run to its planned total of steps, or to `steps`. It returns what `train` does."""
    run = RunFolder(folder)
    seed = run.settings_to_run().seed  # before the lock, which must not be left where no run is
    with stops.deferred(), seeded_globals(seed), run.locked(), ExitStack() as stack:
        settings = run.settings_to_run()
        settings = settings if steps is None else replace(settings, steps=steps)
        (env,) = open_envs(stack, settings, 1)
        run.check_spaces(env.coding)
        net, envs = _prepare(stack, env, settings, calibrate=not run.has_weights())
        recorder = Recorder(run, net, envs, settings)
        if settings.steps < recorder.steps:
            raise ValueError(
                f"steps is the new total, and {folder} has already taken {recorder.steps}"
            )
        _run(recorder, env, progress)
    return recorder.best_return


def _check_spaces_can_be_saved(env: Any) -> None:
    try:
        space_records.check_can_be_recorded(env.coding.observation_space)
        space_records.check_can_be_recorded(env.coding.action_space)
    except ValueError as error:
        raise ValueError(f"{env.env_id} {error}. {WRAP_IT}") from None


def _prepare(
    stack: ExitStack, env: Any, settings: Settings, calibrate: bool
) -> tuple[Network, list[Any]]:
    """The network, and the environments to evaluate it on. Nothing is written yet."""
    memory.check_fits(env.coding, settings)
    mx.random.seed(settings.seed)
    net = new_network(env, settings, settings.context())
    if calibrate:
        with _naming_the_step("in the random play before training"):
            net.torso.calibrate(env, settings)
    copies = min(settings.evaluation_envs, settings.evaluation_episodes)
    if not copies:
        return net, [env]  # it is evaluated on the training instance
    return net, open_envs(stack, settings, copies)


def _run(recorder: Recorder, env: Any, is_shown: bool) -> None:
    """Train, and save what was learned however that ends."""
    settings = recorder.settings
    if recorder.steps:  # new numbers, or a resumed run would replay its first episodes
        seed = int(np.random.default_rng([settings.seed, recorder.steps]).integers(2**31))
        settings = replace(settings, seed=seed)
        mx.random.seed(seed)
    learn = a3c.learn if settings.agent == "a3c" else dqn.learn
    with (
        seeded_globals(settings.seed),
        closing(Progress(recorder.steps, settings.steps, is_shown)) as progress,
        closing(learn(recorder.net, env, settings, recorder.state)) as reports,
    ):
        next(reports)  # the agent sets itself up
        try:
            _follow(reports, recorder, progress)
        except Diverged:
            raise
        except BaseException:
            recorder.finish()
            raise
        recorder.finish()


def _follow(
    reports: Generator[tuple[int, list[float]]], recorder: Recorder, progress: Progress
) -> None:
    """Draw the agent's reports, which makes it train. Evaluate and save it when that is due."""
    settings, every = recorder.settings, recorder.settings.evaluate_every
    is_due = False
    while recorder.steps < settings.steps:
        stops.check()
        with _naming_the_step(f"after {recorder.steps} steps of training"):
            steps, returns = next(reports)
        must_save = steps // every > recorder.steps // every
        progress.advance_to(steps)
        recorder.steps = steps
        recorder.returns += returns
        is_due |= must_save
        # The training instance is free only between episodes.
        if is_due and (settings.evaluation_envs or returns):
            _evaluate(recorder, progress)
            is_due, must_save = False, True
        if must_save and steps < settings.steps:  # the last save follows anyway
            recorder.save()
    if not recorder.is_evaluated:
        _evaluate(recorder, progress)


def _evaluate(recorder: Recorder, progress: Progress) -> None:
    with _naming_the_step(f"in the evaluation after {recorder.steps} steps of training"):
        score = recorder.evaluate()
    progress.show_evaluation(score, recorder.best_return)


@contextmanager
def _naming_the_step(when: str) -> Iterator[None]:
    try:
        yield
    except Misfit as error:
        raise Misfit(f"{error.args[0]}, {when}") from error.__cause__

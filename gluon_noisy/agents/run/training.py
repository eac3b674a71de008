"""Starting and resuming a run, and the loop that all agents share."""

from __future__ import annotations

import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields, replace
from typing import Any

import mxnet as mx
import numpy as np
from tqdm import tqdm

from ..envs.environments import NotFinite, is_atari, open_envs
from ..learning import a3c, dqn
from ..memory import check_fits
from ..networks import Network, new_network
from ..settings import Settings, defaults_for
from .folder import RunFolder
from .log import Diverged, Log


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
    with ExitStack() as stack:
        (env,) = open_envs(stack, given, 1)
        defaults = defaults_for(given.agent, bool(env.coding.image), is_atari(env))
        settings = Settings(env_id, **{**defaults, **options})
        net, envs = _prepare(stack, env, settings, calibrate=True)
        stack.enter_context(folder.locked())
        folder.check_is_new()  # another run may have come and gone meanwhile
        return _run(Log(folder, net, envs, settings), env, progress)


def resume(
    folder: str | os.PathLike[str], steps: int | None = None, *, progress: bool = True
) -> float:
    """Continue a run to its planned total of steps, or to `steps`. It returns what `train` does."""
    run = RunFolder(folder)
    run.settings_to_run()  # or the lock would be left in a folder that holds no run
    with run.locked(), ExitStack() as stack:
        settings = run.settings_to_run()
        settings = settings if steps is None else replace(settings, steps=steps)
        (env,) = open_envs(stack, settings, 1)
        run.check_spaces(env.coding)
        has_weights = run.has("state.npz") or run.has("checkpoint.params")
        log = Log(run, *_prepare(stack, env, settings, calibrate=not has_weights), settings)
        if settings.steps < log.steps:
            raise ValueError(f"steps is the new total, and {folder} has already taken {log.steps}")
        return _run(log, env, progress)


def _prepare(
    stack: ExitStack, env: Any, settings: Settings, calibrate: bool
) -> tuple[Network, list[Any]]:
    """The network, and the environments to evaluate it on. Nothing is written yet."""
    try:
        check_fits(_memory_needs(env, settings))
    except ValueError as error:
        raise ValueError(f"this run {error}") from None
    mx.random.seed(settings.seed)
    net = new_network(env, settings, settings.context())
    if calibrate:
        with _naming_the_step("in the random play before training"):
            net.torso.calibrate(env, settings)
    copies = min(settings.evaluation_envs, settings.evaluation_episodes)
    return net, open_envs(stack, settings, copies) or [env]


def _memory_needs(env: Any, settings: Settings) -> dict[str, int]:
    """An estimate in bytes, from shapes alone."""
    shapes = [p.shape for p in Network(env, settings).collect_params().values()]
    features = math.prod(env.observation_space.shape)
    stored = features * (1 if env.coding.image else 4)
    # Gradients, Adam's moments, the target and the best network, and their saved copies.
    network = 12 * 4 * sum(map(math.prod, shapes))
    activations = 8 * 4 * (features + sum(shape[0] for shape in shapes if len(shape) == 2))
    if settings.agent == "a3c":
        each = network + settings.rollout_steps * activations
        return {"the networks (workers, hidden_units)": (1 + settings.workers) * each}
    a_round = settings.updates_per_round * 2 * (stored + 4 * features + 12)
    return {
        "the network (hidden_units)": network,
        "replay (replay_size)": min(settings.replay_size, settings.steps) * (2 * stored + 24),
        "batches (batch_size, updates_per_round)": settings.batch_size * (activations + a_round),
    }


def _run(log: Log, env: Any, progress: bool) -> float:
    with _deferred_stop() as stops:
        log.folder.save_settings(log.settings, env.coding)
        try:
            _learn(log, env, progress, stops)
        except Diverged:
            raise
        except BaseException:
            log.finish()
            raise
        log.finish()
    return log.best_return


def _learn(log: Log, env: Any, progress: bool, stops: list[int]) -> None:
    settings, every = log.settings, log.settings.evaluate_every
    if log.steps:  # new numbers, or a resumed run would replay its first episodes
        seed = int(np.random.default_rng([settings.seed, log.steps]).integers(2**31))
        settings = replace(settings, seed=seed)
        mx.random.seed(seed)
    learn = a3c.learn if settings.agent == "a3c" else dqn.learn
    is_due = False
    with (
        tqdm(total=settings.steps, initial=log.steps, unit="step", disable=not progress) as bar,
        closing(learn(log.net, env, settings, log.state)) as reports,
    ):
        while log.steps < settings.steps and not stops:
            with _naming_the_step(f"after {log.steps} steps of training"):
                steps, returns = next(reports)
            must_save = steps // every > log.steps // every
            bar.update(steps - log.steps)
            log.steps = steps
            log.returns += returns
            is_due |= must_save
            # The training instance is free only between episodes.
            if is_due and not stops and (settings.evaluation_envs or returns):
                _evaluate(log)
                bar.set_postfix(best_return=log.best_return)
                is_due, must_save = False, True
            if must_save:
                log.save()
    if not stops and not log.is_evaluated:
        _evaluate(log)


def _evaluate(log: Log) -> None:
    with _naming_the_step(f"in the evaluation after {log.steps} steps of training"):
        log.evaluate()


@contextmanager
def _naming_the_step(when: str) -> Iterator[None]:
    try:
        yield
    except NotFinite as error:
        raise NotFinite(f"{error}, {when}") from None


@contextmanager
def _deferred_stop() -> Iterator[list[int]]:
    """Hold back the first Ctrl-C or SIGTERM until the block ends, and list it meanwhile.

    Raised at once, an exception could be lost in an array's finaliser.
    """
    stops: list[int] = []
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield stops
        return

    def defer(number: int, _: Any) -> None:
        stops.append(number)
        signal.signal(signal.SIGINT, before[signal.SIGINT])  # a second Ctrl-C does not wait

    before = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stops
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if stops:
        signal.raise_signal(stops[0])
        raise KeyboardInterrupt  # its handler let the program go on, but the run is unfinished

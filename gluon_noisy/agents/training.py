"""The run loop that all agents share."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields
from typing import Any

import mxnet as mx
import numpy as np
from tqdm import tqdm

from .. import clone, sigma_bar, to_dense
from . import a3c, dqn
from .environments import is_atari, is_image, make_env
from .evaluation import greedy_returns, open_envs
from .folder import Row, RunFolder
from .networks import Network, new_network
from .settings import A3C_DEFAULTS, ATARI_DEFAULTS, IMAGE_DEFAULTS, Settings


def train(
    env_id: str, *, out: str | os.PathLike[str], progress: bool = True, **options: Any
) -> float:
    """Train an agent, write the run to the folder `out`, and return its best evaluation return.

    `options` are the fields of `Settings`: `agent`, `exploration`, `steps`, `seed`, `device` and
    the hyperparameters. An interrupt or an error is raised after what was learned is saved.
    """
    unknown = options.keys() - {field.name for field in fields(Settings)}
    if unknown:
        raise ValueError(f"train has no option {', '.join(sorted(unknown))}")
    ctx = Settings(env_id, **options).context()
    with ExitStack() as stack:
        env = stack.enter_context(closing(make_env(env_id)))
        settings = Settings(env_id, **{**_defaults(env, options.get("agent")), **options})
        mx.random.seed(settings.seed)
        net = new_network(env, settings, ctx)
        net.torso.calibrate(env, settings)
        envs = open_envs(stack, env_id, min(settings.evaluation_episodes, 20))
        interrupted = stack.enter_context(_deferred_interrupt())
        log = _Log(RunFolder(out), net, envs, settings)
        stack.callback(log.finish)

        learn = a3c.learn if settings.agent == "a3c" else dqn.learn
        reports = stack.enter_context(closing(learn(net, env, settings)))
        bar = stack.enter_context(tqdm(total=settings.steps, unit="step", disable=not progress))
        for steps, returns in reports:
            due = steps // settings.evaluate_every > log.steps // settings.evaluate_every
            bar.update(steps - log.steps)
            log.steps = steps
            log.returns += returns
            if interrupted.is_set():
                raise KeyboardInterrupt
            if due or steps == settings.steps:
                log.evaluate()
                bar.set_postfix(best_return=log.best_return)
    return log.best_return


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into a flag: raised at once, it can be lost in an array's finaliser."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield interrupted
        return

    def defer(*_: Any) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)


def _defaults(env: Any, agent: str | None) -> dict[str, Any]:
    return {
        **(A3C_DEFAULTS if agent == "a3c" else {}),
        **(IMAGE_DEFAULTS if is_image(env.observation_space) else {}),
        **(ATARI_DEFAULTS if is_atari(env) else {}),
    }


class _Log:
    """Evaluates the network, remembers its best version, and keeps the folder up to date."""

    def __init__(
        self, folder: RunFolder, net: Network, envs: list[Any], settings: Settings
    ) -> None:
        folder.create(settings)
        self.folder, self.net, self.envs, self.settings = folder, net, envs, settings
        self.rng = np.random.default_rng([settings.seed, 0, 2])
        self.started = time.monotonic()
        self.steps = 0
        self.returns: list[float] = []
        self.rows: list[Row] = []
        self.best, self.best_return = net, -math.inf

    def evaluate(self) -> None:
        settings, ctx = self.settings, self.settings.context()
        seeds = self.rng.integers(2**31, size=settings.evaluation_episodes)
        policy = to_dense(self.net).policy()
        score = float(np.mean(greedy_returns(policy, self.envs, seeds, settings, ctx)))
        self._add_row(score)
        if score >= self.best_return:
            self.best, self.best_return = clone(self.net), score
            self._save_policy()
        self._save_latest()

    def finish(self) -> None:
        """Write every file again, since an interrupt may have come between any two of them."""
        if not self.rows or self.rows[-1]["step"] < self.steps:
            self._add_row(math.nan)
        self._save_latest()
        self._save_policy()
        settings = self.settings
        title = f"{settings.env_id}: {settings.agent}, {settings.exploration}"
        self.folder.save_curves(self.rows, title)

    def _add_row(self, evaluation_return: float) -> None:
        returns = self.returns or [math.nan]
        row = {
            "step": self.steps,
            "seconds": round(time.monotonic() - self.started, 1),
            "episodes": len(self.returns),
            "training_return": float(np.mean(returns)),
            "max_training_return": max(returns),
            "evaluation_return": evaluation_return,
        }
        self.rows.append(row | {f"sigma_bar:{k}": v for k, v in sigma_bar(self.net).items()})
        self.returns = []

    def _save_latest(self) -> None:
        self.folder.save_network(self.net, "checkpoint.params")
        self.folder.save_progress(self.rows)

    def _save_policy(self) -> None:
        self.folder.save_policy(self.best, self.envs[0].observation_space.shape)

"""Evaluating a run as it trains, keeping its best policy, and saving both to its folder."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from ... import clone, to_dense
from ..learning.state import RunState
from ..networks import Network, copy_weights
from ..settings import Settings
from .evaluation import greedy_returns
from .folder import History, RunFolder
from .plots import run_figure
from .policy import BadScores


class Diverged(ValueError):
    def __init__(self, steps: int, sign: str) -> None:
        super().__init__(
            f"training diverged by step {steps}: {sign}. The folder keeps its last finite files; "
            "try a lower learning_rate or reward_scale"
        )


class Recorder:
    """It starts from whatever `folder` holds, and puts those weights into the new `net`."""

    def __init__(
        self, folder: RunFolder, net: Network, envs: list[Any], settings: Settings
    ) -> None:
        self.folder, self.net, self.envs, self.settings = folder, net, envs, settings
        self.best = clone(net)
        self._best_is_saved = self._settings_are_saved = False
        self.state = RunState(folder.read_state() if folder.has("state.npz") else {})
        self.state.watch_noise(net)

        history = folder.read_history() if folder.has_weights() else History(0, 0.0, [], [])
        self.steps, self.rows, self.returns = history.steps, history.rows, history.returns
        self._started = time.monotonic() - history.seconds
        if folder.has_weights() and not folder.has("state.npz"):  # format 1
            folder.load_network(net, "checkpoint.params")
            folder.load_network(self.best, "best.params")
        self.state.steps_before = self.steps
        for label, block in (("network", net), ("best", self.best)):
            for name, parameter in block.collect_params().items():
                self.state.keep(f"{label} {name.removeprefix(block.prefix)}", parameter.data())
        self._rng = np.random.default_rng([settings.seed, self.steps, 2])

    @property
    def best_return(self) -> float:
        scores = (row["evaluation_return"] for row in self.rows)
        return max((x for x in scores if not math.isnan(x)), default=-math.inf)

    @property
    def is_evaluated(self) -> bool:
        return self._has_row() and not math.isnan(self.rows[-1]["evaluation_return"])

    def evaluate(self) -> float:
        self._finite_snapshot()
        settings, ctx = self.settings, self.settings.context()
        seeds = self._rng.integers(2**31, size=settings.evaluation_episodes)
        policy = to_dense(self.net).policy()
        try:
            score = float(np.mean(greedy_returns(policy, self.envs, seeds, settings, ctx)))
        except BadScores as error:
            raise Diverged(self.steps, str(error)) from None
        if score >= self.best_return:
            self._take_best()
        self._add_row()
        self.rows[-1]["evaluation_return"] = score
        return score

    def save(self) -> None:
        """The state is one file. After a kill, the files that follow it are made from it again."""
        arrays, coding = self._finite_snapshot(), self.envs[0].coding
        if not self._settings_are_saved:  # no sooner, so that an early crash blocks no folder
            self.folder.save_settings(self.settings, coding)
            self._settings_are_saved = True
        seconds = time.monotonic() - self._started
        self.folder.save_state(arrays, History(self.steps, seconds, self.rows, self.returns))
        if self.best_return == -math.inf:  # with no evaluation yet, the latest is the best guess
            self._take_best()
        if not self._best_is_saved:
            self.folder.save_policy(self.best, coding.shape)
            self._best_is_saved = True
        self.folder.save_network(self.net, "checkpoint.params")
        if self.rows:
            self.folder.save_progress(self.rows)

    def finish(self) -> None:
        self._add_row()
        self.save()
        self.folder.save_figure(run_figure(self.rows, self.state.first_sigma_bar, self.settings))

    def _take_best(self) -> None:
        copy_weights(self.net, self.best)
        self._best_is_saved = False

    def _finite_snapshot(self) -> dict[str, np.ndarray]:
        arrays = self.state.snapshot()
        for name, array in arrays.items():
            bad = array[~np.isfinite(array)]
            if bad.size:
                raise Diverged(self.steps, f"{name} holds {bad[0]}")
        return arrays

    def _has_row(self) -> bool:
        return bool(self.rows) and self.rows[-1]["step"] == self.steps

    def _add_row(self) -> None:
        if self._has_row():
            return
        returns = self.returns or [math.nan]
        row = {
            "step": self.steps,
            "seconds": round(time.monotonic() - self._started, 1),
            "episodes": len(self.returns),
            "training_return": float(np.mean(returns)),
            "max_training_return": max(returns),
            "evaluation_return": math.nan,
        }
        self.rows.append(row | {f"sigma_bar:{k}": v for k, v in self.state.sigma_bar().items()})
        self.returns = []

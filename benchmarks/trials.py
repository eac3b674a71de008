"""Training runs for the learning benchmarks.

Each finished run is kept in runs/benchmarks, so a benchmark can be stopped and continued.
Delete that folder when the agents change.
"""

from __future__ import annotations

import json
import os
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Callable
from unittest import mock

import gymnasium as gym
import numpy as np

from gluon_noisy.agents import evaluate, train
from gluon_noisy.agents.envs.deep_sea import DeepSea
from gluon_noisy.agents.learning import actors
from gluon_noisy.agents.learning.explorer import Explorer
from gluon_noisy.agents.run.folder import RunFolder

ROOT = Path(__file__).parent.parent
Job = dict[str, Any]  # the arguments of `train`, and `episodes` to score the exported policy
Result = dict[str, Any]


class PaidAtTheGoal(gym.Wrapper):
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(terminated), terminated, truncated, info


for _name in ("Acrobot-v1", "MountainCar-v0"):
    gym.register(
        f"Sparse{_name}",
        lambda name=_name: PaidAtTheGoal(gym.make(name).unwrapped),
        max_episode_steps=200,
    )
for _size in (14, 20):
    gym.register(f"DeepSea{_size}-v0", DeepSea, kwargs={"size": _size})


def with_sigma_frozen(*arguments: Any) -> Explorer:
    explorer = Explorer(*arguments)
    explorer._sigma_adam.step = lambda rate: None
    return explorer


class RepeatingActor(actors.DeepActor):
    """Where the explorer would act, it repeats one random action for the span."""

    def act(self, observation: np.ndarray) -> int:
        if self.span_left <= 0:
            self.action = self.random_action()
        action = super().act(observation)
        return self.action if self.is_exploring else action

    def learn(self, learning_rate: float) -> None:
        pass


# A job's `without` names a part of deep exploration to take out.
ABLATIONS = {
    None: nullcontext,
    "learned σ": lambda: mock.patch.object(actors.explorer, "Explorer", with_sigma_frozen),
    "explorer": lambda: mock.patch.dict(actors.ACTORS, deep=RepeatingActor),
}


def kept(name: str, job: Job, compute: Callable[[], Result]) -> Result:
    label = ",".join(f"{key}={value}" for key, value in sorted(job.items())).replace("/", "-")
    file = ROOT / "runs" / "benchmarks" / name / f"{label}.json"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(".tmp")
        draft.write_text(json.dumps(compute()))
        draft.replace(file)
    return json.loads(file.read_text())


def measure(episodes: int = 0, without: str | None = None, **options: Any) -> Result:
    """The columns of progress.csv, the time of `train`, and the exported policy's return."""
    with tempfile.TemporaryDirectory() as folder, ABLATIONS[without]():
        start = time.monotonic()
        train(out=folder, progress=False, **options)
        seconds = time.monotonic() - start
        rows = RunFolder(folder).read_history().rows
        result: Result = {key: [row[key] for row in rows] for key in rows[0]}
        if episodes:
            result["policy_return"] = np.mean(evaluate(folder, episodes, with_noise=False)["off"])
    return {**result, "seconds": seconds}


def run(job: Job) -> Result:
    return kept("learning", job, lambda: measure(**job))


def run_all(jobs: Iterable[Job]) -> list[Result]:
    """Run two at a time. These runs are not timed, so they take MXNet's cheapest engine."""
    os.environ.update(OMP_NUM_THREADS="1", MXNET_ENGINE_TYPE="NaiveEngine")
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        return list(pool.map(run, jobs))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---"] + ["--:"] * (len(header) - 1), *rows]:
        print(f"| {' | '.join(row)} |")
    print()

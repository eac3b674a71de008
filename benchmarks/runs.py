"""Training runs for the learning benchmarks, two at a time, each in a scratch folder."""

from __future__ import annotations

import csv
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

import numpy as np

from gluon_noisy.agents import evaluate, train


class Result(NamedTuple):
    policy_return: float  # of the exported policy, on new episodes
    training_return: float  # over all training episodes
    mean_evaluation: float  # over the whole run, so it rewards learning early
    best_episode: float  # in training
    seconds: float


def new_pool() -> ProcessPoolExecutor:
    os.environ["OMP_NUM_THREADS"] = "1"
    return ProcessPoolExecutor(2, get_context("spawn"))


def run(env_id: str, episodes: int, **options: Any) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        train(env_id, out=folder, progress=False, **options)
        seconds = time.monotonic() - start
        with open(f"{folder}/progress.csv") as file:
            rows = [{k: float(v or "nan") for k, v in row.items()} for row in csv.DictReader(file)]
        returns = evaluate(folder, episodes)["off"]
    played = [row for row in rows if row["episodes"]]
    return Result(
        np.mean(returns),
        np.average([x["training_return"] for x in played], weights=[x["episodes"] for x in played]),
        np.mean([row["evaluation_return"] for row in rows]),
        max(row["max_training_return"] for row in played),
        seconds,
    )

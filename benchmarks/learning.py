"""The default DQN beside Stable-Baselines3's. Prints Markdown tables.

Usage: learning.py PEERS_PYTHON [returns] [race] [step]. Run nothing else during the last two.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from typing import Any

import mxnet as mx
from trials import ROOT, Job, Result, kept, measure, print_table, run_all

from gluon_noisy.agents import dqn
from gluon_noisy.agents.environments import make_env
from gluon_noisy.agents.networks import new_network
from gluon_noisy.agents.settings import Settings
from gluon_noisy.agents.state import RunState

# Within RL Zoo's budgets, which are in sb3.py.
STEPS = {
    "CartPole-v1": 20_000,
    "Acrobot-v1": 100_000,
    "MountainCar-v0": 60_000,
    "LunarLander-v3": 100_000,
}
# Our default shape, and RL Zoo's for Acrobot and LunarLander.
SHAPES = [
    {"steps": 4000, "hidden_units": 64, "update_every": 4},
    {"steps": 800, "hidden_units": 256, "update_every": 1},
]
CLOCKS = ("seconds", "cpu_seconds")


def our_job(env_id: str, seed: int) -> Job:
    steps = STEPS[env_id]
    options = {"steps": steps, "evaluate_every": steps // 20, "episodes": 100}
    return {"env_id": env_id, "seed": seed, **options}


def one_core(index: int) -> ProcessPoolExecutor:
    """A process with a core to itself, and with MXNet's default engine."""
    os.environ.pop("MXNET_ENGINE_TYPE", None)
    os.environ["OMP_NUM_THREADS"] = "1"
    core = sorted(os.sched_getaffinity(0))[index]
    return ProcessPoolExecutor(1, get_context("spawn"), os.sched_setaffinity, (0, {core}))


def sb3(python: str, env_id: str, options: Job | None = None) -> Result:
    command = [python, str(ROOT / "benchmarks" / "sb3.py"), env_id, "0", json.dumps(options)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def ratios(ours: Result, theirs: Result) -> list[str]:
    return [f"{ours[x]:.0f} / {theirs[x]:.0f} = {ours[x] / theirs[x]:.2f}" for x in CLOCKS]


def returns(python: str) -> None:
    rows = []
    for env_id, steps in STEPS.items():
        scores = [x["policy_return"] for x in run_all(our_job(env_id, seed) for seed in range(5))]
        by_seed = ", ".join(f"{score:.1f}" for score in scores)
        rows.append([env_id, f"{steps:,}", f"{median(scores):.1f}", by_seed])
    print_table(["Task", "Steps", "Median", "Seeds 0 to 4"], rows)


def side_by_side(python: str, env_id: str) -> Result:
    with one_core(0) as left, one_core(1) as right:
        ours, theirs = left.submit(measure, **our_job(env_id, 0)), right.submit(sb3, python, env_id)
        return {"ours": ours.result(), "theirs": theirs.result()}


def race(python: str) -> None:
    rows = []
    for env_id in STEPS:
        result = kept("race", our_job(env_id, 0), lambda x=env_id: side_by_side(python, x))
        ours, theirs = result["ours"], result["theirs"]
        scores = (theirs[key] for key in ("policy_return", "last_policy_return"))
        rows.append([env_id, *ratios(ours, theirs), " / ".join(f"{score:.1f}" for score in scores)])
    print_table(
        ["Task", "Wall time, s: ours / SB3", "CPU time, s", "SB3's return, best / last"], rows
    )


def our_loop(settings: Settings) -> Result:
    env = make_env(settings.env_id)
    net = new_network(env, settings, mx.cpu())
    wall, cpu = time.monotonic(), time.process_time()
    list(dqn.learn(net, env, settings, RunState()))
    mx.nd.waitall()
    return {"seconds": time.monotonic() - wall, "cpu_seconds": time.process_time() - cpu}


def step(python: str) -> None:
    rows = []
    for shape in SHAPES:
        settings = Settings("CartPole-v1", warmup_steps=0, **shape)
        same: dict[str, Any] = {
            "steps": settings.steps,
            "hidden_units": settings.hidden_units,
            "batch_size": settings.batch_size,
            "train_freq": settings.update_every * settings.updates_per_round,
            "gradient_steps": settings.updates_per_round,
            "target_update_interval": settings.target_every,
            "learning_starts": 0,
            "exploration_initial_eps": 0.05,
        }
        with one_core(0) as core:
            rounds = [
                (
                    core.submit(our_loop, settings).result(),
                    core.submit(sb3, python, settings.env_id, same).result(),
                )
                for _ in range(3)
            ]
        ours, theirs = (
            {clock: 1e6 * median(x[clock] for x in side) / settings.steps for clock in CLOCKS}
            for side in zip(*rounds)
        )
        label = f"2 × {settings.hidden_units} units, an update every {settings.update_every}"
        rows.append([label, *ratios(ours, theirs)])
    print_table(["Shape", "Wall time, µs: ours / SB3", "CPU time, µs"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (returns, race, step)}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[2:] or parts:
        parts[name](sys.argv[1])

"""The default DQN beside Stable-Baselines3's. Prints Markdown tables.

Usage: learning.py PEERS_PYTHON [race] [step] [adam] [deep]. Run nothing else meanwhile.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import islice
from multiprocessing import get_context
from multiprocessing.queues import SimpleQueue
from statistics import median
from typing import Callable

import mxnet as mx
from trials import ROOT, Job, Result, kept, measure, print_table

from gluon_noisy.agents.envs.games import is_atari
from gluon_noisy.agents.envs.making import make_env
from gluon_noisy.agents.learning import dqn
from gluon_noisy.agents.learning.adam import FusedAdam
from gluon_noisy.agents.learning.state import RunState
from gluon_noisy.agents.networks import new_network, trainable
from gluon_noisy.agents.settings import Settings, defaults_for

# Within RL Zoo's budgets, which are in sb3.py.
STEPS = {
    "CartPole-v1": 20_000,
    "Acrobot-v1": 100_000,
    "MountainCar-v0": 60_000,
    "LunarLander-v3": 100_000,
}
SEEDS = range(5)
# Our default shape, and RL Zoo's for Acrobot and LunarLander.
SHAPES = [
    {"steps": 6400, "hidden_units": 64, "update_every": 4},
    {"steps": 640, "hidden_units": 256, "update_every": 1},
]
CORES = sorted(os.sched_getaffinity(0))[:2]


def workers(*cores: list[int]) -> ProcessPoolExecutor:
    """A process for each list of cores, with one compute thread."""
    os.environ["OMP_NUM_THREADS"] = "1"
    context = get_context("spawn")
    free = context.SimpleQueue()
    for share in cores:
        free.put(share)
    return ProcessPoolExecutor(len(cores), context, take_cores, (free,))


def take_cores(free: SimpleQueue) -> None:
    share = free.get()
    for thread in os.listdir("/proc/self/task"):  # importing MXNet has started some
        os.sched_setaffinity(int(thread), share)


def sb3(python: str, env_id: str, options: Job | None = None) -> Result:
    command = [python, str(ROOT / "benchmarks" / "sb3.py"), env_id, "0", json.dumps(options)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def their_run(python: str, env_id: str) -> Result:
    return kept("sb3", {"env_id": env_id}, lambda: sb3(python, env_id))


def our_run(env_id: str, seed: int) -> Result:
    steps = STEPS[env_id]
    job = {"env_id": env_id, "seed": seed, "steps": steps, "evaluate_every": steps // 20}
    return kept("race", job, lambda: measure(episodes=100, **job))


def ratio(ours: float, theirs: float) -> str:
    return f"{ours:.0f} / {theirs:.0f} = {ours / theirs:.2f}"


def race(python: str) -> None:
    """Whole runs, two at a time, each on a core of its own."""
    with workers(CORES[:1], CORES[1:]) as pool:
        runs = {
            env_id: [
                pool.submit(their_run, python, env_id),
                *(pool.submit(our_run, env_id, seed) for seed in SEEDS),
            ]
            for env_id in reversed(STEPS)  # the short ones last, so that no core idles for long
        }
    rows = []
    for env_id, steps in STEPS.items():
        theirs, *ours = (run.result() for run in runs[env_id])
        scores = [x["policy_return"] for x in ours]
        rows.append(
            [
                env_id,
                f"{steps:,}",
                f"{median(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)})",
                f"{theirs['policy_return']:.1f}",
                ratio(median(x["seconds"] for x in ours), theirs["seconds"]),
            ]
        )
    print_table(["Task", "Our steps", "Our return", "SB3's", "Seconds: ours / SB3"], rows)


def our_loop(settings: Settings) -> Result:
    env = make_env(settings.env_id)
    net = new_network(env, settings, mx.cpu())
    start = time.monotonic()
    list(dqn.learn(net, env, settings, RunState()))
    mx.nd.waitall()
    return {"seconds": time.monotonic() - start}


def step_times(python: str, settings: Settings, cores: list[int]) -> str:
    same = {
        "steps": settings.steps,
        "hidden_units": settings.hidden_units,
        "activation": "Tanh",
        "batch_size": settings.batch_size,
        "train_freq": settings.update_every * settings.updates_per_round,
        "gradient_steps": settings.updates_per_round,
        "target_update_interval": settings.target_every,
        "learning_starts": 0,
        "exploration_initial_eps": 0.05,
    }
    with workers(cores) as pool:
        rounds = [
            (
                pool.submit(our_loop, settings).result(),
                pool.submit(sb3, python, settings.env_id, same).result(),
            )
            for _ in range(5)
        ]
    seconds = (median(x["seconds"] for x in side) for side in zip(*rounds))
    return ratio(*(1e6 * x / settings.steps for x in seconds))


def step(python: str) -> None:
    """Equal work, in turn. MXNet's engine has a thread of its own, so a second core helps it."""
    rows = []
    for shape in SHAPES:
        settings = Settings("CartPole-v1", warmup_steps=0, **shape)
        label = f"2 × {settings.hidden_units} units, an update every {settings.update_every}"
        rows.append([label, *(step_times(python, settings, x) for x in (CORES, CORES[:1]))])
    print_table(["Shape", "Two cores, µs: ours / SB3", "One core"], rows)


def early_step_microseconds(exploration: str) -> float:
    """At the start of a long run, where an explorer takes nearly every action, and learns."""
    env, given = make_env("CartPole-v1"), Settings("CartPole-v1", exploration=exploration)
    options = defaults_for(given, is_image=False, is_atari=False) | {"warmup_steps": 0}
    settings = replace(given, steps=10**6, **options)
    reports = dqn.learn(new_network(env, settings, mx.cpu()), env, settings, RunState())
    list(islice(reports, 320))  # the graphs are traced
    return timeit.timeit(lambda: next(reports), number=3200) / 3200 * 1e6


def deep(python: str) -> None:
    cells = []
    for cores in (CORES, CORES[:1]):
        with workers(cores) as pool:
            times = list(pool.map(early_step_microseconds, ["deep", "noisy"] * 5))
        cells.append(ratio(median(times[::2]), median(times[1::2])))
    print_table(["Two cores, µs: deep / noisy", "One core"], [cells])


def adam_microseconds(env_id: str) -> str:
    env = make_env(env_id)
    settings = Settings(
        env_id, **defaults_for(Settings(env_id), bool(env.coding.image), is_atari(env))
    )
    parameters = trainable(new_network(env, settings, mx.cpu()))
    for parameter in parameters:
        parameter.grad()[:] = 1
    fused, trainer = FusedAdam(parameters, 1), mx.gluon.Trainer(parameters, "adam", kvstore=None)

    def stock_step() -> None:
        for parameter in parameters:
            parameter.data()._fresh_grad = True  # as after a backward pass
        trainer.step(1)

    def microseconds(step: Callable[[], None]) -> float:
        return 1e6 * median(timeit.repeat(lambda: (step(), mx.nd.waitall()), number=1, repeat=50))

    return ratio(microseconds(lambda: fused.step(1e-3)), microseconds(stock_step))


def adam(python: str) -> None:
    env_ids = ["CartPole-v1", "MinAtar/Breakout-v1", "ALE/Pong-v5"]
    with workers(CORES[:1]) as pool:
        rows = [list(row) for row in zip(env_ids, pool.map(adam_microseconds, env_ids))]
    print_table(["Network", "A step of Adam, µs: ours / Gluon's"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (race, step, adam, deep)}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[2:] or parts:
        parts[name](sys.argv[1])

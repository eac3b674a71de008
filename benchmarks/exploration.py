"""NoisyNet against ε-greedy in DQN, at equal steps and equal tuning. Prints a Markdown table."""

from __future__ import annotations

from concurrent.futures import Executor, Future
from typing import Any

import numpy as np
from runs import new_pool, run

STEPS = {
    "CartPole-v1": 10_000,
    "MountainCar-v0": 20_000,
    "gluon_noisy/Chain50-v0": 8000,
    "gluon_noisy/ShuffledChain10-v0": 8000,
    "gluon_noisy/ShuffledChain20-v0": 8000,
}
SIGMAS = ("sigma_init", (0.25, 0.5, 1.0))
# Each method's fixed options, the one setting that is tuned, and its three values.
METHODS = {
    "ε-greedy": ({"exploration": "classic"}, "epsilon_decay_share", (0.1, 0.3, 0.8)),
    "noise per action": ({}, *SIGMAS),
    "noise per episode": ({"noise_per": "episode"}, *SIGMAS),
}
UNTRAINED = {"noise_per": "episode", "warmup_steps": 10**9}
TUNING_SEEDS, SEEDS = (100, 101), range(10)


def submit(pool: Executor, env_id: str, seeds: Any, options: dict[str, Any]) -> list[Future]:
    # The chains and their noise-free policies are deterministic: one episode says it all.
    episodes, checks = (1, 1) if "Chain" in env_id else (20, 10)
    steps = STEPS[env_id]
    options = {
        "steps": steps,
        "evaluate_every": steps // 8,
        "evaluation_episodes": checks,
        **options,
    }
    return [pool.submit(run, env_id, episodes, seed=seed, **options) for seed in seeds]


def interval(values: list[float]) -> str:
    """The mean, and its 95% bootstrap interval."""
    means = np.random.default_rng(0).choice(values, (10_000, len(values))).mean(axis=1)
    low, high = np.percentile(means, [2.5, 97.5])
    return f"{np.mean(values):.1f} ({low:.1f} to {high:.1f})"


def compare(pool: Executor, env_id: str) -> None:
    trials = {
        (method, value): submit(pool, env_id, TUNING_SEEDS, {**options, knob: value})
        for method, (options, knob, values) in METHODS.items()
        for value in values
    }
    scores = {
        key: np.mean(
            [(f.result().mean_evaluation, f.result().training_return) for f in runs], axis=0
        ).tolist()
        for key, runs in trials.items()
    }
    finals = {}
    for method, (options, knob, values) in METHODS.items():
        best = max((scores[method, value], value) for value in values)[1]
        finals[f"{method}, {best}"] = submit(pool, env_id, SEEDS, {**options, knob: best})
    if "Chain" in env_id:
        finals["untrained, noise per episode"] = submit(pool, env_id, SEEDS, UNTRAINED)
    for method, futures in finals.items():
        policy, training, _, best_episode, _ = zip(*(future.result() for future in futures))
        goal = 1 if "Chain" in env_id else {"CartPole-v1": 500, "MountainCar-v0": -199}[env_id]
        reached = sum(best >= goal for best in best_episode)
        task = env_id.removeprefix("gluon_noisy/")
        print(
            f"| {task} | {method} | {interval(policy)} | {interval(training)} | {reached} |",
            flush=True,
        )


if __name__ == "__main__":
    print("| Task | Method, tuned value | Exported policy | During training | Reached the goal |")
    print("|---|---|--:|--:|--:|")
    with new_pool() as pool:
        for env_id in STEPS:
            compare(pool, env_id)

"""The ways of exploring, side by side. Prints Markdown tables, and draws the manual's curves.

Usage: exploration.py [control] [hard] [hard-others] [chains] [beside] [minatar] [a3c]
"""

from __future__ import annotations

import sys
from itertools import combinations, product
from typing import Callable, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from trials import ROOT, Job, Result, print_table, run_all

from gluon_noisy.agents.run.plots import COLOURS


class Study(NamedTuple):
    tasks: dict[str, Job]  # each with its own options
    methods: dict[str, Job]
    seeds: int
    first_seed: int = 0

    def jobs(self) -> list[Job]:
        return [
            {"env_id": task, "seed": self.first_seed + seed, **self.tasks[task], **method}
            for seed, task, method in product(range(self.seeds), self.tasks, self.methods.values())
        ]


# The returns that score 0 and 1: about those of random play, and of a good policy.
RANGES = {
    "CartPole-v1": (22, 500),
    "Acrobot-v1": (-500, -85),
    "MountainCar-v0": (-200, -105),
    "SparseAcrobot-v1": (0, 1),
    "SparseMountainCar-v0": (0, 1),
    "FrozenLake-v1": (0, 0.74),
    "gluon_noisy/Chain50-v0": (0, 11),
    "gluon_noisy/ShuffledChain20-v0": (0, 11),
    "DeepSea14-v0": (0, 0.99),
    "DeepSea20-v0": (0, 0.99),
}
TASKS = list(RANGES)
CONTROL = {task: {"steps": 15_000, "evaluation_episodes": 5} for task in TASKS[:6]}
HARD = {
    task: {"steps": steps, "evaluate_every": steps // 10, "evaluation_episodes": 1}
    for task, steps in zip(TASKS[6:], [8000, 8000, 15_000, 60_000])
}
GAME = {"steps": 200_000, "evaluate_every": 25_000, "evaluation_episodes": 3}

DEEP, NOISY, CLASSIC = ({"exploration": name} for name in ("deep", "noisy", "classic"))
TWINS = {"noisy": NOISY, "ε-greedy": CLASSIC}
REPEATED = CLASSIC | {
    "repeat_random_actions": True,
    "final_epsilon": 0.015,
    "epsilon_decay_share": 0.05,
}
RETUNED = CLASSIC | {
    "batch_size": 64,
    "update_every": 2,
    "updates_per_round": 16,
    "return_steps": 3,
    "target_every": 64,
}
ABLATED = {f"deep without {part}": DEEP | {"without": part} for part in ("learned σ", "explorer")}
FIXED_SCALE = {f"{name}, fixed scale": job | {"reward_scale": 0.1} for name, job in TWINS.items()}

STUDIES = {
    "control": Study(
        CONTROL,
        {
            "deep": DEEP,
            **TWINS,
            "repeated": REPEATED,
            "retuned": RETUNED,
            "paper": {"exploration": "paper"},
        },
        10,
    ),
    "hard": Study(HARD, {"deep": DEEP}, 10, first_seed=10),
    "hard-others": Study(
        {task: HARD[task] for task in TASKS[6:9]}, {**TWINS, "repeated": REPEATED, **ABLATED}, 5
    ),
    "chains": Study({task: HARD[task] for task in TASKS[6:8]}, FIXED_SCALE, 5),
    "beside": Study(
        {
            "CliffWalking-v1": {
                "steps": 15_000,
                "evaluation_episodes": 1,
                "env_options": {"max_episode_steps": 200},
            },
            "LunarLander-v3": {"steps": 100_000, "evaluate_every": 12_500},
            "MinAtar/Freeway-v1": GAME,
        },
        {"deep": DEEP, "noisy": NOISY},
        3,
    ),
    "minatar": Study(
        {f"MinAtar/{game}-v1": GAME for game in ("Breakout", "Freeway", "SpaceInvaders")}, TWINS, 3
    ),
    "a3c": Study(
        {task: {"agent": "a3c", "steps": 30_000, "evaluation_episodes": 5} for task in TASKS[:3]},
        {"noisy": NOISY, "entropy bonus": CLASSIC},
        3,
    ),
}


def margin(samples: np.ndarray) -> np.ndarray:
    """Half of Student's 95% interval for the mean over the first axis."""
    return stats.t.ppf(0.975, len(samples) - 1) * stats.sem(samples)


def difference(a: np.ndarray, b: np.ndarray) -> str:
    """With Welch's 95% interval."""
    low, high = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    return f"{a.mean() - b.mean():+.2f} ({low:+.2f} to {high:+.2f})"


def short(task: str) -> str:
    return task.rpartition("/")[2].rpartition("-")[0]


def draw_control(steps: list[float], panels: dict) -> None:
    """The first three methods' curves. Each panel's values have the axes seed, method and step."""
    methods = list(STUDIES["control"].methods.items())
    figure = Figure(figsize=(10.2, 6), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(2, 3).flat, panels.items()):
        for (method, job), mean, half in zip(methods[:3], values.mean(0), margin(values)):
            x, colour = np.divide(steps, 1000), COLOURS[job["exploration"]]
            axes.plot(x, mean, colour, label=method)
            axes.fill_between(x, mean - half, mean + half, color=colour, alpha=0.15, linewidth=0)
        axes.set(title=title, xlabel="thousand steps")
    figure.supylabel("score, noise off", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    (ROOT / "docs" / "pictures").mkdir(exist_ok=True)
    figure.savefig(ROOT / "docs" / "pictures" / "control.png", dpi=100)


def gather(study: Study, results: list[Result], pick: Callable) -> np.ndarray:
    """An array with the axes task, seed, method and step."""
    shape = study.seeds, len(study.tasks), len(study.methods), -1
    return np.reshape([pick(result) for result in results], shape).swapaxes(0, 1)


def report_scores(name: str, study: Study, results: list[Result]) -> None:
    returns = gather(study, results, lambda x: x["evaluation_return"])
    low, high = np.transpose([RANGES[task] for task in study.tasks])[..., None, None, None]
    curves = (returns - low) / (high - low)
    panels = dict(zip(map(short, study.tasks), curves))
    rows = [
        [task, *(f"{x:.2f}" for x in scores.mean(0))]
        for task, scores in zip([*panels, "**Mean**"], [*curves.mean(3), curves.mean((0, 3))])
    ]
    print_table(["Mean score", *study.methods], rows)
    if name in ("control", "a3c"):
        for (a, first), (b, second) in combinations(zip(study.methods, curves.mean((0, 3)).T), 2):
            if a in ("deep", "noisy"):
                print(f"{a} − {b}: {difference(first, second)}\n")
    else:
        solved = (curves[..., -1] > 0.99).sum(1)
        rows = [[task, *(f"{n} of {study.seeds}" for n in x)] for task, x in zip(panels, solved)]
        print_table(["Solved at the last evaluation", *study.methods], rows)
    if name == "control":
        draw_control(results[0]["step"], panels)


def report_games(name: str, study: Study, results: list[Result]) -> None:
    returns, episodes, evaluations = (
        gather(study, results, lambda x, key=key: x[key])
        for key in ("training_return", "episodes", "evaluation_return")
    )
    last_quarter = np.s_[..., -returns.shape[3] // 4 :]
    late = np.average(returns[last_quarter], axis=3, weights=episodes[last_quarter])
    rows = [
        [
            short(task),
            *(f"{x.mean():.1f} ({', '.join(f'{y:.1f}' for y in x)})" for x in training.T),
            f"{training[:, 0].mean() / training[:, 1].mean():.2f}",
            " / ".join(f"{x:.1f}" for x in greedy),
        ]
        for task, training, greedy in zip(study.tasks, late, evaluations[last_quarter].mean((1, 3)))
    ]
    print_table(["Game", *study.methods, "Ratio", "Without exploring"], rows)


def report_returns(name: str, study: Study, results: list[Result]) -> None:
    late = gather(study, results, lambda x: np.mean(x["evaluation_return"][-2:]))[..., 0]
    rows = [
        [short(task), *(f"{x.mean():.0f} ({', '.join(f'{y:.0f}' for y in x)})" for x in returns.T)]
        for task, returns in zip(study.tasks, late)
    ]
    print_table(["The last two evaluations", *study.methods], rows)


if __name__ == "__main__":
    names = sys.argv[1:] or list(STUDIES)
    if not set(names) <= set(STUDIES):
        sys.exit(__doc__)
    for name in names:
        report = {"minatar": report_games, "beside": report_returns}.get(name, report_scores)
        report(name, STUDIES[name], run_all(STUDIES[name].jobs()))

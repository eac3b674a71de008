"""Several runs in one table."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import mean, stdev
from typing import Any

from scipy.special import stdtrit

from ..run.folder import RunFolder
from ..run.plots import Group

Groups = dict[Group, list[RunFolder]]
_ALWAYS_SHOWN = ("env_id", "agent", "exploration")


def grouped(runs: Sequence[RunFolder]) -> Groups:
    """The runs that differ only in seed, by environment and a label that tells the groups apart."""
    settings = [asdict(run.read_settings()) for run in runs]
    groups: Groups = {}
    for run, own in zip(runs, settings):
        # Defaults follow the environment and the agent, so only differences within those count.
        alike = [x for x in settings if all(x[name] == own[name] for name in _ALWAYS_SHOWN)]
        differences = [
            f"{name}={value}"
            for name, value in own.items()
            if name != "seed" and any(other[name] != value for other in alike)
        ]
        label = ", ".join([own["agent"], own["exploration"], *differences])
        groups.setdefault(Group(own["env_id"], own["exploration"], label), []).append(run)
    return groups


def table(groups: Groups, returns: Mapping[RunFolder, dict[str, list[float]]]) -> str:
    rows = [["environment", "settings", "runs", "steps", "noise off", "noise on"]]
    for group, runs in groups.items():
        cells = [
            _interval([mean(returns[run][noise]) for run in runs])
            if noise in returns[runs[0]]
            else ""
            for noise in ("off", "on")
        ]
        rows.append([group.env_id, group.label, str(len(runs)), _steps_taken(runs), *cells])
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "Mean returns, with 95% intervals over the runs of a row."])


def _steps_taken(runs: list[RunFolder]) -> str:
    """A stopped run has taken fewer than its settings say."""
    steps = [run.read_history().steps for run in runs]
    return f"{min(steps):,}" if min(steps) == max(steps) else f"{min(steps):,} to {max(steps):,}"


def _interval(means: list[Any]) -> str:
    """Student's t, which stays honest for two or three runs."""
    centre, n = mean(means), len(means)
    if n == 1:
        return f"{centre:.2f}"
    half = stdtrit(n - 1, 0.975) * stdev(means) / math.sqrt(n)
    return f"{centre:.2f} ({centre - half:.2f} to {centre + half:.2f})"

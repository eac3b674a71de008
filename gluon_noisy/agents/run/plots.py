"""Learning curves, of one run or of several."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from ..settings import Settings
from .folder import Row


def run_figure(rows: list[Row], settings: Settings) -> Figure:
    panels = {
        "return": [key for key in rows[0] if key.endswith("_return") and "max" not in key],
        r"$\bar\Sigma$": [key for key in rows[0] if key.startswith("sigma_bar")],
    }
    panels = {label: keys for label, keys in panels.items() if keys}
    figure, all_axes = _new_figure(len(panels))
    title = f"{settings.env_id}: {settings.agent}, {settings.exploration}"
    figure.suptitle(title, parse_math=False)
    for axes, (label, keys) in zip(all_axes, panels.items()):
        for key in keys:
            name = key.removeprefix("sigma_bar:").removesuffix("_return")
            axes.plot(*_curve(rows, key), ".-", label=name)
        axes.set(xlabel="step", ylabel=label)
        axes.legend()
    return figure


def comparison_figure(runs: Mapping[tuple[str, str], Sequence[list[Row]]]) -> Figure:
    """`runs` are by environment and label. Each environment gets a panel, each label a colour."""
    env_ids = list(dict.fromkeys(env_id for env_id, _ in runs))
    labels = list(dict.fromkeys(label for _, label in runs))
    figure, all_axes = _new_figure(len(env_ids))
    lines = {}
    for (env_id, label), group in runs.items():
        axes = all_axes[env_ids.index(env_id)]
        for rows in group:
            colour = f"C{labels.index(label)}"
            (lines[label],) = axes.plot(
                *_curve(rows, "evaluation_return"), ".-", c=colour, alpha=0.7
            )
        axes.set(xlabel="step", ylabel="evaluation return")
        axes.set_title(env_id, parse_math=False)
    legend = figure.legend(lines.values(), lines, loc="outside lower center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _new_figure(panels: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5.5 * panels, 4), layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def _curve(rows: list[Row], key: str) -> tuple[list[float], list[float]]:
    known = [row for row in rows if not math.isnan(row[key])]
    return [row["step"] for row in known], [row[key] for row in known]

"""Learning curves, of one run or of several."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from ..settings import Settings
from .folder import Row

# Each way of exploring has one colour, in every plot.
COLOURS = {"noisy": "C0", "classic": "C1", "paper": "C2", "deep": "C3"}
SPARE_COLOURS = [f"C{i}" for i in range(4, 10)]


class Group(NamedTuple):
    """What runs that differ only in seed have in common."""

    env_id: str
    exploration: str
    label: str


def run_figure(rows: list[Row], first_sigma_bar: dict[str, float], settings: Settings) -> Figure:
    figure, panels = _new_figure(2 if first_sigma_bar else 1)
    figure.suptitle(
        f"{settings.env_id}: {settings.agent}, {settings.exploration}", parse_math=False
    )
    colour = COLOURS[settings.exploration]
    panels[0].plot(*_curve(rows, "evaluation_return"), ".-", c=colour, label="evaluation")
    panels[0].plot(*_curve(rows, "training_return"), ".:", c=colour, alpha=0.6, label="training")
    panels[0].set(xlabel="step", ylabel="return", xlim=(0, None))
    for (layer, first), spare in zip(first_sigma_bar.items(), cycle(SPARE_COLOURS)):
        steps, values = _curve(rows, f"sigma_bar:{layer}")
        panels[1].plot([0, *steps], [first, *values], ".-", c=spare, label=layer)
        panels[1].set(xlabel="step", ylabel=r"$\bar\Sigma$")
    for axes in panels:
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=3)
    return figure


def comparison_figure(runs: Mapping[Group, Sequence[list[Row]]]) -> Figure:
    """Each environment gets a panel, and each label a colour."""
    env_ids = list(dict.fromkeys(group.env_id for group in runs))
    figure, panels = _new_figure(len(env_ids))
    colours, lines = _colours_by_label(list(runs)), {}
    for group, histories in runs.items():
        axes = panels[env_ids.index(group.env_id)]
        for rows in histories:
            curve = _curve(rows, "evaluation_return")
            (lines[group.label],) = axes.plot(*curve, ".-", c=colours[group.label], alpha=0.7)
        axes.set(xlabel="step", ylabel="evaluation return")
        axes.set_title(group.env_id, parse_math=False)
    legend = figure.legend(lines.values(), lines, loc="outside lower center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _colours_by_label(groups: list[Group]) -> dict[str, str]:
    """Of several labels that explore in one way, the first has its colour, the rest spare ones."""
    colours: dict[str, str] = {}
    spare = cycle(SPARE_COLOURS)
    for label, exploration in sorted({(x.label, x.exploration) for x in groups}):
        is_taken = COLOURS[exploration] in colours.values()
        colours[label] = next(spare) if is_taken else COLOURS[exploration]
    return colours


def _new_figure(panels: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5.5 * panels, 4.4), layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def _curve(rows: list[Row], key: str) -> tuple[list[float], list[float]]:
    known = [row for row in rows if not math.isnan(row[key])]
    return [row["step"] for row in known], [row[key] for row in known]

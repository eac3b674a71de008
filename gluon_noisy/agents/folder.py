"""The files of a run."""

from __future__ import annotations

import csv
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .. import export
from .networks import Network
from .settings import Settings

FORMAT = 2
FILES = (
    "settings.json",
    "progress.csv",
    "curves.png",
    "checkpoint.params",
    "best.params",
    "policy-symbol.json",
    "policy-0000.params",
)
Row = dict[str, float]


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def create(self, settings: Settings) -> None:
        for name in FILES:
            if (self.path / name).exists():
                raise FileExistsError(
                    f"{self.path} already holds a run ({name}): choose another out"
                )
        self.path.mkdir(parents=True, exist_ok=True)
        # Exclusive creation, so that two runs started together cannot both have the folder.
        with open(self.path / "settings.json", "x", encoding="utf-8") as file:
            json.dump({"format": FORMAT, **asdict(settings)}, file, indent=2)

    def existing(self, name: str) -> str:
        if not (self.path / name).is_file():
            raise FileNotFoundError(f"{self.path} does not hold a trained run: it has no {name}")
        return str(self.path / name)

    def read_settings(self) -> Settings:
        file = self.existing("settings.json")
        try:
            saved = {**json.loads(Path(file).read_bytes())}
            version = saved.pop("format", None)
            if version not in (1, FORMAT):
                raise ValueError(f"this release reads formats 1 and {FORMAT} only")
            return Settings(**(_from_format_1(saved) if version == 1 else saved))
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot read {file}: {error}") from error

    def save_network(self, net: Network, name: str) -> None:
        with self._replacing(name) as draft:
            net.save_parameters(str(draft))

    def save_policy(self, net: Network, observation_shape: tuple[int, ...]) -> None:
        self.save_network(net, "best.params")
        export(net, self.path / "policy", np.zeros((1, *observation_shape), np.float32))

    def save_progress(self, rows: list[Row]) -> None:
        with self._replacing("progress.csv") as draft, draft.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(rows[0])
            for row in rows:
                writer.writerow("" if math.isnan(x) else f"{x:.12g}" for x in row.values())

    def save_curves(self, rows: list[Row], title: str) -> None:
        panels = {
            "return": [key for key in rows[0] if key.endswith("_return") and "max" not in key],
            r"$\bar\Sigma$": [key for key in rows[0] if key.startswith("sigma_bar")],
        }
        panels = {label: keys for label, keys in panels.items() if keys}
        figure = Figure(figsize=(5.5 * len(panels), 4), layout="constrained")
        figure.suptitle(title, parse_math=False)
        for axes, (label, keys) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels.items()
        ):
            for key in keys:
                name = key.removeprefix("sigma_bar:").removesuffix("_return")
                axes.plot(
                    [row["step"] for row in rows], [row[key] for row in rows], ".-", label=name
                )
            axes.set(xlabel="step", ylabel=label)
            axes.legend()
        with self._replacing("curves.png") as draft:
            figure.savefig(draft, format="png")

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        draft = self.path / f".{name}.tmp"
        try:
            yield draft
            draft.replace(self.path / name)
        finally:
            draft.unlink(missing_ok=True)


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Say in today's settings what such a run did. Its "noisy" was the paper's schedule."""
    return {
        **saved,
        "exploration": "paper" if saved.get("exploration") == "noisy" else saved.get("exploration"),
        "double_q": saved.get("agent") == "dueling",
        "learning_rate_decay": 0,
        "updates_per_round": 1,
    }

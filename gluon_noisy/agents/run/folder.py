"""The files of a run. They are data: reading them runs no code, and imports no module."""

from __future__ import annotations

import ast
import csv
import fcntl
import io
import json
import math
import os
import shutil
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np
from matplotlib.figure import Figure
from mxnet.gluon import HybridBlock

from ... import export
from ..._files import DRAFTS, replacing, save_arrays
from ..envs.coding import Coding
from ..networks import Network
from ..settings import Settings
from . import space_records

FORMAT = 2
FILES = (
    "settings.json",
    "spaces.json",
    "state.npz",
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

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def check_is_new(self) -> None:
        for name in filter(self.has, FILES):
            raise FileExistsError(
                f"{self.path} already holds a run ({name}): resume it, or choose another out"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only process that trains here. The system frees the lock however we end."""
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / ".lock", "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another process is training in {self.path}") from None
            os.register_at_fork(after_in_child=lock.close)  # a worker may outlive its parent
            for draft in self.path.glob(f"{DRAFTS}*"):  # left by a kill
                shutil.rmtree(draft)
            yield

    # Reading

    @contextmanager
    def reading(self, name: str) -> Iterator[str]:
        file = self.path / name
        if not file.is_file():
            raise FileNotFoundError(f"{self.path} does not hold a trained run: it has no {name}")
        try:
            yield str(file)
        except _DAMAGE as error:
            cause = (str(error).strip() or repr(error)).splitlines()[-1]
            raise ValueError(f"{file} is damaged or cannot be read: {cause}") from error

    def read_settings(self) -> Settings:
        with self.reading("settings.json") as file:
            saved = {**json.loads(Path(file).read_bytes())}
            version = saved.pop("format", None)
            if version not in (1, FORMAT):
                raise ValueError(f"this release reads formats 1 and {FORMAT} only")
            literals = {**saved.get("env_options", {})}
            saved["env_options"] = {key: ast.literal_eval(x) for key, x in literals.items()}
            return Settings(**(_from_format_1(saved) if version == 1 else saved))

    def settings_to_run(self) -> Settings:
        """The settings, if their environment can be made without importing what they name."""
        settings = self.read_settings()
        module, colon, _ = settings.env_id.partition(":")
        if colon and not all(part.isidentifier() for part in module.split(".")):
            raise ValueError(f"{self.path} has the env_id {settings.env_id!r}, which is not an id")
        if colon and module not in sys.modules:
            raise ValueError(
                f"{self.path} needs the module {module} for {settings.env_id!r}. If you trust that "
                f"module, add `--import {module}` to the command, or import it first in Python"
            )
        return settings

    def read_spaces(self) -> list[Any]:
        with self.reading("spaces.json") as file:
            saved = json.loads(Path(file).read_bytes())
            return [space_records.rebuild(saved[key]) for key in ("observation", "action")]

    def check_spaces(self, coding: Coding) -> None:
        """Weights of the right shape would not show that an action or a feature has moved."""
        if self.has("spaces.json"):
            with self.reading("spaces.json") as file:
                saved = json.loads(Path(file).read_bytes())
            if saved != json.loads(_spaces_as_json(coding)):
                raise ValueError(
                    f"the environment now has observations {coding.observation_space} and actions "
                    f"{coding.action_space}, which are not those in {file}"
                )

    def read_state(self) -> dict[str, np.ndarray]:
        with self.reading("state.npz") as file, np.load(file, allow_pickle=False) as saved:
            return dict(saved)

    def read_progress(self) -> list[Row]:
        with self.reading("progress.csv") as name, open(name, encoding="utf-8-sig") as file:
            return [{k: float(x or "nan") for k, x in row.items()} for row in csv.DictReader(file)]

    def load_network(self, net: Network, name: str) -> None:
        with self.reading(name) as file:
            net.load_parameters(file)
            check_finite(net)

    # Writing

    def save_settings(self, settings: Settings, coding: Coding) -> None:
        literals = {key: repr(value) for key, value in settings.env_options.items()}
        saved = {"format": FORMAT, **asdict(settings), "env_options": literals}
        with self._replacing("settings.json") as draft:
            draft.write_text(json.dumps(saved, indent=2))
        with self._replacing("spaces.json") as draft:
            draft.write_text(_spaces_as_json(coding))

    def save_state(self, arrays: dict[str, Any]) -> None:
        np.savez(archive := io.BytesIO(), **arrays)
        with self._replacing("state.npz") as draft:
            draft.write_bytes(archive.getbuffer())

    def save_network(self, net: Network, name: str) -> None:
        with self._replacing(name) as draft:
            save_arrays(net.save_parameters, str(draft))

    def save_policy(self, net: Network, observation_shape: tuple[int, ...]) -> None:
        self.save_network(net, "best.params")
        example = np.zeros((1, *observation_shape), np.float32)
        export(_ShapeChecked(net), self.path / "policy", example)

    def save_progress(self, rows: list[Row]) -> None:
        with self._replacing("progress.csv") as draft, draft.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(rows[0])
            for row in rows:
                writer.writerow("" if math.isnan(x) else f"{x:.12g}" for x in row.values())

    def save_figure(self, figure: Figure) -> None:
        with self._replacing("curves.png") as draft:
            figure.savefig(draft, format="png")

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        with replacing(str(self.path / name)) as (draft,):
            yield Path(draft)


_DAMAGE = (
    *(ValueError, TypeError, KeyError, SyntaxError, EOFError, AssertionError),
    *(zipfile.BadZipFile, mx.MXNetError),
)


def check_finite(net: HybridBlock) -> None:
    for name, parameter in net.collect_params().items():
        if not np.isfinite(parameter.data().asnumpy()).all():
            raise ValueError(f"the policy is not finite: {name} holds NaN or an infinity")


class _ShapeChecked(HybridBlock):
    """The network's first operator would stretch an observation that is too narrow."""

    def __init__(self, net: Network) -> None:
        super().__init__(prefix="")
        self.net = net

    def hybrid_forward(self, F: Any, observations: Any) -> Any:
        joined = F.concat(
            self.net.torso.centre.var(), observations, dim=0, name="observation_shape"
        )
        return self.net(joined.slice_axis(0, 1, None))


def _spaces_as_json(coding: Coding) -> str:
    both = {"observation": coding.observation_space, "action": coding.action_space}
    return json.dumps({key: space_records.record(space) for key, space in both.items()})


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Say in today's settings what such a run did. Its "noisy" was the paper's schedule."""
    return {
        **saved,
        "exploration": "paper" if saved.get("exploration") == "noisy" else saved.get("exploration"),
        "double_q": saved.get("agent") == "dueling",
        "learning_rate_decay": 0,
        "updates_per_round": 1,
        "image_channels": "smaller",
    }

"""The files of a run. They are data: reading them runs no code, and imports no module."""

from __future__ import annotations

import ast
import csv
import fcntl
import io
import json
import math
import os
import re
import shutil
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from matplotlib.figure import Figure
from mxnet.gluon import HybridBlock

from ... import export
from ..._files import DRAFTS, replacing, save_arrays
from ..envs.coding import Coding
from ..envs.ids import module_of
from ..learning.rewards import PEAKS_KEPT
from ..networks import Network
from ..settings import Settings
from . import space_records

FORMAT = 3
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


class History(NamedTuple):
    steps: int
    seconds: float
    rows: list[Row]  # those of progress.csv
    returns: list[float]  # of the training episodes since the last row


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()  # an environment may change the current folder

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def has_weights(self) -> bool:
        return self.has("state.npz") or self.has("checkpoint.params")

    def check_is_new(self) -> None:
        found = [name for name in FILES if self.has(name)]
        if found:
            raise FileExistsError(
                f"{self.path} already holds a run ({found[0]}): resume it, or choose another out"
            )

    def remove_run(self) -> None:
        for name in reversed(FILES):
            (self.path / name).unlink(missing_ok=True)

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
            if version not in range(1, FORMAT + 1):
                raise ValueError(f"this release reads formats 1 to {FORMAT} only")
            literals = {**saved.get("env_options", {})}
            saved["env_options"] = {key: ast.literal_eval(x) for key, x in literals.items()}
            saved = _from_format_1(saved) if version == 1 else saved
            if saved.get("image_channels") != "smaller":
                return Settings(**saved)
        image_channels = self._smaller_end_of_the_image()
        with self.reading("settings.json"):
            return Settings(**saved | {"image_channels": image_channels})

    def _smaller_end_of_the_image(self) -> str:
        """Format 1 always took that end for the channels, and format 2 could."""
        shape: Any = ()
        if self.has("spaces.json"):
            with self.reading("spaces.json") as file:
                shape = json.loads(Path(file).read_bytes())["observation"].get("shape", ())
        elif self.has("best.params"):
            with self.reading("best.params") as file:
                shape = mx.nd.load(file)["torso.centre"].shape[1:]
        if len(shape) != 3:
            return "auto"
        return "last" if shape[2] <= shape[0] else "first"

    def settings_to_run(self) -> Settings:
        """The settings, if their environment can be made without importing what they name."""
        settings = self.read_settings()
        module = module_of(settings.env_id)
        if module and module not in sys.modules:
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
            arrays = {name: saved[name] for name in saved if name != "log"}
        if "largest return" in arrays:  # format 2 kept one
            arrays["largest returns"] = arrays.pop("largest return").repeat(PEAKS_KEPT)
        return arrays

    def read_history(self) -> History:
        """From the state if there is one, since a spreadsheet may have saved progress.csv again."""
        if self.has("state.npz"):
            with self.reading("state.npz") as file, np.load(file, allow_pickle=False) as saved:
                return History(*json.loads(str(saved["log"])))
        with self.reading("progress.csv") as file:
            rows = _parse_progress(Path(file).read_text("utf-8-sig"))
            return History(int(rows[-1]["step"]), rows[-1]["seconds"], rows, [])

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

    def save_state(self, arrays: dict[str, Any], history: History) -> None:
        np.savez(archive := io.BytesIO(), **arrays, log=json.dumps(history))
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


# What reading a damaged file can raise.
_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    SyntaxError,
    EOFError,
    AssertionError,
    zipfile.BadZipFile,
    mx.MXNetError,
)


def check_finite(net: HybridBlock) -> None:
    for name, parameter in net.collect_params().items():
        if not np.isfinite(parameter.data().asnumpy()).all():
            raise ValueError(f"the policy is not finite: {name} holds NaN or an infinity")


class _ShapeChecked(HybridBlock):
    """The network's first operator would stretch an observation that is too narrow."""

    def __init__(self, net: Network) -> None:
        super().__init__(prefix="")
        self.net, self.centre = net.policy(), net.torso.centre

    def hybrid_forward(self, F: Any, observations: Any, centre: Any) -> Any:
        joined = F.concat(centre, observations, dim=0, name="observation_shape")
        return self.net(joined.slice_axis(0, 1, None))


def _parse_progress(text: str) -> list[Row]:
    """A spreadsheet may change the delimiter, write 1.500,5 for 1500.5, and add cells."""
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    lines = csv.reader(text.lower().splitlines(), delimiter=delimiter)
    names = [name.strip() for name in next(lines, [])]
    has_decimal_commas = delimiter != "," and "," in text

    def number(cell: str) -> float:
        plain = cell.replace(".", "").replace(",", ".") if has_decimal_commas else cell
        return float(plain.strip() or "nan")

    def is_ours(name: str) -> bool:
        return re.fullmatch(r"step|seconds|episodes|\w+_return|sigma_bar:.*", name) is not None

    return [
        {name: number(cell) for name, cell in zip(names, line) if is_ours(name)}
        for line in lines
        if any(map(str.strip, line))
    ]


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

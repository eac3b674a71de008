"""Replacing files so that a failure, a kill or a power cut leaves the old ones or the new."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Callable

import mxnet as mx

DRAFTS = ".draft-"  # how the name of a scratch folder starts


@contextmanager
def replacing(*targets: str) -> Iterator[list[str]]:
    """Yield a scratch name for each target, then move all of them into place, or none."""
    folder = Path(targets[0]).parent
    if not folder.is_dir():
        raise FileNotFoundError(f"the folder of path, {str(folder)!r}, does not exist: create it")
    for target in targets:
        if os.path.isdir(target):
            raise IsADirectoryError(f"path must name a file, but {target!r} is a folder")
    try:
        with tempfile.TemporaryDirectory(prefix=DRAFTS, dir=folder) as scratch:
            drafts = [os.path.join(scratch, str(i)) for i in range(len(targets))]
            yield drafts
            for draft in drafts:
                _flush(draft)
            _move_all(drafts, targets)
        _flush(folder)
    except OSError as error:
        cause = error.strerror or error
        raise type(error)(f"cannot write {' and '.join(targets)}: {cause}") from error


def save_arrays(save: Callable[[str], None], file: str) -> None:
    """Call one of MXNet's savers, which do not notice if the end fails to reach the disk."""
    try:
        save(file)
        mx.nd.load(file)
    except mx.MXNetError as error:
        raise OSError("is the disk full?") from error


def _move_all(drafts: list[str], targets: tuple[str, ...]) -> None:
    # The last move either happens or does not; only the earlier ones may need undoing.
    earlier = {
        target: shutil.copy2(target, f"{draft}.earlier") if os.path.exists(target) else None
        for draft, target in zip(drafts[:-1], targets)
    }
    try:
        for draft, target in zip(drafts, targets):
            os.replace(draft, target)
    except BaseException:
        for target, backup in earlier.items():
            if backup is None:
                Path(target).unlink(missing_ok=True)
            else:
                shutil.move(backup, target)
        raise


def _flush(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Replacing several files together."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(*targets: str) -> Iterator[list[str]]:
    """Yield a scratch name for each target, then move all of them into place, or none."""
    folder = Path(targets[0]).parent
    if not folder.is_dir():
        raise FileNotFoundError(f"the folder of path, {str(folder)!r}, does not exist: create it")
    for target in targets:
        if os.path.isdir(target):
            raise IsADirectoryError(f"path must name a file, but {target!r} is a folder")
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        drafts = [os.path.join(scratch, str(i)) for i in range(len(targets))]
        yield drafts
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

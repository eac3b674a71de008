"""Refusing a run whose replay buffer and weights alone would not fit in memory."""

from __future__ import annotations

import math
import os
from pathlib import Path

from ..envs.coding import Coding
from ..networks import count_weights
from ..settings import Settings

# A container's limit, under versions 2 and 1 of Linux's control groups.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_fits(coding: Coding, settings: Settings) -> None:
    copies = 6  # the network, its gradients, Adam's two moments, the best network and the target
    replay = 0
    if settings.agent == "a3c":
        copies += 2 * settings.workers
    else:
        observation = math.prod(coding.shape) * (1 if coding.image else 4)
        replay = min(settings.replay_size, settings.steps) * 2 * observation
        replay *= 2 if settings.exploration == "deep" else 1  # the explorer has its own
    weights = copies * 4 * count_weights(coding, settings)
    if replay + weights > (limit := _memory_limit()):
        raise ValueError(
            f"this run needs {_gib(replay)} for replay (replay_size) and {_gib(weights)} for "
            f"weights (hidden_units, workers), but it can have {_gib(limit)} of memory"
        )


def _memory_limit() -> int:
    limits = [Path(file).read_text().strip() for file in _LIMIT_FILES if os.path.exists(file)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit != "max")])


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"

"""The timing loop that both sides of the comparison run, each in its own environment."""

from __future__ import annotations

import json
import sys
import time
from functools import lru_cache
from typing import Any, Callable, NamedTuple

Work = Callable[[], Any]


class Case(NamedTuple):
    work: str  # "act", "train", "resample", "resample_return" or "switch"
    rows: int = 1
    inputs: int = 3136
    outputs: int = 512
    noise: str = "fresh"  # or "held", "rows", "off", "per_sample"
    kind: str = "factorised"
    execution: str = "static"  # or "hybridized", "imperative"
    dtype: str = "float32"
    sequence: int = 0  # if set, the input is (rows, sequence, inputs), with flatten=False

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return (self.rows, self.sequence) if self.sequence else (self.rows,)


def serve(prepare: Callable[[str, Case], Work], finish: Work = lambda: None) -> None:
    """For each line ``[name, case]`` of input, print the microseconds that one call takes."""

    @lru_cache(maxsize=4)
    def warmed_up(name: str, case: Case) -> Work:
        work = prepare(name, case)
        for _ in range(3):
            work()
        return work

    for line in sys.stdin:
        name, fields = json.loads(line)
        work = warmed_up(name, Case(*fields))
        work()  # the other side has had the caches
        finish()
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < 0.06:
            work()
            calls += 1
        finish()
        print(elapsed / calls * 1e6, flush=True)

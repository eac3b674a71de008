"""Where building the weights overtakes two products, and NumPy's sampler overtakes MXNet's."""

from __future__ import annotations

import os
import timeit
from itertools import product
from types import ModuleType
from unittest import mock

os.environ["OMP_NUM_THREADS"] = "1"

from ours import prepare
from worker import Case

from gluon_noisy._noise import choice, draws

ROWS = (1, 4, 8, 16, 32, 64, 128, 256, 512)
WIDTHS = (64, 128, 181, 256, 512)
SITUATIONS = [("act", "static"), ("train", "static"), ("act", "imperative")]


def seconds(case: Case, module: ModuleType, threshold: int) -> float:
    thresholds = {name: threshold for name in vars(module) if "_FROM_" in name}
    with mock.patch.multiple(module, **thresholds):
        work = prepare("ours", case)
        return min(timeit.repeat(work, number=1, repeat=15))


def ratios(cases: list[Case], module: ModuleType) -> str:
    """The time of the way below the module's thresholds, over that of the way above."""
    return " | ".join(f"{seconds(x, module, 10**9) / seconds(x, module, 0):.2f}" for x in cases)


if __name__ == "__main__":
    print(f"| Two products' time over built's, by rows | {' | '.join(map(str, ROWS))} |")
    print(f"|---|{'--:|' * len(ROWS)}")
    for (work, execution), kind, (p, q) in product(
        SITUATIONS, ("factorised", "independent"), [(3136, 512), (777, 333)]
    ):
        # Held, since drawing independent noise would drown the difference.
        cases = [Case(work, n, p, q, "held", kind, execution) for n in ROWS]
        print(f"| {work}, {execution}, {kind}, {p}→{q} | {ratios(cases, choice)} |", flush=True)

    print(f"\n| MXNet's time over NumPy's, by width | {' | '.join(map(str, WIDTHS))} |")
    print(f"|---|{'--:|' * len(WIDTHS)}")
    for work, execution in SITUATIONS:
        cases = [Case(work, 32, n, n, "fresh", "independent", execution) for n in WIDTHS]
        print(f"| {work}, {execution} | {ratios(cases, draws)} |", flush=True)

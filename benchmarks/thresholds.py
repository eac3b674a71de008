"""Where building the weights overtakes two products. Prints the ratio of their times."""

from __future__ import annotations

import os
import timeit
from itertools import product
from unittest import mock

os.environ["OMP_NUM_THREADS"] = "1"

from ours import prepare
from worker import Case

from gluon_noisy._noise import choice

ROWS = (1, 4, 8, 16, 32, 64, 128, 256, 512)
SITUATIONS = [("act", "static"), ("train", "static"), ("act", "imperative")]


def seconds(case: Case, build_from: int) -> float:
    thresholds = {name: build_from for name in vars(choice) if name.endswith("_FROM_ROWS")}
    with mock.patch.multiple(choice, **thresholds):
        work = prepare("ours", case)
        return min(timeit.repeat(work, number=1, repeat=7))


if __name__ == "__main__":
    print(f"| Two products' time over built's, by rows | {' | '.join(map(str, ROWS))} |")
    print(f"|---|{'--:|' * len(ROWS)}")
    for (work, execution), kind, (p, q) in product(
        SITUATIONS, ("factorised", "independent"), [(3136, 512), (777, 333)]
    ):
        # Held, since drawing independent noise would drown the difference.
        cases = [Case(work, n, p, q, "held", kind, execution) for n in ROWS]
        ratios = [f"{seconds(case, 10**9) / seconds(case, 0):.2f}" for case in cases]
        print(f"| {work}, {execution}, {kind}, {p}→{q} | {' | '.join(ratios)} |", flush=True)

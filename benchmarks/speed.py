"""Times gluon_noisy beside its peers, and prints a Markdown table. `benchmarks/run` calls it.

Usage: speed.py PEERS_PYTHON [REGEX that picks rows]
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from worker import Case

ROUNDS = 7
PEERS = ("PFRL", "Tianshou", "TorchRL")
TORCH = (*PEERS, "PyTorch")
HOLDING_PEERS = PEERS[1:]  # PFRL cannot hold a draw
INDEPENDENT_RIVALS = ("PyTorch", "article")
# glibc adapts these to what a process has freed so far, so a row's time would depend on the rows
# before it: up to tenfold for the peers. These values are the best case for both sides.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
SMALL = {"inputs": 128, "outputs": 128}
SQUARE = {"inputs": 1024, "outputs": 1024}
HUGE = {"inputs": 7840, "outputs": 2048}
ODD = {"inputs": 777, "outputs": 333}

ROWS: list[tuple[str, Case, tuple[str, ...]]] = [
    *[(f"act, batch {n}", Case("act", n), PEERS) for n in (1, 2, 3, 4)],
    ("act, held", Case("act", noise="held"), HOLDING_PEERS),
    ("act, 128→128", Case("act", **SMALL), PEERS),
    ("train, batch 32", Case("train", 32), PEERS),
    ("train, batch 256, 1024→1024", Case("train", 256, **SQUARE), PEERS),
    *[
        (f"{work}, independent, batch {n}", Case(work, n, kind="independent"), INDEPENDENT_RIVALS)
        for work, n in [("act", 1), ("act", 32), ("train", 32)]
    ],
    *[
        (
            f"act, independent, per_sample, batch {n}",
            Case("act", n, kind="independent", noise="per_sample"),
            INDEPENDENT_RIVALS,
        )
        for n in (1, 32)
    ],
    ("act, rows=32", Case("act", 32, noise="rows"), ("Dense",)),
    ("act, no_noise", Case("act", noise="off"), ("Dense",)),
    ("act, no_noise, 128→128", Case("act", noise="off", **SMALL), ("Dense",)),
    ("act, to_dense copy", Case("act", noise="to_dense"), ("Dense",)),
    ("act in no_noise, then outside it, 128→128", Case("switch", **SMALL), ()),
    ("resample_noise, waited for", Case("resample", noise="held"), ("Tianshou",)),
    (
        "resample_noise, independent",
        Case("resample", noise="held", kind="independent"),
        ("PyTorch",),
    ),
    (
        "train, independent, batch 8, 777→333",
        Case("train", 8, kind="independent", **ODD),
        ("PyTorch",),
    ),
    (
        "act, independent, batch 32, 128→128",
        Case("act", 32, kind="independent", **SMALL),
        ("PyTorch",),
    ),
    ("resample_noise, until it returns", Case("resample_return", noise="held"), ("Tianshou",)),
    *[
        (f"{name}, {execution}", case._replace(execution=execution), PEERS)
        for execution in ("hybridized", "imperative")
        for name, case in [
            ("act", Case("act")),
            ("act, 128→128", Case("act", **SMALL)),
            ("train, batch 32", Case("train", 32)),
        ]
    ],
    ("act, float64", Case("act", dtype="float64"), PEERS),
    ("train, batch 32, float64", Case("train", 32, dtype="float64"), PEERS),
    ("act, flatten=False, 2×5, 777→333", Case("act", 2, sequence=5, **ODD), PEERS),
    ("train, flatten=False, 8×12, 777→333", Case("train", 8, sequence=12, **ODD), PEERS),
    ("act, batch 48, 777→333", Case("act", 48, **ODD), PEERS),
    ("train, batch 8, 777→333", Case("train", 8, **ODD), PEERS),
    ("act, 7840→2048", Case("act", **HUGE), PEERS),
    ("train, batch 32, 7840→2048", Case("train", 32, **HUGE), PEERS),
]


def start(stack: ExitStack, python: str, script: str, threads: int) -> subprocess.Popen[str]:
    return stack.enter_context(
        subprocess.Popen(
            [python, "-W", "ignore", str(Path(__file__).with_name(script))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **KEEP_FREED_MEMORY, "OMP_NUM_THREADS": str(threads)},
        )
    )


def measure(workers: dict[str, subprocess.Popen[str]], case: Case) -> dict[str, float]:
    """The median of interleaved rounds, for each contender."""
    times: dict[str, list[float]] = {name: [] for name in workers}
    for _ in range(ROUNDS):
        for name, worker in workers.items():
            print(json.dumps([name, case]), file=worker.stdin, flush=True)
            times[name].append(float(worker.stdout.readline()))
    return {name: median(values) for name, values in times.items()}


def main(peers_python: str, pattern: str = "") -> None:
    for threads in (1, 2):
        print(f"\n| {threads} thread(s), µs | gluon_noisy | Dense | rival | its time | speed-up |")
        print("|---|--:|--:|---|--:|--:|")
        with ExitStack() as stack:
            ours = start(stack, sys.executable, "ours.py", threads)
            peers = start(stack, peers_python, "peers.py", threads)
            for label, case, rivals in ROWS:
                if not re.search(pattern, label):
                    continue
                names = ["ours", *["Dense"] * (case.work in ("act", "train")), *rivals]
                times = measure({name: peers if name in TORCH else ours for name in names}, case)
                cells = [label, f"{times['ours']:.0f}", f"{times.get('Dense', 0):.0f}".lstrip("0")]
                if rivals:
                    best = min(rivals, key=times.get)
                    cells += [best, f"{times[best]:.0f}", f"{times[best] / times['ours']:.2f}×"]
                print("|", " | ".join([*cells, "", "", ""][:6]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""How time and memory grow with the layer, and that a long run does not grow memory (Linux)."""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any, Callable

import gluon_noisy as gn

# isort: split
import mxnet as mx


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def network(inputs: int, outputs: int) -> gn.Noisy:
    net = gn.Noisy(outputs, in_units=inputs, noisy_distribution="factorised")
    net.initialize()
    net.hybridize(static_alloc=True, static_shape=True)
    return net


def train(net: gn.Noisy, x: mx.nd.NDArray) -> None:
    with mx.autograd.record():
        y = net(x)
    y.backward()


JOBS: dict[str, Callable[[gn.Noisy, Any, str], Any]] = {
    "train": lambda net, x, path: train(net, x),
    "clone": lambda net, x, path: gn.clone(net),
    "to_noisy": lambda net, x, path: gn.to_noisy(net),
    "to_dense": lambda net, x, path: gn.to_dense(net),
    "export": lambda net, x, path: gn.export(net, path, x),
    "export_onnx": lambda net, x, path: gn.export_onnx(net, path, x),
}


def first_call(job: str, inputs: int, outputs: int) -> tuple[float, float]:
    """Milliseconds and peak megabytes. Repeats would reuse freed pages, at small sizes only."""
    for p, q in [(4, 4), (inputs, outputs)]:  # the first loads the code
        net, x = network(p, q), mx.nd.ones((32, p))
        net = gn.to_dense(net) if job == "to_noisy" else net
        mx.nd.waitall()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        with tempfile.TemporaryDirectory() as folder:
            before, start = megabytes("VmRSS"), time.perf_counter()
            result = JOBS[job](net, x, f"{folder}/net")
            mx.nd.waitall()
            figures = (time.perf_counter() - start) * 1e3, megabytes("VmHWM") - before
        del result
    return figures


def size_row(inputs: int, outputs: int) -> str:
    cells = []
    for job in JOBS:
        runs = [in_new_process(first_call, job, inputs, outputs) for _ in range(3)]
        cells.append(" / ".join(f"{median(figures):.0f}" for figures in zip(*runs)))
    return f"| {inputs}→{outputs} | {inputs * outputs / 1e6:.1f} | {' | '.join(cells)} |"


def long_run() -> str:
    net, inputs = network(128, 128), [mx.nd.ones((n, 128)) for n in (1, 32)]
    sizes = []
    for step in range(1, 100_001):
        with (gn.no_noise, gn.hold_noise, gn.fresh_noise)[step % 3](net):
            net(inputs[step % 2]).wait_to_read()
            if step % 5 == 0:
                train(net, inputs[1])
        if step in (10_000, 100_000):
            sizes.append(f"{megabytes('VmRSS'):.1f} MB after {step:,} steps")
    return f"Resident memory with a mode switch at every step: {', '.join(sizes)}."


def tracing() -> str:
    times = []
    for depth in (2, 30, 300):  # the first loads the code
        net = mx.gluon.nn.HybridSequential()
        net.add(*(gn.Noisy(4, "tanh", in_units=4) for _ in range(depth)))
        net.initialize()
        net.hybridize()
        start = time.perf_counter()
        net(mx.nd.ones((2, 4))).wait_to_read()
        times.append(f"{(time.perf_counter() - start) * 1e3:.0f} ms for {depth} layers")
    return f"The first hybridized call: {', '.join(times[1:])}."


def import_time() -> str:
    code = "import time, {0}; t = time.perf_counter(); import {1}; print(time.perf_counter() - t)"
    whole, ours = (
        median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5))
        for script in (code.format("sys", "gluon_noisy"), code.format("mxnet", "gluon_noisy"))
    )
    return f"import gluon_noisy: {whole * 1e3:.0f} ms, of which {ours * 1e3:.0f} ms is not MXNet's."


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    print(f"\n| ms / MB | Million weights | {' | '.join(JOBS)} |\n|---|{'--:|' * (1 + len(JOBS))}")
    for shape in [(3136, 512), (5000, 1000), (7840, 2048)]:
        print(size_row(*shape), flush=True)
    print(f"\n{in_new_process(long_run)}\n{in_new_process(tracing)}\n{import_time()}")

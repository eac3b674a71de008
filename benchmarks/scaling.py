"""How time and memory grow with the layer, and that a long run does not grow memory (Linux)."""

from __future__ import annotations

import ctypes
import gc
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


def cost(job: Callable[[str], Any]) -> tuple[float, float]:
    """The milliseconds and the peak megabytes of a call, with no freed memory to reuse."""
    mx.nd.waitall()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or a repeat would reuse freed pages, at small sizes only
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    with tempfile.TemporaryDirectory() as folder:
        before, start = megabytes("VmRSS"), time.perf_counter()
        _result = job(f"{folder}/net")
        mx.nd.waitall()
        return (time.perf_counter() - start) * 1e3, megabytes("VmHWM") - before


def size_row(inputs: int, outputs: int) -> str:
    net, x = network(inputs, outputs), mx.nd.ones((32, inputs))
    dense = gn.to_dense(net)
    jobs = [
        lambda path: (net.hybridize(static_alloc=True, static_shape=True), train(net, x)),
        lambda path: gn.clone(net),
        lambda path: gn.to_noisy(dense),
        lambda path: gn.to_dense(net),
        lambda path: gn.export(net, path, x),
        lambda path: gn.export_onnx(net, path, x),
    ]
    cells = []
    for job in jobs:
        runs = []
        for _ in range(5):
            net.hybridize(False)  # frees the last graph
            runs.append(cost(job))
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
    columns = "First training step | clone | to_noisy | to_dense | export | export_onnx"
    print(f"\n| ms / MB | Million weights | {columns} |\n|---|{'--:|' * 7}")
    for shape in [(3136, 512), (5000, 1000), (7840, 2048)]:
        print(in_new_process(size_row, *shape), flush=True)
    print(f"\n{in_new_process(long_run)}\n{in_new_process(tracing)}\n{import_time()}")

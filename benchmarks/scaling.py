"""How time and memory grow with the layer, and that a long run does not grow memory (Linux)."""

from __future__ import annotations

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


def milliseconds(work: Callable[[], Any], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        mx.nd.waitall()
        times.append((time.perf_counter() - start) * 1e3)
    return median(times)


def network(inputs: int, outputs: int) -> gn.Noisy:
    net = gn.Noisy(outputs, in_units=inputs, noisy_distribution="factorised")
    net.initialize()
    net.hybridize(static_alloc=True, static_shape=True)
    return net


def train(net: gn.Noisy, x: mx.nd.NDArray) -> None:
    with mx.autograd.record():
        y = net(x)
    y.backward()


def size_row(inputs: int, outputs: int) -> str:
    before = megabytes("VmRSS")
    net, x = network(inputs, outputs), mx.nd.ones((32, inputs))
    cells = [milliseconds(lambda: train(net, x)), megabytes("VmHWM") - before]
    dense = gn.to_dense(net)
    with tempfile.TemporaryDirectory() as folder:
        for work in (
            lambda: gn.to_noisy(dense),
            lambda: gn.to_dense(net),
            lambda: gn.export(net, f"{folder}/net", x),
            lambda: gn.export_onnx(net, f"{folder}/net.onnx", x),
        ):
            cells.append(milliseconds(work))
    size = f"{inputs}→{outputs} | {inputs * outputs / 1e6:.1f}"
    return f"| {size} | {' | '.join(f'{cell:.0f}' for cell in cells)} |"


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


def import_time() -> str:
    code = "import time, {0}; t = time.perf_counter(); import {1}; print(time.perf_counter() - t)"
    whole, ours = (
        median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5))
        for script in (code.format("sys", "gluon_noisy"), code.format("mxnet", "gluon_noisy"))
    )
    return f"import gluon_noisy: {whole * 1e3:.0f} ms, of which {ours * 1e3:.0f} ms is not MXNet's."


def in_new_process(function: Callable[..., str], *arguments: int) -> str:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    columns = "train, batch 32 | its peak MB | to_noisy | to_dense | export | export_onnx"
    print(f"\n| ms | million weights | {columns} |\n|---|{'--:|' * 7}")
    for shape in [(777, 333), (3136, 512), (5000, 1000), (7840, 2048)]:
        print(in_new_process(size_row, *shape), flush=True)
    print(f"\n{in_new_process(long_run)}\n{import_time()}")

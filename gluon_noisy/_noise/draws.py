"""A layer's draw, from the stream that ``mx.random.seed`` sets or from a seed of its own."""

from __future__ import annotations

import threading
from functools import lru_cache, partial
from typing import Any, Callable, Optional

import mxnet as mx
import numpy as np

from . import box_muller
from .laws import Draw, Shape, Spec, draw_shapes, make_draw
from .samplers import Sampler
from .streams import own_stream

# Takes a layer's spec, dtype and context, and the rows if each gets its own draw.
Drawer = Callable[[Spec, Any, mx.Context, Optional[int]], Draw]

# The numbers in a draw from which NumPy beats MXNet's sampler: see benchmarks/thresholds.py.
NUMPY_FROM_NUMBERS = 65_536


def is_drawn_in_numpy(spec: Spec, ctx: mx.Context) -> bool:
    """Then a graph takes its fresh draws as inputs."""
    is_wide = spec.units * spec.in_units >= NUMPY_FROM_NUMBERS
    return is_wide and not spec.factorised and ctx.device_type != "gpu"


def draw_symbols(spec: Spec, dtype: Any, sampler: Sampler, rows: int | None = None) -> Draw:
    """Symbols that take a new draw from MXNet's stream each time their graph runs."""
    return make_draw(mx.sym, spec, dtype, rows, partial(sampler.normal, dtype=dtype))


def draw_arrays(spec: Spec, dtype: Any, ctx: mx.Context, rows: int | None = None) -> Draw:
    """A new draw. Unless it is made in NumPy, it has the numbers that `draw_symbols` would get."""
    if is_drawn_in_numpy(spec, ctx):
        return make_draw(mx.nd, spec, dtype, rows, partial(box_muller.normal, dtype=dtype, ctx=ctx))
    if not spec.factorised:
        return make_draw(mx.nd, spec, dtype, rows, partial(Sampler(mx.nd, ctx).normal, dtype=dtype))
    own_stream()
    graph, anchor = _factor_graphs.get(spec, dtype, ctx, rows)
    recording = mx.autograd.set_recording(False)
    try:
        return tuple(graph(anchor))
    finally:
        mx.autograd.set_recording(recording)


def _factor_graph(spec: Spec, dtype: Any, ctx: mx.Context, rows: int | None) -> tuple[Any, Any]:
    """The small operators as one call. A graph runs where its input lives, so it gets one."""
    inputs, outputs = draw_symbols(spec, dtype, Sampler(mx.sym), rows)
    symbol = mx.sym.Group([inputs, mx.sym.reshape_like(outputs, mx.sym.var("anchor"))])
    is_static = rows is None  # or each number of rows would keep its buffers
    graph = mx.nd.CachedOp(symbol, [("static_alloc", is_static), ("static_shape", is_static)])
    return graph, mx.nd.zeros(draw_shapes(spec, rows)[1], ctx, dtype)


class _FactorGraphs(threading.local):
    """A static graph keeps the random stream of the thread that first ran it."""

    def __init__(self) -> None:
        self.get = lru_cache(maxsize=128)(_factor_graph)


_factor_graphs = _FactorGraphs()


def seeded_drawer(seed: int) -> Drawer:
    """It draws from NumPy: MXNet's stream cannot be saved, so seeding that would disturb it."""
    generator = np.random.default_rng(seed)
    return partial(_draw_from, lambda shape: generator.standard_normal(shape, dtype=np.float32))


def drawer_by_row(seeds: list[int]) -> Drawer:
    """Row i of each draw is what ``seeded_drawer(seeds[i])`` would give."""
    places = {seed: place for place, seed in enumerate(dict.fromkeys(seeds))}
    generators = [np.random.default_rng(seed) for seed in places]

    def normal(shape: Shape) -> np.ndarray:
        numbers = np.empty(shape, np.float32)
        for row, generator in zip(numbers, generators):
            generator.standard_normal(dtype=np.float32, out=row)
        return numbers

    def drawer(spec: Spec, dtype: Any, ctx: mx.Context, rows: int | None) -> Draw:
        distinct = _draw_from(normal, spec, dtype, ctx, len(generators))
        if rows == len(generators):
            return distinct
        indices = mx.nd.array([places[seed] for seed in seeds], ctx, dtype="int32")
        with mx.autograd.pause():
            return tuple(factor.take(indices) for factor in distinct)

    return drawer


def _draw_from(
    normal: Callable[[Shape], np.ndarray], spec: Spec, dtype: Any, ctx: mx.Context, rows: int | None
) -> Draw:
    with mx.autograd.pause():
        return make_draw(mx.nd, spec, dtype, rows, lambda x: mx.nd.array(normal(x), ctx, dtype))

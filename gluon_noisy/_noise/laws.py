"""The two noise laws, and how to draw from them."""

from __future__ import annotations

import threading
from functools import lru_cache, partial
from typing import Any, Callable, NamedTuple

import mxnet as mx
import numpy as np

from .streams import own_stream

Shape = tuple[int, ...]
Tensor = Any  # an NDArray or a Symbol, to match F

# Factorised: (f(b), f(a)), for the inputs and the outputs.
# Independent: (εw, εb), or (εw,) without a bias.
Draw = tuple[Tensor, ...]


class Spec(NamedTuple):
    """The settings of a layer that never change."""

    units: int
    in_units: int
    use_bias: bool
    flatten: bool
    factorised: bool
    per_sample: bool


def tiny(dtype: Any) -> float:
    """An offset that keeps a square root's slope finite at 0 and is lost in rounding elsewhere."""
    return max(1e-30, float(np.finfo(dtype).tiny))


def signed_sqrt(F: Any, x: Tensor, dtype: Any) -> Tensor:
    """The paper's f. `sign` costs as much as the root, so it is avoided."""
    return x * F.rsqrt(F.abs(x) + tiny(dtype))


def normal(F: Any, shape: Shape, dtype: Any, ctx: mx.Context | None = None) -> Tensor:
    return _sample(F, ctx, loc=0.0, size=shape, dtype=dtype)


def normal_like(F: Any, like: Tensor, dtype: Any) -> Tensor:
    if F is mx.nd:
        return normal(F, like.shape, dtype, like.ctx)
    zeros = F.BlockGrad(F.zeros_like(like)).as_np_ndarray()
    return F.BlockGrad(_sample(F, None, zeros, loc=None, dtype=dtype))


def _sample(F: Any, ctx: mx.Context | None, *mean: Tensor, **options: Any) -> Tensor:
    own_stream()
    # The NumPy-style operator takes half the time of `F.random.normal`. Its public wrapper would
    # write a device into the graph, and control flow refuses an empty one.
    if ctx is not None:
        options["ctx"] = ctx
    return F.np._internal.normal(*mean, scale=1.0, **options).as_nd_ndarray()


def draw_shapes(spec: Spec, rows: int | None) -> list[Shape]:
    if spec.factorised:
        batch = () if rows is None else (rows,)
        return [(*batch, spec.in_units), (*batch, spec.units)]
    return [(spec.units, spec.in_units)] + [(spec.units,)] * spec.use_bias


def _draw(
    F: Any, spec: Spec, dtype: Any, rows: int | None, sample: Callable[[Shape], Tensor]
) -> Draw:
    shapes = draw_shapes(spec, rows)
    if not spec.factorised:
        return tuple(sample(shape) for shape in shapes)
    batch = shapes[0][:-1]
    factors = signed_sqrt(F, sample((*batch, spec.in_units + spec.units)), dtype)
    bounds = (0, spec.in_units), (spec.in_units, None)
    return tuple(F.slice_axis(factors, len(batch), begin, end) for begin, end in bounds)


def draw_symbols(spec: Spec, dtype: Any, rows: int | None = None) -> Draw:
    """Symbols that take a new draw from MXNet's stream each time their graph runs."""
    return _draw(mx.sym, spec, dtype, rows, partial(normal, mx.sym, dtype=dtype))


def draw_arrays(spec: Spec, dtype: Any, ctx: mx.Context, rows: int | None = None) -> Draw:
    """A new draw from MXNet's stream: the same numbers that `draw_symbols` would get."""
    if not spec.factorised:
        return _draw(mx.nd, spec, dtype, rows, partial(normal, mx.nd, dtype=dtype, ctx=ctx))
    own_stream()
    sampler, anchor = _samplers.get(spec, dtype, ctx, rows)
    recording = mx.autograd.set_recording(False)
    try:
        return tuple(sampler(anchor))
    finally:
        mx.autograd.set_recording(recording)


def _factor_sampler(spec: Spec, dtype: Any, ctx: mx.Context, rows: int | None) -> tuple[Any, Any]:
    """The small operators as one call. A graph runs where its input lives, so it gets one."""
    inputs, outputs = draw_symbols(spec, dtype, rows)
    graph = mx.sym.Group([inputs, mx.sym.reshape_like(outputs, mx.sym.var("anchor"))])
    is_static = rows is None  # or each number of rows would keep its buffers
    sampler = mx.nd.CachedOp(graph, [("static_alloc", is_static), ("static_shape", is_static)])
    return sampler, mx.nd.zeros(draw_shapes(spec, rows)[1], ctx, dtype)


class _Samplers(threading.local):
    """A static graph keeps the random stream of the thread that first ran it."""

    def __init__(self) -> None:
        self.get = lru_cache(maxsize=128)(_factor_sampler)


_samplers = _Samplers()


def draw_seeded(
    spec: Spec, dtype: Any, ctx: mx.Context, rows: int | None, generator: np.random.Generator
) -> Draw:
    """A draw from `generator`. MXNet's stream cannot be saved, so seeding it would disturb it."""

    def sample(shape: Shape) -> mx.nd.NDArray:
        return mx.nd.array(generator.standard_normal(shape, dtype=np.float32), ctx, dtype)

    with mx.autograd.pause():
        return _draw(mx.nd, spec, dtype, rows, sample)

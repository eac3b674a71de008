"""Standard normal numbers from MXNet's own sampler, as arrays or as nodes of a graph."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from .engine import run_after
from .laws import Shape, Tensor
from .streams import own_stream


class Sampler:
    """`F` is ``mx.nd``, with a context, or ``mx.sym``."""

    def __init__(self, F: Any, ctx: mx.Context | None = None) -> None:
        self._F, self._ctx = F, ctx

    def normal(self, shape: Shape, dtype: Any) -> Tensor:
        return self._sample(loc=0.0, size=shape, dtype=dtype)

    def normal_like(self, like: Tensor, dtype: Any) -> Tensor:
        if self._F is mx.nd:
            return self.normal(like.shape, dtype)
        zeros = mx.sym.BlockGrad(mx.sym.zeros_like(like)).as_np_ndarray()
        return mx.sym.BlockGrad(self._sample(zeros, loc=None, dtype=dtype))

    def _sample(self, *mean: Tensor, **options: Any) -> Tensor:
        own_stream()
        # The NumPy-style operator takes half the time of `F.random.normal`. Its public wrapper
        # would write a device into the graph, and control flow refuses an empty one.
        if self._ctx is not None:
            options["ctx"] = self._ctx
        return self._F.np._internal.normal(*mean, scale=1.0, **options).as_nd_ndarray()


class OrderedSampler(Sampler):
    """Its nodes run in the order in which Python made them, where a graph would run depth first.

    MKLDNN's partitioning refuses such nodes, so they are not for graphs that leave the process.
    """

    def __init__(self) -> None:
        super().__init__(mx.sym)
        self._last: mx.sym.Symbol | None = None
        self._count = 0

    def _sample(self, *mean: Tensor, **options: Any) -> Tensor:
        self._count += 1
        sample = super()._sample(*mean, name=f"ordered_normal{self._count}", **options)
        if self._last is not None:
            run_after(sample, self._last)
        self._last = sample
        return sample

    def keep_every_draw(self, outputs: mx.sym.Symbol) -> mx.sym.Symbol:
        """Python draws even for a layer whose output it drops, so the graph must too."""
        legacy = outputs.as_nd_ndarray()
        nodes = legacy.get_internals().list_outputs()
        if self._last is None or self._last.list_outputs()[0] in nodes:
            return outputs
        first, *others = legacy
        first = mx.sym.identity(first)
        run_after(first, self._last)
        kept = mx.sym.Group([first, *others])
        return kept if type(outputs) is mx.sym.Symbol else kept.as_np_ndarray()

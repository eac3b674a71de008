"""Which noise a layer uses: fresh, off or held."""

from __future__ import annotations

import os
import threading
from typing import Any

import mxnet as mx

from .laws import Draw

# Held while modes change and while a graph is picked or traced. A traced forward pass may switch
# modes for a moment, and Gluon's name scopes take one thread at a time.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


class Mode:
    """Of the kind "fresh", "off", or "held" with its draw.

    A mode never changes. Resampling makes a new one, so a recorded forward keeps its own noise.
    """

    def __init__(
        self,
        kind: str,
        draw: Draw = (),
        rows: int | None = None,
        scale: float = 1.0,
        unscaled: Draw = (),
        symbols: Draw = (),
    ) -> None:
        self.kind = kind
        self.rows = rows
        self.scale = scale  # already in the draw
        self.unscaled = unscaled  # for the rows that a new scale must not draw again
        self.symbols = symbols  # in place of the draw, while a graph that takes it is exported
        self._draw = draw
        self._copies: dict[tuple[mx.Context, Any], Draw] = {}

    def draw(self, ctx: mx.Context, dtype: Any) -> Draw:
        return tuple(self.part(index, ctx, dtype) for index in range(len(self._draw)))

    def part(self, index: int, ctx: mx.Context, dtype: Any) -> mx.nd.NDArray:
        draw = self._copies.get((ctx, dtype))
        if draw is None:
            with mx.autograd.pause():
                draw = tuple(x.as_in_context(ctx).astype(dtype, copy=False) for x in self._draw)
            self._copies[ctx, dtype] = draw
        # Two recordings that share a constant break each other's backward.
        return draw[index].detach() if mx.autograd.is_recording() else draw[index]


FRESH = Mode("fresh")
OFF = Mode("off")


class Modes:
    """The modes that are open on one layer. The newest applies, and they close in any order."""

    def __init__(self) -> None:
        self._open: dict[object, Mode] = {}
        self.current = FRESH
        # The newest held one. It outlasts the switches of a forward pass that is being traced.
        self.held: Mode | None = None

    def open(self, owner: object, mode: Mode) -> None:
        self._open[owner] = mode
        self._update()

    def close(self, owner: object) -> None:
        self._open.pop(owner, None)
        self._update()

    def owner(self) -> object:
        """Of the current mode."""
        return next(reversed(self._open), None)

    def replace(self, owner: object, mode: Mode) -> None:
        if owner in self._open:  # another thread may have closed it
            self.open(owner, mode)

    def _update(self) -> None:
        current, held = FRESH, None
        for mode in self._open.values():  # from the oldest to the newest
            current = mode
            if mode.kind == "held":
                held = mode
        self.current, self.held = current, held

    def __reduce__(self) -> tuple[Any, ...]:
        # No `with` block will ever release a copy, so it must not inherit a mode.
        return Modes, ()

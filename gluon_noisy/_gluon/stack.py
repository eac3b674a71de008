"""What Gluon does not tell a block: who is tracing or hybridizing it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import mxnet as mx
from mxnet.gluon import HybridBlock


def callers(function_name: str) -> Iterator[dict[str, Any]]:
    """The local variables of each running call of this function of Gluon's, innermost first."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == function_name and frame.f_globals is vars(mx.gluon.block):
            yield frame.f_locals
        frame = frame.f_back


def current_trace() -> tuple[HybridBlock, Sequence[Any]] | None:
    """The block whose graph is being traced, and its inputs."""
    innermost = next(callers("_get_graph"), None)
    return None if innermost is None else (innermost["self"], innermost["args"])


def in_control_flow() -> bool:
    """Whether the body of a `foreach`, `while_loop` or `cond` is being traced."""
    scope = getattr(mx.AttrScope._current, "value", None)
    return scope is not None and "__subgraph_name__" in scope.get(None)

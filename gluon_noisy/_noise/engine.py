"""The calls of MXNet's C interface that its Python interface lacks."""

from __future__ import annotations

import mxnet as mx
from mxnet.base import _LIB, check_call


def wait_for_readers(array: mx.nd.NDArray) -> None:
    """Wait for every queued operator that uses `array`, where `wait_to_read` awaits its writers."""
    check_call(_LIB.MXNDArrayWaitToWrite(array.handle))


def run_after(node: mx.sym.Symbol, earlier: mx.sym.Symbol) -> None:
    """Make any graph that has `node` run `earlier` first, although no data passes between them."""
    check_call(_LIB.NNAddControlDeps(node.handle, earlier.handle))

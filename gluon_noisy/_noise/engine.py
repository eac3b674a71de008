"""The calls of MXNet's C interface that its Python interface lacks."""

from __future__ import annotations

import mxnet as mx
from mxnet.base import _LIB, check_call


def wait_for_readers(array: mx.nd.NDArray) -> None:
    """Wait for every queued operator that uses `array`, where `wait_to_read` awaits its writers."""
    check_call(_LIB.MXNDArrayWaitToWrite(array.handle))

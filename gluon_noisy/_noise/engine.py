"""The calls of MXNet's C interface that its Python interface lacks."""

from __future__ import annotations

import ctypes
import math

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call


def wait_for_readers(array: mx.nd.NDArray) -> None:
    """Wait for every queued operator that uses `array`, where `wait_to_read` awaits its writers."""
    check_call(_LIB.MXNDArrayWaitToWrite(array.handle))


def run_after(node: mx.sym.Symbol, earlier: mx.sym.Symbol) -> None:
    """Make any graph that has `node` run `earlier` first, although no data passes between them."""
    check_call(_LIB.NNAddControlDeps(node.handle, earlier.handle))


def new_float32_array(shape: tuple[int, ...], ctx: mx.Context) -> tuple[mx.nd.NDArray, np.ndarray]:
    """An empty array on a CPU, and a flat view through which to fill it before its first use.

    ``mx.nd.array`` would cost a copy, and an array made by ``from_numpy`` can deadlock a fork.
    """
    array, address = mx.nd.empty(shape, ctx, "float32"), ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    memory = (ctypes.c_float * math.prod(shape)).from_address(address.value or 0)
    return array, np.ctypeslib.as_array(memory)

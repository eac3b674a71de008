"""Large arrays of standard normal numbers on a CPU, several times faster than MXNet's sampler."""

from __future__ import annotations

import threading
from typing import Any

import mxnet as mx
import numpy as np

from .engine import new_float32_array, wait_for_readers
from .laws import Shape
from .streams import own_bits

_BLOCK = 65_536  # numbers at a time, so that the temporaries stay in the cache


def fill_with_normals(out: np.ndarray, bits: np.random.BitGenerator) -> None:
    """The Box–Muller transform: a radius √(−2 log u) at a uniform angle gives two normals."""
    for start in range(0, len(out), _BLOCK):
        block = out[start : start + _BLOCK]
        pairs, odd = divmod(len(block), 2)
        integers = bits.random_raw(pairs + odd).view(np.int32)
        integers |= 1  # never 0, and spread evenly around it
        radius, angle = integers.astype(np.float32).reshape(2, -1)
        np.abs(radius, out=radius)
        radius *= 2.0**-31
        np.log(radius, out=radius)
        radius *= -2.0
        np.sqrt(radius, out=radius)
        angle *= np.pi * 2.0**-31
        sines, cosines = block[:pairs], block[pairs:]
        np.sin(angle[:pairs], out=sines)
        np.cos(angle, out=cosines)
        sines *= radius[:pairs]
        cosines *= radius


class _Latest(threading.local):
    array: mx.nd.NDArray | None = None


_latest = _Latest()


def normal(shape: Shape, dtype: Any, ctx: mx.Context) -> mx.nd.NDArray:
    array, memory = new_float32_array(shape, ctx)
    fill_with_normals(memory, own_bits())
    if len(shape) > 1:  # the weights' noise, not the bias's
        # A loop that never waits for its results would otherwise pile up draws without limit.
        if _latest.array is not None:
            wait_for_readers(_latest.array)
        _latest.array = array
    return array.astype(dtype, copy=False)

"""``noise="input"``: a graph that takes its normal numbers from the caller, a row a request."""

from __future__ import annotations

from collections.abc import Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import Block

from .._held import check_factorised
from .._noise.laws import factors
from .._noise.modes import Mode
from ..control import Switch
from ..layer import Noisy, noisy_layers
from .graph import Arrays

NAME = "noise"


def check_layers(net: Block) -> None:
    if not _layers(net):
        raise ValueError("noise='input' needs a Noisy layer, but net has none: use noise='off'")
    check_factorised(_layers(net), "noise='input'")


def example(net: Block, seeds: Sequence[int]) -> Arrays:
    """The input that gives each row the draw of its seed."""
    rows = [np.random.default_rng(x).standard_normal(_width(net), np.float32) for x in seeds]
    return {NAME: mx.nd.array(np.stack(rows))}


def taken_as_input(net: Block, rows: int) -> Switch:
    """Each layer holds its columns of the input, in the order in which a seed serves the layers."""
    width, any_size = _width(net), -1 if mx.util.is_np_shape() else 0
    noise = mx.sym.var(NAME, shape=(any_size, width))
    modes, start = {}, 0
    for layer in _layers(net):
        spec, dtype = layer._spec, layer.weight.dtype
        end = start + spec.in_units + spec.units
        # The last layer takes all that is left, so that too wide an input is an error.
        columns = noise.slice_axis(1, start, end if end < width else None)
        draw = factors(mx.sym, spec, dtype, columns.astype(dtype))
        modes[layer], start = Mode("held", rows=rows, symbols=draw), end
    return Switch(lambda: modes)


def _layers(net: Block) -> list[Noisy]:
    return list(dict.fromkeys(noisy_layers(net).values()))


def _width(net: Block) -> int:
    return sum(layer._spec.in_units + layer._spec.units for layer in _layers(net))

"""Adam with few operator calls: on small arrays, a call takes longer than its arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

# The fused operator works as if every array were as large as its largest, and takes at most 50.
_LARGEST_FUSED = 8192
_MOST_FUSED = 50


class _Arrays(NamedTuple):
    weight: NDArray
    gradient: NDArray
    mean: NDArray
    square: NDArray


class FusedAdam:
    """The steps of Gluon's ``"adam"``, without weight decay or clipping."""

    def __init__(self, parameters: Sequence[Parameter], batch_size: int) -> None:
        every = [
            _Arrays(p.data(), p.grad(), p.data().zeros_like(), p.data().zeros_like())
            for p in parameters
        ]
        # All that a run must save. The first array counts the updates.
        self.state = [np.zeros(1, np.int64), *(x for each in every for x in each[2:])]
        self._large = [x for x in every if x.weight.size > _LARGEST_FUSED]
        small = [x for x in every if x.weight.size <= _LARGEST_FUSED]
        self._groups = [small[i : i + _MOST_FUSED] for i in range(0, len(small), _MOST_FUSED)]
        self._rescale = 1 / batch_size
        self._rescale_array = mx.nd.full(1, self._rescale, every[0].weight.ctx)

    def step(self, learning_rate: float) -> None:
        self.state[0] += 1
        rate = corrected_rate(learning_rate, int(self.state[0][0]))
        for arrays in self._large:
            mx.nd.adam_update(*arrays, lr=rate, rescale_grad=self._rescale, out=arrays.weight)
        for group in self._groups:
            weights, *others = zip(*group)
            n = len(group)
            mx.nd.contrib.multi_adamw_update(
                weights, *others, self._rescale_array, [rate] * n, [0] * n, [1] * n, out=weights
            )


def corrected_rate(learning_rate: float, updates: int) -> float:
    """Adam's moments start at 0, so the first ones are too small."""
    return learning_rate * math.sqrt(1 - 0.999**updates) / (1 - 0.9**updates)

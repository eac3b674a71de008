"""Adam for Gluon's `Trainer`, in one operator call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray


class FusedAdam(mx.optimizer.Optimizer):
    """The steps of ``"adam"``, whose call for each parameter takes longer than the arithmetic.

    It has no weight decay or clipping, and one learning rate for all parameters.
    """

    def __init__(self, weights: Sequence[NDArray]) -> None:
        super().__init__(learning_rate=0.001)
        self.aggregate_num = 50  # the most that the operator takes
        # Made now and changed in place, so that a run can save and restore them.
        self.moments = {
            id(weight): (weight.zeros_like(), weight.zeros_like()) for weight in weights
        }
        self.updates = np.zeros(1, np.int64)

    def create_state_multi_precision(self, index: int, weight: NDArray) -> tuple[NDArray, NDArray]:
        return self.moments[id(weight)]

    def update_multi_precision(
        self,
        indices: Sequence[int],
        weights: Sequence[NDArray],
        gradients: Sequence[NDArray],
        states: Sequence[Any],
    ) -> None:
        self.updates += indices[0] == 0  # a step of many parameters takes several calls
        count, n = int(self.updates[0]), len(weights)
        rate = self.learning_rate * math.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        mx.nd.contrib.multi_adamw_update(
            weights, gradients, *zip(*states), _constant(self.rescale_grad, weights[0].ctx),
            lrs=[rate] * n, wds=[0] * n, etas=[1] * n, out=weights,
        )  # fmt: skip


@lru_cache
def _constant(value: float, ctx: mx.Context) -> NDArray:
    return mx.nd.full(1, value, ctx)

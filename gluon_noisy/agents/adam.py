"""Adam for Gluon's `Trainer`, in one operator call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray


class FusedAdam(mx.optimizer.Optimizer):
    """The steps of ``"adam"``, whose call for each parameter takes longer than the arithmetic.

    It has no weight decay or clipping, and one learning rate for all parameters.
    """

    def __init__(self) -> None:
        super().__init__(learning_rate=0.001)
        self.aggregate_num = 50  # the most that the operator takes

    def create_state_multi_precision(self, index: int, weight: NDArray) -> tuple[NDArray, NDArray]:
        return weight.zeros_like(), weight.zeros_like()

    def update_multi_precision(
        self,
        indices: Sequence[int],
        weights: Sequence[NDArray],
        gradients: Sequence[NDArray],
        states: Sequence[Any],
    ) -> None:
        self._update_count(indices)
        count, n = self.num_update, len(weights)
        rate = self.learning_rate * math.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        mx.nd.contrib.multi_adamw_update(
            weights, gradients, *zip(*states), _constant(self.rescale_grad, weights[0].ctx),
            lrs=[rate] * n, wds=[0] * n, etas=[1] * n, out=weights,
        )  # fmt: skip


@lru_cache
def _constant(value: float, ctx: mx.Context) -> NDArray:
    return mx.nd.full(1, value, ctx)

"""Deep exploration: a small noisy network that heads for what it has not seen.

Its σ is trained to make the noise harmless, and learns that only on the inputs that it is shown.
So the gap between its noisy and its mean output measures novelty. Its μ learns, as a Q-network
would, how much novelty lies ahead of each action. It knows nothing of rewards.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mxnet as mx
from mxnet.gluon import HybridBlock, nn
from mxnet.ndarray import NDArray

from ... import Noisy, hold_noise, no_noise
from ..networks import STATIC
from .adam import FusedAdam
from .replay import Batch

DISCOUNT = 0.97  # of novelty that lies one step further on
_WIDTH = 64
_BONUS = 0.1  # what a typical gap adds to an action's promise
_GAP_DECAY = 0.66  # of the running mean that says what is typical, at each round of learning


class Explorer:
    def __init__(self, features: int, actions: int, batch_size: int, ctx: mx.Context) -> None:
        self.net = nn.HybridSequential()
        self.net.add(
            Noisy(_WIDTH, "relu", in_units=features, noisy_distribution="factorised"),
            Noisy(_WIDTH, "relu", in_units=_WIDTH, noisy_distribution="factorised"),
            Noisy(actions, in_units=_WIDTH, noisy_distribution="factorised"),
        )
        self.net.initialize(ctx=ctx)
        self._promise, self._error = Promise(self.net), Error(self.net)
        self._promise.hybridize(**STATIC)
        self._error.hybridize(**STATIC)
        means = self.net.collect_params(".*(weight|bias)$").values()
        sigmas = self.net.collect_params(".*sigma$").values()
        self._mean_adam = FusedAdam(list(means), batch_size)
        self._sigma_adam = FusedAdam(list(sigmas), batch_size)
        self._batch_size = batch_size
        self._typical_gap = mx.nd.zeros(1, ctx)

    def state(self) -> list[Any]:
        """All that a run must save."""
        weights = [p.data() for p in self.net.collect_params().values()]
        return [self._typical_gap, *weights, *self._mean_adam.state, *self._sigma_adam.state]

    def act(self, features: NDArray) -> int:
        """The most promising action for one row, under a fresh draw."""
        return int(self._promise(features, self._typical_gap).asnumpy().argmax())

    def learn(self, batches: Sequence[Batch], learning_rate: float) -> None:
        """A batch has single steps, with features for observations, discounted by `DISCOUNT`."""
        with hold_noise(self.net, rows=self._batch_size):
            targets = [
                x.discounts * self._promise(x.next_observations, self._typical_gap).max(axis=1)
                for x in batches
            ]
            gaps = [
                self._update(x.observations, x.actions, target, learning_rate)
                for x, target in zip(batches, targets)
            ]
        old, new = self._typical_gap, mx.nd.concat(*gaps, dim=0).abs().mean()
        self._typical_gap[:] = mx.nd.where(old > 0, _GAP_DECAY * old + (1 - _GAP_DECAY) * new, new)

    def _update(
        self, features: NDArray, actions: NDArray, targets: NDArray, rate: float
    ) -> NDArray:
        """Move the means towards the targets, and shrink the gaps by σ alone. Return the gaps."""
        with no_noise(self.net), mx.autograd.record():
            errors, mean_loss = self._error(features, actions, targets)
        means = errors.detach() + targets
        with mx.autograd.record():  # two recordings must not share an input, hence `detach`
            gaps, gap_loss = self._error(features.detach(), actions.detach(), means)
        gap_loss.backward()
        self._sigma_adam.step(rate)
        mean_loss.backward()
        self._mean_adam.step(rate)
        return gaps


class Promise(HybridBlock):
    """What each action promises: the novelty ahead of it, plus its own."""

    def __init__(self, net: HybridBlock) -> None:
        super().__init__()
        self.net = net

    def hybrid_forward(self, F: Any, features: Any, typical_gap: Any) -> Any:
        with no_noise(self.net):
            ahead = self.net(features)
        gap = F.abs(self.net(features) - ahead)
        # Until the first round of learning, no gap is typical, and none counts.
        weight = _BONUS * (typical_gap > 0) / (typical_gap + 1e-12)
        return ahead + F.broadcast_mul(gap, weight)


class Error(HybridBlock):
    def __init__(self, net: HybridBlock) -> None:
        super().__init__()
        self.net = net

    def hybrid_forward(self, F: Any, features: Any, actions: Any, targets: Any) -> Any:
        error = self.net(features).pick(actions) - targets
        return error, error.square()

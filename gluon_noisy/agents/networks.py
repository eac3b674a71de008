"""The one network that all agents share."""

from __future__ import annotations

import math
from itertools import islice
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import HybridBlock, nn

from .. import Noisy
from .envs.coding import Coding
from .envs.playing import play
from .settings import Settings

# Large bulks hand a whole pass to MXNet's engine at once.
STATIC = {
    "static_alloc": True,
    "static_shape": True,
    "forward_bulk_size": 1000,
    "backward_bulk_size": 1000,
}
_CALIBRATION_STEPS = 1000


class Network(HybridBlock):
    """Maps float observations to one score for each action: Q-values, or A3C's logits."""

    def __init__(self, env: Any, settings: Settings, per_sample: bool = False) -> None:
        super().__init__()
        self.dueling = settings.agent == "dueling"

        hidden = _hidden_activations(env.coding)

        def head(outputs: int) -> nn.HybridSequential:
            widths = [self.torso.features, *[settings.hidden_units] * len(hidden), outputs]
            layers = nn.HybridSequential()
            for p, q, activation in zip(widths, widths[1:], [*hidden, None]):
                layers.add(_linear(p, q, activation, settings, per_sample))
            return layers

        with self.name_scope():
            self.torso = Torso(env.coding)
            self.scores = head(int(env.action_space.n))
            if settings.agent != "dqn":
                self.value = head(1)

    def hybrid_forward(self, F: Any, observations: Any) -> Any:
        features = self.torso(observations)
        scores = self.scores(features)
        if not self.dueling:
            return scores
        return F.broadcast_add(scores, self.value(features) - scores.mean(axis=1, keepdims=True))

    def policy(self) -> HybridBlock:
        """The part that picks actions, hybridized. It leaves out A3C's critic."""
        if self.dueling:
            return self
        actor = nn.HybridSequential()
        actor.add(self.torso, self.scores)
        actor.hybridize(**STATIC)
        return actor


class Torso(HybridBlock):
    """Standardises observations, and runs convolutions over images."""

    def __init__(self, coding: Coding) -> None:
        super().__init__()
        space, image = coding.array_space(), coding.image
        self.channels_last = bool(image and image.channels_last)
        convolutions, self.features = _convolutions(coding)
        spread = np.maximum(space.high, 1) if image else np.ones(space.shape)
        with self.name_scope():
            self.centre = self.params.get_constant("centre", np.zeros((1, *space.shape)))
            self.scale = self.params.get_constant("scale", 1 / spread[None])
            self.convolutions = nn.HybridSequential()
            for options in convolutions:
                self.convolutions.add(nn.Conv2D(activation="relu", **options))

    def calibrate(self, env: Any, settings: Settings) -> None:
        """Give each feature mean 0 and deviation 1 under random play, unless it lies in [0, 1]."""
        space = env.observation_space
        wide = (space.low < 0) | (space.high > 1)
        if env.coding.image or not wide.any():
            return
        env.action_space.seed(settings.seed)
        steps = play(env, lambda _: env.action_space.sample(), settings.seed, settings)
        seen = np.array([step.observation for step in islice(steps, _CALIBRATION_STEPS)], float)
        deviation = np.where(wide & (seen.std(0) > 1e-6), seen.std(0), 1)
        self.centre.set_data(mx.nd.array([np.where(wide, seen.mean(0), 0)]))
        self.scale.set_data(mx.nd.array([1 / deviation]))

    def hybrid_forward(self, F: Any, observations: Any, centre: Any, scale: Any) -> Any:
        x = F.broadcast_mul(F.broadcast_sub(observations, centre), scale)
        return self.convolutions(x.transpose((0, 3, 1, 2)) if self.channels_last else x)


def _hidden_activations(coding: Coding) -> list[str]:
    # On classic control, all three agents learn far more reliably with tanh than with ReLU.
    return ["relu"] if coding.image else ["tanh", "tanh"]


def _convolutions(coding: Coding) -> tuple[list[dict[str, int]], int]:
    """The options of each convolution, and how many features the last one leaves."""
    if not coding.image:
        return [], coding.shape[0]
    channels, sides, layers = coding.image.channels, coding.image.sides, []
    atari, minatar = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], [(16, 3, 1)]
    for filters, kernel, stride in atari if min(sides) >= 36 else minatar:
        layers.append(
            {"in_channels": channels, "channels": filters, "kernel_size": kernel, "strides": stride}
        )
        channels, sides = filters, tuple((side - kernel) // stride + 1 for side in sides)
    return layers, channels * math.prod(sides)


def count_weights(coding: Coding, settings: Settings) -> int:
    """Those of the dense layers, which are nearly all, without building anything."""
    hidden = [settings.hidden_units] * len(_hidden_activations(coding))
    widths = [_convolutions(coding)[1], *hidden, coding.actions]
    heads = 1 if settings.agent == "dqn" else 2
    return heads * (2 if settings.noisy else 1) * sum(p * q for p, q in zip(widths, widths[1:]))


def _linear(
    p: int, q: int, activation: str | None, settings: Settings, per_sample: bool
) -> HybridBlock:
    independent = settings.agent == "a3c"
    if settings.noisy:
        return Noisy(
            q,
            activation,
            in_units=p,
            noisy_distribution="independent" if independent else "factorised",
            sigma_init=settings.sigma_init,
            per_sample=per_sample,
        )
    # The same law as μ, so that the classic twin differs only in its exploration.
    uniform = mx.init.Uniform(math.sqrt((3 if independent else 1) / p))
    return nn.Dense(q, activation, in_units=p, weight_initializer=uniform, bias_initializer=uniform)


def new_network(env: Any, settings: Settings, ctx: mx.Context, per_sample: bool = False) -> Network:
    net = Network(env, settings, per_sample)
    net.initialize(mx.init.Xavier(), ctx)
    net.hybridize(**STATIC)
    return net


def trainable(net: Network) -> list[mx.gluon.Parameter]:
    return [p for p in net.collect_params().values() if p.grad_req != "null"]


def copy_weights(source: Network, target: Network) -> None:
    for old, new in zip(source.collect_params().values(), target.collect_params().values()):
        old.data().copyto(new.data())


def to_device(array: np.ndarray, ctx: mx.Context) -> mx.nd.NDArray:
    # `from_numpy` is faster, but its arrays deadlock an environment that starts a process.
    return mx.nd.array(array, ctx, np.float32)

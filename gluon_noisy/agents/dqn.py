"""DQN, and Dueling with double Q-learning. Noise replaces ε-greedy."""

from __future__ import annotations

import math
from collections.abc import Generator
from contextlib import nullcontext
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import HybridBlock

from .. import fresh_noise, hold_noise, resample_noise
from .environments import play
from .networks import STATIC, Network, copy_weights, new_network, to_device, trainable
from .replay import Replay
from .settings import Settings


def learn(net: Network, env: Any, settings: Settings) -> Generator[tuple[int, list[float]]]:
    """Train `net`. Yield the steps taken so far, and the returns of episodes that just ended."""
    ctx = settings.context()
    rng = np.random.default_rng(settings.seed)
    target = new_network(env, settings, ctx)
    update = Update(net, target, settings)
    replay = Replay(settings.replay_size, settings.return_steps, settings.discount)
    held = settings.noise_per == "episode"
    steps = 0

    def choose(observation: np.ndarray) -> int:
        if not settings.noisy and rng.random() < epsilon(steps, settings):
            return int(rng.integers(env.action_space.n))
        return int(net(to_device(observation[None], ctx)).asnumpy().argmax())

    def act(observation: np.ndarray) -> int:
        if steps < settings.warmup_steps or steps % settings.update_every or not replay:
            return choose(observation)
        # In this order, MXNet's engine runs the update while Python steps the environment.
        batch = [to_device(x, ctx) for x in replay.sample(settings.batch_size, rng)]
        action = choose(observation)
        with fresh_noise(net) if held else nullcontext():
            update(*batch)
        return action

    with hold_noise(net) if held else nullcontext():
        for step in play(env, act, settings.seed, settings):
            if steps % settings.target_every == 0:
                copy_weights(net, target)
            steps += 1
            replay.add(step)
            if held and step.episode_return is not None:
                resample_noise(net)
            yield steps, [] if step.episode_return is None else [step.episode_return]
            if steps == settings.steps:
                return


def epsilon(steps: int, settings: Settings) -> float:
    progress = steps / max(settings.epsilon_decay_share * settings.steps, 1)
    return max(settings.final_epsilon, 1 - progress * (1 - settings.final_epsilon))


class Targets(HybridBlock):
    """Unpacks a replay batch into observations, actions and the values to regress on.

    Each network call draws its own noise, which the whole batch shares.
    """

    def __init__(self, online: Network, target: Network) -> None:
        super().__init__()
        self.target = target
        self.chooser = online if online.dueling else None

    def hybrid_forward(self, F: Any, observations: Any, outcomes: Any) -> Any:
        first, last = F.split(observations, 2, axis=0, squeeze_axis=True)
        actions, rewards, future_weights = F.split(outcomes, 3, axis=0, squeeze_axis=True)
        values = self.target(last)
        if self.chooser is None:
            future = values.max(axis=1)
        else:
            future = values.pick(self.chooser(last).argmax(axis=1))
        return first, actions, rewards + future_weights * future


class Loss(HybridBlock):
    def __init__(self, online: Network) -> None:
        super().__init__()
        self.online = online

    def hybrid_forward(self, F: Any, observations: Any, actions: Any, targets: Any) -> Any:
        return (self.online(observations).pick(actions) - targets).square().mean()


class Update:
    """One Adam step. `Trainer` would spend longer on its call per parameter than on the maths."""

    def __init__(self, online: Network, target: Network, settings: Settings) -> None:
        self.targets, self.loss = Targets(online, target), Loss(online)
        self.targets.hybridize(**STATIC)
        self.loss.hybridize(**STATIC)
        self.learning_rate = settings.learning_rate
        self.count = 0
        self.weights = [p.data() for p in trainable(online)]
        self.gradients = [p.grad() for p in trainable(online)]
        self.moments = [[x.zeros_like() for x in self.weights] for _ in range(2)]
        self.one = mx.nd.ones(1, settings.context())

    def __call__(self, observations: mx.nd.NDArray, outcomes: mx.nd.NDArray) -> None:
        batch = self.targets(observations, outcomes)
        with mx.autograd.record():
            loss = self.loss(*batch)
        loss.backward(self.one)
        self.count += 1
        rate = self.learning_rate * math.sqrt(1 - 0.999**self.count) / (1 - 0.9**self.count)
        n = len(self.weights)
        mx.nd.contrib.multi_adamw_update(
            self.weights, self.gradients, *self.moments, self.one,
            lrs=[rate] * n, wds=[0] * n, etas=[1] * n, out=self.weights,
        )  # fmt: skip

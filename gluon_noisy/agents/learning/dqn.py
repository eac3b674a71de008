"""DQN and Dueling: the loop, and how it learns. `actors.py` has how it acts."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import HybridBlock, Trainer

from ... import clone, fresh_noise, hold_noise, no_noise
from ..envs.environments import play
from ..networks import STATIC, Network, copy_weights, to_device, trainable
from ..settings import Settings
from .actors import EpsilonGreedyActor, NoisyActor
from .adam import FusedAdam
from .replay import Batch, Replay
from .rewards import RewardScale
from .state import RunState


def learn(
    net: Network, env: Any, settings: Settings, state: RunState
) -> Generator[tuple[int, list[float]]]:
    """Train `net`. Yield the steps taken so far, and the returns of episodes that just ended."""
    rng = np.random.default_rng(settings.seed)
    actor = (NoisyActor if settings.noisy else EpsilonGreedyActor)(net, env, settings, rng)
    learner = Learner(net, settings)
    replay = Replay(
        min(settings.replay_size, settings.steps), settings.return_steps, settings.discount
    )
    reward_scale = RewardScale(settings)
    state.keep("largest return", reward_scale.largest_sum)
    state.keep("adam", learner.adam.updates, *chain(*learner.adam.moments.values()))
    actor.steps = start = state.steps_before  # a resumed run fills the replay buffer again
    round_every = settings.update_every * settings.updates_per_round
    round_shape = settings.updates_per_round, settings.batch_size

    with hold_noise(net) if settings.noisy else nullcontext():  # the actor says when to resample
        experience = islice(play(env, actor.act, settings.seed, settings), settings.steps - start)
        for steps, step in enumerate(experience, start + 1):
            actor.observe(step)
            reward_scale.observe(step)
            replay.add(step)
            if steps - start >= settings.warmup_steps and steps % round_every == 0 and replay:
                batches = replay.sample(round_shape, reward_scale.value, rng)
                learner.learn(batches, progress=steps / settings.steps)
            if steps % settings.target_every == 0:
                copy_weights(net, learner.target)
            yield steps, [] if step.episode_return is None else [step.episode_return]


class Learner:
    """Regresses the network on targets from a delayed copy of itself."""

    def __init__(self, net: Network, settings: Settings) -> None:
        self.net, self.target, self.settings = net, clone(net), settings
        self.targets = Targets(self.target, chooser=net if settings.double_q else None)
        self.loss = Loss(net)
        self.targets.hybridize(**STATIC)
        self.loss.hybridize(**STATIC)
        self.adam = FusedAdam([p.data() for p in trainable(net)])
        self.trainer = Trainer(trainable(net), self.adam, kvstore=None)

    def learn(self, stacked: Batch, progress: float) -> None:
        """Take a gradient step on each batch of a stack. `progress` is the run's finished share."""
        settings, ctx = self.settings, self.settings.context()
        decay = settings.learning_rate_decay * progress
        self.trainer.set_learning_rate(settings.learning_rate * (1 - decay))
        batches = [Batch(*fields) for fields in zip(*(to_device(x, ctx) for x in stacked))]

        with self._target_noise():
            targets = [self.targets(x.next_observations, x.rewards, x.discounts) for x in batches]
        with self._gradient_noise():
            for batch, target in zip(batches, targets):
                with mx.autograd.record():
                    loss = self.loss(batch.observations, batch.actions, target)
                loss.backward()
                self.trainer.step(settings.batch_size)

    # With exploration="paper", every call of a network draws anew, and its rows share the draw.

    def _target_noise(self) -> AbstractContextManager[None]:
        if self.settings.exploration == "noisy":
            return no_noise(self.targets)  # noise would inflate the maximum
        return fresh_noise(self.targets) if self.settings.noisy else nullcontext()

    def _gradient_noise(self) -> AbstractContextManager[None]:
        if self.settings.exploration == "noisy":
            # A draw for each row averages out of the gradient. Drawing costs more than an
            # update, so the batches of a round reuse the draws.
            return hold_noise(self.net, rows=self.settings.batch_size)
        return fresh_noise(self.net) if self.settings.noisy else nullcontext()


class Targets(HybridBlock):
    """The Bellman targets. With a `chooser` of the next action, those of double Q-learning."""

    def __init__(self, target: Network, chooser: Network | None) -> None:
        super().__init__()
        self.target, self.chooser = target, chooser

    def hybrid_forward(self, F: Any, next_observations: Any, rewards: Any, discounts: Any) -> Any:
        values = self.target(next_observations)
        if self.chooser is None:
            future = values.max(axis=1)
        else:
            future = values.pick(self.chooser(next_observations).argmax(axis=1))
        return rewards + discounts * future


class Loss(HybridBlock):
    def __init__(self, net: Network) -> None:
        super().__init__()
        self.net = net

    def hybrid_forward(self, F: Any, observations: Any, actions: Any, targets: Any) -> Any:
        return (self.net(observations).pick(actions) - targets).square()

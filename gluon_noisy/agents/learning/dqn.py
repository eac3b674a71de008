"""DQN and Dueling: the loop, and how it learns. `actors.py` has how it acts."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import HybridBlock

from ... import clone, fresh_noise, hold_noise, no_noise
from ..envs.playing import play
from ..networks import STATIC, Network, copy_weights, to_device, trainable
from ..settings import Settings
from .actors import ACTORS
from .adam import FusedAdam
from .replay import Batch, Replay
from .rewards import RewardScale
from .state import RunState


def learn(
    net: Network, env: Any, settings: Settings, state: RunState
) -> Generator[tuple[int, list[float]]]:
    """Train `net`. Yield the steps taken so far, and the returns of episodes that just ended.

    The first report comes before the first step, once `state` knows all that it must save.
    """
    start, total = state.steps_before, settings.steps
    # A resumed run warms up again, to refill the replay buffer. Few steps must still teach.
    settings = replace(settings, warmup_steps=min(settings.warmup_steps, (total - start) // 4))
    rng = np.random.default_rng(settings.seed)
    actor = ACTORS[settings.exploration](net, env, settings, rng)
    actor.steps = start
    learner = Learner(net, settings)
    replay = Replay(min(settings.replay_size, total), settings.return_steps, settings.discount)
    reward_scale = RewardScale(settings)
    state.keep("largest returns", reward_scale.peaks)
    state.keep("adam", *learner.adam.state)
    actor.keep_in(state)
    round_every = settings.update_every * settings.updates_per_round
    yield start, []

    with actor.holding_noise():
        experience = islice(play(env, actor.act, settings.seed, settings), total - start)
        for steps, step in enumerate(experience, start + 1):
            actor.observe(step)
            reward_scale.observe(step)
            replay.add(step, is_last=steps == total)
            is_due = steps % round_every == 0 or steps == total
            if is_due and steps - start >= settings.warmup_steps and replay:
                batches = replay.sample((settings.updates_per_round, settings.batch_size), rng)
                batches = batches._replace(rewards=reward_scale.scaled(batches.rewards))
                # Measured at the round's first step, or the last round's rate would be 0.
                progress = max(steps - round_every, 0) / total
                rate = settings.learning_rate * (1 - settings.learning_rate_decay * progress)
                learner.learn(batches, rate)
                actor.learn(rate)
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
        self.adam = FusedAdam(trainable(net), settings.batch_size)

    def learn(self, stacked: Batch, learning_rate: float) -> None:
        """Take a gradient step on each batch of a stack."""
        ctx = self.settings.context()
        targets = self._targets(stacked)
        batches = zip(
            to_device(stacked.observations, ctx), to_device(stacked.actions, ctx), targets
        )
        with self._gradient_noise():
            for batch in batches:
                with mx.autograd.record():
                    loss = self.loss(*batch)
                loss.backward()
                self.adam.step(learning_rate)

    # With exploration="paper", every call of a network draws anew, and its rows share the draw.

    def _targets(self, stacked: Batch) -> Iterable[mx.nd.NDArray]:
        fields = stacked.next_observations, stacked.rewards, stacked.discounts
        arrays = [to_device(x, self.settings.context()) for x in fields]
        if self.settings.exploration == "paper":
            with fresh_noise(self.targets):
                return [self.targets(*batch) for batch in zip(*arrays)]
        # Noise would inflate the maximum. Without it, one call serves the whole round.
        with no_noise(self.targets) if self.settings.noisy else nullcontext():
            targets = self.targets(*(x.reshape((-1, *x.shape[2:])) for x in arrays))
        return targets.reshape(stacked.rewards.shape)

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

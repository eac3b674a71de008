"""A3C: worker processes update shared weights, without locks. Noise replaces the entropy bonus."""

from __future__ import annotations

import math
import mmap
import time
from collections.abc import Generator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import HybridBlock

from ... import hold_noise
from ..envs.making import open_envs
from ..envs.playing import Step, play, seeded_globals
from ..networks import Network, to_device, trainable
from ..settings import Settings
from .adam import corrected_rate
from .rewards import RewardScale
from .state import RunState
from .workers import Workers

_MAX_GRADIENT_NORM = 0.5


def learn(
    net: Network, env: Any, settings: Settings, state: RunState
) -> Generator[tuple[int, list[float]]]:
    """Train `net`, and report as `dqn.learn` does."""
    shared = SharedModel(net, settings.learning_rate)
    reward_scale = RewardScale(settings)
    state.keep("largest returns", reward_scale.peaks)
    state.keep("adam", shared.updates, shared.mean, shared.square)
    steps = state.steps_before
    remaining = replace(settings, steps=settings.steps - steps)
    yield steps, []

    with closing(Workers()) as workers:
        for index in range(settings.workers):
            workers.start(partial(_work, net, shared, reward_scale, remaining, index))
        while steps < settings.steps:
            time.sleep(0.05)
            were_working = workers.are_working()
            reports = workers.receive()
            steps += sum(length for length, _ in reports)
            if not were_working and steps < settings.steps:
                raise RuntimeError("an A3C worker exited before it had taken its steps")
            shared.copy_to(net)
            yield steps, [total for _, total in reports if total is not None]


def _work(
    net: Network, shared: SharedModel, reward_scale: RewardScale, settings: Settings, index: int
) -> Generator[tuple[int, float | None]]:
    """One worker. For each rollout, yield its length, and its episode's return if that ended."""
    # Each needs a seed of its own, or all would repeat their parent's noise and episodes.
    seed = int(np.random.default_rng([settings.seed, index]).integers(2**31))
    steps, left_over = divmod(settings.steps, settings.workers)
    if index < left_over:
        steps += 1
    mx.random.seed(seed)
    with seeded_globals(seed), ExitStack() as stack:
        (env,) = open_envs(stack, settings, 1)
        yield from _rollouts(net, shared, reward_scale, env, replace(settings, seed=seed), steps)


def _rollouts(
    net: Network,
    shared: SharedModel,
    reward_scale: RewardScale,
    env: Any,
    settings: Settings,
    remaining: int,
) -> Generator[tuple[int, float | None]]:
    rng = np.random.default_rng(settings.seed)
    loss = Loss(net, 0 if settings.noisy else settings.entropy_bonus)
    loss.hybridize()
    policy = net.policy()

    def act(observation: np.ndarray) -> int:
        logits = policy(to_device(observation[None], mx.cpu())).asnumpy()[0]
        return int((logits + rng.gumbel(size=len(logits))).argmax())  # a draw from the softmax

    steps = play(env, act, int(rng.integers(2**31)), settings)
    while remaining:
        shared.copy_to(net)
        with hold_noise(net) if settings.noisy else nullcontext():
            rollout = []
            for step in islice(steps, min(settings.rollout_steps, remaining)):
                rollout.append(step)
                reward_scale.observe(step)
                if step.episode_return is not None:
                    break
            batch = rollout_batch(rollout, settings.discount)
            batch = batch._replace(rewards=reward_scale.scaled(batch.rewards))
            with mx.autograd.record():
                value = loss(*(to_device(x, mx.cpu()) for x in batch))
            value.backward()
        shared.apply_gradients(net)
        remaining -= len(rollout)
        yield len(rollout), rollout[-1].episode_return


class RolloutBatch(NamedTuple):
    observations: np.ndarray  # one more than there are steps
    actions: np.ndarray
    rewards: np.ndarray  # the discounted sum from each step to the rollout's end
    discounts: np.ndarray  # the weight of the last observation's value: 0 if it is terminal


def rollout_batch(rollout: list[Step], discount: float) -> RolloutBatch:
    rewards, discounts = np.empty((2, len(rollout)))
    reward, future_weight = 0.0, float(not rollout[-1].terminated)
    for i, step in reversed(list(enumerate(rollout))):
        reward, future_weight = step.reward + discount * reward, discount * future_weight
        rewards[i], discounts[i] = reward, future_weight
    observations = [*(step.observation for step in rollout), rollout[-1].next_observation]
    actions = [step.action for step in rollout]
    return RolloutBatch(np.stack(observations), np.array(actions), rewards, discounts)


class Loss(HybridBlock):
    def __init__(self, net: Network, entropy_bonus: float) -> None:
        super().__init__()
        self.net, self.entropy_bonus = net, entropy_bonus

    def hybrid_forward(
        self, F: Any, observations: Any, actions: Any, rewards: Any, discounts: Any
    ) -> Any:
        features = self.net.torso(observations)
        log_policy = self.net.scores(features).slice_axis(0, 0, -1).log_softmax()
        values = self.net.value(features).reshape(-1)
        last_value = F.BlockGrad(values.slice_axis(0, -1, None))
        returns = rewards + F.broadcast_mul(discounts, last_value)
        advantages = returns - values.slice_axis(0, 0, -1)
        policy_loss = -log_policy.pick(actions) * F.BlockGrad(advantages)
        entropy = -(log_policy.exp() * log_policy).sum(axis=1)
        return (policy_loss + 0.5 * advantages.square() - self.entropy_bonus * entropy).mean()


class SharedModel:
    """The weights and Adam's state in anonymous shared memory, which ends with its processes."""

    def __init__(self, net: Network, learning_rate: float) -> None:
        self.learning_rate = learning_rate
        initial = [p.data().asnumpy().ravel() for p in trainable(net)]
        self.splits = np.cumsum([len(x) for x in initial])
        memory = mmap.mmap(-1, 3 * 4 * int(self.splits[-1]))
        self.weights, self.mean, self.square = np.frombuffer(memory, np.float32).reshape(3, -1)
        self.updates = np.frombuffer(mmap.mmap(-1, 8), np.int64)
        self.weights[:] = np.concatenate(initial)

    def copy_to(self, net: Network) -> None:
        for parameter, values in zip(trainable(net), np.split(self.weights, self.splits)):
            to_device(values.reshape(parameter.shape), mx.cpu()).copyto(parameter.data())

    def apply_gradients(self, net: Network) -> None:
        gradient = np.concatenate([p.grad().asnumpy().ravel() for p in trainable(net)])
        gradient *= _MAX_GRADIENT_NORM / max(math.sqrt((gradient**2).sum()), _MAX_GRADIENT_NORM)
        self.updates += 1
        # Written as a blend, so that a race with another worker cannot make `square` negative.
        mean = self.mean[:] = 0.9 * self.mean + 0.1 * gradient
        square = self.square[:] = 0.999 * self.square + 0.001 * gradient**2
        rate = corrected_rate(self.learning_rate, int(self.updates[0]))
        self.weights -= rate * mean / (np.sqrt(square) + 1e-8)

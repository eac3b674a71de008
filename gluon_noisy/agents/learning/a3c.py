"""A3C: worker processes update shared weights, without locks. Noise replaces the entropy bonus."""

from __future__ import annotations

import math
import mmap
import multiprocessing
import signal
import time
import traceback
from collections.abc import Generator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import HybridBlock

from ... import hold_noise
from ..envs.environments import NotFinite, Step, open_envs, play
from ..networks import Network, to_device, trainable
from ..settings import Settings
from .rewards import RewardScale
from .state import RunState

_MAX_GRADIENT_NORM = 0.5


def learn(
    net: Network, env: Any, settings: Settings, state: RunState
) -> Generator[tuple[int, list[float]]]:
    """Train `net`. Yield the steps taken so far, and the returns of episodes that just ended."""
    shared = SharedModel(net, settings.learning_rate)
    reward_scale = RewardScale(settings)
    state.keep("largest return", reward_scale.largest_sum)
    state.keep("adam", shared.updates, shared.mean, shared.square)
    steps = state.steps_before
    remaining = replace(settings, steps=settings.steps - steps)
    # Forked workers inherit the memory, and any environments that the caller registered.
    processes = multiprocessing.get_context("fork")
    workers: dict[Connection, Any] = {}
    mx.nd.waitall()  # forking stops MXNet's engine, which must have nothing left to do
    try:
        for index in range(settings.workers):
            receiver, sender = processes.Pipe(duplex=False)
            arguments = (net, shared, reward_scale, remaining, index, sender, [*workers, receiver])
            worker = processes.Process(target=_work, args=arguments, daemon=True)
            worker.start()
            workers[receiver] = worker
            sender.close()
        while steps < settings.steps:
            time.sleep(0.05)
            working = any(worker.is_alive() for worker in workers.values())
            reports = [report for item in workers.items() for report in _receive(*item)]
            steps += sum(length for length, _ in reports)
            if not working and steps < settings.steps:
                raise RuntimeError("an A3C worker exited before it had taken its steps")
            shared.copy_to(net)
            yield steps, [total for _, total in reports if total is not None]
    finally:
        for receiver, worker in workers.items():
            worker.kill()
            worker.join()
            receiver.close()


def _receive(receiver: Connection, worker: Any) -> list[tuple[int, float | None]]:
    reports = []
    try:
        while receiver.poll():
            report = receiver.recv()
            if isinstance(report, Exception):
                raise report
            reports.append(report)
    except EOFError:
        worker.join()
        if worker.exitcode:
            raise RuntimeError(f"an A3C worker died with exit code {worker.exitcode}") from None
    return reports


def _work(
    net: Network,
    shared: SharedModel,
    reward_scale: RewardScale,
    settings: Settings,
    index: int,
    sender: Connection,
    receivers: list[Connection],
) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)  # the parent decides when to stop
    for receiver in receivers:
        receiver.close()  # so that sending fails, and ends this worker, if the parent is killed
    try:
        with ExitStack() as stack:
            (env,) = open_envs(stack, settings, 1)
            for report in _rollouts(net, shared, reward_scale, env, settings, index):
                sender.send(report)
    except BrokenPipeError:
        raise SystemExit(1) from None
    except NotFinite as error:
        sender.send(error)
    except BaseException:
        sender.send(RuntimeError(f"an A3C worker failed:\n{traceback.format_exc()}"))


def _rollouts(
    net: Network,
    shared: SharedModel,
    reward_scale: RewardScale,
    env: Any,
    settings: Settings,
    index: int,
) -> Generator[tuple[int, float | None]]:
    rng = np.random.default_rng([settings.seed, index])
    mx.random.seed(int(rng.integers(2**31)))  # or every worker would repeat its parent's noise
    loss = Loss(net, 0 if settings.noisy else settings.entropy_bonus)
    loss.hybridize()
    policy = net.policy()

    def act(observation: np.ndarray) -> int:
        logits = policy(to_device(observation[None], mx.cpu())).asnumpy()[0]
        return int((logits + rng.gumbel(size=len(logits))).argmax())  # a draw from the softmax

    steps = play(env, act, int(rng.integers(2**31)), settings)
    remaining = len(range(index, settings.steps, settings.workers))
    while remaining:
        shared.copy_to(net)
        with hold_noise(net) if settings.noisy else nullcontext():
            rollout = []
            for _, step in zip(range(min(settings.rollout_steps, remaining)), steps):
                rollout.append(step)
                reward_scale.observe(step)
                if step.episode_return is not None:
                    break
            batch = rollout_batch(rollout, settings.discount, reward_scale.value)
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


def rollout_batch(rollout: list[Step], discount: float, reward_scale: float) -> RolloutBatch:
    rewards, discounts = np.empty((2, len(rollout)))
    reward, future_weight = 0.0, float(not rollout[-1].terminated)
    for i, step in reversed(list(enumerate(rollout))):
        reward, future_weight = step.reward + discount * reward, discount * future_weight
        rewards[i], discounts[i] = reward * reward_scale, future_weight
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
        count = int(self.updates[0])
        # Written as a blend, so that a race with another worker cannot make `square` negative.
        mean = self.mean[:] = 0.9 * self.mean + 0.1 * gradient
        square = self.square[:] = 0.999 * self.square + 0.001 * gradient**2
        rate = self.learning_rate * math.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        self.weights -= rate * mean / (np.sqrt(square) + 1e-8)

"""How DQN and Dueling act while they train: with noise, ε-greedily, or led by an explorer."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mxnet as mx
import numpy as np

from ... import hold_noise, resample_noise
from ..envs.playing import Step
from ..networks import Network, to_device
from ..settings import Settings
from . import explorer
from .replay import Batch, Replay
from .state import RunState


class Actor:
    """Keeps one way of exploring for a span of steps, which never outlasts the episode."""

    def __init__(
        self, net: Network, env: Any, settings: Settings, rng: np.random.Generator
    ) -> None:
        self.net, self.settings, self.rng = net, settings, rng
        self.ctx, self.actions = settings.context(), int(env.action_space.n)
        self.steps = 0
        self.span_left = 0.0
        # Two views of one memory: copying each observation would cost as much as a forward pass.
        # Such an array can deadlock a fork if it is freed while in use, so every pass is awaited.
        self.observations = np.zeros((1, *env.coding.shape), np.float32)
        self.input = mx.nd.from_numpy(self.observations.view())

    def holding_noise(self) -> AbstractContextManager[None]:
        """It acts inside this block."""
        return nullcontext()

    def keep_in(self, state: RunState) -> None:
        """Only an explorer has anything of its own to save, or to learn."""

    def learn(self, learning_rate: float) -> None:
        pass

    def observe(self, step: Step) -> None:
        self.steps += 1
        self.span_left = self.span_left - 1 if step.episode_return is None else 0

    def random_span(self) -> int:
        """Mostly short, but heavy-tailed: no one length suits every task."""
        return int(self.settings.shortest_span / (1 - self.rng.random()))

    def random_action(self) -> int:
        return int(self.rng.integers(self.actions))

    def greedy_action(self, observation: np.ndarray) -> int:
        return int(self.net(self.as_input(observation)).asnumpy().argmax())

    def as_input(self, observation: np.ndarray) -> mx.nd.NDArray:
        self.observations[0] = observation
        return self.input.as_in_context(self.ctx)


class NoisyActor(Actor):
    """Acts greedily under a draw of the noise."""

    def holding_noise(self) -> AbstractContextManager[None]:
        return hold_noise(self.net)

    def act(self, observation: np.ndarray) -> int:
        if self.settings.exploration == "noisy" and self.steps < self.settings.warmup_steps:
            return self.random_action()
        if self.span_left <= 0:
            resample_noise(self.net)
            self.span_left = self._draw_lasts()
        return self.greedy_action(observation)

    def _draw_lasts(self) -> float:
        if self.settings.noise_per == "span":
            return self.random_span()
        return 1 if self.settings.noise_per == "action" else math.inf


class EpsilonGreedyActor(Actor):
    """With chance ε, takes a random action: once, or for a span with `repeat_random_actions`."""

    def act(self, observation: np.ndarray) -> int:
        if self.span_left <= 0 and self.rng.random() < epsilon(self.steps, self.settings):
            self.action = self.random_action()
            self.span_left = self.random_span() if self.settings.repeat_random_actions else 1
        return self.action if self.span_left > 0 else self.greedy_action(observation)


class DeepActor(Actor):
    """For each span, it follows the explorer or the greedy policy: at first always the explorer."""

    EXPLORING_SHARE = 2 / 3  # of the run, over which the explorer's chance falls to 0

    def __init__(
        self, net: Network, env: Any, settings: Settings, rng: np.random.Generator
    ) -> None:
        super().__init__(net, env, settings, rng)
        self.explorer = explorer.Explorer(
            net.torso.features, self.actions, settings.batch_size, self.ctx
        )
        self.replay = Replay(min(settings.replay_size, settings.steps), 1, explorer.DISCOUNT)
        self.is_exploring = False

    def keep_in(self, state: RunState) -> None:
        state.watch_noise(self.explorer.net, prefix="explorer.")
        state.keep("explorer", *self.explorer.state())

    def act(self, observation: np.ndarray) -> int:
        if self.span_left <= 0:
            self.span_left = self.random_span()
            self.is_exploring = self.rng.random() < self._chance_to_explore()
        if self.is_exploring:
            return self.explorer.act(self.net.torso(self.as_input(observation)))
        return self.greedy_action(observation)

    def observe(self, step: Step) -> None:
        super().observe(step)
        if self._chance_to_explore() > 0:
            self.replay.add(step)

    def learn(self, learning_rate: float) -> None:
        if self._chance_to_explore() > 0:
            shape = self.settings.updates_per_round, self.settings.batch_size
            stacked = self.replay.sample(shape, self.rng)
            stacked = Batch(
                self._features(stacked.observations),
                to_device(stacked.actions, self.ctx),
                stacked.rewards,  # which the explorer never reads
                to_device(stacked.discounts, self.ctx),
                self._features(stacked.next_observations),
            )
            self.explorer.learn([Batch(*fields) for fields in zip(*stacked)], learning_rate)

    def _chance_to_explore(self) -> float:
        return 1 - self.steps / (self.EXPLORING_SHARE * self.settings.steps)

    def _features(self, stacked: np.ndarray) -> mx.nd.NDArray:
        rows = to_device(stacked.reshape(-1, *stacked.shape[2:]), self.ctx)
        return self.net.torso(rows).reshape((*stacked.shape[:2], -1))


ACTORS: dict[str, Any] = {
    "noisy": NoisyActor,
    "paper": NoisyActor,
    "classic": EpsilonGreedyActor,
    "deep": DeepActor,
}


def epsilon(steps: int, settings: Settings) -> float:
    progress = steps / max(settings.epsilon_decay_share * settings.steps, 1)
    return max(settings.final_epsilon, 1 - progress * (1 - settings.final_epsilon))

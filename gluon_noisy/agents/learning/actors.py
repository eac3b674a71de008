"""How DQN and Dueling act while they train: with noise, or ε-greedily."""

from __future__ import annotations

import math
from typing import Any

import mxnet as mx
import numpy as np

from ... import resample_noise
from ..envs.playing import Step
from ..networks import Network
from ..settings import Settings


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

    def observe(self, step: Step) -> None:
        self.steps += 1
        self.span_left = self.span_left - 1 if step.episode_return is None else 0

    def random_span(self) -> int:
        """Mostly short, but heavy-tailed: no one length suits every task."""
        return int(self.settings.shortest_span / (1 - self.rng.random()))

    def random_action(self) -> int:
        return int(self.rng.integers(self.actions))

    def greedy_action(self, observation: np.ndarray) -> int:
        self.observations[0] = observation
        return int(self.net(self.input.as_in_context(self.ctx)).asnumpy().argmax())


class NoisyActor(Actor):
    """Acts greedily under a draw of the noise, which the caller holds with `hold_noise`."""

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


def epsilon(steps: int, settings: Settings) -> float:
    progress = steps / max(settings.epsilon_decay_share * settings.steps, 1)
    return max(settings.final_epsilon, 1 - progress * (1 - settings.final_epsilon))

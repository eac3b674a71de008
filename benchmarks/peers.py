"""The PyTorch side of the comparison. It runs in the peers' own environment."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import pfrl
import torch
from tianshou.utils.net.discrete import NoisyLinear as TianshouLinear
from torchrl.modules import NoisyLinear as TorchRLLinear
from worker import DQN, Case, Work, serve


def prepare(name: str, case: Case) -> Work:
    if case.work == "dqn":
        return dqn_step()
    if name == "PFRL":  # it draws inside every forward call
        layer = pfrl.nn.FactorizedNoisyLinear(torch.nn.Linear(case.inputs, case.outputs))
        resample = None
    elif name == "Tianshou":
        layer = TianshouLinear(case.inputs, case.outputs)
        resample = layer.sample
    else:
        layer = TorchRLLinear(case.inputs, case.outputs, use_exploration_type=False)
        resample = layer.reset_noise
    if case.work.startswith("resample"):
        return resample
    dtype = getattr(torch, case.dtype)
    layer.to(dtype)
    x = torch.randn(*case.batch_shape, case.inputs, dtype=dtype, requires_grad=case.work == "train")
    upstream = torch.ones(*case.batch_shape, case.outputs, dtype=dtype)

    def forward() -> Any:
        if resample and case.noise == "fresh":
            resample()
        return layer(x)

    def act() -> None:
        with torch.no_grad():
            forward()

    def train() -> None:
        layer.zero_grad()
        x.grad = None
        forward().backward(upstream)

    return train if case.work == "train" else act


def dqn_step() -> Work:
    width, nn = DQN["hidden_units"], torch.nn
    layers = nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
    net = nn.Sequential(*layers, pfrl.q_functions.DiscreteActionValueHead())
    pfrl.nn.to_factorized_noisy(net, sigma_scale=0.5)
    agent = pfrl.agents.DQN(
        net,
        torch.optim.Adam(net.parameters()),
        pfrl.replay_buffers.ReplayBuffer(100_000),
        gamma=0.99,
        explorer=pfrl.explorers.Greedy(),
        replay_start_size=DQN["warmup_steps"],
        minibatch_size=DQN["batch_size"],
        update_interval=1,
        target_update_interval=DQN["target_every"],
    )
    env = gym.make("CartPole-v1")
    observation, _ = env.reset(seed=0)

    def step() -> None:
        nonlocal observation
        observation, reward, terminated, truncated, _ = env.step(agent.act(observation))
        agent.observe(observation, reward, terminated, truncated)
        if terminated or truncated:
            observation, _ = env.reset()

    return step


if __name__ == "__main__":
    serve(prepare)

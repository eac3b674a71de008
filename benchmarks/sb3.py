"""One run of Stable-Baselines3's DQN, in the peers' environment. Prints its result as JSON.

Usage: sb3.py ENV_ID SEED [OPTIONS], where OPTIONS is JSON that replaces RL Zoo's settings.
"""

import copy
import json
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback

NAMES = (
    "steps learning_rate batch_size buffer_size learning_starts gamma target_update_interval "
    "train_freq gradient_steps exploration_fraction exploration_final_eps"
)
ZOO = {
    "CartPole-v1": (50_000, 2.3e-3, 64, 100_000, 1000, 0.99, 10, 256, 128, 0.16, 0.04),
    "Acrobot-v1": (100_000, 6.3e-4, 128, 50_000, 0, 0.99, 250, 4, 4, 0.12, 0.1),
    "MountainCar-v0": (120_000, 4e-3, 128, 10_000, 1000, 0.98, 600, 16, 8, 0.2, 0.07),
    "LunarLander-v3": (100_000, 6.3e-4, 128, 50_000, 0, 0.99, 250, 4, 4, 0.12, 0.1),
}


class Snapshots(BaseCallback):
    """Keeps 20 networks, so that the best can be picked as ours is, but off the clock."""

    def __init__(self, steps):
        super().__init__()
        self.every, self.networks = steps // 20, []

    def _on_step(self):
        if self.num_timesteps % self.every == 0:
            self.networks.append(copy.deepcopy(self.model.q_net))
        return True


@torch.no_grad()
def mean_return(network, env_id, episodes, seed):
    envs = gym.make_vec(env_id, episodes, "sync")
    observations, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        actions = network(torch.as_tensor(observations)).argmax(1).numpy()
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        returns += rewards * running
        running &= ~(terminated | truncated)
    return returns.mean()


def run(env_id, seed, options):
    options = options or dict(zip(NAMES.split(), ZOO[env_id]))
    steps, units = options.pop("steps"), options.pop("hidden_units", 256)
    activation = getattr(torch.nn, options.pop("activation", "ReLU"))
    shape = {"net_arch": [units, units], "activation_fn": activation}
    model = DQN("MlpPolicy", env_id, policy_kwargs=shape, seed=seed, device="cpu", **options)
    snapshots = Snapshots(steps)
    start = time.monotonic()
    model.learn(steps, snapshots)
    seconds = time.monotonic() - start
    best = max(reversed(snapshots.networks), key=lambda x: mean_return(x, env_id, 10, 1000))
    return {"seconds": seconds, "policy_return": mean_return(best, env_id, 100, 2000)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    env_id, seed, *options = sys.argv[1:]
    print(json.dumps(run(env_id, int(seed), options and json.loads(*options))))

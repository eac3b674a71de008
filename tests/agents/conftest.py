"""Small environments whose right answers are known."""

import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Toy(gym.Env):
    """Pays 1 for the action `best`, whatever it shows. `fault` strikes at the 30th step."""

    def __init__(self, observations=None, actions=None, best=1, terminal=False, fault=None):
        self.observation_space = observations or spaces.Discrete(1)
        self.action_space = actions or spaces.Discrete(2)
        self.best, self.terminal, self.fault, self.steps = best, terminal, fault, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        if self.steps == 30 and self.fault == "raise":
            raise ZeroDivisionError("the simulator broke")
        if self.steps == 30 and self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.steps == 30 and self.fault == "exit":
            os._exit(0)
        reward = float(np.array_equal(action, self.best))
        return self.observation_space.sample(), reward, self.terminal, False, {}


class Guess(gym.Env):
    """Shows one of three states at random, and pays `prize` for naming it."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def __init__(self, prize):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.integers(3)
        return self.state, {}

    def step(self, action):
        reward = self.prize * (action == self.state)
        return self.reset()[0], reward, False, False, {}


PRIZES = {"Tiny": 1e-4, "Huge": 1e4, "Broken": float("nan")}
for name, prize in PRIZES.items():
    gym.register(f"toy/Guess{name}-v0", Guess, max_episode_steps=10, kwargs={"prize": prize})

TOYS = {
    "Timed": {},
    "Terminal": {"terminal": True},
    "Raises": {"fault": "raise"},
    "Killed": {"fault": "kill"},
    "Exits": {"fault": "exit"},
    "Offset": {"actions": spaces.Discrete(3, start=-1), "best": -1},
    "MultiDiscrete": {"actions": spaces.MultiDiscrete([2, 3], start=[0, 1]), "best": [1, 3]},
    "MultiBinary": {"actions": spaces.MultiBinary(2), "best": [1, 0]},
    "Dict": {"observations": spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2, 2)))},
    "Pixels": {"observations": spaces.Box(0, 255, (6, 5, 3), np.uint8)},
    "Sequence": {"observations": spaces.Sequence(spaces.Discrete(2))},
}
for name, options in TOYS.items():
    gym.register(f"toy/{name}-v0", Toy, max_episode_steps=4, kwargs=options)
gym.register("toy/Endless-v0", Toy)

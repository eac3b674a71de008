"""Environments that behave like real simulators. The command imports this in its own process."""

import multiprocessing
import os
import subprocess
import time
from pathlib import Path

import gymnasium as gym


class Simulator(gym.Env):
    """It runs a child program and a forked helper, and starts both again at each reset.

    Unless it `closes`, an A3C worker's instance leaves them running. If the file `stuck` exists,
    a step notes that it has begun, and then takes an hour.
    """

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, closes=True):
        self.home, self.closes, self.program, self.helper = (
            Path(__file__).parent,
            closes,
            None,
            None,
        )
        os.chdir("/")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stop_children()
        subprocess.run(["true"], check=True)
        helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[3600])
        helper.start()
        self.helper = helper
        self.program = subprocess.Popen(["sleep", "3600"])
        return 0, {}

    def step(self, action):
        if (self.home / "stuck").exists():
            (self.home / "is stuck").touch()
            time.sleep(3600)
        return 0, float(action), False, False, {}

    def stop_children(self):
        if self.helper:
            self.helper.terminate()
            self.helper.join()
        if self.program:
            self.program.terminate()
            self.program.wait()

    def close(self):
        if self.closes or not multiprocessing.parent_process():
            self.stop_children()


gym.register("Simulator-v0", Simulator, max_episode_steps=33)

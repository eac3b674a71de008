"""Small environments whose right answers are known."""

import os
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from matplotlib.figure import Figure

from gluon_noisy.agents import train
from gluon_noisy.agents.run.folder import RunFolder
from gluon_noisy.agents.run.recorder import Recorder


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


class Faulty(Toy):
    """Gives `value` as its reward or in its observation, at its step number `at`."""

    def __init__(self, where, value, at):
        super().__init__(spaces.Box(0, 1, (2,), np.float64))
        self.where, self.value, self.at = where, float(value), at

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.steps == self.at and self.where == "reward":
            reward = self.value
        elif self.steps == self.at:
            observation[1] = self.value
        return observation, reward, *rest


class Single(Toy):
    """A simulator of which one instance may be open. It notes the length of each episode."""

    is_open, lengths = False, None

    def __init__(self):
        assert not Single.is_open
        Single.is_open = True
        super().__init__()

    def reset(self, **options):
        Single.lengths.append(0)
        return super().reset(**options)

    def step(self, action):
        Single.lengths[-1] += 1
        return super().step(action)

    def close(self):
        Single.is_open = False


@pytest.fixture
def episode_lengths():
    Single.lengths = []
    return Single.lengths


@pytest.fixture
def register():
    """Registers a Toy under a new id, for one test."""

    def register(entry_point=Toy, **options):
        gym.register("toy/Own-v0", entry_point, max_episode_steps=4, kwargs=options)
        return "toy/Own-v0"

    yield register
    gym.registry.pop("toy/Own-v0", None)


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
    "Tuple": {
        "actions": spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=1)]),
        "best": (1, 2),
    },
    "Dict": {"observations": spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2, 2)))},
    "Pixels": {"observations": spaces.Box(0, 255, (6, 5, 3), np.uint8)},
    "Sequence": {"observations": spaces.Sequence(spaces.Discrete(2))},
}
for name, options in TOYS.items():
    gym.register(f"toy/{name}-v0", Toy, max_episode_steps=4, kwargs=options)
gym.register("toy/Endless-v0", Toy)
gym.register("toy/Faulty-v0", Faulty, max_episode_steps=4, disable_env_checker=True)
gym.register("toy/Single-v0", Single, max_episode_steps=7)


class Reached(Exception):
    pass


@pytest.fixture
def reaches(tmp_path, monkeypatch):
    """`reaches(goal, env_id, ...)` trains, and stops as soon as an evaluation is that good."""
    evaluate = Recorder.evaluate

    def reaches(goal, env_id, **options):
        def evaluate_or_stop(self):
            score = evaluate(self)
            if score >= goal:
                raise Reached
            return score

        monkeypatch.setattr(Recorder, "evaluate", evaluate_or_stop)
        try:
            train(env_id, out=tmp_path, progress=False, **options)
        except Reached:
            return True
        return False

    return reaches


@pytest.fixture(autouse=True)
def blank_curves(monkeypatch):
    """Rendering curves.png takes as long as a short run. test_stops.py checks the real picture."""
    save, blank = RunFolder.save_figure, Figure(figsize=(1, 1))
    monkeypatch.setattr(RunFolder, "save_figure", lambda folder, _: save(folder, blank))


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A shell starts a background job with SIGINT ignored, and a run would respect that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)

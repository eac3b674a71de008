import json
import shutil

import gymnasium as gym
import mxnet as mx
import numpy as np
import pytest
from gymnasium import spaces

from gluon_noisy.agents import evaluate, load_policy, train
from gluon_noisy.agents.run.evaluation import new_seeds
from gluon_noisy.agents.run.space_records import rebuild, record

from helpers import FORMAT_1, QUICK, imported

SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3]], np.int32, start=[[0, 5]]),
    spaces.MultiBinary((2, 2)),
    spaces.Box(np.float32([-np.inf, 0.1]), np.float32([np.inf, 2])),
    spaces.Box(-np.inf, np.inf, (), np.float64),
    spaces.Box(0, 255, (4, 5, 3), np.uint8),
    spaces.Box(0, 1, (3, 3, 2), bool),
    spaces.Text(3, charset="cab"),
    spaces.Dict([("z", spaces.Discrete(2)), (1, spaces.Tuple([spaces.Box(0, 9, (2,), int)]))]),
    spaces.Dict([((1, ("a", 2)), spaces.Discrete(2)), (np.int64(3), spaces.Discrete(3))]),
    spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (3,))]),
]


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_a_space_comes_back_from_strict_json(space):
    twin = rebuild(json.loads(json.dumps(record(space), allow_nan=False)))
    assert twin == space
    space.seed(0)
    sample = space.sample()
    assert spaces.flatten(twin, sample).tolist() == spaces.flatten(space, sample).tolist()


class Copy(gym.Env):
    """Shows -1, 0 or 1, and pays for the action that `answer` makes of it."""

    observation_space = spaces.Discrete(3, start=-1)

    def __init__(self, actions, answer):
        self.action_space, self.answer = actions, answer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(-1, 2))
        return self.shown, {}

    def step(self, action):
        reward = float(np.array_equal(action, self.answer(self.shown)))
        return self.reset()[0], reward, True, False, {}


@pytest.mark.parametrize(
    ("actions", "answer"),
    [
        (spaces.Discrete(3, start=-1), lambda x: -x),
        (spaces.MultiDiscrete([2, 2], start=[0, 7]), lambda x: [int(x > 0), 7 + abs(x)]),
    ],
)
def test_a_loaded_policy_speaks_the_environments_language(actions, answer, register, tmp_path):
    train(register(Copy, actions=actions, answer=answer), out=tmp_path, **QUICK)
    del gym.registry["toy/Own-v0"]
    policy = load_policy(tmp_path)
    for shown in (-1, 0, np.int64(1)):
        assert actions.contains(policy(shown))
        assert np.array_equal(policy(shown), answer(shown))
    for bad in (-2, 2, 0.5, [0, 1, 0]):
        with pytest.raises(ValueError, match=r"is not of Discrete\(3, start=-1\)"):
            policy(bad)


def test_a_format_1_policy_plays_the_episode_that_evaluate_does(tmp_path):
    policy, env = load_policy(shutil.copytree(FORMAT_1, tmp_path / "run")), gym.make("CartPole-v1")
    observation, steps, over = env.reset(seed=int(new_seeds(0, 1)[0]))[0], 0, False
    while not over:
        observation, _, over, _, _ = env.step(policy(observation.tolist()))
        steps += 1
    assert [steps] == evaluate(FORMAT_1, 1)["off"]
    for bad in ([0.0], [[0.0] * 4] * 2, [np.nan] * 4):
        with pytest.raises(ValueError, match="is not of Box"):
            policy(bad)


@pytest.mark.parametrize(
    ("env_id", "right", "wrong"),
    [
        ("FrozenLake-v1", (2, 16), [(2, 1), (2,), (16,), (2, 15)]),
        ("toy/Pixels-v0", (2, 6, 5, 3), [(2, 6, 5, 1), (2, 3, 6, 5), (6, 5, 3)]),
    ],
)
def test_the_exported_graph_refuses_the_wrong_shape(env_id, right, wrong, tmp_path):
    train(env_id, out=tmp_path, **{**QUICK, "steps": 5})
    graph = imported([str(tmp_path / f"policy-{x}") for x in ("symbol.json", "0000.params")])
    assert len(graph(mx.nd.ones(right)).asnumpy()) == 2
    for shape in wrong:
        with pytest.raises(mx.MXNetError, match="observation_shape"):
            graph(mx.nd.ones(shape)).asnumpy()

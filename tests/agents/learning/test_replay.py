import numpy as np

from gluon_noisy.agents.envs.playing import Step
from gluon_noisy.agents.learning.replay import Replay


def episode(rewards, terminated):
    for i, reward in enumerate(rewards):
        last = i == len(rewards) - 1
        before, after = np.array([[i], [i + 1]], np.uint8)
        yield Step(before, i, reward, after, last and terminated, sum(rewards) if last else None)


def transitions(replay):
    x = replay.sample((200,), np.random.default_rng(0))
    assert x.observations.dtype == x.next_observations.dtype == np.uint8
    ends = x.observations[:, 0], x.next_observations[:, 0]
    return set(zip(*ends, x.actions, x.rewards, x.discounts))


def test_multi_step_returns_stop_at_the_end_of_an_episode():
    replay = Replay(10, return_steps=2, discount=0.5)
    for step in [*episode([1, 2, 4], terminated=True), *episode([8], terminated=False)]:
        replay.add(step)
    assert transitions(replay) == {
        (0, 2, 0, 1 + 2 / 2, 1 / 4),
        (1, 3, 1, 2 + 4 / 2, 0),
        (2, 3, 2, 4, 0),
        (0, 1, 0, 8, 1 / 2),  # a time limit keeps the future
    }


def test_the_oldest_transitions_go_first():
    replay = Replay(2, return_steps=1, discount=1)
    for step in episode([1, 2, 3], terminated=True):
        replay.add(step)
    assert transitions(replay) == {(1, 2, 1, 2, 1), (2, 3, 2, 3, 0)}


def test_the_last_step_of_a_run_leaves_nothing_pending():
    replay, steps = Replay(9, return_steps=5, discount=1), episode([1, 2, 4], terminated=True)
    replay.add(next(steps))
    replay.add(next(steps), is_last=True)
    assert transitions(replay) == {(0, 2, 0, 3, 1), (1, 2, 1, 2, 1)}

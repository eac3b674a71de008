import multiprocessing
from itertools import count

import gymnasium as gym
import numpy as np
import pytest

from gluon_noisy.agents import load_policy, train
from gluon_noisy.agents.envs.playing import Step
from gluon_noisy.agents.learning.rewards import RewardScale
from gluon_noisy.agents.settings import Settings


def paid(reward, last=False):
    return Step(None, 0, reward, None, last, 0.0 if last else None)


def factor(scale):
    return scale.scaled(np.array(1e-9)) * 1e9


def scale_after(peaks, **options):
    scale = RewardScale(Settings("", **options))
    for peak in peaks:
        scale.observe(paid(peak, last=True))
    return scale


@pytest.mark.parametrize(
    ("reward_scale", "expected"), [(None, [5, 5 / 4, 5 / 6, 5 / 6, 5 / 6, 5 / 7]), (0.3, [0.3] * 6)]
)
def test_the_scale_follows_the_largest_discounted_sum_unless_given(reward_scale, expected):
    scale, seen = scale_after([], discount=0.5, reward_scale=reward_scale, largest_value=5), []
    for step in [paid(0), paid(4), paid(4, last=True), paid(5), paid(0, last=True), paid(-7)]:
        scale.observe(step)
        seen.append(factor(scale))
    assert seen == pytest.approx(expected)


@pytest.mark.parametrize(
    ("peaks", "usual"),
    [
        ([-1e4, 20], 20),
        ([20, 30, -1e4, 1e9, 25, -1e4, -500, 10], 30),
        ([0, 0, 1e4, 0], 1e4),  # a prize among zeros is no outlier
        ([1] * 9 + [1e4] * 5, 1e4),  # nor is one that keeps coming
    ],
)
def test_a_few_outliers_do_not_set_the_scale_and_are_clipped(peaks, usual):
    scaled = scale_after(peaks).scaled(np.array([usual, -1e12, 1e12]))
    assert scaled == pytest.approx([10, -10, 30])
    assert scale_after(peaks, reward_scale=2).scaled(np.array(1e12)) == 2e12


def test_deep_exploration_takes_a_rare_prize_at_its_worth_but_not_a_rare_penalty():
    assert factor(scale_after([1, 1, 1e4], exploration="deep")) == pytest.approx(3 / 1e4)
    assert factor(scale_after([-1, -1, -1e4], exploration="deep")) == pytest.approx(10)


@pytest.mark.parametrize(
    ("rewards", "terminated", "discount", "peak"),
    [
        ([0, 2, 2], False, 0.9, 20),  # 2 / (1 − 0.9)
        ([0, 2, 2], True, 0.9, 3.8),
        ([0, 0, 2], False, 0.9, 2),  # a score that is paid once, at the end
        ([0, 1, 2], False, 0.9, 2.9),
        ([2], False, 0.9, 2),
        ([0, 2, 2], False, 1, 4),
    ],
)
def test_deep_exploration_values_a_steady_prize_beyond_the_time_limit(
    rewards, terminated, discount, peak
):
    scale = scale_after([], exploration="deep", discount=discount)
    last = paid(rewards[-1], last=True)._replace(terminated=terminated)
    for step in [*map(paid, rewards[:-1]), last] * 2:
        scale.observe(step)
    assert factor(scale) == pytest.approx(3 / peak)


def test_an_endless_episode_recovers_from_an_outlier():
    scale = RewardScale(Settings(""))
    for step in range(1000):
        scale.observe(paid(-1e6 if step == 10 else 1))
    assert factor(scale) == pytest.approx(10 / 100, rel=0.01)


def test_forked_workers_share_the_scale():
    scale = RewardScale(Settings(""))
    worker = multiprocessing.get_context("fork").Process(
        target=scale.observe, args=[paid(50, True)]
    )
    worker.start()
    worker.join()
    assert factor(scale) == pytest.approx(10 / 50)


class Mishaps(gym.Wrapper):
    """Pays `reward` whenever `counter` is one of `steps`."""

    def __init__(self, env, reward, steps, counter):
        super().__init__(env)
        self.mishap, self.mishap_steps, self.counter = reward, steps, counter

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return (
            observation,
            self.mishap if next(self.counter) in self.mishap_steps else reward,
            *rest,
        )


@pytest.mark.parametrize(
    ("agent", "task", "steps", "mishaps", "good"),
    [
        ("dqn", "CartPole-v1", 8000, (1005, 1300, 1900), 200),
        ("a3c", "toy/GuessTiny-v0", 3000, (3, 50, 400), 9e-4),
    ],
)
def test_huge_penalties_do_not_spoil_a_run(agent, task, steps, mishaps, good, register, reaches):
    counter = count()
    env_id = register(lambda: Mishaps(gym.make(task).unwrapped, -1e4, mishaps, counter))
    options = {"env_options": {"max_episode_steps": gym.spec(task).max_episode_steps}}
    assert reaches(
        good, env_id, agent=agent, steps=steps, evaluate_every=1000, workers=1, **options
    )


class Lottery(gym.Env):
    """Action 0 pays 1. Action 1 pays 1,000, one time in 50."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1000.0 * (self.np_random.random() < 0.02) if action else 1.0, True, False, {}


def test_a_rare_large_prize_is_learned(register, tmp_path):
    options = {"steps": 3000, "evaluate_every": 3000, "progress": False}
    train(register(Lottery), out=tmp_path, **options)
    assert load_policy(tmp_path)(0) == 1


# A3C clips its gradients, so it would learn from huge rewards even without a scale.
@pytest.mark.parametrize(
    ("agent", "size", "prize"), [("dqn", "Tiny", 1e-4), ("dqn", "Huge", 1e4), ("a3c", "Tiny", 1e-4)]
)
def test_rewards_of_any_size_learn_with_no_setting(agent, size, prize, reaches):
    options = {"agent": agent, "steps": 3000, "evaluate_every": 1000, "workers": 1}
    assert reaches(9.99 * prize, f"toy/Guess{size}-v0", **options)


@pytest.mark.parametrize("agent", ["dqn", "a3c"])
def test_a_given_scale_is_obeyed(agent, tmp_path):
    def weights(size):
        options = {"agent": agent, "steps": 100, "warmup_steps": 0, "workers": 1, "progress": False}
        train(f"toy/Guess{size}-v0", out=tmp_path / size, reward_scale=0, **options)
        return (tmp_path / size / "checkpoint.params").read_bytes()

    assert weights("Tiny") == weights("Huge")


@pytest.mark.filterwarnings("ignore:.*The reward is a NaN")
def test_a_reward_that_is_no_number_is_named(tmp_path):
    with pytest.raises(ValueError, match="toy/GuessBroken-v0 gave a reward of nan"):
        train("toy/GuessBroken-v0", out=tmp_path, progress=False)

import multiprocessing

import pytest

from gluon_noisy.agents import train
from gluon_noisy.agents.envs.environments import Step
from gluon_noisy.agents.learning.rewards import RewardScale
from gluon_noisy.agents.settings import Settings


def paid(reward, last=False):
    return Step(None, 0, reward, None, last, 0.0 if last else None)


@pytest.mark.parametrize(
    ("reward_scale", "expected"), [(None, [5, 5 / 4, 5 / 6, 5 / 6, 5 / 6, 5 / 7]), (0.3, [0.3] * 6)]
)
def test_the_scale_follows_the_largest_discounted_sum_unless_given(reward_scale, expected):
    scale, seen = (
        RewardScale(Settings("", discount=0.5, reward_scale=reward_scale, largest_value=5)),
        [],
    )
    for step in [paid(0), paid(4), paid(4, last=True), paid(5), paid(0, last=True), paid(-7)]:
        scale.observe(step)
        seen.append(scale.value)
    assert seen == pytest.approx(expected)


def test_forked_workers_share_the_scale():
    scale = RewardScale(Settings(""))
    worker = multiprocessing.get_context("fork").Process(target=scale.observe, args=[paid(50)])
    worker.start()
    worker.join()
    assert scale.value == 10 / 50


@pytest.mark.parametrize(("size", "prize"), [("Tiny", 1e-4), ("Huge", 1e4)])
@pytest.mark.parametrize("agent", ["dqn", "dueling", "a3c"])
def test_rewards_of_any_size_learn_with_no_setting(agent, size, prize, tmp_path):
    options = {"agent": agent, "steps": 3000, "workers": 1, "progress": False}
    best = train(f"toy/Guess{size}-v0", out=tmp_path, **options)
    assert best == pytest.approx(10 * prize)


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

from itertools import product

import gymnasium as gym
import pytest

import gluon_noisy.agents  # noqa: F401


@pytest.mark.parametrize("size", [1, 5])
def test_one_sequence_of_actions_pays_and_each_step_right_costs(size):
    env, returns = gym.make("gluon_noisy/DeepSea-v0", size=size), []
    for actions in product((0, 1), repeat=size):
        assert env.reset()[0][0, 0] == 1
        grids, rewards, ends, *_ = zip(*map(env.step, actions))
        assert ends == (False,) * (size - 1) + (True,)
        assert [grid.argmax() // size for grid in grids[:-1]] == list(range(1, size))
        returns.append(sum(rewards))
    best, second, *_ = sorted(returns, reverse=True)
    assert (best, second) == pytest.approx((0.99, 0))
    assert min(returns) == pytest.approx(-0.01 * (size - 1) / size)


def test_a_bad_size_is_named():
    with pytest.raises(ValueError, match="size must be an integer of 1 or more"):
        gym.make("gluon_noisy/DeepSea-v0", size=0)

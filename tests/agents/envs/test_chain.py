import gymnasium as gym
import pytest

import gluon_noisy.agents  # noqa: F401


def episode_return(env, policy):
    observation, _ = env.reset()
    total, truncated = 0, False
    while not truncated:
        observation, reward, _, truncated, _ = env.step(policy(int(observation.sum()) - 1))
        total += reward
    return total


def test_a_constant_action_solves_the_plain_chain_only():
    plain, shuffled = (gym.make(f"gluon_noisy/{x}Chain20-v0") for x in ("", "Shuffled"))
    assert episode_return(plain, lambda state: 1) == 11
    assert episode_return(plain, lambda state: 0) == pytest.approx(0.028)
    assert max(episode_return(shuffled, lambda state, a=a: a) for a in (0, 1)) < 1
    assert episode_return(shuffled, lambda state: shuffled.unwrapped.right[state]) == 11

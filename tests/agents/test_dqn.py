import mxnet as mx
import numpy as np
import pytest

from gluon_noisy import hold_noise
from gluon_noisy.agents import dqn
from gluon_noisy.agents.environments import make_env
from gluon_noisy.agents.networks import copy_weights, new_network, trainable
from gluon_noisy.agents.settings import Settings

from helpers import assert_all_close, assert_close, batch, differ, values

OUTCOMES = mx.nd.array([[0, 1, 1, 0] * 4, [1, 2, 3, 4] * 4, [0.9, 0, 0.5, 0.9] * 4])
OBSERVATIONS = batch(2, 16, 4)


def networks(count, env_id="CartPole-v1", **options):
    settings, env = Settings(env_id, hidden_units=16, reward_scale=1, **options), make_env(env_id)
    return settings, env, *(new_network(env, settings, mx.cpu()) for _ in range(count))


@pytest.mark.parametrize("agent", ["dqn", "dueling"])
def test_targets_follow_the_bellman_equation(agent):
    _, _, online, target = networks(2, agent=agent)
    online.scores[2].bias.data()[:], target.scores[2].bias.data()[:] = [0, 9], [9, 0]
    targets = dqn.Targets(online, target)
    targets.hybridize()
    assert differ(targets(OBSERVATIONS, OUTCOMES)[2], targets(OBSERVATIONS, OUTCOMES)[2])
    with hold_noise(online), hold_noise(target):
        own, other = target(OBSERVATIONS[1]).asnumpy(), online(OBSERVATIONS[1]).asnumpy()
        assert (own.argmax(1) != other.argmax(1)).any()
        future = own[np.arange(16), (other if agent == "dueling" else own).argmax(1)]
        _, rewards, weights = OUTCOMES.asnumpy()
        assert_close(targets(OBSERVATIONS, OUTCOMES)[2], rewards + weights * future)


def test_the_update_equals_gluons_adam():
    settings, _, online, twin, target = networks(3, exploration="classic")
    copy_weights(online, twin)
    update = dqn.Update(online, target, settings)
    trainer = mx.gluon.Trainer(trainable(twin), "adam", {"learning_rate": settings.learning_rate})
    for _ in range(3):
        update(OBSERVATIONS, OUTCOMES)
        observations, actions, targets = dqn.Targets(twin, target)(OBSERVATIONS, OUTCOMES)
        with mx.autograd.record():
            loss = (twin(observations).pick(actions) - targets).square().mean()
        loss.backward()
        trainer.step(1)
    assert_all_close(values(online), values(twin))


@pytest.mark.parametrize(("env_id", "expected"), [("Timed", [1, 2]), ("Terminal", [0, 1])])
def test_a_time_limit_is_not_a_terminal_state(env_id, expected):
    options = {"discount": 0.5, "return_steps": 1, "final_epsilon": 1, "exploration": "classic"}
    settings, env, net = networks(
        1,
        f"toy/{env_id}-v0",
        steps=1200,
        warmup_steps=50,
        update_every=2,
        target_every=40,
        **options,
    )
    list(dqn.learn(net, env, settings))
    assert_close(net(mx.nd.ones((1, 1)))[0], np.array(expected), 0.02)


@pytest.mark.parametrize("noise_per", ["action", "episode"])
def test_acting_noise_lasts_for_an_action_or_an_episode(noise_per):
    settings, env, net = networks(
        1, "toy/Timed-v0", steps=200, warmup_steps=0, learning_rate=0, noise_per=noise_per
    )
    net.scores[2].bias_sigma.data()[:] = 10
    returns = {total for _, ended in dqn.learn(net, env, settings) for total in ended}
    assert (returns == {0, 4}) if noise_per == "episode" else (returns >= {1, 2, 3})


def test_epsilon_falls_linearly():
    settings = Settings("", steps=1000, epsilon_decay_share=0.2, final_epsilon=0.1)
    actual = [dqn.epsilon(step, settings) for step in (0, 100, 200, 900)]
    assert actual == pytest.approx([1, 0.55, 0.1, 0.1])

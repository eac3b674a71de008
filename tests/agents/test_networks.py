import mxnet as mx
import numpy as np
import pytest

from gluon_noisy import no_noise
from gluon_noisy.agents.envs.making import make_env
from gluon_noisy.agents.envs.playing import play
from gluon_noisy.agents.networks import copy_weights, count_weights, new_network
from gluon_noisy.agents.settings import Settings

from helpers import assert_close, batch


def test_calibration_standardises_random_play_and_reaches_copies():
    env, settings = make_env("CartPole-v1"), Settings("CartPole-v1")
    net, twin = (new_network(env, settings, mx.cpu()) for _ in range(2))
    net.torso.calibrate(env, settings)
    copy_weights(net, twin)
    env.action_space.seed(0)
    steps = play(env, lambda _: env.action_space.sample(), 0, settings)
    features = twin.torso(mx.nd.array([next(steps).observation for _ in range(1000)])).asnumpy()
    assert_close(features.mean(0), np.zeros(4), 1e-4)
    assert_close(features.std(0), np.ones(4), 1e-4)


def test_dueling_q_values_average_to_the_state_value():
    net = new_network(make_env("Acrobot-v1"), Settings("", agent="dueling"), mx.cpu())
    x = batch(5, 6)
    with no_noise(net):
        assert_close(net(x).mean(axis=1, keepdims=True), net.value(net.torso(x)))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "toy/Pixels-v0"])
@pytest.mark.parametrize("options", [{}, {"agent": "dueling", "exploration": "classic"}])
def test_the_weights_are_counted_without_building_them(env_id, options):
    env, settings = make_env(env_id), Settings("", **options)
    built = new_network(env, settings, mx.cpu()).collect_params().values()
    assert count_weights(env.coding, settings) == pytest.approx(
        sum(p.data().size for p in built), 0.04
    )

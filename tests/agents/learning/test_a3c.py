import multiprocessing
import os

import mxnet as mx
import numpy as np
import pytest

from gluon_noisy import clone, hold_noise
from gluon_noisy.agents import train
from gluon_noisy.agents.envs.making import make_env
from gluon_noisy.agents.envs.playing import Step
from gluon_noisy.agents.learning import a3c
from gluon_noisy.agents.learning.rewards import RewardScale
from gluon_noisy.agents.learning.state import RunState
from gluon_noisy.agents.networks import new_network, trainable
from gluon_noisy.agents.settings import Settings

from helpers import assert_all_close, assert_close, batch, differ, values


@pytest.mark.parametrize(("terminated", "weights"), [(False, [0.25, 0.5]), (True, [0, 0])])
def test_rollouts_bootstrap_unless_terminal(terminated, weights):
    a, b, c = np.eye(3)
    rollout = [Step(a, 1, 2.0, b, False, None), Step(b, 0, 4.0, c, terminated, 6.0)]
    x = a3c.rollout_batch(rollout, discount=0.5)
    assert_close(x.observations, np.eye(3))
    assert_all_close([x.actions, x.rewards, x.discounts], np.array([[1, 0], [4, 4], weights]))


def test_the_loss_matches_numpy():
    net = new_network(make_env("CartPole-v1"), Settings("", agent="a3c"), mx.cpu())
    observations, outcomes = batch(3, 4), mx.nd.array([[1, 0], [3, 2], [0.25, 0.5]])
    with hold_noise(net):
        actual = a3c.Loss(net, entropy_bonus=0.1)(observations, *outcomes)
        odds = np.exp(net.policy()(observations).asnumpy()[:2])
        state_values = net.value(net.torso(observations)).asnumpy().ravel()
    policy = odds / odds.sum(1, keepdims=True)
    advantage = np.array([3, 2]) + np.array([0.25, 0.5]) * state_values[2] - state_values[:2]
    entropy = -(policy * np.log(policy)).sum(1)
    expected = -np.log(policy[[0, 1], [1, 0]]) * advantage + advantage**2 / 2 - 0.1 * entropy
    assert_close(actual, expected.mean(keepdims=True))


def test_the_shared_update_equals_gluons_clipping_and_adam():
    net = new_network(make_env("CartPole-v1"), Settings("", agent="a3c"), mx.cpu())
    reference, shared = clone(net), a3c.SharedModel(net, learning_rate=0.01)
    trainer = mx.gluon.Trainer(trainable(reference), "adam", {"learning_rate": 0.01})
    norms = []
    # Adam ignores a constant factor, so clipping shows only if the gradients' sizes differ.
    for seed, size in enumerate([1, 0.001, 0.1, 0.002]):
        for ours, theirs in zip(trainable(net), trainable(reference)):
            ours.grad()[:] = theirs.grad()[:] = size * batch(*ours.shape, seed=seed)
        shared.apply_gradients(net)
        gradients = [p.grad() for p in trainable(reference)]
        norms.append(mx.gluon.utils.clip_global_norm(gradients, max_norm=0.5))
        for parameter in trainable(reference):
            parameter.data()._fresh_grad = True  # as after a backward pass
        trainer.step(1)
    assert min(norms) < 0.5 < max(norms)
    shared.copy_to(net)
    assert_all_close(values(net), values(reference))


def test_each_worker_and_each_rollout_has_its_own_noise():
    settings, env = Settings("toy/Timed-v0", agent="a3c", steps=32), make_env("toy/Timed-v0")
    net = new_network(env, settings, mx.cpu())
    for weights in (net.scores[2].weight, net.scores[2].weight_sigma):
        weights.data()[:] = 0  # so that the logits show the last layer's bias noise
    shared, outputs = a3c.SharedModel(net, learning_rate=0), []
    policy = net.policy()
    policy.register_forward_hook(lambda block, inputs, output: outputs.append(output))
    net.policy = lambda: policy
    apply_gradients = shared.apply_gradients

    def check_gradient(net):
        """One draw for the rollout and its gradient makes dσ = dμ ⊙ ε, with ε seen while acting."""
        last = net.scores[2]
        noise = last.bias_sigma.grad() / last.bias.grad()
        assert_close(outputs[-1][0], last.bias.data() + last.bias_sigma.data() * noise, 1e-3)
        apply_gradients(net)

    shared.apply_gradients = check_gradient
    for worker in range(2):
        mx.random.seed(0)  # as after a fork
        reports = a3c._work(net, shared, RewardScale(settings), settings, worker)
        assert [n for n, _ in reports] == [4, 4]
    rollouts = [outputs[i : i + 4] for i in range(0, 16, 4)]
    assert not any(differ(rollout[0], x) for rollout in rollouts for x in rollout)
    assert all(differ(a[0], b[0]) for i, a in enumerate(rollouts) for b in rollouts[:i])


def test_every_worker_updates_the_shared_weights():
    settings, env = Settings("toy/Timed-v0", agent="a3c", steps=64), make_env("toy/Timed-v0")
    net = new_network(env, settings, mx.cpu())
    before = net.value[2].bias.data().asscalar()
    net.value[2].bias.data()[:] = before - 100  # far too low, so every update raises it
    reports = list(a3c.learn(net, env, settings, RunState()))
    assert reports[-1][0] == 64
    assert sum(len(returns) for _, returns in reports) == 16
    # Adam moves it by about the learning rate, and one worker makes just 4 of the 16 updates.
    assert net.value[2].bias.data().asscalar() - (before - 100) > 8 * settings.learning_rate


@pytest.mark.parametrize(
    ("env_id", "message"),
    [("Raises", "the simulator broke"), ("Killed", "exit code -9"), ("Exits", "exited before")],
)
def test_a_dead_worker_ends_the_run_and_leaves_nothing(env_id, message, tmp_path):
    shared_files = set(os.listdir("/dev/shm"))
    with pytest.raises(RuntimeError, match=message):
        train(f"toy/{env_id}-v0", agent="a3c", out=tmp_path, progress=False)
    assert not multiprocessing.active_children()
    assert set(os.listdir("/dev/shm")) <= shared_files
    assert (tmp_path / "checkpoint.params").exists()

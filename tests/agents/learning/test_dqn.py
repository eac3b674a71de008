import mxnet as mx
import numpy as np
import pytest

from gluon_noisy import clone, hold_noise, sigma_bar, to_dense
from gluon_noisy.agents.envs.making import make_env
from gluon_noisy.agents.learning import dqn
from gluon_noisy.agents.learning.replay import Batch
from gluon_noisy.agents.learning.state import RunState
from gluon_noisy.agents.networks import new_network, trainable
from gluon_noisy.agents.settings import Settings

from helpers import assert_all_close, assert_close, batch, differ, values

BATCH = Batch(
    observations=batch(16, 4).asnumpy(),
    actions=np.array([0, 1, 1, 0] * 4),
    rewards=np.array([1, 2, 3, 4] * 4),
    discounts=np.array([0.9, 0, 0.5, 0.9] * 4),
    next_observations=batch(16, 4, seed=2).asnumpy(),
)


def stack(*batches):
    return Batch(*map(np.stack, zip(*batches)))


def network(env_id="CartPole-v1", **options):
    settings, env = Settings(env_id, hidden_units=16, batch_size=16, **options), make_env(env_id)
    return new_network(env, settings, mx.cpu()), env, settings


def outputs(block):
    """A list that gains each output of `block`."""
    seen = []
    block.register_forward_hook(lambda block, inputs, output: seen.append(output.copy()))
    return seen


@pytest.mark.parametrize(
    ("options", "double_q"),
    [
        ({}, True),
        ({"exploration": "classic"}, True),
        ({"double_q": False}, False),
        ({"exploration": "paper", "sigma_init": 0}, False),
        ({"exploration": "paper", "sigma_init": 0, "agent": "dueling"}, True),
    ],
)
def test_targets_follow_the_bellman_equation_of_the_means(options, double_q):
    net, _, settings = network(**options)
    learner = dqn.Learner(net, settings)
    net.scores[2].bias.data()[:], learner.target.scores[2].bias.data()[:] = [0, 9], [9, 0]
    q = to_dense(learner.target)(mx.nd.array(BATCH.next_observations)).asnumpy()
    targets = outputs(learner.targets)
    learner.learn(stack(BATCH), settings.learning_rate)
    assert_close(targets[0], BATCH.rewards + BATCH.discounts * q[:, int(double_q)])


@pytest.mark.parametrize("exploration", ["noisy", "paper"])
def test_each_schedule_draws_where_it_says(exploration):
    net, _, settings = network(exploration=exploration, learning_rate=0)
    learner, paper = dqn.Learner(net, settings), exploration == "paper"
    targets, losses = outputs(learner.targets), outputs(learner.loss)
    equal_rows = Batch(*(x[[0] * 16] for x in BATCH))
    with hold_noise(net):
        acting = net(batch(1, 4))
        for _ in range(2):
            learner.learn(stack(equal_rows, equal_rows), settings.learning_rate)
        assert not differ(acting, net(batch(1, 4)))
    first_round = mx.nd.concat(*targets, dim=0).reshape((4, 16))
    assert differ(first_round[0], first_round[1]) == paper
    assert differ(losses[0][0], losses[0][1]) != paper  # between rows
    assert differ(losses[0], losses[1]) == paper  # within a round
    assert differ(losses[0], losses[2])  # between rounds


def test_updates_are_adam_on_the_squared_error():
    net, _, settings = network(exploration="classic", double_q=False, learning_rate=0.01)
    learner, twin = dqn.Learner(net, settings), clone(net)
    x = Batch(*map(mx.nd.array, BATCH))
    targets = x.rewards + x.discounts * twin(x.next_observations).max(axis=1)
    trainer = mx.gluon.Trainer(trainable(twin), "adam")
    for rate in (0.01, 0.005, 0.001):
        learner.learn(stack(BATCH), rate)
        with mx.autograd.record():
            loss = (twin(x.observations).pick(x.actions) - targets).square().mean()
        loss.backward()
        trainer.set_learning_rate(rate)
        trainer.step(1)
    assert_all_close(values(net), values(twin))


def test_a_round_takes_its_batches_in_turn():
    net, _, settings = network(exploration="classic", double_q=False)
    twin, other = clone(net), Batch(*(x[::-1] for x in BATCH))._replace(rewards=-BATCH.rewards)
    dqn.Learner(net, settings).learn(stack(BATCH, other), settings.learning_rate)
    one_by_one = dqn.Learner(twin, settings)
    for each in (BATCH, other):
        one_by_one.learn(stack(each), settings.learning_rate)
    assert_all_close(values(net), values(twin))


def test_the_loop_keeps_its_update_rate_lowers_its_learning_rate_and_learns_sigma(monkeypatch):
    options = {"steps": 60, "warmup_steps": 20, "update_every": 5, "updates_per_round": 3}
    net, env, settings = network(**options)
    before, rounds, learn = sigma_bar(net), [], dqn.Learner.learn

    def counted(self, batches, rate):
        rounds.append((batches.actions.shape, round(rate / settings.learning_rate, 6)))
        learn(self, batches, rate)

    monkeypatch.setattr(dqn.Learner, "learn", counted)
    assert [steps for steps, _ in dqn.learn(net, env, settings, RunState())] == list(range(61))
    assert rounds == [((3, 16), share) for share in (1, 0.75, 0.5, 0.25)]
    assert all(value != before[layer] for layer, value in sigma_bar(net).items())


@pytest.mark.parametrize(("env_id", "expected"), [("Timed", [1, 2]), ("Terminal", [0, 1])])
def test_a_time_limit_is_not_a_terminal_state(env_id, expected):
    options = {"discount": 0.5, "return_steps": 1, "final_epsilon": 1, "exploration": "classic"}
    net, env, settings = network(
        f"toy/{env_id}-v0",
        steps=1200,
        warmup_steps=50,
        update_every=2,
        target_every=40,
        reward_scale=1,
        **options,
    )
    list(dqn.learn(net, env, settings, RunState()))
    assert_close(net(mx.nd.ones((1, 1)))[0], np.array(expected), 0.02)

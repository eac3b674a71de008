from contextlib import nullcontext
from itertools import groupby, islice

import mxnet as mx
import numpy as np
import pytest

from gluon_noisy import hold_noise
from gluon_noisy.agents.envs.making import make_env
from gluon_noisy.agents.envs.playing import play
from gluon_noisy.agents.learning import actors
from gluon_noisy.agents.networks import new_network
from gluon_noisy.agents.settings import Settings

ALWAYS_RANDOM = {"exploration": "classic", "final_epsilon": 1}


def new_actor(env_id, **options):
    settings = Settings(env_id, hidden_units=4, **{"warmup_steps": 0, **options})
    env = make_env(env_id)
    net = new_network(env, settings, mx.cpu())
    net.scores[2].bias.data()[:] = [0, 100]  # the greedy action is 1
    kind = actors.NoisyActor if settings.noisy else actors.EpsilonGreedyActor
    return kind(net, env, settings, np.random.default_rng(0)), env


def behave(env_id, steps, **options):
    """The action at each step, and Q-values that tell one draw from another."""
    (actor, env), actions, draws = new_actor(env_id, **options), [], []
    with hold_noise(actor.net) if actor.settings.noisy else nullcontext():
        for step in islice(play(env, actor.act, 0, actor.settings), steps):
            actor.observe(step)
            actions.append(step.action)
            draws.append(actor.net(mx.nd.ones((1, 1))).asnumpy().tolist())
    return actions, draws


def lengths(values):
    return [len(list(same)) for _, same in groupby(values)]


@pytest.fixture
def _known_spans(monkeypatch):
    monkeypatch.setattr(actors.Actor, "random_span", lambda self: 3)


def test_the_greedy_action_follows_each_observation():
    actor, _ = new_actor("CartPole-v1", exploration="classic")
    actor.net.scores[2].bias.data()[:] = 0
    observations = np.random.default_rng(0).normal(size=(20, 4)) * 5
    expected = actor.net(mx.nd.array(observations)).asnumpy().argmax(1).tolist()
    assert set(expected) == {0, 1}
    assert [actor.greedy_action(x) for x in observations] == expected


def test_spans_have_a_heavy_tail():
    actor, _ = new_actor("toy/Endless-v0")
    spans = np.array([actor.random_span() for _ in range(20_000)])
    assert spans.min() == 4
    for length in (5, 8, 40, 200):
        assert (spans >= length).mean() == pytest.approx(4 / length, rel=0.15)


@pytest.mark.usefixtures("_known_spans")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [3, 1, 3, 1]),  # an episode has four steps
        ({"noise_per": "episode"}, [4, 4]),
        ({"noise_per": "action"}, [1] * 8),
        ({"exploration": "paper"}, [1] * 8),
        ({"exploration": "paper", "noise_per": "episode"}, [4, 4]),
    ],
)
def test_a_draw_lasts_its_span_and_never_outlasts_the_episode(options, expected):
    assert lengths(behave("toy/Timed-v0", 8, **options)[1]) == expected


@pytest.mark.parametrize(("exploration", "warm_up"), [("noisy", {0, 1}), ("paper", {1})])
def test_the_warm_up_is_random_except_in_the_papers_schedule(exploration, warm_up):
    actions, _ = behave("toy/Timed-v0", 60, exploration=exploration, warmup_steps=30)
    assert (set(actions[:30]), set(actions[30:])) == (warm_up, {1})


@pytest.mark.usefixtures("_known_spans")
@pytest.mark.parametrize(("repeat", "unit"), [(False, 1), (True, 3)])
def test_random_actions_are_repeated_on_request(repeat, unit):
    actions, _ = behave("toy/Endless-v0", 90, repeat_random_actions=repeat, **ALWAYS_RANDOM)
    assert np.gcd.reduce(lengths(actions)) == unit


def test_epsilon_is_the_share_of_random_actions():
    options = {"exploration": "classic", "final_epsilon": 0.4, "epsilon_decay_share": 0}
    actions, _ = behave("toy/Endless-v0", 1000, **options)
    assert actions.count(0) / 1000 == pytest.approx(0.4 / 2, abs=0.04)


def test_epsilon_falls_linearly():
    settings = Settings("", steps=1000, epsilon_decay_share=0.2, final_epsilon=0.1)
    actual = [actors.epsilon(step, settings) for step in (0, 100, 200, 900)]
    assert actual == pytest.approx([1, 0.55, 0.1, 0.1])

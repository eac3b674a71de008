import mxnet as mx
import numpy as np
import pytest

from gluon_noisy import no_noise
from gluon_noisy.agents import evaluate, resume, train
from gluon_noisy.agents.envs.making import make_env
from gluon_noisy.agents.learning.actors import DeepActor
from gluon_noisy.agents.learning.explorer import DISCOUNT, Explorer
from gluon_noisy.agents.learning.replay import Batch
from gluon_noisy.agents.networks import new_network
from gluon_noisy.agents.run.folder import RunFolder
from gluon_noisy.agents.settings import Settings

from helpers import QUICK, read_progress

STATES = mx.nd.eye(8)


def gaps(explorer):
    """The mean gap of each state."""
    with no_noise(explorer.net):
        means = explorer.net(STATES)
    return np.mean([(explorer.net(STATES) - means).abs().asnumpy() for _ in range(100)], (0, 2))


def trained(states, actions, discounts, next_states):
    explorer = Explorer(8, 2, batch_size=32 * len(states), ctx=mx.cpu())
    fields = STATES[states], mx.nd.array(actions), mx.nd.array(discounts), STATES[next_states]
    x, a, d, following = (mx.nd.concat(*[field] * 32, dim=0) for field in fields)
    for _ in range(40):
        explorer.learn([Batch(x, a, None, d, following)] * 8, 0.001)
    return explorer


def test_the_noise_grows_quieter_on_seen_inputs():
    gap = gaps(trained([0, 0, 1, 1], [0, 1, 0, 1], [DISCOUNT] * 4, [1, 0, 1, 0]))
    assert 1.5 * gap[:2].max() < gap[2:].min()


@pytest.mark.parametrize("onward", [0, 1])
def test_it_heads_for_a_state_that_it_has_not_seen(onward):
    """One action leads from state 0 to 1, and on to the unseen 2. The other ends the episode."""
    actions = [onward, 1 - onward] * 2
    explorer = trained([0, 0, 1, 1], actions, [DISCOUNT, 0] * 2, [1, 0, 2, 0])
    assert np.mean([explorer.act(STATES[:1]) == onward for _ in range(20)]) > 0.9


def test_the_explorers_share_of_the_spans_falls_to_0_at_two_thirds():
    settings, env = Settings("", exploration="deep", steps=900), make_env("toy/Timed-v0")
    actor = DeepActor(new_network(env, settings, mx.cpu()), env, settings, np.random.default_rng(0))
    actor.explorer.act, actor.greedy_action = lambda _: 1, lambda _: 0
    for steps, share in [(0, 1), (300, 0.5), (600, 0), (899, 0)]:
        actor.steps, actions = steps, []
        for _ in range(300):
            actor.span_left = 0
            actions.append(actor.act(np.ones(1)))
        assert np.mean(actions) == pytest.approx(share, abs=0.1)


def test_it_solves_a_sea_that_random_play_would_not(reaches):
    options = {"env_options": {"size": 12}, "steps": 13_000, "evaluate_every": 1000}
    assert reaches(0.98, "gluon_noisy/DeepSea-v0", exploration="deep", **options)


@pytest.mark.parametrize(
    ("agent", "env_id"), [("dqn", "toy/Pixels-v0"), ("dueling", "toy/Dict-v0")]
)
def test_it_is_logged_and_resumed_but_stays_out_of_the_policy(agent, env_id, tmp_path):
    assert train(env_id, out=tmp_path, agent=agent, exploration="deep", **QUICK) == 4
    assert evaluate(tmp_path, 2) == {"off": [4, 4]}
    for name in ("checkpoint", "best", "policy-0000"):
        assert not any("sigma" in key for key in mx.nd.load(str(tmp_path / f"{name}.params")))
    before = RunFolder(tmp_path).read_state()
    resume(tmp_path, 620, progress=False)  # too late for the explorer to learn
    after = RunFolder(tmp_path).read_state()
    explorers = [name for name in before if name.startswith("explorer")]
    assert len(explorers) == 1 + 12 + 2 * (1 + 12)
    assert all((after[name] == before[name]).all() for name in explorers)
    resume(tmp_path, 1500, progress=False)
    sigmas = [float(row["sigma_bar:explorer.2"]) for row in read_progress(tmp_path)]
    assert 0.5 / 8 > sigmas[1] == sigmas[2] != sigmas[-1]

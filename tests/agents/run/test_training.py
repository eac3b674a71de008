import json
import os
import random
import shutil
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import gymnasium as gym
import mxnet as mx
import numpy as np
import pytest

from gluon_noisy.agents import evaluate, resume, train
from gluon_noisy.agents.envs.making import make_env
from gluon_noisy.agents.run import memory
from gluon_noisy.agents.run.folder import FILES, RunFolder
from gluon_noisy.agents.settings import Settings

from helpers import FORMAT_1, QUICK, read_progress


@pytest.mark.parametrize(
    ("agent", "exploration"),
    [
        ("dqn", "noisy"),
        ("dqn", "paper"),
        ("dqn", "classic"),
        ("dueling", "noisy"),
        ("dueling", "classic"),
        ("a3c", "noisy"),
        ("a3c", "classic"),
    ],
)
def test_every_agent_learns_and_fills_its_folder(agent, exploration, tmp_path):
    options = {"agent": agent, "exploration": exploration, **QUICK}
    assert train("toy/MultiDiscrete-v0", out=tmp_path, **options) == 4
    assert {file.name for file in tmp_path.iterdir()} == {*FILES, ".lock"}
    rows = read_progress(tmp_path)
    assert rows[-1]["step"] == "600"
    assert any(key.startswith("sigma_bar:") for key in rows[0]) == (exploration != "classic")
    returns = evaluate(tmp_path, episodes=25)
    assert returns["off"] == [4] * 25
    assert ("on" in returns) == (exploration != "classic")


@pytest.mark.parametrize("name", ["Offset", "MultiBinary", "Tuple", "Dict", "Pixels"])
def test_any_discrete_actions_and_fixed_observations_work(name, tmp_path):
    assert train(f"toy/{name}-v0", out=tmp_path, **QUICK) == 4
    symbol = mx.sym.load(str(tmp_path / "policy-symbol.json"))
    assert ("Convolution" in symbol.tojson()) == (name == "Pixels")
    env = make_env(f"toy/{name}-v0")
    shapes = symbol.infer_shape(data=(7, *env.observation_space.shape))[1]
    assert shapes == [(7, env.action_space.n)]


def test_evaluation_ends_without_a_time_limit_and_says_so(tmp_path):
    with pytest.warns(UserWarning, match="3 of 3 evaluation episodes .* cut at 9 steps"):
        assert train("toy/Endless-v0", out=tmp_path, evaluation_step_limit=9, **QUICK) == 9


@pytest.mark.filterwarnings("ignore:.*were cut at")
@pytest.mark.parametrize(
    ("env_id", "shape"), [("MinAtar/Breakout-v1", (10, 10, 4)), ("ALE/Pong-v5", (4, 84, 84))]
)
def test_games_train_on_bytes(env_id, shape, tmp_path):
    observation, _ = make_env(env_id).reset(seed=0)
    assert (observation.shape, observation.dtype) == (shape, np.uint8)
    train(env_id, out=tmp_path, **{**QUICK, "steps": 70, "evaluation_step_limit": 5})
    assert float(read_progress(tmp_path)[-1]["sigma_bar:scores.1"]) > 0


def test_a_seed_repeats_a_run(tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        train("CartPole-v1", out=tmp_path / name, seed=seed, **{**QUICK, "steps": 100})
    a, b, c = ((tmp_path / name / "checkpoint.params").read_bytes() for name in "abc")
    assert a == b != c


class UsesGlobals(gym.Env):
    """It notes the numbers that each episode starts with, in a file for each process."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, folder):
        self.folder = Path(folder)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        with open(self.folder / f"{os.getpid()}.txt", "a") as file:
            print(np.random.random(), random.random(), file=file)
        return 0, {}

    def step(self, action):
        return 0, np.random.random() + random.random(), False, False, {}


@pytest.mark.parametrize("agent", ["dqn", "a3c"])
def test_the_seed_fixes_an_environment_that_uses_global_streams(agent, register, tmp_path):
    env_id, callers_next = register(UsesGlobals), []

    def numbers(name, seed):
        (folder := tmp_path / name).mkdir()
        np.random.seed(len(callers_next))
        options = {**QUICK, "steps": 24, "workers": 3, "agent": agent, "seed": seed}
        train(env_id, out=folder, env_options={"folder": str(folder)}, **options)
        resume(folder, 48, progress=False)
        found = sorted(x for file in folder.glob("*.txt") for x in file.read_text().split())
        assert evaluate(folder, 2) == evaluate(folder, 2)
        callers_next.append(np.random.random())
        return found

    first = numbers("a", 1)
    assert first == numbers("b", 1)
    assert len({*first, *numbers("c", 2)}) == 2 * len(first) > 60  # no worker or resume repeats
    assert callers_next == [np.random.RandomState(seed).random() for seed in range(3)]


@pytest.mark.parametrize("agent", ["dqn", "a3c"])
def test_a_run_that_fails_before_it_has_learned_leaves_its_folder_free(agent, tmp_path):
    options = {**QUICK, "agent": agent, "evaluate_every": 2, "evaluation_episodes": 1}
    fault = {"where": "reward", "value": "nan", "at": 20 if agent == "dqn" else 3}
    with pytest.raises(ValueError, match="a reward of nan"):
        train("toy/Faulty-v0", out=tmp_path, env_options=fault, **options)
    assert [file.name for file in tmp_path.iterdir()] == [".lock"]
    assert train("toy/Timed-v0", out=tmp_path, **QUICK) == 4


def test_the_exported_policy_is_the_best_not_the_last(tmp_path, monkeypatch):
    scores = iter([[5.0], [1.0]])
    monkeypatch.setattr("gluon_noisy.agents.run.recorder.greedy_returns", lambda *_: next(scores))
    assert train("CartPole-v1", out=tmp_path, **QUICK) == 5
    best, last, policy = (
        mx.nd.load(str(tmp_path / f"{name}.params"))
        for name in ("best", "checkpoint", "policy-0000")
    )
    (exported,) = (x for key, x in policy.items() if x.shape == (16, 16))
    assert (exported == best["scores.1.weight"]).asnumpy().all()
    assert (exported != last["scores.1.weight"]).asnumpy().any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be an integer of 1 or more"),
        ({"seed": -1}, "seed must be"),
        ({"discount": float("nan")}, "discount must be"),
        ({"agent": "a3c", "exploration": "deep"}, "exploration='deep' is for dqn and dueling"),
        ({"exploration": "deep", "repeat_random_actions": True}, "repeat_random_actions is for"),
        ({"agent": "ppo"}, "agent must be one of"),
        ({"agent": "a3c", "noise_per": "episode"}, "noise_per"),
        ({"exploration": "classic", "noise_per": "span"}, "noise_per='span' is for"),
        ({"repeat_random_actions": True}, "repeat_random_actions is for"),
        ({"learning_rate": None}, "learning_rate must be a number"),
        ({"learning_rate_decay": 2}, "learning_rate_decay must be a number from 0 to 1"),
        ({"double_q": "no"}, "double_q must be one of"),
        ({"steps": 1.5}, "steps must be an integer"),
        ({"env_id": gym.make("CartPole-v1")}, "gymnasium.register"),
        ({"env_id": gym.Env}, "gymnasium.register"),
        ({"env_options": {"gravity": 1}}, "does not take env_options.*'gravity'"),
        ({"env_options": {"reward": len}}, "cannot be stored"),
        ({"env_options": "a=1"}, "env_options must be a dict"),
        ({"agent": "a3c", "evaluation_envs": 0}, "each a3c worker opens"),
        ({"replay_size": 1e13, "steps": 1e13}, "298,023.2 GiB for replay"),
        ({"hidden_units": 10**7}, "4,470,351.0 GiB for weights"),
        ({"agent": "a3c", "hidden_units": 10**7}, "GiB for weights"),
        ({"step": 5}, "no option step"),
        ({"env_id": "toy/Sequence-v0"}, "no fixed length"),
    ],
)
def test_bad_settings_create_no_folder(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(**{"env_id": "CartPole-v1", "out": tmp_path / "run", **options})
    assert not (tmp_path / "run").exists()


def test_a_format_1_folder_opens_and_others_are_refused(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    returns = evaluate(folder, episodes=3)
    assert min(returns["off"]) > 100  # it scored about 160 when saved; random play scores 22
    assert len(returns["on"]) == 3
    (folder / "best.params").write_bytes(b"cut")
    with pytest.raises(ValueError, match="damaged"):
        evaluate(folder)
    (folder / "settings.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(ValueError, match="formats 1 to 3 only"):
        evaluate(folder)


@pytest.mark.parametrize(
    ("agent", "stored", "meant", "double_q"),
    [
        ("dueling", "noisy", "paper", True),
        ("dqn", "noisy", "paper", False),
        ("dqn", "classic", "classic", False),
        ("a3c", "noisy", "paper", False),
    ],
)
def test_format_1_settings_are_read_as_what_they_were(agent, stored, meant, double_q, tmp_path):
    saved = json.loads((FORMAT_1 / "settings.json").read_text())
    saved.update(agent=agent, exploration=stored)
    (tmp_path / "settings.json").write_text(json.dumps(saved))
    del saved["format"]
    saved.update(exploration=meant, double_q=double_q, learning_rate_decay=0, updates_per_round=1)
    assert asdict(RunFolder(tmp_path).read_settings()).items() >= saved.items()


@pytest.mark.parametrize(("limit", "fits"), [("max", True), (2**40, True), (2**20, False)])
def test_a_containers_memory_limit_counts(limit, fits, tmp_path, monkeypatch):
    (file := tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr(memory, "_LIMIT_FILES", [tmp_path / "absent", file])
    with nullcontext() if fits else pytest.raises(ValueError, match=r"it can have 0\.0 GiB"):
        memory.check_fits(make_env("CartPole-v1").coding, Settings("", steps=10**5))


@pytest.mark.parametrize(("states", "agent"), [(10**6, "dqn"), (10**12, "a3c")])
def test_observations_too_wide_for_memory_are_refused(states, agent, register, tmp_path):
    env_id = register(observations=gym.spaces.Discrete(states))
    with pytest.raises(ValueError, match="GiB of memory"):
        train(env_id, out=tmp_path / "run", agent=agent, steps=10**6, replay_size=10**6)
    assert not (tmp_path / "run").exists()


def test_env_options_reach_every_instance_and_are_stored_as_they_were(register, tmp_path):
    seen, options = [], {"best": (1, 3), "fault": "none; really"}

    def make(**received):
        seen.append(received)
        return gym.make("toy/MultiDiscrete-v0").unwrapped

    train(register(make), out=tmp_path, env_options=options, **{**QUICK, "steps": 5})
    evaluate(tmp_path, 1)
    assert seen == [options] * (1 + 3 + 1)


def test_a_single_instance_is_evaluated_between_its_episodes(episode_lengths, tmp_path):
    assert train("toy/Single-v0", out=tmp_path, evaluation_envs=0, **QUICK) == 7
    assert [row["step"] for row in read_progress(tmp_path)] == ["301", "600"]
    assert episode_lengths == [7] * (85 + 3) + [600 - 85 * 7] + [7] * 3
    assert evaluate(tmp_path, 30)["off"] == [7] * 30


def all_finite(folder):
    arrays = [
        x.asnumpy() for file in folder.glob("*.params") for x in mx.nd.load(str(file)).values()
    ]
    return len(arrays) > 20 and all(np.isfinite(x).all() for x in arrays)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("agent", ["dqn", "a3c"])
@pytest.mark.parametrize(
    ("where", "value", "named"),
    [
        ("reward", "nan", "a reward of nan"),
        ("reward", "-inf", "a reward of -inf"),
        ("observation", "nan", "feature 1, as float32, is nan"),
        ("observation", "1e300", "feature 1, as float32, is inf"),
    ],
)
def test_a_value_that_is_not_finite_stops_the_run(agent, where, value, named, tmp_path):
    options = {"where": where, "value": value, "at": 103}
    steps = "102" if agent == "dqn" else r"\d+"
    with pytest.raises(ValueError, match=f"{named} at step 3 of an episode, after {steps} steps"):
        train("toy/Faulty-v0", out=tmp_path, agent=agent, env_options=options, **QUICK)
    assert all_finite(tmp_path)


def test_divergence_stops_the_run_and_keeps_the_last_finite_files(tmp_path):
    options = {"reward_scale": 1e300, "warmup_steps": 350, "steps": 1500}
    with pytest.raises(ValueError, match=r"diverged by step 600: .* holds nan"):
        train("toy/Timed-v0", out=tmp_path, **{**QUICK, **options})
    assert all_finite(tmp_path)
    assert [row["step"] for row in read_progress(tmp_path)] == ["300"]


@pytest.mark.parametrize("name", ["policy-0000.params", "best.params"])
def test_evaluate_refuses_a_policy_that_is_not_finite(name, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    arrays = mx.nd.load(str(folder / name))
    next(x for key, x in arrays.items() if key.endswith("weight"))[0, 0] = np.nan
    mx.nd.save(str(folder / name), arrays)
    with pytest.raises(ValueError, match=f"{name}.*not finite"):
        evaluate(folder)

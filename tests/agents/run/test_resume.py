import json
import os
import shutil
import signal
from itertools import count

import mxnet as mx
import numpy as np
import pytest
from gymnasium import spaces

from gluon_noisy.agents import evaluate, resume, train
from gluon_noisy.agents.learning import actors, dqn
from gluon_noisy.agents.learning.rewards import RewardScale
from gluon_noisy.agents.run.folder import FILES, RunFolder

from helpers import FORMAT_1, FORMAT_2, QUICK, assert_all_close, differ, read_progress


def interrupt_at(monkeypatch, step):
    observe, steps = RewardScale.observe, count(1)

    def interrupting(self, *arguments):
        if next(steps) == step:
            signal.raise_signal(signal.SIGINT)
        observe(self, *arguments)

    monkeypatch.setattr(RewardScale, "observe", interrupting)


@pytest.mark.parametrize("agent", ["dqn", "a3c"])
def test_everything_is_carried_on(agent, tmp_path):
    best = train("toy/GuessHuge-v0", out=tmp_path, agent=agent, **QUICK)
    run, rows = RunFolder(tmp_path), read_progress(tmp_path)
    before = run.read_state()
    assert before["largest returns"].min() > 1e4
    assert resume(tmp_path, 601, progress=False) >= best
    after = run.read_state()
    assert read_progress(tmp_path)[:-1] == rows
    assert float(read_progress(tmp_path)[-1]["seconds"]) >= float(rows[-1]["seconds"])
    assert run.read_settings().steps == 601
    # One more step is one more update for A3C, and one round for DQN.
    assert after["adam 0"] == before["adam 0"] + (1 if agent == "a3c" else 8) > 50
    for name in before.keys() - {"adam 0"}:
        if agent == "dqn" and name.startswith("adam"):
            # The second moments follow the first, and can only fall by 0.999 in each update.
            assert int(name.split()[1]) % 2 or (after[name] >= 0.99 * before[name]).all()
            continue
        tolerance = 0.1 * max(1, np.abs(before[name]).max())
        np.testing.assert_allclose(after[name], before[name], atol=tolerance, err_msg=name)
        assert before[name].any() or "centre" in name


def test_the_schedules_go_on_and_updates_wait_for_the_replay(tmp_path, monkeypatch):
    interrupt_at(monkeypatch, 400)
    with pytest.raises(KeyboardInterrupt):
        train("toy/Timed-v0", out=tmp_path, exploration="classic", **QUICK)
    epsilon_steps, shares = [], []
    monkeypatch.setattr(actors, "epsilon", lambda steps, _: epsilon_steps.append(steps) or 1)
    monkeypatch.setattr(
        dqn.Learner, "learn", lambda *arguments: shares.append(1 - arguments[-1] / 0.01)
    )
    resume(tmp_path, progress=False)
    assert epsilon_steps == list(range(400, 600))
    assert shares[0] == pytest.approx(448 / 600)  # the first round after the warm-up ends at 480
    rows = read_progress(tmp_path)
    assert [row["step"] for row in rows] == ["300", "400", "600"]
    assert sum(int(row["episodes"]) for row in rows) == 600 / 4


def test_a_worse_evaluation_leaves_the_earlier_best(tmp_path, monkeypatch):
    scores = iter([[5.0], [1.0], [2.0]])
    monkeypatch.setattr("gluon_noisy.agents.run.recorder.greedy_returns", lambda *_: next(scores))
    train("CartPole-v1", out=tmp_path, **QUICK)
    best = (tmp_path / "best.params").read_bytes()
    assert resume(tmp_path, 900, progress=False) == 5
    assert (tmp_path / "best.params").read_bytes() == best


def test_a_kill_before_any_write_leaves_a_run_that_resumes(tmp_path, monkeypatch):
    """A kill leaves the folder as it is at that moment, so each such moment is copied."""
    moments, replace = [], os.replace

    def copying_first(source, target):
        moments.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(moments))))
        replace(source, target)

    options = {**QUICK, "steps": 20, "evaluate_every": 10, "warmup_steps": 0}
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying_first)
        train("toy/Timed-v0", out=tmp_path / "run", **options)
    with pytest.raises(FileNotFoundError, match=r"no settings\.json"):
        resume(moments[0])
    assert len(moments) > 12
    for folder in moments[1:12]:
        resume(folder, progress=False)
        assert {file.name for file in folder.iterdir()} == {*FILES, ".lock"}
        assert [row["step"] for row in read_progress(folder)] == ["10", "20"]
        assert len(evaluate(folder, 1)["on"]) == 1


def test_a_format_1_run_resumes_from_its_weights(tmp_path, monkeypatch):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    rows, returns = read_progress(folder), evaluate(folder, 3)["off"]
    assert resume(folder, progress=False) == 163.3  # it had finished
    assert (read_progress(folder), evaluate(folder, 3)["off"]) == (rows, returns)
    monkeypatch.setattr(dqn.Learner, "learn", lambda *_: None)
    resume(folder, 9005, progress=False)
    assert read_progress(folder)[:-1] == rows
    old, new = (mx.nd.load(str(x / "checkpoint.params")) for x in (FORMAT_1, folder))
    assert_all_close([new[name] for name in old], list(old.values()), 0)
    saved = json.loads((folder / "settings.json").read_text())
    assert (saved["format"], saved["exploration"], saved["reward_scale"]) == (3, "paper", 0.1)


def test_a_format_2_run_evaluates_and_resumes_whole(tmp_path, monkeypatch):
    folder = shutil.copytree(FORMAT_2, tmp_path / "run")
    rows, old = read_progress(folder), dict(np.load(folder / "state.npz"))
    assert min(evaluate(folder, 5)["off"]) > 150  # it scored 420 when saved
    with monkeypatch.context() as patch:
        patch.setattr(dqn.Learner, "learn", lambda *_: None)
        assert resume(folder, 6005, progress=False) >= 464.2
    new = RunFolder(folder).read_state()
    assert new.pop("largest returns").tolist() == old["largest return"].tolist() * 5
    assert new.keys() == old.keys() - {"largest return", "log"}
    for name in (name for name in new if not name.startswith("best")):
        np.testing.assert_array_equal(new[name], old[name], name)
    resume(folder, 6200, progress=False)
    assert read_progress(folder)[:-2] == rows
    assert RunFolder(folder).read_state()["adam 0"] > old["adam 0"]
    assert RunFolder(folder).read_settings().env_options == {"sutton_barto_reward": False}


def test_few_steps_still_teach_something(tmp_path):
    def weights():
        return mx.nd.load(str(tmp_path / "checkpoint.params"))["scores.2.weight"]

    train("toy/GuessTiny-v0", out=tmp_path, steps=20, progress=False)
    updates = [RunFolder(tmp_path).read_state()["adam 0"][0]]
    for total in (23, 900, 1800):
        before = weights()
        best = resume(tmp_path, total, progress=False)
        updates.append(RunFolder(tmp_path).read_state()["adam 0"][0])
        assert differ(weights(), before)
    # A round of 8 at every 32nd step after the first quarter of the new steps, and at the last.
    assert np.diff([0, *updates]).tolist() == [8, 8, 8 * 22, 8 * 22]
    assert best > 6e-4  # chance scores 3.3e-4


def test_what_cannot_be_resumed_is_left_as_it_was(register, tmp_path):
    def contents():
        return {file: file.read_bytes() for file in tmp_path.iterdir()}

    train(register(actions=spaces.Discrete(2)), out=tmp_path, **{**QUICK, "steps": 10})
    before = contents()
    with pytest.raises(ValueError, match="already taken 10"):
        resume(tmp_path, 5)
    with RunFolder(tmp_path).locked(), pytest.raises(ValueError, match="another process"):
        resume(tmp_path, 20)
    with pytest.warns(UserWarning, match="Overriding"):
        register(actions=spaces.Discrete(2, start=1))
    for use in (resume, evaluate):
        with pytest.raises(ValueError, match=r"now has .* Discrete\(2, start=1\)"):
            use(tmp_path)
    assert contents() == before


@pytest.mark.parametrize("damage", ["cut", "pickle"])
def test_a_damaged_state_is_named(damage, tmp_path):
    train("toy/Timed-v0", out=tmp_path, **{**QUICK, "steps": 10})
    if damage == "cut":
        os.truncate(tmp_path / "state.npz", 1000)
    else:
        np.savez(tmp_path / "state.npz", log=np.array([{}]))
    with pytest.raises(ValueError, match=r"state\.npz is damaged"):
        resume(tmp_path)

"""Real processes and signals: a run never hangs, is saved at once, and leaves nothing behind."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from matplotlib.image import imread

from gluon_noisy.agents import resume, stops, train
from gluon_noisy.agents.run.folder import RunFolder

from helpers import QUICK, read_progress

TRAIN = "train simulators:Simulator-v0 --out run --evaluation-episodes 1 --workers 2"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def session_is_over(session):
    states = subprocess.run(["ps", "-o", "stat=", "-s", str(session)], capture_output=True).stdout
    return all(state.startswith(b"Z") for state in states.split())


def default_signals():
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def command(folder, arguments):
    """The block must end it. Every process that it started must then end too."""
    shutil.copy(Path(__file__).with_name("simulators.py"), folder)
    with open(folder / "said", "w") as said:
        process = subprocess.Popen(
            [sys.executable, "-m", "gluon_noisy", *arguments.split()],
            cwd=folder,
            stderr=said,
            start_new_session=True,
            preexec_fn=default_signals,
        )
    try:
        yield process
        process.wait(60)
        wait_until(lambda: session_is_over(process.pid))
    finally:
        subprocess.run(["pkill", "-KILL", "-s", str(process.pid)])


@pytest.mark.parametrize(
    ("agent", "stop", "send", "resumes"),
    [
        ("dqn", signal.SIGTERM, os.kill, False),  # as `docker stop` does
        ("dqn", signal.SIGHUP, os.killpg, True),  # a terminal signals the simulators too
        ("a3c", signal.SIGINT, os.killpg, False),
        ("a3c --env-option closes=False", signal.SIGTERM, os.kill, True),
    ],
)
def test_a_simulator_trains_stops_in_mid_step_and_resumes(agent, stop, send, resumes, tmp_path):
    run = RunFolder(tmp_path / "run")  # although the environment changes the current folder
    with command(
        tmp_path, f"{TRAIN} --agent {agent} --steps 1e7 --evaluate-every 300 --warmup-steps 10"
    ) as process:
        wait_until(lambda: run.has("progress.csv"))
        with pytest.raises(ValueError, match="another process is training"), run.locked():
            pass
        (tmp_path / "stuck").touch()
        wait_until((tmp_path / "is stuck").exists)
        send(process.pid, stop)
    assert process.returncode == 128 + stop
    assert (tmp_path / "said").read_text().endswith(f"resume {run.path} --import simulators\n")
    assert imread(run.path / "curves.png").std() > 0
    if not resumes:
        return

    (tmp_path / "stuck").unlink()
    before = read_progress(run.path)
    total = int(before[-1]["step"]) + 200
    with command(tmp_path, f"resume run --import simulators --steps {total}") as process:
        pass
    assert process.returncode == 0, (tmp_path / "said").read_text()
    assert read_progress(run.path)[: len(before)] == before
    assert run.read_history().steps == total


def test_a3cs_workers_and_their_simulators_end_when_the_parent_is_killed(tmp_path):
    options = "--agent a3c --steps 1e7 --evaluate-every 1e7 --env-option closes=False"
    with command(tmp_path, f"{TRAIN} {options}") as process:
        count = ["pgrep", "-c", "-x", "sleep", "-s", str(process.pid)]
        wait_until(lambda: int(subprocess.run(count, capture_output=True).stdout) == 2)
        process.kill()
    assert [file.name for file in (tmp_path / "run").iterdir()] == [".lock"]


def test_a_process_that_is_forked_during_a_run_can_be_terminated():
    helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[10])
    with stops.deferred():
        helper.start()
        helper.terminate()
        helper.join()
    assert helper.exitcode == -signal.SIGTERM


def test_a_stop_does_not_wait_for_an_evaluation(episode_lengths, tmp_path, monkeypatch):
    def interrupting(*arguments):
        signal.raise_signal(signal.SIGINT)
        return [0]

    monkeypatch.setattr("gluon_noisy.agents.run.evaluation.greedy_actions", interrupting)
    with pytest.raises(KeyboardInterrupt):
        train("toy/Single-v0", out=tmp_path, evaluation_envs=0, **QUICK)
    assert episode_lengths == [7] * 43 + [0]
    monkeypatch.undo()
    assert resume(tmp_path, progress=False) == 7
    assert [row["step"] for row in read_progress(tmp_path)] == ["301", "600"]


def test_an_ignored_signal_stays_ignored_as_under_nohup(tmp_path, monkeypatch):
    def hang_up(*arguments):
        signal.raise_signal(signal.SIGHUP)
        return [1.0]

    monkeypatch.setattr("gluon_noisy.agents.run.recorder.greedy_returns", hang_up)
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        train("toy/Timed-v0", out=tmp_path, **QUICK)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert RunFolder(tmp_path).read_history().steps == 600

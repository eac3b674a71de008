import os
import signal
import subprocess
import sys
import time

import pytest

from gluon_noisy.__main__ import main

from helpers import run_python

COMMAND = [sys.executable, "-m", "gluon_noisy"]


def test_train_then_evaluate_and_never_overwrite(tmp_path, capsys):
    arguments = ["train", "CartPole-v1", "--steps", "20", "--out", str(tmp_path)]
    main(arguments)
    assert "20/20" in capsys.readouterr().err
    main(["evaluate", str(tmp_path), "--episodes", "2"])
    assert [line[:9] for line in capsys.readouterr().out.splitlines()] == ["noise off", "noise on:"]
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(SystemExit, match="already holds a run"):
        main(arguments)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train CartPol-v1", "unknown environment 'CartPol-v1'"),
        ("train Pendulum-v1", "need discrete actions"),
        ("train CartPole-v1 --device gpu:99", "no such GPU"),
        ("train CartPole-v1 --device tpu", "device must be"),
        ("evaluate", "has no settings.json"),
    ],
)
def test_bad_commands_get_one_line(arguments, message, tmp_path):
    out = ["--out"] * arguments.startswith("train")
    with pytest.raises(SystemExit, match=message) as raised:
        main([*arguments.split(), *out, str(tmp_path / "run")])
    assert "\n" not in str(raised.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("module", "env_id", "extra"),
    [("gymnasium", "CartPole-v1", "agents"), ("ale_py", "ALE/Pong-v5", "atari")],
)
def test_a_missing_extra_is_named(module, env_id, extra, tmp_path):
    code = f"import sys; sys.modules['{module}'] = None; import gluon_noisy.__main__ as m; m.main()"
    with pytest.raises(AssertionError, match=rf"^gluon-noisy: .*\[{extra}\]"):
        run_python(code, "train", env_id, "--out", tmp_path)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def group_is_gone(group):
    states = subprocess.run(["ps", "-o", "stat=", "-s", str(group)], capture_output=True).stdout
    return all(state.startswith(b"Z") for state in states.split())


@pytest.mark.parametrize(
    ("agent", "stop"), [("dqn", signal.SIGINT), ("a3c", signal.SIGINT), ("a3c", signal.SIGKILL)]
)
def test_stopping_keeps_what_was_learned_and_leaves_no_process(agent, stop, tmp_path):
    arguments = ["train", "CartPole-v1", "--agent", agent, "--steps", "9999999", "--out", tmp_path]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until((tmp_path / "progress.csv").exists)
            # A terminal sends Ctrl-C to the whole group; a kill reaches the parent alone.
            (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
            assert process.wait(60) == (130 if stop == signal.SIGINT else -stop)
            wait_until(lambda: group_is_gone(process.pid))
        finally:
            process.kill()
    assert (tmp_path / "curves.png").exists() == (stop == signal.SIGINT)
    main(["evaluate", str(tmp_path), "--episodes", "1"])

import json
import os
import re
import resource
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from matplotlib.figure import Figure

from gluon_noisy.__main__ import main
from gluon_noisy.agents import evaluate, train
from gluon_noisy.agents.run.folder import RunFolder
from gluon_noisy.agents.settings import A3C_DEFAULTS, Settings

from helpers import FORMAT_1, run_python

COMMAND = [sys.executable, "-m", "gluon_noisy"]


def test_train_then_evaluate_and_never_overwrite(tmp_path, capsys):
    arguments = ["train", "CartPole-v1", "--steps", "20", "--out", str(tmp_path)]
    main(arguments)
    assert "step 20 of 20" in capsys.readouterr().err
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
        ("train my_env.py", "gymnasium.register"),
        ("train nowhere:Reach-v0", "cannot import 'nowhere'.*gymnasium.register"),
        ("train json:Reach", "unknown environment.*gymnasium.register"),
        ("train CartPole-v1 --steps 2.5", "steps must be an integer"),
        ("resume", "has no settings.json"),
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


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(tmp_path, capsys, monkeypatch):
    scores = iter([[5.0], [1.0]] * 2)
    monkeypatch.setattr("gluon_noisy.agents.run.recorder.greedy_returns", lambda *_: next(scores))
    arguments = ["train", "toy/Timed-v0", "--steps", "20", "--evaluate-every", "10", "--out"]
    main([*arguments, str(tmp_path / "lines")])
    assert capsys.readouterr().err == (
        "step 10 of 20: return 5.00, best 5.00\nstep 20 of 20: return 1.00, best 5.00\n"
    )
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main([*arguments, str(tmp_path / "bar")])
    assert re.search(r"20/20 .*return 1.00, best 5.00", capsys.readouterr().err.split("\r")[-1])


def test_cut_episodes_get_a_plain_line(tmp_path, capsys):
    main(f"train toy/Endless-v0 --steps 5 --evaluation-step-limit 9 --out {tmp_path}".split())
    capsys.readouterr()
    main(["evaluate", str(tmp_path), "--episodes", "2"])
    said = set(capsys.readouterr().err.splitlines())
    assert len(said) == 1
    assert said.pop().startswith(
        "gluon-noisy: 2 of 2 evaluation episodes of toy/Endless-v0 were cut"
    )


def test_relative_paths_stay_put_if_the_environment_changes_folder(register, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    env_id = register(lambda: os.chdir(elsewhere) or gym.make("toy/Timed-v0").unwrapped)
    for use in (
        lambda: main(["train", env_id, "--steps", "5", "--out", "run"]),
        lambda: main(["resume", "run", "--steps", "9"]),
        lambda: train(env_id, out="other", steps=5, progress=False),
        lambda: main(["evaluate", "run", "other", "--episodes", "1", "--plot", "curves.png"]),
    ):
        monkeypatch.chdir(tmp_path)
        use()
    assert {x.name for x in tmp_path.iterdir()} == {"run", "other", "curves.png", "elsewhere"}
    assert not list(elsewhere.iterdir())


def test_every_setting_is_an_option_with_its_meaning_and_default(capsys, tmp_path):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = "".join(capsys.readouterr().out.split())
    first = text[text.index("whatmostrunsneed:") : text.index("theenvironment:")]
    assert re.findall("--[a-z]+", first) == [
        "--out",
        "--agent",
        "--exploration",
        "--steps",
        "--seed",
    ]
    for field in fields(Settings)[2:]:
        assert f"--{field.name.replace('_', '-')}" in text
        assert "".join(field.metadata["meaning"].split()) + "(default:" in text
    assert f"(default:{Settings.steps};{A3C_DEFAULTS['steps']}fora3c;" in text
    options = "--steps 1e1 --agent DQN --learning-rate 1e-4 --hidden-units 5 --no-double-q"
    env = " --env-option ".join(
        ["", "is_slippery=false", "map_name=8x8", "reward_schedule=(5,0,0)"]
    )
    main(
        [
            "train",
            "FrozenLake-v1",
            *f"{options} {env} --evaluation-episodes 1".split(),
            "--out",
            str(tmp_path),
        ]
    )
    stored = RunFolder(tmp_path).read_settings()
    assert (stored.steps, stored.agent, stored.learning_rate) == (10, "dqn", 1e-4)
    assert (stored.hidden_units, stored.double_q) == (5, False)
    assert stored.env_options == {
        "is_slippery": False,
        "map_name": "8x8",
        "reward_schedule": (5, 0, 0),
    }
    assert RunFolder(tmp_path).read_spaces()[0].n == 64


def test_the_last_line_scores_new_episodes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("gluon_noisy.agents.run.recorder.greedy_returns", lambda *_: [499.0])
    main(["train", "CartPole-v1", "--steps", "5", "--out", str(tmp_path)])
    score = np.mean(evaluate(tmp_path)["off"])
    assert score < 400
    assert f"mean return {score:.2f} " in capsys.readouterr().out


OWN_MODULE = """
import gymnasium
open("imported", "w").close()
gymnasium.register("Reach-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=9)
"""


def test_only_a_module_on_the_command_line_is_imported(tmp_path):
    def command(*arguments):
        (tmp_path / "imported").unlink(missing_ok=True)
        script = Path(sys.executable).with_name("gluon-noisy")  # `python -m` would search here
        result = subprocess.run([script, *arguments], cwd=tmp_path, capture_output=True, text=True)
        return result, (tmp_path / "imported").exists()

    (tmp_path / "mymodule.py").write_text(OWN_MODULE)
    assert command("train", "mymodule:Reach-v0", "--steps", "5", "--out", "run")[0].returncode == 0
    result, was_imported = command("evaluate", "run")
    assert "add `--import mymodule`" in result.stderr
    assert not was_imported
    assert "noise on" in command("evaluate", "run", "--import", "mymodule")[0].stdout


@pytest.mark.parametrize("command", ["evaluate", "resume"])
@pytest.mark.parametrize(
    ("env_id", "message"), [("this:CartPole-v1", "`--import this`"), ("a; b:C-v1", "not an id")]
)
def test_a_run_folder_is_data(command, env_id, message, tmp_path):
    saved = json.loads((FORMAT_1 / "settings.json").read_text())
    (tmp_path / "settings.json").write_text(json.dumps({**saved, "env_id": env_id}))
    with pytest.raises(SystemExit, match=message):
        main([command, str(tmp_path)])
    assert "this" not in sys.modules


def test_several_runs_give_one_table_and_one_plot(tmp_path, capsys, monkeypatch):
    means = {"a": 1, "b": 2, "c": 6, "slow": 4}
    saved = json.loads((FORMAT_1 / "settings.json").read_text())
    for name, seed in means.items():
        shutil.copytree(FORMAT_1, tmp_path / name)
        own = {"seed": seed, "learning_rate": 0.5 if name == "slow" else 0.25}
        (tmp_path / name / "settings.json").write_text(json.dumps(saved | own))
    monkeypatch.setattr(
        "gluon_noisy.agents.cli.command.evaluate",
        lambda path: {"off": [means[path.name] + x for x in (-1, 1)]},
    )
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda self, file: figures.append(self))
    main(["evaluate", *(str(tmp_path / name) for name in [*means, "a"]), "--plot", "curves.png"])
    rows = [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()[1:-1]]
    # The sample deviation is √7, and Student's t for two degrees of freedom is 4.3027.
    assert rows == [
        ["CartPole-v1", "dueling, paper, learning_rate=0.25", "3", "9,000", "3.00 (-3.57 to 9.57)"],
        ["CartPole-v1", "dueling, paper, learning_rate=0.5", "1", "9,000", "4.00"],
    ]
    lines = figures[0].axes[0].lines
    assert [line.get_color() for line in lines] == ["C2"] * 3 + ["C4"]  # paper's, then a spare
    assert max(lines[0].get_ydata()) == 163.3


@pytest.mark.parametrize("name", ["play.mp4", "play.gif"])
def test_a_video_has_a_frame_for_each_observation(name, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    main(["evaluate", str(FORMAT_1), "--episodes", "1", "--video", str(tmp_path / name)])
    steps = float(re.search(r"mean return ([\d.]+)", capsys.readouterr().out)[1])
    frames = list(imageio_ffmpeg.read_frames(str(tmp_path / name)))[1:]
    assert len(frames) == steps + 1
    assert frames[0] != frames[-1]


def test_a_failed_write_gives_a_message_and_keeps_the_run(tmp_path):
    main(
        [
            "train",
            "CartPole-v1",
            "--steps",
            "5",
            "--evaluation-episodes",
            "1",
            "--out",
            str(tmp_path),
        ]
    )
    before = (tmp_path / "state.npz").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(SystemExit, match=r"cannot write .*state\.npz: File too large$"):
            main(["resume", str(tmp_path), "--steps", "10"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "state.npz").read_bytes() == before
    main(["resume", str(tmp_path)])

"""The arguments of the ``gluon-noisy`` command, and what it prints."""

from __future__ import annotations

import argparse
import ast
import importlib
import os
import sys
from contextlib import suppress
from dataclasses import Field
from pathlib import Path
from statistics import mean, pstdev
from typing import Any

from .. import settings
from ..run.evaluation import evaluate
from ..run.folder import RunFolder
from ..run.plots import comparison_figure
from ..run.training import resume, train
from . import comparison
from .video import record_video

_OTHER_DEFAULTS = {
    "for a3c": settings.A3C_DEFAULTS,
    "for images": settings.IMAGE_DEFAULTS,
    "for Atari": settings.ATARI_DEFAULTS,
}


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser("gluon-noisy", description="Train NoisyNet agents.")
    commands = main.add_subparsers(dest="command", required=True)

    def add_command(name: str, meaning: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=meaning, argument_default=argparse.SUPPRESS)
        command.add_argument(
            "--import",
            dest="modules",
            action="append",
            metavar="MODULE",
            help="a module that registers the environment; the current folder is searched first",
        )
        return command

    command = add_command("train", "train an agent")
    command.add_argument(
        "env_id", metavar="ENV_ID", help="a Gymnasium id, such as CartPole-v1 or mymodule:Name-v0"
    )
    command.add_argument("--out", required=True, metavar="DIR", help="a new folder for the run")
    command.add_argument(
        "--env-option",
        dest="env_options",
        action="append",
        type=_env_option,
        metavar="KEY=VALUE",
        help="an argument for the environment, such as is_slippery=False; may be repeated",
    )
    for option in settings.options():
        _add_setting(command, option)

    command = add_command("resume", "continue a run that was stopped, or make it longer")
    command.add_argument("folder", metavar="DIR")
    command.add_argument(
        "--steps", type=number, metavar="N", help="the new total (default: the planned one)"
    )

    command = add_command("evaluate", "score the best policy of one run, or compare several")
    command.add_argument("folders", nargs="+", metavar="DIR")
    command.add_argument("--episodes", type=number, metavar="N", help="for each run (default: 100)")
    command.add_argument("--seed", type=number, metavar="S", help="picks the episodes (default: 0)")
    command.add_argument(
        "--evaluation-envs",
        type=number,
        metavar="N",
        help="the most copies of the environment to open (default: as in training)",
    )
    command.add_argument("--plot", metavar="FILE", help="draw the runs' curves: .png, .svg or .pdf")
    command.add_argument("--video", metavar="FILE", help="record one episode: .mp4 or .gif")
    return main


def _add_setting(command: argparse.ArgumentParser, option: Field) -> None:
    defaults = ["unset" if option.default is None else str(option.default)]
    defaults += [
        f"{x[option.name]} {case}" for case, x in _OTHER_DEFAULTS.items() if option.name in x
    ]
    parsing: dict[str, Any] = {
        "bool": {"action": argparse.BooleanOptionalAction},
        "int": {"type": number, "metavar": "N"},
        "float": {"type": number, "metavar": "X"},
        "str": {"type": str.lower, "choices": option.metadata.get("choices")},
    }
    command.add_argument(
        f"--{option.name.replace('_', '-')}",
        help=f"{option.metadata['meaning']} (default: {'; '.join(defaults)})",
        **parsing[settings.kind_of(option)],
    )


def number(text: str) -> float:
    """argparse puts this function's name in its message."""
    with suppress(ValueError):
        return int(text)
    return float(text)


def _env_option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip().isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    key, value = key.strip(), value.strip()
    # As text, "false" would count as true.
    words = {"true": True, "false": False, "none": None, "null": None}
    if value.lower() in words:
        return key, words[value.lower()]
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        if value.startswith(("(", "[", "{")):
            raise argparse.ArgumentTypeError(f"{value!r} is not a Python literal") from None
        return key, value


def run(command: str, modules: list[str] | None = None, **options: Any) -> None:
    module, colon, _ = options.get("env_id", "").partition(":")
    for name in [*(modules or ()), *[module] * len(colon)]:
        _import(name)
    if command == "evaluate":
        _evaluate(**options)
        return
    if command == "train":
        train(**{**options, "env_options": dict(options.get("env_options", ()))})
    else:
        resume(**options)
    folder = options.get("out") or options["folder"]
    episodes = min(100, 10 * RunFolder(folder).read_settings().evaluation_episodes)
    returns = evaluate(folder, episodes, with_noise=False)["off"]
    print(f"On new episodes, the best policy has {_summary(returns)}. The run is in {folder}")


def _import(module: str) -> None:
    """The current folder comes first for this module, and last for any that it imports later."""
    folder = os.getcwd()
    sys.path.insert(0, folder)
    try:
        importlib.import_module(module)
    except (ModuleNotFoundError, TypeError) as error:
        raise ImportError(
            f"cannot import {module!r} from {folder}: {error}. {settings.HOW_TO_REGISTER}"
        ) from error
    finally:
        sys.path.remove(folder)
        sys.path.append(folder)


def _evaluate(folders: list[str], plot: str = "", video: str = "", **options: Any) -> None:
    runs = [RunFolder(folder) for folder in {Path(x).resolve(): x for x in folders}.values()]
    if video and len(runs) > 1:
        raise ValueError("--video takes one run")
    for each in runs:
        each.settings_to_run()
    groups = comparison.grouped(runs)
    if plot:
        curves = {key: [each.read_progress() for each in group] for key, group in groups.items()}
        comparison_figure(curves).savefig(plot)
    if video:
        record_video(runs[0], video, settings.check_number("seed", options.get("seed", 0), True, 0))
    returns = {each: evaluate(each.path, **options) for each in runs}
    if len(runs) > 1:
        print(comparison.table(groups, returns))
    else:
        for noise, values in returns[runs[0]].items():
            print(f"noise {noise}: {_summary(values)}")


def _summary(returns: list[float]) -> str:
    return f"mean return {mean(returns):.2f} (sd {pstdev(returns):.2f}, {len(returns)} episodes)"

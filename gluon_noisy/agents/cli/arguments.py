"""The arguments of the ``gluon-noisy`` command."""

from __future__ import annotations

import argparse
import ast
from contextlib import suppress
from dataclasses import Field
from pathlib import Path
from typing import Any

from .. import settings

_OTHER_DEFAULTS: dict[str, Any] = {
    "for a3c": settings.A3C_DEFAULTS,
    "for deep": settings.DEEP_DEFAULTS,
    "for images": settings.IMAGE_DEFAULTS,
    "for Atari": settings.ATARI_DEFAULTS,
}


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser("gluon-noisy", description="Train NoisyNet agents.")
    commands = main.add_subparsers(dest="command", required=True)
    for name, meaning, add_arguments in [
        ("train", "train an agent", _add_train),
        ("resume", "continue a run that was stopped, or make it longer", _add_resume),
        ("evaluate", "score the best policy of one run, or compare several", _add_evaluate),
    ]:
        add_arguments(commands.add_parser(name, help=meaning, argument_default=argparse.SUPPRESS))
    return main


def _add_train(command: argparse.ArgumentParser) -> None:
    command.usage = "gluon-noisy train ENV_ID --out DIR [options]"
    command.add_argument(
        "env_id", metavar="ENV_ID", help="a Gymnasium id, such as CartPole-v1 or mymodule:Name-v0"
    )
    groups = {topic: command.add_argument_group(topic) for topic in settings.TOPICS}
    groups[settings.FIRST].add_argument(
        "--out", required=True, type=_path, metavar="DIR", help="a new folder for the run"
    )
    groups[settings.ENVIRONMENT].add_argument(
        "--env-option",
        dest="env_options",
        action="append",
        type=_env_option,
        metavar="KEY=VALUE",
        help="an argument for the environment, such as is_slippery=False; may be repeated",
    )
    _add_import(groups[settings.ENVIRONMENT])
    for option in settings.options():
        _add_setting(groups[option.metadata["topic"]], option)


def _add_resume(command: argparse.ArgumentParser) -> None:
    command.add_argument("folder", type=_path, metavar="DIR")
    command.add_argument(
        "--steps", type=number, metavar="N", help="the new total (default: the planned one)"
    )
    _add_import(command)


def _add_evaluate(command: argparse.ArgumentParser) -> None:
    command.add_argument("folders", nargs="+", type=_path, metavar="DIR")
    command.add_argument("--episodes", type=number, metavar="N", help="for each run (default: 100)")
    command.add_argument("--seed", type=number, metavar="S", help="picks the episodes (default: 0)")
    command.add_argument(
        "--evaluation-envs",
        type=number,
        metavar="N",
        help="the most copies of the environment to open (default: as in training)",
    )
    command.add_argument(
        "--plot", type=_path, metavar="FILE", help="draw the runs' curves: .png, .svg or .pdf"
    )
    command.add_argument(
        "--video", type=_path, metavar="FILE", help="record one episode: .mp4 or .gif"
    )
    _add_import(command)


def _add_import(command: Any) -> None:
    command.add_argument(
        "--import",
        dest="modules",
        action="append",
        metavar="MODULE",
        help="a module that registers the environment; the current folder is searched first",
    )


def _add_setting(command: Any, option: Field) -> None:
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


def _path(text: str) -> str:
    return str(Path(text).absolute())  # an environment may change the current folder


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

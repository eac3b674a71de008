"""Telling our refusals from the errors of a user's own code, which keep their traceback."""

from __future__ import annotations

import traceback

from .. import stops

WRAP_IT = "Mend the environment, or register a wrapped one with gymnasium.register"


class Misfit(ValueError):
    """An environment gave something that the agents cannot learn from."""

    def __str__(self) -> str:
        return f"{self.args[0]}. {WRAP_IT}"


def came_from_an_environment(error: BaseException) -> bool:
    """Whether it rose from outside code that this folder called, directly or through `stops`."""
    modules = _modules(error)
    return any(
        caller.startswith((f"{__package__}.", stops.__name__))
        and not called.startswith("gluon_noisy.")
        for caller, called in zip(modules, modules[1:])
    )


def is_gymnasiums_own(error: BaseException) -> bool:
    """Whether Gymnasium raised it with none of the user's code running."""
    packages = {module.partition(".")[0] for module in _modules(error)}
    return packages <= {"gluon_noisy", "gymnasium"}


def _modules(error: BaseException) -> list[str]:
    frames = traceback.walk_tb(error.__traceback__)
    return [frame.f_globals.get("__name__", "") for frame, _ in frames]

"""What the ``gluon-noisy`` command does, prints, and says when it ends early."""

from __future__ import annotations

import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import mean, pstdev
from typing import Any, Callable

from tqdm import tqdm

from .. import settings, stops
from ..envs.errors import came_from_an_environment
from ..envs.ids import import_users_module, module_of
from ..run.evaluation import EpisodesCut, evaluate
from ..run.folder import RunFolder
from ..run.plots import comparison_figure
from ..run.training import resume, train
from . import arguments, comparison
from .video import record_video


def main(argv: Sequence[str] | None) -> None:
    options = vars(arguments.parser().parse_args(argv))
    command, modules = options.pop("command"), options.pop("modules", [])
    folder = options.get("out") or options.get("folder")

    def stop(number: int, _: Any) -> None:
        with suppress(OSError):  # after SIGHUP there is no terminal
            print(f"gluon-noisy: stopped{_how_to_resume(folder, modules)}", file=sys.stderr)
        sys.exit(128 + number)

    try:
        with stops.handled_by(stop), _plain_notes():
            if module := module_of(options.get("env_id", "")):
                modules.append(module)
            for module in modules:
                import_users_module(module)
            _COMMANDS[command](**options)
    except (ValueError, ImportError, OSError, MemoryError) as error:
        if came_from_an_environment(error):
            raise
        sys.exit(f"gluon-noisy: {str(error) or 'out of memory'}")


def _how_to_resume(folder: str | None, modules: list[str]) -> str:
    if folder is None or not Path(folder, "settings.json").exists():
        return ""
    imports = [word for module in modules for word in ("--import", module)]
    return f". To go on: {shlex.join(['gluon-noisy', 'resume', folder, *imports])}"


@contextmanager
def _plain_notes() -> Iterator[None]:
    """Print our own warnings as one line, with no source code."""
    show_as_usual = warnings.showwarning

    def show(message: Any, category: Any, *place: Any, **more: Any) -> None:
        if category is EpisodesCut:
            tqdm.write(f"gluon-noisy: {message}", sys.stderr)
        else:
            show_as_usual(message, category, *place, **more)

    with warnings.catch_warnings():
        warnings.simplefilter("always", EpisodesCut)
        warnings.showwarning = show
        yield


def _train(env_options: Sequence[tuple[str, Any]] = (), **options: Any) -> None:
    train(env_options=dict(env_options), **options)
    _score_the_result(options["out"])


def _resume(**options: Any) -> None:
    resume(**options)
    _score_the_result(options["folder"])


def _score_the_result(folder: str) -> None:
    episodes = min(100, 10 * RunFolder(folder).read_settings().evaluation_episodes)
    returns = evaluate(folder, episodes, with_noise=False)["off"]
    print(f"On new episodes, the best policy has {_summary(returns)}. The run is in {folder}")


def _evaluate(folders: list[str], plot: str = "", video: str = "", **options: Any) -> None:
    distinct = {Path(folder).resolve(): folder for folder in folders}
    runs = [RunFolder(folder) for folder in distinct.values()]
    if video and len(runs) > 1:
        raise ValueError("--video takes one run")
    for each in runs:
        each.settings_to_run()
    groups = comparison.grouped(runs)
    if plot:
        curves = {
            key: [each.read_history().rows for each in group] for key, group in groups.items()
        }
        comparison_figure(curves).savefig(plot)
    if video:
        seed = settings.check_number("seed", options.get("seed", 0), whole=True, low=0)
        record_video(runs[0], video, seed)
    returns = {each: evaluate(each.path, **options) for each in runs}
    if len(runs) > 1:
        print(comparison.table(groups, returns))
    else:
        for noise, values in returns[runs[0]].items():
            print(f"noise {noise}: {_summary(values)}")


def _summary(returns: list[float]) -> str:
    return f"mean return {mean(returns):.2f} (sd {pstdev(returns):.2f}, {len(returns)} episodes)"


_COMMANDS: dict[str, Callable[..., None]] = {
    "train": _train,
    "resume": _resume,
    "evaluate": _evaluate,
}

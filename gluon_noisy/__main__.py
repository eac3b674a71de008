"""The ``gluon-noisy`` command, and how it ends. `agents/cli/command.py` has its arguments."""

from __future__ import annotations

import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def main(argv: Sequence[str] | None = None) -> None:
    options: dict[str, Any] = {}

    def stop(number: int, *_: Any) -> None:
        print(f"gluon-noisy: stopped{_how_to_resume(options)}", file=sys.stderr)
        sys.exit(128 + number)

    before = signal.signal(signal.SIGTERM, stop)
    try:
        from .agents.cli import command

        options.update(vars(command.parser().parse_args(argv)))
        command.run(**options)
    except (ValueError, ImportError, OSError, MemoryError) as error:
        sys.exit(f"gluon-noisy: {str(error) or 'out of memory'}")
    except KeyboardInterrupt:
        stop(signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, before)


def _how_to_resume(options: dict[str, Any]) -> str:
    folder = options.get("out") or options.get("folder")
    if folder is None or not Path(folder, "settings.json").exists():
        return ""
    modules = [*options.get("modules", ()), *options.get("env_id", "").split(":")[:-1]]
    imports = [word for module in modules for word in ("--import", module)]
    return f". To go on: {shlex.join(['gluon-noisy', 'resume', folder, *imports])}"


if __name__ == "__main__":
    main()

"""The entry point of the ``gluon-noisy`` command, which is in `agents/cli/`."""

from __future__ import annotations

import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> None:
    try:
        from .agents.cli import command
    except ImportError as error:  # the agents extra is missing
        sys.exit(f"gluon-noisy: {error}")
    command.main(argv)


if __name__ == "__main__":
    main()

"""Showing a run's progress: a bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import sys

from tqdm import tqdm


class Progress:
    def __init__(self, steps: int, total: int, is_shown: bool) -> None:
        has_bar = is_shown and sys.stderr.isatty()
        self._bar = tqdm(initial=steps, total=total, unit="step", disable=not has_bar)
        self._has_lines = is_shown and not has_bar
        self._steps, self._total = steps, total

    def advance_to(self, steps: int) -> None:
        self._bar.update(steps - self._steps)
        self._steps = steps

    def show_evaluation(self, latest: float, best: float) -> None:
        returns = f"return {latest:.2f}, best {best:.2f}"
        self._bar.set_postfix_str(returns)
        if self._has_lines:
            print(
                f"step {self._steps:,} of {self._total:,}: {returns}", file=sys.stderr, flush=True
            )

    def close(self) -> None:
        self._bar.close()

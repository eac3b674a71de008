"""Refusing a run that cannot fit in the machine's memory."""

from __future__ import annotations

import os


def check_fits(bytes_by_purpose: dict[str, int]) -> None:
    needed = sum(bytes_by_purpose.values())
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        largest = max(bytes_by_purpose, key=bytes_by_purpose.__getitem__)
        raise ValueError(
            f"needs about {needed / 2**30:,.0f} GiB of memory, most of it for {largest}, "
            f"but this machine has {present / 2**30:,.0f} GiB"
        )

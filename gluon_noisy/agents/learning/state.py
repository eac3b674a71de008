"""What a run needs in order to go on."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np


class RunState:
    """Each part of a run names the arrays that it changes in place. They are saved together."""

    def __init__(self, saved: dict[str, np.ndarray] | None = None) -> None:
        self.steps_before = 0  # taken before this process began
        self._arrays: dict[str, Any] = dict(saved or {})

    def keep(self, name: str, *arrays: Any) -> None:
        """Give NumPy or MXNet arrays their saved values, if any, and save them from now on."""
        for index, array in enumerate(arrays):
            key = f"{name} {index}" if len(arrays) > 1 else name
            if (saved := self._arrays.get(key)) is not None:
                if saved.shape != array.shape:
                    raise ValueError(
                        f"the saved {key} has shape {saved.shape}, but the run's settings and "
                        f"environment now need {array.shape}"
                    )
                array[:] = saved
            self._arrays[key] = array

    @property
    def has_learned(self) -> bool:
        return "adam 0" in self._arrays and bool(self._arrays["adam 0"][0])  # it counts the updates

    def snapshot(self) -> dict[str, np.ndarray]:
        return {
            key: x.asnumpy() if isinstance(x, mx.nd.NDArray) else x.copy()
            for key, x in self._arrays.items()
        }

"""What a run needs in order to go on."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block

from ... import sigma_bar


class RunState:
    """Each part of a run names the arrays that it changes in place. They are saved together."""

    def __init__(self, saved: dict[str, np.ndarray] | None = None) -> None:
        self.steps_before = 0  # taken before this process began
        self._arrays: dict[str, Any] = dict(saved or {})
        self._noisy_blocks: dict[str, Block] = {}
        self.first_sigma_bar: dict[str, float] = {}

    def watch_noise(self, block: Block, prefix: str = "") -> None:
        """Report the Σ̄ of `block` from now on. Call it while its weights are still new."""
        self._noisy_blocks[prefix] = block
        self.first_sigma_bar = self.sigma_bar() | self.first_sigma_bar

    def sigma_bar(self) -> dict[str, float]:
        return {
            prefix + layer: value
            for prefix, block in self._noisy_blocks.items()
            for layer, value in sigma_bar(block).items()
        }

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

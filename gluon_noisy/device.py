"""Device selection."""

from __future__ import annotations

import mxnet as mx

from ._checks import check_integer


def try_gpu(index: int = 0) -> mx.Context:
    """Return ``mx.gpu(index)`` where that GPU exists, else ``mx.cpu()``."""
    index = check_integer("index", index, minimum=0)
    return mx.gpu(index) if index < mx.context.num_gpus() else mx.cpu()

"""Device selection."""

from __future__ import annotations

from pathlib import Path

import mxnet as mx

from ._checks import check_integer


def try_gpu(index: int = 0) -> mx.Context:
    """Return ``mx.gpu(index)`` where that GPU exists, else ``mx.cpu()``.

    It is an error if a CUDA build of MXNet is installed but the CPU build has overwritten it.
    """
    index = check_integer("index", index, minimum=0)
    for record in Path(mx.__file__).parent.parent.glob("mxnet_cu*.dist-info"):
        if not mx.runtime.Features().is_enabled("CUDA"):
            name, _, version = record.stem.partition("-")
            name = name.replace("_", "-")
            raise RuntimeError(
                f"{name} is installed, but the CPU build of MXNet has overwritten it. Run "
                "`pip uninstall -y mxnet && "
                f"pip install --force-reinstall --no-deps {name}=={version}`"
            )
    return mx.gpu(index) if index < mx.context.num_gpus() else mx.cpu()

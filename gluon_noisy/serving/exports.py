"""`export` and `export_onnx`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import mxnet as mx
from mxnet.gluon import Block

from .._checks import check_choice
from .._files import replacing, save_arrays
from .._gluon import blocks
from . import noise_input
from .tracing import example_arguments, trace


def export(
    net: Block, path: str | os.PathLike[str], example: Any, noise: str = "off"
) -> tuple[str, str]:
    """Write ``{path}-symbol.json`` and ``{path}-0000.params``, and return their names.

    `net` need not be hybridized, and keeps its noise mode. A failure keeps any earlier files.

    Parameters
    ----------
    net : Block
    path : path
        The prefix of both files, in a folder that exists.
    example : array, or tuple of arrays
        An input batch. The graph's input is ``data``, or ``data0``, ``data1``, ... for several.
    noise : {"off", "held", "input", "fresh"}
        "off" and "held" give plain FullyConnected nodes, as `to_dense` does. With "input", the
        graph takes one more input, ``noise``: a row of standard normal numbers for each request.
        With "fresh", it draws new noise at every call.
    """
    check_choice("noise", noise, ("off", "held", "input", "fresh"))
    symbol_file, params_file = f"{os.fspath(path)}-symbol.json", f"{os.fspath(path)}-0000.params"
    with replacing(symbol_file, params_file) as (new_symbol, new_params):
        graph = trace(net, example_arguments(net, example), noise)
        auxiliary = set(graph.symbol.list_auxiliary_states())
        Path(new_symbol).write_text(graph.symbol.tojson(), "utf-8")
        arrays = {
            f"{'aux' if name in auxiliary else 'arg'}:{name}": array
            for name, array in graph.parameters.items()
        }
        save_arrays(lambda file: mx.nd.save(file, arrays), new_params)
    return symbol_file, params_file


def export_onnx(
    net: Block,
    path: str | os.PathLike[str],
    example: Any,
    noise: str = "off",
    batch_axis: int | Sequence[int | None] | None = 0,
) -> str:
    """Write `net` to the ONNX file `path`, for any batch size, and return its name.

    The arguments are those of `export`, but `noise` cannot be "fresh". The file is written only
    if onnxruntime agrees with MXNet on `example`, and on random inputs in other batch sizes. It
    needs the ``onnx`` extra.

    `batch_axis` is the axis that takes any size: one for all inputs, or one for each array in
    `example`. None means that an input has a fixed shape.
    """
    check_choice("noise", noise, ("off", "held", "input"))
    try:
        from .onnx_model import write_onnx
    except ImportError as error:
        raise ImportError(
            "export_onnx needs MXNet 1.9 and the onnx extra: "
            f"run `pip install '.[onnx]'` in the gluon_noisy folder ({error})"
        ) from error
    with replacing(os.fspath(path)) as (new_file,):
        arguments = example_arguments(net, example)
        axes = _batch_axes(batch_axis, blocks.flatten(arguments)[0])
        first_axis = next(iter(axes.values()))
        graph = trace(net, arguments, noise, first_axis or 0)
        write_onnx(new_file, graph, axes | {noise_input.NAME: None if first_axis is None else 0})
    return os.fspath(path)


def _batch_axes(batch_axis: Any, arrays: list[mx.nd.NDArray]) -> dict[str, int | None]:
    count, names = len(arrays), blocks.input_names(len(arrays))
    axes = batch_axis if isinstance(batch_axis, (tuple, list)) else [batch_axis] * count
    if len(axes) != count:
        raise ValueError(
            f"batch_axis must be one axis, or one for each of the {count} array(s) in example, "
            f"got {batch_axis!r}"
        )
    by_name = dict(zip(names, axes))
    for name, x in zip(names, arrays):
        if (axis := by_name[name]) is not None:
            if not isinstance(axis, Integral) or axis not in range(-x.ndim, x.ndim):
                raise ValueError(
                    f"batch_axis {axis!r} is not an axis of {name}, of shape {x.shape}"
                )
            by_name[name] = int(axis) % x.ndim
    return by_name

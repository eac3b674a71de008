"""Writing a network as files that need nothing of this package."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Block
from mxnet.gluon.parameter import DeferredInitializationError

from . import _gluon
from ._checks import check_choice, check_initialised
from .convert import copy_with, to_dense
from .layer import blocks_by_path


class Graph(NamedTuple):
    symbol: mx.sym.Symbol
    inputs: dict[str, mx.nd.NDArray]
    parameters: dict[str, mx.nd.NDArray]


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
    noise : {"off", "held", "fresh"}
        "off" and "held" give plain FullyConnected nodes, as `to_dense` does. With "fresh", the
        graph draws new noise at every call.
    """
    check_choice("noise", noise, ("off", "held", "fresh"))
    symbol_file, params_file = f"{os.fspath(path)}-symbol.json", f"{os.fspath(path)}-0000.params"
    with _replacing(symbol_file, params_file) as (new_symbol, new_params):
        graph = _trace(net, example, noise)
        auxiliary = set(graph.symbol.list_auxiliary_states())
        graph.symbol.save(new_symbol)
        mx.nd.save(
            new_params,
            {f"{'aux' if k in auxiliary else 'arg'}:{k}": v for k, v in graph.parameters.items()},
        )
    return symbol_file, params_file


def export_onnx(net: Block, path: str | os.PathLike[str], example: Any, noise: str = "off") -> str:
    """Write `net` to the ONNX file `path`, for any batch size, and return its name.

    The arguments are those of `export`, but `noise` is "off" or "held". The file is written only
    if onnxruntime agrees with MXNet on `example`. It needs the ``onnx`` extra.
    """
    check_choice("noise", noise, ("off", "held"))
    try:
        from ._onnx import to_onnx
    except ImportError as error:
        raise ImportError(
            "export_onnx needs MXNet 1.9 and the onnx extra: "
            f"run `pip install '.[onnx]'` in the gluon_noisy folder ({error})"
        ) from error
    with _replacing(os.fspath(path)) as (new_file,):
        Path(new_file).write_bytes(to_onnx(*_trace(net, example, noise)))
    return os.fspath(path)


def _trace(net: Block, example: Any, noise: str) -> Graph:
    blocks_by_path(net)  # rejects what is not a Block
    arguments = _as_arrays(example if isinstance(example, (tuple, list)) else [example], net)
    _finish_deferred_shapes(net, arguments)
    twin = copy_with(net, []) if noise == "fresh" else to_dense(net, noise)
    twin.apply(_gluon.drop_hooks)

    arrays, layout = _gluon.flatten(arguments)
    inputs = dict(zip(_gluon.input_names(len(arrays)), (x.as_nd_ndarray() for x in arrays)))
    variables = [mx.sym.var(name) for name in inputs]
    if mx.util.is_np_array():
        variables = [x.as_np_ndarray() for x in variables]
    try:
        outputs, _ = _gluon.flatten(twin(*_gluon.regroup(variables, layout)))
    except (TypeError, AttributeError, AssertionError, NotImplementedError) as error:
        raise ValueError(
            f"net cannot be traced with the {len(arguments)} input(s) in example; it must take "
            f"that many, and be made of HybridBlocks that would hybridize: {error}"
        ) from error
    symbol = mx.sym.Group([x.as_nd_ndarray() for x in outputs])

    used = set(symbol.list_inputs())
    inputs = {name: x for name, x in inputs.items() if name in used}
    parameters = {
        p.name: _gluon.mean_over_contexts(p).as_nd_ndarray()
        for p in twin.collect_params().values()
        if p.name in used
    }
    try:
        symbol.infer_shape_partial(**{name: x.shape for name, x in inputs.items()})
    except mx.MXNetError as error:
        raise ValueError(f"example does not fit net: {error}") from None
    return Graph(symbol, inputs, parameters)


def _as_arrays(example: Any, net: Block) -> Any:
    if isinstance(example, (tuple, list)):
        return [_as_arrays(x, net) for x in example]
    if isinstance(example, mx.nd.NDArray):
        return example
    if not isinstance(example, np.ndarray):
        raise TypeError(
            "example must be an MXNet or NumPy array, or a tuple of them for several inputs, "
            f"got {type(example).__name__}"
        )
    # NumPy's default float64 stands for whichever float type the network has.
    dtypes = [p.dtype for p in net.collect_params().values()]
    dtype = dtypes[0] if dtypes and example.dtype == np.float64 else example.dtype
    array = mx.nd.array(example, dtype=dtype)
    return array.as_np_ndarray() if mx.util.is_np_array() else array


def _finish_deferred_shapes(net: Block, arguments: list[Any]) -> None:
    """Do what the first call would do, so that `net` and its export have the same weights."""
    deferred = []
    for parameter in net.collect_params().values():
        try:
            parameter.list_data()
        except DeferredInitializationError:
            deferred.append(parameter)
        except RuntimeError:
            check_initialised([parameter])
    if deferred:
        arrays, layout = _gluon.flatten(arguments)
        ctx = deferred[0].list_ctx()[0]
        with mx.autograd.pause():
            net(*_gluon.regroup([x.as_in_context(ctx) for x in arrays], layout))


@contextmanager
def _replacing(*targets: str) -> Iterator[list[str]]:
    """Yield a scratch name for each target, then move all of them into place, or none."""
    folder = Path(targets[0]).parent
    if not folder.is_dir():
        raise FileNotFoundError(f"the folder of path, {str(folder)!r}, does not exist: create it")
    for target in targets:
        if os.path.isdir(target):
            raise IsADirectoryError(f"path must name a file, but {target!r} is a folder")
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        drafts = [os.path.join(scratch, str(i)) for i in range(len(targets))]
        yield drafts
        # The last move either happens or does not; only the earlier ones may need undoing.
        earlier = {
            target: shutil.copy2(target, f"{draft}.earlier") if os.path.exists(target) else None
            for draft, target in zip(drafts[:-1], targets)
        }
        try:
            for draft, target in zip(drafts, targets):
                os.replace(draft, target)
        except BaseException:
            for target, backup in earlier.items():
                if backup is None:
                    Path(target).unlink(missing_ok=True)
                else:
                    shutil.move(backup, target)
            raise

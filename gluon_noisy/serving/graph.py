"""Tracing a network into a graph of stock operators."""

from __future__ import annotations

from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Block
from mxnet.gluon.parameter import DeferredInitializationError

from .._checks import check_initialised
from .._gluon import blocks, copying
from ..convert import copy_with, to_dense
from ..layer import blocks_by_path


class Graph(NamedTuple):
    symbol: mx.sym.Symbol
    inputs: dict[str, mx.nd.NDArray]
    parameters: dict[str, mx.nd.NDArray]


def trace(net: Block, example: Any, noise: str) -> Graph:
    blocks_by_path(net)  # rejects what is not a Block
    arguments = _as_arrays(example if isinstance(example, (tuple, list)) else [example], net)
    _finish_deferred_shapes(net, arguments)
    twin = copy_with(net, []) if noise == "fresh" else to_dense(net, noise)
    twin.apply(copying.drop_hooks)

    arrays, layout = blocks.flatten(arguments)
    inputs = dict(zip(blocks.input_names(len(arrays)), (x.as_nd_ndarray() for x in arrays)))
    variables = [mx.sym.var(name) for name in inputs]
    if mx.util.is_np_array():
        variables = [x.as_np_ndarray() for x in variables]
    try:
        outputs, _ = blocks.flatten(twin(*blocks.regroup(variables, layout)))
    except (TypeError, AttributeError, AssertionError, NotImplementedError) as error:
        raise ValueError(
            f"net cannot be traced with the {len(arguments)} input(s) in example; it must take "
            f"that many, and be made of HybridBlocks that would hybridize: {error}"
        ) from error
    symbol = mx.sym.Group([x.as_nd_ndarray() for x in outputs])

    used = set(symbol.list_inputs())
    inputs = {name: x for name, x in inputs.items() if name in used}
    parameters = {
        p.name: blocks.mean_over_contexts(p).as_nd_ndarray()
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
        arrays, layout = blocks.flatten(arguments)
        ctx = deferred[0].list_ctx()[0]
        with mx.autograd.pause():
            net(*blocks.regroup([x.as_in_context(ctx) for x in arrays], layout))

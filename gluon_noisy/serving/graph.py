"""Tracing a network into a graph of stock operators."""

from __future__ import annotations

from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Block
from mxnet.gluon.parameter import DeferredInitializationError

from .._checks import check_initialised
from .._gluon import blocks, copying
from .._imported import check_imported_noise
from ..convert import copy_with, dense_copy
from ..layer import blocks_by_path


class Graph(NamedTuple):
    symbol: mx.sym.Symbol
    input_names: list[str]  # of every array in the example
    inputs: dict[str, mx.nd.NDArray]  # those that the graph reads
    parameters: dict[str, mx.nd.NDArray]

    def run(self, inputs: dict[str, mx.nd.NDArray]) -> list[np.ndarray]:
        """The outputs, computed on the CPU."""
        arrays = self.parameters | {name: x.as_in_context(mx.cpu()) for name, x in inputs.items()}
        with mx.autograd.pause():
            outputs = mx.nd.CachedOp(self.symbol)(*map(arrays.get, self.symbol.list_inputs()))
        return [x.asnumpy() for x in (outputs if isinstance(outputs, list) else [outputs])]


def trace(net: Block, example: Any, noise: str) -> Graph:
    check_imported_noise(blocks_by_path(net), noise)
    arguments = _as_arrays(example if isinstance(example, (tuple, list)) else [example], net)
    _finish_deferred_shapes(net, arguments)
    view = copying.view_parameter
    twin = copy_with(net, [], duplicate=view) if noise == "fresh" else dense_copy(net, noise, view)
    twin.apply(copying.drop_hooks)

    arrays, layout = blocks.flatten(arguments)
    inputs = dict(zip(blocks.input_names(len(arrays)), (x.as_nd_ndarray() for x in arrays)))
    variables = [mx.sym.var(name) for name in inputs]
    if mx.util.is_np_array():
        variables = [x.as_np_ndarray() for x in variables]
    try:
        with mx.autograd.pause():  # a forward pass may ask whether it is training
            outputs, _ = blocks.flatten(twin(*blocks.regroup(variables, layout)))
        owned = twin.collect_params()
    except (TypeError, AttributeError, AssertionError, NotImplementedError) as error:
        raise ValueError(
            f"net cannot be traced with the {len(arguments)} input(s) in example; it must take "
            f"that many, and be made of HybridBlocks that would hybridize: {error}"
        ) from error
    symbol = mx.sym.Group([x.as_nd_ndarray() for x in outputs])

    used = set(symbol.list_inputs())
    if unknown := used - inputs.keys() - owned.keys():
        raise ValueError(
            f"net uses {', '.join(sorted(unknown))}, which it does not own: make the block that "
            "does an attribute of a block in net"
        )
    names, inputs = list(inputs), {name: x for name, x in inputs.items() if name in used}
    parameters = {
        p.name: blocks.mean_over_contexts(p).as_nd_ndarray()
        for p in owned.values()
        if p.name in used
    }
    graph = Graph(symbol, names, inputs, parameters)
    _check_shapes(graph)
    return graph


def _check_shapes(graph: Graph) -> None:
    try:
        nodes = graph.symbol.get_internals()
        shapes = nodes.infer_shape_partial(**{k: x.shape for k, x in graph.inputs.items()})[1]
    except mx.MXNetError as error:
        raise ValueError(f"example does not fit net: {error}") from None
    # Where shapes depend on the data, only a run can show that MXNet finds them all.
    if not all(shape and min(shape) > 0 for shape in shapes):
        try:
            graph.run(graph.inputs)
        except mx.MXNetError as error:
            raise ValueError(
                "net fails on example as one graph, as it would if it were hybridized. A recurrent "
                f"layer beside while_loop or cond needs its states as inputs. MXNet says: {error}"
            ) from None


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

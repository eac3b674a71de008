"""Tracing a network into a graph of stock operators."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.gluon.parameter import DeferredInitializationError

from .._checks import check_initialised
from .._gluon import blocks, copying
from .._imported import check_imported_noise
from .._noise.modes import LOCK, OFF
from ..control import Switch, hold_noise
from ..convert import copy_with, dense_copy
from ..layer import blocks_by_path, noisy_layers
from . import noise_input
from .graph import Arrays, Graph
from .network_checks import check_same_outputs, check_shapes


def example_arguments(net: Block, example: Any) -> list[Any]:
    """The arguments for a call of `net`, as MXNet arrays on its first context."""
    parameters = [p for block in blocks_by_path(net).values() for p in block.params.values()]
    deferred = [p for p in parameters if _is_deferred(p)]
    arguments = _as_arrays(example if isinstance(example, (tuple, list)) else [example], parameters)
    if deferred:  # do what the first call would, so that `net` and its export have the same weights
        with mx.autograd.pause():
            net(*arguments)
    return arguments


def trace(net: Block, arguments: list[Any], noise: str, batch_axis: int = 0) -> Graph:
    """The graph of `net`, checked against `net` itself. `batch_axis` is that of the first input."""
    check_imported_noise(blocks_by_path(net), noise)
    # The check switches the modes of `net`, which no other thread must see or change.
    with LOCK, mx.autograd.pause():  # a forward pass may ask whether it is training
        if noise in ("off", "held"):
            twin = dense_copy(net, noise, copying.view_parameter)
        else:
            twin = copy_with(net, [], duplicate=copying.view_parameter)
        twin.apply(copying.drop_hooks)

        reference_mode: AbstractContextManager[None]
        if noise == "input":
            seeds = range(blocks.flatten(arguments)[0][0].shape[batch_axis])
            noise_input.check_layers(net)
            reference_mode = hold_noise(net, seeds)
            with noise_input.taken_as_input(twin, len(seeds)):
                graph = _trace_copy(twin, arguments, noise_input.example(twin, seeds))
        else:
            reference_mode = nullcontext() if noise == "held" else _all_off(net)
            graph = _trace_copy(twin, arguments, {})
        check_shapes(graph)

        compared = graph
        if noise == "fresh":  # its draws could not be repeated
            with _all_off(twin):
                compared = _trace_copy(twin, arguments, {})
        with reference_mode:
            check_same_outputs(compared, net, arguments)

        owned = twin.collect_params()
        means = {k: blocks.mean_over_contexts(owned[k]).as_nd_ndarray() for k in graph.parameters}
    return graph._replace(parameters=means, ctx=mx.cpu())


def _all_off(net: Block) -> Switch:
    """Unlike `no_noise`, it takes a network that has no `Noisy`."""
    return Switch(lambda: dict.fromkeys(noisy_layers(net).values(), OFF))


def _trace_copy(twin: Block, arguments: list[Any], other_inputs: Arrays) -> Graph:
    """The graph has the parameters of the first context."""
    arrays, layout = blocks.flatten(arguments)
    names = blocks.input_names(len(arrays))
    variables = [mx.sym.var(name) for name in names]
    if mx.util.is_np_array():
        variables = [x.as_np_ndarray() for x in variables]
    try:
        outputs, _ = blocks.flatten(twin(*blocks.regroup(variables, layout)))
        owned = twin.collect_params()
    except (TypeError, AttributeError, AssertionError, NotImplementedError) as error:
        raise ValueError(
            f"net cannot be traced with the {len(arguments)} input(s) in example; it must take "
            f"that many, and be made of HybridBlocks that would hybridize: {error}"
        ) from error
    symbol = mx.sym.Group([x.as_nd_ndarray() for x in outputs])

    inputs = dict(zip(names, (x.as_nd_ndarray() for x in arrays))) | other_inputs
    used = set(symbol.list_inputs())
    if unknown := used - inputs.keys() - owned.keys():
        raise ValueError(
            f"net uses {', '.join(sorted(unknown))}, which it does not own: make the block that "
            "does an attribute of a block in net"
        )
    inputs = {name: x for name, x in inputs.items() if name in used}
    parameters = {k: p.list_data()[0].as_nd_ndarray() for k, p in owned.items() if k in used}
    return Graph(symbol, names, inputs, parameters, arrays[0].ctx)


def _as_arrays(example: Any, parameters: list[Parameter]) -> Any:
    if isinstance(example, (tuple, list)):
        return [_as_arrays(x, parameters) for x in example]
    if isinstance(example, np.ndarray):
        # NumPy's default float64 stands for whichever float type the network has.
        dtype = parameters[0].dtype if parameters and example.dtype == np.float64 else example.dtype
        example = mx.nd.array(example, dtype=dtype)
    if not isinstance(example, mx.nd.NDArray):
        raise TypeError(
            "example must be an MXNet or NumPy array, or a tuple of them for several inputs, "
            f"got {type(example).__name__}"
        )
    if parameters:
        example = example.as_in_context(parameters[0].list_ctx()[0])
    return example.as_np_ndarray() if mx.util.is_np_array() else example


def _is_deferred(parameter: Parameter) -> bool:
    try:
        parameter.list_data()
    except DeferredInitializationError:
        return True
    except RuntimeError:
        check_initialised([parameter])
    return False

"""Checking a traced graph against its example, and against the network that it came from."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block

from .._gluon import blocks
from . import noise_input
from .graph import Graph


def check_shapes(graph: Graph) -> None:
    try:
        nodes = graph.symbol.get_internals()
        shapes = nodes.infer_shape_partial(**{k: x.shape for k, x in graph.inputs.items()})[1]
    except mx.MXNetError as error:
        raise ValueError(f"example does not fit net{_hint(graph)}: {error}") from None
    # Where shapes depend on the data, only a run can show that MXNet finds them all.
    if not all(shape and min(shape) > 0 for shape in shapes):
        try:
            graph.run(graph.inputs)
        except mx.MXNetError as error:
            raise ValueError(
                "net fails on example as one graph, as it would if it were hybridized. A recurrent "
                f"layer beside while_loop or cond needs its states as inputs. MXNet says: {error}"
            ) from None


def check_same_outputs(graph: Graph, net: Block, arguments: list[Any]) -> None:
    """Run both on the example, unless chance or half precision would part them."""
    dtypes = [x.dtype for x in graph.parameters.values()]
    if graph.may_be_random() or np.float16 in dtypes or "float16" in graph.symbol.tojson():
        return
    arrays, layout = blocks.flatten(arguments)
    if dtypes and not _takes_its_types(graph):  # such as bytes that stand for floats
        arrays = [x.astype(dtypes[0]) for x in arrays]
    inputs = graph.inputs | {k: x.as_nd_ndarray() for k, x in zip(graph.input_names, arrays)}
    try:
        try:
            results = blocks.flatten(net(*blocks.regroup(arrays, layout)))[0]
        except (TypeError, AttributeError, AssertionError):
            return  # its forward pass takes symbols alone, so there is nothing to compare
        outputs = [y.asnumpy() for y in results]
        agrees = graph.agrees(inputs, graph.run(inputs), outputs)
    except (mx.MXNetError, ValueError) as error:
        raise ValueError(f"net fails on example{_hint(graph)}: {error}") from None
    if not agrees:
        raise ValueError(
            "the exported graph and net disagree on example. The forward pass must treat symbols "
            "as it treats arrays, reach each layer as an attribute of a block in net, and read no "
            "Python value that has changed since hybridize(). Nor may net train during the export"
        )


def _takes_its_types(graph: Graph) -> bool:
    try:
        arrays = graph.inputs | graph.parameters
        graph.symbol.infer_type_partial(
            **{k: arrays[k].dtype for k in graph.symbol.list_arguments()}
        )
    except mx.MXNetError:
        return False
    return True


def _hint(graph: Graph) -> str:
    if noise_input.NAME not in graph.inputs:
        return ""
    return " (noise='input' needs the batch as the first axis of each Noisy layer's input)"

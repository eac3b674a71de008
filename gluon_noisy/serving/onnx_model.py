"""Turning a graph of stock operators into an ONNX model, around the flaws of MXNet's converter."""

from __future__ import annotations

import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import mxnet as mx
import numpy as np
import onnx
import onnx.mapping  # the converter needs it, and newer releases of onnx lack it
from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph

from .graph import Graph
from .onnx_checks import BatchAxes, check_agreement

_OPSET = 13  # the last one that MXNet's converter was written for
_IR_VERSION = 7
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the operators


def write_onnx(file: str, graph: Graph, batch_axes: BatchAxes) -> None:
    """Write and check a model whose outputs are ``output``, or ``output0``, ``output1``, ..."""
    size = sum(x.size * np.dtype(x.dtype).itemsize for x in graph.parameters.values())
    if size > _MAX_WEIGHT_BYTES:
        raise ValueError(
            f"net has {size / 2**30:.2f} GiB of weights, but an ONNX file holds under 2: use export"
        )
    Path(file).write_bytes(_model(graph, batch_axes).SerializeToString())
    check_agreement(file, graph, batch_axes)


def _model(graph: Graph, batch_axes: BatchAxes) -> onnx.ModelProto:
    count = len(graph.symbol.list_outputs())
    output_names = ["output"] if count == 1 else [f"output{i}" for i in range(count)]
    outputs = zip(_renumbered(graph.symbol), output_names)
    symbol = mx.sym.Group([mx.sym.identity(x, name=name) for x, name in outputs])
    opset = onnx.helper.make_opsetid("", _OPSET)
    try:
        converted = _convert(graph._replace(symbol=symbol), batch_axes)
        model = onnx.helper.make_model(converted, opset_imports=[opset], ir_version=_IR_VERSION)
        onnx.checker.check_model(model)
    except Exception as error:  # the converters raise whatever they happen to meet
        raise ValueError(
            f"net has an operator that ONNX export lacks; use export: {error}"
        ) from error

    # Parameters become constants. The converter lists inputs and outputs in graph order.
    for values, names in ((model.graph.input, graph.inputs), (model.graph.output, output_names)):
        by_name = {value.name: value for value in values}
        del values[:]
        values.extend(by_name[name] for name in names)
    used = {name for node in model.graph.node for name in node.input}
    for index in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[index].name not in used:  # onnxruntime would warn
            del model.graph.initializer[index]
    for name, value in graph.parameters.items():
        if name in used:
            # Made in place: each copy of a large array costs as much as the rest of the export.
            tensor = model.graph.initializer.add(name=name, dims=value.shape)
            tensor.data_type, tensor.raw_data = _tensor_type(value), value.asnumpy().tobytes()
    return model


def _tensor_type(array: mx.nd.NDArray) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(array.dtype))


def _renumbered(symbol: mx.sym.Symbol) -> mx.sym.Symbol:
    """Give each operator a name of its own: a layer that is used twice repeats its names."""
    graph = json.loads(symbol.tojson())
    for index, node in enumerate(graph["nodes"]):
        if node["op"] != "null":
            node["name"] = f"n{index}_{node['name']}_"
        if node["op"] == "rsqrt":  # which has no converter
            node.update(op="_power_scalar", attrs={"scalar": "-0.5"})
    return mx.sym.load_json(json.dumps(graph))


def _convert(graph: Graph, batch_axes: BatchAxes) -> onnx.GraphProto:
    """Convert with the parameters as inputs: it would copy their values one float at a time."""
    by_name = graph.inputs | graph.parameters
    arrays = {name: by_name[name] for name in graph.symbol.list_inputs()}
    free_shapes = [
        ["batch" if axis == batch_axes.get(name) else size for axis, size in enumerate(x.shape)]
        for name, x in arrays.items()
    ]
    # Its own check assumes the newest opset, and so rejects valid operators such as `mean`.
    with mock.patch.object(onnx.checker, "check_graph"), redirect_stdout(io.StringIO()):
        return MXNetGraph().create_onnx_graph_proto(
            graph.symbol,
            {},
            [x.shape for x in arrays.values()],
            [_tensor_type(x) for x in arrays.values()],
            opset_version=_OPSET,
            dynamic_input_shapes=free_shapes,
        )

"""Turning a graph of stock operators into an ONNX model, around the flaws of MXNet's converter."""

from __future__ import annotations

import json
from unittest import mock

import mxnet as mx
import numpy as np
import onnx
import onnx.mapping  # the converter needs it, and newer releases of onnx lack it
import onnxruntime
from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph

_OPSET = 13  # the last one that MXNet's converter was written for
_IR_VERSION = 7
_Arrays = dict[str, mx.nd.NDArray]


def to_onnx(symbol: mx.sym.Symbol, inputs: _Arrays, parameters: _Arrays) -> bytes:
    """Return a serialised model whose outputs are ``output``, or ``output0``, ``output1``, ..."""
    count = len(symbol.list_outputs())
    output_names = ["output"] if count == 1 else [f"output{i}" for i in range(count)]
    named = [mx.sym.identity(x, name=name) for x, name in zip(_renumbered(symbol), output_names)]
    graph = _convert(mx.sym.Group(named), inputs, parameters)

    # Parameters become constants. The converter lists inputs and outputs in graph order.
    graph.initializer.extend(
        onnx.numpy_helper.from_array(value.asnumpy(), name) for name, value in parameters.items()
    )
    for values, names in ((graph.input, inputs), (graph.output, output_names)):
        by_name = {value.name: value for value in values}
        del values[:]
        values.extend(by_name[name] for name in names)
    used = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:  # onnxruntime would warn
            del graph.initializer[index]

    opset = onnx.helper.make_opsetid("", _OPSET)
    model = onnx.helper.make_model(graph, opset_imports=[opset], ir_version=_IR_VERSION)
    serialised = model.SerializeToString()
    onnx.checker.check_model(serialised)
    _check_agreement(serialised, symbol, inputs, parameters)
    return serialised


def _renumbered(symbol: mx.sym.Symbol) -> mx.sym.Symbol:
    """Give each operator a name of its own: a layer that is used twice repeats its names."""
    graph = json.loads(symbol.tojson())
    for index, node in enumerate(graph["nodes"]):
        if node["op"] != "null":
            node["name"] = f"n{index}_{node['name']}_"
    return mx.sym.load_json(json.dumps(graph))


def _convert(symbol: mx.sym.Symbol, inputs: _Arrays, parameters: _Arrays) -> onnx.GraphProto:
    """Convert with the parameters as inputs: it would copy their values one float at a time."""
    names = symbol.list_inputs()
    arrays = [{**inputs, **parameters}[name] for name in names]
    try:
        # Its own check assumes the newest opset, and so rejects valid operators such as `mean`.
        with mock.patch.object(onnx.checker, "check_graph"):
            return MXNetGraph().create_onnx_graph_proto(
                symbol,
                {},
                [x.shape for x in arrays],
                [onnx.helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)) for x in arrays],
                opset_version=_OPSET,
                dynamic_input_shapes=[
                    ("batch", *x.shape[1:]) if name in inputs else x.shape
                    for name, x in zip(names, arrays)
                ],
            )
    except (AttributeError, NotImplementedError) as error:
        raise ValueError(
            f"net has an operator that ONNX export lacks; use export: {error}"
        ) from error


def _check_agreement(
    model: bytes, symbol: mx.sym.Symbol, inputs: _Arrays, parameters: _Arrays
) -> None:
    """Some of MXNet's converters silently drop an option of their operator."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    served = session.run(None, {name: x.asnumpy() for name, x in inputs.items()})
    arrays = {name: x.as_in_context(mx.cpu()) for name, x in {**inputs, **parameters}.items()}
    with mx.autograd.pause():
        outputs = mx.nd.CachedOp(symbol)(*(arrays[name] for name in symbol.list_inputs()))
    for actual, output in zip(served, outputs if isinstance(outputs, list) else [outputs]):
        expected = output.asnumpy()
        tolerance = 1e-3 * np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
        if actual.shape != expected.shape or not np.allclose(
            actual, expected, atol=tolerance, equal_nan=True
        ):
            raise ValueError(
                "onnxruntime and MXNet disagree on example: net has a random operator, or one "
                "that MXNet converts wrongly. Replace that operator, or use export"
            )

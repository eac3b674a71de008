"""Checking an ONNX model against MXNet, some of whose converters silently drop an option."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Callable

import mxnet as mx
import numpy as np
import onnxruntime

from .graph import Graph

BatchAxes = dict[str, "int | None"]
_Arrays = dict[str, np.ndarray]

# MXNet takes indices as floats. For each operator, the operand that holds them:
_INDEX_OPERANDS = {
    "Embedding": 0,
    "one_hot": 0,
    "take": 1,
    "batch_take": 1,
    "pick": 1,
    "gather_nd": 1,
    "SequenceMask": 1,
    "SequenceLast": 1,
    "SequenceReverse": 1,
}
_INDEX_MAKERS = ("argmax", "argmin", "argsort", "topk")


def check_agreement(file: str, graph: Graph, batch_axes: BatchAxes) -> None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # what it would print is in its exception
    # Packing the weights for speed would take longer than these few runs.
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base
        raise ValueError(
            f"onnxruntime cannot load net, so cast it to float32, or use export: {error}"
        ) from None

    for label, inputs in _trials(graph, batch_axes):
        label += f" of shape {', '.join(str(x.shape) for x in inputs.values())}"
        arrays = {name: mx.nd.array(x, mx.cpu(), x.dtype) for name, x in inputs.items()}
        try:
            expected = graph.run(arrays)
        except mx.MXNetError as error:
            raise ValueError(
                f"net fails on {label}: batch_axis must give the batch axis of each input, or None "
                f"if it has none; and on a CPU net must not be float16. MXNet says: {_cause(error)}"
            ) from None
        try:
            served = session.run(None, inputs)
        except Exception as error:
            raise ValueError(
                f"onnxruntime fails on {label}. Check batch_axis, or use export: {error}"
            ) from None
        if graph.may_be_random() or not graph.agrees(arrays, expected, served):
            raise ValueError(
                f"onnxruntime and MXNet disagree on {label}: net has a random operator, or one "
                "that MXNet converts wrongly. Replace that operator, or use export"
            )


def _cause(error: mx.MXNetError) -> str:
    return str(error).strip().splitlines()[-1]


def _trials(graph: Graph, batch_axes: BatchAxes) -> Iterator[tuple[str, _Arrays]]:
    """The example, then seeded random values like it: in its own batch size, in 1, and in more."""
    example = {name: x.asnumpy() for name, x in graph.inputs.items()}
    yield "example", example
    rng, indices = np.random.default_rng(0), _index_inputs(graph.symbol)

    def random_inputs(resize: Callable[[int], int]) -> _Arrays:
        inputs = {}
        for name, x in example.items():
            axis = batch_axes[name]
            if axis is not None:
                x = x.take(np.arange(resize(x.shape[axis])), axis, mode="wrap")
            if x.dtype.kind == "f" and name not in indices:
                values = rng.standard_normal(x.shape) * (np.abs(example[name]).max() or 1)
                # A network whose example is positive may be undefined below zero.
                is_positive = example[name].min() >= 0 and example[name].any()
                x = (np.abs(values) if is_positive else values).astype(x.dtype)
            inputs[name] = x
        return inputs

    for resize in (lambda size: size, lambda _: 1, lambda size: size + 3):
        yield "random inputs", random_inputs(resize)
    if len(example) > 1:
        yield from _one_random_input(example, random_inputs(lambda size: size), indices)


def _one_random_input(
    example: _Arrays, random: _Arrays, indices: set[str]
) -> Iterator[tuple[str, _Arrays]]:
    """A random mask would swamp every output. So the other inputs are the example's, or ones."""
    ones = {name: x if name in indices else np.ones_like(x) for name, x in example.items()}
    for name, x in random.items():
        for others in (example, ones):
            yield "random inputs", others | {name: x}


def _index_inputs(symbol: mx.sym.Symbol) -> set[str]:
    """The inputs from which indices are taken. Random values would be out of their range."""
    nodes = json.loads(symbol.tojson())["nodes"]
    indices: set[int] = set()
    for number, node in reversed(list(enumerate(nodes))):
        operands = [entry[0] for entry in node["inputs"]]
        if number in indices and node["op"] not in _INDEX_MAKERS:
            indices.update(operands)
        elif (slot := _INDEX_OPERANDS.get(node["op"])) is not None:
            indices.update(operands[slot : slot + 1])
    return {nodes[number]["name"] for number in indices}

"""A graph of stock operators with its weights, and whether other outputs agree with its own."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import mxnet as mx
import numpy as np

from .._imported import graph_nodes

Arrays = dict[str, mx.nd.NDArray]

_RANDOM_OPERATOR = re.compile(
    "random|_sample_|shuffle|^Custom$|_npi_(bernoulli|choice|exponential|gamma|gumbel|laplace"
    "|logistic|multinomial|normal|pareto|powerd|rayleigh|uniform|weibull)"
)
_NUDGES = 8


class Graph(NamedTuple):
    symbol: mx.sym.Symbol
    input_names: list[str]  # of every array in the example
    inputs: Arrays  # those that the graph reads
    parameters: Arrays
    ctx: mx.Context = mx.cpu()  # where it runs

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        arrays = self.parameters | inputs
        operands = [arrays[name].as_in_context(self.ctx) for name in self.symbol.list_inputs()]
        # Without BlockGrad, MXNet would refuse an operator that has no gradient.
        symbol = mx.sym.Group([mx.sym.BlockGrad(x) for x in self.symbol])
        with mx.autograd.pause():
            outputs = mx.nd.CachedOp(symbol)(*operands)
        return [x.asnumpy() for x in (outputs if isinstance(outputs, list) else [outputs])]

    def may_be_random(self) -> bool:
        return any(
            _RANDOM_OPERATOR.search(node["op"]) or node.get("attrs", {}).get("mode") == "always"
            for node in graph_nodes(json.loads(self.symbol.tojson()))
        )

    def agrees(
        self, inputs: Arrays, outputs: Sequence[np.ndarray], others: Sequence[np.ndarray]
    ) -> bool:
        """Whether `others` equal `outputs`, which this graph gave for `inputs`, up to rounding.

        Each value has its own tolerance, so that a masked action's -1e9 hides no fault elsewhere.
        A value may also differ by as much as it moves when the weights are nudged.
        """
        # Without NumPy's semantics, MXNet gives a scalar the shape (1,).
        if [x.shape or (1,) for x in outputs] != [x.shape or (1,) for x in others]:
            return False
        values, others_values = _joined(outputs), _joined(others)
        tolerance = np.concatenate([_least_tolerance(_joined([x])) for x in outputs])
        rng = np.random.default_rng(0)
        for _ in range(_NUDGES):
            if np.isclose(others_values, values, 0, tolerance, equal_nan=True).all():
                return True
            with np.errstate(invalid="ignore"):
                moved = np.abs(_joined(self._nudged(rng).run(inputs)) - values)
            tolerance = np.maximum(tolerance, np.where(np.isfinite(moved), moved, 0))
        return False

    def _nudged(self, rng: np.random.Generator) -> Graph:
        share = 1e-2 if self.ctx.device_type == "gpu" else 1e-4  # a GPU may multiply in TF32
        parameters = {}
        for name, parameter in self.parameters.items():
            value = parameter.asnumpy()
            nudged = value * (1 + share * rng.standard_normal(value.shape, dtype=np.float32))
            is_whole = value == np.round(value)  # it may be an index or a mask
            parameters[name] = mx.nd.array(np.where(is_whole, value, nudged), self.ctx, value.dtype)
        return self._replace(parameters=parameters)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([x.ravel() for x in arrays]).astype(np.float64)


def _least_tolerance(output: np.ndarray) -> np.ndarray:
    sizes = np.where(np.isfinite(output), np.abs(output), 0)
    return 1e-5 * sizes + np.clip(1e-3 * sizes.max(initial=0), 1e-6, 1e-4)

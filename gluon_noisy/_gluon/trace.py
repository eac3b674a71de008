"""The record of one trace: which noisy layers it called, and how each was computed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import mxnet as mx
from mxnet.gluon import Parameter

from .._noise.choice import choose
from .._noise.draws import draw_symbols, is_drawn_in_numpy
from .._noise.formulas import Plan
from .._noise.laws import Draw, Shape, Spec, draw_shapes
from .._noise.modes import Mode, Modes
from .._noise.samplers import OrderedSampler, Sampler
from .blocks import input_names
from .stack import in_control_flow

Shapes = Sequence["Shape | None"]  # None where a shape is unknown


class Layer(Protocol):
    """All of a `Noisy` that this folder may touch."""

    prefix: str
    weight: Parameter
    weight_sigma: Parameter
    bias_sigma: Parameter | None
    _spec: Spec
    _modes: Modes

    def _check_input(self, shape: Shape, mode: Mode) -> None: ...


def _held_mode(layer: Layer) -> Mode:
    mode = layer._modes.held
    assert mode is not None, "a graph with held noise was used outside hold_noise"
    return mode


class HeldInput(Parameter):
    """One array of whichever draw a layer holds at the time.

    Gluon feeds and exports it like a parameter, but no block owns it, so it stays out of
    checkpoints, trainers and copies.
    """

    def __init__(self, name: str, layer: Layer, part: int) -> None:
        self.layer, self.part = layer, part
        super().__init__(
            name, shape=self.present_shape(), dtype=layer.weight.dtype, differentiable=False
        )

    def present_shape(self) -> Shape:
        return draw_shapes(self.layer._spec, _held_mode(self.layer).rows)[self.part]

    def data(self, ctx: mx.Context | None = None) -> mx.nd.NDArray:
        layer = self.layer
        return _held_mode(layer).part(self.part, ctx or mx.current_context(), layer.weight.dtype)

    def _reduce(self) -> mx.nd.NDArray:
        value = self.data(mx.cpu())
        return value.as_np_ndarray() if mx.util.is_np_array() else value


class FreshInput(Parameter):
    """One array of a draw that is made outside the graph, for each run."""

    def data(self, ctx: mx.Context | None = None) -> FreshInput:
        return self  # it keeps the array's place among the operands


def drawn_in_graph(plan: Plan, sampler: Sampler) -> Draw | Sampler:
    """What the formula takes, if its noise is not an input of the graph."""
    if plan.source == "fresh":
        return draw_symbols(plan.spec, plan.dtype, sampler)
    return sampler if plan.source == "sampler" else ()


class _Call(NamedTuple):
    layer: Layer
    x: mx.sym.Symbol
    kind: str  # of the mode, which the forward pass may have switched
    plan: Plan


class Trace:
    """`shapes` are a guess at the input of each call, which `suits` can check afterwards."""

    def __init__(
        self, parameters: Iterable[Parameter], shapes: Shapes, training: bool, portable: bool
    ) -> None:
        # In Gluon's form for a graph's operands, where False marks a parameter. Noise joins them.
        self.inputs = [(False, p) for p in parameters]
        self.fresh: list[tuple[Plan, list[FreshInput]]] = []  # in the order of the calls
        self.sampler = OrderedSampler()
        self._guesses = iter(shapes)
        self._training, self._portable = training, portable
        self._calls: list[_Call] = []  # outside control flow, where no shape can be known
        self._held: dict[Layer, list[HeldInput]] = {}

    def plan_and_noise(self, layer: Layer, x: mx.sym.Symbol) -> tuple[Plan, Draw | Sampler]:
        mode, is_in_subgraph = layer._modes.current, in_control_flow()
        if is_in_subgraph:
            plan = self._choose(layer, mode, None)
        else:
            plan = self._choose(layer, mode, next(self._guesses, None))
            self._calls.append(_Call(layer, x, mode.kind, plan))
        if plan.source == "held":
            return plan, self._held_symbols(layer, plan)
        if is_in_subgraph or self._portable:
            return plan, drawn_in_graph(plan, Sampler(mx.sym))
        if plan.source == "fresh" and is_drawn_in_numpy(plan.spec, mx.current_context()):
            return plan, self._fresh_symbols(layer, plan)
        return plan, drawn_in_graph(plan, self.sampler)

    def _fresh_symbols(self, layer: Layer, plan: Plan) -> Draw:
        name = f"{layer.prefix}fresh{len(self.fresh)}"
        parts = [
            FreshInput(f"{name}_{part}", shape=shape, dtype=plan.dtype, differentiable=False)
            for part, shape in enumerate(draw_shapes(plan.spec, None))
        ]
        self.fresh.append((plan, parts))
        self.inputs += [(False, x) for x in parts]
        return tuple(x.var().as_nd_ndarray() for x in parts)

    def _held_symbols(self, layer: Layer, plan: Plan) -> Draw:
        if layer not in self._held:
            # Layers that share parameters may share a prefix too, but never their noise.
            name = f"{layer.prefix}noise{len(self._held)}"
            parts = range(len(draw_shapes(plan.spec, None)))
            self._held[layer] = [HeldInput(f"{name}_{part}", layer, part) for part in parts]
            self.inputs += [(False, x) for x in self._held[layer]]
        symbols = tuple(x.var().as_nd_ndarray() for x in self._held[layer])
        # An importer would take the draw for a trainable parameter.
        return tuple(map(mx.sym.BlockGrad, symbols)) if plan.portable else symbols

    def shapes(self, inputs: Sequence[Shape]) -> Shapes:
        """The input shape of each call, given those of the graph and the present modes."""
        known = dict(zip(input_names(len(inputs)), inputs))
        for layer, parts in self._held.items():
            if layer._modes.held:  # one graph serves any number of held rows
                known |= {x.name: x.present_shape() for x in parts}
        symbols = [call.x for call in self._calls]
        try:
            return _infer_shapes(symbols, known) if symbols else []
        except mx.MXNetError:
            # Some operator does not fit these inputs, so return the shapes that come before it.
            # `suits` then either names the layer that they do not fit, or asks for a new trace.
            shapes: list[Shape | None] = []
            with suppress(mx.MXNetError):
                for x in symbols:
                    shapes += _infer_shapes([x], known)
            return shapes + [None] * (len(symbols) - len(shapes))

    def suits(self, shapes: Shapes) -> bool:
        """Whether every call has the plan for its shape. A shape that none takes is an error."""
        for (layer, _, kind, plan), shape in zip(self._calls, shapes):
            mode = _held_mode(layer) if kind == "held" else Mode(kind)
            if shape is not None:
                layer._check_input(shape, mode)
            if self._choose(layer, mode, shape) != plan:
                return False
        return True

    def _choose(self, layer: Layer, mode: Mode, shape: Shape | None) -> Plan:
        shape = None if self._portable else shape
        return choose(layer._spec, layer.weight.dtype, mode, shape, self._training)


def _infer_shapes(symbols: list[mx.sym.Symbol], known: Mapping[str, Shape]) -> list[Shape | None]:
    """The shape of each symbol, in one pass; None where it depends on the data."""
    graph = mx.sym.Group(symbols)
    arguments = set(graph.list_arguments())
    given = {name: shape for name, shape in known.items() if shape and name in arguments}
    _, shapes, _ = graph.infer_shape_partial(**given)
    if not shapes:
        return [None] * len(symbols)
    return [shape if shape and min(shape) > 0 else None for shape in shapes]

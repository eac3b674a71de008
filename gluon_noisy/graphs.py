"""One cached graph for each noise mode and batch size class of a hybridized block.

Gluon traces a block once and would then ignore every change of mode. So the first `Noisy` that a
trace meets attaches a `GraphCache` to the block being traced. Before each call the cache asks the
layers for their plans, and swaps in the graph that was traced for those plans.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import mxnet as mx
from mxnet.autograd import is_recording
from mxnet.gluon import HybridBlock, Parameter

from . import _gluon
from .formulas import Plan
from .noise import Draw, Shape, draw_shapes, draw_symbols

if TYPE_CHECKING:
    from .layer import Noisy

_MAX_REMEMBERED_CALLS = 1024


def trace(layer: Noisy, x: mx.sym.Symbol) -> tuple[Plan, Draw]:
    """The plan and the noise symbols for a symbolic call of `layer`."""
    tracing = _gluon.current_trace()
    if tracing is None:
        plan = layer.plan(None)
        if plan.source == "held":
            raise ValueError(
                "a bare Symbol cannot carry held noise: "
                "hybridize the network, or use export(net, path, example, noise='held')"
            )
    else:
        cache = GraphCache.of(*tracing)
        plan = cache.add_call(layer, x, tracing[1])
        if plan.source == "held":
            return plan, cache.held_symbols(layer, plan)
    return plan, draw_symbols(plan.spec, plan.dtype) if plan.source else ()


class _HeldInput(_gluon.GraphInput):
    """Feeds a graph with one array of whichever draw a layer holds at the time."""

    def __init__(self, name: str, shape: Shape, layer: Noisy, part: int) -> None:
        super().__init__(name, shape=shape, dtype=layer.weight.dtype, differentiable=False)
        self.layer = layer
        self.part = part

    def data(self, ctx: mx.Context | None = None) -> mx.nd.NDArray:
        layer = self.layer
        if layer.noise_state.mode != "held":
            raise ValueError(
                "hold_noise must wrap the call of a hybridized block, not lie inside it"
            )
        return layer.noise_state.held(ctx or mx.current_context(), layer.weight.dtype)[self.part]


class GraphCache(_gluon.GraphSwitch):
    def __init__(self, block: HybridBlock, args: Sequence[Any]) -> None:
        super().__init__(block, args)
        self._graphs: dict[tuple[Plan, ...], dict[str, Any]] = {}
        self._plans_by_call: dict[Any, tuple[Plan, ...]] = {}
        self._held_inputs: dict[tuple[Noisy, Any], list[_HeldInput]] = {}
        self._exporting = False
        self._start_trace()

    def _start_trace(self, call: Any = None) -> None:
        self._layers: list[Noisy] = []
        self._layer_inputs: list[mx.sym.Symbol] = []
        self._plans: tuple[Plan, ...] = ()
        self._call = call  # the call that the present graph suits, if that is known
        self.use_graph(None)

    def add_call(self, layer: Noisy, x: mx.sym.Symbol, args: Sequence[Any]) -> Plan:
        (plan,) = self._plan([layer], [x], args)
        self._layers.append(layer)
        self._layer_inputs.append(x)
        self._plans += (plan,)
        return plan

    def held_symbols(self, layer: Noisy, plan: Plan) -> Draw:
        key = layer, (plan.held_rows, plan.dtype)
        if key not in self._held_inputs:
            # Layers that share parameters may share a prefix too, but never their noise.
            name = f"{layer.prefix}noise{self._layers.index(layer)}"
            self._held_inputs[key] = [
                _HeldInput(f"{name}_{part}", shape, layer, part)
                for part, shape in enumerate(draw_shapes(plan.spec, plan.held_rows))
            ]
        symbols = tuple(x.var().as_nd_ndarray() for x in self._held_inputs[key])
        # An importer would take the draw for a trainable parameter.
        return tuple(map(mx.sym.BlockGrad, symbols)) if plan.portable else symbols

    def graph_parameters(self, own: list[Parameter], used: set[str]) -> list[Parameter]:
        held = [
            x
            for layer, plan in zip(self._layers, self._plans)
            if plan.source == "held"
            for x in self._held_inputs[layer, (plan.held_rows, plan.dtype)]
        ]
        # Gluon would warn about σ in a graph that has no use for it.
        optional = {*held, *(p for x in self._layers for p in (x.weight_sigma, x.bias_sigma))}
        return [p for p in own + held if p.name in used or p not in optional]

    def before_call(self, args: Sequence[Any]) -> None:
        if is_recording() and self.gradients_moved():
            # A static graph would go on writing into the old arrays.
            self._graphs.clear()
            self._start_trace()
        call = self._describe(args)
        if call == self._call and self.has_graph:
            return
        self._exporting = False
        self._shelve_graph()
        plans = self._plans_by_call.get(call)
        if plans is None and self.has_graph:
            # The traced symbols may not take these shapes. Then a new trace will, or say why not.
            with suppress(mx.MXNetError):
                plans = self._plan(self._layers, self._layer_inputs, args)
        self._switch(plans, call)

    def before_export(self) -> None:
        self._exporting = True
        self._shelve_graph()
        self._switch(self._plan(self._layers, self._layer_inputs, ()), None)

    def _describe(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """All that the layers' plans depend on."""
        modes = [(x.noise_state.mode, x.noise_state.rows, x.weight.dtype) for x in self._layers]
        return is_recording(), _shapes(args), *modes

    def _shelve_graph(self) -> None:
        if self.has_graph:
            if len(self._plans_by_call) >= _MAX_REMEMBERED_CALLS:
                self._plans_by_call.clear()
            self._plans_by_call[self._call] = self._plans
            self._graphs[self._plans] = self.graph

    def _switch(self, plans: tuple[Plan, ...] | None, call: Any) -> None:
        """Swap in the graph for `plans`. If there is none, leave Gluon to trace it."""
        if plans is None or plans not in self._graphs:
            # Without a finished trace, `call` may lack some layers.
            self._start_trace(call if self.has_graph else None)
        else:
            self._plans, self._call = plans, call
            self.use_graph(self._graphs[plans])

    def _plan(
        self, layers: list[Noisy], inputs: list[mx.sym.Symbol], args: Sequence[Any]
    ) -> tuple[Plan, ...]:
        if self._exporting:
            return tuple(layer.plan(None) for layer in layers)
        return tuple(
            layer.plan(shape, portable=self.has_backend)
            for layer, shape in zip(layers, _infer_shapes(inputs, _shapes(args)))
        )


def _shapes(args: Sequence[Any]) -> tuple[Shape | None, ...]:
    if len(args) == 1 and isinstance(args[0], mx.nd.NDArray):
        return (args[0].shape,)
    return tuple(getattr(x, "shape", None) for x in _gluon.flatten(args)[0] if x is not None)


def _infer_shapes(
    symbols: list[mx.sym.Symbol], input_shapes: Sequence[Shape | None]
) -> list[Shape | None]:
    """The shape of each symbol, or None where it depends on the data."""
    graph = mx.sym.Group(symbols)
    arguments = set(graph.list_arguments())
    known = zip(_gluon.input_names(len(input_shapes)), input_shapes)
    shapes = graph.infer_shape_partial(**{k: v for k, v in known if v and k in arguments})[1]
    return [s if s and min(s) > 0 else None for s in shapes or [None] * len(symbols)]

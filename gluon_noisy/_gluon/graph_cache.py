"""One cached graph for each noise mode and formula of a hybridized block.

Gluon traces a block once, and would then ignore every change of mode. So each hybridized block
that has a `Noisy` inside gets a `GraphCache` in front of the methods that use its graph. Only that
instance changes, never its class.
"""

from __future__ import annotations

from collections.abc import Sequence
from threading import Thread, current_thread
from types import SimpleNamespace
from typing import Any, NamedTuple

import mxnet as mx
from mxnet.autograd import is_recording
from mxnet.gluon import HybridBlock, Parameter
from mxnet.ndarray import NDArray

from .._noise.choice import choose
from .._noise.formulas import Plan
from .._noise.laws import Draw, Shape, draw_symbols
from .._noise.modes import LOCK
from .._noise.streams import own_stream
from .blocks import flatten, regroup
from .stack import callers, current_trace
from .trace import Layer, Shapes, Trace

_SHADOWED = ("_call_cached_op", "_clear_cached_op", "_infer_attrs", "export", "optimize_for")
_GRAPH_STATE = ("_cached_graph", "_cached_op", "_cached_op_args", "_in_format", "_out_format")
_MAX_REMEMBERED_CALLS = 1024
_Inputs = tuple[Any, ...]  # the nesting of the arrays, then the shape of each


class NoisyBlock(HybridBlock):
    """The base of `Noisy`: it puts a `GraphCache` on every block that may trace it."""

    def hybridize(self, active: bool = True, *args: Any, **kwargs: Any) -> None:
        super().hybridize(active, *args, **kwargs)
        for block in (self, *(caller["self"] for caller in callers("hybridize"))):
            if active and isinstance(block, HybridBlock):
                GraphCache.of(block)

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Parameter]:
        mx.nd.waitall()  # `save_parameters` is about to read them, BatchNorm's too: see `export`
        return super()._collect_params_with_prefix(prefix)

    def __setattr__(self, name: str, value: Any) -> None:
        # `Block.load` restores graphs frozen in one noise mode; renaming us is its only signal.
        if name == "_name" and name in vars(self):
            for block in (caller["blk"] for caller in callers("_load_cached_graphs")):
                if isinstance(block, HybridBlock):
                    GraphCache.of(block)._clear_cached_op()
        super().__setattr__(name, value)


def symbolic_plan(layer: Layer, x: mx.sym.Symbol) -> tuple[Plan, Draw]:
    """The plan and the noise symbols for a symbolic call of `layer`."""
    tracing, mode = current_trace(), layer._modes.current
    if tracing is None:
        if mode.kind == "held":
            raise ValueError(
                "a bare Symbol cannot carry held noise: "
                "hybridize the network, or use export(net, path, example, noise='held')"
            )
        plan = choose(layer._spec, layer.weight.dtype, mode, None, training=True)
    else:
        block, args = tracing
        trace = GraphCache.of(block).join_trace(layer, args)
        plan = trace.plan(layer, x)
        if plan.source == "held":
            draw = trace.held_symbols(layer, plan)
            block._cached_op_args += [(False, held) for held in trace.held[layer]]
            return plan, draw
    return plan, draw_symbols(plan.spec, plan.dtype) if plan.source else ()


class _Graph(NamedTuple):
    trace: Trace
    state: SimpleNamespace  # stands in for the block, which threads could not share
    gradients: list[tuple[Parameter, Any]]

    def gradients_moved(self) -> bool:
        """After `reset_ctx` or the like, a static graph would go on writing to the old arrays."""
        return any(parameter._grad is not arrays for parameter, arrays in self.gradients)


def _describe(args: Sequence[Any]) -> _Inputs:
    flat, layout = flatten(args)
    return str(layout), *(x.shape for x in flat if x is not None)


class GraphCache:
    def __init__(self, block: HybridBlock) -> None:
        self._block = block
        self._forget()
        vars(block).update({name: getattr(self, name) for name in _SHADOWED})

    @classmethod
    def of(cls, block: HybridBlock) -> GraphCache:
        return block._call_cached_op.__self__ if cls.shadows(block) else cls(block)

    @staticmethod
    def shadows(block: Any) -> Sequence[str]:
        return _SHADOWED if "_call_cached_op" in vars(block) else ()

    def _forget(self) -> None:
        self._layers: dict[Layer, None] = {}
        self._graphs: dict[Any, list[_Graph]] = {}  # by situation
        self._remembered: dict[Any, _Graph] = {}  # by situation and shapes
        self._trace: Trace | None = None  # the latest
        self._example: Any = None
        self._owner: Thread | None = None  # the first caller, whose graphs alone are static

    # The shadowed methods

    def _call_cached_op(self, *args: Any) -> Any:
        own_stream()
        block, x = self._block, args[0]
        is_one_array = len(args) == 1 and isinstance(x, NDArray)
        inputs = ("", x.shape) if is_one_array else _describe(args)
        recording = is_recording()
        with LOCK:
            graph = self._remembered.get(self._call(inputs, recording))
            if graph is None or (recording and graph.gradients_moved()):
                graph = self._find(args, inputs, recording)
        state = graph.state
        if not is_one_array or state._out_format != 0 or block._callback:
            return type(block)._call_cached_op(SimpleNamespace(**vars(block) | vars(state)), *args)
        # Skipping Gluon's regrouping pays for finding the graph.
        return state._cached_op(*[x if own else p.data() for own, p in state._cached_op_args])

    def _clear_cached_op(self) -> None:
        with LOCK:
            self._forget()
            HybridBlock._clear_cached_op(self._block)

    def _infer_attrs(self, *args: Any) -> None:
        # Gluon wants every parameter in the graph, and may be halfway through building another.
        block = self._block
        with LOCK:
            before = self._state()
            try:
                HybridBlock._clear_cached_op(block)
                if self._example is not None:  # `args` may have lost their nesting
                    block._get_graph(*self._example)
                type(block)._infer_attrs(block, *args)
            finally:
                vars(block).update(vars(before))

    def export(self, *args: Any, **kwargs: Any) -> Any:
        block = self._block
        mx.nd.waitall()  # a static graph writes BatchNorm's statistics without telling the engine
        with LOCK:
            if self._example is not None:
                HybridBlock._clear_cached_op(block)
                block._build_cache(*self._example)
            return type(block).export(block, *args, **kwargs)

    def optimize_for(self, *args: Any, **kwargs: Any) -> Any:
        # By default Gluon would partition the present graph, which need not be a portable one.
        with LOCK:
            self._clear_cached_op()
            return type(self._block).optimize_for(self._block, *args, **kwargs)

    # Finding a graph

    def _call(self, inputs: _Inputs, recording: bool) -> tuple[Any, ...]:
        """All that the plans of a call depend on."""
        call = [inputs, recording, current_thread() is self._owner]
        for layer in self._layers:
            mode = layer._modes.current
            call.append((mode.kind, mode.rows, layer.weight._dtype))
        return tuple(call)

    def _situation(self, inputs: _Inputs, recording: bool) -> tuple[Any, ...]:
        """The same without sizes, of which one graph may suit many."""
        call = self._call(inputs[:1], recording)
        return *call[:3], *((kind, rows is None, dtype) for kind, rows, dtype in call[3:])

    def _find(self, args: Sequence[Any], inputs: _Inputs, recording: bool) -> _Graph:
        if recording and any(x.gradients_moved() for found in self._graphs.values() for x in found):
            self._forget()
        self._owner = self._owner or current_thread()
        shapes = inputs[1:]
        for graph in self._graphs.get(self._situation(inputs, recording), ()):
            if graph.trace.suits(graph.trace.shapes(shapes)):
                break
        else:
            graph = self._build(args, shapes, recording)
            self._graphs.setdefault(self._situation(inputs, recording), []).append(graph)
        if len(self._remembered) >= _MAX_REMEMBERED_CALLS:
            self._remembered.clear()
        self._remembered[self._call(inputs, recording)] = graph
        return graph

    # Making a graph

    def _retrace(self, args: Sequence[Any], shapes: Sequence[Shape], recording: bool) -> Trace:
        """Trace on a guess at the layers' shapes, infer them all at once, and correct it."""
        guess = self._trace.shapes(shapes) if self._trace else ()
        for _ in range(2):
            trace = self._start_trace(args, guess, recording)
            self._block._get_graph(*args)
            guess = trace.shapes(shapes)
            if trace.suits(guess):
                return trace
        return self._start_trace(args, (), recording)  # the forward pass differs at each trace

    def _build(self, args: Sequence[Any], shapes: Sequence[Shape], recording: bool) -> _Graph:
        block, trace = self._block, self._retrace(args, shapes, recording)
        symbol = block._get_graph(*args)[1]
        used = set(symbol.list_inputs())
        # Gluon would warn about σ in a graph that has no use for it.
        sigmas = {p for x in self._layers for p in (x.weight_sigma, x.bias_sigma)}
        inputs = [p for _, p in block._cached_op_args if p.name in used or p not in sigmas]
        block._cached_op_args = [(False, p) for p in inputs]
        flags = block._flags
        # A static graph keeps the random stream of the thread that first ran it. It can also fail,
        # or be silently wrong, with control flow or shapes that depend on the data.
        is_dynamic = '"subgraphs"' in symbol.tojson() or None in trace.shapes(shapes)
        if is_dynamic or current_thread() is not self._owner:
            block._flags = [flag for flag in flags if not flag[0].startswith("static")]
        try:
            block._build_cache(*args)
        finally:
            block._flags = flags
        return _Graph(trace, self._state(), [(p, p._grad) for p in inputs])

    def _start_trace(self, args: Sequence[Any], guess: Shapes, training: bool) -> Trace:
        block = self._block
        flat, layout = flatten(args)
        flat = [x.detach() if isinstance(x, NDArray) else x for x in flat]
        self._example = regroup(flat, layout)
        self._trace = Trace(guess, training, portable=bool(block._backend))
        HybridBlock._clear_cached_op(block)
        # Gluon takes a graph's inputs from this list, if it is not empty, and not from the block.
        block._cached_op_args = [(False, p) for p in block.collect_params().values()]
        return self._trace

    def join_trace(self, layer: Layer, args: Sequence[Any]) -> Trace:
        """The record of the running trace. One that Gluon began by itself gets portable plans."""
        self._layers[layer] = None
        if self._trace is None or not self._block._cached_op_args:
            return self._start_trace(args, (), training=True)
        return self._trace

    def _state(self) -> SimpleNamespace:
        return SimpleNamespace(**{name: vars(self._block)[name] for name in _GRAPH_STATE})

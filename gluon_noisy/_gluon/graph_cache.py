"""One cached graph for each noise mode and formula of a hybridized block.

Gluon traces a block once, and would then ignore every change of mode. So each hybridized block
that has a `Noisy` inside gets a `GraphCache` in front of the methods that use its graph. Only that
instance changes, never its class.
"""

from __future__ import annotations

from collections.abc import Sequence
from threading import Thread, current_thread
from typing import Any, NamedTuple

import mxnet as mx
from mxnet.autograd import is_recording
from mxnet.context import current_context
from mxnet.gluon import HybridBlock, Parameter, nn
from mxnet.ndarray import NDArray

from .._noise.choice import choose
from .._noise.formulas import Plan
from .._noise.laws import Draw, Shape
from .._noise.modes import LOCK
from .._noise.samplers import Sampler
from .._noise.streams import own_stream
from .blocks import flatten, regroup, wait_for_statistics
from .compiled import CompiledGraph, compile_graph
from .stack import callers, current_trace
from .trace import Layer, Shapes, Trace, drawn_in_graph

_SHADOWED = ("_call_cached_op", "_clear_cached_op", "_build_cache", "_infer_attrs", "export")
_MAX_REMEMBERED_CALLS = 1024


class NoisyBlock(nn.Dense):
    """The base of `Noisy`: it puts a `GraphCache` on every block that may trace it.

    It is a Dense, since Gluon lets only an instance of a child's class replace that child.
    """

    def __init__(self, units: int, in_units: int, flatten: bool, **kwargs: Any) -> None:
        # Dense would make the parameters in another order, on which a Trainer's saved state rests.
        super(nn.Dense, self).__init__(**kwargs)
        self._units, self._in_units, self._flatten = units, in_units, flatten

    def hybridize(self, active: bool = True, *args: Any, **kwargs: Any) -> None:
        super().hybridize(active, *args, **kwargs)
        for block in (self, *(caller["self"] for caller in callers("hybridize"))):
            if active and isinstance(block, HybridBlock):
                GraphCache.of(block)

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Parameter]:
        for caller in callers("save_parameters"):
            wait_for_statistics(caller["self"])
        return super()._collect_params_with_prefix(prefix)

    def __setattr__(self, name: str, value: Any) -> None:
        # `Block.load` restores graphs frozen in one noise mode; renaming us is its only signal.
        if name == "_name" and name in vars(self):
            for block in (caller["blk"] for caller in callers("_load_cached_graphs")):
                if isinstance(block, HybridBlock):
                    GraphCache.of(block)._clear_cached_op()
        super().__setattr__(name, value)


def symbolic_plan(layer: Layer, x: mx.sym.Symbol) -> tuple[Plan, Draw | Sampler]:
    """The plan and the noise for a symbolic call of `layer`."""
    if tracing := current_trace():
        block, args = tracing
        return GraphCache.of(block).join_trace(layer, args).plan_and_noise(layer, x)
    with LOCK:
        mode, held = layer._modes.current, layer._modes.held
    takes_noise = held is not None and bool(held.symbols)  # such an export is for serving alone
    plan = choose(layer._spec, layer.weight.dtype, mode, None, training=not takes_noise)
    if mode.kind != "held":
        return plan, drawn_in_graph(plan, Sampler(mx.sym))
    if not takes_noise:
        raise ValueError(
            "a bare Symbol cannot carry held noise: "
            "hybridize the network, or use export(net, path, example, noise='held')"
        )
    return plan, mode.symbols


class _LayerKey(NamedTuple):
    kind: str  # of its mode
    rows: int | None
    dtype: Any


class _CallKey(NamedTuple):
    """All that decides which graph a call needs."""

    nesting: str  # of the arrays in the arguments
    shapes: tuple[Shape, ...]
    recording: bool
    is_by_owner: bool
    device_type: int
    layers: tuple[_LayerKey, ...]

    def without_sizes(self) -> _CallKey:
        """A graph often suits many shapes, and any number of held rows."""
        layers = tuple(x if x.rows is None else x._replace(rows=0) for x in self.layers)
        return self._replace(shapes=tuple(() for _ in self.shapes), layers=layers)


def _arrays_and_nesting(args: Sequence[Any]) -> tuple[Sequence[NDArray], str]:
    if all(isinstance(x, NDArray) for x in args):
        return args, "flat"  # Gluon's flattening would cost as much as finding the graph
    flat, layout = flatten(args)
    return [x for x in flat if x is not None], str(layout)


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
        self._graphs: dict[_CallKey, list[CompiledGraph]] = {}  # by the key without sizes
        self._remembered: dict[_CallKey, CompiledGraph] = {}  # by the whole key
        self._trace: Trace | None = None  # the latest
        self._example: Any = None
        self._owner: Thread | None = None  # the first caller, whose graphs alone are static

    # The shadowed methods

    def _call_cached_op(self, *args: Any) -> Any:
        own_stream()
        arrays, nesting = _arrays_and_nesting(args)
        shapes = tuple(x.shape for x in arrays)
        # The operands are gathered under the lock, so the call keeps the modes that it found.
        with LOCK:
            key = self._key(nesting, shapes)
            graph = self._remembered.get(key)
            if graph is None or (key.recording and graph.gradients_moved()):
                graph = self._find(args, nesting, shapes)
                # Still locked: a thread that joins MXNet's first run of a graph can crash it.
                return graph.run(graph.operands(arrays), self._block)
            operands = graph.operands(arrays)
        return graph.run(operands, self._block)

    def _clear_cached_op(self) -> None:
        with LOCK:
            self._forget()
            HybridBlock._clear_cached_op(self._block)

    def _build_cache(self, *args: Any) -> None:
        # Only `optimize_for` calls it, and the graphs so far have no backend.
        with LOCK:
            self._forget()
            self._compile(args, self._start_trace(args), allow_static=True)

    def _infer_attrs(self, function: str, attribute: str, *args: Any) -> None:
        with LOCK:
            example = self._example or args  # Gluon may have flattened the arrays in `args`
            self._start_trace(example)  # it wants a graph with every parameter
            self._block._get_graph(*example)
            type(self._block)._infer_attrs(self._block, function, attribute, *args)

    def export(self, *args: Any, **kwargs: Any) -> Any:
        wait_for_statistics(self._block)
        with LOCK:
            if example := self._example:
                self._compile(example, self._start_trace(example), allow_static=False)
            return type(self._block).export(self._block, *args, **kwargs)

    # Finding a graph

    def _key(self, nesting: str, shapes: tuple[Shape, ...]) -> _CallKey:
        layers = [
            _LayerKey(x._modes.current.kind, x._modes.current.rows, x.weight._dtype)
            for x in self._layers
        ]
        is_by_owner = current_thread() is self._owner
        device_type = current_context().device_typeid
        return _CallKey(nesting, shapes, is_recording(), is_by_owner, device_type, tuple(layers))

    def _find(self, args: Sequence[Any], nesting: str, shapes: tuple[Shape, ...]) -> CompiledGraph:
        graphs = [graph for found in self._graphs.values() for graph in found]
        if is_recording() and any(graph.gradients_moved() for graph in graphs):
            self._forget()
        self._owner = self._owner or current_thread()
        key = self._key(nesting, shapes)
        for graph in self._graphs.get(key.without_sizes(), ()):
            if graph.trace.suits(graph.trace.shapes(shapes)):
                break
        else:
            trace = self._retrace(args, shapes, key.recording)
            # A static graph keeps the random stream of the thread that first ran it, and can fail
            # on shapes that depend on the data.
            allow_static = key.is_by_owner and None not in trace.shapes(shapes)
            graph = self._compile(args, trace, allow_static)
            key = self._key(nesting, shapes)  # the trace may have met new layers
            self._graphs.setdefault(key.without_sizes(), []).append(graph)
        if len(self._remembered) >= _MAX_REMEMBERED_CALLS:
            self._remembered.clear()
        self._remembered[key] = graph
        return graph

    # Making a graph

    def _retrace(self, args: Sequence[Any], shapes: Sequence[Shape], recording: bool) -> Trace:
        """Trace on a guess at the layers' shapes, infer them all at once, and correct it."""
        guess = self._trace.shapes(shapes) if self._trace else ()
        portable = bool(self._block._backend)
        for _ in range(2):
            trace = self._start_trace(args, guess, recording, portable)
            self._block._get_graph(*args)
            guess = trace.shapes(shapes)
            if trace.suits(guess):
                return trace
        # The forward pass differs at each trace, so no guess can be trusted.
        return self._start_trace(args, (), recording, portable)

    def _start_trace(
        self, args: Sequence[Any], guess: Shapes = (), training: bool = True, portable: bool = True
    ) -> Trace:
        """By default the plans are portable, and keep every parameter."""
        block = self._block
        flat, layout = flatten(args)
        self._example = regroup([x.detach() if isinstance(x, NDArray) else x for x in flat], layout)
        self._trace = Trace(block.collect_params().values(), guess, training, portable)
        HybridBlock._clear_cached_op(block)
        return self._trace

    def join_trace(self, layer: Layer, args: Sequence[Any]) -> Trace:
        """The record of the running trace."""
        self._layers[layer] = None
        if self._trace is None:  # Gluon began it, on a block that was hybridized without a Noisy
            self._trace = self._start_trace(args)
            self._block._cached_op_args = self._trace.inputs  # where it will look for held noise
        return self._trace

    def _compile(self, args: Sequence[Any], trace: Trace, allow_static: bool) -> CompiledGraph:
        self._block._get_graph(*args)  # which finds the layers
        return compile_graph(self._block, args, trace, self._layers, allow_static)

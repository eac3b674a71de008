"""One traced graph, made ready to run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import mxnet as mx
from mxnet.gluon import HybridBlock, Parameter
from mxnet.ndarray import NDArray

from .._noise.draws import draw_arrays
from .blocks import regroup
from .trace import FreshInput, HeldInput, Layer, Trace

_BUILT = ("_cached_graph", "_cached_op", "_cached_op_args")


class CompiledGraph(NamedTuple):
    """Unlike a block, it never changes, so threads can share it."""

    trace: Trace
    operator: mx.nd.CachedOp
    sources: list[tuple[bool, Any]]  # of each operand: (True, input index) or (False, parameter)
    output_layout: Any
    gradients: list[tuple[Parameter, Any]]

    def gradients_moved(self) -> bool:
        """After `reset_ctx` or the like, a static graph would go on writing to the old arrays."""
        return any(parameter._grad is not arrays for parameter, arrays in self.gradients)

    def operands(self, inputs: Sequence[NDArray]) -> list[Any]:
        return [inputs[source] if is_input else source.data() for is_input, source in self.sources]

    def run(self, operands: list[Any], block: HybridBlock) -> Any:
        if self.trace.fresh:
            operands = self._with_fresh_draws(operands)
        if block._callback:
            self.operator._register_op_hook(block._callback, block._monitor_all)
        outputs = self.operator(*operands)
        if self.output_layout == 0:  # one bare array
            return outputs
        return regroup([outputs] if isinstance(outputs, NDArray) else outputs, self.output_layout)

    def _with_fresh_draws(self, operands: list[Any]) -> list[NDArray]:
        arrays: dict[FreshInput, NDArray] = {}
        for plan, parts in self.trace.fresh:
            arrays.update(zip(parts, draw_arrays(plan.spec, plan.dtype, mx.current_context())))
        return [arrays[x] if isinstance(x, FreshInput) else x for x in operands]


class _StandIn:
    """Takes a block's place in Gluon's `_build_cache`, with our graph, parameters and flags."""

    def __init__(
        self, block: HybridBlock, graph: Any, parameters: dict[str, Parameter], flags: list[Any]
    ) -> None:
        self._cached_graph, self._parameters, self._flags = graph, parameters, flags
        self._cached_op, self._cached_op_args = None, list[Any]()
        self._backend, self._backend_opts = block._backend, block._backend_opts
        self._deferred_infer_shape = block._deferred_infer_shape

    def _get_graph(self, *args: Any) -> Any:
        return self._cached_graph

    def collect_params(self) -> dict[str, Parameter]:
        return self._parameters


def compile_graph(
    block: HybridBlock,
    args: Sequence[Any],
    trace: Trace,
    layers: Iterable[Layer],
    allow_static: bool,
) -> CompiledGraph:
    """Have Gluon build the operator of the graph that `block` has just traced."""
    data, symbol = block._get_graph(*args)
    symbol = trace.sampler.keep_every_draw(symbol)
    # Gluon would warn about σ or noise in a graph that has no use for it.
    optional = {p for layer in layers for p in (layer.weight_sigma, layer.bias_sigma)}
    optional.update(p for _, p in trace.inputs if isinstance(p, (FreshInput, HeldInput)))
    used = set(symbol.list_inputs())
    parameters = {p.name: p for _, p in trace.inputs if p.name in used or p not in optional}
    flags = block._flags
    # With control flow, a static graph can be silently wrong.
    if not allow_static or '"subgraphs"' in symbol.tojson():
        flags = [flag for flag in flags if not flag[0].startswith("static")]

    stand_in = _StandIn(block, (data, symbol), parameters, flags)
    HybridBlock._build_cache(stand_in, *args)
    vars(block).update({name: getattr(stand_in, name) for name in _BUILT})
    gradients = [(p, p._grad) for p in parameters.values()]
    return CompiledGraph(
        trace, stand_in._cached_op, stand_in._cached_op_args, block._out_format, gradients
    )

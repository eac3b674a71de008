"""Every use of Gluon's private names. MXNet is retired, so they will not move."""

from __future__ import annotations

import copy
import sys
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter, ParameterDict, nn
from mxnet.gluon.block import _BlockScope, _flatten, _regroup

# Reading a network


def walk(block: Block, path: str = "") -> Iterator[tuple[str, Block]]:
    """Yield `block` and its descendants under the paths that ``save_parameters`` uses."""
    yield path, block
    for name, child in block._children.items():
        yield from walk(child, f"{path}.{name}" if path else name)


def parameters_by_path(block: Block) -> dict[str, Parameter]:
    return block._collect_params_with_prefix()


def dense_options(dense: nn.Dense) -> dict[str, Any]:
    return {"flatten": dense._flatten, "use_bias": dense.bias is not None}


def flatten(nested: Any) -> tuple[list[Any], Any]:
    """Return the arrays or symbols in nested lists, and the layout that `regroup` needs."""
    return _flatten(nested, "input or output")


def regroup(flat: list[Any], layout: Any) -> Any:
    return _regroup(flat, layout)


def input_names(count: int) -> list[str]:
    """The names that Gluon gives to the inputs of a graph."""
    return ["data"] if count == 1 else [f"data{i}" for i in range(count)]


def mean_over_contexts(parameter: Parameter) -> mx.nd.NDArray:
    return parameter._reduce()


# Changing and copying a network


def load_parameter(parameter: Parameter, value: mx.nd.NDArray, ctx: Any) -> None:
    parameter._load_init(value, ctx, cast_dtype=True)


def set_parameter(block: Block, attribute: str, parameter: Parameter) -> None:
    del block.params._params[getattr(block, attribute).name]
    block.params._params[parameter.name] = parameter
    block._reg_params[attribute] = vars(block)[attribute] = parameter


def copy_parameter(parameter: Parameter) -> Parameter:
    """Copy an initialised parameter on every context, without its trainer and gradient."""
    twin = copy.copy(parameter)
    twin._var = twin._trainer = None
    with mx.autograd.pause():
        twin._data = [array.copy() for array in parameter._data]
    twin._init_grad()
    return twin


def inherit_settings(block: HybridBlock, source: HybridBlock) -> None:
    """Give `block` the hybridization settings and the hooks of the block that it replaces."""
    for name in ("_active", "_flags", "_backend", "_backend_opts", *_HOOKS):
        vars(block)[name] = copy.copy(vars(source)[name])


def drop_hooks(block: Block) -> None:
    for name in _HOOKS:
        vars(block)[name].clear()


_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def copy_network(
    net: Block, parameters: Mapping[Parameter, Parameter], replacements: Mapping[Block, Block]
) -> Block:
    """Deep-copy `net`, with the given parameters and blocks put in wherever they are referred to.

    A plain ``deepcopy`` fails on cached graphs, and follows name scopes out of the network.
    """
    memo: dict[int, Any] = {id(old): new for old, new in parameters.items()}
    memo.update({id(old): new for old, new in replacements.items()})
    kept = {block for _, block in walk(net) if block not in replacements}
    for block in kept:
        state = vars(block)
        own = memo[id(block.params)] = ParameterDict(block.params.prefix)
        own.update({name: parameters[value] for name, value in block.params.items()})
        memo.update({id(state[name]): OrderedDict(state[name]) for name in _HOOKS})
        for name in ("_scope", "_cached_op", "_cached_op_args", *_intercepted(block)):
            if state.get(name) is not None:
                memo[id(state[name])] = None
    twin_net = copy.deepcopy(net, memo)
    for block in kept:
        twin = copy.deepcopy(block, memo)
        twin._scope = _BlockScope(twin)
        twin._scope._counter.update(block._scope._counter)
        if isinstance(twin, HybridBlock):
            _release(twin)
    return twin_net


# Taking over a hybridized block's cached graph

_GRAPH_STATE = ("_cached_graph", "_cached_op", "_cached_op_args", "_in_format", "_out_format")
_INTERCEPTED = (
    "forward",
    "_call_cached_op",
    "_clear_cached_op",
    "collect_params",
    "export",
    "optimize_for",
)
_GRAPH_READERS = {
    method.__code__
    for method in (HybridBlock._build_cache, HybridBlock._infer_attrs, HybridBlock.export)
}


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def current_trace() -> tuple[HybridBlock, Sequence[Any]] | None:
    """The block whose graph is being traced, and its inputs. Gluon tells its children neither."""
    for frame in _callers():
        if frame.f_code is HybridBlock._get_graph.__code__:
            return frame.f_locals["self"], frame.f_locals["args"]
    return None


def _intercepted(block: Block) -> Sequence[str]:
    return _INTERCEPTED if "_call_cached_op" in vars(block) else ()


def _release(block: HybridBlock) -> None:
    for name in _intercepted(block):
        del vars(block)[name]
    block._clear_cached_op()


class AlwaysTraced(HybridBlock):
    """A block that makes its ancestors trace it, instead of running a graph from a file."""

    def __setattr__(self, name: str, value: Any) -> None:
        # `Block.load` restores graphs frozen in one noise mode; renaming us is its only signal.
        if name == "_name" and name in vars(self):
            for frame in _callers():
                if frame.f_code.co_name == "_load_cached_graphs":
                    block = frame.f_locals["blk"]
                    if isinstance(block, HybridBlock):
                        block._clear_cached_op()
        super().__setattr__(name, value)


class GraphInput(Parameter, ABC):
    """A graph input that Gluon feeds and exports like a parameter, but that no block owns."""

    @abstractmethod
    def data(self, ctx: mx.Context | None = None) -> mx.nd.NDArray: ...

    def _reduce(self) -> mx.nd.NDArray:
        value = self.data(mx.cpu())
        return value.as_np_ndarray() if mx.util.is_np_array() else value


class GraphSwitch(ABC):
    """Stands between one hybridized block and its cached graph, until Gluon clears that graph.

    Only the instance is changed, never its class.
    """

    def __init__(self, block: HybridBlock, args: Sequence[Any]) -> None:
        self.block = block
        flat, layout = flatten(args)
        detached = [x.detach() if isinstance(x, mx.nd.NDArray) else x for x in flat]
        self._example = regroup(detached, layout)
        self._has_stock_forward = type(block).forward is HybridBlock.forward
        self._gradients: dict[Parameter, Any] = {}
        vars(block).update({name: getattr(self, name) for name in _INTERCEPTED})

    @classmethod
    def of(cls, block: HybridBlock, args: Sequence[Any]) -> Any:
        method = vars(block).get("_call_cached_op")
        return method.__self__ if method else cls(block, args)

    @abstractmethod
    def before_call(self, args: Sequence[Any]) -> None: ...

    @abstractmethod
    def before_export(self) -> None: ...

    @abstractmethod
    def graph_parameters(self, own: list[Parameter], used: set[str]) -> list[Parameter]:
        """What Gluon should take for the block's parameters, given the graph's input names."""

    @property
    def has_backend(self) -> bool:
        return bool(self.block._backend)

    @property
    def has_graph(self) -> bool:
        return self.block._cached_op is not None

    @property
    def graph(self) -> dict[str, Any]:
        state = vars(self.block)
        return {name: state[name] for name in _GRAPH_STATE}

    def gradients_moved(self) -> bool:
        """Whether `reset_ctx`, `cast` or the like has replaced a gradient array since a trace."""
        moved = any(p._grad is not arrays for p, arrays in self._gradients.items())
        if moved:
            self._gradients.clear()
        return moved

    def use_graph(self, graph: dict[str, Any] | None) -> None:
        """Make `graph` the block's cached graph. With None, Gluon traces a new one."""
        if graph is None:
            HybridBlock._clear_cached_op(self.block)
        else:
            vars(self.block).update(graph)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """A short cut for one array in: Gluon's general path takes longer than a small layer."""
        block = self.block
        usual = len(args) == 1 and isinstance(args[0], mx.nd.NDArray) and self._has_stock_forward
        if not usual or not block._active or kwargs:
            return type(block).forward(block, *args, **kwargs)
        self.before_call(args)
        x, ctx = args[0], args[0].ctx
        if not self.has_graph or block._in_format != [0] or block._callback:
            with ctx:
                return type(block)._call_cached_op(block, x)
        out = block._cached_op(
            *[x if is_input else p.data(ctx) for is_input, p in block._cached_op_args]
        )
        if block._out_format == 0:
            return out
        return regroup(out if isinstance(out, list) else [out], block._out_format)

    def _call_cached_op(self, *args: Any) -> Any:
        self.before_call(args)
        return type(self.block)._call_cached_op(self.block, *args)

    def _clear_cached_op(self) -> None:
        _release(self.block)

    def collect_params(self, *args: Any, **kwargs: Any) -> ParameterDict:
        own = type(self.block).collect_params(self.block, *args, **kwargs)
        if sys._getframe(1).f_code not in _GRAPH_READERS:
            return own
        self._gradients = {p: p._grad for p in own.values()} | self._gradients
        used = set(self.block._cached_graph[1].list_inputs())
        seen = ParameterDict(own.prefix)
        seen.update({p.name: p for p in self.graph_parameters(list(own.values()), used)})
        return seen

    def export(self, *args: Any, **kwargs: Any) -> Any:
        self.before_export()
        if not self.has_graph:
            self.block._build_cache(*self._example)
        return type(self.block).export(self.block, *args, **kwargs)

    def optimize_for(self, *args: Any, **kwargs: Any) -> Any:
        # By default Gluon would partition the present graph, which need not be a portable one.
        _release(self.block)
        return self.block.optimize_for(*args, **kwargs)

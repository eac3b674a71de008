"""Copying blocks and parameters."""

from __future__ import annotations

import copy
import json
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter, ParameterDict, SymbolBlock
from mxnet.gluon.block import _BlockScope

from .blocks import walk
from .graph_cache import GraphCache, NoisyBlock
from .references import deepcopy_with_functions, reachable

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def copy_parameter(parameter: Parameter) -> Parameter:
    """Copy an initialised parameter on every context, without its trainer and gradient."""
    twin = view_parameter(parameter)
    twin._grad_req = parameter.grad_req
    with mx.autograd.pause():
        twin._data = [array.copy() for array in parameter._data]
    twin._init_grad()
    return twin


def view_parameter(parameter: Parameter) -> Parameter:
    """A frozen twin on the same storage, for a copy that will only be read."""
    twin = copy.copy(parameter)
    twin._var = twin._trainer = twin._grad = None
    twin._grad_req, twin._data = "null", [array.detach() for array in parameter._data]
    return twin


def replace_arrays(parameter: Parameter, value: mx.nd.NDArray) -> None:
    """Unlike ``set_data``, it does not write into the old ones, which may be a view."""
    value = value.as_np_ndarray() if mx.util.is_np_array() else value
    parameter._data = [value.as_in_context(ctx) for ctx in parameter.list_ctx()]
    parameter._init_grad()


def inherit_settings(block: HybridBlock, source: HybridBlock) -> None:
    """Give `block` the hybridization settings and the hooks of the block that it replaces."""
    for name in ("_active", "_flags", "_backend", "_backend_opts", *_HOOKS):
        vars(block)[name] = copy.copy(vars(source)[name])


def drop_hooks(block: Block) -> None:
    for name in _HOOKS:
        vars(block)[name].clear()


def copy_network(
    net: Block, parameters: Mapping[Parameter, Parameter], replacements: Mapping[Block, Block]
) -> Block:
    """Deep-copy `net`, with the given parameters and blocks put in wherever they are referred to.

    A plain ``deepcopy`` fails on cached graphs, and follows name scopes out of the network.
    """
    memo: dict[int, Any] = {
        id(old): new for old, new in (*parameters.items(), *replacements.items())
    }
    for old, new in parameters.items():
        memo.update(zip(map(id, old._data), new._data))
    kept = {block for _, block in walk(net) if block not in replacements}
    parts = {*memo, *map(id, kept)}
    for block in kept:
        state = vars(block)
        own = memo[id(block.params)] = ParameterDict(block.params.prefix)
        own.update({name: parameters[value] for name, value in block.params.items()})
        memo.update({id(state[name]): OrderedDict(state[name]) for name in _HOOKS})
        for name in ("_scope", "_cached_op", "_cached_op_args", *GraphCache.shadows(block)):
            if state.get(name) is not None:
                memo[id(state[name])] = None
    try:
        twin_net = deepcopy_with_functions(net, parts, memo)
    except (TypeError, ValueError, copy.Error) as error:
        raise ValueError(
            f"net refers to something that cannot be copied ({error}): keep it out of the blocks, "
            "and reach each layer as an attribute of a block in net"
        ) from error
    for block in kept:
        twin = copy.deepcopy(block, memo)
        twin._scope = _BlockScope(twin)
        twin._scope._counter.update(block._scope._counter)
        if isinstance(twin, HybridBlock):
            for name in GraphCache.shadows(block):
                del vars(twin)[name]
            twin._clear_cached_op()
            if GraphCache.shadows(block) and not _has_noise(twin):
                # With no cache to turn it off, static_shape can make `foreach` silently wrong.
                twin._flags = [flag for flag in twin._flags if flag[0] != "static_shape"]
    _check_separate(twin_net, parts)
    for _, twin in walk(twin_net):
        if getattr(twin, "_active", False) and _has_noise(twin):
            GraphCache.of(twin)
    return twin_net


def _has_noise(block: Block) -> bool:
    return any(isinstance(x, NoisyBlock) for _, x in walk(block))


def _check_separate(twin_net: Block, original_parts: set[int]) -> None:
    own = {id(block) for _, block in walk(twin_net)}
    for value in reachable(twin_net, original_parts):
        is_stray = issubclass(type(value), NoisyBlock) and id(value) not in own
        if is_stray or id(value) in original_parts:
            raise ValueError(
                f"net reaches {getattr(value, 'name', 'an array')} in a way that a copy cannot "
                "follow, such as a global in a method or a property, a weak reference or a block "
                "outside net: "
                "make it an attribute of a block in net, and call it through self"
            )


def rename(net: Block, hint: str) -> None:
    """Put a new prefix, as Gluon would give a new block, before every name in `net`."""
    prefix, _ = _BlockScope.create(None, None, hint)
    blocks = {block for _, block in walk(net)}
    for parameter in {p for block in blocks for p in block.params.values()}:
        parameter.name = prefix + parameter.name
    for block in blocks:
        if isinstance(block, SymbolBlock):
            inputs, symbol = block._cached_graph
            block._cached_graph = inputs, _renamed_inputs(symbol, block.params.keys(), prefix)
        own = ParameterDict(prefix + block.params.prefix)
        own.update({parameter.name: parameter for parameter in block.params.values()})
        vars(block).update(_params=own, _prefix=prefix + block.prefix, _name=prefix + block.name)


def _renamed_inputs(symbol: mx.sym.Symbol, names: Collection[str], prefix: str) -> mx.sym.Symbol:
    graph = json.loads(symbol.tojson())
    for node in graph["nodes"]:
        if node["op"] == "null" and node["name"] in names:
            node["name"] = prefix + node["name"]
    renamed = mx.sym.load_json(json.dumps(graph))
    return renamed if type(symbol) is mx.sym.Symbol else renamed.as_np_ndarray()

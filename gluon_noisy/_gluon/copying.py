"""Copying blocks and parameters."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter, ParameterDict
from mxnet.gluon.block import _BlockScope

from .blocks import walk
from .graph_cache import GraphCache, NoisyBlock

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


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
        for name in ("_scope", "_cached_op", "_cached_op_args", *GraphCache.shadows(block)):
            if state.get(name) is not None:
                memo[id(state[name])] = None
    twin_net = copy.deepcopy(net, memo)
    for block in kept:
        twin = copy.deepcopy(block, memo)
        twin._scope = _BlockScope(twin)
        twin._scope._counter.update(block._scope._counter)
        if isinstance(twin, HybridBlock):
            for name in GraphCache.shadows(block):
                del vars(twin)[name]
            twin._clear_cached_op()
    for _, twin in walk(twin_net):
        if getattr(twin, "_active", False) and any(
            isinstance(x, NoisyBlock) for _, x in walk(twin)
        ):
            GraphCache.of(twin)
    return twin_net

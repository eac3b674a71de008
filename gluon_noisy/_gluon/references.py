"""Following a network's references through functions, which ``deepcopy`` leaves as they are."""

from __future__ import annotations

import copy
import dis
import gc
import weakref
from collections.abc import Collection, Iterator
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, Parameter

from .graph_cache import GraphCache

# They lead out of the network, or are left out of its copies.
_BOOKKEEPING = ("_scope", "_params", "_cached_op_args", "_forward_hooks", "_forward_pre_hooks")
_LEAVES = (ModuleType, type, Parameter, mx.nd.NDArray, mx.sym.Symbol)


def reachable(start: Any, parts: Collection[int]) -> Iterator[Any]:
    """All that running `start` could use. `parts` are the ids of a network's blocks and arrays."""
    seen, pending = {}, [start]
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            pending += _referents(value, parts)


def _referents(value: Any, parts: Collection[int]) -> list[Any]:
    if type(value) in weakref.ProxyTypes:
        return [getattr(value.__repr__, "__self__", None)]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, FunctionType):
        used = [end for _, _, end in _variables(value, parts)]
        return [*used, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, Block):
        skipped = (*_BOOKKEEPING, *GraphCache.shadows(value))
        attributes = [x for name, x in vars(value).items() if name not in skipped]
        return attributes + _forward_methods(type(value))
    return [] if isinstance(value, _LEAVES) else gc.get_referents(value)


def _forward_methods(kind: type) -> list[FunctionType]:
    """The methods that a forward pass may run, apart from Gluon's own."""
    classes = [base for base in kind.__mro__ if not _is_library(base.__module__)]
    names, methods = ["forward", "hybrid_forward"], []
    for name in names:
        for method in (vars(base).get(name) for base in classes):
            if isinstance(method, FunctionType):
                methods.append(method)
                names += set(method.__code__.co_names) - set(names)
    return methods


def _is_library(module: str) -> bool:
    is_ours = module.startswith("gluon_noisy.")
    return is_ours or module.partition(".")[0] in ("mxnet", "numpy")


def _variables(function: FunctionType, parts: Collection[int]) -> Iterator[tuple[str, Any, Any]]:
    """Each use of an outer variable: its name, its value, and the attribute of it that is read."""
    scopes: dict[str, dict[str, Any]] = {"LOAD_GLOBAL": {}, "LOAD_DEREF": {}}
    if not _is_library(function.__globals__.get("__name__", "")):
        scopes["LOAD_GLOBAL"] = function.__globals__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        scopes["LOAD_DEREF"] |= dict(zip([name], gc.get_referents(cell)))  # a cell may be empty
    for operation, name, *attributes in _loads(function.__code__):
        if name in scopes[operation]:
            end = value = scopes[operation][name]
            for attribute in attributes:
                if id(end) in parts or attribute not in getattr(end, "__dict__", ()):
                    break
                end = vars(end)[attribute]
            yield name, value, end


@lru_cache(maxsize=1024)
def _loads(code: CodeType) -> list[list[str]]:
    """``self.a.b`` in a closure is ``["LOAD_DEREF", "self", "a", "b"]``."""
    loads: list[list[str]] = []
    load: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            loads.append(load := [instruction.opname, instruction.argval])
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            load.append(instruction.argval)
        else:
            load = []
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return loads + [load for constant in inner for load in _loads(constant)]


class _Globals(dict):
    """A few replaced globals, in front of a module's live ones."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in module.items() if name.startswith("__")})
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


def deepcopy_with_functions(net: Block, parts: Collection[int], memo: dict[int, Any]) -> Any:
    """Like ``deepcopy``, but a function that leads to one of `parts` gets a twin for the copy."""

    def leads_in(value: Any) -> bool:
        return any(id(x) in parts for x in reachable(value, parts))

    found = list(reachable(net, parts))
    # Through a proxy, `deepcopy` would make a second copy of a block.
    memo.update({id(x): x for x in found if type(x) in weakref.ProxyTypes})
    functions = [x for x in found if type(x) is FunctionType and leads_in(x)]
    for function in functions:  # empty at first, since they may refer to each other
        cells = tuple(CellType(*gc.get_referents(cell)) for cell in function.__closure__ or ())
        scope = _Globals(function.__globals__)
        memo[id(function)] = FunctionType(function.__code__, scope, function.__name__, None, cells)
    twin_net = copy.deepcopy(net, memo)
    for function in functions:
        twin = memo[id(function)]
        cell_by_name = dict(zip(function.__code__.co_freevars, twin.__closure__ or ()))
        for name, value, end in _variables(function, parts):
            if leads_in(end) and name in cell_by_name:
                cell_by_name[name].cell_contents = copy.deepcopy(value, memo)
            elif leads_in(end):
                twin.__globals__[name] = copy.deepcopy(value, memo)
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            value = getattr(function, name)
            setattr(twin, name, copy.deepcopy(value, memo) if leads_in(value) else value)
    return twin_net

"""Following a network's references through functions, which ``deepcopy`` leaves as they are."""

from __future__ import annotations

import copy
import dis
import gc
import os
import sys
import weakref
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Callable

import mxnet as mx
from mxnet.gluon import Block, Parameter

from .graph_cache import GraphCache

# They lead out of the network, or are left out of its copies.
_BOOKKEEPING = ("_scope", "_params", "_cached_op_args", "_forward_hooks", "_forward_pre_hooks")
_NEVER_IN_A_FORWARD_PASS = ("__init__", "__post_init__", "__new__", "__repr__", "__str__")
_LEAVES = (ModuleType, type, Parameter, mx.nd.NDArray, mx.sym.Symbol)


def reachable(start: Any, parts: Collection[int]) -> Iterator[Any]:
    """All that running `start` could use. `parts` are the ids of a network's blocks and arrays."""
    seen, pending = {}, [start]
    # A member of a class counts once some code that may run mentions its name.
    classes: set[type] = set()
    names = {"forward", "hybrid_forward"}
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            pending += _referents(value, parts)
            classes.add(value if issubclass(type(value), type) else type(value))
            if type(value) is FunctionType:
                names |= _names(value.__code__)
        if not pending:
            pending = [x for kind in classes for x in _members(kind, names) if id(x) not in seen]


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
        return [x for name, x in vars(value).items() if name not in skipped]
    return [] if isinstance(value, _LEAVES) else gc.get_referents(value)


def _members(kind: type, names: set[str]) -> Iterator[Any]:
    """The methods, properties and values of a user's class that code with `names` may use."""
    for base in kind.__mro__:
        if not _is_library(base.__module__):
            for name, member in vars(base).items():
                is_operator = name.startswith("__") and type(member) is FunctionType
                if (name in names or is_operator) and name not in _NEVER_IN_A_FORWARD_PASS:
                    yield member


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> set[str]:
    """The attributes that the code may read. A string may be meant for `getattr`."""
    names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    return names.union(*(_names(x) for x in code.co_consts if isinstance(x, CodeType)))


def _is_library(module: str) -> bool:
    """Whether it is ours, MXNet's, NumPy's or Python's, whose code cannot name a user's layer."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_pythons = file.startswith(os.path.dirname(os.__file__)) and "-packages" not in file
    is_ours = module.startswith("gluon_noisy.")
    return is_pythons or is_ours or module.partition(".")[0] in ("mxnet", "numpy")


def _variables(function: FunctionType, parts: Collection[int]) -> Iterator[tuple[str, Any, Any]]:
    """Each use of an outer variable: its name, its value, and the attribute of it that is read."""
    scopes: dict[str, dict[str, Any]] = {"LOAD_GLOBAL": {}, "LOAD_DEREF": {}}
    if not _is_library(function.__globals__.get("__name__", "")):
        scopes["LOAD_GLOBAL"] = function.__globals__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # a cell may be empty
            scopes["LOAD_DEREF"][name] = cell.cell_contents
    for operation, name, *attributes in _accesses(function.__code__):
        if name in scopes.get(operation, ()):
            end = value = scopes[operation][name]
            for attribute in attributes:
                if id(end) in parts or attribute not in getattr(end, "__dict__", ()):
                    break
                end = vars(end)[attribute]
            yield name, value, end


@lru_cache(maxsize=1024)
def _accesses(code: CodeType) -> list[list[str]]:
    """Of outer variables: ``self.a.b`` in a closure is ``["LOAD_DEREF", "self", "a", "b"]``."""
    accesses: list[list[str]] = []
    access: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "STORE_GLOBAL", "STORE_DEREF"):
            access = [instruction.opname, instruction.argval]
            accesses.append(access)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            access.append(instruction.argval)
        else:
            access = []
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return accesses + [access for constant in inner for access in _accesses(constant)]


def _uses(function: FunctionType, operation: str) -> dict[Any, str]:
    """The name of each outer variable that it may "LOAD" or "STORE", by where that lives."""
    cells = dict(zip(function.__code__.co_freevars, map(id, function.__closure__ or ())))
    uses: dict[Any, str] = {}
    for kind, name, *_ in _accesses(function.__code__):
        if kind == f"{operation}_GLOBAL":
            uses[id(function.__globals__), name] = name
        elif kind == f"{operation}_DEREF" and name in cells:
            uses[cells[name]] = name
    return uses


def _check_no_shared_variable(
    functions: list[FunctionType], leads_in: Callable[[Any], bool]
) -> None:
    """A twin has variables of its own, so what one function assigns might not reach another."""
    for writer in functions:
        for place, name in _uses(writer, "STORE").items():
            # A twin reads its module's live globals, apart from those that lead to the network.
            is_live = name not in writer.__code__.co_freevars and not leads_in(
                writer.__globals__.get(name)
            )
            for reader in functions:
                is_shared = reader is not writer and place in _uses(reader, "LOAD")
                if is_shared and (leads_in(writer) or (leads_in(reader) and not is_live)):
                    raise ValueError(
                        f"{writer.__name__} and {reader.__name__} share the variable {name!r}"
                    )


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
    _check_no_shared_variable([x for x in found if type(x) is FunctionType], leads_in)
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

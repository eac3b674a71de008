"""Reading and changing the parts of a block."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, Parameter, SymbolBlock, nn
from mxnet.gluon.block import _flatten, _regroup

from .._noise.engine import wait_for_readers


def walk(block: Block, path: str = "") -> Iterator[tuple[str, Block]]:
    """Yield `block` and its descendants under the paths that ``save_parameters`` uses."""
    yield path, block
    for name, child in block._children.items():
        yield from walk(child, f"{path}.{name}" if path else name)


def parameters_by_path(block: Block) -> dict[str, Parameter]:
    return block._collect_params_with_prefix()


def dense_options(dense: nn.Dense) -> dict[str, Any]:
    return {"flatten": dense._flatten, "use_bias": dense.bias is not None}


def imported_symbol(block: SymbolBlock) -> mx.sym.Symbol:
    return block._cached_graph[1]


def flatten(nested: Any) -> tuple[list[Any], Any]:
    """Return the arrays or symbols in nested lists, and the layout that `regroup` needs."""
    return _flatten(nested, "input or output")


def regroup(flat: list[Any], layout: Any) -> Any:
    return _regroup(flat, layout)


def input_names(count: int) -> list[str]:
    """The names that Gluon gives to the inputs of a graph."""
    return ["data"] if count == 1 else [f"data{i}" for i in range(count)]


def mean_over_contexts(parameter: Parameter) -> mx.nd.NDArray:
    if parameter.list_ctx() == [mx.cpu()]:  # it need not be copied
        return parameter.data()
    return parameter._reduce()


def load_parameter(parameter: Parameter, value: mx.nd.NDArray, ctx: Any) -> None:
    parameter._load_init(value, ctx, cast_dtype=True)


def set_parameter(block: Block, attribute: str, parameter: Parameter) -> None:
    del block.params._params[getattr(block, attribute).name]
    block.params._params[parameter.name] = parameter
    block._reg_params[attribute] = vars(block)[attribute] = parameter


def wait_for_statistics(net: Block) -> None:
    """Wait until BatchNorm's statistics are current, but not for other networks' work.

    A static graph tells the engine that it only reads them, so a plain read would not wait for it.
    """
    for parameter in {p for _, block in walk(net) for p in block.params.values()}:
        if parameter.grad_req == "null":
            for array in parameter._data or ():
                wait_for_readers(array)

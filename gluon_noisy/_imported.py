"""Finding our noise in a graph that was loaded from a file, where no mode can reach it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from mxnet.gluon import Block, SymbolBlock

from ._gluon.blocks import imported_symbol

_noise_by_block: WeakKeyDictionary[SymbolBlock, set[str]] = WeakKeyDictionary()


def check_imported_noise(blocks: Mapping[str, Block], wanted: str) -> None:
    """Refuse a `SymbolBlock` whose noise is stuck in another mode than `wanted`."""
    for path, block in blocks.items():
        if isinstance(block, SymbolBlock):
            if block not in _noise_by_block:
                _noise_by_block[block] = _noise_in(json.loads(imported_symbol(block).tojson()))
            others = _noise_by_block[block] - {wanted}
            if others:
                name = f"net.{path}" if path else "net"
                raise ValueError(
                    f"{name} is an imported graph with {min(others)} "
                    f"noise, which cannot be made {wanted!r}: import an export made with "
                    "noise='off', or build that part from Noisy and load its checkpoint"
                )


def _noise_in(graph: dict[str, Any]) -> set[str]:
    nodes = list(graph_nodes(graph))
    variables = [node["name"] for node in nodes if node["op"] == "null"]
    if not any(name.endswith("_sigma") for name in variables):
        return set()
    # A sampler made through MXNet's public functions names its device. Ours never do.
    samplers = [node for node in nodes if node["op"] == "_npi_normal"]
    found = {
        "fresh": any(not node["attrs"].get("ctx") for node in samplers),
        "held": any(re.search(r"noise\d+_[01]$", name) for name in variables),
    }
    return {mode for mode in found if found[mode]}


def graph_nodes(graph: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The nodes of a symbol's JSON, with those inside its control flow."""
    for node in graph["nodes"]:
        yield node
        for subgraph in node.get("subgraphs", ()):
            yield from graph_nodes(subgraph)

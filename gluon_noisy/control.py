"""Switching the noise of a whole network: off, held or fresh."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any, Callable, Union

import mxnet as mx
import numpy as np
from mxnet.gluon import Block

from . import _held
from ._checks import check_initialised, check_non_negative
from ._gluon.stack import current_trace
from ._imported import check_imported_noise
from ._noise.modes import FRESH, LOCK, OFF, Mode
from .layer import Noisy, blocks_by_path

Seeds = Union[int, Sequence[int], np.ndarray, mx.nd.NDArray]


class Switch:
    """A context manager, or a decorator, that puts a network's layers in a mode."""

    def __init__(self, new_modes: Callable[[], dict[Noisy, Mode]]) -> None:
        self._new_modes = new_modes  # called at each entry, since the network may have grown
        self._entries: list[tuple[object, list[Noisy]]] = []

    def __enter__(self) -> None:
        modes, owner = self._new_modes(), object()
        with LOCK:
            self._entries.append((owner, list(modes)))
            for layer, mode in modes.items():
                layer._modes.open(owner, mode)

    def __exit__(self, *error: object) -> None:
        with LOCK:
            owner, layers = self._entries.pop()
            for layer in layers:
                layer._modes.close(owner)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        deferred = inspect.isgeneratorfunction, inspect.iscoroutinefunction
        if any(test(function) for test in (*deferred, inspect.isasyncgenfunction)):
            raise TypeError(
                f"the body of {function.__name__} runs after its call returns, so a decorator "
                "cannot set its noise: put a `with` block inside it"
            )

        @functools.wraps(function)
        def switched(*args: Any, **kwargs: Any) -> Any:
            with Switch(self._new_modes):
                return function(*args, **kwargs)

        return switched


def no_noise(net: Block) -> Switch:
    """Use the means alone inside the block. The output equals Dense's; σ gets a zero gradient."""
    return _switch_to(OFF, net)


def fresh_noise(net: Block) -> Switch:
    """Draw new noise at every call inside the block: the default, restored within another mode."""
    return _switch_to(FRESH, net)


def hold_noise(
    net: Block, seed: Seeds | None = None, *, rows: int | None = None, scale: float = 1.0
) -> Switch:
    """Use one draw for every call inside the block, on every context.

    Parameters
    ----------
    net : Block
    seed : int, or list or array of int, optional
        Fixes the draw, and leaves MXNet's random stream alone. Without it, the draw follows
        ``mx.random.seed``. With several, row i of a batch gets the draw of ``seed[i]``.
    rows : int, optional
        Hold a separate draw for each of this many rows.
    scale : float
        Multiplies the noise, as a larger σ would.

    With `rows` or several seeds, every batch must have that length, and the noise must be
    factorised.
    """
    checked_seed, scale = _held.check_seed(seed), check_non_negative("scale", scale)
    rows = _held.count_rows(checked_seed, rows)
    layers = _layers(net, "held")  # a bad network fails here, not on entry
    if rows:
        _held.check_factorised(layers)

    def new_modes() -> dict[Noisy, Mode]:
        _refuse_inside_a_trace("hold_noise")
        return _held.hold(_layers(net, "held"), checked_seed, rows, scale)

    return Switch(new_modes)


def resample_noise(
    net: Block, seed: Seeds | None = None, *, rows: Any = None, scale: float | None = None
) -> None:
    """Give a new draw to each layer of `net` that is under `hold_noise`.

    Parameters
    ----------
    net : Block
    seed : int, or list or array of int, optional
        As for `hold_noise`. Several seeds set the length of the batches that follow.
    rows : array of bool, optional
        Where n rows are held, a mask of length n: only its true rows get a new draw.
    scale : float, optional
        A new scale, for every row. The default keeps the present one.
    """
    _refuse_inside_a_trace("resample_noise")
    checked_seed = _held.check_seed(seed)
    scale = None if scale is None else check_non_negative("scale", scale)
    held, owners = {}, {}
    with LOCK:
        for block in blocks_by_path(net).values():
            if isinstance(block, Noisy) and block._modes.current.kind == "held":
                held[block], owners[block] = block._modes.current, block._modes.owner()
    if not held:
        _layers(net, "held")  # it may name a deeper cause
        raise ValueError("resample_noise needs held noise: call it inside `with hold_noise(net):`")
    modes = _held.resample(held, checked_seed, rows, scale)
    with LOCK:
        for layer, mode in modes.items():
            layer._modes.replace(owners[layer], mode)


def _switch_to(mode: Mode, net: Block) -> Switch:
    _layers(net, mode.kind)  # a bad network fails here, not on entry
    return Switch(lambda: dict.fromkeys(_layers(net, mode.kind), mode))


def _refuse_inside_a_trace(name: str) -> None:
    if current_trace() is not None:
        raise ValueError(
            f"{name} must wrap the call of a hybridized block, not lie inside it: "
            "hybrid_forward runs only when the graph is traced"
        )


def _layers(net: Block, mode: str) -> list[Noisy]:
    blocks = blocks_by_path(net)
    check_imported_noise(blocks, mode)
    layers = list(dict.fromkeys(x for x in blocks.values() if isinstance(x, Noisy)))
    if layers:
        check_initialised(p for layer in layers for p in (layer.weight, layer.weight_sigma))
        return layers
    # In a `to_dense` copy, a forward pass may still ask for `no_noise`, which is then what it has.
    made_dense = [x for x in blocks.values() if hasattr(x, "_keeps_noisy_means")]
    if not made_dense:
        raise ValueError("net has no Noisy layer: build it with Noisy, or convert it with to_noisy")
    if mode != "off" or not all(x._keeps_noisy_means for x in made_dense):
        raise ValueError(
            f"net has no Noisy layer to switch to {mode!r}: to_dense or export has fixed its "
            "noise. If a forward pass makes this switch, use Gluon's net.export, which keeps σ"
        )
    return []

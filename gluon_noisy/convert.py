"""Copies of a network: as it is, with Dense turned into Noisy, and back."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from typing import Any, Callable

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter, nn

from ._checks import check_choice, check_initialised
from ._gluon import blocks, copying
from ._imported import check_imported_noise
from ._noise.formulas import Weights, noisy_weights
from ._noise.modes import LOCK, Mode
from .layer import Noisy, blocks_by_path, noisy_layers

_Copies = dict[Parameter, Parameter]
_Duplicate = Callable[[Parameter], Parameter]
_NOISY_OPTIONS = (
    "noisy_distribution",
    "sigma_init",
    "per_sample",
    "weight_initializer",
    "bias_initializer",
)


def clone(net: Block) -> Any:
    """Return an independent copy of `net`, such as a target network, with fresh noise.

    Its parameters have names of their own, so both can sit in one parent block. Checkpoints from
    ``save_parameters`` load into either. `net` must be initialised, with no deferred shapes.
    """
    twin = copy_with(net, [])
    copying.rename(twin, "clone")
    return twin


def to_noisy(net: Block, select: str | re.Pattern[str] | None = None, **noisy_options: Any) -> Any:
    """Return a copy of `net` in which ``nn.Dense`` layers are `Noisy`, with their weights as μ.

    Parameters
    ----------
    net : Block
        An initialised network with no deferred shapes. It is left as it was.
    select : str, optional
        A regular expression that must match from the start of a layer's path, such as
        ``"head"`` for ``"head.0"``. The default converts every Dense.
    **noisy_options
        Passed to `Noisy`: `noisy_distribution`, `sigma_init`, `per_sample`.
    """
    for option in noisy_options:
        check_choice("an option of to_noisy", option, _NOISY_OPTIONS)
    layers = _selected_dense_layers(net, select)
    sigmas: dict[str, Parameter] = {}

    def convert(dense: nn.Dense, copies: _Copies) -> Noisy:
        units, in_units = dense.weight.shape
        options = {**blocks.dense_options(dense), **noisy_options}
        noisy = Noisy(
            units, in_units=in_units, dtype=dense.weight.dtype, prefix=dense.prefix, **options
        )
        if not sigmas:
            sigmas.update({p.name: p for p in copies.values()})
        for name in _mean_names(dense):
            mean = copies[getattr(dense, name)]
            mean.init = getattr(noisy, name).init
            blocks.set_parameter(noisy, name, mean)
            # Tied means get a tied σ.
            sigma_name = f"{mean.name}_sigma"
            if sigma_name not in sigmas:
                sigmas[sigma_name] = _sigma_for(mean, sigma_name, getattr(noisy, f"{name}_sigma"))
            blocks.set_parameter(noisy, f"{name}_sigma", sigmas[sigma_name])
        return noisy

    return copy_with(net, layers, convert)


def to_dense(net: Block, noise: str = "off") -> Any:
    """Return a copy of `net` in which every `Noisy` is a stock ``nn.Dense``.

    Parameters
    ----------
    net : Block
        An initialised network with no deferred shapes. It is left as it was.
    noise : {"off", "held"}
        "off" keeps the means. "held", inside `hold_noise`, bakes the held draw into the weights.
    """
    return dense_copy(net, noise, copying.copy_parameter)


def dense_copy(net: Block, noise: str, duplicate: _Duplicate) -> Any:
    check_choice("noise", noise, ("off", "held"))
    layers = list(dict.fromkeys(noisy_layers(net).values()))
    for layer in layers:
        if not _computes_like(layer, Noisy):
            raise ValueError(
                f"{layer.name} has its own forward or __call__, which no Dense can replace: "
                "move that code to a block that has a plain Noisy as its child"
            )
    check_imported_noise(blocks_by_path(net), noise)
    with LOCK:  # another thread may leave `hold_noise` during the copy
        modes = {layer: layer._modes.current for layer in layers}
    if noise == "held":
        _check_held(modes.values())
    owners = Counter(p for x in set(blocks_by_path(net).values()) for p in x.params.values())

    def convert(noisy: Noisy, copies: _Copies) -> nn.Dense:
        spec = noisy._spec
        dense = nn.Dense(
            spec.units, use_bias=spec.use_bias, flatten=spec.flatten, prefix=noisy.prefix
        )
        baked = noise == "held" and modes[noisy].kind == "held"
        dense._keeps_noisy_means = not baked  # so that `no_noise` in a forward pass accepts it
        values = _held_weights(noisy, modes[noisy]) if baked else (None, None)
        for name, value in zip(_mean_names(noisy), values):
            source = getattr(noisy, name)
            mean = copies[source]
            if value is not None:
                if owners[source] > 1:  # tied layers hold different draws
                    mean = duplicate(mean)
                    mean.name = f"{noisy.prefix}held{layers.index(noisy)}_{name}"
                copying.replace_arrays(mean, value)
            mean.init = getattr(dense, name).init
            blocks.set_parameter(dense, name, mean)
        return dense

    dropped = Counter(p for layer in layers for p in (layer.weight_sigma, layer.bias_sigma))

    def duplicate_if_kept(parameter: Parameter) -> Parameter:
        # A σ that only replaced layers own will not be in the copy, so it need not be copied.
        is_dropped = dropped[parameter] == owners[parameter]
        return copying.view_parameter(parameter) if is_dropped else duplicate(parameter)

    return copy_with(net, layers, convert, duplicate_if_kept)


def copy_with(
    net: Block,
    layers: list[Any],
    convert: Callable[[Any, _Copies], HybridBlock] | None = None,
    duplicate: _Duplicate = copying.copy_parameter,
) -> Any:
    """Copy `net`, with each of `layers` replaced by what `convert` makes of it."""
    parameters = {p for block in blocks_by_path(net).values() for p in block.params.values()}
    check_initialised(sorted(parameters, key=lambda p: p.name))
    blocks.wait_for_statistics(net)
    copies = {p: duplicate(p) for p in parameters}
    with mx.autograd.pause():
        replacements = {x: convert(x, copies) for x in layers} if convert else {}
    for old, new in replacements.items():
        if old.act is not None:
            own = {p: copies[p] for p in old.act.collect_params().values()}
            new.act = copying.copy_network(old.act, own, {})
        copying.inherit_settings(new, old)
    return copying.copy_network(net, copies, replacements)


def _computes_like(block: Block, base: type[HybridBlock]) -> bool:
    """Whether `block` is a `base` whose computation neither a subclass nor the instance changes."""
    return isinstance(block, base) and all(
        name not in vars(block) and getattr(type(block), name) is getattr(base, name)
        for name in ("__call__", "forward", "hybrid_forward")
    )


def _mean_names(layer: nn.Dense | Noisy) -> list[str]:
    return ["weight"] if layer.bias is None else ["weight", "bias"]


def _selected_dense_layers(net: Block, select: str | re.Pattern[str] | None) -> list[nn.Dense]:
    dense = {path: x for path, x in blocks_by_path(net).items() if _computes_like(x, nn.Dense)}
    if not dense:
        raise ValueError("net has no nn.Dense layer to convert")
    try:
        pattern = re.compile("" if select is None else select)
    except (re.error, TypeError) as error:
        raise ValueError(f"select={select!r} is not a regular expression: {error}") from None
    selected = [layer for path, layer in dense.items() if pattern.match(path)]
    if not selected:
        raise ValueError(f"select={select!r} matches none of the Dense layers: {list(dense)}")
    return list(dict.fromkeys(selected))


def _sigma_for(mean: Parameter, name: str, default: Parameter) -> Parameter:
    sigma = Parameter(name, mean.grad_req, mean.shape, mean.dtype, mean.lr_mult)
    sigma.wd_mult, sigma.init = default.wd_mult, default.init
    sigma.initialize(ctx=mean.list_ctx())
    return sigma


def _check_held(modes: Collection[Mode]) -> None:
    kinds = {mode.kind for mode in modes}
    if "held" not in kinds or "fresh" in kinds:
        raise ValueError("noise='held' needs held noise: call this inside `with hold_noise(net):`")
    if any(mode.rows is not None for mode in modes):
        raise ValueError(
            "noise='held' needs one draw for the whole batch: "
            "use hold_noise(net) without rows= or a list of seeds"
        )


def _held_weights(layer: Noisy, mode: Mode) -> tuple[mx.nd.NDArray, mx.nd.NDArray | None]:
    ctx = layer.weight.list_ctx()[0]
    parameters = (layer.weight, layer.weight_sigma, layer.bias, layer.bias_sigma)
    weights = Weights(*(p if p is None else p.data(ctx).as_nd_ndarray() for p in parameters))
    return noisy_weights(mx.nd, layer._spec, weights, mode.draw(ctx, layer.weight.dtype))

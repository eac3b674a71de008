"""Reading checkpoints that were saved by the blog article's Noisy block."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

import mxnet as mx
from mxnet.gluon import Block, Parameter

from ._gluon import blocks
from .layer import noisy_layers

_ARTICLE_NOISE_SCALE = 0.1


def load_article_parameters(
    net: Block,
    filename: str | os.PathLike[str],
    ctx: mx.Context | Sequence[mx.Context] | None = None,
) -> None:
    """Load a checkpoint of the article's block, with σ rescaled to give the same output law.

    The file does not record its noise kind, so build `net` with the one that it was trained with.
    A checkpoint that does not fit leaves `net` as it was.

    Parameters
    ----------
    net : Block
        A `Noisy`, or a network with `Noisy` wherever the saved one had the article's block.
    filename : path
        A file from ``save_parameters``.
    ctx : Context or list of Context, optional
        Where to put parameters that are not initialised yet. The default is ``mx.cpu()``.
    """
    expected = _expected_entries(net)
    saved = _read(os.fspath(filename))
    contexts = [ctx] if isinstance(ctx, mx.Context) else ctx

    # A tied parameter may have been saved under just one of its paths.
    found = {expected[key][0] for key in saved if key in expected}
    missing = [key for key, (parameter, _, _) in expected.items() if parameter not in found]
    extra = [key for key in saved if key not in expected]
    if missing or extra:
        raise ValueError(
            f"{filename} is not an article checkpoint for net: missing {missing}, unexpected "
            f"{extra}. A checkpoint of gluon_noisy's own layer loads with net.load_parameters"
        )
    for key, value in saved.items():
        parameter, shape, _ = expected[key]
        if not _fits(value.shape, shape):
            raise ValueError(
                f"{filename} does not fit net: {key!r} has shape {value.shape}, expected {shape}"
            )
        _check_contexts(parameter, contexts)

    for key, value in saved.items():
        parameter, _, scale = expected[key]
        if scale is not None:
            value = (value.astype(parameter.dtype) * scale).reshape(parameter.shape)
        if mx.util.is_np_array():
            value = value.as_np_ndarray()
        blocks.load_parameter(parameter, value, contexts)


def _expected_entries(net: Block) -> dict[str, tuple[Parameter, tuple[int, ...], float | None]]:
    """For each key of the file: its parameter, its saved shape, and its scale if it is a σ."""
    layers = noisy_layers(net)
    if not layers:
        raise ValueError("net has no Noisy layer to load the article's parameters into")
    entries = {}
    for key, parameter in blocks.parameters_by_path(net).items():
        path, _, name = key.rpartition(".")
        shape, scale = parameter.shape, None
        if path in layers:
            if name == "weight":
                key += "s"
            elif name == "weight_sigma":
                scale = _ARTICLE_NOISE_SCALE
            elif name == "bias_sigma":
                key, shape = key.removesuffix("sigma") + "noise", (1, *shape)
                # Factorised bias noise is a single factor, and f(0.1 a) = √0.1 f(a).
                factorised = layers[path]._spec.factorised
                scale = math.sqrt(_ARTICLE_NOISE_SCALE) if factorised else _ARTICLE_NOISE_SCALE
        entries[key] = parameter, shape, scale
    return entries


def _read(filename: str) -> dict[str, mx.nd.NDArray]:
    if not os.path.isfile(filename):
        raise FileNotFoundError(f"filename {filename!r} is not a file")
    try:
        # The article's block ran only outside NumPy mode, and MXNet reads a file in its own mode.
        with mx.util.np_array(False), mx.util.np_shape(False):
            saved = mx.nd.load(filename)
    except mx.MXNetError as error:
        raise ValueError(f"filename {filename!r} is not an MXNet parameter file") from error
    if not isinstance(saved, dict):
        raise ValueError(f"filename {filename!r} holds a list of arrays, not named parameters")
    return saved


def _fits(shape: tuple[int, ...], expected: tuple[int, ...] | None) -> bool:
    """Whether `shape` matches `expected`, whose deferred axes match anything."""
    return expected is None or (
        len(shape) == len(expected) and all(e <= 0 or e == s for s, e in zip(shape, expected))
    )


def _check_contexts(parameter: Parameter, contexts: Sequence[mx.Context] | None) -> None:
    try:
        present = parameter.list_ctx()
    except RuntimeError:  # not initialised yet, so any context will do
        return
    if contexts is not None and set(contexts) != set(present):
        raise ValueError(
            f"ctx is {list(contexts)}, but {parameter.name!r} is already on {present}: "
            "leave ctx out, or move net with collect_params().reset_ctx first"
        )

"""Measures of how noisy a network is."""

from __future__ import annotations

from mxnet.gluon import Block

from ._checks import check_initialised
from .layer import noisy_layers


def sigma_bar(net: Block) -> dict[str, float]:
    """Return the paper's Σ̄, the mean of ``abs(weight_sigma)``, for each `Noisy` in `net`.

    The keys are the block paths that ``save_parameters`` uses, such as ``"head.0"``.
    """
    sigmas = {path: layer.weight_sigma for path, layer in noisy_layers(net).items()}
    check_initialised(sigmas.values())
    return {
        path: float(abs(sigma.list_data()[0].asnumpy()).mean(dtype="float64"))
        for path, sigma in sigmas.items()
    }

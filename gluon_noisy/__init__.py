"""NoisyNet layers for MXNet Gluon."""

import numpy as _numpy

# MXNet reads `numpy.bool`, which NumPy 1.24 removed, and Python 3.12 has no older NumPy.
vars(_numpy).setdefault("bool", bool)

from .article import load_article_parameters
from .control import fresh_noise, hold_noise, no_noise, resample_noise
from .convert import clone, to_dense, to_noisy
from .device import try_gpu
from .diagnostics import sigma_bar
from .layer import Noisy
from .serving.exports import export, export_onnx

__version__ = "0.3.0"

__all__ = [
    "Noisy",
    "clone",
    "export",
    "export_onnx",
    "fresh_noise",
    "hold_noise",
    "load_article_parameters",
    "no_noise",
    "resample_noise",
    "sigma_bar",
    "to_dense",
    "to_noisy",
    "try_gpu",
]

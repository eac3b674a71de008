"""The Noisy layer."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, nn

from ._checks import check_choice, check_integer, check_non_negative
from ._gluon.blocks import walk
from ._gluon.graph_cache import NoisyBlock, symbolic_plan
from ._noise.choice import choose
from ._noise.draws import draw_arrays
from ._noise.formulas import Plan, Weights
from ._noise.laws import Draw, Shape, Spec, Tensor
from ._noise.modes import LOCK, Mode, Modes
from ._noise.samplers import Sampler

_ACTIVATIONS = (None, "relu", "sigmoid", "softrelu", "softsign", "tanh")


class Noisy(NoisyBlock):
    """A dense layer whose weights carry learned Gaussian noise (arXiv 1706.10295).

    It computes ``activation((μw + σw ⊙ εw) x + μb + σb ⊙ εb)``. Every call draws a new ε, unless
    `hold_noise` or `no_noise` says otherwise.

    Parameters
    ----------
    units : int
        The output width, q.
    activation : str, optional
        Any activation of ``nn.Activation``.
    use_bias : bool
    flatten : bool
        Whether all axes but the first form the input, or the last axis alone.
    dtype : str or numpy.dtype
    weight_initializer, bias_initializer : str or Initializer, optional
        These set μ only. None means the paper's uniform distribution, whatever
        ``initialize`` is given.
    in_units : int
        The input width, p. It must be given.
    noisy_distribution : {"independent", "factorised", "factorized"}
    sigma_init : float, optional
        σ starts at this value (default 0.017) for independent noise, and at this value
        (default 0.5) over √p for factorised noise.
    per_sample : bool
        Whether each input vector gets its own fresh noise, instead of one draw for the batch.

    Inputs:
        - **data**: ``(batch, x1, ..., xn)`` with ``x1 * ... * xn == in_units`` if `flatten`,
          else ``(x1, ..., xn, in_units)``.

    Outputs:
        - **out**: ``(batch, units)`` if `flatten`, else ``(x1, ..., xn, units)``.
    """

    def __init__(
        self,
        units: int,
        activation: str | None = None,
        use_bias: bool = True,
        flatten: bool = True,
        dtype: Any = "float32",
        weight_initializer: mx.init.Initializer | str | None = None,
        bias_initializer: mx.init.Initializer | str | None = None,
        in_units: int = 0,
        noisy_distribution: str = "independent",
        *,
        sigma_init: float | None = None,
        per_sample: bool = False,
        **kwargs: Any,
    ) -> None:
        units = check_integer("units", units, minimum=1)
        in_units = _check_in_units(in_units)
        factorised = _is_factorised(noisy_distribution)
        _check_dtype(dtype)
        check_choice("activation", activation, _ACTIVATIONS)
        sigma = mx.init.Constant(_initial_sigma(sigma_init, factorised, in_units))
        uniform = mx.init.Uniform(math.sqrt((1 if factorised else 3) / in_units))

        super().__init__(units, in_units, bool(flatten), **kwargs)
        self._spec = Spec(
            units, in_units, bool(use_bias), bool(flatten), factorised, bool(per_sample)
        )
        self._modes = Modes()

        def parameter(name: str, shape: Shape, init: Any) -> Parameter:
            created = self.params.get(name, shape=shape, dtype=dtype)
            if created.init is None:  # a shared parameter keeps its own settings
                created.init = init
                if init is sigma:
                    created.wd_mult = 0.0  # weight decay would end the exploration
            return created

        with self.name_scope():
            self.weight = parameter("weight", (units, in_units), weight_initializer or uniform)
            self.weight_sigma = parameter("weight_sigma", (units, in_units), sigma)
            self.bias = self.bias_sigma = self.act = None
            if use_bias:
                self.bias = parameter("bias", (units,), bias_initializer or uniform)
                self.bias_sigma = parameter("bias_sigma", (units,), sigma)
            if activation is not None:
                self.act = nn.Activation(activation, prefix=f"{activation}_")

    def hybrid_forward(
        self,
        F: Any,
        x: Tensor,
        weight: Tensor,
        weight_sigma: Tensor,
        bias: Tensor | None = None,
        bias_sigma: Tensor | None = None,
    ) -> Tensor:
        # Legacy operators refuse NumPy-style arrays, but the conversion is free.
        x = x.as_nd_ndarray()
        parameters = (weight, weight_sigma, bias, bias_sigma)
        weights = Weights(*(p if p is None else p.as_nd_ndarray() for p in parameters))
        plan, noise = symbolic_plan(self, x) if F is mx.sym else self._plan_and_noise(x)
        y = plan.formula(F, plan, x, weights, noise)
        if mx.util.is_np_array():
            y = y.as_np_ndarray()
        return y if self.act is None else self.act(y)

    def _plan_and_noise(self, x: mx.nd.NDArray) -> tuple[Plan, Draw | Sampler]:
        with LOCK:  # a trace or an export in another thread may have switched it for a moment
            mode = self._modes.current
        shape, dtype = x.shape, self.weight.dtype
        self._check_input(shape, mode)
        plan = choose(self._spec, dtype, mode, shape, mx.autograd.is_recording(), eager=True)
        if plan.source == "held":
            return plan, mode.draw(x.ctx, dtype)
        if plan.source == "fresh":
            return plan, draw_arrays(self._spec, dtype, x.ctx)
        if plan.source == "sampler":
            return plan, Sampler(mx.nd, x.ctx)
        return plan, ()

    def _check_input(self, shape: Shape, mode: Mode) -> None:
        width = math.prod(shape[1:] if self._spec.flatten else shape[-1:])
        if width != self._spec.in_units:
            raise ValueError(
                f"{self.name} expected an input of width in_units={self._spec.in_units}, "
                f"got width {width} (shape {shape}, flatten={self._spec.flatten})"
            )
        rows = mode.rows
        has_batch_axis = self._spec.flatten or len(shape) > 1
        if rows is not None and not (has_batch_axis and shape[0] == rows):
            raise ValueError(
                f"{self.name} holds noise for rows={rows}, but got a batch of shape {shape}: "
                f"pass {rows} rows along its first axis, or wrap this call in another noise mode"
            )

    def __repr__(self) -> str:
        spec = self._spec
        options = [str(self.act or "linear"), "factorised" if spec.factorised else "independent"]
        if spec.per_sample:
            options.append("per_sample")
        return f"{type(self).__name__}({spec.in_units} -> {spec.units}, {', '.join(options)})"


def blocks_by_path(net: Block) -> dict[str, Block]:
    if not isinstance(net, Block):
        raise TypeError(f"net must be a Gluon Block, got {type(net).__name__}")
    return dict(walk(net))


def noisy_layers(net: Block) -> dict[str, Noisy]:
    """Every `Noisy` in `net` by path. A layer that is used twice appears under both paths."""
    return {path: x for path, x in blocks_by_path(net).items() if isinstance(x, Noisy)}


def _check_in_units(in_units: Any) -> int:
    if in_units is None or (isinstance(in_units, Real) and in_units == 0):
        raise ValueError(
            "in_units must be given, as a positive integer: Noisy does not infer its input width. "
            "Or build the model with nn.Dense, run one batch through it, and call to_noisy(net)"
        )
    return check_integer("in_units", in_units, minimum=1)


def _is_factorised(distribution: Any) -> bool:
    name = distribution.lower() if isinstance(distribution, str) else distribution
    check_choice("noisy_distribution", name, ("independent", "factorised", "factorized"))
    return name != "independent"


def _check_dtype(dtype: Any) -> None:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = dtype
    check_choice("dtype", name, ("float16", "float32", "float64"))


def _initial_sigma(sigma_init: Any, factorised: bool, in_units: int) -> float:
    if sigma_init is None:
        sigma_init = 0.5 if factorised else 0.017
    return check_non_negative("sigma_init", sigma_init) / (math.sqrt(in_units) if factorised else 1)

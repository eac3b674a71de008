"""Ways to compute ``(μw + σw ⊙ εw) x + μb + σb ⊙ εb``.

Given the same draw they all give the same result, up to rounding. Each takes `x` as its first
operand, so that even an export, which runs depth first, draws a chain's noise in Python's order.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import mxnet as mx
import numpy as np

from .laws import Draw, Spec, Tensor, signed_sqrt, tiny
from .samplers import Sampler


class Weights(NamedTuple):
    weight: Tensor
    weight_sigma: Tensor
    bias: Tensor | None
    bias_sigma: Tensor | None


class Plan(NamedTuple):
    """All that decides a layer's graph: equal plans may share one."""

    formula: Callable[[Any, Plan, Tensor, Weights, Any], Tensor]
    spec: Spec
    dtype: Any
    training: bool  # gradients may be taken
    source: str | None = None  # the formula takes a "fresh" or a "held" draw, or a "sampler"
    by_row: bool = False  # the draw has a part for each index of the first axis
    is_matrix: bool = False  # x is known to have two axes
    portable: bool = False


def _linear(F: Any, plan: Plan, x: Tensor, weight: Tensor, bias: Tensor, name: str) -> Tensor:
    options = {"num_hidden": plan.spec.units, "flatten": plan.spec.flatten, "name": name}
    if bias is None or not plan.training:
        return F.FullyConnected(x, weight, bias, no_bias=bias is None, **options)
    # MKLDNN gives the bias of a FullyConnected no gradient unless its weight wants one.
    y = F.FullyConnected(x, weight, no_bias=True, **options)
    ones = _constant(F, F.ones_like(F.slice_axis(_constant(F, y), -1, 0, 1)))
    # `broadcast_add` would be slower in the backward pass, and has no second derivative.
    return F.add_n(y, F.dot(ones, bias.reshape((1, -1))))


def _constant(F: Any, value: Tensor) -> Tensor:
    # Imperatively, BlockGrad would copy the value and send zeros back through all that made it.
    return value.detach() if F is mx.nd else F.BlockGrad(value)


def _features_last(F: Any, plan: Plan, x: Tensor) -> Tensor:
    return F.flatten(x) if plan.spec.flatten and not plan.is_matrix else x


def _mean(F: Any, plan: Plan, x: Tensor, w: Weights) -> Tensor:
    return _linear(F, plan, x, w.weight, w.bias, "fwd")


def means(F: Any, plan: Plan, x: Tensor, w: Weights, draw: Draw) -> Tensor:
    """No noise. In training σ stays in the graph, since `Trainer` needs its zero gradient."""
    if not plan.training:
        return _mean(F, plan, x, w)
    # It joins at the bias: on the path of x, it would break second derivatives and `stop_gradient`.
    bias = F.zeros_like(F.slice_axis(w.weight_sigma, 1, 0, 1).reshape((-1,)))
    if w.bias is not None:
        bias = F.broadcast_add(F.broadcast_add(bias, F.zeros_like(w.bias_sigma)), w.bias)
    return _linear(F, plan, x, w.weight, bias, "fwd")


def noisy_weights(F: Any, spec: Spec, w: Weights, draw: Draw) -> tuple[Tensor, Tensor | None]:
    """``μ + σ ⊙ ε`` for the weight and for the bias."""
    weight_noise, bias_noise = draw[0], draw[-1]
    if spec.factorised:
        # FullyConnected is MXNet's fastest outer product.
        columns = [factor.reshape((-1, 1)) for factor in reversed(draw)]
        weight_noise = F.FullyConnected(*columns, no_bias=True, num_hidden=spec.in_units)
    # Not `+`, which would read σ's gradient out of μ's gradient array: wrong whenever μ's is
    # accumulated or not wanted. The temporary comes first, to be overwritten in place.
    weight = F.broadcast_add(F.elemwise_mul(weight_noise, w.weight_sigma), w.weight)
    if w.bias is None:
        return weight, None
    # `elemwise_mul` here would reorder the graph's inputs, which turns off fusion on a GPU.
    return weight, F.broadcast_add(F.broadcast_mul(bias_noise, w.bias_sigma), w.bias)


def built(F: Any, plan: Plan, x: Tensor, w: Weights, draw: Draw) -> Tensor:
    """One product, with the noisy weights. It is never portable."""
    return _linear(F, plan, x, *noisy_weights(F, plan.spec, w, draw), "fwd")


def independent_two_products(F: Any, plan: Plan, x: Tensor, w: Weights, draw: Draw) -> Tensor:
    """``μ x + (σ ⊙ ε) x``: for a few rows, a second product is cheaper than a q×p sum."""
    mean = _mean(F, plan, x, w)
    deviation = F.elemwise_mul(draw[0], w.weight_sigma)
    bias_deviation = None if w.bias is None else draw[1] * w.bias_sigma
    if not plan.portable:
        return F.add_n(mean, _linear(F, plan, x, deviation, bias_deviation, "sigma"))
    # `Module` and MKLDNN graphs keep the first weights of a FullyConnected.
    noise = F.dot(_features_last(F, plan, x), deviation, transpose_b=True)
    y = mean + F.reshape_like(noise, mean)
    return y if w.bias is None else F.broadcast_add(y, bias_deviation)


def factorised_two_products(F: Any, plan: Plan, x: Tensor, w: Weights, draw: Draw) -> Tensor:
    """``μ x + f(a) ⊙ (σ (x ⊙ f(b)))``: factorised noise without a q×p temporary."""
    mean = _mean(F, plan, x, w)
    by_sequence = plan.by_row and not plan.spec.flatten and not plan.is_matrix
    if by_sequence:
        x = x.reshape((0, -1, plan.spec.in_units))
        draw = tuple(F.expand_dims(factor, 1) for factor in draw)
    # Held rows must not be stretched over a batch of another length.
    multiply = F.elemwise_mul if plan.by_row and not by_sequence else F.broadcast_mul
    scaled = multiply(_features_last(F, plan, x), draw[0])
    noise = multiply(_linear(F, plan, scaled, w.weight_sigma, w.bias_sigma, "sigma"), draw[1])
    # `add_n` skips the MKLDNN dispatch that `+` pays for.
    return F.add_n(mean, F.reshape_like(noise, mean) if by_sequence else noise)


def factorised_per_sample(F: Any, plan: Plan, x: Tensor, w: Weights, sampler: Sampler) -> Tensor:
    def scale(value: Tensor) -> Tensor:
        return value * signed_sqrt(F, sampler.normal_like(value, plan.dtype), plan.dtype)

    mean = _mean(F, plan, x, w)
    scaled = scale(_features_last(F, plan, x))
    return F.add_n(mean, scale(_linear(F, plan, scaled, w.weight_sigma, w.bias_sigma, "sigma")))


def independent_per_sample(F: Any, plan: Plan, x: Tensor, w: Weights, sampler: Sampler) -> Tensor:
    """For one vector, each output is Gaussian with variance ``σw² x² + σb²``: draw it directly."""
    is_half = np.dtype(plan.dtype) == np.float16
    wide = "float32" if is_half else plan.dtype

    def widened(value: Tensor) -> Tensor:
        return F.cast(value, wide) if is_half else value

    def product(a: Tensor, b: Tensor, units: int) -> Tensor:
        # Under this name, AMP leaves FullyConnected in float32.
        operands = a.as_np_ndarray(), b.as_np_ndarray()
        y = F.npx.fully_connected(*operands, no_bias=True, num_hidden=units, flatten=False)
        return y.as_nd_ndarray()

    mean = _mean(F, plan, x, w)
    # Always cast: under AMP, x can be half precision in a float32 layer. It makes sparse x dense.
    x, sigma = F.cast(_features_last(F, plan, x), wide), widened(w.weight_sigma)
    # Dividing each vector by its mean size keeps its square from overflowing.
    shares = F.ones_like(_constant(F, F.slice_axis(sigma, 0, 0, 1))) / plan.spec.in_units
    size = _constant(F, product(F.abs(_constant(F, x)), shares, 1) + 1)
    variance = product(F.square(F.broadcast_div(x, size)), F.square(sigma), plan.spec.units)
    deviation = F.broadcast_mul(F.sqrt(variance + tiny(wide) if plan.training else variance), size)
    if w.bias is not None:
        deviation = F.broadcast_hypot(deviation, widened(w.bias_sigma))
    noise = deviation * sampler.normal_like(deviation, wide)
    return F.add_n(mean, F.cast(noise, plan.dtype) if is_half else noise)

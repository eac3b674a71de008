"""Ways to compute ``(μw + σw ⊙ εw) x + μb + σb ⊙ εb``.

Given the same draw they all give the same result, up to rounding. Each takes `x` as its first
operand, so that a graph, which runs depth first, draws noise in the order that Python does.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from .laws import Draw, Spec, Tensor, normal_like, signed_sqrt, tiny


class Weights(NamedTuple):
    weight: Tensor
    weight_sigma: Tensor
    bias: Tensor | None
    bias_sigma: Tensor | None


class Plan(NamedTuple):
    """All that decides a layer's graph: equal plans may share one."""

    formula: Callable[[Any, Plan, Tensor, Weights, Draw], Tensor]
    spec: Spec
    dtype: Any
    source: str | None = None  # of the draw that the formula takes: "fresh" or "held"
    by_row: bool = False  # the draw has a part for each index of the first axis
    is_matrix: bool = False  # x is known to have two axes
    portable: bool = False


def _linear(F: Any, plan: Plan, x: Tensor, weight: Tensor, bias: Tensor, name: str) -> Tensor:
    options = {"no_bias": bias is None, "num_hidden": plan.spec.units, "flatten": plan.spec.flatten}
    return F.FullyConnected(x, weight, bias, name=name, **options)


def _features_last(F: Any, plan: Plan, x: Tensor) -> Tensor:
    return F.flatten(x) if plan.spec.flatten and not plan.is_matrix else x


def means(F: Any, plan: Plan, x: Tensor, w: Weights, draw: Draw = ()) -> Tensor:
    return _linear(F, plan, x, w.weight, w.bias, "fwd")


def means_keeping_sigma(F: Any, plan: Plan, x: Tensor, w: Weights, draw: Draw) -> Tensor:
    """Reads only the shape of σ, which keeps it in the graph; `Trainer` needs its gradient."""
    y = means(F, plan, x, w)
    for sigma in (w.weight_sigma, w.bias_sigma):
        if sigma is not None:
            y = F.reshape_like(y, sigma, lhs_begin=-1, rhs_begin=0, rhs_end=1)
    return y


def noisy_weights(F: Any, spec: Spec, w: Weights, draw: Draw) -> tuple[Tensor, Tensor | None]:
    """``μ + σ ⊙ ε`` for the weight and for the bias."""
    weight_noise, bias_noise = draw[0], draw[-1]
    if spec.factorised:
        # FullyConnected is MXNet's fastest outer product.
        columns = [factor.reshape((-1, 1)) for factor in reversed(draw)]
        weight_noise = F.FullyConnected(*columns, no_bias=True, num_hidden=spec.in_units)

    def shifted(noise: Tensor, sigma: Tensor, mean: Tensor) -> Tensor:
        # Not `+`, which would read σ's gradient out of μ's gradient array: wrong whenever μ's is
        # accumulated or not wanted. The temporary comes first, to be overwritten in place.
        return F.broadcast_add(F.elemwise_mul(noise, sigma), mean)

    weight = shifted(weight_noise, w.weight_sigma, w.weight)
    return weight, None if w.bias is None else shifted(bias_noise, w.bias_sigma, w.bias)


def built(F: Any, plan: Plan, x: Tensor, w: Weights, draw: Draw) -> Tensor:
    """One product, with the noisy weights. It is never portable."""
    return _linear(F, plan, x, *noisy_weights(F, plan.spec, w, draw), "fwd")


def independent_two_products(F: Any, plan: Plan, x: Tensor, w: Weights, draw: Draw) -> Tensor:
    """``μ x + (σ ⊙ ε) x``: for a few rows, a second product is cheaper than a q×p sum."""
    mean = means(F, plan, x, w)
    deviation = F.elemwise_mul(draw[0], w.weight_sigma)
    if plan.portable:  # `Module` and MKLDNN graphs keep the first weights of a FullyConnected
        noise = F.dot(_features_last(F, plan, x), deviation, transpose_b=True)
        y = mean + F.reshape_like(noise, mean)
        return y if w.bias is None else F.broadcast_add(y, draw[1] * w.bias_sigma)
    bias_deviation = None if w.bias is None else draw[1] * w.bias_sigma
    return F.add_n(mean, _linear(F, plan, x, deviation, bias_deviation, "sigma"))


def factorised_two_products(F: Any, plan: Plan, x: Tensor, w: Weights, draw: Draw) -> Tensor:
    """``μ x + f(a) ⊙ (σ (x ⊙ f(b)))``: factorised noise without a q×p temporary."""
    mean = means(F, plan, x, w)
    by_sequence = plan.by_row and not plan.spec.flatten and not plan.is_matrix
    if by_sequence:
        x = x.reshape((0, -1, plan.spec.in_units))
        draw = tuple(F.expand_dims(factor, 1) for factor in draw)
    scaled = F.broadcast_mul(_features_last(F, plan, x), draw[0])
    noise = F.broadcast_mul(
        _linear(F, plan, scaled, w.weight_sigma, w.bias_sigma, "sigma"), draw[1]
    )
    # `add_n` skips the MKLDNN dispatch that `+` pays for.
    return F.add_n(mean, F.reshape_like(noise, mean) if by_sequence else noise)


def factorised_per_sample(F: Any, plan: Plan, x: Tensor, w: Weights, draw: Draw) -> Tensor:
    def scale(value: Tensor) -> Tensor:
        return value * signed_sqrt(F, normal_like(F, value, plan.dtype), plan.dtype)

    mean = means(F, plan, x, w)
    scaled = scale(_features_last(F, plan, x))
    return F.add_n(mean, scale(_linear(F, plan, scaled, w.weight_sigma, w.bias_sigma, "sigma")))


def independent_per_sample(F: Any, plan: Plan, x: Tensor, w: Weights, draw: Draw) -> Tensor:
    """For one row, each output is Gaussian with variance ``σw² x² + σb²``: draw it directly."""
    mean = means(F, plan, x, w)
    bias_variance = None if w.bias_sigma is None else F.square(w.bias_sigma)
    variance = _linear(F, plan, F.square(x), F.square(w.weight_sigma), bias_variance, "variance")
    deviation = F.sqrt(variance + tiny(plan.dtype))
    return F.add_n(mean, deviation * normal_like(F, mean, plan.dtype))

"""The two noise laws: how normal numbers become a layer's draw."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import numpy as np

Shape = tuple[int, ...]
Tensor = Any  # an NDArray or a Symbol, to match F

# Factorised: (f(b), f(a)), for the inputs and the outputs.
# Independent: (εw, εb), or (εw,) without a bias.
Draw = tuple[Tensor, ...]


class Spec(NamedTuple):
    """The settings of a layer that never change."""

    units: int
    in_units: int
    use_bias: bool
    flatten: bool
    factorised: bool
    per_sample: bool


def tiny(dtype: Any) -> float:
    """An offset that keeps a square root's slope finite at 0 and is lost in rounding elsewhere."""
    return max(1e-30, float(np.finfo(dtype).tiny))


def signed_sqrt(F: Any, x: Tensor, dtype: Any) -> Tensor:
    """The paper's f. `sign` costs as much as the root, so it is avoided."""
    return x * F.rsqrt(F.abs(x) + tiny(dtype))


def draw_shapes(spec: Spec, rows: int | None) -> list[Shape]:
    if spec.factorised:
        batch = () if rows is None else (rows,)
        return [(*batch, spec.in_units), (*batch, spec.units)]
    weight_shape = spec.units, spec.in_units
    return [weight_shape, (spec.units,)] if spec.use_bias else [weight_shape]


def make_draw(
    F: Any, spec: Spec, dtype: Any, rows: int | None, normal: Callable[[Shape], Tensor]
) -> Draw:
    """One draw, or one for each of `rows`, from the standard normal numbers that `normal` gives."""
    shapes = draw_shapes(spec, rows)
    if not spec.factorised:
        return tuple(normal(shape) for shape in shapes)
    batch = shapes[0][:-1]
    return factors(F, spec, dtype, normal((*batch, spec.in_units + spec.units)))


def factors(F: Any, spec: Spec, dtype: Any, normals: Tensor) -> Draw:
    """The factorised draw for p + q normal numbers along the last axis: the inputs' come first."""
    both = signed_sqrt(F, normals, dtype)
    bounds = (0, spec.in_units), (spec.in_units, None)
    return tuple(F.slice_axis(both, -1, begin, end) for begin, end in bounds)


def scaled(spec: Spec, draw: Draw, scale: float) -> Draw:
    """The draw whose εw and εb are `scale` times as large."""
    if scale == 1:
        return draw
    if spec.factorised:  # f(a) is a factor of both
        return draw[0], draw[1] * scale
    return tuple(part * scale for part in draw)

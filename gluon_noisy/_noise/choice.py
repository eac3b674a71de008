"""The choice of a formula. It changes speed and rounding, never the law or a gradient."""

from __future__ import annotations

import math
from typing import Any

from . import formulas
from .formulas import Plan
from .laws import Shape, Spec
from .modes import Mode

# The rows from which building the weights beats two products: see benchmarks/thresholds.py.
BUILD_FROM_ROWS = 16
BUILD_FACTORISED_INFERENCE_FROM_ROWS = 56


def choose(
    spec: Spec, dtype: Any, mode: Mode, shape: Shape | None, training: bool, eager: bool = False
) -> Plan:
    """The fastest plan for an input of this shape.

    With no shape, the portable plan: it takes any input, and stays right in any executor.
    """
    if mode.kind == "off":
        return Plan(formulas.means, spec, dtype, training)
    is_matrix = shape is not None and len(shape) == 2
    rows = None if shape is None else math.prod(shape) // spec.in_units

    # One vector has no other to share its draw with, so `per_sample` has the same law for it.
    # Its gradients would be those of another estimator.
    alone = rows == 1 and not spec.factorised and not training
    if mode.kind == "fresh" and (spec.per_sample or alone):
        per_sample = (
            formulas.factorised_per_sample if spec.factorised else formulas.independent_per_sample
        )
        return Plan(per_sample, spec, dtype, training, "sampler", is_matrix=is_matrix)

    by_row = mode.rows is not None
    is_cheap = spec.factorised and not training
    many = BUILD_FACTORISED_INFERENCE_FROM_ROWS if is_cheap else BUILD_FROM_ROWS
    # Only built weights give a recorded imperative call a second derivative.
    if rows is not None and not by_row and (rows >= many or (eager and training)):
        return Plan(formulas.built, spec, dtype, training, mode.kind)
    formula = (
        formulas.factorised_two_products if spec.factorised else formulas.independent_two_products
    )
    return Plan(formula, spec, dtype, training, mode.kind, by_row, is_matrix, portable=rows is None)

"""The choice of a formula. It changes speed and rounding, never the law or a gradient."""

from __future__ import annotations

import math
from typing import Any

from . import formulas
from .formulas import Plan
from .laws import Shape, Spec
from .modes import Mode

# The rows from which building the weights beats two products: see benchmarks/thresholds.py.
BUILD_WEIGHTS_FROM_ROWS = {
    # (factorised, training): (in a graph, imperatively)
    (True, False): (56, 160),
    (True, True): (16, 64),
    (False, False): (16, 48),
    (False, True): (4, 16),
}


def choose(
    spec: Spec, dtype: Any, mode: Mode, shape: Shape | None, training: bool, eager: bool = False
) -> Plan:
    """The fastest plan for an input of this shape.

    With no shape, the portable plan: it takes any input, and stays right in any executor.
    """
    if mode.kind == "off":
        return Plan(formulas.means_keeping_sigma if training else formulas.means, spec, dtype)
    is_matrix = shape is not None and len(shape) == 2
    rows = None if shape is None else math.prod(shape) // spec.in_units
    if mode.kind == "fresh" and spec.per_sample:
        formula = (
            formulas.factorised_per_sample if spec.factorised else formulas.independent_per_sample
        )
        return Plan(formula, spec, dtype, is_matrix=is_matrix)

    by_row = mode.rows is not None
    if rows is None or by_row or rows < BUILD_WEIGHTS_FROM_ROWS[spec.factorised, training][eager]:
        formula = (
            formulas.factorised_two_products
            if spec.factorised
            else formulas.independent_two_products
        )
        return Plan(formula, spec, dtype, mode.kind, by_row, is_matrix, rows is None)
    return Plan(formulas.built, spec, dtype, mode.kind)

"""Argument checks that several public functions share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

from mxnet.gluon import Parameter
from mxnet.gluon.parameter import DeferredInitializationError


def check_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        kind = "positive" if minimum else "non-negative"
        raise ValueError(f"{name} must be a {kind} integer, got {value!r}")
    return int(value)


def check_non_negative(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number, 0 or more, got {value!r}")
    return float(value)


def check_choice(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_initialised(parameters: Iterable[Parameter]) -> None:
    for parameter in parameters:
        try:
            parameter.list_data()
        except DeferredInitializationError:
            raise ValueError(
                f"the shape of {parameter.name!r} in net is still deferred: "
                "run one batch through net first"
            ) from None
        except RuntimeError:
            raise ValueError(
                f"{parameter.name!r} in net is not initialized: "
                "call net.initialize() or net.load_parameters() first"
            ) from None

"""Gymnasium's spaces as JSON, so that a run can be used without its environment."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


def check_can_be_recorded(space: Any) -> None:
    record(space)
    if isinstance(space, spaces.Text) and not _has_stable_text():
        raise ValueError(
            "has a Text space, whose coding changes from process to process before Gymnasium 1.4"
        )
    parts = getattr(space, "spaces", ())
    for part in parts.values() if isinstance(parts, dict) else parts:
        check_can_be_recorded(part)


def _has_stable_text() -> bool:
    major, minor = map(int, gymnasium.__version__.split(".")[:2])
    return (major, minor) >= (1, 4)


def record(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": list(space.shape)}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **sizes, "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound(space.low), "high": _bound(space.high)}
        return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
    if isinstance(space, spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", **lengths, "charset": list(space.character_list)}
    if isinstance(space, spaces.Dict):
        return {
            "type": "Dict",
            "spaces": [[_plain_key(key), record(x)] for key, x in space.items()],
        }
    for kind in (spaces.Tuple, spaces.OneOf):
        if isinstance(space, kind):
            return {"type": kind.__name__, "spaces": [record(x) for x in space.spaces]}
    return {"type": type(space).__name__}


def _plain_key(key: Any) -> Any:
    """A key that JSON can hold, and that finds the same entry of a dict once it is read back."""
    key = key.item() if isinstance(key, np.generic) else key
    if isinstance(key, tuple):
        return [_plain_key(part) for part in key]
    if key is None or isinstance(key, (str, int, float)):
        return key
    raise ValueError(f"has the key {key!r}, but a run can store only text, numbers and tuples")


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def _bound(values: np.ndarray) -> Any:
    """One value if all are equal. JSON has no infinity, so that is the text "inf"."""
    plain = np.where(np.isinf(values), values.astype(str), values.astype(object))
    return plain.flat[0] if (values == values.flat[0]).all() else plain.tolist()


def rebuild(recorded: dict[str, Any]) -> Any:
    kind, options = recorded["type"], {k: v for k, v in recorded.items() if k != "type"}
    if kind == "Box":
        shape, dtype = options["shape"], np.dtype(options["dtype"])
        low, high = (np.full(shape, np.array(options[k], object), dtype) for k in ("low", "high"))
        return spaces.Box(low, high, dtype=dtype.type)
    if kind == "Dict":
        return spaces.Dict([(_hashable(key), rebuild(x)) for key, x in options["spaces"]])
    if kind in ("Tuple", "OneOf"):
        return getattr(spaces, kind)([rebuild(x) for x in options["spaces"]])
    if kind in ("Discrete", "MultiBinary", "MultiDiscrete", "Text"):
        return getattr(spaces, kind)(**options)
    raise ValueError(
        f"{kind} is not one of Gymnasium's spaces, so only its environment can read it"
    )

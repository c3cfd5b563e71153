"""From labels to one-hot arrays, and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from flux.errors import ShapeError
from flux.ops.onehot import OneHotArray
from flux.ops.primitive import Box, as_array
from flux.tree.leaves import Array

_NO_DEFAULT: Any = object()


def onehot(value: Any, labels: Iterable[Any], default: Any = _NO_DEFAULT) -> OneHotArray:
    """Encode one value as a vector that is true at its position among ``labels``."""
    positions = _positions(labels, default)
    is_array = isinstance(value, np.ndarray | Box) and value.size == 1
    position = _position(value.item() if is_array else value, positions, default)
    return OneHotArray(position, len(positions))


def onehotbatch(values: Any, labels: Iterable[Any], default: Any = _NO_DEFAULT) -> OneHotArray:
    """Encode an array of values, or the characters of a string, along a new last axis.

    ``labels`` is a collection, such as ``range(10)``. A value that is not in it raises, unless
    ``default`` names the label to use instead.
    """
    if isinstance(values, str) or not (hasattr(values, "__array__") or np.isscalar(values)):
        values = np.array(list(values), object)  # or NumPy would turn [1, "a"] into strings
    values = values if isinstance(values, Box) else np.asarray(values)
    if _counts_from_zero(labels) and values.dtype.kind in "iu" and default is _NO_DEFAULT:
        return OneHotArray(values, len(labels))  # type: ignore[arg-type]
    positions = _positions(labels, default)
    found = [_position(value, positions, default) for value in np.asarray(values).ravel().tolist()]
    return OneHotArray(np.array(found, np.int64).reshape(values.shape), len(positions))


def onecold(y: Array, labels: Iterable[Any] | None = None) -> Any:
    """Return the label of the first maximum along the last axis, or its position by default."""
    y = as_array(y)
    if not y.shape:
        raise ShapeError("onecold needs an array whose last axis is the classes, not a number.")
    if not isinstance(y, Box) and np.isnan(y).any():
        raise ValueError("onecold got NaN, which has no maximum. Check the model's inputs.")
    best = np.argmax(y, axis=-1)
    if labels is None:
        return best
    names = list(_positions(labels, _NO_DEFAULT))
    if len(names) != y.shape[-1]:
        raise ShapeError(f"onecold got {len(names)} labels for a last axis of {y.shape[-1]}.")
    if _counts_from_zero(labels):
        return best
    if y.ndim == 1:
        return names[best]
    is_plain = len(set(map(type, names))) == 1 and np.isscalar(names[0])
    return (np.array(names) if is_plain else np.fromiter(names, object))[np.asarray(best)]


def _counts_from_zero(labels: Any) -> bool:
    return isinstance(labels, range) and labels == range(len(labels))


def _positions(labels: Iterable[Any], default: Any) -> dict[Any, int]:
    if not isinstance(labels, Iterable):
        raise TypeError(f"labels is a collection, not a count: pass range({labels!r}).")
    positions: dict[Any, int] = {}
    for label in labels:
        if label in positions:
            raise ValueError(
                f"The label {label!r} is listed twice. For data, pass np.unique(data)."
            )
        positions[label] = len(positions)
    if default is not _NO_DEFAULT and default not in positions:
        raise ValueError(f"The default {default!r} must itself be one of the labels.")
    return positions


def _position(value: Any, positions: dict[Any, int], default: Any) -> int:
    if value not in positions and default is _NO_DEFAULT:
        raise ValueError(
            f"The value {value!r} is not among the {len(positions)} labels. "
            "Add it, or pass default= to name a label for unknown values."
        )
    return positions[value if value in positions else default]

"""From labels to one-hot arrays, and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from flux.core.box import Box, fetched, is_differentiated
from flux.core.operands import as_array
from flux.dtypes import kind_of
from flux.errors import ShapeError
from flux.numpy_api.one_hot import OneHotArray
from flux.ops.checks import check_comparable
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
    is_array = hasattr(values, "__array__") or (np.isscalar(values) and not isinstance(values, str))
    if is_array:
        values = values if isinstance(values, Box) else np.asarray(values)
        if _counts_from_zero(labels) and values.dtype.kind in "iu" and default is _NO_DEFAULT:
            return OneHotArray(values, len(labels))  # type: ignore[arg-type]
    positions = _positions(labels, default)
    if not is_array:
        # As objects, or NumPy would turn [1, "a"] into strings, and a tuple into an axis.
        has_tuples = any(isinstance(label, tuple) for label in positions)
        values = np.fromiter(values, object) if has_tuples else np.array(list(values), object)
    found = [_position(value, positions, default) for value in np.asarray(values).ravel().tolist()]
    return OneHotArray(np.array(found, np.int64).reshape(values.shape), len(positions))


def onecold(y: Array, labels: Iterable[Any] | None = None) -> Any:
    """Return the label of the first maximum along the last axis, or its position by default."""
    y = as_array(y)
    if not y.shape:
        raise ShapeError("onecold needs an array whose last axis is the classes, not a number.")
    if y.shape[-1] == 1 and labels is None and not isinstance(y, OneHotArray):
        raise ShapeError(
            f"onecold needs two or more classes on the last axis but got shape {y.shape}, whose "
            "maximum is always the first. For a yes or no from one output, use y > 0.5, or y > 0 "
            "for logits."
        )
    if kind_of(y.dtype) in "fc" and not is_differentiated(y):  # a training step reports NaN itself
        check_comparable(y)
    best = np.argmax(y, axis=-1)
    if labels is None:
        return best
    names = list(_collection(labels))
    if len(names) != y.shape[-1]:
        raise ShapeError(f"onecold got {len(names)} labels for a last axis of {y.shape[-1]}.")
    if _counts_from_zero(labels):
        return best
    if y.ndim == 1:
        return names[best]
    is_plain = len(set(map(type, names))) == 1 and np.isscalar(names[0])
    return (np.array(names) if is_plain else np.fromiter(names, object))[fetched(best)]


def _counts_from_zero(labels: Any) -> bool:
    return isinstance(labels, range) and labels == range(len(labels))


def _collection(labels: Iterable[Any]) -> Iterable[Any]:
    if not isinstance(labels, Iterable):
        raise TypeError(f"labels is a collection, not a count: pass range({labels}).")
    return labels


def _positions(labels: Iterable[Any], default: Any) -> dict[Any, int]:
    positions: dict[Any, int] = {}
    for label in _collection(labels):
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

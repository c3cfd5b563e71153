"""``weights=`` and ``ignore_index=``: how much each example or position counts."""

from contextvars import ContextVar
from typing import Any

import numpy as np

from flux.core.box import is_differentiated
from flux.core.operands import as_array
from flux.errors import ShapeError
from flux.losses.domains import require
from flux.numpy_api.one_hot import OneHotArray
from flux.ops.elementwise import cast
from flux.tree.leaves import Array, Shape

ignored: ContextVar[list[tuple[int, Array]] | None] = ContextVar("ignored", default=None)
"""While ``fit`` calls a loss: each label that a flux loss in it ignores, and in which target."""


def note_ignored(caller: str, ignore_index: int | None, target: Array) -> None:
    if ignore_index is not None and (notes := ignored.get()) is not None:
        notes.append((checked_label(caller, ignore_index), target))


def checked_weights(caller: str, weights: Any, shape: Shape, dtype: Any) -> Array | None:
    """Return weights for the leading axes of ``shape``, exact enough for values of ``dtype``."""
    if weights is None:
        return None
    weights = as_array(weights)
    if weights.dtype.kind == "c":
        raise TypeError(f"{caller} needs real weights but got {weights.dtype}.")
    given = weights.shape
    if given == (*shape, 1):  # a column
        weights = weights[..., 0]
    leading = shape[: weights.ndim]
    is_spread = 1 < weights.ndim <= len(shape) and all(
        n in (1, wanted) for n, wanted in zip(weights.shape, leading, strict=True)
    )
    if not (is_spread or (weights.shape == leading and (leading or not shape))):
        wanted = " or ".join(str(shape[:n]) for n in range(1, len(shape) + 1)) or "()"
        raise ShapeError(
            f"{caller} needs a weight for each example or position, of shape {wanted}, but got "
            f"{given}. To weigh classes, pass np.take(class_weights, labels), or give fit "
            "class_weight=."
        )
    weights = cast(weights, np.float64 if dtype in (np.float64, np.complex128) else np.float32)
    require(
        (weights >= 0) & (weights < np.inf),
        f"{caller} needs finite weights of 0 or more, but got a negative one, NaN or infinity.",
    )
    return weights if weights.shape == leading else np.broadcast_to(weights, leading)


def ignoring(
    caller: str, weights: Array | None, labels: Array, ignore_index: int | None, dtype: Any
) -> Array | None:
    """Return checked ``weights`` with 0 wherever ``labels`` has the one that is ignored."""
    if ignore_index is None:
        return weights
    counts = labels != checked_label(caller, ignore_index)
    if weights is None:
        return cast(counts, np.float64 if dtype == np.float64 else np.float32)
    return np.where(counts, aligned(weights, counts.ndim), 0)


def checked_label(caller: str, ignore_index: Any) -> int:
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, int | np.integer):
        raise TypeError(f"{caller} needs one integer for ignore_index but got {ignore_index!r}.")
    return int(ignore_index)


def labels_of_rows(caller: str, target: Array, axis: int, ignore_index: int) -> Array:
    """Return the class of each one-hot row, for ``ignoring``."""
    if not 0 <= checked_label(caller, ignore_index) < target.shape[axis]:
        raise ValueError(
            f"{caller} got ignore_index={ignore_index}, but a one-hot target has no such label. "
            "Pass integer labels, or weights= with 0 for the rows to ignore."
        )
    return np.argmax(target, axis)


def aligned(weights: Array, ndim: int) -> Array:
    """Return ``weights`` with enough axes after its own to broadcast from the left."""
    return weights if weights.ndim == ndim else weights[(..., *[None] * (ndim - weights.ndim))]


def masked(weights: Array | None, x: Array, fill: Any = 1, axis: int | None = None) -> Array:
    """Put ``fill`` in what has no weight, so that NaN or padding there reaches no check or slope.

    ``axis`` is one of ``x`` that ``weights`` skips. The slope of a weight needs the real values.
    """
    if weights is None or is_differentiated(weights) or isinstance(x, OneHotArray):
        return x
    counts = aligned(weights > 0, max(x.ndim - (axis is not None), weights.ndim))
    counts = counts if axis is None else np.expand_dims(counts, axis)
    return np.where(counts, x, np.asarray(fill, x.dtype))

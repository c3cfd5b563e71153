"""Running sums and products, and differences, slopes and integrals of sampled values."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from flux.core.operands import as_array, as_operand
from flux.dtypes import kind_of
from flux.numpy_api.reductions_and_products import Axis, numpy_inexact, widened
from flux.numpy_api.table import Unsupported, implements, in_numpy
from flux.ops.elementwise import Elementwise, add, cast, multiply
from flux.ops.maths.scans import Accumulate, span
from flux.ops.shapes import broadcast, from_end, reshape
from flux.tree.leaves import Array


def _enter_running(combine: Elementwise, classic: Any, newer: str, note: str | None = None) -> None:
    @implements(classic)
    def running(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
        if axis is None or a.ndim == 0:
            a = reshape(a, (a.size,))
        return Accumulate(combine, from_end(axis or 0, a))(widened(a, dtype))

    @implements(*in_numpy(newer))
    def cumulative(
        x: Array, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
    ) -> Array:
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension, axis is required.")
        totals = running(x, axis, dtype)
        return prepended(totals, combine.like.identity, axis or 0) if include_initial else totals

    running.__doc__ = cumulative.__doc__ = note


_enter_running(add, np.cumsum, "cumulative_sum")
_enter_running(multiply, np.cumprod, "cumulative_prod", "Exact at zeros, to every order.")


def prepended(x: Array, first: Array, axis: int) -> Array:
    """Put the number ``first`` at the start of every lane along ``axis``."""
    shape = list(x.shape)
    shape[axis] = 1
    return np.concatenate([np.broadcast_to(cast(as_array(first), x.dtype), shape), x], axis)


@implements(np.diff)
def diff(
    a: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None
) -> Array:
    if n == 0:
        return a
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    a = as_array(a)
    axis = normalize_axis_index(axis, a.ndim)
    if prepend is not None or append is not None:
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [as_array(part) for part in (prepend, a, append) if part is not None]
        a = np.concatenate([part if part.ndim else broadcast(part, edge) for part in parts], axis)
    subtract = np.not_equal if a.dtype.kind == "b" else np.subtract
    for _ in range(n):
        a = subtract(span(a, axis, 1), span(a, axis, 0, -1))
    return a


@implements(np.ediff1d)
def ediff1d(ary: Array, to_end: Array = None, to_begin: Array = None) -> Array:
    flat = np.ravel(ary)
    parts = [as_array(p) for p in (to_begin, flat[1:] - flat[:-1], to_end) if p is not None]
    return np.concatenate(parts, None, dtype=flat.dtype)  # which refuses ends of a higher kind


def _along(vector: Array, axis: int, ndim: int) -> Array:
    return reshape(vector, (len(vector),) + (1,) * (ndim - 1 - axis % ndim))


@implements(np.gradient)
def gradient(f: Array, *spacings: Array, axis: Axis = None, edge_order: int = 1) -> Any:
    """Differentiates in the spacings and coordinates too."""
    f = as_array(f)
    axes = tuple(range(f.ndim)) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if not spacings or (len(spacings) == 1 and np.ndim(spacings[0]) == 0):
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient needs one spacing, or one for each of {len(axes)} axes")
    if edge_order not in (1, 2) or f.dtype.kind == "b":
        raise Unsupported(f"of {f.dtype} with edge_order={edge_order}")
    f = cast(f, numpy_inexact(f.dtype))
    slopes = [
        cast(_slopes(f, as_operand(spacing), axis, edge_order), f.dtype)
        for spacing, axis in zip(spacings, axes, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slopes(f: Array, spacing: Array, axis: int, edge_order: int) -> Array:
    """The slope, at each point, of the parabola through it and its neighbours."""
    if f.shape[axis] <= edge_order:
        raise ValueError(f"gradient needs at least {edge_order + 1} points along axis {axis}")
    if np.ndim(spacing) == 0:
        inner = (span(f, axis, 2) - span(f, axis, 0, -2)) / (2.0 * spacing)
        first, last = (diff(span(f, axis, *end), 1, axis) / spacing for end in ((0, 2), (-2,)))
    else:
        if spacing.shape != (f.shape[axis],):
            raise ValueError(f"coordinates of shape {spacing.shape} do not fit axis {axis}")
        widths = _along(diff(cast(spacing, numpy_inexact(spacing.dtype))), axis, f.ndim)
        chords, left, right = diff(f, 1, axis) / widths, widths[:-1], widths[1:]
        inner = (right * span(chords, axis, 0, -1) + left * span(chords, axis, 1)) / (left + right)
        first, last = span(chords, axis, 0, 1), span(chords, axis, -1)
    if edge_order == 2:  # a parabola's slope is linear, and halfway along a chord it is the chord's
        first, last = 2 * first - span(inner, axis, 0, 1), 2 * last - span(inner, axis, -1)
    return np.concatenate([first, inner, last], axis)


@implements(np.trapezoid)
def trapezoid(y: Array, x: Array = None, dx: Array = 1.0, axis: int = -1) -> Array:
    y = as_array(y)
    normalize_axis_index(axis, y.ndim)
    if x is None:
        widths = as_operand(dx)
    else:
        widths = _along(diff(x), axis, y.ndim) if np.ndim(x) == 1 else diff(x, 1, axis)
    return np.sum(widths * (span(y, axis, 1) + span(y, axis, 0, -1)) / 2.0, axis)


@implements(np.unwrap)
def unwrap(p: Array, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Array:
    """The number of periods added to each entry counts as a constant, so the slope is 1."""
    if kind_of(p.dtype) != "f":
        raise Unsupported(f"of {p.dtype}")
    steps, half = diff(p, 1, axis), period / 2
    turns, rest = np.divmod(steps + half, period)
    turns = turns - ((rest - half == -half) & (steps > 0))  # a step of half a period keeps its sign
    turns = np.where(abs(steps) < (half if discont is None else discont), 0, turns)
    return p - period * np.cumsum(prepended(turns, 0, axis), axis)

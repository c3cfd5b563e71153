"""Points along a curve: evenly spaced between two ends, interpolated, or on a polynomial."""

import math
import operator
from typing import Any

import numpy as np

from flux.core.box import Box
from flux.core.operands import as_array, as_operand
from flux.numpy_api.shapes import at_least, take
from flux.numpy_api.table import Unsupported, implements
from flux.ops.checks import Require
from flux.ops.elementwise import cast, where
from flux.tree.leaves import Array

_not_zero = Require(ValueError, "Geometric sequence cannot include zero")


@implements(np.linspace)
def linspace(
    start: Array,
    stop: Array,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    num = operator.index(num)
    if num < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    # NumPy chooses the dtype, as its rule for bfloat16 differs between versions.
    common = np.linspace(_zero_like(start), _zero_like(stop), 0).dtype
    start, stop = cast(as_array(start), common), cast(as_array(stop), common)
    span, gaps = stop - start, num - bool(endpoint)
    places = _column(num, span.ndim)
    step = span / gaps if gaps > 0 else math.nan
    points = places.astype(span.dtype) * (step if gaps > 0 else span) + start
    if endpoint and num > 1:
        points = where(places == gaps, stop, points)  # exactly
    if dtype is not None and np.dtype(dtype).kind in "iu":
        points = np.floor(points)
    points = _finished(points, dtype, axis)
    return (points, step) if retstep else points


def _zero_like(x: Any) -> Any:
    x = as_operand(x)
    return np.zeros((), x.dtype) if hasattr(x, "dtype") else 0j if type(x) is complex else 0


@implements(np.logspace)
def logspace(
    start: Array,
    stop: Array,
    num: int = 50,
    endpoint: bool = True,
    base: Array = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    base = as_operand(base)
    if np.ndim(base):
        ndim = max(map(np.ndim, (start, stop, base)))
        start, stop = at_least(ndim, start), at_least(ndim, stop)
        base = np.expand_dims(at_least(ndim, base), axis)
    points = np.power(base, linspace(start, stop, num, endpoint, axis=axis))
    return points if dtype is None else cast(points, dtype)


@implements(np.geomspace)
def geomspace(
    start: Array,
    stop: Array,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    start, stop = as_array(start), as_array(stop)
    _not_zero((start != 0) & (stop != 0))
    # NumPy works in at least float64 here unless it is given a dtype.
    common = np.result_type(start, stop, 1.0, np.dtype(dtype))
    sign = np.sign(cast(start, common))
    start, stop = cast(start, common) / sign, cast(stop, common) / sign
    points = logspace(np.log10(start), np.log10(stop), num, endpoint)
    places = _column(num, points.ndim - 1)
    if endpoint:
        points = where(places == num - 1, stop, points)
    points = where(places == 0, start, points)
    return _finished(points * sign, dtype, axis)


def _column(num: int, ndim: int) -> Array:
    return np.arange(num).reshape(num, *(1,) * ndim)


def _finished(points: Array, dtype: Any, axis: int) -> Array:
    points = points if dtype is None else cast(points, dtype)
    return np.moveaxis(points, 0, axis) if axis else points


@implements(np.interp)
def interp(
    x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None, period: Any = None
) -> Array:
    """Differentiates in ``x``, ``xp`` and ``fp``. On a knot, the slope is that to its right."""
    x, xp, fp = as_array(x), as_array(xp), as_array(fp)
    if xp.ndim != 1 or xp.shape != fp.shape or len(xp) == 0:
        raise ValueError(f"xp and fp must be vectors of one length, not {xp.shape} and {fp.shape}")
    if "c" in (x.dtype.kind, xp.dtype.kind):
        raise TypeError("interp takes real x and xp")
    x, xp = cast(x, np.float64), cast(xp, np.float64)
    fp = cast(fp, np.complex128 if fp.dtype.kind == "c" else np.float64)
    if period is not None:
        x, xp, fp = _one_period(x, xp, fp, abs(period))
        left = right = None
    before = fp[0] if left is None else cast(as_array(left), fp.dtype)
    after = (
        fp[-1] if right is None else np.where(x > xp[-1], cast(as_array(right), fp.dtype), fp[-1])
    )
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        inside = _on_chords(x, xp, fp) if len(xp) > 1 else fp[0]
    return np.where(x < xp[0], before, np.where(x >= xp[-1], after, inside))[()]


def _one_period(x: Array, xp: Array, fp: Array, period: Any) -> tuple[Array, Array, Array]:
    """Fold everything into one period, and add the nearest knot from each of its neighbours."""
    if not isinstance(period, Box) and period == 0:
        raise ValueError("period must be a non-zero value")
    order = np.argsort(xp % period)
    xp, fp = take(xp % period, order), take(fp, order)
    knots = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
    return x % period, knots, np.concatenate([fp[-1:], fp, fp[:1]])


def _on_chords(x: Array, xp: Array, fp: Array) -> Array:
    chord = np.searchsorted(xp[1:-1], x, "right")
    x0, x1, f0, f1 = (take(ends, chord) for ends in (xp[:-1], xp[1:], fp[:-1], fp[1:]))
    slope = (f1 - f0) / np.where(x1 == x0, 1, x1 - x0)
    found = slope * (x - x0) + f0
    # An infinite end makes NaN of that, though the chord may have a value.
    rescued = np.where((x == x0) | (f0 == f1), f0, slope * (x - x1) + f1)
    return np.where(np.isnan(found) & (x == x), rescued, found)


@implements(np.polyval)
def polyval(p: Any, x: Array) -> Array:
    if isinstance(x, np.poly1d):
        raise Unsupported("of a poly1d")
    x = as_array(x)
    total = np.zeros(x.shape, x.dtype)
    for coefficient in np.stack(p) if isinstance(p, list | tuple) and p else as_array(p):
        total = total * x + coefficient
    return total

"""Functions that have no gradient to lose, and that NumPy itself therefore serves on the host.

Each takes one of the device arrays that it was given, and then NumPy's arguments. Where the
numbers decide the result's shape or a Python value, the device is waited for, as by ``if``.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.box import fetched, widest_float
from flux.core.operands import as_array, as_operand
from flux.dtypes import kind_of
from flux.numpy_api.table import Version, implements
from flux.ops.checks import INDEX
from flux.ops.elementwise import cast
from flux.ops.gathering import ScatterAdd, gather
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Array

DEVICE_VERSIONS: dict[Any, Version] = {}
_serves = functools.partial(implements, table=DEVICE_VERSIONS)


@_serves(np.isclose)
def _isclose(
    like: Array, a: Array, b: Array, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Array:
    a, b = as_operand(a), as_operand(b)
    if getattr(b, "dtype", np.dtype(float)).kind in "biu":
        b = cast(b, widest_float(like))
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close


@_serves(np.allclose)
def _allclose(*args: Any, **options: Any) -> bool:
    return bool(np.all(_isclose(*args, **options)))


@_serves(np.array_equal)
def _array_equal(like: Array, a1: Array, a2: Array, equal_nan: bool = False) -> bool:
    a, b = as_array(a1), as_array(a2)
    if a.shape != b.shape:
        return False
    return bool(np.all((a == b) | ((a != a) & (b != b)) if equal_nan else a == b))


@_serves(np.array_equiv)
def _array_equiv(like: Array, a1: Array, a2: Array) -> bool:
    a, b = as_array(a1), as_array(a2)
    pairs = zip(a.shape[::-1], b.shape[::-1], strict=False)
    return all(m == n or 1 in (m, n) for m, n in pairs) and bool(np.all(a == b))


@_serves(np.isin)
def _isin(like: Array, element: Array, test_elements: Array, *, invert: bool = False) -> Array:
    element, known = as_array(element), np.sort(as_array(test_elements), None)
    found = np.zeros(element.shape, bool, like=like)
    if known.size:
        places = np.minimum(np.searchsorted(known, element), known.size - 1)
        found = gather(known, places) == element
    return ~found if invert else found


@_serves(np.digitize)
def _digitize(like: Array, x: Array, bins: Array, right: bool = False) -> Array:
    bins, side = as_array(bins), ("right", "left")[bool(right)]
    if np.all(bins[:-1] <= bins[1:]):
        return np.searchsorted(bins, x, side)  # type: ignore[call-overload]
    if not np.all(bins[:-1] >= bins[1:]):
        raise ValueError("bins must be monotonically increasing or decreasing")
    return len(bins) - np.searchsorted(bins[::-1], x, side)  # type: ignore[call-overload]


@_serves(np.lexsort)
def _lexsort(like: Array, keys: Any, axis: int = -1) -> Array:
    there = [np.asarray(as_array(key), like=like) for key in keys]
    order = np.argsort(there[0], axis, kind="stable")
    for key in there[1:]:
        again = np.argsort(np.take_along_axis(key, order, axis), axis, kind="stable")
        order = np.take_along_axis(order, again, axis)
    return order


@_serves(np.linalg.matrix_rank)
def _matrix_rank(like: Array, A: Array, tol: Any = None) -> Array:
    if A.ndim < 2:
        return cast(np.any(A != 0), INDEX)
    values = np.linalg.svdvals(A)
    if tol is None:
        tol = np.max(values, -1, initial=0) * (max(A.shape[-2:]) * np.finfo(values.dtype).eps)
    return np.sum(values > as_array(tol)[..., None], -1)


def _skipping_nans(function: Any, choose: Any, worst: float) -> None:
    def call(like: Array, a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
        if kind_of(a.dtype) == "f":
            if np.any(np.all(a != a, axis)):
                raise ValueError("All-NaN slice encountered")
            a = np.where(a != a, worst, a)
        return choose(a, axis, keepdims=keepdims)

    _serves(function)(call)


_skipping_nans(np.nanargmax, np.argmax, -np.inf)
_skipping_nans(np.nanargmin, np.argmin, np.inf)


@_serves(np.count_nonzero)
def _count_nonzero(like: Array, a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return np.sum(cast(a, bool), axis, keepdims=keepdims)


@_serves(np.bincount)
def _bincount(like: Array, x: Array, weights: None = None, minlength: int = 0) -> Array:
    if x.ndim != 1 or x.dtype.kind not in "iub" or minlength < 0 or (x.size and np.min(x) < 0):
        raise ValueError("bincount needs a vector of integers and a minlength, none negative.")
    length = max(int(np.max(x)) + 1 if x.size else 0, minlength)
    ones = np.ones_like(x, np.int32 if x.size < 2**31 else INDEX)
    return cast(ScatterAdd((length,))(ones, cast(x, INDEX)), INDEX)


def _found(like: Array, find: Callable[[Array], Any], a: Array) -> Any:
    """Return the positions that ``find`` gives on the host, as arrays on the device."""
    return map_leaves(lambda found: np.array(found, like=like), find(fetched(cast(a, bool))))


def _printing(function: Any) -> None:
    _serves(function)(lambda like, a, *args, **options: function(fetched(a), *args, **options))


for _function in np.array2string, np.array_repr, np.array_str:
    _printing(_function)

_serves(np.nonzero)(lambda like, a: _found(like, np.nonzero, a))
_serves(np.flatnonzero)(lambda like, a: _found(like, np.flatnonzero, a))
_serves(np.argwhere)(lambda like, a: _found(like, np.argwhere, a))
_serves(np.shares_memory)(lambda like, a, b: bool(like.shares_memory(b if like is a else a)))
_serves(np.isposinf)(lambda like, x: x == np.inf)
_serves(np.isneginf)(lambda like, x: x == -np.inf)
_serves(np.isreal)(lambda like, x: np.imag(x) == 0)
_serves(np.iscomplex)(lambda like, x: np.imag(x) != 0)
_serves(np.fix)(lambda like, x: np.trunc(x))

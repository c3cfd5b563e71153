"""``reduce``, ``accumulate``, ``reduceat``, ``outer`` and ``at``, for any ufunc that has them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.box import Box, create, fetched
from flux.core.operands import as_array
from flux.indexing.keys import getitem
from flux.numpy_api import reductions_and_products as numpy_math
from flux.numpy_api.arrays.sorting import as_lanes
from flux.numpy_api.dispatch import store
from flux.numpy_api.maths.differences import prepended
from flux.numpy_api.maths.nan_functions import nanmax, nanmin
from flux.numpy_api.reductions_and_products import Axis, axes_of, masked
from flux.numpy_api.table import UFUNC_METHODS, Unsupported, implements
from flux.ops.elementwise import UFUNCS, Elementwise, cast, copy
from flux.ops.gathering import ScatterAdd, ScatterExtreme, ScatterProd
from flux.ops.maths.scans import Accumulate
from flux.ops.reductions import Max, Min, Sum
from flux.ops.shapes import Iota, broadcast, from_end, move_axes, reshape
from flux.tree.leaves import Array, Shape

_REDUCTIONS: dict[np.ufunc, Callable[..., Array]] = {
    np.add: numpy_math.sum_,
    np.multiply: numpy_math.prod,
    np.maximum: numpy_math.max_,
    np.minimum: numpy_math.min_,
    np.fmax: nanmax,
    np.fmin: nanmin,
}

_SCATTERS: dict[np.ufunc, Callable[[Shape], Callable[..., Array]]] = {
    np.add: ScatterAdd,
    np.multiply: ScatterProd,
    np.maximum: lambda shape: ScatterExtreme(shape, Max),
    np.minimum: lambda shape: ScatterExtreme(shape, Min),
}


def _row(ufunc: np.ufunc) -> Elementwise:
    if ufunc not in UFUNCS:
        raise Unsupported
    return UFUNCS[ufunc]


def _prepared(method: Any, a: Array, axis: Axis, dtype: Any) -> Array:
    """Cast ``a`` to the dtype in which NumPy would run ``method``, or raise as it would."""
    a = as_array(a)
    return cast(a, method(np.ones((1,) * a.ndim, a.dtype), axis, dtype).dtype)


@implements("reduce", table=UFUNC_METHODS)
def reduce(
    ufunc: np.ufunc,
    a: Array,
    axis: Axis = 0,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    """Ties for the greatest or least share the gradient equally."""
    row, a = _row(ufunc), _prepared(ufunc.reduce, a, axis, dtype)
    axes = axes_of(a, axis if a.ndim else None)
    if ufunc in _REDUCTIONS:
        own = {"dtype": a.dtype} if ufunc.identity is not None else {}
        return _REDUCTIONS[ufunc](a, axes, keepdims=keepdims, initial=initial, where=where, **own)
    if ufunc.identity is not None:
        identity = ufunc.reduce(np.empty(0, a.dtype), dtype=a.dtype)
        a, initial = masked(a, where, identity), identity if initial is None else initial
    elif where is not True:
        raise Unsupported("with where=")
    lanes = as_lanes(a, axes)
    if initial is not None:
        lanes = prepended(lanes, initial, -1)
    if lanes.shape[-1] == 0:
        raise ValueError(f"zero-size array to reduction {ufunc.__name__} which has no identity")
    last = copy(Accumulate(row, -1)(lanes)[..., -1])
    return reshape(last, Sum(axes).kept(a.shape)) if keepdims else last


@implements("accumulate", table=UFUNC_METHODS)
def accumulate(ufunc: np.ufunc, a: Array, axis: Axis = 0, dtype: Any = None) -> Array:
    """An entry that ties with the running maximum or minimum takes half of the gradient."""
    row, a = _row(ufunc), _prepared(ufunc.accumulate, a, axis, dtype)
    return Accumulate(row, from_end(axes_of(a, axis)[0], a))(a)


@implements("reduceat", table=UFUNC_METHODS)
def reduceat(ufunc: np.ufunc, a: Array, indices: Array, axis: int = 0, dtype: Any = None) -> Array:
    """For ``add``, ``multiply``, ``maximum`` and ``minimum``. Ties share the gradient equally."""
    if ufunc not in _SCATTERS:
        raise Unsupported
    a = _prepared(ufunc.accumulate, a, axis, dtype)
    (axis,) = axes_of(a, axis)
    rows, starts = move_axes(a, (axis,), 0), fetched(indices)
    lengths = np.add.reduceat(np.ones(len(rows), np.int64), starts)
    segments = np.repeat(np.arange(len(lengths)), lengths)
    shifts = np.asarray(starts, np.int64) - (np.cumsum(lengths) - lengths)
    members = rows[np.arange(len(segments)) + shifts[segments]]
    folded = _SCATTERS[ufunc]((len(lengths), *rows.shape[1:]))(members, segments)
    return copy(move_axes(folded, (0,), axis))


@implements("outer", table=UFUNC_METHODS)
def outer(
    ufunc: np.ufunc, a: Array, b: Array, dtype: Any = None, out: Any = None, where: Any = True
) -> Array:
    a, b = as_array(a), as_array(b)
    given = {} if out is None else {"out": out}
    return ufunc(reshape(a, a.shape + (1,) * b.ndim), b, dtype=dtype, where=where, **given)


@implements("at", table=UFUNC_METHODS)
def at(ufunc: np.ufunc, a: Array, key: Any, b: Array = None) -> None:
    """For ``add``, ``subtract``, ``multiply``, ``maximum`` and ``minimum``, into a tracked array.

    Every repeat of an index counts, and ties share the gradient equally.
    """
    if not isinstance(a, Box):
        raise Unsupported("into a plain array (start from np.zeros_like(x))")
    if ufunc not in _SCATTERS and ufunc is not np.subtract:
        raise Unsupported
    b = as_array(b)
    if a.device == "cpu" and a.trace_.store(a, key, b, ufunc.at):
        return
    dtype = np.result_type(a.dtype, b.dtype)
    dtype = a.dtype if a.lacks(dtype) and b.ndim == 0 else dtype
    b = cast(b, dtype)
    if ufunc is np.subtract:
        ufunc, b = np.add, -b
    everywhere = create(a, Iota(a.shape))
    places = getitem(everywhere, key)
    # The old entries go first, as one more term for each place.
    terms = np.concatenate([a, broadcast(b, places.shape)], None)
    folded = _SCATTERS[ufunc]((a.size,))(terms, np.concatenate([everywhere, places], None))
    store(reshape(folded, a.shape), a)

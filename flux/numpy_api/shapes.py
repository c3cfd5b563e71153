"""NumPy's functions that reshape, join, split and create arrays, written in primitives."""

import functools
import inspect
import math
import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from flux.core.box import Box, create
from flux.core.operands import as_array, as_operand
from flux.core.sizes import is_fixed
from flux.core.trace import pure
from flux.dtypes import kind_of
from flux.fast_paths import fast_path
from flux.indexing.keys import select
from flux.indexing.views import as_any_array, is_scalar, ordered, view_of, writable
from flux.indexing.write_log import settled
from flux.numpy_api.table import Unsupported, as_in_numpy, implements_in_order
from flux.ops import elementwise, shapes
from flux.ops.elementwise import Cast, Copy, cast
from flux.ops.shapes import Broadcast, Concatenate, Reshape, Transpose, laid_out_like
from flux.tree.leaves import Array, Shape


def as_shape(shape: Any) -> Shape:
    if type(shape) is tuple and {*map(type, shape)} <= {int}:
        return shape
    is_many = isinstance(shape, tuple | list) or (is_fixed(shape) and np.ndim(shape) > 0)
    sizes: Any = shape if is_many else (shape,)
    return tuple([operator.index(n) if is_fixed(n) else n for n in sizes])


@implements_in_order(np.reshape)
@fast_path
def reshape(a: Array, shape: Any = None, order: str = "C", *, newshape: Any = None) -> Array:
    wanted = as_shape(newshape if shape is None else shape)
    if order == "F":
        return transpose(reshape(transpose(a), wanted[::-1]))
    if order != "C":
        raise Unsupported(f"with order={order!r}")
    size, known = math.prod(a.shape), math.prod([n for n in wanted if n != -1])
    new = tuple([size // known if n == -1 and known else n for n in wanted])
    if math.prod(new) != size or wanted.count(-1) > 1 or any(n < 0 for n in new):
        raise ValueError(f"cannot reshape array of size {size} into shape {wanted}")
    view = Reshape(new)
    is_surely_view = [n for n in new if n != 1] == [n for n in a.shape if n != 1]
    return view_of(a, view, None if is_surely_view else view.value)


@implements_in_order(np.ravel)
def ravel(a: Array, order: str = "C") -> Array:
    if order == "F":
        return ravel(transpose(a))
    if order != "C":
        raise Unsupported(f"with order={order!r}")
    return view_of(a, Reshape((a.size,)), np.ravel if a.ndim else None)


def contiguous(a: Array) -> Array:
    """Return a view of ``a`` if it is dense and in C order, and else a copy that is."""
    return reshape(ravel(a), a.shape) if a.ndim else a


@implements_in_order(np.transpose)
def transpose(a: Array, axes: Sequence[int] | None = None) -> Array:
    order = range(len(a.shape))[::-1] if axes is None else as_shape(axes)
    if len(order) != len(a.shape):
        raise ValueError(f"axes {axes} don't match an array of shape {a.shape}")
    return view_of(a, _transposition(*order))


@functools.lru_cache(maxsize=1024)
def _transposition(*axes: int) -> Transpose:
    return Transpose(normalize_axis_tuple(axes, len(axes)))


@implements_in_order(np.swapaxes)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    axes = list(range(ndim := len(a.shape)))
    first, second = normalize_axis_index(axis1, ndim), normalize_axis_index(axis2, ndim)
    axes[first], axes[second] = second, first
    return view_of(a, _transposition(*axes))


@implements_in_order(np.matrix_transpose)
def matrix_transpose(x: Array) -> Array:
    return swapaxes(x, -1, -2)


def hollow(a: Array) -> Array:
    """Return a plain array of the same shape, with no memory, to ask NumPy about shapes."""
    return np.broadcast_to(False, a.shape)


@implements_in_order(np.expand_dims)
def expand_dims(a: Array, axis: Any) -> Array:
    return reshape(a := as_any_array(a), _with_new_axes(a.shape, axis))


def _with_new_axes(shape: Shape, axis: Any) -> Shape:
    sizes, marks = iter(shape), np.expand_dims(np.empty((0,) * len(shape)), axis).shape
    return tuple(1 if is_new else next(sizes) for is_new in marks)


@implements_in_order(np.squeeze)
def squeeze(a: Array, axis: Any = None) -> Array:
    return reshape(a, np.squeeze(hollow(a), axis).shape)


def at_least(ndim: int, a: Array) -> Array:
    a = as_array(a)
    return a if a.ndim >= ndim else reshape(a, (1,) * (ndim - a.ndim) + a.shape)


def one_or_all(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


implements_in_order(np.atleast_1d)(lambda *arys: one_or_all([at_least(1, a) for a in arys]))
implements_in_order(np.atleast_2d)(lambda *arys: one_or_all([at_least(2, a) for a in arys]))


def flat(a: Array) -> Array:
    """Return the elements as a vector, only to be read: it may be ``a`` itself."""
    a = as_array(a)
    return shapes.reshape(a, (a.size,))


def along_axis(a: Array, axis: int | None) -> tuple[Array, int]:
    """Resolve an ``axis`` for which ``None`` means the flattened array."""
    a = as_array(a)
    if not a.ndim:  # NumPy takes it for a vector
        a = flat(a)
    return (flat(a), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))


@implements_in_order(np.broadcast_to)
def broadcast_to(array: Array, shape: Any) -> Array:
    return view_of(array, Broadcast(as_shape(shape), as_view=True))


@implements_in_order(np.take)
def take(a: Array, indices: Array, axis: int | None = None) -> Array:
    (a, axis), indices = along_axis(a, axis), as_array(indices)
    if indices.dtype.kind == "b" or not indices.size:
        indices = cast(indices, np.int64)
    taken = select(a, (*(slice(None),) * axis, indices))
    return elementwise.copy(taken) if axis else taken  # NumPy's result is in C order


@implements_in_order(np.take_along_axis)
def take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Array:
    arr, axis = along_axis(arr, axis)
    return select(arr, key_along_axis(arr, indices, axis))


def key_along_axis(arr: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if indices.ndim != arr.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    key = list(np.indices(arr.shape, sparse=True))
    key[axis] = indices
    return tuple(key)


@implements_in_order(np.concatenate)
def concatenate(
    arrays: Sequence[Array], axis: int | None = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Array:
    return _concatenate(axis, dtype, casting, *arrays)


@pure
def _concatenate(axis: int | None, dtype: Any, casting: Any, *parts: Array) -> Array:
    arrays = list(map(as_array, parts))
    if axis is None:
        arrays, axis = list(map(flat, arrays)), 0
    axis = normalize_axis_index(axis, arrays[0].ndim)
    others = [(a.ndim, a.shape[:axis], a.shape[axis + 1 :]) for a in arrays]
    if others.count(others[0]) < len(arrays):
        found = ", ".join(map(str, dict.fromkeys(a.shape for a in arrays)))
        raise ValueError(f"shapes {found} must match on every axis but {axis} to be concatenated")
    dtypes = {a.dtype for a in arrays}
    dtype = np.result_type(*dtypes) if dtype is None else np.dtype(dtype)
    if not all(given == dtype or np.can_cast(given, dtype, casting) for given in dtypes):
        raise TypeError(f"Cannot cast all of {sorted(map(str, dtypes))} to {dtype} by {casting=}")
    edges = tuple(accumulate((a.shape[axis] for a in arrays), initial=0))
    return Concatenate(axis, edges)(*(cast(a, dtype) for a in arrays))


@implements_in_order(np.stack)
def stack(
    arrays: Sequence[Array], axis: int = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Array:
    return _stack(axis, dtype, casting, *arrays)


@pure
def _stack(axis: int, dtype: Any, casting: Any, *parts: Array) -> Array:
    arrays = list(map(as_array, parts))
    if any(a.shape != arrays[0].shape for a in arrays):
        found = list(dict.fromkeys(a.shape for a in arrays))
        raise ValueError(f"all arrays must have the same shape to be stacked, not {found}")
    shape = _with_new_axes(arrays[0].shape, axis)
    return _concatenate(axis, dtype, casting, *[shapes.reshape(a, shape) for a in arrays])


JOINS = {inspect.unwrap(_concatenate), inspect.unwrap(_stack)}
"""As a trace's ``call_pure`` meets them."""


@implements_in_order(np.column_stack)
def column_stack(tup: Sequence[Array]) -> Array:
    arrays = map(as_array, tup)
    return concatenate([a if a.ndim > 1 else shapes.reshape(a, (a.size, 1)) for a in arrays], 1)


@implements_in_order(np.array_split)
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    before = (slice(None),) * normalize_axis_index(axis, ary.ndim)
    if np.ndim(indices_or_sections) == 0:
        parts = np.array_split(np.broadcast_to(False, ary.shape[axis]), indices_or_sections)
        indices_or_sections = accumulate(map(len, parts[:-1]))
    edges = (0, *indices_or_sections, None)
    return [ary[(*before, slice(start, stop))] for start, stop in pairwise(edges)]


@implements_in_order(np.copy)
def copy(a: Array) -> Array:
    return writable(Copy(order="K")(a))


@implements_in_order(np.astype)
def astype(x: Array, dtype: Any, *, copy: bool = True) -> Array:
    if kind_of(np.dtype(dtype)) not in "fiubc":
        raise Unsupported(f"to {np.dtype(dtype)}")
    result = Cast(np.dtype(dtype))(x) if copy else cast(x, dtype)
    return result if is_scalar(x) else writable(result)


@implements_in_order(np.full_like)
def full_like(a: Array, fill_value: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    fill = _cast_like(a, as_operand(fill_value), a.dtype if dtype is None else dtype)
    shape = a.shape if shape is None else as_shape(shape)
    return writable(laid_out_like(elementwise.copy(shapes.broadcast(fill, shape)), a))


_constant_like = pure(full_like)


@implements_in_order(np.zeros_like, np.empty_like)
def zeros_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    if shape is None:
        return writable(_constant_like(a, 0, dtype))
    return full_like(a, 0, dtype, shape=shape)


@implements_in_order(np.ones_like)
def ones_like(a: Array, dtype: Any = None, *, shape: Any = None) -> Array:
    if shape is None:
        return writable(_constant_like(a, 1, dtype))
    return full_like(a, 1, dtype, shape=shape)


def array_like(like: Box, nested: Any, dtype: Any = None) -> Array:
    """``np.array(nested, like=like)``: stack nested lists of tracked and plain values."""
    if isinstance(nested, list | tuple) and nested:
        nested = stack([array_like(like, entry) for entry in nested])
    array = as_array(nested)
    return writable(_cast_like(like, array, array.dtype if dtype is None else dtype))


def _cast_like(like: Array, x: Array, dtype: Any) -> Array:
    """Return a copy of ``x`` into which the values of ``like`` can be stored."""
    while isinstance(x, Box) and not settled(x).trace_.open:
        x = x.unwrapped()
    to_dtype = Cast(np.dtype(dtype))
    return create(like, to_dtype, x) if is_plain_beside(like, x) else to_dtype(x)


def is_plain_beside(like: Array, x: Array) -> bool:
    """To a tracked or batched ``like``, a recorded or device array is as plain as NumPy's."""
    if not isinstance(x, Box):
        return True
    if x.differentiated() or x.trace_.level >= 0 or not isinstance(like, Box):
        return False
    return like.differentiated() or 0 < like.trace_.level < math.inf


def full(
    like: Box, shape: Any, fill_value: Array, dtype: Any = None, order: str = "C", **_: Any
) -> Array:
    """``np.full(shape, fill_value, like=like)``, whose value may be tracked."""
    fill = array_like(like, fill_value, dtype)
    return writable(Copy(order=order)(shapes.broadcast(fill, as_shape(shape))))


@fast_path
def constant(
    like: Box, value: int, shape: Any, dtype: Any = None, order: str = "C", **_: Any
) -> Array:
    """``np.zeros`` or ``np.ones`` in a recording, where no array need be made and copied."""
    filled = Broadcast(as_shape(shape))(_scalar_like(like, value, dtype))
    return ordered(writable(Copy(True, order)(filled)))


@pure
def _scalar_like(like: Box, value: int, dtype: Any) -> Array:
    return array_like(like, np.asarray(value, np.dtype(dtype)))


as_in_numpy(np.moveaxis, np.flip, np.split, np.hstack, np.vstack, keeps_order=True)
implements_in_order(np.shape)(lambda a: a.shape)
implements_in_order(np.ndim)(lambda a: a.ndim)
implements_in_order(np.size)(lambda a, axis=None: np.size(hollow(a), axis))
implements_in_order(np.iscomplexobj)(lambda x: x.dtype.kind == "c")
implements_in_order(np.isrealobj)(lambda x: x.dtype.kind != "c")
implements_in_order(np.result_type)(
    lambda *of: np.result_type(*(a.dtype if isinstance(a, Box) else a for a in of))
)

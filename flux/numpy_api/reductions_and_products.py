"""NumPy's reductions, products and selections, written in primitives."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from flux.core.box import concrete
from flux.core.operands import as_array, as_operand
from flux.core.primitive import DType
from flux.core.trace import pure
from flux.dtypes import is_bfloat16, kind_of, wide_dtype, working_dtype
from flux.indexing.views import view_of, writable
from flux.numpy_api.table import implements_in_order
from flux.ops import elementwise
from flux.ops.elementwise import cast
from flux.ops.products import matmul
from flux.ops.reductions import ArgExtreme, Extreme, Max, Min, Prod, Reduce, Sum
from flux.ops.shapes import broadcast, move_axes, reshape
from flux.tree.leaves import Array, Shape

Axis = Any
"""``None``, an integer or a tuple of them."""


def axes_of(x: Array, axis: Axis) -> Shape:
    ndim = len(x.shape)
    if axis is None or (not ndim and axis in (0, -1)):
        return tuple(range(ndim))
    if type(axis) is int:
        return (normalize_axis_index(axis, ndim),)
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def widened(x: Array, dtype: Any) -> Array:
    """Cast to the dtype in which NumPy sums and multiplies."""
    if dtype is None and x.dtype.kind in "biu":
        dtype = np.uint64 if x.dtype.kind == "u" else np.int64
    return x if dtype is None else cast(x, dtype)


def inexact(dtype: DType) -> DType:
    return dtype if kind_of(dtype) in "fc" else np.dtype(np.float64)


def numpy_inexact(dtype: DType) -> DType:
    """As ``inexact``, for the functions of NumPy that make float64 of bfloat16 too."""
    return np.dtype(np.float64) if is_bfloat16(dtype) else inexact(dtype)


def as_mask(mask: Any) -> Array:
    """Return the argument ``where=`` as an array of booleans."""
    if getattr(mask, "ndim", 0) and mask.dtype.kind != "b":
        raise TypeError(f"where= takes booleans, not an array of {mask.dtype}")
    return cast(as_array(mask), bool)


def masked(a: Array, mask: Any, fill: Any) -> Array:
    """Return ``a`` with ``fill`` in the places that ``where=mask`` leaves out."""
    if mask is True:
        return a
    return elementwise.where(broadcast(as_mask(mask), a.shape), a, cast(as_array(fill), a.dtype))


def count_of(a: Array, axes: Shape, keepdims: bool, mask: Any) -> Array:
    """Count the terms of a reduction, in a dtype that will not widen their sum."""
    if mask is True:
        return math.prod([a.shape[axis] for axis in axes])
    count = sum_(broadcast(as_mask(mask), a.shape), axes, keepdims=keepdims)
    return cast(count, np.promote_types(np.finfo(inexact(a.dtype)).dtype, np.float32))


def _fold(fold: Reduce, a: Array, initial: Any = None, where: Any = True) -> Array:
    if initial is None and where is True:
        return fold(a)
    identity = fold.combine.like.identity
    if initial is None:
        if identity is None:
            raise ValueError(f"{fold.combine} has no identity, so where= needs initial= too")
        return fold(masked(a, where, identity))
    initial = cast(as_array(initial), a.dtype)
    if any(a.shape[axis] == 0 for axis in fold.axes):
        return Sum(fold.axes, fold.keepdims)(a) + initial
    return fold.combine(initial, fold(masked(a, where, initial if identity is None else identity)))


def _total(kind: type[Reduce], original: Any) -> Callable[..., Array]:
    @implements_in_order(original)
    def total(
        a: Array, axis: Axis = None, dtype: Any = None, keepdims: bool = False, **options: Any
    ) -> Array:
        return _fold(kind(axes_of(a, axis), keepdims), widened(a, dtype), **options)

    return total


sum_, prod = _total(Sum, np.sum), _total(Prod, np.prod)


@implements_in_order(np.mean)
def mean_(
    a: Array, axis: Axis = None, dtype: Any = None, keepdims: bool = False, where: Any = True
) -> Array:
    return _mean(as_array(a), axis, dtype, keepdims, where)


@pure
def _mean(a: Array, axis: Axis, dtype: Any, keepdims: bool, mask: Any) -> Array:
    axes = axes_of(a, axis)
    dtype = inexact(a.dtype) if dtype is None else np.dtype(dtype)
    terms = cast(masked(a, mask, 0), wide_dtype(dtype))
    return cast(Sum(axes, keepdims)(terms) / count_of(terms, axes, keepdims, mask), dtype)


@implements_in_order(np.var)
def var(
    a: Array,
    axis: Axis = None,
    dtype: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Array = None,
    correction: float | None = None,
) -> Array:
    a = as_array(a)
    axes = axes_of(a, axis)
    if mean is None:
        mean = mean_(a, axes, dtype, True, where)
    total = sum_(squared_modulus(masked(a - mean, where, 0)), axes, dtype, keepdims=keepdims)
    freedom = count_of(a, axes, keepdims, where) - lost_freedom(ddof, correction)
    return cast(total / (max(freedom, 0) if where is True else np.maximum(freedom, 0)), total.dtype)


def lost_freedom(ddof: float, correction: float | None) -> float:
    if correction is not None and ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    return float(ddof if correction is None else correction)


@implements_in_order(np.std)
def std(*args: Any, **options: Any) -> Array:
    """Where all the entries are equal, the gradient is zero."""
    return np.sqrt(var(*args, **options))


def _extreme(kind: type[Extreme], *originals: Any) -> Callable[..., Array]:
    @implements_in_order(*originals)
    def extreme(a: Array, axis: Axis = None, keepdims: bool = False, **options: Any) -> Array:
        """Ties share the gradient equally."""
        return _fold(kind(axes_of(a, axis), keepdims), a, **options)

    return extreme


max_, min_ = _extreme(Max, np.max, np.amax), _extreme(Min, np.min, np.amin)


@implements_in_order(np.any)
def any_(a: Array, axis: Axis = None, keepdims: bool = False, *, where: Any = True) -> Array:
    return sum_(cast(as_array(a), bool), axis, None, keepdims, where=where) > 0


@implements_in_order(np.all)
def all_(a: Array, axis: Axis = None, keepdims: bool = False, *, where: Any = True) -> Array:
    return prod(as_array(a), axis, bool, keepdims, where=where)


def _enter_position(extreme: type[Extreme], original: Any) -> None:
    @implements_in_order(original)
    def position(a: Array, axis: int | None = None, keepdims: bool = False) -> Array:
        axes = axes_of(a, axis)
        if axis is None:
            found = ArgExtreme(extreme, 0)(reshape(a, (a.size,)))
        else:
            found = ArgExtreme(extreme, axes[0])(a)
        return reshape(found, extreme(axes).kept(a.shape)) if keepdims else found


_enter_position(Max, np.argmax)
_enter_position(Min, np.argmin)


def squared_modulus(x: Array) -> Array:
    return np.real(x * np.conjugate(x)) if x.dtype.kind == "c" else np.square(x)


def narrow_matmul(a: Array, b: Array) -> Array:
    """``a @ b``, but of bfloat16 it gives bfloat16, as ``np.dot`` and its family do."""
    return cast(matmul(a, b), np.promote_types(a.dtype, b.dtype))


@implements_in_order(np.dot)
def dot(a: Array, b: Array) -> Array:
    a, b = as_array(a), as_array(b)
    if a.ndim == 0 or b.ndim == 0:
        scaled = a * b  # by BLAS, which gives a matrix in C order
        return elementwise.copy(scaled) if scaled.ndim == 2 else scaled
    if b.ndim <= 2:
        return narrow_matmul(a, b)
    front = move_axes(b, (b.ndim - 2,), 0)
    flat = narrow_matmul(a, reshape(front, (len(front), math.prod(front.shape[1:]))))
    return reshape(flat, a.shape[:-1] + front.shape[1:])


@implements_in_order(np.outer)
def outer(a: Array, b: Array) -> Array:
    a, b = as_array(a), as_array(b)
    return reshape(a, (a.size, 1)) * reshape(b, (1, b.size))


@implements_in_order(np.where)
def where(condition: Array, *branches: Array) -> Array:
    if not branches:
        return np.nonzero(concrete(condition))
    if len(branches) != 2:
        raise ValueError("either both or neither of x and y should be given")
    return writable(elementwise.where(as_array(condition), *map(as_operand, branches)))


@implements_in_order(np.clip)
def clip(
    a: Array, a_min: Array = None, a_max: Array = None, *, min: Array = None, max: Array = None
) -> Array:
    """On a bound, the entry and the bound share the gradient equally."""
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    a = as_array(a)
    if low is not None and high is not None:  # NumPy's clip has no loop for bfloat16
        a = cast(a, working_dtype(a.dtype))
    raised = elementwise.Copy(order="K")(a) if low is None else np.maximum(a, low)
    return raised if high is None else np.minimum(raised, high)


class _Part(NamedTuple):
    """The real or imaginary part of a complex array, which in NumPy is a view."""

    read: elementwise.Elementwise

    def __call__(self, z: Array) -> Array:
        return self.read(z)

    def write_back(self, source: Array, new: Array) -> Array:
        if self.read is elementwise.real:
            return new + _imaginary(elementwise.imag(source))
        return elementwise.real(source) + _imaginary(new)


def _imaginary(x: Array) -> Array:
    """``1j * x``, but with a real part of zero even where ``x`` is not finite."""
    z = 1j * np.where(np.isfinite(x), x, 0)
    for value in math.inf, -math.inf:
        z = np.where(x == value, complex(0, value), z)
    return np.where(np.isnan(x), complex(0, math.nan), z)


@implements_in_order(np.real)
def real(val: Array) -> Array:
    return view_of(val, _Part(elementwise.real)) if val.dtype.kind == "c" else val


@implements_in_order(np.imag)
def imag(val: Array) -> Array:
    return view_of(val, _Part(elementwise.imag)) if val.dtype.kind == "c" else np.zeros_like(val)


def power(base: Array, exponent: Array) -> Array:
    """``base ** exponent``, with the short cuts that NumPy takes too."""
    if type(exponent) in (int, float) and kind_of(base.dtype) == "f":
        if exponent == 2:
            return elementwise.square(base)
        if exponent == 0.5:
            return elementwise.sqrt(base)
    return elementwise.power(base, exponent)

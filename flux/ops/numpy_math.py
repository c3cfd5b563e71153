"""NumPy's reductions, products and selections, written in primitives."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from flux.ops import elementwise
from flux.ops.elementwise import cast
from flux.ops.functions import implements, only_defaults
from flux.ops.primitive import DType, as_array, as_operand, concrete, pure
from flux.ops.products import matmul
from flux.ops.reductions import ArgExtreme, Extreme, Max, Min, Prod, Sum
from flux.ops.shapes import move_axes, reshape
from flux.ops.views import view_of
from flux.tree.leaves import Array, Shape

Axis = Any
"""``None``, an integer or a tuple of them."""


def axes_of(x: Array, axis: Axis) -> Shape:
    ndim = len(x.shape)
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int:
        return (normalize_axis_index(axis, ndim),)
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def _widened(x: Array, dtype: Any) -> Array:
    """Cast to the dtype in which NumPy sums and multiplies."""
    if dtype is None and x.dtype.kind in "biu":
        dtype = np.uint64 if x.dtype.kind == "u" else np.int64
    return x if dtype is None else cast(x, dtype)


def inexact(dtype: DType) -> DType:
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)


@implements(np.sum)
def sum_(a: Array, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return Sum(axes_of(a, axis), keepdims)(_widened(a, dtype))


@implements(np.prod)
def prod(a: Array, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return Prod(axes_of(a, axis), keepdims)(_widened(a, dtype))


@implements(np.mean)
def mean(a: Array, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return _mean(a, axis, dtype, keepdims)


@pure
def _mean(a: Array, axis: Axis, dtype: Any, keepdims: bool) -> Array:
    axes = axes_of(a, axis)
    dtype = inexact(a.dtype) if dtype is None else np.dtype(dtype)
    total = Sum(axes, keepdims)(cast(a, np.float32 if dtype.char == "e" else dtype))
    return cast(total / math.prod([a.shape[axis] for axis in axes]), dtype)


@implements(np.var)
def var(
    a: Array, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Array:
    axes = axes_of(a, axis)
    deviations = squared_modulus(a - mean(a, axes, dtype, keepdims=True))
    count = math.prod(a.shape[axis] for axis in axes)
    return sum_(deviations, axes, dtype, keepdims=keepdims) / max(count - float(ddof), 0)


@implements(np.std)
def std(
    a: Array, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Array:
    return np.sqrt(var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


@implements(np.max, np.amax)
def max_(a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return Max(axes_of(a, axis), keepdims)(a)


@implements(np.min, np.amin)
def min_(a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return Min(axes_of(a, axis), keepdims)(a)


@implements(np.any)
def any_(a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return sum_(cast(a, bool), axis, keepdims=keepdims) > 0


@implements(np.all)
def all_(a: Array, axis: Axis = None, *, keepdims: bool = False) -> Array:
    return Prod(axes_of(a, axis), keepdims)(cast(a, bool))


@implements(np.argmax)
def argmax(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _position_of(Max, a, axis, keepdims)


@implements(np.argmin)
def argmin(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _position_of(Min, a, axis, keepdims)


def _position_of(extreme: type[Extreme], a: Array, axis: int | None, keepdims: bool) -> Array:
    axes = axes_of(a, axis)
    if axis is None:
        found = ArgExtreme(extreme, 0)(reshape(a, (a.size,)))
    else:
        found = ArgExtreme(extreme, axes[0])(a)
    return reshape(found, extreme(axes).kept(a.shape)) if keepdims else found


def squared_modulus(x: Array) -> Array:
    return np.real(x * np.conjugate(x)) if x.dtype.kind == "c" else np.square(x)


@implements(np.dot)
def dot(a: Array, b: Array) -> Array:
    a, b = as_array(a), as_array(b)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    if b.ndim <= 2:
        return matmul(a, b)
    front = move_axes(b, (b.ndim - 2,), 0)
    flat = matmul(a, reshape(front, (len(front), math.prod(front.shape[1:]))))
    return reshape(flat, a.shape[:-1] + front.shape[1:])


@implements(np.outer)
def outer(a: Array, b: Array) -> Array:
    a, b = as_array(a), as_array(b)
    return reshape(a, (a.size, 1)) * reshape(b, (1, b.size))


@implements(np.where)
def where(condition: Array, *branches: Array) -> Array:
    if not branches:
        return np.nonzero(concrete(condition))
    if len(branches) != 2:
        raise ValueError("either both or neither of x and y should be given")
    return elementwise.where(as_array(condition), *map(as_operand, branches))


@implements(np.clip)
def clip(
    a: Array,
    a_min: Array = None,
    a_max: Array = None,
    out: Array = None,
    *,
    min: Array = None,
    max: Array = None,
) -> Array:
    only_defaults(out=out)
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    a = as_array(a)
    raised = a.copy() if low is None else np.maximum(a, low)
    return raised if high is None else np.minimum(raised, high)


class _Part(NamedTuple):
    """The real or imaginary part of a complex array, which in NumPy is a view."""

    read: elementwise.Elementwise

    def __call__(self, z: Array) -> Array:
        return self.read(z)

    def write_back(self, source: Array, new: Array) -> Array:
        if self.read is elementwise.real:
            return new + 1j * elementwise.imag(source)
        return elementwise.real(source) + 1j * new


@implements(np.real)
def real(val: Array) -> Array:
    return view_of(val, _Part(elementwise.real)) if val.dtype.kind == "c" else val


@implements(np.imag)
def imag(val: Array) -> Array:
    return view_of(val, _Part(elementwise.imag)) if val.dtype.kind == "c" else np.zeros_like(val)


def power(base: Array, exponent: Array) -> Array:
    """``base ** exponent``, with the short cuts that NumPy takes too."""
    if type(exponent) in (int, float) and base.dtype.kind == "f":
        if exponent == 2:
            return elementwise.square(base)
        if exponent == 0.5:
            return elementwise.sqrt(base)
    return elementwise.power(base, exponent)

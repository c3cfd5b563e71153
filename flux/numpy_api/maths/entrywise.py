"""Functions of each entry or vector that are not one row of the table of ufuncs."""

import operator
from functools import partial

import numpy as np

from flux.core.operands import as_array, as_operand
from flux.dtypes import is_bfloat16, working_dtype
from flux.indexing.views import as_any_array
from flux.numpy_api.table import UFUNC_CALLS, implements, in_numpy
from flux.ops.elementwise import cast, conjugate, power
from flux.ops.maths.entrywise import Exponent, Round, Sinc
from flux.ops.maths.scipy_special import SLOPES, call_named
from flux.ops.products import matmul
from flux.ops.shapes import reshape
from flux.tree.leaves import Array


@implements(np.round, np.around)
def round_(a: Array, decimals: int = 0) -> Array:
    return Round(operator.index(decimals))(a)


@implements(np.sinc)
def sinc(x: Array) -> Array:
    """Accurate at and near zero, to every order."""
    return Sinc(0)(x)


@implements(np.angle)
def angle(z: Array, deg: bool = False) -> Array:
    """At zero, the gradient is zero."""
    radians = np.arctan2(z.imag, z.real) if z.dtype.kind == "c" else np.arctan2(0, z)
    return radians * (180 / np.pi) if deg else radians


@implements(np.real_if_close)
def real_if_close(a: Array, tol: float = 100) -> Array:
    """An imaginary part that is dropped gets no gradient."""
    if a.dtype.kind != "c":
        return as_any_array(a)
    bound = np.finfo(a.dtype).eps * tol if tol > 1 else tol
    return a.real if np.all(abs(a.imag) < bound) else a  # the dtype depends on the numbers


def _as_float(ufunc: np.ufunc, x: Array) -> Array:
    return cast(x, ufunc.resolve_dtypes((x.dtype, None, None))[0])


def frexp(x: Array) -> tuple[Array, Array]:
    """The mantissa's slope is that of a fixed exponent, also where the exponent steps."""
    x = _as_float(np.frexp, x)
    exponent = Exponent()(x)
    return np.ldexp(x, -exponent), exponent


def modf(x: Array) -> tuple[Array, Array]:
    """The fraction has slope 1, also at whole numbers."""
    x = _as_float(np.modf, x)
    return np.fmod(np.where(np.isinf(x), 0, x), 1), np.trunc(x)


def divmod_(x: Array, y: Array) -> tuple[Array, Array]:
    """The remainder's slopes are those of a fixed quotient, also where the quotient steps."""
    return np.floor_divide(x, y), np.remainder(x, y)


def float_power(x: Array, y: Array) -> Array:
    dtype = np.result_type(as_operand(x), as_operand(y))
    dtype = dtype if is_bfloat16(dtype) else np.promote_types(dtype, np.float64)
    return power(cast(as_array(x), dtype), cast(as_array(y), dtype))


def vecdot(a: Array, b: Array, axis: int = -1, keepdims: bool = False) -> Array:
    a, b = (np.moveaxis(as_array(x), axis, -1) for x in (a, b))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: the vectors have lengths {a.shape[-1]} and {b.shape[-1]}")
    terms = conjugate(cast(a, working_dtype(a.dtype))) * b
    total = np.sum(terms, -1, terms.dtype)
    return np.expand_dims(total, axis) if keepdims else total


def matvec(matrix: Array, vector: Array) -> Array:
    if np.ndim(matrix) < 2 or np.ndim(vector) < 1:
        shapes = f"{np.shape(matrix)} and {np.shape(vector)}"
        raise ValueError(f"Expected a matrix and a vector, but their shapes are {shapes}")
    column = matmul(matrix, reshape(vector, (*vector.shape, 1)))
    return reshape(column, column.shape[:-1])


def vecmat(vector: Array, matrix: Array) -> Array:
    return matvec(as_array(matrix).mT, conjugate(as_array(vector)))


UFUNC_CALLS.update({np.frexp: frexp, np.modf: modf, np.divmod: divmod_})
UFUNC_CALLS.update({np.float_power: float_power, np.vecdot: vecdot})
UFUNC_CALLS.update(zip(in_numpy("matvec", "vecmat"), (matvec, vecmat), strict=False))
UFUNC_CALLS.update({f"scipy.special.{name}": partial(call_named, name) for name in SLOPES})

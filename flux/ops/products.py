"""Matrix products."""

import math
from collections.abc import Sequence

import numpy as np

from flux.core.box import Box
from flux.core.operands import as_array
from flux.core.primitive import (
    NOTHING,
    Bilinear,
    DType,
    Operands,
    Primitive,
    Tangents,
    Typed,
    broadcast_shapes,
    total,
)
from flux.core.services import services
from flux.dtypes import SINGLE, is_half, wide_dtype, working_dtype
from flux.ops.elementwise import add, aligned, cast
from flux.ops.reductions import Sum
from flux.ops.shapes import Transpose, reshape
from flux.tree.leaves import Array, Shape

_LONG_PRODUCT = 2**23
"""Multiplications."""
_STREAMED_SIDE = 32
"""A matrix at least so long each way meets a vector faster in a product's kernel than in a sum."""
_LARGE, _WIDENED_AT_ONCE = 2**14, 2**19
"""Elements of half precision."""


class MatMul(Bilinear):
    """The product of stacks of matrices, both of one dtype and of two or more axes.

    In the place of float32, either may be of half precision. The result is float32 all the same.
    """

    def value(self, a: Array, b: Array) -> Array:
        return _of_halves(a, b) if is_half(a.dtype) or is_half(b.dtype) else np.matmul(a, b)

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        a, b = args
        stack = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return (*stack, a.shape[-2], b.shape[-1]), wide_dtype(a.dtype)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return self(g, _flipped(args[1])) if i == 0 else self(_flipped(args[0]), g)

    def decompose(self, a: Array, b: Array) -> Array:
        """Multiply and sum where a register tile would be mostly empty, or has no kernel."""
        (rows, inner), columns = a.shape[-2:], b.shape[-1]
        if is_half(a.dtype):  # a kernel reads halves only on the right, where a weight belongs
            if columns <= _STREAMED_SIDE < rows:
                return _flipped(self.decompose(_flipped(b), _flipped(a)))
            a = cast(a, SINGLE)
        if 1 not in (rows, inner, columns) or a.dtype not in (np.float32, np.float64):
            return _as_sum(a, b) if a.dtype.kind in "iu" else self(a, b)
        if rows == 1 and a.ndim > 2:  # one query, whose plan should last while its cache grows
            is_large = columns > 1 and inner > 1 and inner + columns > 2 * _STREAMED_SIDE
        else:
            is_large = inner >= _STREAMED_SIDE and rows * columns >= _STREAMED_SIDE
        if not is_large:
            return _as_sum(a, b)
        if rows == 1:
            return self(a, b)
        row = self(_flipped(cast(b, a.dtype)), _flipped(a))
        return reshape(row, (*row.shape[:-2], rows, 1))

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        a, b = args
        if not mapped[1] and b.ndim == 2:  # one large product serves every example
            return matmul(a, b)
        if not mapped[0] and a.ndim == 2 and b.ndim == 3:
            return _flipped(matmul(_flipped(b), _flipped(a)))
        return self(*aligned(args, mapped))


class Affine(Primitive):
    """``x @ weight + bias`` for two matrices and a vector of one dtype, as one entry on a tape."""

    def value(self, x: Array, weight: Array, bias: Array) -> Array:
        y = x @ weight
        y += bias
        return y

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return product.infer(*args[:2])[0], working_dtype(args[0].dtype)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return g if i == 2 else product.vjp(i, g, out, args)

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array:
        return total(t if i == 2 else product.jvp({i: t}, out, args) for i, t in tangents.items())

    def reads(self, i: int) -> int:
        return NOTHING if i == 2 else product.reads(i)

    def decompose(self, x: Array, weight: Array, bias: Array) -> Array:
        return cast(product.decompose(x, weight), working_dtype(x.dtype)) + bias

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        has_axis = any(mapped[:2])
        rows = product.batched(args[:2], mapped[:2], size) if has_axis else product(*args[:2])
        rows = cast(rows, working_dtype(args[0].dtype))
        return add.batched((rows, args[2]), (has_axis, mapped[2]), size)


product = MatMul()
affine = Affine()


def _of_halves(a: Array, b: Array) -> Array:
    """NumPy would widen a whole weight first, or else take its loops for float16."""
    if max(a.size, b.size) < _LARGE:
        return _widening(a, b)
    site = b.shape[-1] if b.ndim == 2 else None  # a layer's width, where other sizes may vary
    return services.native_call(_widening, (..., ...), (), site).value(a, b)


def _widening(a: Array, b: Array) -> Array:
    """Record the product, or with no compiler widen a few columns at a time."""
    if isinstance(a, Box):
        return product(a, b)
    a, width = a.astype(SINGLE, copy=False), max(_WIDENED_AT_ONCE * b.shape[-1] // (b.size or 1), 1)
    blocks = (
        b[..., j : j + width].astype(SINGLE, copy=False) for j in range(0, b.shape[-1] or 1, width)
    )
    return np.concatenate([a @ block for block in blocks], -1)


def _as_sum(a: Array, b: Array) -> Array:
    """Return a product as elementwise work, which fuses with what makes its operands."""
    inner, columns = b.shape[-2:]
    if inner == 1:
        return a * b
    terms = reshape(a, (*a.shape, 1)) * reshape(b, (*b.shape[:-2], 1, inner, columns))
    return Sum((terms.ndim - 2,))(terms)


def _flipped(x: Array) -> Array:
    if type(x) is np.ndarray:
        return x.mT
    return Transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))(x)


def matmul(a: Array, b: Array) -> Array:
    """``a @ b``, with NumPy's rules for vectors and stacks."""
    a, b = as_array(a), as_array(b)
    left, right = a.shape, b.shape
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(f"matmul: shapes {left} and {right} do not share their inner dimension")
    for x in (a, b):
        if hasattr(x, "sparse_product") and (result := x.sparse_product(a, b)) is not None:
            return cast(result, working_dtype(result.dtype))
    if a.dtype == b.dtype and not is_half(a.dtype):
        return _of_any_rank(a, b)
    dtype = working_dtype(np.promote_types(a.dtype, b.dtype))
    return cast(_of_any_rank(as_factor(a, dtype), as_factor(b, dtype)), dtype)


def is_long_product(x: Array, columns: int) -> bool:
    """Tell whether BLAS would use its threads, which then spin, and slow the next kernels."""
    return isinstance(x, np.ndarray | Box) and x.size * columns >= _LONG_PRODUCT


def as_factor(x: Array, dtype: DType) -> Array:
    """Cast an operand of a product that gives ``dtype``, but leave halves for it to widen."""
    dtype = wide_dtype(dtype)
    return x if wide_dtype(x.dtype) == dtype else cast(x, dtype)


def weighted(x: Array, weight: Array) -> Array:
    """``x @ weight``. With halves, NumPy would copy the weight, or else take its slow loops."""
    return matmul(x, weight) if is_half(weight.dtype) else x @ weight


def _of_any_rank(a: Array, b: Array) -> Array:
    left, right = a.shape, b.shape
    if len(left) == 2 == len(right):
        return product(a, b)
    if len(right) <= 2:  # one large product serves the whole stack
        a = reshape(a, (math.prod(left[:-1]), left[-1]))
        b = reshape(b, (right[0], math.prod(right[1:])))
        return reshape(product(a, b), left[:-1] + right[1:])
    if len(left) == 1:
        return reshape(product(reshape(a, (1, *left)), b), right[:-2] + right[-1:])
    return product(a, b)

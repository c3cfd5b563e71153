"""Diagonals and triangles."""

import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from flux.core.box import Box
from flux.core.spans import span_from
from flux.indexing.memory_order import cast_doubt
from flux.indexing.views import view_of
from flux.numpy_api.shapes import flat
from flux.numpy_api.table import implements
from flux.ops.elementwise import where
from flux.ops.shapes import Index, SetSlice, Slice, Unslice, cells_of, move_axes, reshape, whole
from flux.tree.leaves import Array, Shape


class Diagonal(NamedTuple):
    """A diagonal of two axes, as a new last axis: a strided slice, once the two are merged."""

    axes: Shape
    offset: int = 0
    writeable: bool = False

    def __call__(self, x: Array) -> Array:
        if not isinstance(x, Box):
            return x.diagonal(self.offset, *self.axes)
        matrices = move_axes(x, self.axes, x.ndim - 2)
        if x.ndim > 2:
            cast_doubt(x, "diagonal", None)
        return Slice(_place(matrices.shape, self.offset))(_merged(matrices))

    def write_back(self, source: Array, new: Array) -> Array:
        if not self.writeable:
            raise ValueError(
                "assignment destination is read-only: .copy() a diagonal first, or write to it "
                "with np.fill_diagonal"
            )
        matrices = move_axes(source, self.axes, source.ndim - 2)
        written = SetSlice(_place(matrices.shape, self.offset))(_merged(matrices), new)
        return np.moveaxis(reshape(written, matrices.shape), (-2, -1), self.axes)


def _merged(matrices: Array) -> Array:
    *stack, rows, columns = matrices.shape
    return reshape(matrices, (*stack, rows * columns))


def _place(shape: Shape, offset: int) -> Index:
    """Return where a diagonal lies in matrices of this shape, once each is flattened."""
    rows, columns = shape[-2:]
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(rows - row, columns - column), 0)
    return (*whole(shape[:-2]), span_from(row * columns + column, length, columns + 1))


def _diagonal(a: Array, offset: int, *axes: int) -> Diagonal:
    return Diagonal(normalize_axis_tuple(axes, a.ndim), operator.index(offset))


@implements(np.diagonal)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A read-only view, which follows later writes to the array."""
    return view_of(a, _diagonal(a, offset, axis1, axis2))


@implements(np.trace)
def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return np.sum(_diagonal(a, offset, axis1, axis2)(a), -1, dtype)


@implements(np.diag)
def diag(v: Array, k: int = 0) -> Array:
    if v.ndim not in (1, 2):
        raise ValueError(f"np.diag needs a vector or a matrix, not an array of shape {v.shape}")
    return diagflat(v, k) if v.ndim == 1 else diagonal(v, k)


@implements(np.diagflat)
def diagflat(v: Array, k: int = 0) -> Array:
    k = operator.index(k)
    side = v.size + abs(k)
    square = (side, side)
    return reshape(Unslice((side * side,), (_place(square, k),))(flat(v)), square)


@implements(np.tril)
def tril(m: Array, k: int = 0) -> Array:
    return where(_lower(m, k), m, np.zeros((), m.dtype))


@implements(np.triu)
def triu(m: Array, k: int = 0) -> Array:
    return where(_lower(m, k - 1), np.zeros((), m.dtype), m)


def _lower(m: Array, k: int) -> Array:
    rows, columns = (m.shape * 2)[-2:]  # a vector stands for each row of a square
    row, column = cells_of(m, rows, columns)
    return column <= row + operator.index(k)

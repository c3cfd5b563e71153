"""The gradient of a look-up, kept as the rows that it touches."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flux.core.box import Box, create, is_traced
from flux.dtypes import kind_of
from flux.indexing.views import assign
from flux.ops.checks import INDEX
from flux.ops.elementwise import Cast, cast, where
from flux.ops.gathering import Rows, ScatterAdd, ScatterExtreme, gather
from flux.ops.reductions import Max
from flux.ops.rows import LastRepeat, SetRows, flat_index, in_order, is_sparse
from flux.ops.shapes import Iota, Transpose, reshape
from flux.tree.leaves import Array, Shape, device_name


class SparseGradient(NamedTuple):
    """Zeros, but for ``values`` at ``indices``, which address the first of its ``axes``.

    Of equal indices, the last has the sum of their rows, and the others have zeros. So the values
    have the norm of the whole, and no shape depends on how many repeats there are.
    """

    shape: Shape
    """With the axes in that order."""
    axes: Shape
    indices: tuple[Array, ...]
    last: Array
    """For each index, the position of the last that equals it."""
    values: Array

    @property
    def has_whole_rows(self) -> bool:
        return len(self.indices) == 1 and self.axes[0] == 0

    def rows_of(self, x: Array) -> Array:
        return gather(in_order(x, self.axes), *self.indices)

    def store(self, x: Array, rows: Array) -> None:
        """Write into ``x`` those of ``rows`` that go with the last of each index."""
        setting, rows = SetRows(self.axes), gather(cast(rows, x.dtype), self.last)
        if isinstance(x, Box) and x.trace_.is_lazy:
            assign(x, setting(x, rows, *self.indices))
        else:
            setting.in_place(x, rows, *self.indices)

    def spread(self, values: Array) -> Array:
        """Return the whole array, with ``values`` for its own. A plan need not store it."""
        if is_traced(values):
            turns = create(values, Iota(self.last.shape))
            marks = cast(where(self.last == turns, turns + 1, 0), np.int32)
            places = ScatterAdd(self.shape[: len(self.indices)])(marks, *self.indices)
            blank = np.zeros_like(values, shape=(1, *values.shape[1:]))
            whole = gather(np.concatenate([blank, values]), cast(places, INDEX))
        else:
            whole = ScatterAdd(self.shape)(values, *self.indices)
        return in_order(whole, Transpose(self.axes).inverse.axes)


def sparse_if_cheaper(g: Array | Rows, shape: Shape) -> Array | SparseGradient:
    """Merge the gradient of an array of ``shape``: a tape's ``Rows``, or a recorded scatter."""
    if isinstance(g, Rows):
        if is_sparse(shape, g.values.shape):
            return _merged(shape, *g)
        return ScatterAdd(shape)(g.values, *g.indices)
    return (isinstance(g, Box) and g.trace_.is_lazy and _found_in_graph(g)) or g


def nonzero_rows(g: Array) -> SparseGradient:
    """Return a NumPy array as the rows that are not all zero."""
    (index,) = g.any(axis=tuple(range(1, g.ndim))).nonzero()
    return SparseGradient(g.shape, tuple(range(g.ndim)), (index,), np.arange(len(index)), g[index])


def _found_in_graph(g: Box) -> SparseGradient | None:
    maker = g.trace_.maker_of(g)
    if not isinstance(maker, ScatterAdd | Transpose | Cast):
        return None
    first, *indices = g.trace_.operands_of(g)
    if isinstance(maker, ScatterAdd):
        is_flat = all(index.shape == first.shape[:1] for index in indices)
        is_worth_it = is_flat and kind_of(g.dtype) == "f" and is_sparse(g.shape, first.shape)
        return _merged(g.shape, indices, first) if is_worth_it else None
    if (inner := _found_in_graph(first)) is None:
        return None
    if isinstance(maker, Transpose):
        return inner._replace(axes=tuple(map(maker.axes.index, inner.axes)))
    return inner._replace(values=maker(inner.values))


def _merged(shape: Shape, indices: Array, rows: Array) -> SparseGradient:
    last = LastRepeat(math.prod(shape[: len(indices)]))(flat_index(indices, shape))
    add: Callable[..., Array] = (
        ScatterAdd(rows.shape) if device_name(rows) == "cpu" else _exact_sums
    )
    return SparseGradient(shape, tuple(range(len(shape))), tuple(indices), last, add(rows, last))


def _exact_sums(rows: Array, last: Array) -> Array:
    """A GPU's threads add in any order, which changes a sum of floats but not one of integers.

    So each term is two digits in fixed point, in units of the largest term of its sum.
    """
    integer = np.dtype(f"i{rows.itemsize}")
    peak = ScatterExtreme(rows.shape, Max)(np.abs(rows), last)
    unit = where(peak <= 0, 1, peak)
    terms = ScatterAdd(last.shape)(np.ones_like(last, np.int32), last)
    base = 2.0 ** (8 * rows.itemsize - 2) / cast(np.maximum(terms, 1), rows.dtype)
    base = reshape(base, (*last.shape, *(1,) * (rows.ndim - 1)))
    scaled = rows / gather(unit, last) * gather(base, last)
    high = np.rint(scaled)
    digits = high, np.rint((scaled - high) * gather(base, last))
    high, low = (cast(ScatterAdd(rows.shape)(cast(d, integer), last), rows.dtype) for d in digits)
    return (high + low / base) / base * unit

"""Primitives for changing a few rows of a large array, at a cost that ignores the rest."""

import math
from collections.abc import Sequence

import numpy as np

from flux.core.box import create
from flux.core.primitive import DType, Linear, Operands, Parametrised, Typed, all_mapped
from flux.core.sized import Sized
from flux.ops.checks import INDEX
from flux.ops.elementwise import Cast, cast
from flux.ops.gathering import ScatterExtreme, gather
from flux.ops.reductions import Max
from flux.ops.shapes import Iota, Transpose, broadcast, reshape
from flux.tree.leaves import Array, Shape

_FEWEST_ELEMENTS = 2**14
"""A pass over a smaller array takes less time than finding the repeats among some indices."""


class SetRows(Parametrised):
    """A copy of an array with ``rows`` stored at vectors of ``indices``, which come after them.

    The indices address the array's leading axes once these are put in the order ``axes``. Repeats
    must bring equal rows, so that threads may store them in any order. As the value of a write to
    the same array, it is done in place.
    """

    axes: Shape
    differentiable = False

    def value(self, x: Array, rows: Array, *indices: Array) -> Array:
        return self.in_place(np.array(x), rows, *indices)

    def in_place(self, x: Array, rows: Array, *indices: Array) -> Array:
        in_order(x, self.axes)[indices] = rows
        return x

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape, args[0].dtype


class SetDistinctRows(Linear, SetRows):
    """The same for indices that never repeat, which gives it a simple derivative."""

    differentiable = True
    indices_from = 2

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        if i:
            return gather(in_order(g, self.axes), *args[2:])
        return self(g, broadcast(create(g, Cast(g.dtype), 0), args[1].shape), *args[2:])

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        x, rows, *indices = all_mapped(args, mapped, size)
        examples = broadcast(create(x, Iota((size, 1))), indices[0].shape)
        flat = (reshape(a, (size * a.shape[1], *a.shape[2:])) for a in (rows, examples, *indices))
        return SetDistinctRows((0, *(axis + 1 for axis in self.axes)))(x, *flat)


class LastRepeat(Sized):
    """For each in a vector of indices below ``size``, the position of the last that equals it."""

    size: int
    sized = ("size",)
    differentiable = False

    def value(self, index: Array) -> Array:
        order = index.argsort(kind="stable")
        ordered, last = index[order], np.empty_like(order)
        last[order] = order[ordered.searchsorted(ordered, "right") - 1]
        return last

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape, INDEX

    def decompose(self, index: Array) -> Array:
        turns = cast(create(index, Iota(index.shape)), np.int32)
        return cast(gather(Claim((self.size,), Max)(turns, index), index), INDEX)


class Claim(ScatterExtreme):
    """A scatter of rising numbers whose other entries may hold anything, and so are not filled."""

    differentiable = False


def is_sparse(shape: Shape, rows: Shape) -> bool:
    """Tell whether ``rows`` are so small a part of an array that it pays to keep them apart."""
    return math.prod(shape) >= _FEWEST_ELEMENTS and 4 * math.prod(rows) <= math.prod(shape)


def in_order(x: Array, axes: Shape) -> Array:
    return x if axes == tuple(range(len(axes))) else Transpose(axes)(x)


def flat_index(indices: Sequence[Array], shape: Shape) -> Array:
    """Return the one index that counts through the leading axes of ``shape`` as these do."""
    flat = indices[0]
    for index, size in zip(indices[1:], shape[1:], strict=False):
        flat = flat * size + index
    return flat

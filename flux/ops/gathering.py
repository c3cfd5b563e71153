"""Gathers and scatters: reading and writing at positions held in arrays, all checked beforehand."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flux.core.box import create
from flux.core.primitive import (
    DType,
    Linear,
    Operands,
    Parametrised,
    Primitive,
    Typed,
    all_mapped,
    broadcast_shapes,
)
from flux.core.sized import Sized
from flux.dtypes import wide_dtype
from flux.ops.checks import INDEX
from flux.ops.elementwise import aligned, cast, times, where
from flux.ops.reductions import Extreme
from flux.ops.shapes import Iota, Shaped, broadcast, padded_examples, reshape
from flux.tree.leaves import Array, Shape

_MOST_FLATTENED = 2**21
"""Elements, each of which then needs an index of its own."""


class Rows(NamedTuple):
    """A gradient that is zero outside some rows. Many are merged into one array at the end."""

    indices: Operands
    values: Array


class Gather(Linear):
    """``table[i, j, ...]``: index arrays, which broadcast together, address the leading axes."""

    indices_from = 1

    def value(self, table: Array, *indices: Array) -> Array:
        return table[tuple(map(np.asarray, indices))]

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        table, *indices = args
        picked = broadcast_shapes(*(index.shape for index in indices))
        return picked + table.shape[len(indices) :], table.dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Rows:
        return Rows(args[1:], g)

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        table, *indices = args
        if not mapped[0]:
            return self(table, *aligned(indices, mapped[1:]))
        return self(table, *aligned([create(table, Iota((size,))), *indices], (True, *mapped[1:])))


class Regather(Gather):
    """A gather that each kernel makes anew, since its result would dwarf its table."""


class ScatterAdd(Linear, Shaped):
    """Zeros, with each row of the first operand added at its index: the adjoint of a gather."""

    indices_from = 1

    def value(self, rows: Array, *indices: Array) -> Array:
        total = np.zeros(self.shape, wide_dtype(rows.dtype))
        values = rows.astype(total.dtype, copy=False)
        if total.ndim > len(indices) and total.size <= rows.size <= _MOST_FLATTENED:
            # NumPy adds single elements four times as fast as rows, and in the same order.
            places = np.arange(total.size).reshape(total.shape)[indices]
            np.add.at(
                total.reshape(-1), places.ravel(), np.broadcast_to(values, places.shape).ravel()
            )
        else:
            np.add.at(total, indices, values)
        return total.astype(rows.dtype, copy=False)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return gather(g, *args[1:])

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        (rows,) = all_mapped(args[:1], mapped[:1], size)
        indices = aligned([create(rows, Iota((size,))), *args[1:]], (True, *mapped[1:]))
        return ScatterAdd((size, *self.shape))(rows, *indices)


class Put(Linear):
    """A copy of a vector with ``values`` stored at ``positions``. Of repeats, the last wins."""

    indices_from = 2

    def value(self, x: Array, values: Array, positions: Array) -> Array:
        result = x.copy()
        result[positions] = values
        return result

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape, args[0].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        x, _, positions = args
        if i == 0:
            return put(g, np.zeros((), g.dtype), positions)
        order = create(g, Iota(positions.shape))
        winners = (
            gather(put(np.zeros_like(order, shape=x.shape), order, positions), positions) == order
        )
        return where(winners, gather(g, positions), 0)

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        x, values, positions = all_mapped(args, mapped, size)
        positions = positions + create(x, Iota((size, 1))) * x.shape[1]
        values = broadcast(padded_examples(values, 1), positions.shape)
        return reshape(self(*(reshape(a, (a.size,)) for a in (x, values, positions))), x.shape)


class RowWise(Primitive):
    """A primitive that treats each row alone, so that ``vmap`` runs all examples' rows together."""

    __slots__ = ()

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[1].shape, args[0].dtype

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        stacks = all_mapped(args, mapped, size)
        rows = stacks[0].shape[1]
        result = self(*(reshape(a, (size * rows, *a.shape[2:])) for a in stacks))
        return reshape(result, (size, rows, *result.shape[1:]))


class Pick(Linear, RowWise):
    """From each row of a matrix, the entry that its label names."""

    indices_from = 1

    def value(self, x: Array, labels: Array) -> Array:
        return x[np.arange(len(x)), labels]

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return Place(args[0].shape[1])(g, args[1])

    def decompose(self, x: Array, labels: Array) -> Array:
        return gather(x, create(x, Iota(labels.shape)), labels)


class Place(Linear, RowWise, Sized):
    """Rows of zeros, each with one value at its label: the adjoint of ``Pick``.

    Unlike a scatter it is elementwise, so it fuses into the gradient of a softmax.
    """

    classes: int
    sized = ("classes",)
    indices_from = 1

    def value(self, values: Array, labels: Array) -> Array:
        rows = np.zeros((len(values), self.classes), values.dtype)
        rows[np.arange(len(values)), labels] = values
        return rows

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return (*args[0].shape, self.classes), args[0].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return pick(g, args[1])

    def decompose(self, values: Array, labels: Array) -> Array:
        column = (math.prod(labels.shape), 1)
        hits = create(values, Iota((self.classes,))) == reshape(labels, column)
        return where(hits, reshape(values, column), 0)


gather = Gather()
put = Put()
pick = Pick()


class ScatterExtreme(Shaped):
    """The greatest or least of the rows at each index. Ties share the gradient equally."""

    extreme: type[Extreme]

    def value(self, rows: Array, index: Array) -> Array:
        best = np.full(self.shape, self.extreme(()).start(rows.dtype), rows.dtype)
        with np.errstate(invalid="ignore"):  # NaN passes on quietly, as through np.max
            self.extreme.combine.like.at(best, index, rows)
        return best

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        rows, index = args
        winners = rows == gather(out, index)
        count = ScatterAdd(self.shape)(cast(winners, g.dtype), index)
        return where(winners, gather(g / count, index), 0)


class ScatterProd(Shaped):
    """The product of the rows at each index."""

    def value(self, rows: Array, index: Array) -> Array:
        product = np.ones(self.shape, rows.dtype)
        np.multiply.at(product, index, rows)
        return product

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        # Dividing the product by a row would fail at zero, so multiply the other rows.
        rows, index = args
        factors = np.concatenate([rows, np.ones_like(rows[:1])])
        before = _product_along(factors, Neighbours(later=False)(index))
        after = _product_along(factors, Neighbours(later=True)(index))
        return times(gather(g, index), before * after)


class Neighbours(Parametrised):
    """Links each of ``n`` indices to the nearest equal one, before it or ``later``.

    Where there is none the link is ``n``: an added last entry, which links to itself.
    """

    later: bool
    differentiable = False

    def value(self, index: Array) -> Array:
        order = np.argsort(index, kind="stable")[:: 1 if self.later else -1]
        sources, targets = order[:-1], order[1:]
        links = np.full(len(index) + 1, len(index), INDEX)
        links[sources] = np.where(index[sources] == index[targets], targets, len(index))
        return links

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return (args[0].shape[0] + 1,), INDEX


def _product_along(factors: Array, links: Array) -> Array:
    """For each row but the last, multiply all that its links lead to. Each round doubles reach."""
    count = len(factors) - 1
    if count < 1:
        return np.ones_like(factors[:0])
    product = gather(factors, links)
    for _ in range((count - 1).bit_length()):
        product, links = product * gather(product, links), gather(links, links)
    return product[:count]

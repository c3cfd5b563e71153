"""Triangular systems, and the LU factors that turn any square system into two of them.

NumPy has neither. Large matrices go to SciPy one by one. Small ones are halved recursively, a whole
stack at once, which serves a device's arrays too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flux.core.box import create
from flux.core.foreign import scipy_module
from flux.core.primitive import DType, Operands, Parametrised, Stackable, Typed, broadcast_shapes
from flux.ops.checks import INDEX
from flux.ops.elementwise import Cast, aligned, cast, conjugate
from flux.ops.linalg.factorisations import Factorisation
from flux.ops.shapes import Iota, broadcast, on_diagonal
from flux.tree.leaves import Array, Shape

_SMALL = 32
"""Rows."""


def _is_large(a: Array) -> bool:
    return isinstance(a, np.ndarray) and a.size > 0 and min(a.shape[-2:]) > _SMALL


def _by_scipy(f: Callable[..., Array], shape: Shape, *stacks: Array) -> Array:
    """Stack ``f(scipy.linalg, *matrices)``, each of which has this ``shape``."""
    linalg = scipy_module("linalg", f"flux.linalg with more than {_SMALL} rows")
    stack = broadcast_shapes(*(x.shape[:-2] for x in stacks))
    result = np.empty(stack + shape, stacks[0].dtype)
    for index in np.ndindex(stack) if result.size else ():
        result[index] = f(linalg, *(broadcast(x, stack + x.shape[-2:])[index] for x in stacks))
    return result


def triangle(x: Array, lower: bool, strict: bool = False) -> Array:
    return np.tril(x, -strict) if lower else np.triu(x, int(strict))


def rows_at(x: Array, order: Array) -> Array:
    """Reorder the rows of each matrix. The two stacks broadcast."""
    stack = broadcast_shapes(x.shape[:-2], order.shape[:-1])
    x, order = broadcast(x, stack + x.shape[-2:]), broadcast(order, stack + order.shape[-1:])
    return np.take_along_axis(x, order[..., None], -2)


class _System(Parametrised):
    """Its operands are stacks of matrices that broadcast, and the last is the right-hand side."""

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return broadcast_shapes(*(x.shape[:-2] for x in args)) + args[-1].shape[-2:], args[0].dtype

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        return self(*aligned(args, mapped))


class TriangularSolve(_System):
    """``x`` for which ``a @ x`` is ``b``, from one triangle of ``a``. A zero pivot gives inf."""

    lower: bool
    unit: bool = False
    """Whether the diagonal is taken to be ones, and is not read."""

    @np.errstate(all="ignore")
    def value(self, a: Array, b: Array) -> Array:
        if _is_large(a):
            return _by_scipy(self._by_blas, b.shape[-2:], a, b)
        stack = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return self._by_halves(a, broadcast(b, stack + b.shape[-2:]))

    def _by_blas(self, linalg: Any, a: Array, b: Array) -> Array:
        """BLAS reads by columns, and so would copy a matrix that lies by rows."""
        flips = a.flags.c_contiguous
        options = {"lower": self.lower != flips, "trans_a": flips, "diag": self.unit}
        return linalg.get_blas_funcs("trsm", [a])(1, a.T if flips else a, b, **options)

    def _by_halves(self, a: Array, b: Array) -> Array:
        if a.shape[-1] < 2:
            return b.copy() if self.unit or not a.shape[-1] else b / a
        half, step = a.shape[-1] // 2, 1 if self.lower else -1
        first, second = [slice(half), slice(half, None)][::step]
        known = self._by_halves(a[..., first, first], b[..., first, :])
        left = b[..., second, :] - a[..., second, first] @ known
        return np.concatenate([known, self._by_halves(a[..., second, second], left)][::step], -2)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        share = TriangularSolve(not self.lower, self.unit)(args[0].mT, g)
        return share if i == 1 else triangle(-share @ out.mT, self.lower, self.unit)


_lower, _upper = TriangularSolve(True, True), TriangularSolve(False, False)
_lower_flipped, _upper_flipped = TriangularSolve(False, True), TriangularSolve(True, False)
"""These take the transposed factors."""


class RowOrder(Stackable):
    """Where each of so many rows comes from, after LAPACK's swaps of ``i`` with ``pivots[i]``."""

    rows: int
    differentiable = False

    def value(self, pivots: Array) -> Array:
        places = create(pivots, Iota((self.rows,)))
        order = broadcast(places, (*pivots.shape[:-1], self.rows))
        for i in range(pivots.shape[-1]):
            other = pivots[..., i : i + 1]
            theirs = np.take_along_axis(order, other, -1)
            order = np.where(places == other, order[..., i : i + 1], order)
            order = np.where(places == i, theirs, order)
        return order

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return (*args[0].shape[:-1], self.rows), INDEX


class Positions(Cast):
    """A cast of floats that are known to be small whole numbers, which C may therefore make."""

    def expression(self, dtypes: tuple[DType, ...]) -> str | None:
        return "{0}"


def _swapped_back(x: Array, pivots: Array) -> Array:
    return rows_at(x, np.argsort(RowOrder(x.shape[-2])(pivots), -1, stable=True))


class LU(Factorisation):
    """LAPACK's ``getrf``: both triangles in one matrix, and the pivots. It never raises."""

    may_refuse = False

    def value(self, a: Array) -> Array:
        def packed(linalg: Any, a: Array) -> Array:
            lu, pivots, _ = linalg.get_lapack_funcs("getrf", [a])(a)
            return np.concatenate([lu.ravel(), pivots], dtype=a.dtype)

        return (
            _by_scipy(packed, (sum(self._sizes(a.shape)),), a) if _is_large(a) else super().value(a)
        )

    @np.errstate(all="ignore")
    def factorise(self, a: Array) -> Sequence[Array]:
        if not a.size:
            return a, np.zeros((*a.shape[:-2], min(a.shape[-2:])), a.dtype)
        lu, pivots, _ = _eliminated(a)
        return lu, cast(pivots, a.dtype)

    def shapes(self, rows: int, columns: int) -> Sequence[Shape]:
        return (rows, columns), (min(rows, columns),)

    def pull_back(self, a: Array, factors: Operands, grads: Operands) -> Array:
        (lu, pivots), g, n = factors, conjugate(grads[0]), min(a.shape[-2:])
        square, g_square, rest, axis = lu[..., :n, :n], g[..., :n, :n], [], -1
        if a.shape[-1] > n:  # the further columns of U are those of a, solved with L
            rest = [_lower_flipped(square.mT, g[..., n:])]
            g_square = g_square - np.tril(rest[0] @ lu[..., n:].mT, -1)
        elif a.shape[-2] > n:  # and likewise the further rows of L
            rest, axis = [_upper(square, g[..., n:, :].mT).mT], -2
            g_square = g_square - np.triu(lu[..., n:, :].mT @ rest[0])
        lower = np.where(on_diagonal(square, n), 1, np.tril(square, -1))
        inner = np.tril(lower.mT @ np.tril(g_square, -1), -1)
        inner = inner + np.triu(np.triu(g_square) @ np.triu(square).mT)
        share = _upper(square, _lower_flipped(square.mT, inner).mT).mT
        whole = np.concatenate([share, *rest], axis)
        return conjugate(_swapped_back(whole, Positions(INDEX)(np.real(pivots))))


def _eliminated(a: Array) -> tuple[Array, Array, Array]:
    """Return the factors, the pivots, and the order of rows that those come to."""
    rows, columns = a.shape[-2:]
    if rows == 1 or columns == 1:
        column, places = a[..., 0], create(a, Iota((rows,)))
        sizes = np.abs(column.real) + np.abs(column.imag) if a.dtype.kind == "c" else np.abs(column)
        pivot = np.argmax(sizes, -1, keepdims=True)
        order = np.where(places == 0, pivot, np.where(places == pivot, 0, places))
        a = np.take_along_axis(a, order[..., None], -2)
        head = a[..., :1, :]
        return (
            np.concatenate([head, a[..., 1:, :] / np.where(head == 0, 1, head)], -2),
            pivot,
            order,
        )
    half = min(rows, columns) // 2
    left, early, order = _eliminated(a[..., :half])
    right = np.take_along_axis(a[..., half:], order[..., None], -2)
    corner, below = left[..., :half, :], left[..., half:, :]
    beside = _lower.value(corner, right[..., :half, :])
    rest, late, reorder = _eliminated(right[..., half:, :] - below @ beside)
    below = np.take_along_axis(below, reorder[..., None], -2)
    halves = [np.concatenate(pair, -1) for pair in ([corner, beside], [below, rest])]
    orders = [order[..., :half], np.take_along_axis(order[..., half:], reorder, -1)]
    pivots = np.concatenate([early, late + half], -1)
    return np.concatenate(halves, -2), pivots, np.concatenate(orders, -1)


class LUSolve(_System):
    """LAPACK's ``getrs``. The operands are the factors, checked pivots as a column, and ``b``."""

    transposed: bool

    def value(self, lu: Array, pivots: Array, b: Array) -> Array:
        if _is_large(lu):
            return _by_scipy(self._by_lapack, b.shape[-2:], lu, pivots, b)
        if self.transposed:
            return _swapped_back(_lower_flipped(lu.mT, _upper_flipped(lu.mT, b)), pivots[..., 0])
        return _upper(lu, _lower(lu, rows_at(b, RowOrder(lu.shape[-1])(pivots[..., 0]))))

    def _by_lapack(self, linalg: Any, lu: Array, pivots: Array, b: Array) -> Array:
        factors = lu, pivots[:, 0].astype(np.int32)
        return linalg.lu_solve(factors, b, int(self.transposed), check_finite=False)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        lu, pivots, b = args
        if i == 2:
            return LUSolve(not self.transposed)(lu, pivots, g)
        given, solved = (b, LUSolve(False)(lu, pivots, g)) if self.transposed else (g, out)
        middle = _upper_flipped(lu.mT, given)
        below = _lower_flipped(lu.mT, middle) @ (np.triu(lu) @ solved).mT
        return -np.triu(middle @ solved.mT) - np.tril(below, -1)

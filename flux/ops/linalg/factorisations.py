"""Cholesky and QR, and what all factorisations share: triangles, refusals, several results."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from flux.core.primitive import DType, Operands, Stackable, Typed
from flux.core.spans import span
from flux.errors import LostGradientError
from flux.ops.checks import Require
from flux.ops.elementwise import conjugate, copy
from flux.ops.shapes import Slice, along, cells_of, on_diagonal, reshape
from flux.tree.leaves import Array, Shape

LAST_TWO = (-2, -1)
EPS = float(np.finfo(float).eps)
"""Of float64, in which LAPACK works."""


def real_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def adjoint(x: Array) -> Array:
    return conjugate(x.mT)


def skew(x: Array) -> Array:
    return (x - adjoint(x)) / 2


def diagonal_matrix(entries: Array) -> Array:
    return np.where(on_diagonal(entries, entries.shape[-1]), entries[..., None], 0)


def lower_half(x: Array) -> Array:
    """Keep what lies below the diagonal, and half of the diagonal."""
    row, column = cells_of(x, *x.shape[-2:])
    return np.where(row > column, x, np.where(row == column, x / 2, 0))


def mirrored(x: Array) -> Array:
    """Return the Hermitian matrix that the lower triangle of ``x`` stands for."""
    half = lower_half(x)
    return half + adjoint(half)


def folded(g: Array, upper: bool) -> Array:
    """Move the gradient of a Hermitian matrix to the one triangle that was read."""
    both = g + adjoint(g)
    return lower_half(both.mT).mT if upper else lower_half(both)


def largest(x: Array) -> Array:
    """Return each matrix's greatest modulus, shaped to broadcast against it."""
    return np.max(np.abs(x), LAST_TWO, keepdims=True)


class Factorisation(Stackable):
    """Several factors of each matrix, laid end to end, since a primitive has one result."""

    may_refuse = True

    def factorise(self, a: Array) -> Sequence[Array]:
        raise NotImplementedError

    def shapes(self, rows: int, columns: int) -> Sequence[Shape]:
        raise NotImplementedError

    def pull_back(self, a: Array, factors: Operands, grads: Operands) -> Array:
        """Return the gradient of ``a``. Here none is conjugated, so formulas read as in print."""
        raise NotImplementedError

    def value(self, a: Array) -> Array:
        pairs = zip(self.factorise(a), self._sizes(a.shape), strict=True)
        rows = [factor.reshape(*a.shape[:-2], size) for factor, size in pairs]
        return np.concatenate(rows, -1, dtype=self.dtype_for(a.dtype))

    def dtype_for(self, dtype: DType) -> DType:
        return dtype

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        (a,) = args
        return (*a.shape[:-2], sum(self._sizes(a.shape))), self.dtype_for(a.dtype)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        (a,) = args
        if 0 in a.shape:
            return None
        factors, grads = self._unpacked(out, a.shape), self._unpacked(conjugate(g), a.shape)
        return conjugate(self.pull_back(a, factors, grads))

    def factors(self, a: Array) -> list[Array]:
        # Copies have the memory order of NumPy's own results, on which later views depend.
        return [copy(factor) for factor in self._unpacked(self(a), a.shape)]

    def _sizes(self, shape: Shape) -> list[int]:
        return [math.prod(part) for part in self.shapes(*shape[-2:])]

    def _unpacked(self, packed: Array, shape: Shape) -> list[Array]:
        stack, edges = shape[:-2], [0, *accumulate(self._sizes(shape))]
        places = (along(packed.shape, len(stack), own) for own in map(span, edges, edges[1:]))
        pairs = zip(places, self.shapes(*shape[-2:]), strict=True)
        return [reshape(Slice(place)(packed), stack + part) for place, part in pairs]


class Refusal(NamedTuple):
    """Raises if its operand is true anywhere: a gradient has reached what has no derivative."""

    subject: str
    advice: str

    def __call__(self, is_reached: Array) -> None:
        message = (
            f"flux cannot differentiate {self.subject}. {self.advice}, or give the function "
            "a derivative with flux.custom_gradient."
        )
        Require(LostGradientError, message)(~is_reached)

    def unless_negligible(self, part: Array, scale: Array) -> None:
        """Refuse a ``part`` of a gradient that is too large to be rounding error in ``scale``."""
        self(np.abs(part) > float(np.finfo(part.dtype).eps) ** (1 / 3) * scale)


_ARBITRARY_COLUMNS = Refusal(
    "the extra vectors of a full SVD or complete QR, of which only the span is defined",
    'Pass full_matrices=False or mode="reduced", use only their projector',
)


def out_of_span(basis: Array, g: Array, rank: int) -> Array:
    """Return the part of ``g`` that tilts the first ``rank`` columns out of their span.

    Any further columns complete the orthonormal ``basis``, and so must tilt with them.
    """
    q, g_q = basis[..., :rank], g[..., :rank]
    tilt = g_q - q @ (adjoint(q) @ g_q)
    if basis.shape[-1] == rank:
        return tilt
    rest, g_rest = basis[..., rank:], g[..., rank:]
    return tilt - rest @ (adjoint(g_rest) @ q)


def refuse_extra_columns(basis: Array, g: Array, rank: int) -> None:
    """Raise if ``g`` turns the columns after the first ``rank`` among themselves."""
    if basis.shape[-1] > rank:
        turn = skew(adjoint(basis[..., rank:]) @ g[..., rank:])
        _ARBITRARY_COLUMNS.unless_negligible(turn, largest(g))


_DEFICIENT = Refusal(
    "qr of a matrix whose leading columns do not have full rank", "Drop the dependent columns"
)


def _over_adjoint(x: Array, r: Array) -> Array:
    """Return ``x @ inv(adjoint(r))``."""
    return adjoint(np.linalg.solve(r, adjoint(x)))


class Cholesky(Stackable):
    upper: bool
    is_check = True

    def value(self, a: Array) -> Array:
        return np.linalg.cholesky(a, upper=self.upper)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        r, g_r = (out, conjugate(g)) if self.upper else (adjoint(out), g.mT)
        inner = lower_half(r @ adjoint(np.triu(g_r)))
        return conjugate(folded(np.linalg.solve(r, _over_adjoint(inner, r)), self.upper))


class QR(Factorisation):
    complete: bool

    def factorise(self, a: Array) -> Sequence[Array]:
        return np.linalg.qr(a, "complete" if self.complete else "reduced")

    def shapes(self, rows: int, columns: int) -> Sequence[Shape]:
        inner = rows if self.complete else min(rows, columns)
        return (rows, inner), (inner, columns)

    def pull_back(self, a: Array, factors: Operands, grads: Operands) -> Array:
        (q, r), (g_q, g_r) = factors, grads
        rows, columns = a.shape[-2:]
        if rows >= columns:
            return _pull_back_tall(q, r[..., :columns, :], g_q, g_r[..., :columns, :])
        # The leading square settles q, and the rest of r is the rest of a in that basis.
        g_q = g_q + a[..., rows:] @ adjoint(g_r[..., rows:])
        square = _pull_back_tall(q, r[..., :rows], g_q, g_r[..., :rows])
        return np.concatenate([square, q @ g_r[..., rows:]], -1)


def _pull_back_tall(basis: Array, r: Array, g_basis: Array, g_r: Array) -> Array:
    rank = r.shape[-1]
    refuse_extra_columns(basis, g_basis, rank)
    sizes, is_used = np.abs(r), (largest(g_basis) != 0) | (largest(g_r) != 0)
    noise = 4 * float(np.finfo(r.dtype).eps) * np.sum(sizes, -2, keepdims=True)
    _DEFICIENT(on_diagonal(r, rank) & (sizes <= noise) & is_used)
    q = basis[..., :rank]
    within = adjoint(q) @ g_basis[..., :rank]
    total = q @ (within + mirrored(r @ adjoint(np.triu(g_r)) - adjoint(within)))
    if basis.shape[-2] > rank:
        total = total + out_of_span(basis, g_basis, rank)
    return _over_adjoint(total, r)

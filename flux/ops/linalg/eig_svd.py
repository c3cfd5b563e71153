"""Eigenvalues and singular values, with their vectors.

Where values repeat, and in the phase of a complex vector, LAPACK makes an arbitrary choice. The
rules hold that choice still, and refuse a gradient which shows that the loss depends on it.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from flux.core.primitive import DType, Operands, Stackable, Typed
from flux.core.sizes import most
from flux.core.spans import Span, span
from flux.ops.elementwise import conjugate, real, stop_gradient
from flux.ops.linalg.factorisations import (
    EPS,
    Factorisation,
    Refusal,
    adjoint,
    diagonal_matrix,
    folded,
    largest,
    out_of_span,
    real_dtype,
    refuse_extra_columns,
    skew,
)
from flux.ops.linalg.spectral import Spectral
from flux.ops.shapes import counted
from flux.tree.leaves import Array, Shape

_ARBITRARY_VECTORS = Refusal(
    "eigenvectors or singular vectors that are not unique: their values repeat or vanish, or the "
    "loss depends on their complex phase",
    "Make the loss independent of that choice, separate the values",
)

_MATRIX_FUNCTION = Refusal(
    "a matrix function such as v * f(w) @ v.T, nor take a second derivative of eigenvalues, "
    "singular values or their vectors, where the values repeat or singular values vanish",
    "Separate the values, use matrix products, solve, slogdet or cholesky, ask for no vectors that "
    "the loss does not need",
)
_DEFECTIVE = Refusal(
    "eig or eigvals of a matrix that is defective, or nearly so: its eigenvectors are dependent",
    "Separate the eigenvalues, use trace, det or matrix products",
)

Turn = tuple[Array, Callable[[Array], Array]]
"""How a gradient turns each pair of vectors, and the map from the values to the pairs' gaps."""


def _is_tied(gaps: Array, values: Array) -> Array:
    # LAPACK works in float64, so a narrower dtype adds only the rounding of input and output.
    noise = most(4 * float(np.finfo(values.dtype).eps), 8 * values.shape[-1] * EPS)
    return np.abs(gaps) <= noise * largest(values[..., None])


def _differences(values: Array) -> Array:
    return values[..., None, :] - values[..., None]


def _refuse_defective(v: Array) -> None:
    sizes = np.linalg.svdvals(stop_gradient(v))
    _DEFECTIVE(sizes < float(np.finfo(v.dtype).eps) ** (2 / 3))


class _WithVectors(Factorisation, Spectral):
    values: ClassVar[int] = 0
    """Which of the factors they are."""

    def shapes(self, rows: int, columns: int) -> Sequence[Shape]:
        return (rows,), (rows, rows)

    def turns(self, factors: Operands, grads: Operands) -> list[Turn]:
        raise NotImplementedError

    def over_gaps(self, factors: Operands, grads: Operands) -> list[Array]:
        """Divide each turn by its gap. Where there is none, the turn must vanish too."""
        values, scale, quotients = factors[self.values], self._scale(grads), []
        for turn, gaps_of in self.turns(factors, grads):
            gaps = gaps_of(values)
            is_tied = _is_tied(gaps, values)
            _ARBITRARY_VECTORS.unless_negligible(np.where(is_tied, turn, 0), scale)
            quotients.append(np.where(is_tied, 0, turn / np.where(is_tied, 1, gaps)))
        return quotients

    def values_at(self, shape: Shape) -> Span:
        sizes = self._sizes(shape)
        return span(sum(sizes[: self.values]), sum(sizes[: self.values + 1]))

    def refuse_matrix_function(self, shape: Shape, out: Array, probe: Array, pull: Array) -> None:
        factors, grads = (self._unpacked(stop_gradient(x), shape) for x in (out, probe))
        values, eps = factors[self.values], float(np.finfo(out.dtype).eps)
        # Over a gap that is barely there, the differences of f would be rounding error.
        near = max(64 * eps, 1e-11) * np.abs(values[..., None, :])
        for turn, gaps_of in self.turns(factors, grads):
            is_tied = _is_tied(gaps_of(values), values) | (np.abs(gaps_of(values)) <= near)
            is_turned = np.abs(turn) > eps ** (2 / 3) * self._scale(grads)
            _MATRIX_FUNCTION(is_tied & is_turned & ~_is_tied(gaps_of(pull), pull))

    def _scale(self, grads: Operands) -> Array:
        return sum(largest(g) for i, g in enumerate(grads) if i != self.values)


class Eigh(_WithVectors):
    upper: bool

    def factorise(self, a: Array) -> Sequence[Array]:
        return np.linalg.eigh(a, "U" if self.upper else "L")

    def turns(self, factors: Operands, grads: Operands) -> list[Turn]:
        return [(skew(adjoint(factors[1]) @ grads[1]), _differences)]

    def pull_back(self, a: Array, factors: Operands, grads: Operands) -> Array:
        (_, v), (turn,) = factors, self.over_gaps(factors, grads)
        return folded(v @ (diagonal_matrix(real(grads[0])) + turn) @ adjoint(v), self.upper)


class Eigvalsh(Stackable, Spectral):
    upper: bool

    def value(self, a: Array) -> Array:
        return np.linalg.eigvalsh(a, "U" if self.upper else "L")

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape[:-1], real_dtype(args[0].dtype)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        _, v = Eigh(self.upper).factors(args[0])
        return conjugate(folded((v * g[..., None, :]) @ adjoint(v), self.upper))


class Eig(_WithVectors):
    """Complex even for a real matrix, so that its dtype does not depend on the numbers."""

    def factorise(self, a: Array) -> Sequence[Array]:
        return np.linalg.eig(a)

    def dtype_for(self, dtype: DType) -> DType:
        return np.promote_types(dtype, np.complex64)

    def turns(self, factors: Operands, grads: Operands) -> list[Turn]:
        (w, v), (_, g_v) = factors, grads
        # LAPACK scales each vector to unit length, and turns it until its largest entry is real.
        overlap = np.sum(conjugate(g_v) * v, -2, keepdims=True)
        is_pivot = counted(v, w.shape[-1])[:, None] == np.argmax(np.abs(real(v)), -2, keepdims=True)
        pivot = np.sum(np.where(is_pivot, real(v), 0), -2, keepdims=True)
        unscaled = g_v - v * real(overlap) + np.where(is_pivot, 1j * np.imag(overlap) / pivot, 0)
        return [(adjoint(v) @ unscaled, lambda w: conjugate(_differences(w)))]

    def pull_back(self, a: Array, factors: Operands, grads: Operands) -> Array:
        _refuse_defective(v := factors[1])
        (turn,) = self.over_gaps(factors, grads)
        return np.linalg.solve(adjoint(v), (diagonal_matrix(grads[0]) + turn) @ adjoint(v))


class EigInOrder(Eig):
    """In the order of ``eigvals``, which for a large matrix is not that of ``eig``."""

    def factorise(self, a: Array) -> Sequence[Array]:
        wanted, (w, v) = np.linalg.eigvals(a), np.linalg.eig(a)
        order, is_taken = np.empty(w.shape, int), np.zeros(w.shape, bool)
        for i in range(w.shape[-1]):
            order[..., i] = np.where(is_taken, np.inf, abs(w - wanted[..., i, None])).argmin(-1)
            np.put_along_axis(is_taken, order[..., i, None], True, -1)
        return wanted, np.take_along_axis(v, order[..., None, :], -1)


class Eigvals(Stackable, Spectral):
    def value(self, a: Array) -> Array:
        return np.linalg.eigvals(a).astype(Eig().dtype_for(a.dtype))

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape[:-1], Eig().dtype_for(args[0].dtype)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        _, v = EigInOrder().factors(args[0])
        _refuse_defective(v)
        return np.linalg.solve(v.mT, g[..., None] * v.mT)


class SVD(_WithVectors):
    values: ClassVar[int] = 1
    full: bool

    def factorise(self, a: Array) -> Sequence[Array]:
        return np.linalg.svd(a, self.full)

    def shapes(self, rows: int, columns: int) -> Sequence[Shape]:
        rank = min(rows, columns)
        left, right = (rows, columns) if self.full else (rank, rank)
        return (rows, left), (rank,), (right, columns)

    def turns(self, factors: Operands, grads: Operands) -> list[Turn]:
        (basis, s, vh), (g_basis, _, g_vh) = factors, grads
        rank = s.shape[-1]
        if vh.shape[-1] > rank:
            return self.turns(_transposed(*factors), _transposed(*grads))
        left = skew(adjoint(basis[..., :rank]) @ g_basis[..., :rank])
        right = skew(vh @ adjoint(g_vh))
        # Turning u and v against each other is well defined even where singular values repeat.
        turns: list[Turn] = [
            (left + right, _differences),
            (left - right, lambda s: s[..., None, :] + s[..., None]),
        ]
        if basis.shape[-2] > rank:
            turns.append((out_of_span(basis, g_basis, rank), lambda s: s[..., None, :]))
        return turns

    def pull_back(self, a: Array, factors: Operands, grads: Operands) -> Array:
        rows, rank = a.shape[-2:]
        if rows < rank:
            return self.pull_back(a.mT, _transposed(*factors), _transposed(*grads)).mT
        (basis, _, vh), (g_basis, g_s, _) = factors, grads
        refuse_extra_columns(basis, g_basis, rank)
        together, opposed, *tilt = self.over_gaps(factors, grads)
        return sum(tilt, basis[..., :rank] @ (diagonal_matrix(real(g_s)) + together + opposed)) @ vh


def _transposed(u: Array, s: Array, vh: Array) -> Operands:
    return vh.mT, s, u.mT


class SingularValues(Stackable, Spectral):
    value = staticmethod(np.linalg.svdvals)

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        shape = args[0].shape
        return (*shape[:-2], min(shape[-2:])), real_dtype(args[0].dtype)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        u, _, vh = SVD(full=False).factors(args[0])
        return conjugate((u * g[..., None, :]) @ vh)

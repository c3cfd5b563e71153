"""Eigenvalues and singular values, with their vectors.

Where values repeat, and in the phase of a complex vector, LAPACK makes an arbitrary choice. The
rules hold that choice still, and refuse a gradient which shows that the loss depends on it.
"""

from collections.abc import Sequence

import numpy as np

from flux.ops.elementwise import conjugate, real
from flux.ops.functions import implements
from flux.ops.library.matrices import (
    Factorisation,
    MatrixFunction,
    Refusal,
    adjoint,
    diagonal_matrix,
    folded,
    largest,
    matrices,
    out_of_span,
    real_dtype,
    skew,
)
from flux.ops.primitive import DType, Operands, Typed
from flux.tree.leaves import Array, Shape

EighResult = type(np.linalg.eigh(np.eye(1)))
EigResult = type(np.linalg.eig(np.eye(1)))
SVDResult = type(np.linalg.svd(np.eye(1)))

_EIG_MAY_BE_REAL = np.linalg.eigvals(np.eye(1)).dtype.kind == "f"

_ARBITRARY_VECTORS = Refusal(
    "eigenvectors or singular vectors that are not unique: their values repeat or vanish, or the "
    "loss depends on their complex phase",
    "Make the loss independent of that choice, separate the values",
)


_MATRIX_FUNCTION = Refusal(
    "a matrix function, computed from eigh, where its eigenvalues repeat",
    "Separate the eigenvalues, use a series or cholesky",
)


def _is_tied(gaps: Array, values: Array) -> Array:
    # LAPACK works in float64, so a narrower dtype adds only the rounding of input and output.
    noise = max(4 * np.finfo(values.dtype).eps, 8 * values.shape[-1] * np.finfo(float).eps)
    return np.abs(gaps) <= float(noise) * largest(values[..., None])


def _over_gaps(x: Array, gaps: Array, values: Array, scale: Array) -> Array:
    """Divide by the ``gaps`` among ``values``. Where there is none, ``x`` must vanish too."""
    is_tied = _is_tied(gaps, values)
    _ARBITRARY_VECTORS.unless_negligible(np.where(is_tied, x, 0), scale)
    return np.where(is_tied, 0, x / np.where(is_tied, 1, gaps))


def _differences(values: Array) -> Array:
    return values[..., None, :] - values[..., None]


class Eigh(Factorisation):
    upper: bool

    def factorise(self, a: Array) -> Sequence[Array]:
        return np.linalg.eigh(a, "U" if self.upper else "L")

    def shapes(self, rows: int, columns: int) -> Sequence[Shape]:
        return (rows,), (rows, rows)

    def pull_back(self, a: Array, factors: Operands, grads: Operands) -> Array:
        (w, v), (g_w, g_v) = factors, grads
        w, mixing, scale = real(w), adjoint(v) @ g_v, largest(g_v)
        turn = _over_gaps(skew(mixing), _differences(w), w, scale)
        # A loss that uses a repeated value and mixes its vectors has terms that no rule can see.
        is_pair = _is_tied(_differences(w), w) & ~np.eye(w.shape[-1], dtype=bool)
        _MATRIX_FUNCTION.unless_negligible(
            np.where(is_pair & (g_w[..., None] != 0), mixing, 0), scale
        )
        return folded(v @ (diagonal_matrix(real(g_w)) + turn) @ adjoint(v), self.upper)


class Eigvalsh(MatrixFunction):
    upper: bool

    def value(self, a: Array) -> Array:
        return np.linalg.eigvalsh(a, "U" if self.upper else "L")

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape[:-1], real_dtype(args[0].dtype)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        _, v = Eigh(self.upper).factors(args[0])
        return conjugate(folded((v * g[..., None, :]) @ adjoint(v), self.upper))


class Eig(Factorisation):
    """Complex even for a real matrix, so that its dtype does not depend on the numbers."""

    def factorise(self, a: Array) -> Sequence[Array]:
        return np.linalg.eig(a)

    def shapes(self, rows: int, columns: int) -> Sequence[Shape]:
        return (rows,), (rows, rows)

    def dtype_for(self, dtype: DType) -> DType:
        return np.promote_types(dtype, np.complex64)

    def pull_back(self, a: Array, factors: Operands, grads: Operands) -> Array:
        (w, v), (g_w, g_v) = factors, grads
        # LAPACK scales each vector to unit length, and turns it until its largest entry is real.
        overlap = np.sum(conjugate(g_v) * v, -2, keepdims=True)
        is_pivot = np.arange(w.shape[-1])[:, None] == np.argmax(np.abs(real(v)), -2, keepdims=True)
        pivot = np.sum(np.where(is_pivot, real(v), 0), -2, keepdims=True)
        unscaled = g_v - v * real(overlap) + np.where(is_pivot, 1j * np.imag(overlap) / pivot, 0)
        turn = _over_gaps(adjoint(v) @ unscaled, conjugate(_differences(w)), w, largest(g_v))
        return np.linalg.solve(adjoint(v), (diagonal_matrix(g_w) + turn) @ adjoint(v))


class EigInOrder(Eig):
    """In the order of ``eigvals``, which for a large matrix is not that of ``eig``."""

    def factorise(self, a: Array) -> Sequence[Array]:
        wanted, (w, v) = np.linalg.eigvals(a), np.linalg.eig(a)
        order, is_taken = np.empty(w.shape, int), np.zeros(w.shape, bool)
        for i in range(w.shape[-1]):
            order[..., i] = np.where(is_taken, np.inf, abs(w - wanted[..., i, None])).argmin(-1)
            np.put_along_axis(is_taken, order[..., i, None], True, -1)
        return wanted, np.take_along_axis(v, order[..., None, :], -1)


class Eigvals(MatrixFunction):
    def value(self, a: Array) -> Array:
        return np.linalg.eigvals(a).astype(Eig().dtype_for(a.dtype))

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape[:-1], Eig().dtype_for(args[0].dtype)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        _, v = EigInOrder().factors(args[0])
        return np.linalg.solve(v.mT, g[..., None] * v.mT)


class SVD(Factorisation):
    full: bool

    def factorise(self, a: Array) -> Sequence[Array]:
        return np.linalg.svd(a, self.full)

    def shapes(self, rows: int, columns: int) -> Sequence[Shape]:
        rank = min(rows, columns)
        left, right = (rows, columns) if self.full else (rank, rank)
        return (rows, left), (rank,), (right, columns)

    def pull_back(self, a: Array, factors: Operands, grads: Operands) -> Array:
        rows, rank = a.shape[-2:]
        if rows < rank:
            return self.pull_back(a.mT, _transposed(*factors), _transposed(*grads)).mT
        (basis, s, vh), (g_basis, g_s, g_vh) = factors, grads
        u, s = basis[..., :rank], real(s)
        scale = np.maximum(largest(g_basis), largest(g_vh))
        left, right = skew(adjoint(u) @ g_basis[..., :rank]), skew(vh @ adjoint(g_vh))
        # Turning u and v against each other is well defined even where singular values repeat.
        together = _over_gaps(left + right, _differences(s), s, scale)
        opposed = _over_gaps(left - right, s[..., None, :] + s[..., None], s, scale)
        total = u @ (diagonal_matrix(real(g_s)) + together + opposed)
        if rows > rank:
            total = total + _over_gaps(out_of_span(basis, g_basis, rank), s[..., None, :], s, scale)
        return total @ vh


def _transposed(u: Array, s: Array, vh: Array) -> Operands:
    return vh.mT, s, u.mT


class SingularValues(MatrixFunction):
    value = staticmethod(np.linalg.svdvals)

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        shape = args[0].shape
        return (*shape[:-2], min(shape[-2:])), real_dtype(args[0].dtype)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        u, _, vh = SVD(full=False).factors(args[0])
        return conjugate((u * g[..., None, :]) @ vh)


def _is_upper(triangle: str) -> bool:
    if triangle.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return triangle.upper() == "U"


@implements(np.linalg.eigh)
def eigh(a: Array, UPLO: str = "L") -> tuple[Array, Array]:
    """NumPy reads one triangle, so the gradient is zero in the other. Where eigenvalues repeat,
    their vectors are held still within their span. That is exact for a loss of the eigenvalues, or
    of that span. The gradient raises if the loss depends on the choice of those vectors or on a
    complex vector's phase, and for a matrix function such as ``v * f(w) @ v.T``. Where ``f`` is
    zero at the repeated value, that cannot be seen, and the terms between equal values are missed.
    """
    w, v = Eigh(_is_upper(UPLO)).factors(matrices(a, square=True))
    return EighResult(real(w), v)


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Array, UPLO: str = "L") -> Array:
    """NumPy reads one triangle, so the gradient is zero in the other. Where eigenvalues repeat,
    the gradient is exact for a loss that treats them alike, and otherwise a subgradient; second
    derivatives miss the terms between the equal values.
    """
    return Eigvalsh(_is_upper(UPLO))(matrices(a, square=True))


@implements(np.linalg.eig)
def eig(a: Array) -> tuple[Array, Array]:
    """The matrix must be diagonalisable. Repeated eigenvalues are treated as in ``eigh``, but
    a matrix function always misses the terms between them.
    For a real matrix the result's dtype depends on the numbers, so under ``vmap`` pass ``a + 0j``.
    """
    w, v = Eig().factors(matrices(a, square=True))
    return EigResult(real(w), real(v)) if _stays_real(a, w) else EigResult(w, v)


@implements(np.linalg.eigvals)
def eigvals(a: Array) -> Array:
    """The conditions of ``eig`` apply."""
    w = Eigvals()(matrices(a, square=True))
    return real(w) if _stays_real(a, w) else w


def _stays_real(a: Array, eigenvalues: Array) -> bool:
    return _EIG_MAY_BE_REAL and a.dtype.kind != "c" and not np.any(np.imag(eigenvalues))


@implements(np.linalg.svd)
def svd(
    a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Array:
    """Repeated or zero singular values are treated as repeated eigenvalues are in ``eigh``, and
    ``u @ vh`` is exact for any matrix of full rank; another matrix function misses the terms
    between equal values. A loss may depend on the span of the extra vectors of
    ``full_matrices=True``; if it depends on their choice, its gradient raises.
    """
    if hermitian:
        return _hermitian_svd(a) if compute_uv else np.abs(_by_size(eigvalsh(a))[0])
    if not compute_uv:
        return svdvals(a)
    u, s, vh = SVD(bool(full_matrices)).factors(matrices(a))
    return SVDResult(u, real(s), vh)


def _by_size(values: Array) -> tuple[Array, Array]:
    order = np.argsort(np.abs(values))[..., ::-1]
    return np.take_along_axis(values, order, -1), order


def _hermitian_svd(a: Array) -> tuple[Array, Array, Array]:
    w, v = eigh(a)
    w, order = _by_size(w)
    u = np.take_along_axis(v, order[..., None, :], -1)
    return SVDResult(u, np.abs(w), adjoint(np.where(w[..., None, :] < 0, -u, u)))


@implements(np.linalg.svdvals)
def svdvals(x: Array, /) -> Array:
    """Where singular values repeat, the gradient is exact for a loss that treats them alike, and
    otherwise, as at zero, a subgradient; second derivatives miss the terms between equal values.
    """
    return SingularValues()(matrices(x))

"""Cholesky and QR, eigenvalues and singular values."""

import functools

import numpy as np

from flux.core.operands import as_array
from flux.core.primitive import DType
from flux.numpy_api.reductions_and_products import numpy_inexact
from flux.numpy_api.table import Unsupported, implements
from flux.ops.elementwise import cast, real
from flux.ops.linalg.eig_svd import SVD, Eig, Eigh, Eigvals, Eigvalsh, SingularValues
from flux.ops.linalg.factorisations import QR, Cholesky, adjoint
from flux.tree.leaves import Array


def lapack_dtype(*arrays: Array) -> DType:
    """Return the dtype of what ``np.linalg`` makes of these arrays, or raise as it does."""
    for array in arrays:
        if numpy_inexact(array.dtype).char not in "fdFD":
            raise TypeError(f"array type {array.dtype} is unsupported in linalg")
    return functools.reduce(np.promote_types, (numpy_inexact(array.dtype) for array in arrays))


def matrices(a: Array, *, square: bool = False) -> Array:
    """Return ``a`` as a stack of real or complex matrices, or raise as NumPy does."""
    a = as_array(a)
    if a.ndim < 2:
        raise np.linalg.LinAlgError(
            f"{a.ndim}-dimensional array given. Array must be at least two-dimensional"
        )
    if square and a.shape[-2] != a.shape[-1]:
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    return cast(a, lapack_dtype(a))


QRResult = type(np.linalg.qr(np.eye(1)))
EighResult = type(np.linalg.eigh(np.eye(1)))
EigResult = type(np.linalg.eig(np.eye(1)))
SVDResult = type(np.linalg.svd(np.eye(1)))

_EIG_MAY_BE_REAL = np.linalg.eigvals(np.eye(1)).dtype.kind == "f"


@implements(np.linalg.cholesky)
def cholesky(a: Array, /, *, upper: bool = False) -> Array:
    """NumPy reads one triangle of the matrix, so the gradient is zero in the other."""
    return Cholesky(bool(upper))(matrices(a, square=True))


@implements(np.linalg.qr)
def qr(a: Array, mode: str = "reduced") -> Array:
    """The gradient raises unless the leading square or tall part has full rank. With
    ``mode="complete"``, a loss may depend on the span of the extra columns, not on their choice.
    """
    if mode not in ("reduced", "complete", "r"):
        raise Unsupported(f"with mode={mode!r}")
    q, r = QR(mode == "complete").factors(matrices(a))
    return r if mode == "r" else QRResult(q, r)


def _is_upper(triangle: str) -> bool:
    if triangle.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return triangle.upper() == "U"


@implements(np.linalg.eigh)
def eigh(a: Array, UPLO: str = "L") -> tuple[Array, Array]:
    """NumPy reads one triangle, so the gradient is zero in the other. Where eigenvalues repeat, a
    loss may use them, the span of their vectors, and any other vector. The gradient raises if the
    loss depends on the choice of those vectors or on a complex vector's phase, and for a matrix
    function such as ``v * f(w) @ v.T``, unless ``f`` is flat there.
    """
    w, v = Eigh(_is_upper(UPLO)).factors(matrices(a, square=True))
    return EighResult(real(w), v)


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Array, UPLO: str = "L") -> Array:
    """NumPy reads one triangle, so the gradient is zero in the other. A loss that tells repeated
    eigenvalues apart has a kink there, and gets a subgradient. A second derivative raises if the
    loss curves as they part.
    """
    return Eigvalsh(_is_upper(UPLO))(matrices(a, square=True))


@implements(np.linalg.eig)
def eig(a: Array) -> tuple[Array, Array]:
    """Repeated eigenvalues are treated as in ``eigh``. At a defective matrix the gradient raises.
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
    ``u @ vh`` differentiates at any matrix of full rank. A loss may depend on the span of the extra
    vectors of ``full_matrices=True``; if it depends on their choice, its gradient raises.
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
    """Repeated or zero singular values are treated as repeated eigenvalues are in ``eigvalsh``."""
    return SingularValues()(matrices(x))

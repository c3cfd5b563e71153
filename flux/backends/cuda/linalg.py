"""``np.linalg`` in CuPy. As in NumPy, the work is done in float64 whatever the dtype."""

from collections.abc import Callable, Sequence

import cupy
import numpy as np

from flux.core.primitive import Primitive
from flux.ops.linalg.eig_svd import SVD, Eig, Eigh, Eigvals, Eigvalsh, SingularValues
from flux.ops.linalg.factorisations import QR, Cholesky
from flux.ops.linalg.solvers import (
    Cofactors,
    Determinant,
    Inverse,
    LeastSquares,
    Pseudoinverse,
    SignAndLog,
    Solve,
    cutoff,
)
from flux.tree.leaves import Array


def version_of(primitive: Primitive) -> Callable[..., Array] | None:
    version = _in_double(primitive)
    if version is None:
        return None
    return lambda *args: version(*(a.astype(np.promote_types(a.dtype, "f8"), "C") for a in args))


def _in_double(primitive: Primitive) -> Callable[..., Array] | None:
    linalg = cupy.linalg
    match primitive:
        case Solve():
            return _solve
        case Inverse():
            return lambda a: _solve(a, cupy.eye(a.shape[-1], dtype=a.dtype))
        case Determinant():
            return _determinant
        case SignAndLog():
            return lambda a: cupy.stack([part.astype(a.dtype) for part in linalg.slogdet(a)], -1)
        case Cofactors():
            return _cofactors
        case Cholesky(upper=True):
            return lambda a: _adjoint(linalg.cholesky(_hermitian(a, upper=True)))
        case Cholesky():
            return lambda a: linalg.cholesky(_hermitian(a, upper=False))
        case QR():
            mode = "complete" if primitive.complete else "reduced"
            return lambda a: _packed(a, linalg.qr(a, mode))
        case Eigh():
            return lambda a: _packed(a, linalg.eigh(_hermitian(a, primitive.upper)))
        case Eigvalsh():
            return lambda a: linalg.eigvalsh(_hermitian(a, primitive.upper))
        case Eig():
            return lambda a: _packed(a, _eig(a))
        case Eigvals():
            return lambda a: _eig(a)[0]  # in the order that its gradient will find
        case SVD():
            return lambda a: _packed(a, linalg.svd(_finite(a), primitive.full))
        case SingularValues():
            return lambda a: linalg.svd(_finite(a), compute_uv=False)
        case Pseudoinverse():
            return lambda a: _pinv(a, primitive.rcond)
        case LeastSquares():
            return lambda a, b: cupy.matmul(_pinv(a, primitive.rcond), b)
    return None


def _pinv(a: Array, rcond: float | None) -> Array:
    return cupy.linalg.pinv(_finite(a), cutoff(rcond, a.shape))


def _adjoint(a: Array) -> Array:
    return a.swapaxes(-1, -2).conj()


def _hermitian(a: Array, upper: bool) -> Array:
    """Fill a matrix in from one triangle."""
    lower = _adjoint(a) if upper else a
    return cupy.tril(lower) + _adjoint(cupy.tril(lower, -1))


def _finite(a: Array) -> Array:
    if not cupy.isfinite(a).all():
        raise np.linalg.LinAlgError
    return a


def _packed(a: Array, factors: Sequence[Array]) -> Array:
    dtype = np.result_type(*(factor.dtype for factor in factors))
    rows = [f.astype(dtype).reshape(*a.shape[:-2], -1) for f in factors]
    return cupy.concatenate(rows, -1)


def _solve(a: Array, b: Array) -> Array:
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (cupy.broadcast_to(x, stack + x.shape[-2:]).copy() for x in (a, b))
    x = cupy.linalg.solve(a, b)
    # For a stack CuPy does not report a singular matrix, whose mark is a result that is not finite.
    if not cupy.isfinite(x).all() and (cupy.linalg.slogdet(a)[0] == 0).any():
        raise np.linalg.LinAlgError
    return x


def _determinant(a: Array) -> Array:
    sign, log = cupy.linalg.slogdet(a)
    return sign * cupy.exp(log)


def _cofactors(a: Array) -> Array:
    """By the SVD of rows of unit length, which serves singular matrices too."""
    lengths = cupy.sqrt(cupy.sum(cupy.absolute(a) ** 2, -1))
    u, s, vh = cupy.linalg.svd(a / cupy.where(lengths == 0, 1, lengths)[..., None], True)
    logs = _log_of_others(lengths)[..., None] + _log_of_others(s)[..., None, :]
    phase = _determinant(cupy.matmul(u, vh))[..., None, None]
    return phase * cupy.matmul(u * cupy.exp(logs), vh).conj()


def _log_of_others(factors: Array) -> Array:
    is_own = cupy.eye(factors.shape[-1], dtype=bool)
    return cupy.sum(cupy.where(is_own, 0, cupy.log(factors)[..., None, :]), -1)


def _eig(a: Array) -> tuple[Array, Array]:
    """Scale each vector as LAPACK does, which the gradient assumes: its largest entry is real."""
    values, vectors = (x.astype(np.complex128) for x in cupy.linalg.eig(_finite(a)))
    sizes = cupy.absolute(vectors)
    pivots = cupy.take_along_axis(vectors, cupy.argmax(sizes, -2)[..., None, :], -2)
    turn = cupy.where(pivots.imag == 0, 1, pivots.conj() / cupy.absolute(pivots))
    return values, vectors * turn / cupy.sqrt(cupy.sum(sizes**2, -2))[..., None, :]

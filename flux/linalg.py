"""The functions of ``scipy.linalg`` that NumPy lacks, with SciPy's signatures.

Each takes stacks of matrices too, and none overwrites its arguments.
"""

from typing import Any

import numpy as np

from flux.core.operands import as_array
from flux.errors import NeedsOneValue
from flux.numpy_api.linalg.factorisations import lapack_dtype, matrices
from flux.ops.checks import INDEX, CheckIndex, Require
from flux.ops.elementwise import cast, conjugate
from flux.ops.linalg.factorisations import adjoint
from flux.ops.linalg.matrix_functions import Expm, Sqrtm
from flux.ops.linalg.triangular import LU, LUSolve, Positions, TriangularSolve
from flux.tree.leaves import Array

__all__ = ["cho_factor", "cho_solve", "expm", "lu_factor", "lu_solve", "solve_triangular", "sqrtm"]

_TRANSPOSITIONS = {0: "N", 1: "T", 2: "C", "N": "N", "T": "T", "C": "C"}

_require_finite = Require(ValueError, "array must not contain infs or NaNs")
_require_regular = Require(np.linalg.LinAlgError, "Singular matrix: its diagonal has a zero.")
_require_real = Require(
    ValueError,
    "This real matrix has a complex square root, but inside vmap or a loop the numbers cannot "
    "decide a dtype. Pass a + 0j.",
)


def solve_triangular(
    a: Array,
    b: Array,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve ``a @ x = b``. One triangle of ``a`` is read, so the gradient is zero in the other."""
    (a, columns), how = _system(a, b, check_finite), _transposition(trans)
    if not unit_diagonal:
        _require_regular(np.linalg.diagonal(a) != 0)
    if how != "N":
        a, lower = adjoint(a) if how == "C" else a.mT, not lower
    return _shaped_as(b, TriangularSolve(bool(lower), bool(unit_diagonal))(a, columns))


def cho_factor(
    a: Array, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """Return the Cholesky factor of the one triangle that is read, and ``lower``."""
    return np.linalg.cholesky(_checked(a, check_finite), upper=not lower), lower


def cho_solve(
    c_and_lower: tuple[Array, bool], b: Array, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    """Solve ``a @ x = b``, given what ``cho_factor(a)`` returned."""
    factor, lower = c_and_lower
    factor, columns = _system(factor, b, check_finite)
    left, right = (factor, adjoint(factor)) if np.all(lower) else (adjoint(factor), factor)
    return _shaped_as(b, TriangularSolve(False)(right, TriangularSolve(True)(left, columns)))


def lu_factor(
    a: Array, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, Array]:
    """Return both triangular factors in one matrix, and the row that each row was swapped with."""
    lu, pivots = LU().factors(_checked(a, check_finite, square=False))
    return lu, Positions(np.dtype(np.int32))(np.real(pivots))


def lu_solve(
    lu_and_piv: tuple[Array, Array],
    b: Array,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve ``a @ x = b``, given what ``lu_factor(a)`` returned.

    A singular matrix raises, or without ``check_finite`` gives a result that is not finite.
    """
    (lu, pivots), how = lu_and_piv, _transposition(trans)
    (lu, columns), pivots = _system(lu, b, check_finite), as_array(pivots)
    if pivots.shape[-1:] != lu.shape[-1:] or pivots.dtype.kind not in "iu":
        raise ValueError(f"lu_solve needs an integer pivot for each row of lu, shaped {lu.shape}.")
    if check_finite:
        _require_regular(np.linalg.diagonal(lu) != 0)
    pivots = CheckIndex(lu.shape[-1])(cast(pivots, INDEX))[..., None]
    return _shaped_as(b, LUSolve(how != "N")(conjugate(lu) if how == "C" else lu, pivots, columns))


def expm(A: Array) -> Array:
    """Return the exponential of a square matrix."""
    return Expm()(_checked(np.reshape(A, (1, 1)) if np.shape(A) in ((), (1,)) else A, False))


def sqrtm(A: Array) -> Array:
    """Return the principal square root, which is real if that of every matrix is."""
    root = Sqrtm()(a := _checked(A, True))
    if a.dtype.kind == "c":
        return root
    is_real = np.all(np.imag(root) == 0)
    try:
        return np.real(root).copy() if is_real else root
    except NeedsOneValue:
        _require_real(is_real)
        return np.real(root).copy()


def _checked(a: Array, check_finite: bool, square: bool = True) -> Array:
    a = matrices(a, square=square)
    if check_finite:
        _require_finite(np.isfinite(a))
    return a


def _system(a: Array, b: Array, check_finite: bool) -> tuple[Array, Array]:
    """Return both as stacks of matrices of one dtype."""
    a, b = _checked(a, check_finite), as_array(b)
    columns = b[:, None] if b.ndim == 1 else b
    if columns.shape[-2:-1] != a.shape[-1:]:
        raise ValueError(f"shapes of a {a.shape} and b {b.shape} are incompatible")
    dtype = lapack_dtype(a, b)
    return cast(a, dtype), cast(_checked(columns, check_finite, square=False), dtype)


def _shaped_as(b: Array, x: Array) -> Array:
    return x[..., 0] if np.ndim(b) == 1 else x


def _transposition(trans: Any) -> str:
    if trans not in _TRANSPOSITIONS:
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}.")
    return _TRANSPOSITIONS[trans]

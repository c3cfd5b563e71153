"""``solve``: a linear system whose matrix is sparse, or is a function."""

from numbers import Real
from typing import Any

import numpy as np

from flux.core.foreign import is_sparse
from flux.core.operands import as_array
from flux.errors import ShapeError, require_count
from flux.loops.while_loop import called_for_all_laps
from flux.numpy_api.linalg.factorisations import lapack_dtype
from flux.numpy_api.sparse import as_sparse
from flux.ops.elementwise import cast
from flux.ops.linalg.sparse_factors import keep_with
from flux.ops.shapes import reshape
from flux.ops.sparse import SparseSolve
from flux.solvers.equations import Unknowns
from flux.solvers.implicit import solved
from flux.solvers.krylov import Krylov
from flux.tree.leaves import Array, Tree, device_name


def solve(
    A: Any,
    b: Tree,
    *,
    positive_definite: bool = False,
    rtol: float | None = None,
    max_steps: int = 10_000,
) -> Tree:
    """Return the ``x`` for which ``A @ x``, or for a linear function ``A(x)``, is ``b``.

    A sparse matrix, SciPy's or flux's, is factorised once for the solve and its gradient. A
    function may take a tree and close over models. It is solved by iteration, to a residual of
    ``rtol`` times ``b`` within ``max_steps``, and more quickly if it is symmetric and
    ``positive_definite``.
    """
    krylov = Krylov(
        bool(positive_definite), tolerance("rtol", rtol), require_count("max_steps", max_steps)
    )
    if is_sparse(A):
        return _with_sparse(A, as_array(b), krylov)
    if not callable(A):
        return np.linalg.solve(A, b)
    unknowns = Unknowns(b, "b", "A(x)")

    def product(x: Array) -> Array:
        return unknowns.vector(called_for_all_laps(A, unknowns.tree(x)))

    return unknowns.tree(solved(product, unknowns.start, krylov))


def _with_sparse(A: Any, b: Array, krylov: Krylov) -> Array:
    matrix = as_sparse(A)
    if b.ndim not in (1, 2) or matrix.shape != (b.shape[0],) * 2:
        raise ShapeError(
            f"solve needs a square matrix, and a vector or a matrix with as many rows, but got "
            f"shapes {matrix.shape} and {b.shape}."
        )
    dtype = lapack_dtype(matrix.values, b)
    if {matrix.device, device_name(b)} != {"cpu"}:  # SuperLU runs only on the host
        unknowns = Unknowns(cast(b, dtype), "b", "A @ x")
        x = solved(lambda x: unknowns.vector(matrix @ unknowns.tree(x)), unknowns.start, krylov)
        return unknowns.tree(x)
    columns = cast(b if b.ndim == 2 else reshape(b, (*b.shape, 1)), dtype)
    values = cast(matrix.values, dtype)
    x = SparseSolve(False)(values, columns, *matrix.indices())
    if isinstance(values, np.ndarray):
        keep_with(A, values)
    return reshape(x, b.shape)


def tolerance(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < 1):
        raise ValueError(f"{name} must be a number between 0 and 1, but is {value!r}.")
    return None if value is None else float(value)

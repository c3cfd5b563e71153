"""Linear systems, inverses, determinants, and powers and chains of matrices."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from flux.core.operands import as_array
from flux.errors import NeedsOneValue
from flux.numpy_api.linalg.factorisations import lapack_dtype, matrices
from flux.numpy_api.reductions_and_products import squared_modulus
from flux.numpy_api.table import Unsupported, implements
from flux.ops.elementwise import cast, real
from flux.ops.linalg import solvers
from flux.ops.linalg.factorisations import EPS, mirrored, real_dtype
from flux.ops.shapes import Slice, along, broadcast, move_axes, reshape
from flux.tree.leaves import Array, Shape

_NOT_GIVEN: Any = object()
SlogdetResult = type(np.linalg.slogdet(np.eye(1)))


@implements(np.linalg.solve)
def solve(a: Array, b: Array) -> Array:
    a, b = matrices(a, square=True), as_array(b)
    dtype = lapack_dtype(a, b)
    columns = reshape(b, (b.size, 1)) if b.ndim == 1 else b
    if columns.shape[-2:-1] != a.shape[-1:]:
        raise ValueError(f"solve: a matrix of shape {a.shape} does not fit b of shape {b.shape}")
    x = solvers.Solve()(cast(a, dtype), cast(columns, dtype))
    return reshape(x, x.shape[:-1]) if b.ndim == 1 else x


@implements(np.linalg.inv)
def inv(a: Array) -> Array:
    return solvers.Inverse()(matrices(a, square=True))


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Array, b: Array, axes: Sequence[int] | None = None) -> Array:
    a, b = as_array(a), as_array(b)
    if axes is not None:
        a = move_axes(a, tuple(axes), a.ndim - len(axes))
    shape = a.shape[b.ndim :]
    return reshape(solve(a.reshape(-1, math.prod(shape)), b.ravel()), shape)


@implements(np.linalg.tensorinv)
def tensorinv(a: Array, ind: int = 2) -> Array:
    if ind <= 0:
        raise ValueError("Invalid ind argument.")
    first, last = a.shape[:ind], a.shape[ind:]
    return reshape(inv(reshape(a, (math.prod(last), math.prod(first)))), last + first)


@implements(np.linalg.matrix_power)
def matrix_power(a: Array, n: int) -> Array:
    n = operator.index(n)
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    if n == 0:
        return broadcast(np.eye(a.shape[-1], dtype=a.dtype, like=a), a.shape).copy()
    squares = [inv(a) if n < 0 else a]
    while len(squares) < n.bit_length():
        squares.append(squares[-1] @ squares[-1])
    chosen = (square for bit, square in enumerate(squares) if abs(n) >> bit & 1)
    return functools.reduce(operator.matmul, chosen)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Array]) -> Array:
    chain = list(map(as_array, arrays))
    if len(chain) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(chain) == 2:
        return np.dot(*chain)
    first, *middle, last = chain
    chain = [np.atleast_2d(first), *middle, last[:, None] if last.ndim == 1 else last]
    if any(link.ndim != 2 for link in chain):
        raise np.linalg.LinAlgError("multi_dot needs matrices, or vectors at the two ends")
    splits = _cheapest_splits((len(chain[0]), *(link.shape[1] for link in chain)))

    def product(start: int, stop: int) -> Array:
        if stop == start + 1:
            return chain[start]
        split = splits[start, stop]
        return np.dot(product(start, split), product(split, stop))

    return reshape(product(0, len(chain)), first.shape[:-1] + last.shape[1:])


@functools.lru_cache(maxsize=256)
def _cheapest_splits(sizes: Shape) -> dict[tuple[int, int], int]:
    """For each run of matrices, find where its last product should split it."""
    count = len(sizes) - 1
    costs, splits = {(i, i + 1): 0 for i in range(count)}, {}
    for length in range(2, count + 1):
        for i, j in enumerate(range(length, count + 1)):
            costs[i, j], splits[i, j] = min(
                (costs[i, k] + costs[k, j] + sizes[i] * sizes[k] * sizes[j], k)
                for k in range(i + 1, j)
            )
    return splits


@implements(np.linalg.pinv)
def pinv(a: Array, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _NOT_GIVEN) -> Array:
    """The gradient holds the rank still. It raises if ``rcond`` cuts off singular values that
    are not negligible beside those that are kept.
    """
    a = matrices(a, square=hermitian)
    if rtol is not _NOT_GIVEN:
        if rcond is not None:
            raise ValueError("`rtol` and `rcond` can't be both set.")
        rcond = max(a.shape[-2:]) * np.finfo(a.dtype).eps if rtol is None else rtol
    if np.ndim(rcond):
        raise Unsupported("with a cut-off for each matrix")
    cutoff = 1e-15 if rcond is None else float(rcond)
    return solvers.Pseudoinverse(cutoff, bool(hermitian))(mirrored(a) if hermitian else a)


def _may_be_true(condition: Array) -> bool:
    try:
        return bool(condition)
    except NeedsOneValue:
        return True


@implements(np.linalg.lstsq)
def lstsq(a: Array, b: Array, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """The rank is treated as in ``pinv``. Under ``vmap`` a tall matrix has residuals whatever its
    rank, where NumPy gives none for a deficient one.
    """
    a, b = as_array(a), as_array(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(f"Incompatible dimensions: {a.shape} and {b.shape}")
    dtype, (rows, columns) = lapack_dtype(a, b), a.shape
    a, targets = cast(a, dtype), cast(b[:, None] if b.ndim == 1 else b, dtype)
    if rcond is not None:
        rcond = float(rcond) if 0 < rcond < 1 else EPS / 2  # as LAPACK does
    x, s = solvers.LeastSquares(rcond)(a, targets), np.linalg.svdvals(a)
    rank = np.sum(s > solvers.cutoff(rcond, a.shape) * s[:1], dtype=np.int32)
    if rows > columns and _may_be_true(rank == columns):
        residuals = np.sum(squared_modulus(targets - a @ x), 0)
    else:
        residuals = np.empty(0, real_dtype(dtype))
    return reshape(x, (columns, *b.shape[1:])), residuals, rank, s


@implements(np.linalg.det)
def det(a: Array) -> Array:
    """Derivatives of every order are right at a singular matrix too."""
    return solvers.Determinant()(matrices(a, square=True))


@implements(np.linalg.slogdet)
def slogdet(a: Array) -> tuple[Array, Array]:
    """At a singular matrix the logarithm is infinite, and its gradient is NaN if it is used."""
    both = solvers.SignAndLog()(matrices(a, square=True))
    sign, log = (Slice(along(both.shape, both.ndim - 1, i))(both) for i in range(2))
    return SlogdetResult(sign, real(log))

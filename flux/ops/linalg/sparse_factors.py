"""SuperLU's factors of the latest sparse matrices, which the adjoint solve then finds again.

They are looked up by a matrix's numbers, so they serve any trace and can never be stale. They
last only as long as the memory in which those numbers came.
"""

import weakref
from typing import Any

import numpy as np

from flux.core.foreign import scipy_module
from flux.tree.leaves import Array

_MOST_KEPT = 16
_MOST_ENTRIES = 2**24
"""Of all the factors that are kept beside the newest. Each takes about 12 bytes."""
_WORST_RESIDUAL = 1e-4
"""Relative to ``b``. Rounding gives a singular matrix factors too, but those solve nothing."""

_FOR_SYMMETRIC = {
    "permc_spec": "MMD_AT_PLUS_A",
    "diag_pivot_thresh": 0.1,
    "options": {"SymmetricMode": True},
    "panel_size": 4,  # a panel is as tall as the matrix, so a wider one leaves the cache
}

_SINGULAR = (
    "Singular matrix: this sparse system has no one solution in float64. If it comes from a grid, "
    "check that the boundary conditions fix the solution's level."
)


class _Factors:
    def __init__(self, entries: tuple[Array, ...], side: int) -> None:
        values, rows, columns = entries[0].copy(), *(x.astype(np.intc) for x in entries[1:])
        self.entries = values, rows, columns  # with indices as narrow as SuperLU's
        self.owners: list[weakref.ref[Array]] = []
        wide = values.astype(np.promote_types(values.dtype, np.float64), copy=False)
        sparse = scipy_module("sparse", "flux.solve")
        # The copy gives back the room of repeated entries, for the factors to use.
        self.matrix = sparse.csc_array((wide, (rows, columns)), (side, side)).copy()
        self.column_sizes, self.row_sizes = _sums_of_sizes(self.matrix)
        # A diagonal that dominates the columns needs no swaps of rows, which allows an order with
        # half the fill. One that dominates the rows does so in the transpose.
        bound = 2.00001 * np.abs(self.matrix.diagonal())[:, None]
        by_columns, by_rows = (np.all(bound >= x) for x in (self.column_sizes, self.row_sizes))
        is_symmetric = (by_columns or by_rows) and _has_symmetric_pattern(self.matrix)
        self.of_transpose = bool(is_symmetric and not by_columns)
        try:
            self.lu = scipy_module("sparse.linalg", "flux.solve").splu(
                self.matrix.T.tocsc() if self.of_transpose else self.matrix,
                **_FOR_SYMMETRIC if is_symmetric else {},
            )
        except RuntimeError as error:
            if "singular" in str(error):
                raise np.linalg.LinAlgError(_SINGULAR) from None
            raise

    def are_of(self, entries: tuple[Array, ...], side: int) -> bool:
        is_alike = self.matrix.shape[0] == side and self.entries[0].dtype == entries[0].dtype
        return is_alike and all(map(np.array_equal, self.entries, entries))

    @np.errstate(all="ignore")
    def solve(self, b: Array, transposed: bool) -> Array:
        x = self.lu.solve(
            b.astype(self.matrix.dtype), "N" if transposed == self.of_transpose else "T"
        )
        sizes = self.column_sizes if transposed else self.row_sizes
        missed = np.abs((self.matrix.T if transposed else self.matrix) @ x - b) / sizes
        if np.any(missed.max(0) > _WORST_RESIDUAL * (np.abs(b) / sizes).max(0)):
            raise np.linalg.LinAlgError(_SINGULAR)
        return x.astype(b.dtype)


def _sums_of_sizes(matrix: Any) -> list[Array]:
    sizes = abs(matrix)
    return [sizes.sum(axis)[:, None] for axis in (0, 1)]


def _has_symmetric_pattern(matrix: Any) -> bool:
    pattern = matrix.astype(bool)
    return not (pattern != pattern.T).nnz


_kept: list[_Factors] = []
"""The newest first."""
_copies: dict[int, Array] = {}


def solved(values: Array, rows: Array, columns: Array, b: Array, transposed: bool) -> Array:
    if not b.size or not np.isfinite(values).all():
        return np.full_like(b, np.nan)
    entries = values, rows, columns
    factors = next((each for each in [*_kept] if each.are_of(entries, len(b))), None)
    if factors is None:
        sizes = np.cumsum([each.lu.nnz for each in [*_kept]])
        del _kept[min(int(np.sum(sizes <= _MOST_ENTRIES)), _MOST_KEPT - 1) :]
        _kept.insert(0, factors := _Factors(entries, len(b)))
    owner = _owner_of(values)
    others = [ref for ref in factors.owners if ref() is not None and ref() is not owner]
    factors.owners = [*others, weakref.ref(owner, _drop_unowned)]
    return factors.solve(b, transposed)


def _owner_of(values: Array) -> Any:
    """A view is soon gone, so follow it to the array, or the storage of a plan, that it shows."""
    owner = link = values
    while (link := getattr(link, "base", None)) is not None:
        owner = link if type(link).__weakrefoffset__ else owner
    return owner


def _drop_unowned(_: Any) -> None:
    _kept[:] = [each for each in _kept if any(ref() is not None for ref in each.owners)]


def keep_with(matrix: Any, values: Array) -> None:
    """Let a matrix keep the copy of its values that was solved last, and so its factors."""
    if id(matrix) not in _copies:
        weakref.finalize(matrix, _copies.pop, id(matrix))
    _copies[id(matrix)] = values

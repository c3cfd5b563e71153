"""Products and solves with a sparse matrix, given as the values, rows and columns of its entries.

Each primitive takes those rows and columns as its last two operands, and all but ``HostProduct``
need them checked. Repeated entries add.
"""

from collections.abc import Sequence

import numpy as np

from flux.core.box import create
from flux.core.foreign import scipy_module
from flux.core.primitive import (
    OPERAND,
    DType,
    Operands,
    Parametrised,
    Primitive,
    Tangents,
    Typed,
    all_mapped,
    total,
)
from flux.core.sized import Sized
from flux.ops.checks import INDEX, CheckIndex
from flux.ops.elementwise import cast
from flux.ops.gathering import Regather, ScatterAdd
from flux.ops.linalg.sparse_factors import solved
from flux.ops.maths.sorting import SearchSorted
from flux.ops.reductions import Sum
from flux.ops.shapes import Iota, move_axes, reshape
from flux.tree.leaves import Array, Shape

_FEW_TERMS, _TERMS_AT_ONCE = 2**10, 2**16
"""Entries times dense columns."""
_TRANSPOSED = {"coo": "coo", "csr": "csc", "csc": "csr"}

gather = Regather()


class CheckEntry(CheckIndex):
    labels = True  # a negative index is a mistake, and must not count from the end

    def value(self, index: Array) -> Array:
        self.require(index := np.asarray(index))
        return index.astype(INDEX, copy=False)

    def require(self, index: Array) -> None:
        for extreme in (index.min(), index.max()) if index.size else ():
            if not 0 <= extreme < self.size:
                raise IndexError(
                    f"A sparse matrix has an entry at {extreme} on an axis of size {self.size}."
                )


class _Bilinear(Primitive):
    """It is linear in each of its first two operands."""

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array | None:
        return total(self(*args[:i], t, *args[i + 1 :]) for i, t in tangents.items())

    def reads(self, i: int) -> int:
        return OPERAND << 1 - i | -OPERAND << 2


class SparseProduct(_Bilinear, Sized):
    """``A @ x`` for the values of ``A``, which has ``height`` rows, and a matrix of that dtype."""

    height: int
    sized = ("height",)

    def value(self, values: Array, x: Array, rows: Array, columns: Array) -> Array:
        if values.size * x.shape[1] <= _FEW_TERMS:
            return self.decompose(values, x, rows, columns)
        sparse = scipy_module("sparse", "A sparse product")
        return sparse.coo_matrix((values, (rows, columns)), (self.height, len(x))) @ x

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return (self.height, args[1].shape[1]), args[1].dtype

    def decompose(self, values: Array, x: Array, rows: Array, columns: Array) -> Array:
        """These fuse into one kernel, so the terms are never stored."""
        terms = reshape(values, (*values.shape, 1)) * gather(x, columns)
        return ScatterAdd((self.height, x.shape[1]))(terms, rows)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        values, x, rows, columns = args
        if i == 0:
            return sampled_product(g, x, rows, columns)
        return SparseProduct(x.shape[0])(values, g, columns, rows)

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        if list(mapped) == [False, True, False, False]:
            return _side_by_side(self, args)
        operands = _block_diagonal(args, mapped, size, self.height, args[1].shape[-2])
        return _apart(SparseProduct(size * self.height)(*operands), size, self.height)


class HostProduct(SparseProduct):
    """The same from the arrays of one of SciPy's formats as they lie, for the CPU's own routine.

    So in ``"csr"`` the rows are given by where each starts, and in ``"csc"`` the columns are.
    """

    format: str
    decompose = None  # type: ignore[assignment]

    def value(self, values: Array, x: Array, rows: Array, columns: Array) -> Array:
        if self.format == "coo":
            for index, size in (rows, self.height), (columns, len(x)):
                CheckEntry(size).require(index)
            return SparseProduct(self.height).value(values, x, rows, columns)
        by_rows = self.format == "csr"
        indices, starts = (columns, rows) if by_rows else (rows, columns)
        CheckEntry(len(x) if by_rows else self.height).require(indices)
        CheckEntry(len(values) + 1).require(starts)
        matrix = getattr(scipy_module("sparse", "A sparse product"), f"{self.format}_array")
        return matrix((values, indices, starts), (self.height, len(x))) @ x

    def by_whole_rows(self, values: Array, x: Array, rows: Array, columns: Array) -> Array:
        """Apply it, after flattening ``x``, which copies it if its rows are not contiguous."""
        return self(values, reshape(reshape(x, (x.size,)), x.shape), rows, columns)

    def on_any_device(self, *args: Array) -> Array:
        return SparseProduct(self.height)(*args[:2], *self._places(*args))

    def _places(self, values: Array, x: Array, rows: Array, columns: Array) -> Operands:
        """Return the checked row and column of each entry."""

        def spelt_out(starts: Array) -> Array:
            entries = create(values, Iota(values.shape))
            return SearchSorted("right")(cast(starts, INDEX), entries) - 1

        return (
            CheckEntry(self.height)(spelt_out(rows) if self.format == "csr" else rows),
            CheckEntry(x.shape[-2])(spelt_out(columns) if self.format == "csc" else columns),
        )

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        values, x, rows, columns = args
        if i == 0:
            return sampled_product(g, x, *self._places(*args))
        transposed = HostProduct(x.shape[0], _TRANSPOSED[self.format])
        return transposed.by_whole_rows(values, g, columns, rows)

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        if list(mapped) == [False, True, False, False]:
            return _side_by_side(self, args)
        return SparseProduct(self.height).batched([*args[:2], *self._places(*args)], mapped, size)


class SampledProduct(_Bilinear):
    """``(a @ b.T)[rows, columns]``, without the rest of that product."""

    def value(self, a: Array, b: Array, rows: Array, columns: Array) -> Array:
        result, step = np.empty(rows.shape, a.dtype), _TERMS_AT_ONCE // (a.shape[1] or 1) or 1
        a, b = np.ascontiguousarray(a), np.ascontiguousarray(b)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            result[part] = np.einsum("ij,ij->i", a.take(rows[part], 0), b.take(columns[part], 0))
        return result

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[2].shape, args[0].dtype

    def decompose(self, a: Array, b: Array, rows: Array, columns: Array) -> Array:
        return reshape(Sum((1,))(gather(a, rows) * gather(b, columns)), rows.shape)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return SparseProduct(args[i].shape[0])(g, args[1 - i], args[2 + i], args[3 - i])

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        operands = _block_diagonal(args, mapped, size, args[0].shape[-2], args[1].shape[-2])
        return _apart(self(*operands), size, args[2].shape[-1])


sampled_product = SampledProduct()


class SparseSolve(Parametrised):
    """``x`` for which ``A @ x``, or if ``transposed`` ``A.T @ x``, is a matrix ``b``."""

    transposed: bool
    is_check = True

    def value(self, values: Array, b: Array, rows: Array, columns: Array) -> Array:
        return solved(values, rows, columns, b, self.transposed)

    def with_residuals(self, values: Array, *others: Array) -> Operands:
        """A tape would keep only a copy of constant values, and the factors go with these."""
        return self(values, *others), values

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[1].shape, args[1].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        values, _, *indices = args[:4]
        share = SparseSolve(not self.transposed)(values, g, *indices)
        return share if i == 1 else -sampled_product(share, out, *self._oriented(indices))

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array:
        values, b, *indices = args[:4]
        product, places = SparseProduct(b.shape[0]), self._oriented(indices)
        change = total(t if i else -product(t, out, *places) for i, t in tangents.items())
        return self(values, change, *indices)

    def _oriented(self, indices: Operands) -> Operands:
        return indices[::-1] if self.transposed else indices

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        if list(mapped) == [False, True, False, False]:
            return _side_by_side(self, args)
        side = args[1].shape[-2]
        return _apart(self(*_block_diagonal(args, mapped, size, side, side)), size, side)


def _side_by_side(primitive: Primitive, args: Operands) -> Array:
    """Apply one matrix to the columns of all examples."""
    values, x, *indices = args
    size, length, width = x.shape
    result = primitive(values, reshape(move_axes(x, (0,), 1), (length, size * width)), *indices)
    return move_axes(reshape(result, (result.shape[0], size, width)), (1,), 0)


def _block_diagonal(
    args: Operands, mapped: Sequence[bool], size: int, height: int, width: int
) -> list[Array]:
    """Return the operands for one matrix that has those of the examples along its diagonal."""
    *dense, rows, columns = all_mapped(args, mapped, size)
    examples = create(args[list(mapped).index(True)], Iota((size, 1)))
    stacks = *dense, rows + examples * height, columns + examples * width
    return [reshape(x, (size * x.shape[1], *x.shape[2:])) for x in stacks]


def _apart(x: Array, size: int, each: int) -> Array:
    return reshape(x, (size, each, *x.shape[1:]))

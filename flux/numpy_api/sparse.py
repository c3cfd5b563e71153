"""Sparse matrices, as the values, rows and columns of their entries."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flux.core.box import Box, fetched
from flux.core.foreign import is_sparse, scipy_module
from flux.core.operands import as_array, as_operand, unlabelled
from flux.core.primitive import DType
from flux.core.trace import is_exporting
from flux.dtypes import wide_dtype, working_dtype
from flux.errors import ShapeError
from flux.ops.elementwise import cast
from flux.ops.gathering import ScatterAdd, gather
from flux.ops.shapes import broadcast, move_axes, reshape
from flux.ops.sparse import CheckEntry, HostProduct, SparseProduct
from flux.tree.leaves import Array, Shape, device_name


class _Extent:
    """A shape that no walk enters, since a loop or a gradient would take it for data."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape


class Sparse:
    """What every sparse matrix of flux's can do."""

    values: Array
    rows: Array
    columns: Array
    extent: _Extent

    ndim = 2
    __array_ufunc__ = None  # so that NumPy's operators leave it to these

    @property
    def shape(self) -> Shape:
        return self.extent.shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype  # type: ignore[no-any-return]

    @property
    def device(self) -> str:
        return device_name(self.values)

    @property
    def T(self) -> "Sparse":
        """The transpose, which shares its arrays."""
        return SparseArray(self.values, self.columns, self.rows, _Extent(self.shape[::-1]))

    def transpose(self) -> "Sparse":
        """Return ``A.T``."""
        return self.T

    def with_values(self, values: Array) -> "SparseArray":
        """Return the matrix that has other values in the same places."""
        values = broadcast(as_array(values), self.rows.shape)
        return SparseArray(values, self.rows, self.columns, self.extent)

    def indices(self) -> tuple[Array, Array]:
        """Return the row and the column of each entry, checked against the shape."""
        return CheckEntry(self.shape[0])(self.rows), CheckEntry(self.shape[1])(self.columns)

    def toarray(self) -> Array:
        """Return it as a dense array."""
        return ScatterAdd(self.shape)(self.values, *self.indices())

    def tocsr(self) -> Any:
        """Return a copy as SciPy's ``csr_array``. Tracked values refuse to be copied so."""
        is_ours = isinstance(self.values, Box)
        entries = fetched(self.values.released("a SciPy matrix") if is_ours else self.values)
        places = fetched(self.rows), fetched(self.columns)
        return scipy_module("sparse", "tocsr").csr_array((entries, places), self.shape)

    def diagonal(self) -> Array:
        """Return the main diagonal as a dense vector."""
        rows, columns = self.indices()
        own = np.where(rows == columns, self.values, np.zeros((), self.dtype))
        return ScatterAdd(self.shape[:1])(own, rows)[: self.shape[1]]

    def sum(self, axis: int | None = None) -> Array:
        """Return the sum of all entries, or a dense vector of the sums along ``axis``."""
        if axis is None:
            return np.sum(self.values)
        kept, values = (1, 0)[axis], self.values * 1  # which counts booleans
        return ScatterAdd((self.shape[kept],))(values, self.indices()[kept])

    def multiply(self, other: Array) -> "SparseArray":
        """Return the elementwise product with a dense array that broadcasts to its shape."""
        if not np.ndim(other := as_operand(other)):
            return self.with_values(self.values * other)
        return self.with_values(self.values * gather(broadcast(other, self.shape), *self.indices()))

    def __getitem__(self, key: Any) -> "Sparse":
        rows, columns, *rest = (*key, slice(None)) if type(key) is tuple else (key, slice(None))
        arrays = [x for x in (rows, columns) if not isinstance(x, slice)]
        if rest[1:] or arrays[1:] or any(x is ... or np.ndim(x) != 1 for x in arrays):
            raise TypeError(
                "A sparse matrix takes slices, and for one of its axes a vector of indices or "
                "booleans, as in A[[i]] or A[rows][:, columns]. For entries, use A.values."
            )
        return _with_rows(_with_rows(self, rows).T, columns).T

    def __matmul__(self, other: Any) -> Array:
        if is_sparse(other):
            return _product(self, as_sparse(other))
        x = as_array(unlabelled(other))
        axis = max(x.ndim - 2, 0)
        self._require_inner(x.shape[axis : axis + 1], 1, (self.shape, x.shape))
        return move_axes(self._times(move_axes(x, (axis,), 0)), (0,), axis)

    def __rmatmul__(self, other: Any) -> Array:
        if is_sparse(other):
            return _product(as_sparse(other), self)
        x = as_array(unlabelled(other))
        self._require_inner(x.shape[-1:], 0, (x.shape, self.shape))
        return move_axes(self.T._times(move_axes(x, (x.ndim - 1,), 0)), (0,), x.ndim - 1)

    dot = __matmul__

    def _require_inner(self, inner: Shape, axis: int, shapes: tuple[Shape, Shape]) -> None:
        if inner != (self.shape[axis],):
            raise ValueError(
                f"matmul: shapes {shapes[0]} and {shapes[1]} do not share their inner dimension"
            )

    def _times(self, x: Array) -> Array:
        """Multiply along the first axis of ``x``."""
        dtype, rest = working_dtype(np.promote_types(self.dtype, x.dtype)), x.shape[1:]
        factors = self.values, reshape(x, (x.shape[0], math.prod(rest)))
        values, x = (cast(factor, wide_dtype(dtype)) for factor in factors)
        if is_exporting() or not self.device == device_name(x) == "cpu":
            product = SparseProduct(self.shape[0])(values, x, *self.indices())
        else:
            format, rows, columns = self._as_stored()
            product = HostProduct(self.shape[0], format).by_whole_rows(values, x, rows, columns)
        return cast(reshape(product, (self.shape[0], *rest)), dtype)

    def _as_stored(self) -> tuple[str, Array, Array]:
        return "coo", self.rows, self.columns

    def __mul__(self, other: Any) -> "SparseArray":
        """Only a number, since for an array SciPy's two kinds of matrix disagree."""
        return self.with_values(self.values * _scalar(other))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "SparseArray":
        return self.with_values(self.values / _scalar(other))

    def __neg__(self) -> "SparseArray":
        return self.with_values(-self.values)

    def __add__(self, other: Any) -> Any:
        if type(other) is int and other == 0:  # where Python's sum starts
            return self.with_values(self.values.copy())
        if not is_sparse(other):
            if np.ndim(other):
                return self.toarray() + other
            raise TypeError("Adding a number to a sparse matrix would fill it. Use .toarray().")
        if (other := as_sparse(other)).shape != self.shape:
            raise ShapeError(
                f"Sparse matrices of shapes {self.shape} and {other.shape} do not add."
            )
        pairs = (self.values, other.values), (self.rows, other.rows), (self.columns, other.columns)
        values, rows, columns = map(np.concatenate, pairs)
        return SparseArray(values, rows, columns, self.extent)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self.__add__(-other)

    def __rsub__(self, other: Any) -> Any:
        return (-self).__add__(other)

    def __repr__(self) -> str:
        return f"<sparse {self.dtype}{list(self.shape)} with {self.values.size} entries>"


@dataclass(eq=False, repr=False)
class SparseArray(Sparse):
    """A sparse matrix whose ``values`` may be tracked. ``flux.sparse`` makes one."""

    values: Array
    rows: Array
    columns: Array
    extent: _Extent


class _Compressed(Sparse):
    """SciPy's CSR or CSC matrix. Listing its entries takes longer than a product, so it waits."""

    def __init__(self, host: Any) -> None:
        self.host, self.extent = host, _Extent(host.shape)
        self.values = as_array(host.data[: host.nnz])

    @functools.cached_property
    def _entries(self) -> Any:
        return self.host.tocoo()

    rows = property(operator.attrgetter("_entries.row"))
    columns = property(operator.attrgetter("_entries.col"))

    @property
    def T(self) -> Sparse:
        return _Compressed(self.host.T)

    def _as_stored(self) -> tuple[str, Array, Array]:
        starts, indices = self.host.indptr, self.host.indices[: self.host.nnz]
        return ("csr", starts, indices) if self.host.format == "csr" else ("csc", indices, starts)


class MovedSparse(Sparse):
    """A SciPy matrix on a device. It is a leaf as that was, so its values are no parameters."""

    def __init__(self, host: Any, move: Callable[[Array], Array]) -> None:
        self.host, entries = host, as_sparse(host)
        arrays = entries.values, entries.rows, entries.columns
        self.values, self.rows, self.columns = map(move, arrays)
        self.extent = entries.extent

    def held_on(self) -> list[str]:
        return [self.device]


def sparse(values: Array, indices: tuple[Array, Array], shape: Shape) -> SparseArray:
    """Return the matrix that has ``values`` at ``indices``, a pair ``(rows, columns)``.

    Gradients reach ``values``, and repeated entries add up. The matrix has ``@``, ``.T``, sums
    and products with other matrices, and products with numbers. ``flux.solve`` takes it.
    """
    if len(indices) != 2 or np.ndim(shape) != 1 or len(shape) != 2 or min(shape) < 0:
        raise ShapeError(
            "sparse makes a matrix, as in sparse(values, (rows, columns), (height, width))."
        )
    values, rows, columns = map(as_array, (values, *indices))
    if rows.ndim != 1 or columns.shape != rows.shape or values.shape not in ((), rows.shape):
        raise ShapeError(
            f"sparse needs three vectors of one length, but the values have shape {values.shape}, "
            f"the rows {rows.shape} and the columns {columns.shape}."
        )
    if rows.size and not {rows.dtype.kind, columns.dtype.kind} <= {"i", "u"}:
        raise TypeError(f"sparse needs integer indices but got {rows.dtype} and {columns.dtype}.")
    extent = _Extent(tuple(map(operator.index, shape)))
    checked = SparseArray(values, rows, columns, extent).indices()
    values, rows, columns = (x.copy() for x in (broadcast(values, rows.shape), *checked))
    return SparseArray(values, rows, columns, extent)


def as_sparse(x: Any) -> Sparse:
    if isinstance(x, Sparse):
        return x
    if x.ndim != 2:
        raise ShapeError(
            f"flux takes a sparse array only as a matrix, but this has shape {x.shape}. Reshape it."
        )
    if x.format in ("csr", "csc"):
        return _Compressed(x)
    entries = x.tocoo()
    return SparseArray(as_array(entries.data), entries.row, entries.col, _Extent(x.shape))


def _product(a: Sparse, b: Sparse) -> SparseArray:
    """Each entry of ``a`` meets those of ``b`` in the row that its column names."""
    a._require_inner(b.shape[:1], 1, (a.shape, b.shape))
    if isinstance(a.columns, Box) or isinstance(b.rows, Box):
        raise TypeError(
            "Two sparse matrices multiply only if their rows and columns are plain NumPy arrays, "
            "and not on a device or arguments of compiled code. Write A @ (B @ x)."
        )
    left, right = _matches(a.columns, b.rows)
    values, extent = a.values[left] * b.values[right], _Extent((a.shape[0], b.shape[1]))
    return SparseArray(values, a.rows[left], b.columns[right], extent)


def _with_rows(a: Sparse, key: Any) -> SparseArray:
    """How many entries those have depends on the indices, so their numbers are read."""
    picked = np.arange(a.shape[0])[fetched(key)]
    rows, entries = _matches(picked, fetched(a.rows))
    columns = fetched(a.columns)[entries]
    return SparseArray(a.values[entries], rows, columns, _Extent((len(picked), a.shape[1])))


def _matches(a: Array, b: Array) -> tuple[Array, Array]:
    """Return every pair of positions at which two vectors are equal."""
    order = np.argsort(b, kind="stable")
    starts, stops = (np.searchsorted(b[order], a, side) for side in ("left", "right"))
    left = np.repeat(np.arange(starts.size), stops - starts)
    return left, order[np.arange(len(left)) + (stops - np.cumsum(stops - starts))[left]]


def _scalar(x: Any) -> Array:
    if is_sparse(x) or np.ndim(x):
        raise TypeError(
            "A sparse matrix is multiplied or divided by one number. Write A @ x for the matrix "
            "product, or A.multiply(x) for the elementwise one."
        )
    return as_operand(x)

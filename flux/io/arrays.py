"""The kinds of array that a model may hold, and how to compare, cast and stream them."""

import sys
import zlib
from array import ArrayType
from collections.abc import Iterator
from typing import Any

import numpy as np

from flux.core.foreign import is_scipy_sparse
from flux.dtypes import kind_of
from flux.tree.leaves import Array, is_array

NUMBERS = "fiubc"
_TEXT = "UTO"
_SLAB_BYTES = 2**21


def is_foreign(leaf: Any) -> bool:
    """Tell whether ``leaf`` is another library's array, such as a tensor or an HDF5 data set."""
    if is_array(leaf) or isinstance(leaf, np.generic) or library_of(leaf) == "flux":
        return False
    kind = type(leaf)
    return hasattr(kind, "__array__") or hasattr(kind, "__dlpack__") or issubclass(kind, ArrayType)


def is_tensor(leaf: Any) -> bool:
    return "torch" in sys.modules and isinstance(leaf, sys.modules["torch"].Tensor)


def library_of(leaf: Any) -> str:
    return type(leaf).__module__.partition(".")[0]


def from_foreign(leaf: Any) -> Array:
    if is_tensor(leaf):  # perhaps on a GPU, or of a dtype that NumPy lacks
        leaf = leaf.detach().cpu()
        leaf = (
            leaf.float() if str(leaf.dtype).startswith(("torch.bfloat", "torch.float8")) else leaf
        )
    return np.asarray(leaf.get() if library_of(leaf) == "cupy" else leaf)


def plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return ``dtype``, or for one of ``ml_dtypes`` one of NumPy's that holds all its values."""
    if dtype.type.__module__ != "ml_dtypes":
        return dtype
    return np.dtype("c8" if "complex" in dtype.name else "i1" if "int" in dtype.name else "f4")


def widened_bits(bits: Array) -> Array:
    """Return as float32 the bfloat16 numbers that have these ``bits``, which are its upper half."""
    return np.asarray(np.left_shift(bits, 16, dtype=np.uint32)).view(np.float32)


def can_load(stored: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    stored, wanted = plain(stored), plain(wanted)
    if stored.kind in NUMBERS and wanted.kind in NUMBERS:
        return np.can_cast(stored, wanted, "same_kind")
    if "V" in (stored.kind, wanted.kind):
        return stored == wanted
    return stored.kind == wanted.kind or (stored.kind in _TEXT and wanted.kind in _TEXT)


def cast(given: Array, dtype: np.dtype[Any]) -> Array:
    """Return ``given`` as ``dtype``, or raise OverflowError with a value that this would ruin."""
    if given.dtype == dtype:
        return given
    if is_scipy_sparse(given):
        given = given.tocoo(copy=True)
        given.data = cast(given.data, dtype)
        return given
    with np.errstate(all="ignore"):
        given = given.astype(plain(given.dtype), copy=False)
        value = given.astype(dtype)
        kept = value.astype(plain(dtype), copy=False)
        is_float = kind_of(kept.dtype) in "fc"
        lost = np.isfinite(given) != np.isfinite(kept) if is_float else ~_matches(given, kept)
        if is_float and kept is not value:  # the smallest floats saturate, and have no infinity
            lost |= np.abs(given) > 2 * np.abs(kept) + 1
    if lost.any():
        raise OverflowError(given[lost].flat[0])
    return value


def same(a: Array, b: Array) -> bool:
    """Tell whether two arrays of any kind hold the same values. NaN equals NaN."""
    if a is b or a.shape != b.shape:
        return a is b
    if is_scipy_sparse(a):
        return bool((a != b).sum() == 0)
    if a.dtype == b.dtype == object:  # whose entries may be arrays themselves
        pairs = zip(a.flat, b.flat, strict=True)
        return all(same(np.asarray(x), y) if is_array(y) else _matches(x, y) for x, y in pairs)
    return bool(_matches(a, b).all())


def _matches(a: Array, b: Array) -> Array:
    return (a == b) | ((a != a) & (b != b))


def slabs(array: Array, dtype: np.dtype[Any]) -> Iterator[tuple[Any, Array]]:
    """Yield the index and a row-major ``dtype`` form of each small part of ``array``, in order."""
    whole = array.ndim  # the axes from this one on are not split
    while whole and np.prod(array.shape[whole - 1 :]) * dtype.itemsize <= _SLAB_BYTES:
        whole -= 1
    if not whole:
        yield ..., np.asarray(array, dtype, order="C")
        return
    step = max(1, _SLAB_BYTES // (int(np.prod(array.shape[whole:])) * dtype.itemsize))
    for outer in np.ndindex(array.shape[: whole - 1]):
        for start in range(0, array.shape[whole - 1], step):
            index = (*outer, slice(start, start + step))
            yield index, np.asarray(array[index], dtype, order="C")


def checksum(array: Array, so_far: int = 0) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8), so_far)

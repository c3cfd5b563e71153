"""NumPy's indexing, basic and advanced, in terms of slices and gathers."""

import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from flux.core.box import Box, create, fetched, is_differentiated
from flux.core.operands import as_array, is_cuda_array
from flux.core.primitive import broadcast_shapes
from flux.core.sizes import Size
from flux.core.spans import sliced
from flux.core.trace import pure
from flux.dtypes import kind_of
from flux.errors import LostGradientError
from flux.fast_paths import fast_path
from flux.indexing.views import assign, assign_slice, is_scalar, released, view_of, writable
from flux.ops.checks import CheckIndex
from flux.ops.elementwise import cast, where
from flux.ops.gathering import gather, put
from flux.ops.rows import LastRepeat, SetDistinctRows, flat_index
from flux.ops.shapes import Index, Iota, SetSlice, Slice, broadcast, move_axes, reshape, whole
from flux.tree.leaves import Array, OnDevice, Shape
from flux.tree.walking import walk


class Key(NamedTuple):
    """An index taken apart: first ``basic`` is applied, then each array to its axis of that."""

    basic: Index
    arrays: dict[int, Array]
    adjacent: bool
    """Whether the arrays stood side by side, so that their axes stay in place, not in front."""

    @property
    def start(self) -> int:
        """Where the arrays' axes begin in the result."""
        return min(self.arrays) if self.adjacent else 0


class Deferred(NamedTuple):
    """A basic index with recorded integers in it: a view to NumPy, but a gather to a plan."""

    entries: tuple[Any, ...]

    def __call__(self, x: Array) -> Array:
        if not isinstance(x, Box):
            return x[tuple(int(fetched(i)) if isinstance(i, Box) else i for i in self.entries)]
        return select(x, self.entries)

    def write_back(self, source: Array, new: Array) -> Array:
        return _updated(source, self.entries, new)


@fast_path
def getitem(x: Array, key: Any) -> Array:
    if isinstance(key, Box) and key.ndim and key.dtype.kind in "iu":
        return _looked_up(x, key)
    basic, arrays, _ = parsed = _parse(key, x.shape)
    if arrays and not all(isinstance(i, Box) and is_scalar(i) for i in arrays.values()):
        return _gathered(x, parsed)
    if _axes_left(basic) == len(arrays) and not _has_ellipsis(key):
        element = _gathered(x, parsed) if arrays else Slice(basic)(x)  # one element: not a view
        return element.snapshot() if isinstance(element, OnDevice) else element
    return writable(view_of(x, Deferred(_entries(key)) if arrays else Slice(basic)))


def select(x: Array, key: Any) -> Array:
    """``x[key]`` for a key with arrays in it, always as a copy."""
    return _gathered(x, _parse(key, x.shape))


_looked_up = pure(select)


def _gathered(x: Array, key: Key) -> Array:
    table, indices = _as_table(x, key)
    picked = gather(table, *indices)
    picked_axes = tuple(range(picked.ndim - table.ndim + len(indices)))
    return move_axes(picked, picked_axes, key.start)


def _as_table(x: Array, key: Key) -> tuple[Array, list[Array]]:
    """Return a view whose leading axes the key's arrays address, and those arrays, checked."""
    basic, arrays, _ = key
    if len(arrays) > 1:
        _check_broadcast([index.shape for index in arrays.values()])
    table = x if basic == whole(x.shape) else Slice(basic)(x)
    indices = [CheckIndex(table.shape[axis])(index) for axis, index in arrays.items()]
    return move_axes(table, tuple(arrays), 0), indices


def _check_broadcast(shapes: list[Shape]) -> None:
    try:
        broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"index arrays of shapes {shapes} do not broadcast together") from None


@fast_path
def setitem(x: Box, key: Any, values: Any) -> None:
    values = storable(values, x)
    if _is_mask(key) or (parsed := _parse(key, x.shape)).arrays:
        if x.trace_.store(x, key, values):
            return None
        if isinstance(x, OnDevice) and not _is_masked_fill(x, key, values):
            return _set_rows(x, _parse(key, x.shape), values)
        return assign(x, _updated(x, key, values))
    ndim = _axes_left(parsed.basic)
    return assign_slice(x, Slice(parsed.basic), _trimmed(values, ndim))


def _set_rows(x: OnDevice, key: Key, values: Array) -> None:
    """Store into a device's own memory, and touch nothing else of it."""
    arrays = {axis: released(index, "a device array") for axis, index in key.arrays.items()}
    table, indices = _as_table(x, key._replace(arrays=arrays))
    picked, row = np.broadcast_shapes(*(i.shape for i in indices)), table.shape[len(indices) :]
    shape, count = (*row[: key.start], *picked, *row[key.start :]), math.prod(picked)
    values = broadcast(_trimmed(released(values, "a device array"), len(shape)), shape)
    rows = move_axes(values, tuple(range(key.start, key.start + len(picked))), 0)
    indices = [reshape(broadcast(index, picked), (count,)) for index in indices]
    last = LastRepeat(math.prod(table.shape[: len(indices)]))(flat_index(indices, table.shape))
    table.set_rows(gather(reshape(rows, (count, *row)), last), indices)


def _is_masked_fill(x: Array, key: Any, values: Array) -> bool:
    return _is_mask(key) and key.shape == x.shape and values.shape == ()


def _updated(x: Box, key: Any, values: Array) -> Array:
    if _is_masked_fill(x, key, values):
        return where(key, values, x)
    parsed = _parse(key, x.shape)
    if parsed.arrays and not any(index.shape for index in parsed.arrays.values()):
        return _with_row(x, parsed, values)
    positions = _gathered(create(x, Iota(x.shape)), parsed)
    values = broadcast(_trimmed(values, positions.ndim), positions.shape)
    flat = [reshape(array, (array.size,)) for array in (x, values, positions)]
    return reshape(put(*flat), x.shape)


def _with_row(x: Box, key: Key, values: Array) -> Array:
    """Store at single indices, such as the lap of a loop, which a plan can then do in place."""
    is_whole = key.basic == whole(x.shape)
    region = x if is_whole else Slice(key.basic)(x)
    others = [axis for axis in range(region.ndim) if axis not in key.arrays]
    row = tuple(region.shape[axis] for axis in others)
    rows = reshape(broadcast(_trimmed(values, len(row)), row), (1, *row))
    indices = (reshape(CheckIndex(region.shape[a])(i), (1,)) for a, i in key.arrays.items())
    region = SetDistinctRows((*key.arrays, *others))(region, rows, *indices)
    return region if is_whole else SetSlice(key.basic)(x, region)


def storable(values: Any, x: Array) -> Array:
    """Give ``values`` the dtype of the array that they go into, unless that loses a gradient."""
    if isinstance(values, list | tuple) and any(isinstance(v, Box) for _, v, _ in walk(values)):
        values = np.array(values, like=x)
    if (isinstance(values, np.ndarray) and type(values) is not np.ndarray) or is_cuda_array(values):
        values = as_array(values)  # which refuses a mask or a unit
    if not isinstance(values, Box):
        return np.asarray(values, x.dtype)
    if kind_of(x.dtype) not in "fc" and is_differentiated(values):
        raise LostGradientError(
            f"Storing a tracked value into an array of {x.dtype} would lose its gradient. "
            "Make the array float, or store flux.detach(value)."
        )
    return cast(values, x.dtype)


def _trimmed(values: Array, ndim: int) -> Array:
    """Drop the surplus leading axes of length 1, as NumPy does when it assigns."""
    surplus = max(values.ndim - ndim, 0)
    is_droppable = all(size == 1 for size in values.shape[:surplus])
    return reshape(values, values.shape[surplus:]) if is_droppable else values


def _parse(key: Any, shape: Shape) -> Key:
    entries = list(map(_entry, _entries(key)))
    spare = len(shape) - sum(map(_axes_used, entries))
    if spare < 0:
        raise IndexError(f"too many indices for an array of shape {shape}")
    ellipses = sum(entry is Ellipsis for entry in entries)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if not ellipses:
        entries.append(Ellipsis)

    basic: list[Any] = []
    arrays: dict[int, Array] = {}
    advanced: list[int] = []
    axis = 0
    for place, entry in enumerate(entries):
        used = spare if entry is Ellipsis else _axes_used(entry)
        sizes = shape[axis : axis + used]
        if entry is None:
            basic.append(None)
        elif entry is Ellipsis:
            basic += whole(sizes)
        elif isinstance(entry, slice):
            basic.append(sliced(entry, sizes[0]))
        elif isinstance(entry, int | Size):
            if not -sizes[0] <= entry < sizes[0]:
                raise IndexError(
                    f"index {entry} is out of bounds for axis {axis} with size {sizes[0]}"
                )
            basic.append(entry + sizes[0] if entry < 0 else entry)
            advanced.append(place)  # beside an array, NumPy counts an integer as one
        else:
            first = _axes_left(basic)
            arrays.update(enumerate(_positions(entry, sizes), first))
            basic += whole(sizes) or [None]
            advanced.append(place)
        axis += used
    adjacent = not advanced or advanced[-1] - advanced[0] == len(advanced) - 1
    return Key(tuple(basic), arrays, adjacent)


def _axes_left(basic: Iterable[Any]) -> int:
    return sum(type(entry) not in (int, Size) for entry in basic)


def count_axes(key: Any) -> int:
    """Return how many axes ``key`` addresses, leaving aside its ellipsis."""
    return sum(_axes_used(_entry(entry)) for entry in _entries(key))


def _entries(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _entry(entry: Any) -> Any:
    if entry is None or entry is Ellipsis or type(entry) in (int, slice, Size):
        return entry
    if isinstance(entry, np.integer):
        return operator.index(entry)
    if isinstance(entry, list | tuple | range) and np.size(entry) == 0:
        return np.asarray(entry, np.int64)
    array = entry if isinstance(entry, Box) or is_cuda_array(entry) else np.asarray(entry)
    if array.dtype.kind not in "iub":
        raise IndexError(
            f"arrays used as indices must hold integers or booleans, not {array.dtype}"
        )
    return as_array(array)


def _positions(index: Array, sizes: Shape) -> tuple[Array, ...]:
    if not _is_mask(index):
        return (index,)
    if index.shape != sizes:
        raise IndexError(f"a boolean index of shape {index.shape} does not match axes of {sizes}")
    return np.nonzero(np.atleast_1d(fetched(index)))  # their number decides the shape


def _axes_used(entry: Any) -> int:
    return 0 if entry is None or entry is Ellipsis else entry.ndim if _is_mask(entry) else 1


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, np.ndarray | Box) and entry.dtype.kind == "b"


def _has_ellipsis(key: Any) -> bool:
    return any(entry is Ellipsis for entry in _entries(key))

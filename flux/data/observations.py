"""Counting and reading the observations of a data set, without reading the rest.

A data set is a source, or a tuple or dict of data sets of one length. A source is an array, a data
frame, a sparse matrix, or any object with ``__len__`` and ``__getitem__``.
"""

import copy
import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from flux.core.foreign import is_scipy_sparse, is_sparse
from flux.core.frames import Table, frame_rows, is_frame
from flux.core.operands import as_array, is_cuda_array
from flux.data.stacking import stack_observations
from flux.errors import ShapeError
from flux.numpy_api.one_hot import OneHotArray
from flux.tree.leaves import Array, OnDevice, Tree, is_array

Rows = slice | Array
"""Positions along the first axis. They are never negative."""

_COLUMN_NAMES: dict[int, list[str]] = {}
"""Of each living array that a loader has read from a frame, by its id."""


class View(ABC):
    """A source that reads from another data set, and only when it is asked."""

    data: Tree

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _observation(self, i: int) -> Tree: ...

    @abstractmethod
    def _batch(self, rows: Rows) -> Tree: ...

    def strata(self) -> Array | None:
        """Return each observation's class, if they come class by class, as a folder's images do."""
        return strata_of(self.data)

    def __getitem__(self, key: Any) -> Tree:
        """Return an observation for an integer; a batch for a slice, positions or a mask."""
        if isinstance(key, tuple):
            raise TypeError(f"{self!r} takes one index. Read rows first, as in data[:10][:, 0].")
        if isinstance(key, slice):
            return self._batch(np.arange(*key.indices(len(self))))
        if np.ndim(key):
            return self._batch(np.arange(len(self))[key])
        if not -len(self) <= operator.index(key) < len(self):
            raise IndexError(f"There is no observation {key} among {len(self)}.")
        return self._observation(int(key) % len(self))

    def __iter__(self) -> Iterator[Tree]:
        return (self._observation(i) for i in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"{self!r} holds no array, so making one is a copy.")
        if len(self) and isinstance(self._batch(np.arange(1)), tuple):
            raise TypeError(
                f"Expected one array, but {self!r} holds inputs with their targets. Take a batch, "
                "as in x, y = data[:8], and pass its x."
            )
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<view of {len(self)} observations>"


def map_sources(f: Callable[[Any], Any], data: Tree) -> Tree:
    if isinstance(data, tuple):
        return tuple.__new__(type(data), [map_sources(f, part) for part in data])
    if isinstance(data, Mapping) and not is_sparse(data):
        return {name: map_sources(f, part) for name, part in data.items()}
    return f(data)


def sources(data: Tree, path: str = "data") -> Iterator[tuple[str, Any]]:
    if isinstance(data, tuple | Mapping) and not is_sparse(data):
        for key, part in enumerate(data) if isinstance(data, tuple) else data.items():
            yield from sources(part, f"{path}[{key!r}]")
    else:
        yield path, data


def strata_of(data: Tree) -> Array | None:
    """Return the labels that any split of ``data`` has to keep in proportion, if there are such."""
    found = (source.strata() for _, source in sources(data) if isinstance(source, View))
    return next((labels for labels in found if labels is not None), None)


def as_dataset(data: Any) -> Tree:
    """Return ``data`` with an array for each list of plain numbers. Nothing else is copied."""
    return map_sources(_as_source, data)


def count_observations(data: Tree) -> int:
    shapes = {path: _shape(path, source) for path, source in sources(data)}
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or () in lengths:
        found = ", ".join(f"{path} has shape {shape}" for path, shape in shapes.items())
        raise ShapeError(
            f"Data must be arrays with the same number of rows, one for each observation, "
            f"but {found or 'there are none'}."
        )
    return int(lengths.pop()[0])


def observation(data: Tree, i: int) -> Tree:
    """Return a copy of one observation, which the caller may keep and change."""
    return map_sources(lambda source: _read_one(source, i), data)


def select(data: Tree, rows: Rows) -> Tree:
    """Return ``rows`` of ``data`` as a batch in memory."""
    return map_sources(lambda source: _read_many(source, rows), data)


def owned(x: Any) -> Any:
    """Copy the arrays and lists in ``x``: their source may reuse them, and the user alter them."""
    if isinstance(x, Table) or is_scipy_sparse(x):
        return x.copy()
    if isinstance(x, np.ndarray):
        return np.array(x, subok=not isinstance(x, np.memmap))
    if isinstance(x, OnDevice):
        return copy.copy(x)
    if isinstance(x, OneHotArray):
        return x.map_arrays(owned)
    if isinstance(x, tuple | dict):
        return map_sources(owned, x)
    if type(x) is list:
        return [owned(entry) for entry in x]
    return x.clone() if _is_array_like(x) and hasattr(x, "clone") else x  # a PyTorch tensor


def positions(rows: Rows, count: int) -> Sequence[int]:
    return range(count)[rows] if isinstance(rows, slice) else rows.tolist()


def column_names(x: Any) -> list[str]:
    """Return those of a frame, or of an array that came from one, and else none."""
    if isinstance(x, Table) and x.ndim == 2:
        return list(x.names)
    if is_array(x):
        return _COLUMN_NAMES.get(id(x), [])
    return [str(name) for name in x.columns] if is_frame(x) and x.ndim == 2 else []


def named_columns(array: Array, names: list[str]) -> Array:
    """Return ``array``, which has these ``column_names`` from now on."""
    _COLUMN_NAMES[id(array)] = names
    weakref.finalize(array, _COLUMN_NAMES.pop, id(array), None)
    return array


def is_computed(source: Any) -> bool:
    """Tell whether reading ``source`` runs the user's code, which may draw random numbers."""
    is_table = is_frame(source) or is_sparse(source) or _is_array_like(source)
    return not (is_table or type(source) is list)


def _is_array_like(source: Any) -> bool:
    """Tell whether ``source`` can read many rows at once, as an HDF5 data set or a tensor can."""
    return all(hasattr(source, name) for name in ("shape", "dtype", "__array__"))


def _as_source(source: Any) -> Any:
    if is_sparse(source):
        return source.tocsr()  # the one format that reads rows quickly
    if is_cuda_array(source):
        return as_array(source)
    first = source
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, Number) or (type(first) is list and not first):
        try:
            array = np.asarray(source)  # as a whole, so that every batch has the same dtype
        except ValueError:
            return source  # ragged
        return source if array.dtype.kind == "U" else array  # text that starts with a gap
    if hasattr(source, "__array__") and not hasattr(source, "__getitem__"):
        return np.asarray(source)
    return source


def _shape(path: str, source: Any) -> tuple[int, ...]:
    if is_array(source) or is_frame(source) or is_sparse(source) or _is_array_like(source):
        return tuple(source.shape)
    is_indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if not is_indexable or isinstance(source, str | bytes):
        raise TypeError(
            f"{path} is a {type(source).__name__}, but a data set is an array, an object with "
            "__len__ and __getitem__, or a tuple or dict of those."
        )
    return (len(source),)


def _read_one(source: Any, i: int) -> Tree:
    if isinstance(source, View):
        return source[i]
    if is_sparse(source):
        return source[[i]]  # a matrix of one row
    try:
        return owned(frame_rows(source, [i])[0] if is_frame(source) else source[i])
    except Exception as error:
        error.add_note(f"This happened in reading observation {i} of the data set.")
        raise


def _read_many(source: Any, rows: Rows) -> Tree:
    if isinstance(source, np.memmap):
        return np.array(source[rows])  # now, so that it is a worker that waits for the disk
    if is_array(source) or is_sparse(source):
        return source[rows]
    if isinstance(source, View):
        return source._batch(rows)
    if is_frame(source):
        return frame_rows(source, rows)
    if type(source) is list:  # stacking is copy enough
        return stack_observations([source[i] for i in positions(rows, len(source))])
    if not _is_array_like(source):
        return stack_observations([_read_one(source, i) for i in positions(rows, len(source))])
    if isinstance(rows, slice):
        return np.asarray(source[rows])
    rising, order = np.unique(rows, return_inverse=True)  # HDF5 takes no other order
    return np.asarray(source[rising])[order]

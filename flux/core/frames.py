"""Data frames as arrays. pandas is never imported: whoever has a frame has done that."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Self

import numpy as np

from flux.tree.leaves import Array

_NUMBERS = "fiubc"


class Table(np.ndarray[Any, Any]):
    """Rows of a frame that holds more than numbers: an array of objects that knows its columns.

    ``table["town"]`` and ``table[["area", "rooms"]]`` give numbers where those columns hold them.
    """

    names: Sequence[str] = ()
    """Whatever may have moved the columns gives a table with no names."""
    kinds: Sequence[np.dtype[Any]] = ()

    @classmethod
    def of(cls, cells: Array, names: Sequence[str], kinds: Sequence[np.dtype[Any]]) -> Self:
        table: Self = cells.view(cls)
        table.names, table.kinds = names, kinds
        return table

    def __getitem__(self, key: Any) -> Any:
        cells = np.asarray(self)
        if isinstance(key, str):
            i = place_of(key, self.names)
            return _typed(cells[:, i], [key], [self.kinds[i]])
        if isinstance(key, list) and key and isinstance(key[0], str):
            places = [place_of(name, self.names) for name in key]
            return _typed(cells[:, places], key, [self.kinds[i] for i in places])
        part = cells[key]
        is_rows = not isinstance(key, tuple) and getattr(part, "ndim", 0) == cells.ndim
        return self.of(part, self.names, self.kinds) if is_rows else part

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __reduce__(self) -> Any:
        return Table.of, (np.asarray(self), self.names, self.kinds)

    def copy(self, order: Any = "C") -> Self:
        return self.of(np.array(self, order=order), self.names, self.kinds)

    def __deepcopy__(self, memo: Any) -> Self:
        return self.copy()

    def refusal(self) -> TypeError:
        """Return the error for its use as numbers."""
        places = [i for i, kind in enumerate(self.kinds) if kind.kind not in _NUMBERS]
        name, cells = (
            self.names[places[0]],
            np.asarray(self).reshape(-1, len(self.names))[:, places[0]],
        )
        held = next((repr(cell) for cell in cells if not _is_number(cell)), "no numbers")
        others = [self.names[i] for i in places[1:]]
        return TypeError(
            f"Expected numbers, but the column {name!r} holds {held}"
            f"{f', and {others} are not numbers either' if others else ''}. Drop it, convert it, "
            f"or give its categories to flux.Lookup(columns=[{name!r}])."
        )


def is_frame(x: Any) -> bool:
    """Tell whether ``x`` is a data frame or a series."""
    return hasattr(x, "iloc")


def frame_rows(frame: Any, rows: Any = slice(None)) -> Array:
    """Return an array of numbers if all columns hold numbers, booleans or gaps, else a table."""
    part = frame.iloc[rows]
    cells = np.asarray(part)
    if not cells.dtype.hasobject:
        return cells
    if part.ndim == 1:
        column = frame_rows(frame.to_frame(), rows)
        return column[column.names[0]] if isinstance(column, Table) else column[:, 0]
    cells = part.to_numpy(object, copy=True)
    cells[part.isna().to_numpy(bool)] = math.nan  # pandas has four spellings of a gap
    kinds = [_kind(dtype, frame, i, cells[:, i]) for i, dtype in enumerate(frame.dtypes)]
    return _typed(cells, [str(name) for name in frame.columns], kinds)


def place_of(name: str, names: Sequence[str]) -> int:
    if (count := names.count(name)) != 1:
        raise KeyError(f"There are {count or 'no'} columns called {name!r} among {list(names)}.")
    return names.index(name)


def _typed(cells: Array, names: Sequence[str], kinds: Sequence[np.dtype[Any]]) -> Array:
    if all(kind.kind in _NUMBERS for kind in kinds):
        return cells.astype(np.result_type(*kinds))
    return Table.of(cells, names, kinds)


def _kind(dtype: Any, frame: Any, place: int, cells: Array) -> np.dtype[Any]:
    """Return the dtype for the ``cells`` of one column. It should be the same for every batch."""
    if isinstance(dtype, np.dtype) and dtype.kind in _NUMBERS:
        return dtype
    if dtype.kind in _NUMBERS:  # one of pandas's own, which may have gaps
        return np.dtype(np.float32 if dtype.kind == "b" else np.float64)
    if dtype.kind == "O" and all(map(_is_number, cells)):  # such as booleans with gaps
        has_values = any(cell == cell for cell in cells)
        if has_values or all(map(_is_number, frame.iloc[:, place].dropna().head(1))):
            return np.dtype(np.float64)
    return np.dtype(object)


def _is_number(cell: Any) -> bool:
    from decimal import Decimal  # not with flux, which must load quickly

    return isinstance(cell, Real | np.bool_ | Decimal) and not isinstance(cell, np.timedelta64)

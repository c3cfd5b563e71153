"""Pairing stored arrays with a model's. All is read and checked before anything is changed."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from flux.io.places import Place, array_in, store_in
from flux.tree.leaves import Array, Shape

_MOST_LISTED = 12


class Stored(NamedTuple):
    """An array that has not been read yet. With no shape, it is a bias that was switched off."""

    shape: Shape | None
    dtype: Any
    read: Callable[[], Array]

    @staticmethod
    def of(array: Array | None) -> "Stored":
        if array is None:
            return Stored(None, None, lambda: None)
        return Stored(array.shape, array.dtype, lambda: array)


class Loading:
    """The changes that one load will make, and what did not match."""

    def __init__(self, source: str, strict: bool) -> None:
        self.source = source
        self.strict = strict
        self.mismatches: list[str] = []
        self.remarks: list[str] = []
        """Differences that a user may well intend."""
        self._writes: dict[int, tuple[Place, Array]] = {}
        self._actions: list[Callable[[], Any]] = []

    def match(
        self, wanted: Mapping[Any, Place], stored: Mapping[Any, Stored]
    ) -> dict[Any, Callable[[], Array]]:
        """Compare names, shapes and dtypes, and return a reader for each entry that fits."""
        readers = {}
        for name, place in wanted.items():
            current, entry = array_in(place.content), stored.get(name)
            if (complaint := _complaint(current, entry)) is not None:
                self.mismatches.append(f"{place.path} {complaint}")
            elif current is not None and entry is not None:
                readers[name] = self._reader(place.path, current, entry)
        for name, entry in stored.items():
            if name not in wanted and entry.shape is not None:
                spelt = name if isinstance(name, str) else ".".join(name)
                self.mismatches.append(f"the stored {spelt!r} has no place in the model")
        return readers

    def settle(self, readers: Mapping[Any, Any]) -> None:
        """Raise if the load is strict and something did not match, or if nothing did."""
        if self.mismatches and (self.strict or not readers):
            advice = " Pass strict=False to load the rest." if readers else ""
            raise ValueError(
                f"{self.source} does not fit this model, so nothing was loaded.{advice}"
                f"{self._listing()}"
            )

    def write(self, place: Place, value: Array) -> None:
        current = array_in(place.content)
        earlier, first = self._writes.setdefault(id(place.content), (place, value))
        if first is not value and not np.array_equal(first, value, equal_nan=True):
            raise ValueError(
                f"{earlier.path} and {place.path} are one tied array, but {self.source} holds "
                "different values for them. Nothing was loaded."
            )
        if isinstance(place.content, np.ndarray) and not place.content.flags.writeable:
            if not np.array_equal(current, value, equal_nan=True):  # type: ignore[arg-type]
                raise ValueError(
                    f"{place.path} is read-only, so nothing was loaded. Use a .copy()."
                )
            del self._writes[id(place.content)]

    def write_all(
        self, wanted: Mapping[Any, Place], readers: Mapping[Any, Callable[[], Array]]
    ) -> None:
        for key, read in readers.items():
            self.write(wanted[key], read())

    def then(self, action: Callable[[], Any]) -> None:
        """Add a change that cannot fail."""
        self._actions.append(action)

    def commit(self) -> None:
        if self.mismatches:  # first, in case warnings are errors
            warnings.warn(f"Part of {self.source} was not loaded:{self._listing()}", stacklevel=3)
        for remark in self.remarks:
            warnings.warn(f"{self.source} is loaded, but {remark}.", stacklevel=3)
        for place, value in self._writes.values():
            store_in(place.content, value)
        for action in self._actions:
            action()

    def _reader(self, path: str, current: Array, entry: Stored) -> Callable[[], Array]:
        def read() -> Array:
            if entry.shape is None:
                return np.zeros_like(current)
            try:
                given = entry.read()
            except Damaged as damage:
                raise ValueError(f"{self.source} is damaged at {path}: {damage}") from None
            with np.errstate(all="ignore"):
                value = given.astype(current.dtype)
            is_float = value.dtype.kind in "fc"
            lost = np.isfinite(given) != np.isfinite(value) if is_float else given != value
            if lost.any():
                raise ValueError(
                    f"{self.source} holds {given[lost].flat[0]} for {path}, which does not fit "
                    f"its dtype {value.dtype}. Nothing was loaded."
                )
            return value

        return read

    def _listing(self) -> str:
        more = len(self.mismatches) - _MOST_LISTED
        lines = self.mismatches[:_MOST_LISTED] + ([f"and {more} more"] if more > 0 else [])
        return "".join(f"\n  {line}" for line in lines)


class Damaged(Exception):
    """Raised by a reader whose bytes are not those that were saved."""


def _complaint(current: Array | None, entry: Stored | None) -> str | None:
    if current is None:
        return None if entry is None or entry.shape is None else "is switched off, but is stored"
    if entry is None:
        return "is not stored"
    if entry.shape not in (None, current.shape):
        return f"has shape {current.shape}, but the stored one has {entry.shape}"
    if entry.shape is not None and not np.can_cast(entry.dtype, current.dtype, "same_kind"):
        return f"holds {current.dtype}, but the stored one holds {entry.dtype}"
    return None

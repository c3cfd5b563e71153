"""Pairing stored arrays with a model's. All is read and checked before anything is changed."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from flux.core.foreign import is_scipy_sparse, is_sparse
from flux.io.arrays import can_load, cast, same
from flux.io.borrowed import Borrowed
from flux.io.keys import Place, array_at, array_in, is_writable, store_in
from flux.system.notices import notify
from flux.tree.buffer import Facts
from flux.tree.leaves import Array, Shape, Tree, device_name, is_array

_MOST_LISTED = 12


class Stored(NamedTuple):
    """An array that has not been read yet. With no shape, it is a bias that was switched off."""

    shape: Shape | None
    dtype: Any
    read: Callable[[], Array]
    """Returns an array that nothing else holds."""

    @staticmethod
    def of(array: Array | None) -> "Stored":
        if array is None:
            return Stored(None, None, lambda: None)
        return Stored(array.shape, array.dtype, array.copy)


class Loading:
    """The changes that one load will make, and what did not match."""

    def __init__(self, model: Tree, source: str, strict: bool) -> None:
        self.source = source
        self.strict = strict
        self.mismatches: list[str] = []
        self.unstored: set[str] = set()
        """The paths of what a file as old as this one could not hold."""
        self.remarks: list[str] = []
        """Differences that a user may well intend."""
        self._borrowed = Borrowed(model)
        self._writes: dict[Any, tuple[Place, Array]] = {}
        self._actions: list[Callable[[], Any]] = []

    def match(
        self, wanted: Mapping[Any, Place], stored: Mapping[Any, Stored]
    ) -> dict[Any, Callable[[], Array]]:
        """Compare names, shapes and dtypes, and return a reader for each entry that fits."""
        readers, complaints = {}, {}
        for name, place in wanted.items():
            current, entry = array_at(place), stored.get(name)
            if isinstance(place.content, Facts) and entry and len(entry.shape or ()) == 1:
                current = np.broadcast_to(current[0], entry.shape or ())  # any length fits
            if (complaint := _complaint(current, entry)) is not None:
                complaints[name] = complaint
            elif current is not None and entry is not None:
                readers[name] = self._reader(place, current.dtype, entry)
        # A tie may be stored under only one of its names, or be wanted under only one.
        filled = [wanted[name].content for name in readers]
        used = {id(stored[name]) for name in wanted if name in stored}
        for name, complaint in complaints.items():
            _, path, content = wanted[name]
            if name not in stored and path in self.unstored:
                notify(f"{self.source} is too old to hold {path}, which stays as it is.")
            elif name in stored or not _is_among(content, filled):
                self.mismatches.append(f"{path} {complaint}")
        for name, entry in stored.items():
            if id(entry) not in used and entry.shape is not None:
                spelt = name if isinstance(name, str) else ".".join(name)
                self.mismatches.append(f"the stored {spelt!r} has no place in the model")
        return readers

    def settle(self, readers: Mapping[Any, Any]) -> None:
        """Raise if the load is strict and something did not match, or if nothing did."""
        if self.mismatches and (self.strict or not readers):
            advice = " Pass strict=False to load the rest." if readers else ""
            raise self.misfit(advice)

    def misfit(self, advice: str) -> ValueError:
        return ValueError(
            f"{self.source} does not fit this model, so nothing was loaded.{advice}"
            f"{self._listing()}"
        )

    def write(self, place: Place, value: Array) -> None:
        if is_borrowed := place in self._borrowed:
            value = self._borrowed.kept(place, value)
        memory = self._borrowed.slot(place) if is_borrowed else _memory_of(place.content)
        earlier, first = self._writes.setdefault(memory, (place, value))
        if first is not value and not same(_laid_out(earlier, first), _laid_out(place, value)):
            raise ValueError(
                f"{earlier.path} and {place.path} are one tied array, but {self.source} holds "
                "different values for them. Nothing was loaded."
            )
        if not (is_borrowed or is_writable(earlier.content)):
            if not same(array_in(place.content), value):
                raise ValueError(
                    f"{place.path} is read-only to flux, so nothing was loaded. Make it a copy, "
                    "with np.array."
                )
            del self._writes[memory]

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
            if place not in self._borrowed:
                store_in(place.content, value)
        for place, value in self._writes.values():  # last, as their lender may just have changed
            if place in self._borrowed:
                self._borrowed.store(place, value)
        for action in self._actions:
            action()

    def _reader(self, place: Place, dtype: Any, entry: Stored) -> Callable[[], Array]:
        def read() -> Array:
            if entry.shape is None:
                return np.zeros_like(array_in(place.content))
            try:
                value = cast(entry.read(), dtype)
            except Damaged as damage:
                raise ValueError(f"{self.source} is damaged at {place.path}: {damage}") from None
            except OverflowError as lost:
                raise ValueError(
                    f"{self.source} holds {lost} for {place.path}, which does not fit its dtype "
                    f"{dtype}. Nothing was loaded."
                ) from None
            if is_sparse(place.content):
                return array_at(place).__class__(value)
            if np.ma.is_masked(value) and not isinstance(place.content, np.ma.MaskedArray):
                raise ValueError(f"{place.path} cannot keep a mask. Load the array's .filled().")
            return value.toarray() if is_scipy_sparse(value) else value

        return read

    def _listing(self) -> str:
        more = len(self.mismatches) - _MOST_LISTED
        lines = self.mismatches[:_MOST_LISTED] + ([f"and {more} more"] if more > 0 else [])
        return "".join(f"\n  {line}" for line in lines)


class Damaged(Exception):
    """Raised by a reader whose bytes are not those that were saved."""


def _is_among(content: Any, others: Collection[Any]) -> bool:
    """Tell whether ``content`` is one of ``others``, or a view of all of one, as its ``.T`` is."""

    def is_view_of(other: Any) -> bool:
        is_alike = is_array(content) and is_array(other) and content.size == other.size
        is_near = is_alike and device_name(content) == device_name(other)
        return is_near and np.shares_memory(content, other)

    return any(content is other or is_view_of(other) for other in others)


def _memory_of(content: Any) -> Any:
    is_dense = type(content) is np.ndarray and content.flags.forc and content.size
    return (byte_bounds(content), content.dtype) if is_dense else id(content)


def _laid_out(place: Place, value: Array) -> Array:
    """Return ``value`` in the order in which it would lie in the memory of ``place``."""
    if isinstance(_memory_of(place.content), int):
        return value
    return np.ravel(value, "C" if place.content.flags.c_contiguous else "F")


def _complaint(current: Array | None, entry: Stored | None) -> str | None:
    if current is None:
        return None if entry is None or entry.shape is None else "is switched off, but is stored"
    if entry is None:
        return "is not stored"
    if entry.shape not in (None, current.shape):
        return f"has shape {current.shape}, but the stored one has {entry.shape}"
    if entry.shape is not None and not can_load(entry.dtype, current.dtype):
        return f"holds {current.dtype}, but the stored one holds {entry.dtype}"
    return None

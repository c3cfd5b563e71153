"""Noticing a write to an array that a call has borrowed, and will read only later.

A tape and a recording both read their arguments after the lines that used them, so a write through
another name would reach back in time. Copying every argument would cost too much, so each is
read-only meanwhile. Since that does not bind the views that it already has, it is also compared
with its earlier bytes. A large one is compared in full at a function's first, second, fourth call
and so on, and in between by a sample.
"""

import functools
import itertools
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from flux.fast_paths import fast_path
from flux.tree.layer import Layer
from flux.tree.leaves import Array, OnDevice, Tree
from flux.tree.walking import walk

_SMALL, _IN_FULL, _SAMPLES = 2**14, 2**26, 16
"""The bytes compared in full, always and now and then; the elements that stand for more."""
_ROW_WORDS = 1021
"""A prime, so that shuffling an array's own rows moves their words to other sums."""

_ADVICE = (
    "flux reads its arguments later than the lines that use them. Pass a .copy() of the array, "
    "or write to it before or after the call."
)


class _Borrower:
    """A thread that has borrowed arrays. It may train a model while another thread runs that."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        _borrowers[self] = None
        for other in [reference() for reference in _borrowers.keyrefs()]:  # an atomic copy
            for guard in other.guards[::-1] if other else ():
                guard.is_alone = False
                guard.unlock()


class _Thread(threading.local):
    borrower: _Borrower | None = None


_borrowers: "weakref.WeakKeyDictionary[_Borrower, None]" = weakref.WeakKeyDictionary()
_thread = _Thread()


class Guard:
    """A block in which ``f`` must not change ``arrays``, which are among its ``arguments``."""

    def __init__(self, arrays: list[Array], f: Any, arguments: Tree) -> None:
        self._arguments = arguments
        code: Any = getattr(f, "__code__", type(f))
        self._limit = _IN_FULL if next(_calls(code)).bit_count() == 1 else _SMALL
        self._arrays = [*arrays]
        self._locked = _lockable(self._arrays)
        self._added: set[int] = set()
        self._sampled: set[int] = set()  # the positions of those that the limit does not apply to

    def __enter__(self) -> "Guard":
        if _thread.borrower is None:
            _thread.borrower = _Borrower()
        self._peers = _thread.borrower.guards
        self._peers.append(self)
        self.is_open, self.is_alone = True, len(_borrowers) == 1
        try:
            self._arm()
        except BaseException:
            self.__exit__(KeyboardInterrupt, None)
            raise
        return self

    def __exit__(self, kind: Any, failure: BaseException | None, *_: Any) -> None:
        self.unlock()
        self._peers.remove(self)
        self.is_open = False
        if kind is None:
            self._check()
        elif self._locked and kind is ValueError and "read-only" in str(failure):
            failure.add_note(f"An argument is read-only until the call ends: {_ADVICE}")  # type: ignore[union-attr]

    def lifted(self, write: Callable[..., Any], *args: Any) -> None:
        """Call ``write``, which has finished reading the old values, and may change them."""
        self._check()
        self.unlock()
        try:
            write(*args)
        finally:
            self._arm()

    @fast_path
    def lifted_from(self, target: Array, write: Callable[..., Any], *args: Any) -> None:
        """The same for a write to one array, at a cost that ignores its size and all the others."""
        if (owner := _owner_of(target)) is None:
            return self.lifted(write, *args)
        families, unowned, locks = self._index
        positions = families.get(id(owner), [])
        if unowned:
            positions = positions + [i for i in unowned if may_overlap(self._arrays[i], target)]
        arrays = [self._arrays[i] for i in positions]
        limit = _SMALL if self._sampled.issuperset(positions) else self._limit
        self._compare(arrays, _marks(arrays, limit), [self._marks[i] for i in positions])
        locked = [x for x in (owner, target) if id(x) in locks]
        _set_writeable(locked, True)
        try:
            return write(*args)  # type: ignore[no-any-return]
        finally:
            self._sampled.update(positions)
            for i, mark in zip(positions, _marks(arrays, _SMALL), strict=True):
                self._marks[i] = mark
            _set_writeable(locked if self.is_alone else [], False)

    def add(self, array: Array) -> None:
        """Watch one more array, though with no lock, as it is not among the arguments."""
        if id(array) not in self._added:
            self._added.add(id(array))
            self._arrays.append(array)
            self._marks += _marks([array], self._limit)
            vars(self).pop("_index", None)

    def has_locked(self, array: Array) -> bool:
        """Tell whether the memory of ``array`` may be read-only just for now."""
        return id(_owner_of(array)) in self._index[2]

    @functools.cached_property
    def _index(self) -> tuple[dict[int, list[int]], list[int], set[int]]:
        """The arrays' positions by their owner's id, those with no owner, and the locked ids."""
        families, unowned = {id(x): [i] for i, x in enumerate(self._arrays)}, list[int]()
        for i, x in enumerate(self._arrays):
            if type(x) is not np.ndarray or x.base is not None:
                owner = _owner_of(x)
                (unowned if owner is None else families.setdefault(id(owner), [])).append(i)
        return families, unowned, set(map(id, self._locked))

    def _check(self) -> None:
        if (marks := _marks(self._arrays, self._limit)) != self._marks:
            for i in self._sampled:
                (marks[i],) = _marks([self._arrays[i]], _SMALL)
            self._compare(self._arrays, marks, self._marks)

    def _compare(self, arrays: list[Array], marks: list[Any], earlier: list[Any]) -> None:
        if marks != earlier:
            pairs = zip(arrays, marks, earlier, strict=True)
            self._refuse({id(array): array for array, now, before in pairs if now != before})

    def _arm(self) -> None:
        self._marks = _marks(self._arrays, self._limit)
        self._sampled.clear()
        self._locked = self._locked if self.is_alone else []
        _set_writeable(self._locked, False)

    def unlock(self) -> None:
        _set_writeable(self._locked, True)

    def _refuse(self, changed: dict[int, Array]) -> None:
        if not self.is_alone:
            changed = {key: x for key, x in changed.items() if key not in self._added}
            for _, leaf, owner in walk(self._arguments):
                if isinstance(owner, Layer):  # the other thread may be training it
                    changed.pop(id(leaf), None)
        for array in changed.values():
            _calls.cache_clear()  # so that trying again is refused too
            raise ValueError(
                f"An argument of shape {array.shape} was written to through another name during "
                f"the call, but {_ADVICE}"
            )


@fast_path
def _lockable(arrays: list[Array]) -> list[Array]:
    """List what to make read-only: owners first, as a view cannot be unlocked before its own."""
    owners: list[Array] = []
    views: list[Array] = []
    for x in arrays:
        if not (isinstance(x, np.ndarray) and x.flags.writeable):
            continue
        if (owner := x.base) is None:
            owners.append(x)
        elif isinstance(owner, np.ndarray) and owner.flags.owndata and owner.flags.writeable:
            views.append(x)  # NumPy could not unlock a view of anything else
            owners += [owner] if owner.nbytes == x.nbytes else []
    return owners + views


@fast_path
def _set_writeable(arrays: list[Array], is_writeable: bool) -> None:
    for array in arrays:
        if not is_writeable or array.base is None or array.base.flags.writeable:
            array.setflags(is_writeable)


@fast_path
def _marks(arrays: list[Array], limit: int) -> list[Any]:
    """Return for each array something that a write to it changes."""
    marks = []
    for x in arrays:
        if not isinstance(x, np.ndarray):
            marks.append(x.write_mark(limit))
        elif x.nbytes <= _SMALL:
            marks.append(x.tobytes())
        elif x.nbytes <= limit:
            marks.append((_sample(x), _checksum(x)))
        else:
            marks.append(_sample(x))
    return marks


def _sample(x: Array) -> bytes:
    return x.flat[:: x.size // _SAMPLES | 1].tobytes()  # type: ignore[no-any-return]


def _checksum(x: Array) -> int:
    """Add up rows of words first, which goes at the speed of memory. A CRC is five times slower."""
    raw = x.ravel("K").view(np.uint8)
    whole = raw.size - raw.size % (8 * _ROW_WORDS)
    rows = raw[:whole].view(np.uint64).reshape(-1, _ROW_WORDS)
    sums = np.einsum("ij->j", rows)  # sum allocates a buffer in NumPy 2.0
    return zlib.crc32(raw[whole:].data, zlib.crc32(sums.data))


@functools.lru_cache(maxsize=1024)
def _calls(code: Any) -> Iterator[int]:
    return itertools.count(1)


def _owner_of(x: Array) -> Array | None:
    """Return the array that owns the memory of ``x``, if one of NumPy's does."""
    if not isinstance(x, np.ndarray):
        return None
    owner = x if x.base is None else x.base
    return owner if isinstance(owner, np.ndarray) and owner.flags.owndata else None


def may_overlap(a: Array, b: Array) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.may_share_memory(a, b)
    return isinstance(a, OnDevice) and isinstance(b, OnDevice)

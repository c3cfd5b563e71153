"""Keeping an operand for later, safe from what the user's code does to it meanwhile."""

import mmap
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np

from flux.core.borrowing import Guard
from flux.core.box import Box
from flux.core.operands import as_array, unlabelled
from flux.dtypes import kind_of
from flux.fast_paths import fast_path
from flux.tree.leaves import Array, OnDevice, Tree

_lenders: ContextVar[tuple[dict[int, Any], ...]] = ContextVar("lenders", default=())
_UNGUARDED = nullcontext()


class Loan:
    """The arrays that an eager call borrows, being too large to copy: weights, and the batch."""

    def __init__(self) -> None:
        self._arrays: list[Array] = []
        self._owners: dict[int, Any] = {}  # of the memory that is lent out

    def guarding(self, f: Any, arguments: Tree) -> AbstractContextManager[Any]:
        """Return a block in which ``f`` must not change them, so that a tape needs no copies."""
        return self._guarded(Guard(self._arrays, f, arguments)) if self._arrays else _UNGUARDED

    @contextmanager
    def _guarded(self, guard: Guard) -> Iterator[None]:
        token = _lenders.set((*_lenders.get(), self._owners))
        try:
            with guard:
                yield
        finally:
            _lenders.reset(token)

    @fast_path
    def borrow_all(self, arrays: list[Array]) -> list[Array]:
        """Return ``arrays`` themselves, for boxes to hold."""
        self._arrays += [x for x in arrays if not isinstance(x, Box) or isinstance(x, OnDevice)]
        if not self._arrays:
            return arrays
        return [
            x if type(x) is np.ndarray and x.dtype.isnative else as_array(unlabelled(x))
            for x in arrays
        ]

    def lend(self, leaf: Any) -> Any:
        """Return an array as a read-only one, and anything else as it is."""
        if not is_lendable(leaf):
            return leaf
        self._arrays.append(leaf)
        if isinstance(leaf, OnDevice):
            return leaf.read_only()
        view = as_array(leaf).view()
        view.flags.writeable = False
        self._owners[id(view.base)] = view.base
        return view


def is_lendable(leaf: Any) -> bool:
    """Tell whether ``leaf`` is an array of numbers with no behaviour of its own to lose."""
    if type(leaf) in (np.ndarray, np.memmap):
        return kind_of(leaf.dtype) in "fiubc"
    return isinstance(leaf, OnDevice)


def is_read_only(x: Any) -> bool:
    """Tell whether ``x`` is read-only, and so is all that it is a view of."""
    while isinstance(x, np.ndarray | memoryview):
        if isinstance(x, np.ndarray) and x.flags.writeable:
            return False
        x = x.base if isinstance(x, np.ndarray) else x.obj
    return x is None or (isinstance(x, bytes | mmap.mmap) and memoryview(x).readonly)


def capture(x: Any) -> Array:
    """Return ``x`` as an array that will not change: a copy, unless it is on loan."""
    array = as_array(x)
    is_locked = isinstance(array, np.ndarray) and not array.flags.writeable
    if is_locked and any(id(array.base) in owners for owners in _lenders.get()):
        return array
    return copied(array)


def copied(x: Any) -> Array:
    array = as_array(x)
    if isinstance(array, OnDevice):
        return array.snapshot()
    if 0 in array.strides and array.size:  # copy a broadcast's source, not its expansion
        source = array[tuple(slice(None) if step else slice(1) for step in array.strides)]
        return np.broadcast_to(source.copy(order="K"), array.shape)
    return array.copy(order="K")

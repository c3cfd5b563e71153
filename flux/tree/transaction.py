"""Transactions: the side effects of a step happen together with its update, or not at all.

Weights and the optimiser's state are written last, after every check, so they need no undoing.
What a step changes before that is buffers and random generators. It works on private drafts of the
buffers, which no other thread sees until it commits, and notes each generator's state to rewind to.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import numpy as np

from flux.system.interrupts import uninterrupted
from flux.tree.leaves import Array, OnDevice, StandIn
from flux.tree.streams import is_same_state, stream_of

T = TypeVar("T")

_LARGE_BYTES = 2**16
"""A compiled call borrows a buffer of this size, and does not make a draft just to read it."""


class Cell:
    """The contents of a buffer, or of a transaction's draft of it."""

    _value: Array
    _settled: Array = None
    """The value after the last update, while that of a later gradient waits for its own."""


class _Draft(Cell):
    def __init__(self, source: Cell) -> None:
        self._value, self._settled = source._value.copy(), source._settled
        self._first, self._mark = (self._value, self._settled), _mark(self._value)

    @property
    def is_changed(self) -> bool:
        is_same = self._value is self._first[0] and self._settled is self._first[1]
        return not is_same or self._mark is None or _mark(self._value) != self._mark


class WrittenDraft(_Draft):
    """A draft that differs from its source by one write, and is copied only if it is read."""

    is_changed = True

    def __init__(self, source: Cell, write: Callable[[Array], None]) -> None:
        self._original, self._write, self._settled = source._value, write, source._settled

    @functools.cached_property
    def written(self) -> Array:
        self._write(array := self._original.copy())
        return array

    @functools.cached_property
    def _value(self) -> Array:
        return self.written

    def write_in_place(self) -> None:
        if vars(self).keys().isdisjoint(("written", "_value")):
            self._write(self._original)
            self.written = self._original


Lender = Callable[[Cell, Array], Array]


class _Thread(threading.local):
    lender: Lender | None = None
    refusal: Callable[[], Exception] | None = None

    def __init__(self) -> None:
        self.open: list[Transaction] = []
        self.unsettled: dict[Any, tuple[Any, Any]] = {}
        """The state of each generator before and after the gradients that await an update."""


_thread = _Thread()


class Transaction:
    """A block that commits if it ends without an error, and else changes nothing. They nest."""

    __slots__ = ("_drafts", "_states")

    def __enter__(self) -> Self:
        self._drafts: dict[Cell, _Draft] = {}
        self._states: dict[Any, Any] = {}
        _thread.open.append(self)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        _thread.open.pop()
        if failure is None:
            self._commit()
        else:
            self._rewind()

    def changes(self) -> dict[Cell, Array]:
        """Return the value that each buffer had, of those that the block has written to so far."""
        outer = _thread.open[: _thread.open.index(self)]
        return {c: _seen_in(outer, c)._value for c, d in self._drafts.items() if d.is_changed}

    def _commit(self) -> None:
        for cell, draft in self._drafts.items():
            if draft.is_changed:
                self._publish(drafted(cell), draft)

    def _publish(self, target: Cell, draft: Cell) -> None:
        if isinstance(draft, WrittenDraft) and not _thread.open:
            draft.write_in_place()
        target._value, target._settled = _plain(draft._value), None

    def _rewind(self) -> None:
        for stream, state in self._states.items():
            stream.state = state


def provisionally(f: Callable[..., T], *args: Any) -> T:
    """Call a gradient in a transaction that the update which follows can still take back."""
    depth = len(_thread.open)
    try:
        with _Provisional():
            return f(*args)
    finally:
        del _thread.open[depth:]  # Ctrl-C is not held back here, and may cut the ``with`` short


class _Provisional(Transaction):
    __slots__ = ()

    def _commit(self) -> None:
        if self._drafts:
            uninterrupted(super()._commit)
        earlier, _thread.unsettled = _thread.unsettled, {}
        for stream, before in self._states.items():
            first, last = earlier.get(stream, (before, before))
            first = first if is_same_state(last, before) else before
            _thread.unsettled[stream] = first, stream.state

    def _publish(self, target: Cell, draft: Cell) -> None:
        settled = target._value if target._settled is None else target._settled
        target._value, target._settled = _plain(draft._value), settled


class Deferred(Transaction):
    """The transaction of a compiled call, whose arithmetic runs later than its Python.

    An error leaves what eager code would have done by then. But if the call ``is_abandoned``, by
    Ctrl-C or by a check that fails late, everything since its last update is taken back.
    """

    is_abandoned = False

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        self.is_abandoned |= failure is KeyboardInterrupt
        super().__exit__(None)
        if self.is_abandoned:
            self._rewind()

    def _publish(self, target: Cell, draft: Cell) -> None:
        value, settled = draft._value, draft._settled
        if settled is not None and (self.is_abandoned or has_failed(value)):
            value, settled = settled, None
        if not has_failed(value):
            target._value, target._settled = _plain(value), _plain(settled)


class Trial(Transaction):
    """A block that leaves no trace, unless it ``keeps_draws``: then the generators move on."""

    __slots__ = ("_keeps_draws",)

    def __init__(self, keeps_draws: bool = False) -> None:
        self._keeps_draws = keeps_draws

    def _commit(self) -> None:
        if not self._keeps_draws:
            self._rewind()


def settling(state: Iterable[Any], update: Callable[..., None], *args: Any) -> None:
    """Call ``update``. What its gradients drew, and did to ``state``, stands or falls with it."""
    waiting = [drafted(x) for x in state if isinstance(x, Cell) and seen(x)._settled is not None]
    unsettled, _thread.unsettled = _thread.unsettled, {}
    try:
        update(*args)
    except BaseException:
        for cell in waiting:
            cell._value = _plain(cell._settled)
        for stream, (before, after) in unsettled.items():
            if is_same_state(stream.state, after):
                stream.state = before
        raise
    finally:
        for cell in waiting:
            cell._settled = None
    if _thread.open and isinstance(call := _thread.open[-1], Deferred):
        call._states = {stream: stream.state for stream in call._states}


def seen(cell: Cell) -> Cell:
    """Return the version of ``cell`` that this thread sees, to read."""
    return _seen_in(_thread.open, cell)


def value_seen(cell: Cell) -> Array:
    """Return the value of ``cell`` as this thread sees it, for code that only reads it."""
    return seen(cell)._value


def drafted(cell: Cell) -> Cell:
    """Return the version of ``cell`` that this thread may write to."""
    if _thread.refusal is not None:
        raise _thread.refusal()
    if not _thread.open:
        return cell
    drafts = _thread.open[-1]._drafts
    if cell not in drafts:
        drafts[cell] = _Draft(seen(cell))
    return drafts[cell]


def handed_out(cell: Cell) -> Array:
    """Return the value of ``cell`` for code that may write to it in place."""
    value, lender = seen(cell)._value, _thread.lender
    if lender and value.nbytes >= _LARGE_BYTES and isinstance(value, np.ndarray | OnDevice):
        value = lender(cell, value)
    elif _thread.refusal is None:
        value = drafted(cell)._value
    return value if _thread.refusal is None else np.broadcast_to(value, value.shape)  # read-only


@contextmanager
def buffers_locked(refusal: Callable[[], Exception]) -> Iterator[None]:
    """In this block buffers are read-only, and assigning to one raises ``refusal()``."""
    earlier, _thread.refusal = _thread.refusal, refusal
    try:
        yield
    finally:
        _thread.refusal = earlier


def lend_through(lender: Lender | None) -> Lender | None:
    """Have large buffers handed out by ``lender``, which sees writes. Return the one before."""
    earlier, _thread.lender = _thread.lender, lender
    return earlier


def is_free_to_write(cell: Cell, array: Array) -> bool:
    """Tell whether ``array`` is the value of ``cell``, and no failure would need it as it is."""
    if seen(cell)._value is not array:
        return False
    return all(isinstance(t, Deferred) for t in _thread.open) or cell in _thread.open[-1]._drafts


def private_copy(cell: Cell, array: Array) -> Array:
    """Return a copy of such an ``array``, which takes its place in ``cell`` if it still has one."""
    return write_later(cell, lambda _: None).written if seen(cell)._value is array else array.copy()


def write_later(cell: Cell, write: Callable[[Array], None]) -> WrittenDraft:
    """Put off a ``write`` that cannot fail. If ``cell`` is not read again, it needs no copy."""
    draft = _thread.open[-1]._drafts[cell] = WrittenDraft(seen(cell), write)
    return draft


def enlist(rng: Any) -> None:
    """If ``rng`` is a NumPy generator, let the open transactions take back what it draws next."""
    if stream := stream_of(rng):
        for transaction in _thread.open:
            if stream not in transaction._states:
                transaction._states[stream] = stream.state


def has_failed(x: Any) -> bool:
    """Tell whether ``x``, after a compiled call, is an array that the call failed to compute."""
    return isinstance(x, StandIn) and x.has_failed()


def owned(array: Array) -> Array:
    """Return what a buffer keeps of ``array``: a copy, without its gradient."""
    array = array.for_buffer() if isinstance(array, StandIn) else array
    return array if isinstance(array, StandIn) else np.array(array)


def _plain(array: Array) -> Array:
    """Once the outermost transaction ends, what it recorded has been computed."""
    return owned(array) if isinstance(array, StandIn) and not _thread.open else array


def _seen_in(transactions: list[Transaction], cell: Cell) -> Cell:
    for transaction in reversed(transactions):
        if cell in transaction._drafts:
            return transaction._drafts[cell]
    return cell


def _mark(array: Array) -> Any:
    """Return something that a write in place would change, or ``None`` if there is no telling."""
    if isinstance(array, OnDevice):
        return array.owner().writes  # type: ignore[attr-defined]
    return array.tobytes() if isinstance(array, np.ndarray) else None

"""The library's random streams: one for all threads, and others that stand in for it."""

import functools
import itertools
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from flux.tree.leaves import Array, Shape
from flux.tree.transaction import enlist

_override: "ContextVar[np.random.Generator | None]" = ContextVar("override", default=None)


class Draws(NamedTuple):
    """A ``vmap`` in progress, each of whose examples must draw numbers of its own."""

    size: int
    box: Callable[[Array], Array]
    watched: dict[Any, bytes]
    """Generators that would draw once for all examples, each with a pickle of its state."""
    one: Callable[[Any], Array] | None = None
    """Where there is no ``size`` to ``box``: from a dtype to a 1 that is each example's own."""


draws: ContextVar[tuple[Draws, ...]] = ContextVar("draws", default=())


def seed(n: int) -> None:
    """Make a run repeatable: initial weights, shuffling and dropout all follow from ``n``.

    On any thread but the main one, it gives that thread a stream of its own. NumPy's global
    generator is the user's, and is neither used nor changed.
    """
    if threading.current_thread() is threading.main_thread() or _override.get() is not None:
        set_stream_state(np.random.PCG64(n).state)
    else:
        _override.set(np.random.default_rng(n))


def generator(rng: Any = None) -> "np.random.Generator":
    """Return ``rng`` as a generator, or this thread's stream if it is ``None``."""
    if rng is None:
        rng = _override.get() or _shared().for_this_thread()
    enlist(rng)
    stream = np.random.default_rng(rng)
    for batch in draws.get():
        batch.watched.setdefault(stream, pickle.dumps(stream))
    return stream


class _Shared:
    """The stream of all threads. While one of them trains, the others step aside from it."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng()
        self.release()

    def release(self) -> None:
        self.trainer: threading.Thread | None = None
        self._aside: WeakKeyDictionary[threading.Thread, np.random.Generator] = WeakKeyDictionary()
        self._jumps = itertools.count(1)

    def is_taken(self) -> bool:
        trainer = self.trainer
        return trainer not in (None, threading.current_thread()) and trainer.is_alive()

    def for_this_thread(self) -> "np.random.Generator":
        if not self.is_taken():
            return self.rng
        if (thread := threading.current_thread()) not in self._aside:
            far_ahead = self.rng.bit_generator.jumped(next(self._jumps))  # type: ignore[attr-defined]
            self._aside[thread] = np.random.default_rng(far_ahead)
        return self._aside[thread]


_shared = functools.cache(_Shared)  # on first use, as np.random is slow to import


def claim_stream() -> None:
    """Note that this thread trains, so that what others draw cannot change its results."""
    if _override.get() is None and not _shared().is_taken():
        _shared().trainer = threading.current_thread()


def stream_state() -> Any:
    """Return the state of the stream that training draws from, on whichever thread it runs."""
    return (_override.get() or _shared().rng).bit_generator.state


def set_stream_state(state: Any) -> None:
    if (rng := _override.get()) is None:
        rng = _shared().rng
        _shared().release()
    enlist(rng)
    rng.bit_generator.state = state


@contextmanager
def drawing_from(seed: Any) -> Iterator[None]:
    """Give this thread a stream of its own for the block, and leave the usual one where it is."""
    token = _override.set(np.random.default_rng(seed))
    try:
        yield
    finally:
        _override.reset(token)


def account_for(rng: Any) -> None:
    """Note that each example of a ``vmap`` got numbers of its own from ``rng``."""
    for batch in draws.get():
        batch.watched.pop(rng, None)


def for_each_example(method: str, shape: Shape, rng: Any) -> Array:
    """Draw float32 numbers by a generator's ``method``: inside ``vmap``, anew for each example."""
    rng, batches = generator(rng), draws.get()
    drawn = getattr(rng, method)((*(batch.size for batch in batches), *shape), np.float32)
    account_for(rng)
    for batch in batches:
        drawn = batch.box(drawn)
    return drawn

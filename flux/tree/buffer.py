"""State that is saved and moved but not trained, and the journal that lets a step undo it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from flux.tree.layer import describe
from flux.tree.leaves import Array, StandIn

_journal: ContextVar[dict["Buffer", Array] | None] = ContextVar("journal", default=None)


class Buffer:
    """An array in a model that is not a parameter: running statistics, a fixed table.

    Read and assign ``.value``. An assignment carries no gradient, and a training step that
    fails takes it back. The copies that ``gradient`` makes of a model share its buffers.
    """

    def __init__(self, array: Array) -> None:
        self._value = _own(array)

    @property
    def value(self) -> Array:
        """The array. Assigning to it stores a copy, without its gradient."""
        self._remember()  # the reader may write in place
        return self._value

    @value.setter
    def value(self, array: Array) -> None:
        self._remember()
        self._value = _own(array)

    def __repr__(self) -> str:
        return f"Buffer({describe(self._value)})"

    def _map_arrays(self, f: Callable[[Array], Array]) -> "Buffer":
        return Buffer(f(self._value))

    def _remember(self) -> None:
        journal = _journal.get()
        if journal is not None and self not in journal:
            journal[self] = self._value.copy()


def _own(array: Array) -> Array:
    array = array._for_buffer() if isinstance(array, StandIn) else array
    return array if isinstance(array, StandIn) else np.array(array)


class Transaction:
    """Within this block, writes to buffers stand only if the block ends without an error."""

    __slots__ = ("_token", "before")

    def __enter__(self) -> "Transaction":
        self.before: dict[Buffer, Array] = {}  # of each buffer that was read or written
        self._token = _journal.set(self.before)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        _journal.reset(self._token)
        if failure is not None:
            self.undo()
        for buffer, before in self.before.items():
            if (enclosing := _journal.get()) is not None:
                enclosing.setdefault(buffer, before)
            elif isinstance(buffer._value, StandIn):
                buffer._value = _own(buffer._value)

    def undo(self) -> None:
        for buffer, before in self.before.items():
            if self._takes_back(buffer._value):
                buffer._value = before

    def _takes_back(self, written: Array) -> bool:
        return True

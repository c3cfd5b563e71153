"""State that is saved and moved but not trained."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from flux.tree.leaves import Array, describe
from flux.tree.transaction import Cell, drafted, handed_out, owned, seen

T = TypeVar("T")


class Buffer(Cell):
    """An array in a model that is not a parameter: running statistics, a fixed table.

    Read and assign ``.value``. An assignment carries no gradient, and a training step that
    fails takes it back. The copies that ``gradient`` makes of a model share its buffers.
    """

    def __init__(self, array: Array) -> None:
        self._value = owned(array)

    @property
    def value(self) -> Array:
        """The array. Assigning to it stores a copy, without its gradient."""
        return handed_out(self)

    @value.setter
    def value(self, array: Array) -> None:
        cell = drafted(self)
        cell._value, cell._settled = owned(array), None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_value": seen(self)._value, "_settled": None}

    def __repr__(self) -> str:
        return f"Buffer({describe(seen(self)._value)})"

    def map_arrays(self, f: Callable[[Array], Array]) -> "Buffer":
        """Return a buffer that holds ``f`` of this one's value."""
        return Buffer(f(seen(self)._value))


class Facts(Buffer):
    """What a layer has learned from data, such as a vocabulary, kept as the bytes of JSON text.

    So every kind of file can hold it. It takes any size that is loaded, and stays on the host.
    """

    _parsed: tuple[Array, Any] = (None, None)

    def __init__(self, facts: Any = None) -> None:
        import json  # not with flux, which must load quickly

        super().__init__(np.frombuffer(json.dumps(facts).encode(), np.uint8))

    def parsed(self, parse: Callable[[Any], T]) -> T:
        """Return ``parse`` of the facts, which is called only when they have changed."""
        if self._parsed[0] is not self._value:
            import json

            self._parsed = self._value, parse(json.loads(self._value.tobytes()))
        return self._parsed[1]  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, Any]:
        return {"_value": self._value}

    def map_arrays(self, f: Callable[[Array], Array]) -> "Facts":
        """Return a copy. These bytes are no numbers to convert or to move."""
        twin = Facts()
        twin._value = self._value.copy()
        return twin

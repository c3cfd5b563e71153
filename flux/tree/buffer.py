"""State that is saved and moved but not trained."""

from collections.abc import Callable
from typing import Any

from flux.tree.leaves import Array, describe
from flux.tree.transaction import Cell, drafted, handed_out, owned, seen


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

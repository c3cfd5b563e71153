"""What counts as an array, and as a parameter, at the tips of a model."""

from types import FunctionType, NoneType
from typing import Any, Protocol, TypeAlias

import numpy as np

from flux.dtypes import kind_of

Array: TypeAlias = Any
"""A NumPy array, or one of our stand-ins for it. NumPy's own types cannot express the union."""

Tree: TypeAlias = Any
"""Any nesting of layers, dataclasses, lists, tuples and dicts."""

Shape: TypeAlias = tuple[int, ...]


class Scope(Protocol):
    """A gradient in progress. The copy of a model that it differentiates points to it."""

    open: bool


class StandIn:
    """Base of every box, such as a tracked or a device array, with the little a tree must know."""

    __slots__ = ()

    def detached(self) -> Array:
        """Return the same numbers, cut off from every gradient."""
        raise NotImplementedError

    def for_buffer(self) -> Array:
        """Return what a buffer keeps of this array."""
        return self.detached()

    def has_failed(self) -> bool:
        """Tell whether it comes from a compiled call that ended without computing it."""
        return False

    def scope(self) -> Scope | None:
        """Return the gradient that is being taken through this array, if any."""
        raise NotImplementedError


class OnDevice(StandIn):
    """Base of the arrays in a GPU's memory. Where others have a NumPy array, they may have one."""

    __slots__ = ()

    def fetched(self) -> Array:
        """Return a copy in the host's memory."""
        raise NotImplementedError

    def upload(self, array: Array) -> Array:
        """Return a copy of a NumPy ``array`` on this one's device."""
        raise NotImplementedError

    def snapshot(self) -> Array:
        """Return a copy, which costs nothing until one of the two is written to."""
        raise NotImplementedError

    def read_only(self) -> Array:
        raise NotImplementedError

    def viewed(self, lens: Any, probe: Any) -> Array:
        """Return what ``lens`` shows of it, sharing memory wherever NumPy would."""
        raise NotImplementedError

    def seen_like(self, view: Array) -> Array:
        """Return the part of it that ``view`` is of another array with the same layout."""
        raise NotImplementedError

    def assign(self, new: Array, view: Any) -> None:
        """Write ``new`` into its memory, or into a ``view`` of that."""
        raise NotImplementedError

    def set_rows(self, rows: Array, indices: list[Array]) -> None:
        """Write new ``rows`` at checked vectors of indices, whose repeats bring equal rows."""
        raise NotImplementedError

    def resident(self) -> Any:
        """Return where its numbers lie now, as its device's back end describes that."""
        raise NotImplementedError

    def blank(self) -> Array:
        """Return a NumPy array with the same strides, and any numbers."""
        raise NotImplementedError

    def write_mark(self, most_bytes: int) -> object:
        """Return something that a write changes, having read no more than this."""
        raise NotImplementedError

    def owner(self) -> object:
        """Return what it has in common with its views, and with no other array."""
        raise NotImplementedError

    def shares_memory(self, other: Any) -> bool:
        raise NotImplementedError


def device_name(x: Array) -> str:
    return getattr(x, "device", "cpu")


ARRAY_TYPES: tuple[type[Any], ...] = (np.ndarray, StandIn)


SETTINGS = frozenset({NoneType, bool, int, float, str, FunctionType, np.ufunc})
"""The commonest types of leaf that are no array, and hold no state."""


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, ARRAY_TYPES)


def is_parameter(leaf: Any) -> bool:
    return isinstance(leaf, ARRAY_TYPES) and kind_of(leaf.dtype) in "fc"


def describe(value: Any) -> str:
    """Spell an attribute briefly: an array by its type and shape, a function by its name."""
    if is_array(value):
        return f"{value.dtype}{list(value.shape)}"
    return getattr(value, "__name__", None) or briefly(value)


def briefly(value: Any) -> str:
    """``repr`` for a message: it shows no array's numbers, wherever in ``value`` that is."""
    if is_array(value) and value.ndim:
        return describe(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {briefly(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(briefly, value))}]"
    if type(value) is tuple:
        return f"({', '.join(map(briefly, value))}{',' * (len(value) == 1)})"
    return repr(value)

"""What counts as an array, and as a parameter, at the tips of a model."""

from typing import Any, Protocol, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array, or one of our stand-ins for it. NumPy's own types cannot express the union."""

Tree: TypeAlias = Any
"""Any nesting of layers, dataclasses, lists, tuples and dicts."""

Shape: TypeAlias = tuple[int, ...]


class Scope(Protocol):
    """A gradient in progress. The copy of a model that it differentiates points to it."""

    open: bool


class StandIn:
    """Base of the tracked, recorded and one-hot arrays, with the little a tree must know."""

    __slots__ = ()

    def _detached(self) -> Array:
        """Return the same numbers, cut off from every gradient."""
        raise NotImplementedError

    def _for_buffer(self) -> Array:
        """Return what a buffer keeps of this array."""
        return self._detached()

    def _scope(self) -> Scope | None:
        """Return the gradient that is being taken through this array, if any."""
        raise NotImplementedError


ARRAY_TYPES: tuple[type[Any], ...] = (np.ndarray, StandIn)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, ARRAY_TYPES)


def is_parameter(leaf: Any) -> bool:
    return isinstance(leaf, ARRAY_TYPES) and leaf.dtype.kind in "fc"

"""Boxes, which stand in for arrays: tracked, batched, recorded, one-hot and device arrays."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np

from flux.fast_paths import fast_path
from flux.tree.leaves import Array, OnDevice, Scope, StandIn, device_name


class Box(StandIn):
    """An array that belongs to a ``Trace``, which says what ``inner`` and ``node`` mean."""

    __slots__ = ("__weakref__", "inner", "links", "node", "trace_")

    @fast_path
    def __init__(self, value: Array, node: Any, trace: Any) -> None:
        self.inner = value
        self.node = node
        self.trace_ = trace
        self.links: Any = None

    # Every operation reads these, and a getter in C is twice as quick.
    shape: Any = property(attrgetter("inner.shape"))
    dtype: Any = property(attrgetter("inner.dtype"))

    @property
    @fast_path
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        return device_name(self.inner)

    def lacks(self, dtype: Any) -> bool:
        """Tell whether its device cannot hold arrays of ``dtype``."""
        return isinstance(self.inner, Box) and self.inner.lacks(dtype)

    def unwrapped(self) -> Array:
        """Return what this box stands for, one level down."""
        return self.inner

    def concrete(self) -> Array:
        """Return the NumPy or device array of its numbers, whatever that does to a gradient."""
        return concrete(self.unwrapped())

    def differentiated(self) -> bool:
        """Whether a gradient is being taken through this array."""
        return is_differentiated(self.inner)

    def scope(self) -> Scope | None:
        return self.inner.scope() if isinstance(self.inner, Box) else None

    def become_draft(self) -> None:
        """Turn into a box whose value is yet to be put together. See ``indexing/write_log.py``."""
        raise NotImplementedError

    def snapshot(self) -> "Box":
        """Return a box with the present value, out of the reach of later assignments."""
        twin = type(self)(self.inner, self.node, self.trace_)
        self.trace_.adopt(twin)
        return twin


def concrete(x: Array) -> Array:
    return x.concrete() if isinstance(x, Box) else x


def fetched(x: Array) -> Array:
    """Return the numbers on the host, for when Python itself needs them. A device is waited for."""
    x = concrete(x)
    return x.fetched() if isinstance(x, OnDevice) else x


def widest_float(x: Array) -> np.dtype[Any]:
    """Return float64, unless the device that holds ``x`` lacks it."""
    return np.dtype(np.float32 if isinstance(x, Box) and x.lacks(np.float64) else np.float64)


def is_traced(x: Any) -> bool:
    """Tell a box that stands for a value from an array, on any device, that has memory."""
    return isinstance(x, Box) and not isinstance(x, OnDevice)


def is_differentiated(x: Any) -> bool:
    """Tell whether turning ``x`` into a plain array would lose a gradient."""
    return isinstance(x, Box) and x.differentiated()


def create(like: Array, primitive: Callable[..., Array], *args: Array) -> Array:
    if isinstance(like, Box):
        return like.trace_.create(like, primitive, args)
    return primitive(*args)

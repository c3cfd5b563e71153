"""The entries of a tape."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Never

import numpy as np

from flux.core.box import Box
from flux.core.primitive import Primitive
from flux.fast_paths import fast_path
from flux.tree.leaves import Array


class Hollow:
    """What a tape keeps of an array whose numbers it has let go of."""

    __slots__ = ("dtype", "origin", "shape")

    @fast_path
    def __init__(self, x: Array) -> None:
        self.shape, self.dtype = x.shape, x.dtype
        self.origin = None if type(x) is np.ndarray else _origin_of(x)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, *_: Any, **__: Any) -> Never:
        raise TypeError("A derivative uses a value that is not among its primitive's `reads`.")

    __eq__ = __array__  # or a mask made from it would be quietly false


class Node:
    """One application of a primitive. With none, it is a source that gradients stop at."""

    __slots__ = ("args", "out", "parents", "primitive", "tangent")

    tangent: Array
    """In a forward pass: how its result changes."""

    @fast_path
    def __init__(
        self,
        primitive: Primitive | None,
        out: Array,
        args: Any = (),
        parents: Any = (),
    ) -> None:
        self.primitive: Any = primitive
        self.out = out
        self.args = args
        self.parents: list[tuple[int, Node]] = parents  # operand number and its node

    def origin(self) -> Any:
        """Return the source line of its result, if that was recorded under ``profile``."""
        return _origin_of(self.out)

    def release(self) -> None:
        self.out = None
        self.args = ()
        self.parents = []


def ancestry(nodes: Sequence[Node], results: Iterable[Node]) -> list[Node]:
    """List those of a tape's ``nodes`` that ``results`` were made from, themselves included."""
    reached = set(results)
    for node in reversed(nodes):
        if node in reached:
            reached.update(parent for _, parent in node.parents)
    return [node for node in nodes if node in reached]


def _origin_of(value: Array) -> Any:
    while isinstance(value, Box) and not value.trace_.is_lazy and value.inner is not None:
        value = value.inner  # tracked by an outer gradient, or mapped
    return getattr(value.node if isinstance(value, Box) else value, "origin", None)

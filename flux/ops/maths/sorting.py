"""Primitives that give positions: those that sort, partition or search."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flux.core.primitive import DType, Operands, Parametrised, Stackable, Typed
from flux.core.sized import Sized
from flux.ops.checks import INDEX
from flux.tree.leaves import Array, Shape


class Permutation(Stackable):
    """Positions that rearrange each lane along a negative ``axis``."""

    axis: int
    differentiable = False

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape, INDEX


class ArgSort(Permutation):
    kind: str | None = "stable"

    def value(self, x: Array) -> Array:
        return x.argsort(self.axis, self.kind)


class _Partition(Permutation, Sized):
    kth: Shape
    sized = ("kth",)


class ArgPartition(_Partition):
    def value(self, x: Array) -> Array:
        return x.argpartition(np.array(self.kth, INDEX), self.axis)


class PartitionSources(_Partition):
    """Where each entry of ``np.partition`` lay. ``np.argpartition`` may give another order."""

    def value(self, x: Array) -> Array:
        parted, order = np.partition(x, np.array(self.kth, INDEX), self.axis), ArgSort(self.axis)
        sources = np.empty(x.shape, INDEX)
        np.put_along_axis(sources, order(parted), order(x), self.axis)
        return sources


class SearchSorted(Parametrised):
    side: Any
    differentiable = False

    def value(self, a: Array, v: Array) -> Array:
        return np.searchsorted(a, v, self.side)

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[1].shape, INDEX

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array | None:
        return None if mapped[0] else self(*args)

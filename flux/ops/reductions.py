"""Primitives that fold axes away."""

import functools
import math
from typing import ClassVar

import numpy as np

from flux.core.box import create
from flux.core.primitive import DType, Linear, Operands, Parametrised, Primitive, Tangents, Typed
from flux.dtypes import SINGLE, is_half, kind_of
from flux.ops import elementwise
from flux.ops.elementwise import Elementwise, cast, times, where
from flux.ops.shapes import Iota, broadcast, move_axes, reshape
from flux.tree.leaves import Array, Shape

_LONG_SUM = 1024


class Reduce(Parametrised):
    """Folds ``axes`` with ``combine``, keeping the dtype."""

    axes: Shape
    keepdims: bool = False
    combine: ClassVar[Elementwise]

    def value(self, x: Array) -> Array:
        if is_half(x.dtype):  # NumPy would round after each term
            return self.value(x.astype(SINGLE)).astype(x.dtype)
        return self.combine.like.reduce(x, self.axes, x.dtype, None, self.keepdims)

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        shape = args[0].shape
        if self.combine.like.identity is None and any(shape[axis] == 0 for axis in self.axes):
            raise ValueError(f"zero-size array to reduction {self.combine} which has no identity")
        dropped = tuple(size for axis, size in enumerate(shape) if axis not in self.axes)
        return self.kept(shape) if self.keepdims else dropped, args[0].dtype

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array:
        slopes = self.vjp(0, np.ones_like(out), out, args)  # each element reaches one result
        return Sum(self.axes, self.keepdims)(times(tangents[0], slopes))

    def kept(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))

    def start(self, dtype: DType) -> float:
        """Return the number that a kernel's fold begins with."""
        return self.combine.like.identity  # type: ignore[no-any-return]

    def over_batch(self, size: int) -> Primitive:
        return type(self)(tuple(axis + 1 for axis in self.axes), self.keepdims)


class Sum(Linear, Reduce):
    combine = elementwise.add

    def value(self, x: Array) -> Array:
        # Along outer axes NumPy adds one term after another, and float32 would lose digits.
        is_long = x.size > _LONG_SUM and math.prod([x.shape[a] for a in self.axes]) > _LONG_SUM
        if is_long and x.dtype == np.float32 and len(self.axes) < x.ndim:
            return x.sum(self.axes, np.float64, keepdims=self.keepdims).astype(np.float32)
        return Reduce.value(self, x)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        shape = args[0].shape
        return broadcast(reshape(g, self.kept(shape)) if g.shape else g, shape)


class Prod(Reduce):
    combine = elementwise.multiply

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        (x,) = args
        front = move_axes(x, self.axes, 0)
        count = math.prod(front.shape[: len(self.axes)])
        factors = reshape(front, (count, *front.shape[len(self.axes) :]))
        others = reshape(_product_of_others(factors), front.shape)
        others = np.moveaxis(others, range(len(self.axes)), self.axes)
        return times(reshape(g, self.kept(x.shape)), others)


def _product_of_others(x: Array) -> Array:
    """For each row, the product of all other rows. It halves, since dividing fails at zero."""
    rows, room = x.shape[0], 1
    if rows <= 1:
        return np.ones_like(x)
    while room < rows:  # a power of two, so that many lengths have one graph
        room *= 2
    padded = x if room == rows else np.concatenate([x, np.ones_like(x[: room - rows])])
    low, high = padded[: room // 2], padded[room // 2 :]
    rest = _product_of_others(low * high)
    return np.concatenate([rest * high, rest * low])[:rows]


class Extreme(Reduce):
    """The greatest or least element. Ties share the gradient equally."""

    def value(self, x: Array) -> Array:
        if self.axes == (1,) and x.ndim == 2 and x.shape[1] < 32 < len(x):
            best = self.combine.like.reduce(x.T.copy())  # NumPy is slow along short rows
            return best[:, None] if self.keepdims else best
        return super().value(x)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        kept = self.kept(args[0].shape)
        winners = args[0] == reshape(out, kept)
        count = Sum(self.axes, keepdims=True)(cast(winners, g.dtype))
        return where(winners, reshape(g, kept) / count, 0)

    def start(self, dtype: DType) -> float:
        low, high = (-math.inf, math.inf) if kind_of(dtype) == "f" else (0, 1)
        if dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return low if self.combine is elementwise.maximum else high


class Max(Extreme):
    combine = elementwise.maximum


class Min(Extreme):
    combine = elementwise.minimum


class ArgExtreme(Parametrised):
    """The position of the first greatest or least element along ``axis``, or of the first NaN."""

    extreme: type[Extreme]
    axis: int
    differentiable = False

    def value(self, x: Array) -> Array:
        return x.argmax(self.axis) if self.extreme is Max else x.argmin(self.axis)

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return self.extreme((self.axis,)).infer(*args)[0], np.dtype(np.int64)

    def decompose(self, x: Array) -> Array:
        size = x.shape[self.axis]
        positions = create(x, Iota((size,) + (1,) * (x.ndim - 1 - self.axis)))
        found = (x == self.extreme((self.axis,), keepdims=True)(x)) | (x != x)
        return Min((self.axis,))(where(found, positions, size))

    def over_batch(self, size: int) -> Primitive:
        return ArgExtreme(self.extreme, self.axis + 1)


def unbroadcast(g: Array, shape: Shape) -> Array:
    """Sum ``g`` back to the ``shape`` that it was broadcast from."""
    added = len(g.shape) - len(shape)
    if g.shape[added:] == shape:
        return _sum_leading(added)(g)
    stretched = (added + axis for axis, size in enumerate(shape) if size != g.shape[added + axis])
    return reshape(Sum((*range(added), *stretched), keepdims=True)(g), shape)


@functools.cache
def _sum_leading(count: int) -> Sum:
    return Sum(tuple(range(count)))

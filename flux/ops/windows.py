"""Sliding windows over the spatial axes of ``(N, *space, C)``, which convolve and pool."""

import math
from collections.abc import Sequence

import numpy as np

from flux.core.box import create
from flux.core.primitive import Linear, Operands, Parametrised
from flux.core.sizes import is_same
from flux.core.spans import span, span_from
from flux.ops.elementwise import Cast, cast, where
from flux.ops.gathering import RowWise
from flux.ops.reductions import Max, Min
from flux.ops.shapes import Iota, Layout, Shaped, Slice, Transpose, Unslice, View, reshape, whole
from flux.tree.leaves import Array, Shape


class Windows(View, RowWise, Parametrised):
    """Every window, as a view of shape ``(N, *positions, *size, C)``."""

    size: Shape
    stride: Shape
    dilation: Shape

    def value(self, x: Array) -> Array:
        shape, strides, _ = self.layout(Layout(x.shape, x.strides))
        return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return Overlap(args[0].shape, self)(g)

    def layout(self, source: Layout) -> Layout:
        (batch, *space, channels), (outer, *steps, inner) = source.shape, source.strides
        axes = zip(space, self.size, self.stride, self.dilation, strict=True)
        positions = ((length - d * (k - 1) - 1) // s + 1 for length, k, s, d in axes)
        between = (step * s for step, s in zip(steps, self.stride, strict=True))
        within = (step * d for step, d in zip(steps, self.dilation, strict=True))
        shape = (batch, *positions, *self.size, channels)
        return Layout(shape, (outer, *between, *within, inner), source.offset)


class Overlap(Linear, Shaped):
    """Zeros of ``shape`` with every window added in its place: the adjoint of ``Windows``."""

    windows: Windows

    def value(self, parts: Array) -> Array:
        rank, windows = len(self.windows.size), self.windows
        positions = parts.shape[1 : 1 + rank]
        if windows.stride == windows.size and set(windows.dilation) == {1}:
            return self._tiled(parts, positions)
        # One pass for each cell of a window, or for each window, whichever are fewer.
        by_cell = math.prod(windows.size) <= math.prod(positions)
        cells, spots = (windows.size, windows.dilation), (positions, windows.stride)
        (counts, gaps), (lengths, steps) = (cells, spots) if by_cell else (spots, cells)
        batch, channels = span(0, self.shape[0]), span(0, self.shape[-1])
        places, patches = [], []
        for at in np.ndindex(counts):
            axes = zip(at, gaps, lengths, steps, strict=True)
            spans = (span_from(i * gap, n, step) for i, gap, n, step in axes)
            places.append((batch, *spans, channels))
            inside = (*whole(lengths), *at) if by_cell else (*at, *whole(lengths))
            patches.append(Slice((batch, *inside, channels))(parts))
        return Unslice(self.shape, tuple(places))(*patches)

    decompose = value

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return self.windows(g)

    def _tiled(self, parts: Array, positions: Shape) -> Array:
        """Lay windows that abut side by side, with nothing to add."""
        rank = len(positions)
        paired = (axis for i in range(1, rank + 1) for axis in (i, i + rank))
        lengths = (n * k for n, k in zip(positions, self.windows.size, strict=True))
        covered = (self.shape[0], *lengths, self.shape[-1])
        tiled = reshape(Transpose((0, *paired, 2 * rank + 1))(parts), covered)
        return (
            tiled if is_same(covered, self.shape) else Unslice(self.shape, (whole(covered),))(tiled)
        )

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        rows = reshape(args[0], (size * self.shape[0], *args[0].shape[2:]))
        merged = Overlap((rows.shape[0], *self.shape[1:]), self.windows)
        return reshape(merged(rows), (size, *self.shape))


class FirstMax(Max):
    """A maximum whose gradient goes to the first of its ties alone, as in pooling."""

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        (x,), kept = args, self.kept(args[0].shape)
        folded = tuple(size if axis in self.axes else 1 for axis, size in enumerate(x.shape))
        order = create(x, Iota(folded))
        order = cast(order, np.int32) if order.size < 2**31 else order  # as wide as a float32
        is_best = (x == reshape(out, kept)) | (x != x)
        candidates = where(is_best, order, create(x, Cast(order.dtype), order.size))
        return where(order == Min(self.axes, keepdims=True)(candidates), reshape(g, kept), 0)

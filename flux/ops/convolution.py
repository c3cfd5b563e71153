"""Convolution as a primitive, whose transpose is again made of convolutions."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flux.core.primitive import Bilinear, DType, Operands, Typed, repeated
from flux.core.sized import Sized
from flux.core.sizes import is_fixed, is_same, least, most
from flux.core.spans import Span, count, span, span_from
from flux.ops.products import product
from flux.ops.reductions import Sum
from flux.ops.shapes import Layout, SetSlice, Slice, Unslice, move_axes, reshape, whole
from flux.ops.windows import Windows
from flux.tree.leaves import Array, Shape

Margins = tuple[tuple[int, int], ...]


class Convolve(Bilinear, Sized):
    """Cross-correlates ``(N, *space, in)`` with a weight ``(*kernel, in // groups, out)``.

    It decomposes into a product with a view of the windows, which the CPU reads where they lie.
    """

    stride: Shape
    dilation: Shape
    margins: Margins
    """Zeros to add at the ends of each spatial axis. One below zero crops."""
    groups: int
    sized = ("margins",)

    def value(self, x: Array, weight: Array) -> Array:
        *_, per_group, outputs = weight.shape
        if self._is_narrow(weight.shape):
            return self._tap_by_tap(x, weight)
        windows = self._windows(x, weight.shape)
        result = (*windows.shape[: x.ndim - 1], outputs)
        if self._is_direct(weight.shape):
            split = reshape(weight, (*weight.shape[:-1], self.groups, outputs // self.groups))
            terms = self._split(windows, per_group) * move_axes(split, (x.ndim - 1,), x.ndim - 2)
            taps = range(x.ndim - 1, 2 * x.ndim - 3)
            return reshape(Sum((*taps, terms.ndim - 2))(terms), result)
        y = product(self._columns(windows, per_group), self._stacked(weight))
        return reshape(y if self.groups == 1 else move_axes(y, (0,), 1), result)

    decompose = value

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        x, weight = args
        view = Windows(weight.shape[:-2], self.stride, self.dilation)
        windows = view.layout(Layout.dense(_resized(x.shape, self.margins))).shape
        return (*windows[: len(x.shape) - 1], weight.shape[-1]), x.dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        x, weight = args
        if i == 0:
            return self.transposed(g, weight, x.shape[1:-1])
        windows, per_group = self._windows(x, weight.shape), weight.shape[-2]
        if self._is_direct(weight.shape):
            positions, taps = g.shape[:-1], (1,) * (x.ndim - 2)
            split = reshape(g, (*positions, *taps, self.groups, 1, g.shape[-1] // self.groups))
            # Row by row first, since a short sum needs no wider accumulator.
            rows = Sum((x.ndim - 2,))(self._split(windows, per_group) * split)
            total = Sum(tuple(range(x.ndim - 2)))(rows)
            return reshape(move_axes(total, (x.ndim - 2,), x.ndim - 1), weight.shape)
        total = product(self._columns(windows, per_group).mT, self._stacked(g))
        return reshape(total if self.groups == 1 else move_axes(total, (0,), 1), weight.shape)

    def transposed(self, y: Array, weight: Array, space: Shape) -> Array:
        """Apply the adjoint, which gives an array with the spatial axes ``space``.

        The cells of one phase of the stride all meet the same taps, so each phase is a plain
        convolution, and no work is spent on zeros between the cells of ``y``.
        """
        *size, per_group, outputs = weight.shape
        rank, channels = len(size), per_group * self.groups
        grouped = reshape(weight, (*size, per_group, self.groups, outputs // self.groups))
        swapped = move_axes(grouped, (rank + 2, rank + 1), rank)
        swapped = reshape(swapped, (*size, outputs // self.groups, channels))
        settings = space, y.shape[1:-1], size, self.stride, self.dilation, self.margins
        places, parts = [], []
        for phase in itertools.product(*itertools.starmap(_phases, zip(*settings, strict=True))):
            cells, taps, dilation, margins = zip(*phase, strict=True)
            kernel = Slice((*taps, *whole(swapped.shape[rank:])))(swapped)
            places.append((span(0, y.shape[0]), *cells, span(0, channels)))
            parts.append(Convolve((1,) * rank, dilation, margins, self.groups)(y, kernel))
        shape = (y.shape[0], *space, channels)
        if parts and is_same(parts[0].shape, shape):
            return parts[0]
        if parts and all(is_fixed(low) for low, _ in self.margins):
            return Unslice(shape, tuple(places))(*parts)
        total = np.zeros_like(y, shape=shape)  # which phase comes first may change with the size
        for place, part in zip(places, parts, strict=True):
            total = SetSlice(place)(total, part)
        return total

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        x, weight = args
        if not mapped[1]:
            y = self(reshape(x, (size * x.shape[1], *x.shape[2:])), weight)
            return reshape(y, (size, x.shape[1], *y.shape[1:]))
        # Each example's weight becomes a further group of channels.
        groups = self.groups * size if mapped[0] or self.groups > 1 else 1
        x = repeated(x, size) if groups > 1 and not mapped[0] else x
        inputs = _among_channels(x) if x.ndim > weight.ndim - 1 else x
        y = Convolve(self.stride, self.dilation, self.margins, groups)(
            inputs, _among_channels(weight)
        )
        return move_axes(reshape(y, (*y.shape[:-1], size, weight.shape[-1])), (y.ndim - 1,), 0)

    def _is_direct(self, weight: Shape) -> bool:
        """Tell whether a register tile would be mostly empty, as in a depthwise convolution."""
        outputs = weight[-1] // self.groups
        return outputs == 1 or (self.groups > 1 and weight[-2] == 1 and outputs < 4)

    def _is_narrow(self, weight: Shape) -> bool:
        """Tell whether the outputs fill at most half a vector, and each has many terms."""
        *others, taps, inputs, outputs = weight
        is_plain = self.groups == 1 and self.stride[-1] == 1 and taps > 1
        is_lean = taps * outputs <= min(32, 2 * inputs)  # or the shares would outgrow the input
        return is_plain and is_lean and outputs <= 8 and math.prod(others) * inputs >= 16

    def _tap_by_tap(self, x: Array, weight: Array) -> Array:
        """Give each tap of the last axis outputs of its own, and then add them up, shifted."""
        *others, taps, inputs, outputs = weight.shape
        rank, last = x.ndim - 2, self.margins[-1]
        wide = reshape(move_axes(weight, (rank - 1,), rank), (*others, 1, inputs, taps * outputs))
        shares = Convolve(self.stride, self.dilation, (*self.margins[:-1], (0, 0)), 1)(x, wide)
        shares = _with_margins(shares, (*[(0, 0)] * (rank - 1), last))
        *leading, cells, _ = shares.shape
        rows = reshape(shares, (math.prod(leading), cells * taps, outputs))
        y = Sum((2,))(Windows((taps,), (taps,), (self.dilation[-1] * taps + 1,))(rows))
        return reshape(y, (*leading, *y.shape[1:]))

    def _windows(self, x: Array, weight: Shape) -> Array:
        return Windows(weight[:-2], self.stride, self.dilation)(_with_margins(x, self.margins))

    def _split(self, windows: Array, per_group: int) -> Array:
        return reshape(windows, (*windows.shape[:-1], self.groups, per_group, 1))

    def _columns(self, windows: Array, per_group: int) -> Array:
        """Return for each group a matrix with a row for each window."""
        rank = (windows.ndim - 2) // 2
        rows, taps = math.prod(windows.shape[: rank + 1]), math.prod(windows.shape[rank + 1 : -1])
        if self.groups == 1:
            return reshape(windows, (rows, taps * per_group))
        split = reshape(windows, (*windows.shape[:-1], self.groups, per_group))
        by_group = move_axes(split, (windows.ndim - 1,), 0)
        return reshape(by_group, (self.groups, rows, taps * per_group))

    def _stacked(self, x: Array) -> Array:
        """Return for each group a matrix of its share of the last axis."""
        rows, columns = math.prod(x.shape[:-1]), x.shape[-1] // self.groups
        if self.groups == 1:
            return reshape(x, (rows, columns))
        return move_axes(reshape(x, (rows, self.groups, columns)), (1,), 0)


class _Phase(NamedTuple):
    """Along one axis: some cells of a transpose's result, and the convolution that gives them."""

    cells: Span
    taps: range
    dilation: int
    margins: tuple[int, int]


def _phases(
    length: int, given: int, size: int, stride: int, dilation: int, margins: tuple[int, int]
) -> list[_Phase]:
    """Cell ``i`` of the operand and tap ``j`` meet in cell ``i * stride + j * dilation - low``."""
    low, common = margins[0], math.gcd(stride, dilation)
    phases = []
    for first_tap in range(min(size, stride // common)):
        taps = range(first_tap, size, stride // common)[::-1]
        cells = span((first_tap * dilation - low) % stride, length, stride)
        before = (taps[0] * dilation - low - cells.start) // stride
        reach = (len(taps) - 1) * (dilation // common)
        after = count(cells) + reach - before - given
        phases += [_Phase(cells, taps, dilation // common, (before, after))] if cells else []
    return sorted(phases, key=lambda phase: phase.cells.start) if is_fixed(low) else phases


def _resized(shape: Shape, margins: Margins) -> Shape:
    space = (low + n + high for n, (low, high) in zip(shape[1:-1], margins, strict=True))
    return shape[0], *space, shape[-1]


def _with_margins(x: Array, margins: Margins) -> Array:
    shape = _resized(x.shape, margins)
    axes = list(zip(x.shape, ((0, 0), *margins, (0, 0)), strict=True))
    kept = tuple(span(most(-low, 0), old + least(high, 0)) for old, (low, high) in axes)
    if not all(kept[1:-1]):
        return np.zeros_like(x, shape=shape)
    x = x if is_same(tuple(map(count, kept)), x.shape) else Slice(kept)(x)
    place = tuple(
        span_from(most(low, 0), n) for n, (_, (low, _)) in zip(x.shape, axes, strict=True)
    )
    return x if is_same(x.shape, shape) else Unslice(shape, (place,))(x)


def _among_channels(x: Array) -> Array:
    """Merge the first axis into the last, as its outer part."""
    moved = move_axes(x, (0,), x.ndim - 2)
    return reshape(moved, (*moved.shape[:-2], x.shape[0] * x.shape[-1]))

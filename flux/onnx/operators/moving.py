"""Primitives that move elements: views, joins, gathers and scatters."""

import functools
import math
from typing import Any

import numpy as np

from flux.core.primitive import broadcast_shapes
from flux.core.sizes import is_fixed, is_same
from flux.core.spans import SPANS, count
from flux.loops.body import Type
from flux.onnx.operators.elementwise import computable
from flux.onnx.writer import INT, Stored, Value, Writer, shared_order, translates, without_axes
from flux.ops.elementwise import cast
from flux.ops.gathering import Gather, Put, ScatterAdd, ScatterExtreme, ScatterProd, gather
from flux.ops.reductions import Max
from flux.ops.rows import SetRows, in_order
from flux.ops.shapes import (
    Broadcast,
    Concatenate,
    Index,
    Iota,
    Reshape,
    SetSlice,
    Slice,
    Transpose,
    Unslice,
    move_axes,
)
from flux.ops.windows import Windows
from flux.tree.leaves import Array, Shape


def reshaped(w: Writer, name: str, shape: Shape) -> str:
    if sum(not is_fixed(n) for n in shape) == 1 and not any(is_same(n, 0) for n in shape):
        return w.add("Reshape", name, w.integers([n if is_fixed(n) else -1 for n in shape]))
    return w.add("Reshape", name, w.vector(shape), allowzero=1)


@translates(Reshape)
def _reshape(w: Writer, primitive: Reshape, x: Value) -> Any:
    shape = primitive.shape
    if is_same(shape, x.shape):
        return x
    old, new = ([a for a, n in enumerate(s) if not is_same(n, 1)] for s in (x.shape, shape))
    if x.order == tuple(range(x.ndim)) or not is_same(
        *(tuple(s[a] for a in axes) for s, axes in ((x.shape, old), (shape, new)))
    ):
        return reshaped(w, w.name(x), shape)
    # Only axes of length 1 come or go, so the others can stay as they are stored.
    order = [new[old.index(axis)] for axis in x.order if axis in old]
    ones = [axis for axis in range(len(shape)) if axis not in new]
    order = [*ones[: 0 in ones], *order, *ones[0 in ones :]]
    return Stored(
        reshaped(w, w.name(x, order=x.order), tuple(shape[a] for a in order)), tuple(order)
    )


@translates(Transpose)
def _transpose(w: Writer, primitive: Transpose, x: Value) -> Stored:
    return Stored(x.node.content, tuple(map(primitive.axes.index, x.order)))


@translates(Broadcast)
def _broadcast(w: Writer, primitive: Broadcast, x: Value) -> Any:
    shape = primitive.shape
    if is_same(shape, x.shape):
        return x
    order = x.order if x.ndim == len(shape) else tuple(range(len(shape)))
    return Stored(w.add("Expand", w.name(x, order=order), w.vector(shape[a] for a in order)), order)


@translates(Iota)
def _iota(w: Writer, primitive: Iota) -> str:
    flat = w.add("Range", w.name(0), w.name(math.prod(primitive.shape)), w.name(1))
    return flat if len(primitive.shape) == 1 else reshaped(w, flat, primitive.shape)


@translates(Slice)
def _slice(w: Writer, primitive: Slice, x: Value) -> Any:
    entries = [entry for entry in primitive.index if entry is not None]
    cuts = []
    for axis, (entry, size) in enumerate(zip(entries, x.shape, strict=True)):
        place = x.order.index(axis)
        if not isinstance(entry, SPANS):
            cuts.append((entry, entry + 1, place, 1))
        elif is_fixed(entry.step) and entry.step < 0:  # from the end, since -1 would mean the last
            cuts.append((entry.start, entry.stop - size, place, entry.step))
        elif not is_same((entry.start, count(entry), entry.step), (0, size, 1)):
            cuts.append((entry.start, entry.stop, place, entry.step))
    name = w.name(x, order=x.order)
    if cuts:
        name = w.add("Slice", name, *map(w.vector, zip(*cuts, strict=True)))
    if dropped := [axis for axis, entry in enumerate(entries) if not isinstance(entry, SPANS)]:
        name = w.add("Squeeze", name, w.integers([*map(x.order.index, dropped)]))
    left = [entry for entry in primitive.index if entry is None or isinstance(entry, SPANS)]
    kept = [axis for axis, entry in enumerate(left) if entry is not None]
    order = [kept[axis] for axis in without_axes(x.order, dropped)]
    if added := [axis for axis, entry in enumerate(left) if entry is None]:
        name = w.add("Unsqueeze", name, w.integers(added))
        for axis in added:
            order.insert(axis, axis)
    return Stored(name, tuple(order))


@translates(Concatenate)
def _concatenate(w: Writer, primitive: Concatenate, *parts: Value) -> Stored:
    order = shared_order(parts)
    names = (w.name(x, order=order) for x in parts)
    return Stored(w.add("Concat", *names, axis=order.index(primitive.axis)), order)


def padded(w: Writer, x: Value, margins: Any, fill: Any = 0, mode: str = "constant") -> Value:
    """``margins`` has a low and a high one for each axis."""
    widths = w.vector(margins[axis][side] for side in (0, 1) for axis in x.order)
    dtype = computable(x.dtype)
    value = [w.name(fill, dtype)] if mode == "constant" else []
    name = w.add("Pad", w.name(x, dtype, x.order), widths, *value, mode=mode)
    shape = tuple(n + sum(ends) for n, ends in zip(x.shape, margins, strict=True))
    return cast(w.value(name, Type(shape, dtype), x.order), x.dtype)  # type: ignore[no-any-return]


def _margins_around(index: Index, shape: Shape) -> list[tuple[Any, Any]] | None:
    if all(isinstance(entry, SPANS) and is_same(entry.step, 1) for entry in index):
        return [(i.start, size - i.stop) for i, size in zip(index, shape, strict=True)]  # type: ignore[union-attr]
    return None


def _flat(x: Array) -> Array:
    return Reshape((math.prod(x.shape),))(x)


def _scattered(w: Writer, x: Value, rows: Value, indices: Any, reduction: str = "none") -> Value:
    """Store or fold ``rows`` into a copy of ``x``, at indices of its leading axes."""
    places, dtype = _stacked(w, indices), computable(x.dtype)
    rows = Broadcast((*places.shape[:-1], *x.shape[len(indices) :]))(rows)
    names = w.name(x, dtype), w.name(places), w.name(rows, dtype)
    name = w.add("ScatterND", *names, reduction=reduction)
    return cast(w.value(name, Type(x.shape, dtype)), x.dtype)  # type: ignore[no-any-return]


def _stacked(w: Writer, indices: Any) -> Array:
    shape = broadcast_shapes(*(index.shape for index in indices))
    columns = [Reshape((*shape, 1))(Broadcast(shape)(cast(index, INT))) for index in indices]
    join = Concatenate(len(shape), tuple(range(len(columns) + 1)))
    return join(*columns) if len(columns) > 1 else columns[0]


def _filled(w: Writer, shape: Shape, value: Any, dtype: Any) -> Value:
    return w.apply(Broadcast(shape), [np.array(value, dtype)])  # type: ignore[no-any-return]


@translates(SetSlice)
def _set_slice(w: Writer, primitive: SetSlice, x: Value, values: Value) -> Any:
    region = Slice(primitive.index).infer(x.node)[0]
    values, (maker, operands) = Broadcast(region)(values), x.made_by()
    is_filled = isinstance(maker, Broadcast) and not operands[0].ndim
    if is_filled and (margins := _margins_around(primitive.index, x.shape)):
        return padded(w, values, margins, operands[0])
    positions = Slice(primitive.index)(w.apply(Iota(x.shape), []))
    return Reshape(x.shape)(_scattered(w, _flat(x), _flat(values), [_flat(positions)]))


@translates(Unslice)
def _unslice(w: Writer, primitive: Unslice, *patches: Value) -> Array:
    zeros = _filled(w, primitive.shape, 0, patches[0].dtype)
    pairs = zip(primitive.places, patches, strict=True)
    return functools.reduce(np.add, (SetSlice(place)(zeros, patch) for place, patch in pairs))


@translates(Gather)
def _gather(w: Writer, primitive: Gather, table: Value, *indices: Value) -> Any:
    if len(indices) > 1:
        return w.add("GatherND", w.name(table), w.name(_stacked(w, indices)))
    if table.is_constant:
        return w.add("Gather", w.name(table), w.name(indices[0], INT), axis=0)
    (index,), place = indices, table.order.index(0)
    name = w.add("Gather", w.name(table, order=table.order), w.name(index, INT), axis=place)
    rest = [axis - 1 + index.ndim for axis in table.order]
    return Stored(name, (*rest[:place], *range(index.ndim), *rest[place + 1 :]))


@translates(Windows)
def _windows(w: Writer, primitive: Windows, x: Value) -> Array:
    rank, shape = len(primitive.size), primitive.infer(x.node)[0]
    settings = zip(shape[1:], primitive.size, primitive.stride, primitive.dilation, strict=False)
    for axis, (positions, size, stride, dilation) in reversed([*enumerate(settings, 1)]):
        cells = w.apply(Iota((positions, 1)), []) * stride + np.arange(size) * dilation
        x = move_axes(gather(move_axes(x, (axis,), 0), cells), (0, 1), axis)
    return move_axes(x, tuple(range(2, 2 * rank + 1, 2)), rank + 1)


@translates(ScatterAdd)
def _scatter_add(w: Writer, primitive: ScatterAdd, rows: Value, *indices: Value) -> Value:
    return _scattered(w, _filled(w, primitive.shape, 0, rows.dtype), rows, indices, "add")


@translates(ScatterProd)
def _scatter_prod(w: Writer, primitive: ScatterProd, rows: Value, index: Value) -> Value:
    return _scattered(w, _filled(w, primitive.shape, 1, rows.dtype), rows, [index], "mul")


@translates(ScatterExtreme)
def _scatter_extreme(w: Writer, primitive: ScatterExtreme, rows: Value, index: Value) -> Value:
    start = _filled(w, primitive.shape, primitive.extreme(()).start(rows.dtype), rows.dtype)
    return _scattered(
        w, start, rows, [index], "max" if issubclass(primitive.extreme, Max) else "min"
    )


@translates(Put)
def _put(w: Writer, primitive: Put, x: Value, values: Value, positions: Value) -> Value:
    """ONNX leaves open which of several writes to one place wins, so all bring the last value."""
    turns = w.apply(Iota(positions.shape), [])
    last = gather(ScatterExtreme(x.shape, Max)(turns, positions), positions)
    return _scattered(w, x, gather(Broadcast(positions.shape)(values), last), [positions])


@translates(SetRows)
def _set_rows(w: Writer, primitive: SetRows, x: Value, rows: Value, *indices: Value) -> Array:
    stored = _scattered(w, in_order(x, primitive.axes), rows, indices)
    return Transpose(primitive.axes).inverse(stored)

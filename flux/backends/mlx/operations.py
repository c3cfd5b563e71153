"""The MLX operation for each primitive of a simplified graph."""

import functools
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from flux.backends.mlx.formulas import FORMULAS, nan_like
from flux.backends.mlx.memory import Value, mlx_type, viewed
from flux.compiler.graph import Node, name_of
from flux.core.primitive import DType, Primitive
from flux.dtypes import kind_of
from flux.errors import DeviceError
from flux.ops import elementwise
from flux.ops.checks import INDEX, CheckFinite, CheckIndex, Require
from flux.ops.elementwise import Cast, Elementwise, Pointwise, Where
from flux.ops.gathering import Gather, ScatterAdd, ScatterExtreme, ScatterProd
from flux.ops.maths.scans import Accumulate
from flux.ops.maths.sorting import ArgSort
from flux.ops.products import MatMul
from flux.ops.random import Uniform
from flux.ops.reductions import Reduce
from flux.ops.shapes import (
    Assembly,
    Broadcast,
    Concatenate,
    Iota,
    Layout,
    Reshape,
    Slice,
    Transpose,
    View,
    numpy_key,
)

Operation = Callable[..., Value]

_FOLDS = {"add": mx.sum, "multiply": mx.prod, "maximum": mx.max, "minimum": mx.min}
_SHORT_SUM = 256
_SCANS = {elementwise.add: mx.cumsum, elementwise.multiply: mx.cumprod}


def has_operation(node: Node) -> bool:
    primitive = node.primitive
    if isinstance(primitive, View):
        return True
    if any(0 in each.shape for each in (node, *node.args)):
        return False
    if isinstance(primitive, Elementwise):
        return primitive.name in FORMULAS
    if isinstance(primitive, Accumulate):
        return primitive.combine in _SCANS and node.dtype.kind != "b"
    if isinstance(primitive, MatMul):
        return kind_of(node.dtype) == "f"
    return _entry(primitive) is not None


def operation(node: Node) -> Operation:
    mlx_type(node.dtype)
    compute = _entry(node.primitive)
    if compute is None or not has_operation(node):
        raise DeviceError(f"mlx lacks {name_of(node)}. To call it on the host, pass flux.cpu(x).")
    scatters = isinstance(node.primitive, ScatterAdd | ScatterExtreme | ScatterProd)
    if scatters and node.dtype.itemsize == 8:
        raise DeviceError(
            f"mlx cannot scatter into {node.dtype}, as Metal has no atomics of eight bytes. "
            "Convert the values with .astype(np.int32)."
        )
    return functools.partial(compute, node.primitive, node)


def operand_types(node: Node) -> tuple[DType, ...]:
    if isinstance(node.primitive, Pointwise):
        dtypes = node.primitive.signature(*node.args)[:-1]
        is_narrow = dtypes[0].kind in "iu" and dtypes[0].itemsize < 8
        # Any Python integer may be compared with an array, though its dtype could not hold it.
        return (INDEX,) * len(dtypes) if is_narrow and node.dtype.kind == "b" else dtypes
    return tuple(arg.dtype for arg in node.args)


def can_fail(node: Node) -> bool:
    is_integer_power = node.primitive is elementwise.power and node.dtype.kind == "i"
    return node.primitive.is_check or is_integer_power


def failure(check: Primitive, x: Value, *others: Value) -> Value:
    if check is elementwise.power:
        return others[0] < 0
    if isinstance(check, CheckIndex):
        is_low = x < check.start if x.dtype == mx.int64 else False
        return (x >= check.size) | is_low
    return ~mx.isfinite(x) if isinstance(check, CheckFinite) else ~x


def _checked_index(check: CheckIndex, node: Node, index: Value) -> Value:
    """A bad index becomes 0, as MLX would read or write outside its arrays."""
    return mx.where(failure(check, index), 0, mx.where(index < 0, index + check.size, index))


def _uniform(_: Uniform, node: Node, key: Value, counter: Value) -> Value:
    def word(number: int) -> Value:
        return mx.array(np.array(number, np.uint64))

    bits = counter * word(0x9E3779B97F4A7C15) + key
    for distance, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ (bits >> word(distance))) * word(factor)
    return (bits >> word(40)).astype(mx.float32) / mx.array(2**24, mx.int32)


def _reduced(reduction: Reduce, node: Node, x: Value) -> Value:
    if reduction.combine is elementwise.add and x.dtype == mx.float32:
        return _sum(x, reduction.axes).reshape(node.shape)
    fold: Any = _FOLDS[reduction.combine.name]
    return fold(x, reduction.axes, keepdims=reduction.keepdims) if reduction.axes else x


def _sum(x: Value, axes: tuple[int, ...]) -> Value:
    """MLX may add terms one by one, which loses digits, so a long sum goes in blocks."""
    count = math.prod(x.shape[axis] for axis in axes)
    if count <= _SHORT_SUM:
        return mx.sum(x, axes) if axes else x
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.transpose(*axes, *kept).reshape(count, -1)
    while (count := rows.shape[0]) > _SHORT_SUM:
        whole = count - count % _SHORT_SUM
        blocks = mx.sum(rows[:whole].reshape(-1, _SHORT_SUM, rows.shape[1]), 1)
        rows = mx.concatenate([blocks, rows[whole:]]) if whole < count else blocks
    return mx.sum(rows, 0)


def _scattered(start: float, how: str, node: Node, rows: Value, *indices: Value) -> Value:
    rows = rows.astype(mx.int32) if rows.dtype == mx.bool_ else rows
    filled = mx.full(node.shape, mx.array(np.array(start, node.dtype)).astype(rows.dtype))
    return getattr(filled.at[indices], how)(rows)


def _scattered_extreme(scatter: ScatterExtreme, node: Node, rows: Value, index: Value) -> Value:
    extreme = scatter.extreme(())
    best = _scattered(extreme.start(node.dtype), extreme.combine.name, node, rows, index)
    if kind_of(node.dtype) != "f":
        return best
    nans = _scattered(0, "add", node, mx.isnan(rows).astype(rows.dtype), index)
    return mx.where(nans > 0, nan_like(best), best)  # an atomic comparison would drop them


def _assembled(assembly: Assembly, node: Node, *parts: Value) -> Value:
    whole = mx.zeros(node.shape, mlx_type(node.dtype))
    for place, operand, adds in assembly.pieces(node.shape):
        if operand is None:
            continue
        part = mx.broadcast_to(parts[operand], Slice(place).infer(node)[0])
        spans = [range(i, i + 1) if isinstance(i, int) else i for i in place if i is not None]
        part = part.reshape(tuple(map(len, spans)))
        if any(span.step < 0 for span in spans):
            part = part[tuple(slice(None, None, -1 if s.step < 0 else 1) for s in spans)]
        key = numpy_key(tuple(span[::-1] if span.step < 0 else span for span in spans))
        if not key:
            whole = whole + part if adds else part
        else:
            whole[key] = whole[key] + part if adds else part
    return whole


def _sliced(view: Slice, node: Node, x: Value) -> Value:
    if 0 in node.shape:
        return mx.zeros(node.shape, x.dtype)
    spans = (range(i, i + 1) if isinstance(i, int) else i for i in view.index if i is not None)
    return (x[numpy_key(tuple(spans))] if x.ndim else x).reshape(node.shape)


def _strided(view: View, node: Node, x: Value) -> Value:
    layout = view.layout(Layout.dense(node.args[0].shape))
    assert layout is not None
    return viewed(x, layout)


_OPERATIONS: dict[type, Any] = {
    Elementwise: lambda row, node, *args: FORMULAS[row.name](*args),
    Where: lambda _, node, *args: mx.where(*args),
    Cast: lambda _, node, x: x,
    Uniform: _uniform,
    CheckIndex: _checked_index,
    CheckFinite: lambda _, node, x: mx.ones(node.shape, mx.bool_),
    Require: lambda _, node, holds, *shown: holds,
    Iota: lambda _, node: mx.arange(math.prod(node.shape)).reshape(node.shape),
    Reshape: lambda _, node, x: x.reshape(node.shape),
    Transpose: lambda view, node, x: x.transpose(view.axes),
    Broadcast: lambda _, node, x: mx.broadcast_to(x, node.shape),
    Slice: _sliced,
    View: _strided,
    Concatenate: lambda join, node, *parts: mx.concatenate(list(parts), join.axis),
    Assembly: _assembled,
    Reduce: _reduced,
    MatMul: lambda _, node, a, b: a @ b,
    Gather: lambda _, node, table, *indices: table[indices],
    ScatterAdd: lambda _, node, *args: _scattered(0, "add", node, *args),
    ScatterProd: lambda _, node, *args: _scattered(1, "multiply", node, *args),
    ScatterExtreme: _scattered_extreme,
    Accumulate: lambda scan, node, x: _SCANS[scan.combine](x, scan.axis),
    ArgSort: lambda sort, node, x: mx.argsort(
        x.astype(mx.uint8) if x.dtype == mx.bool_ else x, sort.axis
    ),
}
"""Each takes the primitive, its node and the operands. The result is cast to the node's dtype."""


def _entry(primitive: Primitive) -> Operation | None:
    return next((_OPERATIONS[k] for k in type(primitive).__mro__ if k in _OPERATIONS), None)

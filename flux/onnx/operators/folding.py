"""Primitives that combine many elements: reductions, products, running totals and sorts."""

import math
from typing import Any

import numpy as np

from flux.core.sizes import is_fixed, is_same
from flux.dtypes import kind_of
from flux.loops.primitive import loop
from flux.onnx.operators.elementwise import computable
from flux.onnx.writer import (
    INT,
    RULES,
    Lacking,
    Stored,
    Value,
    Writer,
    channels_first,
    translates,
    without_axes,
)
from flux.ops.convolution import Convolve
from flux.ops.elementwise import Elementwise, add, cast
from flux.ops.linalg.solvers import Determinant
from flux.ops.maths import signals
from flux.ops.maths.scans import Accumulate
from flux.ops.maths.sorting import ArgSort, SearchSorted
from flux.ops.normalising import Softmax
from flux.ops.products import Affine, MatMul
from flux.ops.reductions import ArgExtreme, Max, Min, Prod, Reduce, Sum
from flux.ops.shapes import Reshape, Slice, along, move_axes
from flux.tree.leaves import Array

_REDUCTIONS = {Sum: "ReduceSum", Prod: "ReduceProd", Max: "ReduceMax", Min: "ReduceMin"}


def _as(w: Writer, name: str, computed: Any, wanted: Any) -> str:
    return name if computed == wanted else w.add("Cast", name, to=wanted)


def _reduced(w: Writer, operator: str, x: Value, primitive: Reduce) -> Stored:
    axes, dtype = primitive.axes, computable(x.dtype)
    places = w.integers(sorted(map(x.order.index, axes)))
    name = w.add(operator, w.name(x, dtype, x.order), places, keepdims=int(primitive.keepdims))
    order = x.order if primitive.keepdims else without_axes(x.order, axes)
    return Stored(_as(w, name, dtype, x.dtype), order)


@translates(Reduce)
def _reduce(w: Writer, primitive: Reduce, x: Value) -> Any:
    operator = next(name for kind, name in _REDUCTIONS.items() if isinstance(primitive, kind))
    return _reduced(w, operator, x, primitive) if primitive.axes else x


_divide = RULES["divide"]


@translates("divide")
def _mean_or_quotient(w: Writer, primitive: Elementwise, total: Value, count: Value) -> Any:
    """A sum over its number of terms is a mean, and one over all of space is a global pool."""
    fold, operands = total.made_by()
    if not (isinstance(fold, Sum) and fold.axes and kind_of(total.dtype) == "f"):
        return _divide(w, primitive, total, count)
    (x,) = operands
    if not is_same(count.node.size, math.prod(x.shape[axis] for axis in fold.axes)):
        return _divide(w, primitive, total, count)
    if x.ndim < 4 or x.order != channels_first(x.ndim) or fold.axes != x.order[2:]:
        return _reduced(w, "ReduceMean", x, fold)
    pooled = w.add("GlobalAveragePool", w.name(x, order=x.order))
    return Stored(pooled, x.order) if fold.keepdims else w.add("Flatten", pooled)


@translates(ArgExtreme)
def _arg_extreme(w: Writer, primitive: ArgExtreme, x: Value) -> Stored:
    operator, axis = "ArgMax" if primitive.extreme is Max else "ArgMin", primitive.axis % x.ndim
    name = w.add(
        operator, w.name(x, computable(x.dtype), x.order), axis=x.order.index(axis), keepdims=0
    )
    return Stored(name, without_axes(x.order, [axis]))


@translates(Softmax)
def _softmax(w: Writer, primitive: Softmax, x: Value) -> Any:
    if len(primitive.axes) != 1:
        return NotImplemented
    axis = x.order.index(primitive.axes[0])
    return Stored(w.add("Softmax", w.name(x, order=x.order), axis=axis), x.order)


@translates(MatMul, Affine)
def _product(w: Writer, primitive: MatMul | Affine, *args: Value) -> str:
    wanted = primitive.infer(*(x.node for x in args))[1]
    dtype = computable(wanted)
    a, b, *bias = (w.name(x, dtype) for x in args)
    name = w.add("MatMul", a, b)
    return _as(w, w.add("Add", name, *bias) if bias else name, dtype, wanted)


@translates(Determinant, in_single=True)
def _determinant(w: Writer, primitive: Determinant, x: Value) -> str:
    return w.add("Det", w.name(x))


@translates(signals.Convolve)
def _convolve(w: Writer, primitive: signals.Convolve, a: Value, v: Value) -> Array:
    if is_fixed(a.shape) and not (is_fixed(v.shape) and v.size < a.size):
        a, v = v, a  # the kernel is the one that is fixed, or the shorter
    if a.ndim > 1 or not is_fixed(v.shape):
        raise Lacking("np.convolve of two free lengths, or under vmap")
    margin = (v.size - 1) * (primitive.mode == "full")
    convolve = Convolve((1,), (1,), ((margin, margin),), 1)
    y = convolve(Reshape((1, a.size, 1))(a), Reshape((v.size, 1, 1))(v[::-1]))
    return Reshape((y.size,))(y)


@translates(Accumulate)
def _accumulate(w: Writer, primitive: Accumulate, x: Value) -> Any:
    axis, dtype = primitive.axis % x.ndim, computable(x.dtype)
    if primitive.combine is add:
        name = w.add("CumSum", w.name(x, dtype, x.order), w.name(x.order.index(axis)))
        return Stored(_as(w, name, dtype, x.dtype), x.order)

    def lap(carries: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        total, has_begun = carries
        total = np.where(has_begun, cast(primitive.combine(total, rows[0]), x.dtype), rows[0])
        return [total, has_begun | True], [total]

    rows = move_axes(x, (axis,), 0)
    _, (totals,) = loop(lap, [Slice(along(rows.shape, 0, 0))(rows), np.array(False)], [rows])
    return move_axes(totals, (0,), axis)


@translates(ArgSort)
def _argsort(w: Writer, primitive: ArgSort, x: Value) -> str:
    """Of equal entries ``TopK`` takes the earlier first, as a stable sort does."""
    keys, count = w.name(x, computable(x.dtype)), w.vector([x.shape[primitive.axis]])
    return w.graph.add_several("TopK", 2, keys, count, axis=primitive.axis, largest=0)[1]


@translates(SearchSorted)
def _searchsorted(w: Writer, primitive: SearchSorted, edges: Value, x: Value) -> Array:
    column = Reshape((*x.shape, 1))(x)
    passed = edges < column if primitive.side == "left" else edges <= column
    return Sum((x.ndim,))(cast(passed | (column != column), INT))

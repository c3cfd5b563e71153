"""Softmax, its loss and standardising. As primitives, their derivatives need fewer passes."""

import math

import numpy as np

from flux.core.box import Box
from flux.core.primitive import (
    NOTHING,
    OPERAND,
    RESULT,
    DType,
    Operands,
    Parametrised,
    Primitive,
    SelfAdjoint,
    Tangents,
    Typed,
)
from flux.ops.elementwise import shift, times
from flux.ops.gathering import Place, RowWise, pick
from flux.ops.reductions import Max, Sum
from flux.ops.shapes import reshape
from flux.tree.leaves import Array, Shape


class Softmax(SelfAdjoint, Parametrised):
    axes: Shape
    shows_logits = True

    def value(self, x: Array) -> Array:
        weights = np.exp(shift(x, Max(self.axes, keepdims=True)(x)))
        return weights / Sum(self.axes, keepdims=True)(weights)

    decompose = value

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        Max(self.axes).infer(*args)
        return args[0].shape, args[0].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return times(g - Sum(self.axes, keepdims=True)(times(g, out)), out)

    def over_batch(self, size: int) -> Primitive:
        return type(self)(tuple(axis + 1 for axis in self.axes))


class Standardise(SelfAdjoint, Parametrised):
    """``(x - mean) * scale``, for the mean of a real ``x`` and ``1 / sqrt(variance + eps)``.

    The derivative for ``x`` includes what flows through those two, so they get none.
    """

    axes: Shape

    def value(self, x: Array, mean: Array, scale: Array) -> Array:
        return (x - mean) * scale

    decompose = value

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape, args[0].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        if i > 0:
            return None
        share = 1 / max(math.prod(g.shape[axis] for axis in self.axes), 1)
        drift, slope = (Sum(self.axes, keepdims=True)(x) * share for x in (g, times(g, out)))
        return times(g - drift - times(slope, out), args[2])

    def reads(self, i: int) -> int:
        return NOTHING if i > 0 else RESULT | OPERAND << 2

    def over_batch(self, size: int) -> Primitive:
        return Standardise(tuple(axis + 1 for axis in self.axes))


_row_max, _row_sum = Max((1,), keepdims=True), Sum((1,), keepdims=True)


class LabelLoss(RowWise):
    """``-logsoftmax(logits)`` at each row's label. It is a third of a small model's eager step."""

    def value(self, logits: Array, labels: Array) -> Array:
        return self.with_residuals(logits, labels)[0]

    def with_residuals(self, logits: Array, labels: Array) -> Operands:
        if isinstance(logits, Box) or isinstance(labels, Box):
            return (self(logits, labels),)
        shifted, weights, totals = _softmax_terms(logits)
        return np.log(totals[:, 0]) - pick.value(shifted, labels), weights, totals

    def decompose(self, logits: Array, labels: Array) -> Array:
        shifted, _, totals = _softmax_terms(logits)
        return np.log(reshape(totals, labels.shape)) - pick.decompose(shifted, labels)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        logits, labels, *residuals = args
        weights, totals = residuals or _softmax_terms(logits)[1:]
        return times(reshape(g, totals.shape) / totals, weights) - Place(logits.shape[1])(g, labels)

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array:
        return Sum((1,))(times(tangents[0], self.vjp(0, np.ones_like(out), out, args)))


def _softmax_terms(logits: Array) -> tuple[Array, Array, Array]:
    shifted = shift(logits, _row_max(logits))
    weights = np.exp(shifted)
    return shifted, weights, _row_sum(weights)


label_loss = LabelLoss()

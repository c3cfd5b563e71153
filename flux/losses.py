"""Losses. Each takes ``(prediction, target)``, and folds the examples with ``agg``."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from flux.errors import ShapeError
from flux.functional.activations import as_floats, logsoftmax
from flux.ops.checks import CheckIndex
from flux.ops.elementwise import cast, chain
from flux.ops.entropy import label_loss
from flux.ops.gathering import pick
from flux.ops.numpy_math import squared_modulus, sum_
from flux.ops.onehot import OneHotArray
from flux.ops.primitive import Box, Primitive, as_array, pure
from flux.ops.shapes import move_axes, reshape
from flux.tree.leaves import Array

Aggregate = Callable[[Array], Array]


def mse(prediction: Array, target: Array, agg: Aggregate = np.mean) -> Array:
    """Mean squared error: ``agg(abs(prediction - target) ** 2)``."""
    prediction, target = as_floats(prediction), as_array(target)
    if target.shape not in (prediction.shape, ()):
        raise ShapeError(
            f"mse got a prediction of shape {prediction.shape} and a target of shape "
            f"{target.shape}. They must be equal, as broadcasting would compare the wrong pairs: "
            "reshape one, for example with target[:, None]."
        )
    return agg(squared_modulus(prediction - _like(prediction, target)))


def crossentropy(
    prediction: Array,
    target: Array,
    axis: int = -1,
    eps: float | None = None,
    agg: Aggregate = np.mean,
) -> Array:
    """Cross-entropy of probabilities: ``agg(-sum(target * log(prediction + eps), axis))``.

    ``target`` is one-hot, probabilities or integer labels. ``eps`` defaults to the dtype's
    machine epsilon. If ``prediction`` came straight from a tracked or recorded ``softmax``, its
    logits are used instead and ``eps`` is not needed, so a confident mistake has a gradient.
    """
    prediction = as_floats(prediction)
    axis = _class_axis(prediction, axis)
    if isinstance(prediction, Box) and prediction._links and prediction._links.logits:
        logits, their_axis = prediction._links.logits
        if their_axis in (axis, axis - len(prediction.shape)):
            return logitcrossentropy(logits, target, their_axis, agg)
    eps = float(np.finfo(prediction.dtype).eps) if eps is None else eps
    labels = _labels(prediction, target, axis)
    if labels is not None:
        return agg(-np.log(_by_label(pick, prediction, labels, axis) + eps))
    with np.errstate(divide="ignore"):
        return agg(-_expectation(np.log(prediction + eps), target, axis))


def logitcrossentropy(
    prediction: Array, target: Array, axis: int = -1, agg: Aggregate = np.mean
) -> Array:
    """Cross-entropy of logits: ``agg(-sum(target * logsoftmax(prediction), axis))``.

    ``target`` is one-hot, probabilities or integer labels.
    """
    logits, target = as_array(prediction), as_array(target)
    if isinstance(target, OneHotArray) and axis == -1 and target.shape == logits.shape:
        target = target.indices
    return agg(_losses_from_logits(logits, target, axis))


@pure
def _losses_from_logits(logits: Array, target: Array, axis: int) -> Array:
    logits = as_floats(logits)
    axis = _class_axis(logits, axis)
    labels = _labels(logits, target, axis)
    if labels is None:
        return -_expectation(logsoftmax(logits, axis), target, axis)
    return _by_label(label_loss, logits, labels, axis)


def _like(prediction: Array, target: Array) -> Array:
    return target if target.dtype.kind == "c" else cast(target, prediction.dtype)


def _class_axis(prediction: Array, axis: int) -> int:
    if not prediction.shape:
        raise ShapeError("Cross-entropy needs a prediction with an axis of classes, not a number.")
    axis = normalize_axis_index(axis, len(prediction.shape))
    if prediction.shape[axis] < 2:
        raise ShapeError(
            f"Cross-entropy needs two or more classes, but the prediction has shape "
            f"{prediction.shape}. For a choice between two, give the model two outputs."
        )
    return axis


def _labels(prediction: Array, target: Array, axis: int) -> Array | None:
    """Return the target's class numbers, or ``None`` if it has a weight for each class."""
    target, shape = as_array(target), prediction.shape
    examples = shape[:axis] + shape[axis + 1 :]
    if target.shape == shape:
        return target.indices if isinstance(target, OneHotArray) and axis == len(examples) else None
    if target.shape == examples and target.dtype.kind in "iu":
        return target
    raise ShapeError(
        f"A prediction of shape {shape} needs integer labels of shape {examples}, or a one-hot or "
        f"probability target of shape {shape}, but got {target.dtype} of shape {target.shape}."
    )


def _by_label(primitive: Primitive, scores: Array, labels: Array, axis: int) -> Array:
    """Apply a primitive of a matrix and its rows' labels to scores of any shape."""
    count, classes = math.prod(labels.shape), scores.shape[axis]
    rows = reshape(move_axes(scores, (axis,), len(labels.shape)), (count, classes))
    checked = CheckIndex(classes, labels=True)(reshape(labels, (count,)))
    return reshape(primitive(rows, checked), labels.shape)


def _expectation(logs: Array, weights: Array, axis: int) -> Array:
    with np.errstate(invalid="ignore"):  # a class of weight 0 adds nothing, even at log 0
        return sum_(chain(_like(logs, as_array(weights)), logs), axis)

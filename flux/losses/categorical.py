"""Losses for a choice among classes. A target is one-hot, probabilities or integer labels."""

import math

import numpy as np

from flux.errors import ShapeError
from flux.functional.arguments import checked_axis, number
from flux.functional.nonlinear import as_floats, logsoftmax
from flux.losses.binary import focal_terms
from flux.losses.common import Aggregate, epsilon, folded, like, log, weighted
from flux.ops.checks import CheckIndex
from flux.ops.elementwise import cast
from flux.ops.entropy import label_loss
from flux.ops.gathering import pick
from flux.ops.numpy_math import sum_
from flux.ops.one_hot import OneHotArray
from flux.ops.primitive import Box, Primitive, as_array, concrete, pure
from flux.ops.shapes import move_axes, reshape
from flux.tree.leaves import Array


def crossentropy(
    prediction: Array,
    target: Array,
    axis: int = -1,
    eps: float | None = None,
    agg: Aggregate = np.mean,
) -> Array:
    """Cross-entropy of probabilities: ``agg(-sum(target * log(prediction + eps), axis))``.

    ``target`` is one-hot, probabilities or integer labels. ``eps`` defaults to the dtype's
    machine epsilon. If ``prediction`` is a tracked or recorded ``softmax``, or whole rows of one,
    its logits are used instead and ``eps`` is not needed, so a confident mistake has a gradient.
    """
    return _crossentropy("crossentropy", as_floats(prediction), target, axis, eps, agg)


def logitcrossentropy(
    prediction: Array, target: Array, axis: int = -1, agg: Aggregate = np.mean
) -> Array:
    """Cross-entropy of logits: ``agg(-sum(target * logsoftmax(prediction), axis))``.

    ``target`` is one-hot, probabilities or integer labels.
    """
    logits, target = as_array(prediction), as_array(target)
    if isinstance(target, OneHotArray) and axis == -1 and target.shape == logits.shape:
        target = target.indices
    return folded("logitcrossentropy", agg, _losses_from_logits(logits, target, axis))


def kldivergence(
    prediction: Array,
    target: Array,
    axis: int = -1,
    eps: float | None = None,
    agg: Aggregate = np.mean,
) -> Array:
    """KL(target ‖ prediction): their ``crossentropy``, less the target's own entropy.

    ``prediction`` is probabilities. ``agg`` folds each of the two parts alone.
    """
    prediction, target = as_floats(prediction), as_array(target)
    cross = _crossentropy("kldivergence", prediction, target, axis, eps, agg)
    if target.shape != prediction.shape or target.dtype.kind == "b":
        return cross  # a certain target has no entropy
    target = like(prediction, target)
    return cross + agg(_expectation(log(target), target, axis))


def focal_loss(
    prediction: Array,
    target: Array,
    gamma: float = 2,
    axis: int = -1,
    eps: float | None = None,
    agg: Aggregate = np.mean,
) -> Array:
    """``agg(-sum(target * (1 - q) ** gamma * log(q), axis))``, where ``q = prediction + eps``.

    It is ``crossentropy`` with less weight on the examples that are already right.
    """
    name, prediction = "focal_loss", as_floats(prediction)
    gamma, eps = number(name, "gamma", gamma, least=0), epsilon(name, eps, prediction)
    axis = _class_axis(name, prediction, axis)
    labels = _labels(name, prediction, target, axis)
    if labels is None:
        return folded(name, agg, _expectation(focal_terms(prediction + eps, gamma), target, axis))
    return folded(name, agg, focal_terms(_by_label(pick, prediction, labels, axis) + eps, gamma))


def label_smoothing(target: Array, alpha: float, axis: int | None = -1) -> Array:
    """``(1 - alpha) * target + alpha / classes``, for a one-hot or probability target.

    With ``axis=None`` each element is a binary label, and moves towards 1/2. A target that is
    not of floats gives float32.
    """
    name, target = "label_smoothing", as_array(target)
    alpha = number(name, "alpha", alpha)
    if not 0 < alpha < 1:
        raise ValueError(f"{name} needs 0 < alpha < 1 but got {alpha:g}.")
    classes = 2 if axis is None else target.shape[_class_axis(name, target, axis)]
    if target.dtype.kind in "iu" and not _is_one_hot(concrete(target), axis):
        raise ValueError(
            f"{name} needs a one-hot target but got other integers, of shape {target.shape}. "
            "Use flux.onehotbatch(labels, range(classes)), or axis=None for labels of 0 and 1."
        )
    weights = target if target.dtype.kind == "f" else cast(target, np.float32)
    return (1 - alpha) * weights + alpha / classes


def _is_one_hot(counts: Array, axis: int | None) -> bool:
    is_binary = np.all((counts == 0) | (counts == 1))
    return bool(is_binary and (axis is None or np.all(counts.sum(axis) == 1)))


def _crossentropy(
    loss: str, prediction: Array, target: Array, axis: int, eps: float | None, agg: Aggregate
) -> Array:
    axis = _class_axis(loss, prediction, axis)
    if isinstance(prediction, Box) and prediction._links and prediction._links.logits:
        logits, their_axis = prediction._links.logits
        if their_axis in (axis, axis - len(prediction.shape)):
            try:
                return logitcrossentropy(logits, target, their_axis, agg)
            except (ShapeError, TypeError) as error:  # name the loss that the user called
                error.args = (str(error).replace("logitcrossentropy", loss),)
                raise
    eps = epsilon(loss, eps, prediction)
    labels = _labels(loss, prediction, target, axis)
    if labels is None:
        return folded(loss, agg, -_expectation(log(prediction + eps), target, axis))
    return folded(loss, agg, -np.log(_by_label(pick, prediction, labels, axis) + eps))


@pure
def _losses_from_logits(logits: Array, target: Array, axis: int) -> Array:
    logits = as_floats(logits)
    axis = _class_axis("logitcrossentropy", logits, axis)
    labels = _labels("logitcrossentropy", logits, target, axis)
    if labels is None:
        return -_expectation(logsoftmax(logits, axis), target, axis)
    return _by_label(label_loss, logits, labels, axis)


def _class_axis(loss: str, scores: Array, axis: int) -> int:
    axis = checked_axis(loss, scores, axis)
    if scores.shape[axis] < 2:
        raise ShapeError(
            f"{loss} needs two or more classes along axis {axis} but got shape {scores.shape}. "
            "For a yes or no from one output, use flux.logitbinarycrossentropy."
        )
    return axis


def _labels(loss: str, prediction: Array, target: Array, axis: int) -> Array | None:
    """Return the target's class numbers, or ``None`` if it has a weight for each class."""
    target, shape = as_array(target), prediction.shape
    examples = shape[:axis] + shape[axis + 1 :]
    if target.shape == shape:
        return target.indices if isinstance(target, OneHotArray) and axis == len(examples) else None
    if target.shape == examples and target.dtype.kind in "iu":
        return target
    raise ShapeError(
        f"{loss} needs integer labels of shape {examples}, or a one-hot or probability target of "
        f"the prediction's shape {shape}, but got {target.dtype} of shape {target.shape}."
    )


def _by_label(primitive: Primitive, scores: Array, labels: Array, axis: int) -> Array:
    """Apply a primitive of a matrix and its rows' labels to scores of any shape."""
    count, classes = math.prod(labels.shape), scores.shape[axis]
    rows = reshape(move_axes(scores, (axis,), len(labels.shape)), (count, classes))
    checked = CheckIndex(classes, labels=True)(reshape(labels, (count,)))
    return reshape(primitive(rows, checked), labels.shape)


def _expectation(terms: Array, weights: Array, axis: int) -> Array:
    return sum_(weighted(like(terms, as_array(weights)), terms), axis)

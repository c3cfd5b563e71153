"""Losses for a choice among classes. A target is one-hot, probabilities or integer labels."""

import math

import numpy as np

from flux.core.operands import as_array
from flux.core.primitive import Primitive
from flux.core.trace import pure
from flux.dtypes import kind_of
from flux.errors import ShapeError
from flux.functional.activations.common import as_floats, logsoftmax
from flux.functional.activations.logits import logits_behind
from flux.functional.arguments import checked_axis, number
from flux.losses.binary import focal_terms
from flux.losses.common import Aggregate, epsilon, folded, like, log, mean_over_examples, weighted
from flux.losses.domains import (
    clamped,
    is_distribution,
    is_one_choice,
    require,
    require_binary_target,
    require_logits,
    require_once,
)
from flux.losses.weights import checked_weights, ignoring, labels_of_rows, masked, note_ignored
from flux.numpy_api.one_hot import OneHotArray
from flux.numpy_api.reductions_and_products import sum_
from flux.ops.checks import CheckIndex
from flux.ops.elementwise import cast
from flux.ops.gathering import pick
from flux.ops.normalising import label_loss
from flux.ops.shapes import move_axes, reshape
from flux.tree.leaves import Array


@mean_over_examples
def crossentropy(
    prediction: Array,
    target: Array,
    axis: int = -1,
    eps: float | None = None,
    agg: Aggregate = np.mean,
    *,
    weights: Array = None,
    ignore_index: int | None = None,
) -> Array:
    """Cross-entropy of probabilities: ``agg(-sum(target * log(prediction + eps), axis))``.

    ``target`` is one-hot, probabilities or integer labels. ``eps`` defaults to the machine
    epsilon of float32 or float64. Of a ``softmax``, or whole rows of one, and unless ``eps`` is
    given, it works from the logits, so a confident mistake has its full loss and gradient.
    """
    name, prediction = "crossentropy", as_floats(prediction)
    target, w = _weighed_target(name, prediction, target, axis, weights, ignore_index)
    return folded(name, agg, _crossentropies(name, prediction, target, axis, eps, w), w)


@mean_over_examples
def logitcrossentropy(
    prediction: Array,
    target: Array,
    axis: int = -1,
    agg: Aggregate = np.mean,
    *,
    weights: Array = None,
    ignore_index: int | None = None,
) -> Array:
    """Cross-entropy of logits: ``agg(-sum(target * logsoftmax(prediction), axis))``.

    ``target`` is one-hot, probabilities or integer labels.
    """
    name, logits = "logitcrossentropy", as_array(prediction)
    target, w = _weighed_target(name, logits, target, axis, weights, ignore_index)
    losses = _from_logits(name, logits, target, axis, w)
    require_logits(name, logits)
    return folded(name, agg, losses, w)


@mean_over_examples
def kldivergence(
    prediction: Array,
    target: Array,
    axis: int = -1,
    eps: float | None = None,
    agg: Aggregate = np.mean,
    *,
    weights: Array = None,
    ignore_index: int | None = None,
) -> Array:
    """KL(target ‖ prediction): their ``crossentropy``, less the target's own entropy.

    ``prediction`` is probabilities.
    """
    name, prediction, target = "kldivergence", as_floats(prediction), as_array(target)
    target, w = _weighed_target(name, prediction, target, axis, weights, ignore_index)
    cross = _crossentropies(name, prediction, target, axis, eps, w)
    if target.shape != prediction.shape or target.dtype.kind == "b":
        return folded(name, agg, cross, w)  # a certain target has no entropy
    require(
        is_distribution(target, axis),
        f"{name} needs a target whose probabilities sum to 1. Divide it by its sum.",
    )
    target = like(prediction, clamped(target))
    return folded(name, agg, cross + _expectation(log(target), target, axis), w)


@mean_over_examples
def focal_loss(
    prediction: Array,
    target: Array,
    gamma: float = 2,
    axis: int = -1,
    eps: float | None = None,
    agg: Aggregate = np.mean,
    *,
    weights: Array = None,
    ignore_index: int | None = None,
) -> Array:
    """``agg(-sum(target * (1 - q) ** gamma * log(q), axis))``, where ``q = prediction + eps``.

    It is ``crossentropy`` with less weight on the examples that are already right.
    """
    name, prediction = "focal_loss", as_floats(prediction)
    gamma, eps = number(name, "gamma", gamma, least=0), epsilon(name, eps, prediction)
    axis = _class_axis(name, prediction, axis)
    target, w = _weighed_target(name, prediction, target, axis, weights, ignore_index)
    prediction = masked(w, prediction, 0, axis)
    labels = _labels(name, prediction, target, axis)
    _require_probabilities(name, prediction, axis)
    p = prediction if labels is None else _by_label(pick, prediction, labels, axis)
    terms = focal_terms(clamped(p) + eps, gamma)
    return folded(name, agg, _expectation(terms, target, axis) if labels is None else terms, w)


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
    if axis is None:
        require_binary_target(name, target)
    elif not (isinstance(target, OneHotArray) and axis in (-1, target.ndim - 1)):
        require(
            is_distribution(target, axis) & (target.ndim > 1 or np.any(target != 0)),
            f"{name} needs a one-hot or probability target, whose rows sum to 1. Use "
            "flux.onehotbatch(labels, range(classes)), or axis=None for labels of 0 and 1.",
        )
    weights = target if kind_of(target.dtype) == "f" else cast(target, np.float32)
    return (1 - alpha) * weights + alpha / classes


def _weighed_target(
    loss: str, scores: Array, target: Array, axis: int, weights: Array, ignore_index: int | None
) -> tuple[Array, Array | None]:
    """Return the target, with zeros for the examples that do not count, and their weights."""
    note_ignored(loss, ignore_index, target)
    if weights is None and ignore_index is None:
        return target, None
    target, axis = as_array(target), _class_axis(loss, scores, axis)
    examples = scores.shape[:axis] + scores.shape[axis + 1 :]
    w = checked_weights(loss, weights, examples, scores.dtype)
    if target.shape != scores.shape:
        labels = _labels(loss, scores, target, axis)
        w = ignoring(loss, w, labels, ignore_index, scores.dtype)
        return masked(w, target, 0), w
    if ignore_index is not None:
        labels = labels_of_rows(loss, target, axis, ignore_index)
        w = ignoring(loss, w, labels, ignore_index, scores.dtype)
    return masked(w, target, 0, axis), w


def _crossentropies(
    loss: str, p: Array, target: Array, axis: int, eps: float | None, w: Array | None
) -> Array:
    axis = _class_axis(loss, p, axis)
    if eps is None and (logits := logits_behind(p)) and logits.axis == axis - p.ndim:
        require_once(loss, "softmax", logits.values)
        return _from_logits(loss, logits.values, target, axis, w)
    p = masked(w, p, 0, axis)
    eps, labels = epsilon(loss, eps, p), _labels(loss, p, target, axis)
    _require_probabilities(loss, p, axis)
    if labels is None:
        return -_expectation(log(clamped(p) + eps), target, axis)
    return -log(clamped(_by_label(pick, p, labels, axis)) + eps)


def _from_logits(loss: str, logits: Array, target: Array, axis: int, w: Array | None) -> Array:
    logits, target = masked(w, logits, 0, axis), as_array(target)
    is_last = axis in (-1, len(logits.shape) - 1)
    if isinstance(target, OneHotArray) and is_last and target.shape == logits.shape:
        target = target.indices
    return _logit_losses(logits, target, axis, loss)


@pure
def _logit_losses(logits: Array, target: Array, axis: int, loss: str) -> Array:
    logits = as_floats(logits)
    axis = _class_axis(loss, logits, axis)
    labels = _labels(loss, logits, target, axis)
    if labels is None:
        return -_expectation(logsoftmax(logits, axis), target, axis)
    return _by_label(label_loss, logits, labels, axis)


def _require_probabilities(loss: str, p: Array, axis: int) -> None:
    require(
        is_distribution(p, axis),
        f"{loss} needs probabilities over the classes, which sum to 1 along axis {axis} and are "
        "not negative. Pass logits through flux.softmax, or use flux.logitcrossentropy. If each "
        "output is a choice of its own, as after a sigmoid, use flux.binarycrossentropy.",
    )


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
        if isinstance(target, OneHotArray) and axis == len(examples):
            return target.indices
        require(
            is_one_choice(target, axis),
            f"{loss} needs a target that is one-hot or probabilities along axis {axis}, but a row "
            "has several ones, a 255, or negative numbers. Pass logits through flux.softmax, and "
            "divide a mask by 255. If each output is a choice of its own, use "
            "flux.logitbinarycrossentropy or flux.binarycrossentropy.",
        )
        return None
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

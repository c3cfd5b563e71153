"""The share of right predictions. Unlike the other metrics, it can be part of a compiled step."""

import numpy as np

from flux.core.box import is_differentiated, widest_float
from flux.data.one_hot_labels import onecold
from flux.dtypes import kind_of
from flux.errors import ShapeError
from flux.functional.activations.logits import logits_behind
from flux.losses.common import folded, mean_over_examples
from flux.losses.domains import is_chance
from flux.losses.weights import checked_weights, ignoring, labels_of_rows, masked
from flux.numpy_api.one_hot import OneHotArray
from flux.ops.checks import CheckIndex, Require
from flux.ops.elementwise import cast
from flux.tree.leaves import Array, is_array

_require_one_class = Require(
    ValueError,
    "accuracy needs one class for each example, but a row of the target has several or none. "
    "If each output is a choice of its own, pass threshold=0.5, or threshold=0 for logits.",
)
_require_labels = Require(
    ValueError,
    "accuracy reads integer predictions as labels, but the target looks one-hot. Pass "
    "flux.onecold of both to compare classes, or np.ravel of both if they are labels.",
)
_require_whole = Require(
    ValueError,
    "accuracy needs labels as its target, but got numbers that are not those of classes. The "
    "prediction comes first: accuracy(prediction, target).",
)
_require_two_classes = Require(
    ValueError,
    "accuracy needs labels of 0 and 1, or of -1 and 1, for a yes or no. Compare them with the one "
    "that means yes, as in y == 255.",
)
_require_probabilities = Require(
    ValueError,
    "accuracy reads a single output as a probability, but these are not all in [0, 1]. "
    "For logits pass threshold=0, as in functools.partial(flux.accuracy, threshold=0).",
)
_require_numbers = Require(ValueError, "accuracy got NaN, which is neither a yes nor a no.")


@mean_over_examples
def accuracy(
    prediction: Array,
    target: Array,
    threshold: float | None = None,
    *,
    weights: Array = None,
    ignore_index: int | None = None,
) -> Array:
    """Return the share of predictions that are right.

    ``prediction`` has a score for each class on its last axis, and ``target`` is one-hot,
    probabilities or labels. A prediction of labels is compared as it is.

    One output for each example is a probability, and says yes above 0.5. With a ``threshold``,
    every output is a choice of its own that says yes above it: pass 0 for logits. ``weights``
    and ``ignore_index`` are as in a loss.
    """
    prediction, target = (x if is_array(x) else np.asarray(x) for x in (prediction, target))
    if not (prediction.ndim and prediction.size):
        raise ShapeError(f"accuracy needs examples, but got a prediction of {prediction.shape}.")
    if prediction.ndim > 1 and prediction.shape[-1] == 1 and target.shape == prediction.shape[:-1]:
        target = target[..., None]
    if threshold is not None:
        _require_shape(prediction, target, prediction.shape)
        if threshold <= 0 and logits_behind(prediction):
            raise ValueError(
                "accuracy got probabilities, which are all above a threshold of 0. That is for "
                "logits: pass threshold=0.5."
            )
    elif target.shape != prediction.shape:
        _require_shape(prediction, target, prediction.shape[:-1])
    dtype = widest_float(prediction)
    if weights is None and ignore_index is None:
        is_right = _is_right(prediction, target, threshold)
        return np.mean(is_right, dtype=widest_float(is_right))
    has_rows = threshold is None and _has_classes(prediction, target)
    w = checked_weights("accuracy", weights, prediction.shape[: -1 if has_rows else None], dtype)
    is_one_hot = has_rows and target.shape == prediction.shape
    if ignore_index is not None:
        labels = labels_of_rows("accuracy", target, -1, ignore_index) if is_one_hot else target
        w = ignoring("accuracy", w, labels, ignore_index, dtype)
    target = masked(
        w, target, np.arange(target.shape[-1]) == 0 if is_one_hot else int(not has_rows)
    )
    is_right = _is_right(masked(w, prediction, 0), target, threshold)
    return folded("accuracy", np.mean, cast(is_right, dtype), w)


def _has_classes(prediction: Array, target: Array) -> bool:
    """Tell whether the last axis of ``prediction`` holds scores, and not labels or one output."""
    is_wide = prediction.ndim > 1 and prediction.shape[-1] > 1
    are_scores = kind_of(prediction.dtype) in "fb" or isinstance(target, OneHotArray)
    return target.shape != prediction.shape or (is_wide and are_scores)


def _is_right(prediction: Array, target: Array, threshold: float | None) -> Array:
    if threshold is not None:
        if kind_of(prediction.dtype) == "f" and not is_differentiated(prediction):
            _require_numbers(prediction == prediction)
        return (prediction > threshold) == _is_yes(target)
    if target.shape != prediction.shape:
        if target.dtype.kind in "iu":
            target = CheckIndex(prediction.shape[-1], labels=True)(target)
        elif kind_of(target.dtype) == "f":
            _require_whole(target == np.clip(np.round(target), 0, prediction.shape[-1] - 1))
        return onecold(prediction) == target
    if _has_classes(prediction, target):
        if not isinstance(target, OneHotArray):
            _require_one_class((np.sum(target > 0.5, axis=-1) <= 1) & ~np.all(target <= 0, axis=-1))
        return onecold(prediction) == onecold(target)
    if kind_of(prediction.dtype) != "f":
        if (prediction.dtype.kind in "biu") != (kind_of(target.dtype) in "biuf"):
            raise TypeError(
                f"accuracy cannot compare labels of {prediction.dtype} with labels of "
                f"{target.dtype}. flux.onecold(scores, labels) names the classes."
            )
        if prediction.ndim > 1 and prediction.shape[-1] > 1 and kind_of(target.dtype) in "biuf":
            is_binary = np.all((target == 0) | (target == 1))
            _require_labels(~(is_binary & np.all(np.sum(target, axis=-1) == 1)))
        if prediction.dtype.kind in "biu" and kind_of(target.dtype) == "f":
            _require_whole(target == np.round(target))
        if prediction.dtype.kind == "b":
            target = _is_yes(target)
        return prediction == target
    _require_probabilities(is_chance(prediction))
    return _is_right(prediction, target, 0.5)


def _is_yes(labels: Array) -> Array:
    if labels.dtype.kind == "b":
        return labels
    labels = labels if kind_of(labels.dtype) == "f" else cast(labels, np.float32)
    is_binary = np.all(is_chance(labels)) | np.all(np.abs(labels) == 1)
    _require_two_classes(is_binary & (labels == labels))
    return labels > 0.5


def _require_shape(prediction: Array, target: Array, shape: tuple[int, ...]) -> None:
    if target.shape != shape or kind_of(target.dtype) not in "biuf":
        raise ShapeError(
            f"For a prediction of shape {prediction.shape}, accuracy needs a target of numbers of "
            f"shape {shape}, but got {target.dtype} of shape {target.shape}."
        )

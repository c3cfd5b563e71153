"""Reading a classifier's predictions and targets, in the forms that people have them."""

from typing import Any, NamedTuple

import numpy as np

from flux.core.box import fetched
from flux.dtypes import kind_of
from flux.errors import ShapeError
from flux.functional.activations.logits import logits_behind
from flux.losses.domains import is_chance
from flux.losses.weights import aligned, checked_weights, ignoring, labels_of_rows
from flux.numpy_api.one_hot import OneHotArray
from flux.ops.checks import CheckIndex
from flux.tree.leaves import Array, is_array

PER_OUTPUT = "If each output is a choice of its own, pass threshold=0.5, or threshold=0 for logits."


class Examples(NamedTuple):
    """Those that count, in rows. Where each output is a choice, all three have a column for it."""

    outputs: Array
    """One number or label for each, or a row of scores."""
    truth: Array
    weights: Array


def on_host(x: Any) -> Array:
    x = np.asarray(fetched(x) if is_array(x) else x)
    return x if x.dtype.isbuiltin == 1 or x.dtype.kind in "OSU" else x.astype(np.float32)


def examples(
    name: str,
    prediction: Any,
    target: Any,
    weights: Any,
    ignore_index: int | None,
    per_output: bool = False,
) -> Examples:
    """A target with a column for each output is one-hot, unless the choices are ``per_output``."""
    is_compact = isinstance(target, OneHotArray) and not per_output
    is_compact = is_compact and target.shape == np.shape(prediction)
    p, y = on_host(prediction), on_host(target.indices if is_compact else target)
    given = f"a prediction of shape {p.shape} and a target of shape {y.shape}"
    p, y = (x[..., 0] if x.ndim > 1 and x.shape[-1] == 1 else x for x in (p, y))
    if not (y.ndim and y.shape in (p.shape, p.shape[:-1])):
        raise ShapeError(
            f"{name} needs a label for each example, or a target of the prediction's shape, but "
            f"got {given}. The prediction comes first."
        )
    has_columns = y.shape == p.shape and p.ndim > 1
    if has_columns and not per_output and kind_of(p.dtype) not in "fb":
        if kind_of(y.dtype) in "biuf" and np.isin(y, (0, 1)).all() and np.isin(p, (0, 1)).all():
            raise ValueError(
                f"{name} got rows of 0 and 1, which may be labels, one-hot or several choices. "
                f"Pass np.ravel of both for labels, or flux.onecold of both. {PER_OUTPUT}"
            )
        has_columns = False
    is_one_hot = has_columns and not per_output
    shape = y.shape[:-1] if is_one_hot else y.shape
    w = np.ones(shape[:1]) if weights is None else on_host(weights)
    w = checked_weights(name, w, shape, np.float64)
    if ignore_index is not None:
        labels = labels_of_rows(name, y, -1, ignore_index) if is_one_hot else y
        w = ignoring(name, w, labels, ignore_index, np.float64)
    w = np.broadcast_to(aligned(w, len(shape)), shape)
    counts = w.any(-1) if has_columns and per_output else w > 0
    p, y, w = p[counts], y[counts], w[counts]
    if w.ndim == 2:
        p, y = np.where(w > 0, p, 0), np.where(w > 0, y, 1)
    if any(kind_of(x.dtype) == "f" and np.isnan(x).any() for x in (p, y)):
        raise ValueError(f"{name} got NaN, which is no class. Give padding a weight of 0.")
    if is_one_hot:
        if np.any((np.sum(y > 0.5, -1) > 1) | np.all(y <= 0, -1)):
            raise ValueError(
                f"{name} needs one class for each example, but a row of the target has several "
                f"or none. {PER_OUTPUT}"
            )
        y = y.argmax(-1)
    return Examples(p, y, w)


def decisions(
    name: str,
    prediction: Any,
    target: Any,
    weights: Any,
    ignore_index: int | None,
    threshold: float | None,
) -> tuple[Examples, int | None]:
    """Return examples whose outputs are labels, and the number of classes if it is known."""
    if threshold is not None and threshold <= 0 and logits_behind(prediction):
        raise ValueError(
            f"{name} got probabilities, which are all above a threshold of 0. That is for logits: "
            "pass threshold=0.5."
        )
    p, y, w = examples(name, prediction, target, weights, ignore_index, threshold is not None)
    if p.ndim > y.ndim:
        if threshold is not None:
            raise ShapeError(
                f"{name} has a threshold, so it needs a target for each output, but got one label "
                f"for {p.shape[1]} of them. Drop the threshold, or pass one column of the scores."
            )
        return Examples(p.argmax(1), as_labels(name, y, p.shape[1]), w), p.shape[1]
    if threshold is None and kind_of(p.dtype) not in "fb":
        return Examples(p, y, w), None
    if threshold is None and not is_chance(p).all():
        raise ValueError(
            f"{name} reads a single output as a probability, but these are not all in [0, 1]. For "
            "logits pass threshold=0, and for labels pass integers."
        )
    return Examples(p > (0.5 if threshold is None else threshold), is_yes(name, y), w), 2


def as_labels(name: str, y: Array, classes: int | None) -> Array:
    """Return the numbers of classes as integers."""
    if kind_of(y.dtype) not in "biuf" or np.any(y != np.round(y.astype(float))):
        raise ValueError(
            f"{name} needs the numbers of classes as labels, but got others, of {y.dtype}. The "
            "prediction comes first, and flux.onehotbatch encodes names."
        )
    labels = y.astype(np.int64)
    classes = classes or int(labels.max(initial=1)) + 1
    return CheckIndex(classes, labels=True)(labels)


def is_yes(name: str, y: Array) -> Array:
    if kind_of(y.dtype) not in "biuf" or not (is_chance(y).all() or np.all(np.abs(y) == 1)):
        raise ValueError(
            f"{name} needs labels of 0 and 1, or of -1 and 1, for a yes or no. Compare them with "
            "the one that means yes, as in y == 255, and pass ignore_index= for padding."
        )
    return y > 0.5


def numbered(name: str, found: Examples, classes: int | None) -> tuple[Examples, int]:
    """Return ``decisions`` with labels from 0 up, and the number of classes."""
    p, y, w = found
    if classes is None and all(kind_of(x.dtype) in "if" and np.all(np.abs(x) == 1) for x in (p, y)):
        p, y = p > 0, y > 0
    p, y = as_labels(name, p, classes), as_labels(name, y, classes)
    return Examples(p, y, w), classes or int(max(p.max(initial=1), y.max(initial=1))) + 1

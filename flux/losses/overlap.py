"""Losses for segmentation, which measure the overlap of the whole batch at once."""

from collections.abc import Callable

import numpy as np

from flux.core.operands import as_array
from flux.functional.activations.common import as_floats
from flux.functional.arguments import number
from flux.functional.norms import widened
from flux.losses.common import weighed_pair
from flux.losses.domains import require_binary_target, require_chances
from flux.losses.weights import aligned, checked_weights, ignoring, masked
from flux.numpy_api.one_hot import OneHotArray
from flux.ops.elementwise import cast
from flux.tree.leaves import Array


def dice_coeff_loss(
    prediction: Array,
    target: Array,
    smooth: float = 1,
    *,
    weights: Array = None,
    ignore_index: int | None = None,
) -> Array:
    """``1 - (2 * sum(p * y) + smooth) / (sum(p**2) + sum(y**2) + smooth)``.

    ``target`` is a mask of the prediction's shape, or integer labels for its last axis.
    """
    prediction = as_floats(prediction)
    p, y, total = _masks("dice_coeff_loss", prediction, target, weights, ignore_index)
    smooth = number("dice_coeff_loss", "smooth", smooth, least=0)
    # The same fraction, without the cancellation as the overlap nears 1.
    return cast(total((p - y) ** 2) / (total(p**2 + y**2) + smooth), prediction.dtype)


def tversky_loss(
    prediction: Array,
    target: Array,
    beta: float = 0.7,
    *,
    weights: Array = None,
    ignore_index: int | None = None,
) -> Array:
    """``1 - (TP + 1) / (TP + beta * FP + (1 - beta) * FN + 1)``, from soft counts.

    ``target`` is a mask of the prediction's shape, or integer labels for its last axis.
    """
    prediction = as_floats(prediction)
    p, y, total = _masks("tversky_loss", prediction, target, weights, ignore_index)
    beta = number("tversky_loss", "beta", beta, 0, 1)
    mistakes = total(beta * p * (1 - y) + (1 - beta) * (1 - p) * y)
    return cast(mistakes / (total(p * y) + mistakes + 1), prediction.dtype)


def _masks(
    loss: str, prediction: Array, target: Array, weights: Array, ignore_index: int | None
) -> tuple[Array, Array, Callable[[Array], Array]]:
    """Return both masks, and the function that adds up their elements by weight."""
    target, shape = as_array(target), prediction.shape
    has_classes = len(shape) > 1 and shape[-1] > 1
    if has_classes and target.shape == shape[:-1] and target.dtype.kind in "iu":
        weights = checked_weights(loss, weights, target.shape, prediction.dtype)
        weights = ignoring(loss, weights, target, ignore_index, prediction.dtype)
        target, ignore_index = OneHotArray(masked(weights, target, 0), shape[-1]), None
    p, y, w = weighed_pair(loss, widened(prediction), target, weights, ignore_index)
    require_chances(loss, "probabilities", p, "Pass logits through flux.sigmoid or flux.softmax.")
    require_binary_target(loss, y)
    return p, y, np.sum if w is None else lambda x: np.sum(aligned(w, x.ndim) * x)

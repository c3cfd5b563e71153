"""Losses in which each element is a choice between two: by its probability, or by a margin."""

import numpy as np

from flux.core.operands import as_array
from flux.functional.activations.common import relu
from flux.functional.activations.logits import logits_behind
from flux.functional.activations.smooth import softplus
from flux.functional.arguments import number
from flux.losses.common import (
    Aggregate,
    epsilon,
    folded,
    log,
    mean_over_examples,
    weighed_pair,
    weighted,
)
from flux.losses.domains import (
    clamped,
    is_not_negative,
    is_sign,
    require,
    require_binary_target,
    require_chances,
    require_choice,
    require_logits,
    require_once,
)
from flux.losses.weights import masked
from flux.tree.leaves import Array


@mean_over_examples
def binarycrossentropy(
    prediction: Array,
    target: Array,
    eps: float | None = None,
    agg: Aggregate = np.mean,
    *,
    weights: Array = None,
    ignore_index: int | None = None,
) -> Array:
    """``agg(-y * log(p + eps) - (1 - y) * log(1 - p + eps))``, for probabilities ``p``.

    Of a ``sigmoid``, and unless ``eps`` is given, it works from the logits and needs no ``eps``.
    """
    name, prediction = "binarycrossentropy", as_array(prediction)
    p, y, w = weighed_pair(name, prediction, target, weights, ignore_index)
    if eps is None and (logits := logits_behind(prediction)) and logits.axis is None:
        require_once(name, "sigmoid", logits.values)
        return folded(name, agg, _from_logits(name, masked(w, logits.values), y), w)
    require_choice(name, prediction)
    (yes, no), eps = _chances(name, p, y), epsilon(name, eps, p)
    return folded(name, agg, -weighted(y, log(yes + eps)) - weighted(1 - y, log(no + eps)), w)


@mean_over_examples
def logitbinarycrossentropy(
    prediction: Array,
    target: Array,
    agg: Aggregate = np.mean,
    *,
    weights: Array = None,
    ignore_index: int | None = None,
) -> Array:
    """``binarycrossentropy(sigmoid(prediction), target)``, exact for logits of any size."""
    name, prediction = "logitbinarycrossentropy", as_array(prediction)
    z, y, w = weighed_pair(name, prediction, target, weights, ignore_index)
    require_logits(name, prediction)
    return folded(name, agg, _from_logits(name, z, y), w)


@mean_over_examples
def binary_focal_loss(
    prediction: Array,
    target: Array,
    gamma: float = 2,
    eps: float | None = None,
    agg: Aggregate = np.mean,
    *,
    weights: Array = None,
    ignore_index: int | None = None,
) -> Array:
    """``agg(-(1 - q) ** gamma * log(q))``, where ``q = y * p + (1 - y) * (1 - p) + eps``."""
    name, prediction = "binary_focal_loss", as_array(prediction)
    p, y, w = weighed_pair(name, prediction, target, weights, ignore_index)
    require_choice(name, prediction)
    yes, no = _chances(name, p, y)
    q = clamped(y * yes + (1 - y) * no) + epsilon(name, eps, p)
    return folded(name, agg, focal_terms(q, number(name, "gamma", gamma, least=0)), w)


def focal_terms(q: Array, gamma: float) -> Array:
    # eps can lift q past 1, and a negative number has no fractional power.
    return -(relu(1 - q) ** gamma) * log(q)


def _from_logits(loss: str, z: Array, y: Array) -> Array:
    require_binary_target(loss, y)
    return weighted(y, softplus(-z)) + weighted(1 - y, softplus(z))


def _chances(loss: str, p: Array, y: Array) -> tuple[Array, Array]:
    """Return the probabilities of yes and of no."""
    require_binary_target(loss, y)
    fix = "Pass logits through flux.sigmoid, or use flux.logitbinarycrossentropy."
    require_chances(loss, "probabilities", p, fix)
    return clamped(p), clamped(1 - p)


@mean_over_examples
def hinge_loss(
    prediction: Array, target: Array, agg: Aggregate = np.mean, *, weights: Array = None
) -> Array:
    """``agg(max(0, 1 - prediction * target))``, for targets of -1 and 1."""
    return folded("hinge_loss", agg, *_shortfalls("hinge_loss", prediction, target, weights))


@mean_over_examples
def squared_hinge_loss(
    prediction: Array, target: Array, agg: Aggregate = np.mean, *, weights: Array = None
) -> Array:
    """``agg(max(0, 1 - prediction * target) ** 2)``, for targets of -1 and 1."""
    name = "squared_hinge_loss"
    shortfalls, w = _shortfalls(name, prediction, target, weights)
    return folded(name, agg, shortfalls**2, w)


@mean_over_examples
def siamese_contrastive_loss(
    prediction: Array,
    target: Array,
    margin: float = 1,
    agg: Aggregate = np.mean,
    *,
    weights: Array = None,
) -> Array:
    """``agg((1 - y) * d**2 + y * max(0, margin - d) ** 2)``, for the distances ``d`` within pairs.

    A target ``y`` of 1 marks a pair that differs.
    """
    name = "siamese_contrastive_loss"
    d, y, w = weighed_pair(name, prediction, target, weights)
    require_binary_target(name, y)
    require(is_not_negative(d), f"{name} needs distances as its prediction but got a negative one.")
    shortfall = relu(number(name, "margin", margin, least=0) - d)
    return folded(name, agg, (1 - y) * d * d + y * shortfall**2, w)


def _shortfalls(loss: str, prediction: Array, target: Array, weights: Array) -> tuple[Array, Array]:
    p, y, w = weighed_pair(loss, prediction := as_array(prediction), target, weights)
    require_logits(loss, prediction)
    require(is_sign(y), f"{loss} needs targets of -1 and 1. For 0 and 1, pass 2.0 * y - 1.")
    return relu(1 - p * y), w

"""Losses in which each element is a choice between two."""

import numpy as np

from flux.functional.arguments import number
from flux.functional.curves import softplus
from flux.functional.nonlinear import relu
from flux.losses.common import Aggregate, epsilon, folded, log, paired, weighted
from flux.tree.leaves import Array


def binarycrossentropy(
    prediction: Array, target: Array, eps: float | None = None, agg: Aggregate = np.mean
) -> Array:
    """``agg(-y * log(p + eps) - (1 - y) * log(1 - p + eps))``, for probabilities ``p``."""
    name = "binarycrossentropy"
    p, y = paired(name, prediction, target)
    eps = epsilon(name, eps, p)
    return folded(name, agg, -weighted(y, log(p + eps)) - weighted(1 - y, log(1 - p + eps)))


def logitbinarycrossentropy(prediction: Array, target: Array, agg: Aggregate = np.mean) -> Array:
    """``binarycrossentropy(sigmoid(prediction), target)``, exact for logits of any size."""
    name = "logitbinarycrossentropy"
    z, y = paired(name, prediction, target)
    return folded(name, agg, weighted(y, softplus(-z)) + weighted(1 - y, softplus(z)))


def binary_focal_loss(
    prediction: Array,
    target: Array,
    gamma: float = 2,
    eps: float | None = None,
    agg: Aggregate = np.mean,
) -> Array:
    """``agg(-(1 - q) ** gamma * log(q))``, where ``q = y * p + (1 - y) * (1 - p) + eps``."""
    name = "binary_focal_loss"
    p, y = paired(name, prediction, target)
    q = y * p + (1 - y) * (1 - p) + epsilon(name, eps, p)
    return folded(name, agg, focal_terms(q, number(name, "gamma", gamma, least=0)))


def focal_terms(q: Array, gamma: float) -> Array:
    # eps can lift q past 1, and a negative number has no fractional power.
    return -(relu(1 - q) ** gamma) * log(q)

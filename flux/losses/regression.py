"""Losses for targets that are quantities."""

import numpy as np

from flux.functional.arguments import positive
from flux.losses.common import (
    Aggregate,
    epsilon,
    folded,
    log,
    mean_over_examples,
    weighed_pair,
    weighted,
)
from flux.losses.domains import require
from flux.numpy_api.reductions_and_products import squared_modulus
from flux.tree.leaves import Array


@mean_over_examples
def mae(
    prediction: Array, target: Array, agg: Aggregate = np.mean, *, weights: Array = None
) -> Array:
    """Mean absolute error: ``agg(abs(prediction - target))``."""
    p, y, w = weighed_pair("mae", prediction, target, weights)
    return folded("mae", agg, np.abs(p - y), w)


@mean_over_examples
def mse(
    prediction: Array, target: Array, agg: Aggregate = np.mean, *, weights: Array = None
) -> Array:
    """Mean squared error: ``agg(abs(prediction - target) ** 2)``."""
    p, y, w = weighed_pair("mse", prediction, target, weights)
    return folded("mse", agg, squared_modulus(p - y), w)


@mean_over_examples
def msle(
    prediction: Array,
    target: Array,
    eps: float | None = None,
    agg: Aggregate = np.mean,
    *,
    weights: Array = None,
) -> Array:
    """Mean squared logarithmic error: ``agg((log(prediction + eps) - log(target + eps)) ** 2)``."""
    p, y, w = weighed_pair("msle", prediction, target, weights)
    eps = epsilon("msle", eps, p)
    p, y = p + eps, y + eps
    _require_amounts("msle", p, y)
    return folded("msle", agg, (log(p) - log(y)) ** 2, w)


@mean_over_examples
def huber_loss(
    prediction: Array,
    target: Array,
    delta: float = 1,
    agg: Aggregate = np.mean,
    *,
    weights: Array = None,
) -> Array:
    """``e**2 / 2`` for an absolute error ``e`` below ``delta``, else ``delta * (e - delta/2)``."""
    p, y, w = weighed_pair("huber_loss", prediction, target, weights)
    delta, error = positive("huber_loss", "delta", delta), p - y
    size = np.abs(error)
    is_small = size < delta
    quadratic = squared_modulus(np.where(is_small, error, 0)) / 2  # a large one might overflow
    return folded("huber_loss", agg, np.where(is_small, quadratic, delta * (size - delta / 2)), w)


@mean_over_examples
def poisson_loss(
    prediction: Array, target: Array, agg: Aggregate = np.mean, *, weights: Array = None
) -> Array:
    """``agg(prediction - target * log(prediction))``, for a predicted rate and observed counts."""
    p, y, w = weighed_pair("poisson_loss", prediction, target, weights)
    _require_amounts("poisson_loss", p, y)
    return folded("poisson_loss", agg, p - weighted(y, log(p)), w)


def _require_amounts(loss: str, p: Array, y: Array) -> None:
    fix = "End the model with flux.softplus or np.exp."
    require(~(p < 0), f"{loss} takes the log of the prediction, but got a negative one. {fix}")
    require(~(y < 0), f"{loss} needs targets of 0 or more. For others, use flux.mse.")

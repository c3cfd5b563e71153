"""Losses that stop once a prediction is right by a margin."""

import numpy as np

from flux.functional.arguments import number
from flux.functional.nonlinear import relu
from flux.losses.common import Aggregate, folded, paired
from flux.tree.leaves import Array


def hinge_loss(prediction: Array, target: Array, agg: Aggregate = np.mean) -> Array:
    """``agg(max(0, 1 - prediction * target))``, for targets of -1 and 1."""
    p, y = paired("hinge_loss", prediction, target)
    return folded("hinge_loss", agg, relu(1 - p * y))


def squared_hinge_loss(prediction: Array, target: Array, agg: Aggregate = np.mean) -> Array:
    """``agg(max(0, 1 - prediction * target) ** 2)``, for targets of -1 and 1."""
    p, y = paired("squared_hinge_loss", prediction, target)
    return folded("squared_hinge_loss", agg, relu(1 - p * y) ** 2)


def siamese_contrastive_loss(
    prediction: Array, target: Array, margin: float = 1, agg: Aggregate = np.mean
) -> Array:
    """``agg((1 - y) * d**2 + y * max(0, margin - d) ** 2)``, for the distances ``d`` within pairs.

    A target ``y`` of 1 marks a pair that differs.
    """
    name = "siamese_contrastive_loss"
    d, y = paired(name, prediction, target)
    shortfall = relu(number(name, "margin", margin, least=0) - d)
    return folded(name, agg, (1 - y) * d * d + y * shortfall**2)

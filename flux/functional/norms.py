"""Centring and scaling along axes: the arithmetic that the norm layers share."""

from typing import NamedTuple

import numpy as np

from flux.functional.nonlinear import as_floats
from flux.ops.elementwise import cast
from flux.ops.numpy_math import Axis, mean, squared_modulus
from flux.tree.leaves import Array


class Moments(NamedTuple):
    """The mean and biased variance keep their axes, so that they broadcast."""

    mean: Array
    variance: Array
    deviations: Array


def normalise(x: Array, axis: Axis = 0, eps: float = 1e-5) -> Array:
    """``(x - mean) / sqrt(variance + eps)`` along ``axis``, by default that of the batch.

    ``axis`` may be a tuple, or ``None`` for all. The variance is the biased one.
    """
    x = as_floats(x)
    _, variance, deviations = moments(widened(x), axis)
    return cast(scaled(deviations, variance, eps), x.dtype)


def moments(x: Array, axis: Axis) -> Moments:
    centre = mean(x, axis, keepdims=True)
    deviations = x - centre
    return Moments(centre, mean_square(deviations, axis), deviations)


def mean_square(x: Array, axis: Axis) -> Array:
    return mean(squared_modulus(x), axis, keepdims=True)


def scaled(x: Array, variance: Array, eps: float) -> Array:
    """``x / sqrt(variance + eps)``, with one division for each variance and not for each ``x``."""
    return x * (1 / np.sqrt(variance + float(eps)))


def widened(x: Array) -> Array:
    """Return half precision as float32, in which squares and long sums stay in range."""
    return cast(x, np.float32) if x.dtype == np.float16 else x

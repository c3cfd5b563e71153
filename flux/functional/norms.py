"""Centring and scaling along axes: the arithmetic that the norm layers share."""

import numpy as np

from flux.core.trace import composite, pure
from flux.dtypes import wide_dtype
from flux.functional.activations.common import as_floats
from flux.functional.fusing import fused
from flux.numpy_api.reductions_and_products import Axis, axes_of, mean_, squared_modulus
from flux.ops.elementwise import cast
from flux.ops.normalising import Standardise
from flux.tree.leaves import Array, Shape


def normalise(x: Array, axis: Axis = 0, eps: float = 1e-5) -> Array:
    """``(x - mean) / sqrt(variance + eps)`` along ``axis``, by default that of the batch.

    ``axis`` may be a tuple, or ``None`` for all. The variance is the biased one.
    """
    return by_moments(x, axis, float(eps))


@composite
@pure
def by_moments(x: Array, axis: Axis, eps: float) -> Array:
    x = as_floats(x)
    wide, axes = widened(x), axes_of(x, axis)
    return cast(standardised(wide, *moments(wide, axes), axes, eps), x.dtype)


@composite
def by_statistics(x: Array, mean: Array, variance: Array, eps: float) -> Array:
    """Normalise each channel by a mean and a variance that are given."""
    return scaled(x - mean, variance, eps)


@composite
def by_mean_square(x: Array, axes: Shape, eps: float) -> Array:
    return scaled(x, mean_square(x, axes), eps)


@composite
def by_groups(x: Array, groups: int, eps: float) -> Array:
    """Normalise each example over space, and over each of ``groups`` runs of adjacent channels."""
    deviations = x - _group_mean(x, groups)
    return scaled(deviations, _group_mean(squared_modulus(deviations), groups), eps)


def _group_mean(x: Array, groups: int) -> Array:
    # Over space first, so that the passes over x run along all channels, not along one group.
    by_channel = np.mean(x, tuple(range(1, x.ndim - 1)), keepdims=True)
    grouped = by_channel.reshape(len(x), groups, x.shape[-1] // groups)
    by_group = np.mean(grouped, -1, keepdims=True)
    return np.broadcast_to(by_group, grouped.shape).reshape(by_channel.shape)


def moments(x: Array, axes: Shape) -> tuple[Array, Array]:
    """Return the mean and biased variance over ``axes``, which they keep, and so broadcast."""
    centre = _mean(x, axes)
    return centre, _variance(x, centre, axes)


@fused
def standardised(x: Array, centre: Array, variance: Array, axes: Shape, eps: float) -> Array:
    """Centre and scale ``x`` by its own moments."""
    if x.dtype.kind == "c":
        return scaled(x - centre, variance, eps)
    return Standardise(axes)(x, centre, 1 / np.sqrt(variance + eps))


@composite
@pure
@fused
def rescaled(x: Array, gain: Array | None, bias: Array | None) -> Array:
    x = x if gain is None else x * gain
    return x if bias is None else x + bias


@pure
@fused
def mean_square(x: Array, axes: Shape) -> Array:
    return mean_(squared_modulus(x), axes, keepdims=True)


@fused
def _mean(x: Array, axes: Shape) -> Array:
    return mean_(x, axes, keepdims=True)


@fused
def _variance(x: Array, centre: Array, axes: Shape) -> Array:
    return mean_square(x - centre, axes)


@pure
@fused
def scaled(x: Array, variance: Array, eps: float) -> Array:
    """``x / sqrt(variance + eps)``, with one division for each variance and not for each ``x``."""
    return x * (1 / np.sqrt(variance + float(eps)))


def widened(x: Array) -> Array:
    """Return half precision as float32, in which squares and long sums stay in range."""
    return cast(x, wide_dtype(x.dtype))

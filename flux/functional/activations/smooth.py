"""Smooth activations, written so that values and slopes reach their limits at infinity."""

import math

import numpy as np

from flux.errors import ShapeError
from flux.functional.activations.common import as_floats
from flux.functional.arguments import checked_axis
from flux.functional.fusing import fused
from flux.ops import special
from flux.ops.elementwise import sigmoid
from flux.tree.leaves import Array

_SHUT = -1000
"""Below this, every gate here is exactly 0 in every dtype."""


def softplus(x: Array) -> Array:
    """``log(1 + exp(x))``."""
    return special.softplus(as_floats(x))


def logsigmoid(x: Array) -> Array:
    """``log(sigmoid(x))``, without its underflow."""
    return -softplus(-as_floats(x))


def logcosh(x: Array) -> Array:
    """``log(cosh(x))``, without its overflow, or its loss of digits near 0."""
    x = as_floats(x)
    size = np.abs(x)
    near = np.log1p(2 * np.sinh(np.clip(x, -1, 1) / 2) ** 2)
    far = size - math.log(2) + np.log1p(np.exp(-size) ** 2)
    return np.where(size < 1, near, far)


def softsign(x: Array) -> Array:
    """``x / (1 + abs(x))``."""
    x = as_floats(x)
    largest = float(np.finfo(x.dtype).max)
    x = np.clip(x, -largest, largest)
    return x / (1 + np.abs(x))


def tanhshrink(x: Array) -> Array:
    """``x - tanh(x)``."""
    x = as_floats(x)
    return x - np.tanh(x)


def lisht(x: Array) -> Array:
    """``x * tanh(x)``."""
    x = as_floats(x)
    return x * np.tanh(x)


@fused
def swish(x: Array) -> Array:
    """``x * sigmoid(x)``, also known as SiLU."""
    x = as_floats(x)
    return _gated(x, sigmoid(x))


def mish(x: Array) -> Array:
    """``x * tanh(softplus(x))``."""
    x = as_floats(x)
    return _gated(x, np.tanh(softplus(x)))


@fused
def gelu(x: Array) -> Array:
    """``x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2``, close to ``gelu_erf``."""
    return special.gelu(as_floats(x))


def gelu_erf(x: Array) -> Array:
    """``x * (1 + erf(x / sqrt(2))) / 2``: ``x`` times the normal distribution function."""
    x = as_floats(x)
    return _gated(x, special.erfc(x * -math.sqrt(0.5)) * 0.5)


def glu(x: Array, axis: int = -1) -> Array:
    """The first half of ``x`` along ``axis``, times the sigmoid of the second half."""
    x = as_floats(x)
    axis = checked_axis("glu", x, axis)
    if x.shape[axis] % 2:
        raise ShapeError(f"glu needs an even size along axis {axis} but got shape {x.shape}.")
    values, gates = np.split(x, 2, axis)
    return values * sigmoid(gates)


def _gated(x: Array, gate: Array) -> Array:
    """``x * gate``, which at ``-inf`` is 0 and not NaN."""
    return np.maximum(x, _SHUT) * gate

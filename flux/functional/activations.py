"""Activation functions. Each keeps a float dtype, passes NaN on, and is safe at extreme inputs."""

from collections.abc import Callable

import numpy as np

from flux.ops import elementwise
from flux.ops.elementwise import cast, shift
from flux.ops.numpy_math import max_, sum_
from flux.ops.primitive import Box, as_array, pure
from flux.ops.views import links_of
from flux.tree.leaves import Array

Activation = Callable[[Array], Array]


def as_floats(x: Array) -> Array:
    x = as_array(x)
    return x if x.dtype.kind in "fc" else cast(x, np.float64)


def identity(x: Array) -> Array:
    """Return ``x``."""
    return x


def relu(x: Array) -> Array:
    """``max(x, 0)``, with slope 0 at 0."""
    x = as_array(x)
    return elementwise.relu(cast(x, np.int64) if x.dtype.kind == "b" else x)


def sigmoid(x: Array) -> Array:
    """``1 / (1 + exp(-x))``."""
    return elementwise.sigmoid(as_floats(x))


def softmax(x: Array, axis: int = -1) -> Array:
    """``exp(x) / sum(exp(x))`` along ``axis``. Entries of ``+inf`` share all of the mass."""
    x = as_floats(x)
    probabilities = _softmax(x, axis)
    if isinstance(probabilities, Box):  # so that crossentropy can work from the logits
        links_of(probabilities).logits = x._snapshot(), axis
    return probabilities


@pure
def _softmax(x: Array, axis: int) -> Array:
    weights = np.exp(below_peak(x, axis))
    return weights / sum_(weights, axis, keepdims=True)


def logsoftmax(x: Array, axis: int = -1) -> Array:
    """``log(softmax(x))``, without its underflow."""
    shifted = below_peak(as_floats(x), axis)
    return shifted - np.log(sum_(np.exp(shifted), axis, keepdims=True))


def below_peak(x: Array, axis: int) -> Array:
    """Subtract the maximum along ``axis``, for a formula whose result does not depend on it."""
    return shift(x, max_(x, axis, keepdims=True))

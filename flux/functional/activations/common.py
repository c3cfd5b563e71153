"""The commonest activations, and the softmax family. ``rectifiers`` and ``smooth`` hold the rest.

Each keeps a float dtype, passes NaN on, and is safe at extreme inputs.
"""

from collections.abc import Callable

import numpy as np

from flux.core.operands import as_array
from flux.dtypes import kind_of
from flux.functional.activations.logits import squashed, with_logits
from flux.functional.arguments import check_axes
from flux.functional.fusing import fused
from flux.numpy_api.reductions_and_products import Axis, axes_of, max_, sum_
from flux.ops import elementwise
from flux.ops.elementwise import cast, shift, stop_gradient
from flux.ops.normalising import Softmax
from flux.ops.shapes import reshape
from flux.tree.leaves import Array

Activation = Callable[[Array], Array]

_squashed = fused(squashed)


def as_floats(x: Array) -> Array:
    x = as_array(x)
    return x if kind_of(x.dtype) in "fc" else cast(x, np.float64)


def identity(x: Array) -> Array:
    """Return ``x``."""
    return x


@fused
def relu(x: Array) -> Array:
    """``max(x, 0)``, with slope 0 at 0."""
    x = as_array(x)
    return elementwise.relu(cast(x, np.int64) if x.dtype.kind == "b" else x)


def sigmoid(x: Array) -> Array:
    """``1 / (1 + exp(-x))``."""
    x = as_floats(x)
    return with_logits(_squashed(x, elementwise.sigmoid), x, None)


def softmax(x: Array, axis: int = -1) -> Array:
    """``exp(x) / sum(exp(x))`` along ``axis``. Entries of ``+inf`` share all of the mass."""
    x = as_floats(x)
    check_axes("softmax", x, axis)
    axes = axes_of(x, axis)
    p = _squashed(x, Softmax(axes))
    return with_logits(p, x, axes[0] - x.ndim) if len(axes) == 1 else p


def logsoftmax(x: Array, axis: int = -1) -> Array:
    """``log(softmax(x))``, without its underflow."""
    x = as_floats(x)
    check_axes("logsoftmax", x, axis)
    shifted = shift(x, max_(x, axis, keepdims=True))
    return shifted - np.log(sum_(np.exp(shifted), axis, keepdims=True))


def logsumexp(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    """``log(sum(exp(x)))`` along ``axis``, by default all, without overflow.

    Of nothing, or of ``-inf`` alone, it is ``-inf``, with a gradient of zeros.
    """
    x = as_floats(x)
    check_axes("logsumexp", x, axis)
    wide = cast(x, np.promote_types(x.dtype, np.float32))
    peak = (max_ if x.size else sum_)(stop_gradient(wide), axis, keepdims=True)
    peak = np.where(peak == -np.inf, 0, peak)
    with np.errstate(divide="ignore", over="ignore"):
        excess = np.log(sum_(np.exp(shift(wide, peak)), axis, keepdims=keepdims))
    return cast(reshape(peak, excess.shape) + excess, x.dtype)

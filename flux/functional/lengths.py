"""Arithmetic on a padded batch ``(N, T, ...)`` that gives each sequence what it would get alone."""

from typing import Any

import numpy as np

from flux.core.operands import as_array
from flux.errors import ShapeError
from flux.functional.arguments import checked_lengths
from flux.functional.geometry import Geometry
from flux.functional.pooling import first_max
from flux.numpy_api.reductions_and_products import mean_, squared_modulus
from flux.ops.elementwise import cast
from flux.ops.windows import FirstMax
from flux.tree.leaves import Array, Shape


def real_steps(x: Array, lengths: Any) -> Array:
    """Return a mask of the steps that are no padding, which broadcasts against ``x``."""
    return _broadcasting(np.arange(x.shape[1]) < _checked(x, lengths)[:, None], x)


def lowest(x: Array) -> Any:
    return FirstMax(()).start(x.dtype)


def max_within(x: Array, real: Array, axes: Shape) -> Array:
    """The maximum of the ``real`` entries, or zero if there are none."""
    return np.where(np.any(real, axes), first_max(np.where(real, x, lowest(x)), axes), 0)


def mean_within(x: Array, real: Array, axes: Shape, keepdims: bool = False) -> Array:
    """The mean of the ``real`` entries, or zero if there are none."""
    # A share, and not a count, which float16 could not hold.
    share = mean_(cast(real, x.dtype), axes, keepdims=keepdims)
    return mean_(np.where(real, x, 0), axes, keepdims=keepdims) / np.where(share > 0, share, 1)


def moments_within(x: Array, real: Array, axes: Shape) -> tuple[Array, Array]:
    mean = mean_within(x, real, axes, keepdims=True)
    return mean, mean_within(squared_modulus(x - mean), real, axes, keepdims=True)


def before_windows(x: Array, lengths: Any, geometry: Geometry, padding: Any, fill: Any) -> Array:
    """Put ``fill`` in the padding, so that a window sees there what it sees past an array's end."""
    step, span = geometry.stride[0], geometry.spans[0]
    if step == 1 or not _is_same(padding):
        return np.where(real_steps(x, lengths), x, fill)
    # The margin that "same" puts first depends on the length, so each sequence moves by its own.
    lengths, steps = _checked(x, lengths)[:, None], x.shape[1]
    shift = np.maximum(span - 1 - (lengths - 1) % step, 0) // 2 - max(span - step, 0) // 2
    # Whole strides, so that the batch's own margin is the least.
    strides = np.arange((steps + step - 1) // step)[:, None] * step + np.arange(step)
    source = (strides - shift[..., None]).reshape(x.shape[0], strides.size)
    moved = x[np.arange(x.shape[0])[:, None], np.clip(source, 0, steps - 1)]
    return np.where(_broadcasting((source >= 0) & (source < lengths), x), moved, fill)


def count_windows(lengths: Any, geometry: Geometry, padding: Any) -> Array:
    """Return how many windows each sequence has along its time axis."""
    lengths, step = cast(as_array(lengths), np.int64), geometry.stride[0]
    if _is_same(padding):
        return (lengths + step - 1) // step
    room = lengths + sum(geometry.margins[0]) - geometry.spans[0]
    return np.where((lengths > 0) & (room >= 0), room // step + 1, 0)


def count_spread(lengths: Any, geometry: Geometry, padding: Any, outpad: int) -> Array:
    """Return how long a transposed convolution makes each sequence."""
    lengths, step = cast(as_array(lengths), np.int64), geometry.stride[0]
    last = step if _is_same(padding) else geometry.spans[0] - sum(geometry.margins[0])
    return np.where(lengths > 0, np.maximum((lengths - 1) * step + last + outpad, 0), 0)


def _is_same(padding: Any) -> bool:
    return isinstance(padding, str) and padding == "same"


def _checked(x: Array, lengths: Any) -> Array:
    if x.ndim < 3:
        raise ShapeError(
            f"lengths needs inputs of shape (batch, time, features) but got {x.shape}."
        )
    lengths, context = as_array(lengths), f" for inputs of shape {x.shape}"
    checked_lengths("lengths", lengths, x.shape[:1], x.shape[1], context=context)
    return cast(lengths, np.int64)


def _broadcasting(mask: Array, x: Array) -> Array:
    return mask.reshape(*mask.shape, *(1,) * (x.ndim - 2))

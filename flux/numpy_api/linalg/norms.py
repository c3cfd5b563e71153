"""Norms of vectors and matrices."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from flux.numpy_api.reductions_and_products import Axis, axes_of, numpy_inexact, squared_modulus
from flux.numpy_api.table import Unsupported, implements
from flux.ops.elementwise import cast
from flux.ops.linalg.factorisations import LAST_TWO, real_dtype
from flux.ops.reductions import Sum
from flux.ops.shapes import move_axes, reshape
from flux.tree.leaves import Array, Shape


@implements(np.linalg.norm)
def norm(x: Array, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Array:
    """A vector norm or Frobenius norm of zeros has a gradient of zeros. Ties for the largest
    entry, row, column or singular value share the gradient equally.
    """
    if ord is None and axis is None:
        return vector_norm(x, keepdims=keepdims)
    axes = axes_of(x, None) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) not in (1, 2):
        raise ValueError("Improper number of dimensions to norm.")
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    result = _of_last_two(move_axes(cast(x, numpy_inexact(x.dtype)), axes, x.ndim - 2), ord)
    return reshape(result, Sum(axes).kept(x.shape)) if keepdims else result


@implements(np.linalg.vector_norm)
def vector_norm(x: Array, /, *, axis: Axis = None, keepdims: bool = False, ord: Any = 2) -> Array:
    """Zeros and ties are treated as in ``norm``."""
    x, axes = cast(x, numpy_inexact(x.dtype)), axes_of(x, axis)
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    if ord in (None, 2):
        return np.sqrt(np.sum(squared_modulus(x), axes, keepdims=keepdims))
    if ord == 0:
        return np.sum(x != 0, axes, real_dtype(x.dtype), keepdims=keepdims)
    if ord == 1:
        return np.sum(abs(x), axes, keepdims=keepdims)
    if math.isinf(ord):
        return _extreme(abs(x), ord, axes, keepdims)
    return np.sum(abs(x) ** float(ord), axes, keepdims=keepdims) ** (1 / float(ord))


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    """Zeros and ties are treated as in ``norm``."""
    return norm(x, ord, LAST_TWO, keepdims)


@implements(np.linalg.cond)
def cond(x: Array, p: Any = None) -> Array:
    """Only in the 2-norm, as the ratio of the extreme singular values."""
    if p not in (None, 2, -2):
        raise Unsupported(f"with p={p!r}")
    s = np.linalg.svdvals(x)
    top, bottom = (s[..., -1], s[..., 0]) if p == -2 else (s[..., 0], s[..., -1])
    with np.errstate(all="ignore"):
        return np.where(s[..., 0] == 0, np.inf, top / bottom)[()]


def _of_last_two(x: Array, ord: Any) -> Array:
    if ord == "nuc":
        return np.sum(np.linalg.svdvals(x), -1)
    if ord in (2, -2):
        return _extreme(np.linalg.svdvals(x), ord)
    if ord in (1, -1, math.inf, -math.inf):
        return _extreme(np.sum(abs(x), -1 if math.isinf(ord) else -2), ord)
    raise ValueError("Invalid norm order for matrices.")


def _extreme(sizes: Array, ord: float, axes: Shape = (-1,), keepdims: bool = False) -> Array:
    if ord > 0 and sizes.size == 0:
        return np.sum(sizes, axes, keepdims=keepdims)  # the norm of nothing is zero
    return (np.max if ord > 0 else np.min)(sizes, axes, keepdims=keepdims)

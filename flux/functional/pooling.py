"""Pooling over the spatial axes of ``(N, *space, C)``."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.operands import as_array
from flux.core.trace import composite, pure
from flux.errors import ShapeError
from flux.functional.activations.common import as_floats
from flux.functional.fusing import fused
from flux.functional.geometry import Geometry, per_axis, require_batch
from flux.numpy_api.reductions_and_products import mean_
from flux.ops.windows import FirstMax
from flux.tree.leaves import Array, Shape

Pool = Callable[[Array, Shape], Array]
"""Folds the given axes away."""


def maxpool(x: Array, window: Any, padding: Any = 0, stride: Any = None) -> Array:
    """Take the maximum of each window, ignoring padding. ``stride`` defaults to ``window``.

    Of several equal maxima, the first gets the gradient.
    """
    x = as_array(x)
    return window_max(x, _geometry("maxpool", x, window, padding, stride))


@composite
@fused
def window_max(x: Array, geometry: Geometry) -> Array:
    lowest = FirstMax(()).start(x.dtype)
    return first_max(geometry.windows("maxpool", x, lowest), _window_axes(x))


def meanpool(
    x: Array, window: Any, padding: Any = 0, stride: Any = None, count_include_pad: bool = True
) -> Array:
    """Take the mean of each window. ``stride`` defaults to ``window``.

    Padding counts as zeros, unless ``count_include_pad`` is false.
    """
    x = as_floats(x)
    return window_mean(x, _geometry("meanpool", x, window, padding, stride), count_include_pad)


@composite
def window_mean(x: Array, geometry: Geometry, count_include_pad: bool) -> Array:
    means = _window_mean(x, geometry)
    if count_include_pad:
        return means
    inside = np.ones((1, *x.shape[1:-1], 1), x.dtype)
    return means / _window_mean(inside, geometry)


@fused
def _window_mean(x: Array, geometry: Geometry) -> Array:
    return mean_(geometry.windows("meanpool", x), _window_axes(x))


def pool_geometry(
    name: str, window: Any, padding: Any, stride: Any, rank: int, space: Shape = ()
) -> Geometry:
    size = per_axis(name, "window", window, rank)
    geometry = Geometry.of(name, size, size if stride is None else stride, padding, 1, space)
    if any(max(margin) >= k for margin, k in zip(geometry.margins, size, strict=True)):
        raise ValueError(
            f"{name} needs padding narrower than its window {size}, or a window would hold "
            f"nothing else, but got {padding!r}."
        )
    return geometry


def global_pool(pool: Pool, x: Array, keepdims: bool) -> Array:
    _require_space("global_pool", x)
    pooled = pool(x, tuple(range(1, x.ndim - 1)))
    return pooled.reshape(len(x), *(1,) * (x.ndim - 2), x.shape[-1]) if keepdims else pooled


@composite
def adaptive_pool(pool: Pool, x: Array, size: Any) -> Array:
    """Pool to ``size``. Of n cells, window i of m covers floor(i n / m) to ceil((i + 1) n / m)."""
    _require_space("adaptive_pool", x, _rank_of(size))
    sizes = per_axis("adaptive_pool", "size", size, x.ndim - 2)
    for axis in range(x.ndim - 2, 0, -1):  # last first, so that a tie goes to the first in a window
        x = _one_axis(pool)(x, axis, sizes[axis - 1])
    return x


@functools.cache
def _one_axis(pool: Pool) -> Callable[..., Array]:
    """As a pure function it sees the length vary, so its windows are formulas in that."""
    return pure(functools.partial(_pooled_along, pool))


def _pooled_along(pool: Pool, x: Array, axis: int, m: int) -> Array:
    n = x.shape[axis]
    if n % m == 0:
        return pool(x.reshape(*x.shape[:axis], m, n // m, *x.shape[axis + 1 :]), (axis + 1,))
    spans = (slice(i * n // m, -(-(i + 1) * n // m)) for i in range(m))
    return np.stack([pool(x[(slice(None),) * axis + (span,)], (axis,)) for span in spans], axis)


def first_max(x: Array, axes: Shape) -> Array:
    return FirstMax(axes)(x)


def _geometry(name: str, x: Array, window: Any, padding: Any, stride: Any) -> Geometry:
    require_batch(name, x, _rank_of(window))
    return pool_geometry(name, window, padding, stride, x.ndim - 2, x.shape[1:-1])


def _require_space(name: str, x: Array, rank: int | None = None) -> None:
    require_batch(name, x, rank)
    if 0 in x.shape[1:-1]:
        raise ShapeError(f"{name} needs spatial axes that are not empty but got shape {x.shape}.")


def _rank_of(size: Any) -> int | None:
    return len(size) if np.ndim(size) else None


def _window_axes(x: Array) -> Shape:
    return tuple(range(x.ndim - 1, 2 * x.ndim - 3))

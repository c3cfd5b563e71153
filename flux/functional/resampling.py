"""Resizing and flattening images, and reading them between their pixels."""

import itertools
import math

import numpy as np

from flux.core.operands import as_array
from flux.core.trace import composite
from flux.errors import ShapeError
from flux.functional.activations.common import as_floats
from flux.functional.geometry import require_batch
from flux.indexing.keys import getitem
from flux.ops.elementwise import cast
from flux.ops.shapes import broadcast, reshape
from flux.tree.leaves import Array, Shape


@composite
def upsample_nearest(x: Array, size: Shape) -> Array:
    """Repeat each cell, to a ``size`` that is a whole multiple of the spatial shape."""
    space = x.shape[1:-1]
    if not all(old and new % old == 0 for old, new in zip(space, size, strict=True)):
        raise ShapeError(
            f"upsample_nearest needs spatial sizes that divide {size} but got inputs of shape "
            f"{x.shape}. A linear mode reaches any size."
        )
    single = (n for old in space for n in (old, 1))
    repeated = (n for old, new in zip(space, size, strict=True) for n in (old, new // old))
    spread = broadcast(reshape(x, (len(x), *single, x.shape[-1])), (len(x), *repeated, x.shape[-1]))
    return reshape(spread.copy(), (len(x), *size, x.shape[-1]))


@composite
def upsample_linear(x: Array, size: Shape, align_corners: bool) -> Array:
    """Interpolate along one spatial axis after another."""
    x = as_floats(x)
    for axis, new in enumerate(size, 1):
        old = x.shape[axis]
        if align_corners:
            at = np.linspace(0, old - 1, new)
        else:
            at = np.clip((np.arange(new) + 0.5) * (old / new) - 0.5, 0, old - 1)
        below = at.astype(np.int64)
        share = (at - below).astype(x.real.dtype).reshape(-1, *(1,) * (x.ndim - 1 - axis))
        low, high = np.take(x, below, axis), np.take(x, np.minimum(below + 1, old - 1), axis)
        x = (1 - share) * low + share * high
    return x


def grid_sample(x: Array, grid: Array, padding_mode: str = "zeros") -> Array:
    """Interpolate ``x``, ``(N, *space, C)``, linearly at the points ``grid``, ``(N, *any, rank)``.

    A point lists the last spatial axis first, as in (x, y), and runs from -1 to 1 between the
    centres of the corner cells. Beyond them lie zeros, or with ``"border"`` the nearest cell.
    """
    x, grid = as_floats(x), as_floats(grid)
    require_batch("grid_sample", x)
    space = x.shape[1:-1]
    if padding_mode not in ("zeros", "border"):
        raise ValueError(
            f"grid_sample knows padding_mode 'zeros' and 'border', not {padding_mode!r}."
        )
    if grid.ndim < 2 or (grid.shape[0], grid.shape[-1]) != (len(x), len(space)):
        raise ShapeError(
            f"grid_sample needs, for inputs of shape {x.shape}, a grid of shape "
            f"({len(x)}, ..., {len(space)}) but got {grid.shape}."
        )
    grid = cast(grid, x.real.dtype)
    neighbours = [
        _neighbours(grid[..., -1 - axis], length, padding_mode) for axis, length in enumerate(space)
    ]
    example = np.arange(len(x)).reshape(-1, *(1,) * (grid.ndim - 2))
    total = 0
    for corner in itertools.product(*neighbours):
        cells, weights = zip(*corner, strict=True)
        weight: Array = math.prod(weights)
        total = total + getitem(x, (example, *cells)) * weight[..., None]
    return total


def _neighbours(point: Array, length: int, padding_mode: str) -> list[tuple[Array, Array]]:
    """Return the cells on either side of each point, with their weights."""
    at = (point + 1) * ((length - 1) / 2)
    at = np.clip(at, 0, length - 1) if padding_mode == "border" else np.clip(at, -2, length + 1)
    below = np.floor(at)
    found = []
    for cell, weight in (below, below + 1 - at), (below + 1, at - below):
        is_inside = (cell >= 0) & (cell < length)
        found.append((np.where(is_inside, cell, 0).astype(np.int64), weight * is_inside))
    return found


def flatten(x: Array) -> Array:
    """Reshape ``(N, ...)`` to ``(N, features)``."""
    x = as_array(x)
    shape = x.shape
    if not shape:
        raise ShapeError("flatten needs an array whose first axis is the batch, not a number.")
    return x.reshape((shape[0], math.prod(shape[1:])))

"""Convolution and its transpose, in any number of spatial dimensions."""

import math
from typing import Any

import numpy as np

from flux.errors import ShapeError
from flux.functional.geometry import Geometry, per_axis, require_batch
from flux.functional.padding import is_count, padded
from flux.ops.primitive import as_array
from flux.ops.shapes import Slice, move_axes, reshape
from flux.ops.windows import Overlap
from flux.tree.leaves import Array


def conv(
    x: Array,
    weight: Array,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    flip: bool = False,
) -> Array:
    """Cross-correlate ``x`` ``(N, *space, in)`` with ``weight`` ``(*kernel, in // groups, out)``.

    ``padding`` is an integer, an integer or a ``(low, high)`` pair for each axis, or ``"same"``.
    ``flip=True`` reverses the kernel, which makes this a true convolution, as in Flux.jl.
    """
    x, weight = as_array(x), _kernel("conv", weight, groups, flip)
    *size, per_group, outputs = weight.shape
    require_batch("conv", x, len(size), per_group * groups)
    windows = Geometry.of("conv", tuple(size), stride, padding, dilation).windows("conv", x)
    positions, taps = windows.shape[: x.ndim - 1], math.prod(size)
    rows = math.prod(positions)
    if groups == 1:
        y = reshape(windows, (rows, taps * per_group)) @ reshape(
            weight, (taps * per_group, outputs)
        )
    else:
        columns = _by_group(reshape(windows, (*windows.shape[:-1], groups, per_group)), -2)
        columns = reshape(columns, (groups, rows, taps * per_group))
        y = move_axes(columns @ _matrices(weight, groups), (0,), 1)
    return reshape(y, (*positions, outputs))


def conv_transpose(
    x: Array,
    weight: Array,
    stride: Any = 1,
    padding: Any = 0,
    outpad: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    flip: bool = False,
) -> Array:
    """The adjoint of ``conv`` with the same ``weight``, here ``(*kernel, out // groups, in)``."""
    x, weight = as_array(x), _kernel("conv_transpose", weight, groups, flip)
    *size, per_group, inputs = weight.shape
    require_batch("conv_transpose", x, len(size), inputs)
    geometry = _transposed_geometry("conv_transpose", tuple(size), stride, padding, dilation)
    extra = per_axis("conv_transpose", "outpad", outpad, len(size), least=0)
    reaches, margins, kept = [], [], []
    for axis, (low, high) in enumerate(geometry.margins):
        reach = (x.shape[1 + axis] - 1) * geometry.stride[axis] + geometry.spans[axis]
        reaches.append(reach)
        margins.append((0, max(extra[axis] - high, 0)))
        kept.append(range(low, reach - high + extra[axis]))
    if not all(kept) or 0 in x.shape[1:-1]:
        raise ShapeError(
            f"conv_transpose has nothing left of inputs of shape {x.shape} after padding."
        )

    rows = math.prod(x.shape[:-1])
    grouped = _by_group(reshape(x, (rows, groups, inputs // groups)), -2)
    parts = reshape(
        grouped @ _matrices(weight, groups).mT, (groups, *x.shape[:-1], *size, per_group)
    )
    channels = groups * per_group
    parts = reshape(move_axes(parts, (0,), parts.ndim - 2), (*x.shape[:-1], *size, channels))
    y = Overlap(geometry.view, (len(x), *reaches, channels))(parts)
    y = padded(y, ((0, 0), *margins, (0, 0)), 0)
    return Slice((range(len(x)), *kept, range(channels)))(y)


def _transposed_geometry(
    name: str, size: Any, stride: Any, padding: Any, dilation: Any
) -> Geometry:
    """Here ``"same"`` makes each axis ``stride`` times as long. A margin below zero adds cells."""
    geometry = Geometry.of(name, size, stride, padding, dilation)
    if not (isinstance(padding, str) and padding == "same"):
        return geometry
    totals = [span - step for span, step in zip(geometry.spans, geometry.stride, strict=True)]
    return geometry._replace(margins=tuple((max(t, 0) // 2, t - max(t, 0) // 2) for t in totals))


def require_groups(name: str, groups: Any, *channels: int) -> None:
    if not (is_count(groups) and groups > 0) or any(count % groups for count in channels):
        counts = " and ".join(map(str, channels))
        raise ValueError(f"{name} needs groups to divide its {counts} channels but got {groups!r}.")


def _kernel(name: str, weight: Array, groups: int, flip: bool) -> Array:
    weight = as_array(weight)
    if weight.ndim < 3:
        raise ShapeError(
            f"{name} needs a weight of shape (*kernel, in, out) but got {weight.shape}."
        )
    require_groups(name, groups, weight.shape[-1])
    return np.flip(weight, tuple(range(weight.ndim - 2))) if flip else weight


def _by_group(x: Array, axis: int) -> Array:
    return move_axes(x, (axis % x.ndim,), 0)


def _matrices(weight: Array, groups: int) -> Array:
    """Return each group's share of the weight, as a matrix with a row for each cell of a window."""
    rows, columns = math.prod(weight.shape[:-1]), weight.shape[-1] // groups
    return _by_group(reshape(weight, (rows, groups, columns)), -2)

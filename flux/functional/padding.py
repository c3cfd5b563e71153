"""Padding.

``pad`` is one integer for every end, or an entry for each padded axis: an integer for both of its
ends, or a pair. A flat sequence of low and high widths works too.
"""

from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from flux.core.box import Box, create
from flux.core.operands import as_array
from flux.core.trace import composite
from flux.errors import ShapeError
from flux.functional.arguments import is_count
from flux.ops.convolution import Margins
from flux.ops.elementwise import Cast, cast
from flux.ops.shapes import SetSlice, Unslice, broadcast
from flux.tree.leaves import Array

Mode = Literal["edge", "reflect", "symmetric", "wrap"]


def pad_constant(x: Array, pad: Any, value: Any = 0, axis: Any = None) -> Array:
    """Surround ``x`` with ``value``, along ``axis`` or by default along every axis."""
    x = as_array(x)
    margins = _margins_by_axis("pad_constant", x, pad, range(x.ndim) if axis is None else axis)
    return padded(x, margins, value) if any(map(any, margins)) else x.copy()


def pad_zeros(x: Array, pad: Any, axis: Any = None) -> Array:
    """Surround ``x`` with zeros, along ``axis`` or by default along every axis."""
    return pad_constant(x, pad, 0, axis)


def pad_repeat(x: Array, pad: Any, axis: Any = None) -> Array:
    """Extend ``x`` with its edge values, along ``axis`` or by default along the spatial axes."""
    return _extended("pad_repeat", "edge", x, pad, axis)


def pad_reflect(x: Array, pad: Any, axis: Any = None) -> Array:
    """Mirror ``x`` about its edge values, along ``axis`` or by default along the spatial axes."""
    return _extended("pad_reflect", "reflect", x, pad, axis)


def pad_symmetric(x: Array, pad: Any, axis: Any = None) -> Array:
    """Mirror ``x``, edge values included, along ``axis`` or by default along the spatial axes."""
    return _extended("pad_symmetric", "symmetric", x, pad, axis)


def pad_circular(x: Array, pad: Any, axis: Any = None) -> Array:
    """Wrap ``x`` around, along ``axis`` or by default along the spatial axes."""
    return _extended("pad_circular", "wrap", x, pad, axis)


def padded(x: Array, margins: Margins, value: Any) -> Array:
    if not any(map(any, margins)):
        return x
    axes = list(zip(x.shape, margins, strict=True))
    shape = tuple(low + size + high for size, (low, high) in axes)
    inside = tuple(range(low, low + size) for size, (low, _) in axes)
    if type(value) is int and value == 0:
        return Unslice(shape, (inside,))(x)
    fill = cast(value, x.dtype) if isinstance(value, Box) else create(x, Cast(x.dtype), value)
    return SetSlice(inside)(broadcast(fill, shape), x)


def margins_for(name: str, pad: Any, rank: int) -> Margins:
    entries = list(pad) if _is_sequence(pad) else [pad] * rank
    if len(entries) == 2 * rank and all(map(is_count, entries)):
        entries = list(zip(entries[::2], entries[1::2], strict=True))
    pairs = [tuple(entry) if _is_sequence(entry) else (entry, entry) for entry in entries]
    if len(pairs) != rank or not all(len(p) == 2 and all(map(is_count, p)) for p in pairs):
        raise ValueError(
            f"{name} needs as padding an integer that is not negative, or for each of {rank} axes "
            f"one integer or a (low, high) pair, but got {pad!r}."
        )
    return tuple((int(low), int(high)) for low, high in pairs)


def _is_sequence(x: Any) -> bool:
    return isinstance(x, tuple | list) or np.ndim(x) > 0


def _margins_by_axis(name: str, x: Array, pad: Any, axis: Any) -> Margins:
    axes = normalize_axis_tuple(axis, x.ndim)
    chosen = dict(zip(axes, margins_for(name, pad, len(axes)), strict=True))
    return tuple(chosen.get(i, (0, 0)) for i in range(x.ndim))


def _extended(name: str, mode: Mode, x: Array, pad: Any, axis: Any) -> Array:
    x = as_array(x)
    if axis is None and x.ndim < 3:
        raise ShapeError(
            f"{name} needs inputs of shape (batch, *space, channels) but got {x.shape}. "
            "For other arrays, say which axes to pad with axis=."
        )
    margins = _margins_by_axis(name, x, pad, range(1, x.ndim - 1) if axis is None else axis)
    return extended(x, margins, mode)


@composite
def extended(x: Array, margins: Margins, mode: Mode) -> Array:
    result = x if any(map(any, margins)) else x.copy()
    for i, margin in enumerate(margins):
        if any(margin):
            result = np.take(result, np.pad(np.arange(x.shape[i]), margin, mode), i)
    return result

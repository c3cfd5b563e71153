"""Padding."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.box import Box
from flux.dtypes import kind_of
from flux.indexing.keys import storable
from flux.numpy_api.shapes import array_like, concatenate, full_like, take
from flux.numpy_api.table import Unsupported, implements
from flux.ops.elementwise import cast, copy
from flux.ops.shapes import SetSlice, broadcast
from flux.tree.leaves import Array
from flux.tree.walking import walk

Margin = Callable[[Array, int, Any], Array]
"""Takes an array, a width and a setting; returns what follows the end of the first axis."""


def _wrap(x: Array, width: int, _: None) -> Array:
    return x[:width] if width <= len(x) else take(x, np.arange(width) % len(x), 0)


def _mirror(skip: int, x: Array, width: int, reflect_type: str) -> Array:
    """Reflect as often as it takes. With a ``skip`` of 1 the edge itself is not repeated."""
    if len(x) == 1:
        return x
    images = []
    for done in range(0, width, len(x) - skip):
        image = x[::-1][: width - done + skip]
        x = 2 * x[-1:] - image if reflect_type == "odd" else image
        images.append(x[skip:])
    return concatenate(images) if len(images) > 1 else images[0]


def _ramp(x: Array, width: int, end: Array) -> Array:
    return np.linspace(end, x[-1], width, endpoint=False)[::-1]


def _statistic(reduce: Callable[..., Array], x: Array, width: int, length: int | None) -> Array:
    if length is not None and length < 1:
        raise Unsupported(f"with stat_length={length}")
    return reduce(x if length is None else x[-round(length) :], axis=0, keepdims=True)


_MODES: dict[str, tuple[Margin, str, Any]] = {
    # The margin, the keyword that sets it, and its default.
    "constant": (lambda x, width, value: storable(value, x), "constant_values", 0),
    "empty": (lambda x, width, _: storable(0, x), "", None),
    "edge": (lambda x, width, _: x[-1:], "", None),
    "wrap": (_wrap, "", None),
    "reflect": (functools.partial(_mirror, 1), "reflect_type", "even"),
    "symmetric": (functools.partial(_mirror, 0), "reflect_type", "even"),
    "linear_ramp": (_ramp, "end_values", 0),
    "maximum": (functools.partial(_statistic, np.max), "stat_length", None),
    "minimum": (functools.partial(_statistic, np.min), "stat_length", None),
    "mean": (functools.partial(_statistic, np.mean), "stat_length", None),
    "median": (functools.partial(_statistic, np.median), "stat_length", None),
}
_ROUNDED_FOR_INTEGERS = ("linear_ramp", "mean", "median")


@implements(np.pad)
def pad(array: Array, pad_width: Any, mode: Any = "constant", **options: Any) -> Array:
    """Every named mode, but not a function. If the array is tracked, ``constant_values`` and
    ``end_values`` may be too.
    """
    if mode not in _MODES or (mode in _ROUNDED_FOR_INTEGERS and kind_of(array.dtype) not in "fc"):
        raise Unsupported(f"with mode={mode!r}")
    margin, keyword, default = _MODES[mode]
    if stray := sorted(options.keys() - {keyword}):
        raise ValueError(f"unsupported keyword arguments for mode {mode!r}: {stray}")
    setting = default if options.get(keyword) is None else options[keyword]
    all_widths = _widths(pad_width, array.ndim)
    if mode == "constant" and array.ndim and np.isscalar(setting):
        return _framed(array, all_widths, setting)

    padded, settings = array, _for_each_side(setting, array)
    for axis, widths in enumerate(all_widths):
        if any(widths):
            if not array.shape[axis] and mode not in ("constant", "empty"):
                raise ValueError(f"can't extend empty axis {axis} with mode {mode!r}")
            padded = _extended(padded, axis, margin, widths, settings[axis])
    return np.copy(array) if padded is array else padded


def _framed(x: Array, widths: list[list[int]], value: Any) -> Array:
    """The usual case, in one step and not one for each axis."""
    pairs = list(zip(x.shape, widths, strict=True))
    frame = full_like(x, value, shape=[size + sum(pair) for size, pair in pairs])
    return SetSlice(tuple(range(before, before + size) for size, (before, _) in pairs))(frame, x)


def _extended(x: Array, axis: int, margin: Margin, widths: list[int], settings: Any) -> Array:
    def after(rows: Array, side: int) -> Array:
        values = cast(margin(rows, widths[side], settings[side]), x.dtype)
        return broadcast(values, (widths[side], *rows.shape[1:]))

    rows = np.moveaxis(x, axis, 0)
    # Every mode treats the two ends alike, so the start is the end of the reversed array.
    start = [copy(np.moveaxis(after(rows[::-1], 0)[::-1], 0, axis))] if widths[0] else []
    end = [copy(np.moveaxis(after(rows, 1), 0, axis))] if widths[1] else []
    return concatenate([*start, x, *end], axis)


def _widths(pad_width: Any, ndim: int) -> Any:
    if isinstance(pad_width, dict):
        by_axis = np.zeros((ndim, 2), int)
        for axis, width in pad_width.items():
            by_axis[axis] = width
        pad_width = by_axis
    widths = np.asarray(pad_width)
    if widths.dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type")
    if (widths < 0).any():
        raise ValueError("`pad_width` can't contain negative values")
    return np.broadcast_to(widths, (ndim, 2)).tolist()


def _for_each_side(setting: Any, array: Array) -> Any:
    if any(isinstance(leaf, Box) for _, leaf, _ in walk(setting)):
        return np.broadcast_to(array_like(array, setting), (array.ndim, 2))
    return np.broadcast_to(setting, (array.ndim, 2)).tolist()

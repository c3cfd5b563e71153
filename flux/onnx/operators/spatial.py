"""Convolutions, pools and resizes, which ONNX takes with channels first."""

from typing import Any

import numpy as np

from flux.core.sizes import is_fixed, is_same
from flux.core.spans import span_from
from flux.dtypes import kind_of, working_dtype
from flux.functional import convolution, padding, pooling, resampling
from flux.functional.geometry import Geometry, per_axis
from flux.loops.body import Type
from flux.onnx.operators.elementwise import computable
from flux.onnx.operators.moving import padded
from flux.onnx.writer import Stored, Value, Writer, channels_first, translates
from flux.ops.convolution import Convolve, Margins
from flux.ops.elementwise import cast
from flux.ops.gathering import gather
from flux.ops.reductions import Max
from flux.ops.shapes import Iota, Slice, along, move_axes
from flux.ops.windows import Windows
from flux.tree.leaves import Array, Shape


def _with_margins(w: Writer, x: Value, margins: Margins, fill: Any, dtype: Any) -> tuple[str, Any]:
    """Return the input and the ``pads`` of an operator, which must be fixed and not negative."""
    pads, order = [ends[side] for side in (0, 1) for ends in margins], channels_first(x.ndim)
    if is_fixed(tuple(pads)) and min(pads) >= 0:
        return w.name(x, dtype, order), pads
    x = w.value(w.name(x, dtype, order), Type(x.shape, dtype), order)
    return w.name(padded(w, x, [(0, 0), *margins, (0, 0)], fill), order=order), [0] * len(pads)


def _kernel(w: Writer, weight: Value, dtype: Any) -> str:
    return w.name(weight, dtype, (weight.ndim - 1, weight.ndim - 2, *range(weight.ndim - 2)))


def _settings(convolve: Convolve) -> dict[str, Any]:
    return {"strides": convolve.stride, "dilations": convolve.dilation, "group": convolve.groups}


@translates(Convolve, in_single=True)
def _convolve(w: Writer, primitive: Convolve, x: Value, weight: Value) -> Any:
    dtype = primitive.infer(x.node, weight.node)[1]
    if kind_of(dtype) != "f":
        return NotImplemented
    name, pads = _with_margins(w, x, primitive.margins, 0, dtype)
    name = w.add("Conv", name, _kernel(w, weight, dtype), pads=pads, **_settings(primitive))
    return Stored(name, channels_first(x.ndim))


@translates(convolution.spread, in_single=True)
def _conv_transpose(w: Writer, x: Value, weight: Value, convolve: Convolve, space: Shape) -> Any:
    dtype, order = np.promote_types(x.dtype, working_dtype(weight.dtype)), channels_first(x.ndim)
    axes = zip(x.shape[1:-1], weight.shape, convolve.stride, convolve.dilation, strict=False)
    full = [(n - 1) * stride + (size - 1) * gap + 1 for n, size, stride, gap in axes]
    lows = [low for low, _ in convolve.margins]
    highs = [int(n - low - wanted) for n, low, wanted in zip(full, lows, space, strict=True)]
    pads = [max(n, 0) for n in (*lows, *highs)]
    names = w.name(x, dtype, order), _kernel(w, weight, dtype)
    name = w.add("ConvTranspose", *names, pads=pads, **_settings(convolve))
    if min(*lows, *highs) < 0:  # cells that no tap reaches
        widths = [max(-n, 0) for n in (0, 0, *lows, 0, 0, *highs)]
        name = w.add("Pad", name, w.integers(widths))
    return Stored(name, order)


@translates(pooling.window_max)
def _window_max(w: Writer, x: Value, geometry: Geometry) -> Any:
    if kind_of(x.dtype) != "f":
        fold = Max(tuple(range(x.ndim - 1, 2 * x.ndim - 3)))
        wide = cast(x, computable(x.dtype))
        wide = padded(w, wide, [(0, 0), *geometry.margins, (0, 0)], fold.start(wide.dtype))
        return cast(fold(Windows(geometry.size, geometry.stride, geometry.dilation)(wide)), x.dtype)
    name, pads = _with_margins(w, x, geometry.margins, -np.inf, x.dtype)
    name = w.add("MaxPool", name, kernel_shape=geometry.size, strides=geometry.stride, pads=pads)
    return Stored(name, channels_first(x.ndim))


@translates(pooling.window_mean, in_single=True)
def _window_mean(w: Writer, x: Value, geometry: Geometry, count_include_pad: bool) -> Stored:
    settings = {"kernel_shape": geometry.size, "strides": geometry.stride}
    settings["count_include_pad"] = int(count_include_pad)  # type: ignore[assignment]
    order = channels_first(x.ndim)
    if all(map(is_fixed, geometry.margins)):
        name, pads = _with_margins(w, x, geometry.margins, 0, x.dtype)
        return Stored(w.add("AveragePool", name, pads=pads, **settings), order)
    name = w.add("AveragePool", w.name(x, order=order), auto_pad="SAME_UPPER", **settings)
    return Stored(name, order)  # only "same" gives margins that vary


@translates(pooling.adaptive_pool, in_single=True)
def _adaptive_pool(w: Writer, pool: pooling.Pool, x: Array, size: Any) -> Any:
    space, sizes = x.shape[1:-1], per_axis("adaptive_pool", "size", size, x.ndim - 2)
    order, kind = channels_first(x.ndim), "MaxPool" if pool is pooling.first_max else "AveragePool"
    if kind_of(x.dtype) == "f" and set(sizes) == {1}:
        return Stored(w.add(f"Global{kind}", w.name(x, order=order)), order)
    pairs = list(zip(space, sizes, strict=True))
    if kind_of(x.dtype) == "f" and is_fixed(space) and not any(n % m for n, m in pairs):
        window = [n // m for n, m in pairs]
        return Stored(
            w.add(kind, w.name(x, order=order), kernel_shape=window, strides=window), order
        )
    for axis, (n, m) in enumerate(pairs, 1):
        ends = ((i * n // m, ((i + 1) * n + m - 1) // m) for i in range(m))
        parts = (Slice(along(x.shape, axis, span_from(a, b - a)))(x) for a, b in ends)
        x = np.stack([pool(part, (axis,)) for part in parts], axis)
    return x


def _resized(w: Writer, x: Value, size: Shape, **settings: Any) -> Stored:
    order = channels_first(x.ndim)
    shape = w.vector([x.shape[0], x.shape[-1], *size])
    return Stored(w.add("Resize", w.name(x, order=order), "", "", shape, **settings), order)


@translates(resampling.upsample_nearest)
def _upsample_nearest(w: Writer, x: Value, size: Shape) -> Any:
    if x.dtype in (np.float32, np.float16):
        return _resized(w, x, size, mode="nearest")
    for axis, new in enumerate(size, 1):
        x = _taken(x, w.apply(Iota((new,)), []) * x.shape[axis] // new, axis)
    return x


def _taken(x: Value, cells: Array, axis: int) -> Value:
    return move_axes(gather(move_axes(x, (axis,), 0), cells), (0,), axis)  # type: ignore[no-any-return]


@translates(resampling.upsample_linear, in_single=True)
def _upsample_linear(w: Writer, x: Value, size: Shape, align_corners: bool) -> Stored:
    x = x if kind_of(x.dtype) == "f" else cast(x, np.float32)
    transform = "align_corners" if align_corners else "half_pixel"
    return _resized(w, x, size, mode="linear", coordinate_transformation_mode=transform)


@translates(padding.extended)
def _extended(w: Writer, x: Value, margins: Margins, mode: padding.Mode) -> Any:
    """ONNX's own mirror may not be wider than the array, which a free axis cannot promise."""
    if mode == "edge":
        return padded(w, x, margins, mode=mode)
    for axis, (low, high) in enumerate(margins):
        if not is_same((low, high), (0, 0)):
            length = x.shape[axis]
            cells = _source_cells(w.apply(Iota((low + length + high,)), []) - low, length, mode)
            x = _taken(x, cells, axis)
    return x


def _source_cells(cells: Array, length: int, mode: padding.Mode) -> Array:
    if mode == "wrap":
        return cells % length
    period = 2 * length - 2 * (mode == "reflect")
    cells = cells % period
    return np.where(cells < length, cells, period - (mode == "symmetric") - cells)

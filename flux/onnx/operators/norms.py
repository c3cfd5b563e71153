"""The norms. Each takes in the gain and bias that follow it, so that a runtime can fold them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.primitive import DType
from flux.core.sizes import is_fixed, is_same
from flux.dtypes import SINGLE, kind_of
from flux.functional import norms
from flux.loops.body import Type
from flux.numpy_api.reductions_and_products import Axis, axes_of
from flux.onnx.steps import Call
from flux.onnx.writer import RULES, Value, Writer, channels_first, translates
from flux.ops.elementwise import cast
from flux.ops.shapes import Reshape
from flux.tree.leaves import Shape

Affine = tuple[Value | None, Value | None]
_PLAIN: Affine = None, None


def _parameters(w: Writer, dtype: DType, shape: Shape, affine: Affine) -> list[str] | None:
    """Return names for a gain and a bias of this shape, unless those given have another."""
    given = [p for p in affine if p is not None]
    if not is_fixed(shape) or not all(is_same(p.shape, shape) for p in given):
        return None
    neutral = np.ones(shape, dtype), np.zeros(shape, dtype)
    return [w.name(q if p is None else p, dtype) for p, q in zip(affine, neutral, strict=True)]


def _by_channel(
    w: Writer, operator: str, x: Value, affine: Affine, *more: str, **settings: Any
) -> Any:
    # ONNX Runtime has no kernel in float64 for this one.
    dtype = SINGLE if operator == "InstanceNormalization" and x.dtype == np.float64 else x.dtype
    if (parameters := _parameters(w, dtype, x.shape[-1:], affine)) is None:
        return NotImplemented
    order = channels_first(x.ndim)
    name = w.add(operator, w.name(x, dtype, order), *parameters, *more, **settings)
    return cast(w.value(name, Type(x.shape, dtype), order), x.dtype)


def _are_last(axes: Shape, x: Value) -> bool:
    return bool(axes) and sorted(axes) == [*range(x.ndim - len(axes), x.ndim)]


def _by_statistics(
    w: Writer, x: Value, mean: Value, variance: Value, eps: float, affine: Affine = _PLAIN
) -> Any:
    statistics = w.name(mean, x.dtype), w.name(variance, x.dtype)
    return _by_channel(w, "BatchNormalization", x, affine, *statistics, epsilon=eps)


def _by_groups(w: Writer, x: Value, groups: int, eps: float, affine: Affine = _PLAIN) -> Any:
    if x.ndim > 2:
        return _by_channel(w, "GroupNormalization", x, affine, num_groups=groups, epsilon=eps)
    if affine is not _PLAIN:
        return NotImplemented
    grouped = Reshape((x.shape[0], groups, x.shape[1] // groups))(x)
    return Reshape(x.shape)(Call(_BY_MOMENTS, (..., -1, eps), grouped.shape, x.dtype)(grouped))


def _by_moments(w: Writer, x: Value, axis: Axis, eps: float, affine: Affine = _PLAIN) -> Any:
    axes = axes_of(x, axis)
    if kind_of(x.dtype) != "f":
        return NotImplemented
    if x.ndim > 2 and sorted(axes) == [*range(1, x.ndim - 1)]:
        return _by_channel(w, "InstanceNormalization", x, affine, epsilon=eps)
    if _are_last(axes, x) and (
        parameters := _parameters(w, x.dtype, x.shape[-len(axes) :], affine)
    ):
        return w.add("LayerNormalization", w.name(x), *parameters, axis=-len(axes), epsilon=eps)
    return NotImplemented


def _by_mean_square(w: Writer, x: Value, axes: Shape, eps: float, affine: Affine = _PLAIN) -> Any:
    parameters = _parameters(w, x.dtype, x.shape[-len(axes) :], affine)
    if not (parameters and affine[1] is None and _are_last(axes_of(x, axes), x)):
        return NotImplemented
    return w.add("RMSNormalization", w.name(x), parameters[0], axis=-len(axes), epsilon=eps)


_BY_MOMENTS = norms.by_moments.__wrapped__  # type: ignore[attr-defined]
_NORMS: dict[Any, Callable[..., Any]] = {
    _BY_MOMENTS: _by_moments,
    norms.by_statistics.__wrapped__: _by_statistics,  # type: ignore[attr-defined]
    norms.by_groups.__wrapped__: _by_groups,  # type: ignore[attr-defined]
    norms.by_mean_square.__wrapped__: _by_mean_square,  # type: ignore[attr-defined]
}
RULES.update(_NORMS)


@translates(norms.rescaled)
def _rescaled(w: Writer, x: Value, gain: Value | None, bias: Value | None) -> Any:
    norm, operands = x.made_by()
    keeps_dtype = all(p is None or np.can_cast(p.dtype, x.dtype) for p in (gain, bias))
    if not (isinstance(norm, Call) and norm.function in _NORMS and keeps_dtype):
        return NotImplemented
    return _NORMS[norm.function](w, *norm.arguments(operands), (gain, bias))

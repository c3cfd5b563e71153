"""Convolution and its transpose, in any number of spatial dimensions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from flux.core.operands import as_array
from flux.core.trace import composite
from flux.dtypes import wide_dtype, working_dtype
from flux.errors import ShapeError
from flux.functional.arguments import is_count
from flux.functional.fusing import fused
from flux.functional.geometry import Geometry, per_axis, require_batch
from flux.ops.convolution import Convolve
from flux.ops.elementwise import cast
from flux.ops.products import as_factor
from flux.tree.leaves import Array, Shape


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
    x, weight = as_array(x), checked_kernel("conv", weight, groups, flip)
    *size, per_group, _ = weight.shape
    require_batch("conv", x, len(size), per_group * groups)
    geometry = Geometry.of("conv", tuple(size), stride, padding, dilation, x.shape[1:-1])
    geometry.require_room("conv", x)
    return _convolved(x, weight, _primitive(geometry, groups))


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
    x, weight = as_array(x), checked_kernel("conv_transpose", weight, groups, flip)
    *size, _, inputs = weight.shape
    require_batch("conv_transpose", x, len(size), inputs)
    geometry = Geometry.of_transposed("conv_transpose", tuple(size), stride, padding, dilation)
    extra = per_axis("conv_transpose", "outpad", outpad, len(size), least=0)
    axes = zip(x.shape[1:-1], geometry.stride, geometry.spans, geometry.margins, extra, strict=True)
    space = tuple((n - 1) * step + span - sum(ends) + more for n, step, span, ends, more in axes)
    if min(space) < 1 or 0 in x.shape[1:-1]:
        raise ShapeError(
            f"conv_transpose has nothing left of inputs of shape {x.shape} after padding."
        )
    return spread(x, weight, _primitive(geometry, groups), space)


@partial(fused, untracked=True)
def _convolved(x: Array, weight: Array, convolve: Convolve) -> Array:
    return _promoted(convolve, x, weight)


@composite
@partial(fused, untracked=True)
def spread(x: Array, weight: Array, convolve: Convolve, space: Shape) -> Array:
    return _promoted(convolve.transposed, x, weight, space)


def _primitive(geometry: Geometry, groups: int) -> Convolve:
    return Convolve(geometry.stride, geometry.dilation, geometry.margins, int(groups))


def _promoted(f: Callable[..., Array], x: Array, weight: Array, *settings: Any) -> Array:
    """Call ``f`` with the dtypes that a matrix product would take and give."""
    dtype = working_dtype(np.promote_types(x.dtype, weight.dtype))
    return cast(f(cast(x, wide_dtype(dtype)), as_factor(weight, dtype), *settings), dtype)


def require_groups(name: str, groups: Any, *channels: int) -> None:
    if not (is_count(groups) and groups > 0) or any(count % groups for count in channels):
        counts = " and ".join(map(str, channels))
        raise ValueError(f"{name} needs groups to divide its {counts} channels but got {groups!r}.")


def checked_kernel(name: str, weight: Array, groups: int, flip: bool = False) -> Array:
    weight = as_array(weight)
    if weight.ndim < 3:
        raise ShapeError(f"{name} needs a weight of shape (*kernel, in, out), not {weight.shape}.")
    require_groups(name, groups, weight.shape[-1])
    return np.flip(weight, tuple(range(weight.ndim - 2))) if flip else weight

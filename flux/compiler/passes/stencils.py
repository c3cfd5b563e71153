"""Turning the gradient of a stencil into a stencil.

That of ``u[2:] + u[1:-1] + u[:-2]`` adds one array into zeros at three offsets, in a pass for each.
Given a border of zeros, that array can be read at three offsets in one. The sums are the same.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from flux.core.box import create
from flux.core.primitive import Primitive
from flux.core.sizes import is_fixed
from flux.ops.elementwise import Cast
from flux.ops.shapes import Broadcast, SetSlice, Slice, Unslice
from flux.tree.leaves import Array, Shape

_FEWEST_ELEMENTS = 1024


def as_stencil(primitive: Primitive, sources: Sequence[Hashable]) -> Callable[..., Array] | None:
    """Return one, if ``primitive`` adds a few operands often, each over most of its result.

    ``sources`` tells which of its operands are the same.
    """
    if not isinstance(primitive, Unslice) or 2 * len(set(sources)) >= len(sources):
        return None
    places: Any = primitive.places
    is_solid = all(type(span) is range and span.step == 1 for place in places for span in place)
    if not (is_solid and is_fixed(primitive.shape)):
        return None
    least = max(_FEWEST_ELEMENTS, 3 * math.prod(primitive.shape) // 4)
    if any(math.prod(map(len, place)) < least for place in places):
        return None
    corners = [tuple(span.start for span in place) for place in places]
    return functools.partial(_summed, primitive.shape, sources, corners)


def _summed(
    shape: Shape, sources: Sequence[Hashable], corners: list[Shape], *patches: Array
) -> Array:
    total = zero = create(patches[0], Cast(patches[0].dtype), 0)
    bordered: dict[Hashable, tuple[Array, Shape]] = {}
    for source, corner, patch in zip(sources, corners, patches, strict=True):
        if source not in bordered:
            own = [at for other, at in zip(sources, corners, strict=True) if other == source]
            bordered[source] = _bordered(patch, own, shape, zero)
        array, start = bordered[source]
        offsets = tuple(a - b for a, b in zip(start, corner, strict=True))
        total = total + Slice(_block(offsets, shape))(array)
    return total


def _bordered(patch: Array, corners: list[Shape], shape: Shape, zero: Array) -> tuple[Array, Shape]:
    """Return ``patch`` amid enough zeros to show it at each of ``corners``, and where it starts."""
    axes = list(zip(*corners, strict=True))
    room = tuple(size + max(starts) - min(starts) for size, starts in zip(shape, axes, strict=True))
    start = tuple(map(max, axes))
    return SetSlice(_block(start, patch.shape))(Broadcast(room)(zero), patch), start


def _block(corner: Shape, shape: Shape) -> tuple[range, ...]:
    return tuple(range(start, start + size) for start, size in zip(corner, shape, strict=True))

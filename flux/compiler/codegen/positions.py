"""Naming one element of each example at once, by indices that move evenly with the example."""

from typing import NamedTuple

from flux.core.sizes import is_fixed
from flux.core.spans import SPANS, span
from flux.ops.shapes import Index, Layout
from flux.tree.leaves import Shape


class Line(NamedTuple):
    """The integer ``start + step * example``."""

    start: int
    step: int = 0


Position = tuple[Line, ...]
"""An index for each axis of an array."""


class Unsuited(Exception):
    """The elements that the examples need are too many, or are not evenly spaced."""


def offset_of(position: Position, layout: Layout) -> Line:
    start, step = layout.offset, 0
    for line, stride in zip(position, layout.strides, strict=True):
        start, step = start + line.start * stride, step + line.step * stride
    return Line(start, step)


def position_of(offset: Line, shape: Shape, examples: int) -> Position:
    """Undo ``offset_of`` for a dense array."""
    first, second = offset.start, offset.start + offset.step
    lines = []
    for size in reversed(shape):
        (first, start), (second, then) = _divided(first, size), _divided(second, size)
        if not 0 <= start + (then - start) * (examples - 1) < size:
            raise Unsuited
        lines.append(Line(start, then - start))
    return tuple(reversed(lines))


def _divided(offset: int, size: int) -> tuple[int, int]:
    """As ``divmod``. By a size that varies, the quotient is a constant, and must be seen to be."""
    quotient = offset // size if is_fixed(size) else int(offset // size)
    return quotient, offset - quotient * size


def inside(position: Position, place: Index, shape: Shape) -> Position | None:
    """Return the position within the slice ``place`` of an array, or ``None`` if outside it."""
    axes = zip(position, shape, strict=True)
    lines = []
    for entry in place:
        if entry is None:
            lines.append(Line(0))
            continue
        line, size = next(axes)
        if line.step and entry != span(0, size):
            raise Unsuited
        if line.start not in (entry if isinstance(entry, SPANS) else (entry,)):
            return None
        if isinstance(entry, SPANS):
            lines.append(Line(entry.index(line.start), line.step))
    return tuple(lines)

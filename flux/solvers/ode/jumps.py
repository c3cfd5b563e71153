"""Finding a jump of ``f`` whose moment depends on something that is differentiated.

The solution's derivative has a share from the shift of that moment, which no step's derivative has.
A **switch**, such as a comparison, may just as well make a corner, as in a relu, and that needs no
share. So ``f`` is evaluated on both sides of its switches. Only at a jump do the two keep their
distance as the step is halved again and again.
"""

from collections.abc import Callable, Sequence

import numpy as np

from flux.core.joint import Joint
from flux.core.primitive import Operands
from flux.dtypes import kind_of
from flux.loops.body import Body, Type
from flux.loops.conditional import repeat
from flux.ops.elementwise import UFUNCS, cast, stop_gradient, where
from flux.tree.leaves import Array

_NARROWEST = 2.0**-12
"""Of a step. By chance, the sides of a corner may keep their distance over a halving or two."""
_STEADY = 0.7
"""The share of that distance by which it may change. Beside a corner it falls to nothing."""
_SEAM = 1e-5
"""Of the slope. Less is rounding, or the seam between a function and its series."""
_SIGNS = UFUNCS[np.sign], UFUNCS[np.heaviside]

Point = tuple[Array, Array]
"""A time and a state."""


class Jumps:
    def __init__(self, field: Body, y: Array, fixed: Operands, tracked: Sequence[int]) -> None:
        """``tracked`` counts the state and then ``fixed``."""
        self.field, self.fixed = field._replace(carried=0, fixed=field.inputs), fixed
        types = field.types([Type((), y.dtype), *map(Type.of, [y, *fixed])])

        def is_flat(slot: int) -> bool:
            primitive = field.steps[slot - field.inputs].primitive
            if isinstance(primitive, Joint):
                return False
            is_whole = kind_of(types[slot].dtype) not in "fc"
            return is_whole or primitive in _SIGNS or not primitive.differentiable

        moving = self.field.influenced([1, *(1 + i for i in tracked)], lambda k: not is_flat(k))
        self.switches = [
            slot
            for slot, (primitive, args) in field.numbered()
            if is_flat(slot) and not moving.isdisjoint(args)
            if primitive != stop_gradient and not primitive.is_check
        ]

    def place(self, start: Point, end: Point, usual: Array) -> Array:
        """Return how far through a step a jump is, or -1. ``usual`` is the size of a slope."""
        ends = [(stop_gradient(a), stop_gradient(b)) for a, b in zip(start, end, strict=True)]

        def point(part: Array) -> Point:
            t, y = (a + cast(part, a.dtype) * (b - a) for a, b in ends)
            return t, y

        def lap(carries: list[Array]) -> list[Array]:
            """Go into a stretch if it has a jump, or else on to the second half of the last."""
            _, low, width, is_second = carries
            has_jump = self._has_jump(point(low), point(low + width), usual)
            goes_on = where(has_jump, width > _NARROWEST, ~is_second)
            low = where(has_jump, low, where(is_second, -1, low + width))
            return [goes_on, low, where(has_jump, width / 2, width), ~has_jump]

        zero = np.zeros_like(ends[0][0])
        return repeat(lap, [zero == 0, zero, zero + 1, zero == 0])[1]

    def _has_jump(self, start: Point, end: Point, usual: Array) -> Array:
        (first, before), (last, after) = self._evaluated(start), self._evaluated(end)
        early = self._evaluated(start, after)[0] - first
        late = last - self._evaluated(end, before)[0]
        size = np.abs(first) + np.abs(last) + usual
        distance = np.maximum(np.abs(early), np.abs(late)) / size
        is_steady = np.sum(np.abs(late - early) / size) < _STEADY * np.sum(distance)
        return is_steady & np.any(distance > _SEAM)

    def _evaluated(self, point: Point, held: Operands = ()) -> tuple[Array, list[Array]]:
        """Return the slope and the switches, which may be ``held`` as they were elsewhere."""
        (t, y), given = point, dict(zip(self.switches, held, strict=False))

        def instead(slot: int) -> Callable[..., Array]:
            primitive = self.field.steps[slot - self.field.inputs].primitive
            return (lambda *_: given[slot]) if slot in given else primitive

        body = self.field._replace(outputs=(*self.field.outputs, *self.switches))
        slope, *switches = body.replay([cast(t, y.dtype), y, *self.fixed], y, instead)
        return slope, switches

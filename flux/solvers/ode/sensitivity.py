"""The error of a step's derivative, which that of the step itself does not bound.

A parameter that is zero, or barely moves the solution, leaves no mark on the solution's error. So
a solve that is differentiated carries a tangent along, and its steps must suit that too. It serves
only to choose them, and one direction that is special to no problem stands for all.
"""

from collections.abc import Sequence

import numpy as np

from flux.core.primitive import Operands
from flux.loops.body import Body
from flux.loops.custom import rough_tangents
from flux.ops.elementwise import cast, stop_gradient, where
from flux.solvers.equations import epsilon, scattered
from flux.solvers.ode.methods import Field, Method, Stepped, finite
from flux.tracker.forward import with_tangents
from flux.tree.leaves import Array

_LOOSER = 100
"""Than ``rtol``. A tangent's slope jumps at each corner of ``f``, as for every unit of a ReLU."""


def field_of(body: Body, fixed: Operands) -> Field:
    return lambda t, y: body.replay([cast(t, y.dtype), y, *fixed], y)[0]


class Sensitivity:
    """Its tangents are the state's and, for a method that reuses the last slope, that slope's."""

    def __init__(
        self, body: Body, fixed: Operands, tracked: Sequence[int], rtol: Array, small: Array
    ) -> None:
        """``tracked`` counts the state and then ``fixed``. A ``small`` state is as good as zero."""
        self.body, self.fixed, self.tracked, self.small = body, fixed, tracked, small
        self.rtol, self.looser = rtol, np.minimum(_LOOSER * rtol, rtol**0.5)
        self.directions = {
            i: stop_gradient((np.abs(x) + 1) * scattered(x, i))
            for i, x in enumerate(fixed, 1)
            if i in tracked
        }

    @rough_tangents()
    def first(self, method: Method, t: Array, y: Array) -> list[Array]:
        tangents = [(np.abs(y) + self.small) * scattered(y) * (0 in self.tracked)]
        if method.is_explicit:
            tangents += with_tangents(
                lambda x: [field_of(self.body, x[1:])(t, x[0])],
                [y, *self.fixed],
                {0: tangents[0]} | self.directions,
            )[1]
        return [stop_gradient(_finite(x, y)) for x in tangents]

    @rough_tangents()
    def stepped(
        self, method: Method, t: Array, y: Array, h: Array, extras: Operands, tangents: Operands
    ) -> tuple[Stepped, list[Array], Array]:
        """Return the method's step, the next tangents, and their error over what is allowed."""

        def step(x: list[Array]) -> list[Array]:
            new = method.step(field_of(self.body, x[1:count]), t, x[0], h, x[count:])
            return [new.error, new.y, *new.extras]

        count = 1 + len(self.fixed)
        given = {0: tangents[0]} | self.directions | dict(enumerate(tangents[1:], count))
        (error, new, *rest), changes = with_tangents(step, [y, *self.fixed, *extras[:1]], given)
        mistake, *after = (_finite(x, y) for x in changes[: 1 + len(tangents)])
        size = np.maximum(np.abs(y), np.abs(new)) + self.small
        own = np.maximum(np.abs(tangents[0]), np.abs(after[0]))
        share = np.mean(own / size)  # the tangent's size as a share of the state's
        floor = epsilon(y) ** 0.75 * size * (1 + share) + self.rtol * self.small * share
        # What rests meets no corner, and nothing but its tangent shows how long a step may be.
        rtol = where(np.abs(new - y) > self.rtol * size, self.looser, self.rtol)
        allowed = cast(rtol, y.dtype) * own + floor
        return Stepped(new, error, rest), after, finite(mistake / allowed)


def _finite(x: Array | None, like: Array) -> Array:
    """A tangent may overflow, or be infinite at a square root of zero. Then it starts afresh."""
    return np.zeros_like(like) if x is None else finite(x)

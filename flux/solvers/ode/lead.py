"""Moving the steps along the path with the solution, to a derivative.

A change of the inputs makes a sudden turn come earlier. On steps that stay put, that turn's
derivative is so large that their error swamps what is left after it. So each step is shortened by
the solution's **lead**, which is zero but has a derivative, and the turn takes its short steps
along. What comes at a set time, such as the end of a dose, must not be passed that way. A step
there is **pinned**: its time has no derivative.
"""

from typing import NamedTuple

import numpy as np

from flux.loops.body import Body
from flux.loops.custom import RecordedRule
from flux.ops.elementwise import stop_gradient, where
from flux.solvers.ode.methods import Field
from flux.tree.leaves import Array

_FORCED, _FELT = 0.01, 0.001
"""A step is pinned if the clocks alone make the first share of its change of slope, or move it by
the second share of the tolerance, as at the foot of a steep ramp."""


class Start(NamedTuple):
    """Of a step."""

    t: Array
    y: Array
    slope: Array
    tangent: Array | None


class Lead:
    def __init__(self, field: Body, f: Field, usual_move: Array) -> None:
        """``usual_move`` is a step's, in units of the tolerance."""
        self.f, self.usual_move = f, usual_move
        self.reads_time = any(0 in args for _, args in field.steps)
        # Moving along the path changes nothing only if the derivative of f is the true one.
        self.is_barred = any(
            primitive == stop_gradient or isinstance(primitive, RecordedRule)
            for primitive, _ in field.steps
        )

    def steps_ahead(self, y: Array, move: Array, scale: Array) -> Array:
        """Return zero, with the derivative of how many times ``move * scale`` ``y`` is ahead."""
        pull = where(move != 0, move / scale, 0) / (np.sum(move * move) + self.usual_move**2)
        return np.sum(stop_gradient(pull) * (y - stop_gradient(y)))

    def pins(self, start: Start, h: Array, new: Array, scale: Array) -> Array:
        """Tell whether the step to ``new`` must be pinned."""
        t, y, slope, tangent = start
        if self.is_barred or (tangent is None and not self.reads_time):
            return np.array(self.is_barred)
        # What nothing tracked reaches is a clock, as the time is.
        is_clock = np.array(False) if tangent is None else tangent == 0

        def change(state: Array) -> Array:
            return np.sqrt(np.sum(np.square((self.f(t + h, state) - slope) / scale)))

        by_clocks = change(where(is_clock, new, y))
        return (by_clocks > _FORCED * change(new)) | (np.abs(h) * by_clocks > _FELT)

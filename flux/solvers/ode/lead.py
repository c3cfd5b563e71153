"""Moving the steps along the path with the solution, to a derivative.

A change of the inputs makes a sudden turn come earlier. On steps that stay put, that turn's
derivative is so large that their error swamps what is left after it. So each step is shortened by
the solution's **lead**, which is zero but has a derivative, and the turn takes its short steps
along. What comes at a set time, such as the end of a dose, must not be passed that way. A step
there is **pinned**: its time has no derivative.
"""

import numpy as np

from flux.loops.body import Body
from flux.loops.custom import RecordedRule
from flux.ops.elementwise import stop_gradient, where
from flux.solvers.ode.methods import Field
from flux.tree.leaves import Array

_FORCED = 0.01
"""Of a step's change of slope. If the time alone makes so much of it, the step is pinned."""
_SLIGHT = 0.03
"""Of the usual move. A step that moves less was cut short by something other than the path."""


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

    def pins(self, t: Array, y: Array, h: Array, new: Array, scale: Array) -> Array:
        """Tell whether the step from ``y`` to ``new`` must be pinned."""

        def square(x: Array) -> Array:
            return np.sum(np.square(x / scale))

        if self.is_barred:
            return np.array(True)
        is_slight = square(new - y) < (_SLIGHT * self.usual_move) ** 2
        if not self.reads_time:
            return is_slight
        slope = self.f(t, y)
        by_time, whole = (square(self.f(t + h, x) - slope) for x in (y, new))
        return is_slight | (by_time > _FORCED**2 * whole)

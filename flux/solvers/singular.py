"""Telling a singular Jacobian from one that is only small.

A search ends beside a double root and not on it, where the slope is tiny and the derivative vast.
Their sizes prove nothing, as units may make them anything. But such a slope does not hold over the
distance to which the root is known.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from flux.core.box import create
from flux.core.joint import Joint
from flux.core.primitive import Operands
from flux.errors import SolverError
from flux.loops.body import Body, Type
from flux.loops.custom import rough_tangents
from flux.ops.checks import Require
from flux.ops.elementwise import cast
from flux.ops.shapes import Iota, View
from flux.solvers.equations import Map, epsilon, peak, replayed
from flux.tracker.forward import with_tangents
from flux.tracker.gradients import pullback
from flux.tracker.vmap import vmap
from flux.tree.leaves import Array

_REACH, _MOST_CHANGE, _LEAST_SHARE = 32, 3, 0.25
"""So many times the root's error away, the slope may have changed by this multiple of itself, and
must keep this share. At a double root it changes by 16."""
_PATTERNS = 4
"""Of rounding errors, since those of any one may cancel."""

_require_regular = Require(
    SolverError,
    "This root or fixed point has no derivative: the Jacobian there is singular, as at a double "
    "root, or is so to the accuracy of the solution. Move the parameters away from that point. If "
    "the root is simple, find it more exactly, with a smaller rtol or in float64.",
)


@rough_tangents()
def require_regular(body: Body, args: Operands, adjoint: Array, solve: Map) -> None:
    """Check the root ``args[0]`` of ``body``. To ``solve`` is to divide by the Jacobian.

    An ``adjoint`` has been divided by its transpose, so that any singular equations stand out.
    """
    x, f = args[0], replayed(body, args[1:])
    weights = adjoint / peak(adjoint)
    shape = _PATTERNS, body.inputs + len(body.steps)
    patterns = np.zeros_like(x, shape=shape) + np.random.default_rng(0).uniform(
        -1, 1, shape
    ).astype(x.dtype)
    rounding = np.max(np.abs(vmap(partial(_rounding, body, args))(patterns)), axis=0)
    error = solve(weights * weights * weights * (np.abs(f(x)) + rounding))

    def slopes(distance: float) -> Array:
        """Their sum is the slope of the weighted equations, in the direction of the error."""
        return pullback(f, x + distance * error)[1](weights)[0] * (error / peak(error))

    def holds(there: Array) -> Array:
        change = np.sum(np.abs(there - here))
        return (change < _MOST_CHANGE * slope) & (np.sum(there) > _LEAST_SHARE * slope)

    slope = np.sum(here := slopes(0))
    # One side is enough, since f may have a corner on the other.
    _require_regular(holds(slopes(_REACH)) | holds(slopes(-_REACH)) | ~np.isfinite(slope))


def _rounding(body: Body, args: Operands, pattern: Array) -> Array:
    """Return how the result of ``body`` changes if each slot is off by ``pattern`` last digits."""
    types = body.types([*map(Type.of, args)])

    def blurred(amounts: Array, slot: int) -> Callable[..., Array]:
        primitive, kind = body.steps[slot - body.inputs].primitive, types[slot]
        if isinstance(primitive, Joint | View) or kind.dtype.kind not in "fc" or kind.weak:
            return primitive

        def step(*operands: Any) -> Array:
            y = primitive(*operands)
            places = cast(create(args[0], Iota(y.shape)), args[0].dtype) * 0.618
            uneven = places - np.floor(places) + 0.5  # or the errors of a sum would cancel too
            return y + y * cast(amounts[slot] * epsilon(y) * uneven, y.dtype)

        return step

    def result(amounts: list[Array]) -> list[Array]:
        return body.replay(args, args[0], partial(blurred, *amounts))

    _, (change,) = with_tangents(result, [np.zeros_like(pattern)], {0: pattern})
    return np.zeros_like(args[0]) if change is None else change

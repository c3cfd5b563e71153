"""Solving a linear system that is known only as a function, in native loops."""

from typing import NamedTuple

import numpy as np

from flux.core.primitive import Operands, repeated
from flux.loops.conditional import repeat
from flux.ops.checks import INDEX
from flux.ops.rows import SetDistinctRows
from flux.ops.shapes import reshape
from flux.solvers.equations import Map, epsilon, length, peak
from flux.tree.leaves import Array, device_name

MOST_BY_LU = 32
"""Unknowns, up to which LU is as quick as NumPy's solve, which would raise if singular."""
_REMEMBERED = 24
"""Directions. A symmetric system loses nothing by forgetting the older ones."""
_STAGNANT = 0.01
"""The cosine between the residual and a direction, below which the next residual is no news."""


class Krylov(NamedTuple):
    """The settings of an iterative solve."""

    is_positive: bool = False
    rtol: float | None = None
    max_steps: int = 10_000
    most_dense: int = 256
    """Unknowns, up to which a linear function is written out as a matrix instead."""

    def beside(self, arrays: Operands) -> "Krylov":
        """Return the settings for the device of these arrays, as not all have NumPy's solve."""
        is_on_host = all(device_name(x) == "cpu" for x in arrays)
        return self if is_on_host else self._replace(most_dense=MOST_BY_LU)

    def tolerance(self, b: Array) -> float:
        return epsilon(b) ** (2 / 3) if self.rtol is None else self.rtol

    def solve(self, f: Map, b: Array) -> tuple[Array, Array]:
        """Return an ``x`` that brings ``f(x)`` near to ``b``, and the length of what is left.

        The residual that a method updates drifts from the true one, so it starts again from that
        for as long as this helps.
        """
        scale = np.where(peak(b) == 0, 1, peak(b))
        b = b / scale
        goal, method = self.tolerance(b) * length(b), _descended if self.is_positive else _minimised

        def lap(carries: list[Array]) -> Operands:
            _, x, r, steps = carries
            change, steps = method(f, r, goal / 2, steps)
            rest = b - f(x + change)
            goes_on = (length(rest) > goal) & (length(rest) < length(r) / 2) & (steps > 0)
            return [goes_on, x + change, rest, steps]

        _, x, r, _ = repeat(lap, [goal > 0, np.zeros_like(b), b, np.array(self.max_steps, INDEX)])
        return x * scale, length(r) * scale


def _descended(f: Map, b: Array, goal: Array, steps: Array) -> tuple[Array, Array]:
    """Conjugate gradients. Also return how many of the ``steps`` are left."""

    def lap(carries: list[Array]) -> Operands:
        _, x, r, direction, squared, steps = carries
        image = f(direction)
        amount = squared / np.sum(direction * image)
        x, r = x + amount * direction, r - amount * image
        new = np.sum(r * r)
        return [(new > goal**2) & (steps > 1), x, r, r + new / squared * direction, new, steps - 1]

    _, x, *_, steps = repeat(lap, [steps > 0, np.zeros_like(b), b, b, np.sum(b * b), steps])
    return x, steps


def _minimised(f: Map, b: Array, goal: Array, steps: Array) -> tuple[Array, Array]:
    """Generalised conjugate residuals: directions whose images are orthonormal."""

    def lap(carries: list[Array]) -> Operands:
        _, x, r, direction, directions, images, steps = carries
        image = f(direction)
        for _ in range(2):  # once is not enough where nearly all of it cancels
            overlaps = images @ image
            image, direction = image - overlaps @ images, direction - overlaps @ directions
        size = length(image)
        image, direction = image / size, direction / size
        amount, place = np.sum(image * r), reshape(steps % _REMEMBERED, (1,))
        x, r = x + amount * direction, r - amount * image
        left = length(r)
        return [
            (left > goal) & (steps > 1),
            x,
            r,
            np.where(np.abs(amount) < _STAGNANT * left, image, r),
            SetDistinctRows((0, 1))(directions, repeated(direction, 1), place),
            SetDistinctRows((0, 1))(images, repeated(image, 1), place),
            steps - 1,
        ]

    zeros = np.zeros_like(b)
    none = repeated(zeros, _REMEMBERED)
    _, x, *_, steps = repeat(lap, [steps > 0, zeros, b, b, none, none, steps])
    return x, steps

"""Rules that penalise or clip. They go in an ``OptimiserChain``, before a rule with a rate."""

import functools
import math

import numpy as np

from flux.ops.elementwise import cast
from flux.optim.rules import Rate, Rule, Slots, sparing
from flux.tree.leaves import Array


class WeightDecay(Rule):
    """Adds ``weight_decay * x`` to the gradient: an L2 penalty, on biases too."""

    weight_decay: Rate = 5e-4

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        return slots, g + self.weight_decay * cast(x, g.dtype)


class SignDecay(Rule):
    """Adds ``weight_decay * sign(x)`` to the gradient: an L1 penalty, on biases too."""

    weight_decay: Rate = 1e-3

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        return slots, g + self.weight_decay * cast(np.sign(x), g.dtype)


class ClipGrad(Rule):
    """Clips each element of the gradient to within ``delta`` of zero."""

    delta: Rate = 10.0

    @sparing("elements")
    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        if g.dtype.kind == "c":
            return slots, np.sign(g) * np.minimum(np.abs(g), self.delta)
        return slots, np.clip(g, -self.delta, self.delta)


class ClipNorm(Rule):
    """Scales each array's gradient down, separately, until its ``p``-norm is at most ``omega``."""

    omega: Rate = 10.0
    p: float = 2

    @sparing("elements")
    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        return slots, _clipped([g], self.omega, self.p)[0]


class ClipGlobalNorm(Rule):
    """Scales all gradients down together, until their joint ``p``-norm is at most ``omega``.

    In the model's rule it spans the whole model, also the ``parts`` that have rules of their own.
    """

    omega: Rate = 10.0
    p: float = 2

    @sparing("elements")
    def clipped(self, grads: list[Array]) -> list[Array]:
        """Return the gradients of all arrays, scaled by one factor."""
        return _clipped(grads, self.omega, self.p)


def _clipped(grads: list[Array], omega: Array, p: float) -> list[Array]:
    sizes = [np.abs(g) for g in grads if g.size]
    if not sizes:
        return grads
    # In units of the largest element, so that an exploding gradient's norm cannot overflow.
    peak = functools.reduce(np.maximum, map(np.max, sizes))
    unit = np.where(peak > 0, peak, 1)
    powers = 1 if math.isinf(p) else sum(np.sum((size / unit) ** p) for size in sizes)
    largest_allowed = omega / np.maximum(powers, np.ones_like(unit)) ** (1 / p)
    scale = np.minimum(unit, largest_allowed) / unit
    return [g * cast(scale, g.real.dtype) for g in grads]

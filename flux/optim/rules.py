"""Rules that turn a gradient into the step that is subtracted from a parameter."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from flux.ops.numpy_math import squared_modulus
from flux.tree.leaves import Array

Rate = Any
"""A number, or a function from the step, counted from 0, to a number."""

Slots = tuple[Array, ...]


@dataclass(frozen=True)
class Rule:
    """Immutable numbers and two functions.

    In a compiled step the numbers are inputs of the plan, so ``apply`` must not branch on them.
    """

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list):
                object.__setattr__(self, name, tuple(value))
            if name in ("lr", "eps") and not callable(value):
                require_rate(f"{type(self).__name__}'s {name}", value)

    def init(self, x: Array) -> Slots:
        """Return the arrays to keep for the parameter ``x``, each of its shape."""
        return ()

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        """Return the new slots and the step, at the ``t``-th update of ``x``, counted from 1.

        It may update the slots in place, which spares the eager path much memory traffic.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Descent(Rule):
    """Gradient descent: the step is ``lr * g``."""

    lr: Rate = 0.1

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        return slots, self.lr * g


@dataclass(frozen=True)
class Adam(Rule):
    """Kingma and Ba's Adam: ``lr * m / (sqrt(v) + eps)``, for bias-corrected averages m and v."""

    lr: Rate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.shape(self.betas) != (2,) or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must be two numbers in [0, 1) but is {self.betas!r}.")

    def init(self, x: Array) -> Slots:
        return np.zeros(x.shape, x.dtype), np.zeros(x.shape, x.real.dtype)

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        (m, v), (beta1, beta2) = slots, self.betas
        m = _averaged(m, g, beta1)
        v = _averaged(v, squared_modulus(g), beta2)
        # Both corrections are folded into the numbers, which saves two passes over the arrays.
        root = (1 - beta2**t) ** 0.5
        spread = np.sqrt(v)
        spread += self.eps * root
        step = m / spread
        step *= self.lr * root / (1 - beta1**t)
        return (m, v), step


def _averaged(average: Array, new: Array, decay: float) -> Array:
    average *= decay
    average += (1 - decay) * new
    return average


def require_rate(what: str, value: Any) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"{what} must be a finite number, not negative, but is {value!r}.")


def map_numbers(f: Callable[[Any], Any], rule: Any) -> Any:
    """Copy ``rule`` with ``f`` applied to each of its numbers and schedules, in order."""
    if isinstance(rule, Rule):
        twin = copy.copy(rule)
        vars(twin).update({name: map_numbers(f, field) for name, field in vars(rule).items()})
        return twin
    if isinstance(rule, tuple):
        return tuple(map_numbers(f, entry) for entry in rule)
    is_number = isinstance(rule, Real) and not isinstance(rule, bool)
    return f(rule) if is_number or callable(rule) else rule

"""Models described without a framework, so that every contender builds the same one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class Dense:
    inputs: int
    outputs: int
    act: Literal["identity", "relu", "tanh"] = "identity"

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A Glorot weight of shape (inputs, outputs), and a bias."""
        limit = np.sqrt(6 / (self.inputs + self.outputs))
        weight = rng.uniform(-limit, limit, (self.inputs, self.outputs))
        bias = rng.uniform(-limit, limit, self.outputs)
        return weight.astype(np.float32), bias.astype(np.float32)

    def multiply_adds(self, *, first: bool) -> int:
        """Per example, forward and backward. The first layer needs no gradient for its input."""
        return self.inputs * self.outputs * (2 if first else 3)


@dataclass(frozen=True)
class Chain:
    layers: tuple[Model, ...]

    def multiply_adds(self, *, first: bool) -> int:
        head, *rest = self.layers
        return head.multiply_adds(first=first) + sum(m.multiply_adds(first=False) for m in rest)


@dataclass(frozen=True)
class Ode:
    """Integrates dx/dt = field(x) over one unit of time, in equal Runge-Kutta steps."""

    field: Model
    steps: int

    def multiply_adds(self, *, first: bool) -> int:
        later_calls = 4 * self.steps - 1
        opening = self.field.multiply_adds(first=first)
        return opening + later_calls * self.field.multiply_adds(first=False)


Model = Dense | Chain | Ode


def chain(*layers: Model) -> Chain:
    return Chain(layers)


def runge_kutta(field: Callable[[Any], Any], x: Any, dt: float) -> Any:
    """One classic fourth-order step, in operators that every framework's arrays have."""
    k1 = field(x)
    k2 = field(x + dt / 2 * k1)
    k3 = field(x + dt / 2 * k2)
    k4 = field(x + dt * k3)
    return x + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

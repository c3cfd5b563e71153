"""Gradient descent, with momentum, and with a rate for each element."""

import numpy as np

from flux.numpy_api.reductions_and_products import squared_modulus
from flux.optim.rules import Rate, Rule, Slots, averaged, sparing, zeros
from flux.tree.leaves import Array


class Descent(Rule):
    """Gradient descent: the step is ``lr * g``."""

    lr: Rate = 0.1

    @sparing("elements")
    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        return slots, self.lr * g


class Momentum(Rule):
    """The step is ``u = rho * u + lr * g``. Unlike in PyTorch, the rate is inside ``u``."""

    lr: Rate = 0.01
    rho: float = 0.9

    def init(self, x: Array) -> Slots:
        return zeros(x)

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        u = self.rho * slots[0] + self.lr * g
        return (u,), u


class Nesterov(Momentum):
    """Momentum that looks ahead: ``u = rho * u + lr * g``, and the step is ``rho * u + lr * g``."""

    lr: Rate = 1e-3

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        u = self.rho * slots[0] + self.lr * g
        return (u,), self.rho * u + self.lr * g


class RMSProp(Rule):
    """``lr * g / (sqrt(v) + eps)``, for a mean square ``v``, or if ``centred``, a variance."""

    lr: Rate = 1e-3
    rho: float = 0.9
    eps: float = 1e-8
    centred: bool = False

    def init(self, x: Array) -> Slots:
        return zeros(x.real, x) if self.centred else zeros(x.real)

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        spread = v = averaged(slots[0], squared_modulus(g), self.rho)
        means = tuple(averaged(mean, g, self.rho) for mean in slots[1:])
        if self.centred:  # rounding can take a variance below zero
            spread = np.maximum(v - squared_modulus(means[0]), 0)
        return (v, *means), self.lr * g / (np.sqrt(spread) + self.eps)


class Rprop(Rule):
    """Steps by the gradient's sign alone, with a size for each element that starts at ``lr``.

    The size is scaled by ``ell[1]`` while the sign holds and by ``ell[0]`` when it flips, and stays
    within ``gamma``. A flip takes no step.
    """

    lr: Rate = 1e-3
    ell: tuple[float, float] = (0.5, 1.2)
    gamma: tuple[float, float] = (1e-6, 50)

    def init(self, x: Array) -> Slots:
        if x.dtype.kind == "c":
            raise TypeError("Rprop follows signs, so it cannot train complex parameters.")
        return zeros(x, x)

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        shrink, grow = self.ell
        size: Array = np.where(t == 1, self.lr, slots[1])
        agreement = slots[0] * np.sign(g)
        size = np.where(agreement > 0, np.minimum(size * grow, self.gamma[1]), size)
        size = np.where(agreement < 0, np.maximum(size * shrink, self.gamma[0]), size)
        sign = np.where(agreement < 0, 0, np.sign(g))
        return (sign, size), sign * size


class AdaGrad(Rule):
    """``lr * g / (sqrt(total) + eps)``, for a ``total`` of squares that starts at ``eps``."""

    lr: Rate = 0.1
    eps: float = 1e-8

    def init(self, x: Array) -> Slots:
        return zeros(x.real)

    @sparing("elements")
    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        squares = slots[0] + squared_modulus(g)
        return (squares,), self.lr * g / (np.sqrt(squares + self.eps) + self.eps)


class AdaDelta(Rule):
    """``g * sqrt(d + eps) / sqrt(v + eps)``, for averages of squared steps and gradients."""

    rho: float = 0.9
    eps: float = 1e-8

    def init(self, x: Array) -> Slots:
        return zeros(x.real, x.real)

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        v, d = averaged(slots[0], squared_modulus(g), self.rho), slots[1]
        step = g * np.sqrt(d + self.eps) / np.sqrt(v + self.eps)
        return (v, averaged(d, squared_modulus(step), self.rho)), step

"""Adam and its relatives. ``m`` and ``v`` are running averages of the gradient and its square."""

import numpy as np

from flux.numpy_api.reductions_and_products import squared_modulus
from flux.ops.elementwise import cast
from flux.optim.rules import Rate, Rule, Slots, averaged, sparing, zeros
from flux.tree.leaves import Array

Betas = tuple[float, float]


class _Moments(Rule):
    lr: Rate = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: float = 1e-8

    def init(self, x: Array) -> Slots:
        return zeros(x, x.real)


class Adam(_Moments):
    """Kingma and Ba's Adam: ``lr * m / (sqrt(v) + eps)``, with both averages bias-corrected."""

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        m, v = _moments(slots, g, self.betas)
        return (m, v), _adam_step(self, m, v, t)


class LazyAdam(_Moments):
    """Adam for embeddings: a row whose gradient is all zero keeps its value and its averages.

    Rows lie along the first axis. As in PyTorch's ``SparseAdam``, the bias correction counts the
    updates of the whole array, and ``eps`` is added before it.
    """

    @sparing("rows")
    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        beta1, beta2 = self.betas
        is_touched = np.any(g != 0, axis=tuple(range(1, g.ndim)), keepdims=True)
        m = np.where(is_touched, beta1 * slots[0] + (1 - beta1) * g, slots[0])
        v = np.where(is_touched, beta2 * slots[1] + (1 - beta2) * squared_modulus(g), slots[1])
        rate = self.lr * (1 - beta2**t) ** 0.5 / (1 - beta1**t)
        return (m, v), np.where(is_touched, m / (np.sqrt(v) + self.eps) * rate, 0)


class AdamW(Rule):
    """Adam's step plus ``lr * weight_decay * x``, or without the ``lr`` if ``couple`` is false."""

    lr: Rate = 1e-3
    betas: Betas = (0.9, 0.999)
    weight_decay: Rate = 0.0
    eps: float = 1e-8
    couple: bool = True

    def init(self, x: Array) -> Slots:
        return zeros(x, x.real)

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        m, v = _moments(slots, g, self.betas)
        decay = self.lr * self.weight_decay if self.couple else self.weight_decay
        return (m, v), _adam_step(self, m, v, t) + decay * cast(x, g.dtype)


class RAdam(_Moments):
    """Rectified Adam: momentum alone until ``v`` spans over 4 values (PyTorch waits for 5)."""

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        (m, v), (beta1, beta2) = _moments(slots, g, self.betas), self.betas
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * t * beta2**t / (1 - beta2**t)
        # Where this is not used, it need only not fail.
        ratio = abs((length - 4) * (length - 2) * limit) / (
            abs((limit - 4) * (limit - 2) * length) + 1e-30
        )
        rectified = _adam_step(self, m, v, t) * ratio**0.5
        return (m, v), np.where(length > 4, rectified, m * (self.lr / (1 - beta1**t)))


class AdaMax(_Moments):
    """``lr * m / (u + eps)``, with ``m`` bias-corrected and ``u = max(beta2 * u, abs(g))``."""

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        beta1, beta2 = self.betas
        m, u = averaged(slots[0], g, beta1), np.maximum(beta2 * slots[1], np.abs(g))
        return (m, u), m / (u + self.eps) * (self.lr / (1 - beta1**t))


class OAdam(_Moments):
    """Optimistic Adam, for adversarial training: twice this Adam step, less the previous one."""

    betas: Betas = (0.5, 0.9)

    def init(self, x: Array) -> Slots:
        return zeros(x, x.real, x)

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        m, v = _moments(slots, g, self.betas)
        step = _adam_step(self, m, v, t)
        return (m, v, step), 2 * step - slots[2]


class AMSGrad(_Moments):
    """``lr * m / (sqrt(the greatest v so far) + eps)``. All start at ``eps``; none is corrected."""

    def init(self, x: Array) -> Slots:
        return zeros(x, x.real, x.real)

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        slots = tuple(np.where(t == 1, self.eps, slot) for slot in slots)
        m, v = _moments(slots, g, self.betas)
        greatest = np.maximum(slots[2], v)
        return (m, v, greatest), self.lr * m / (np.sqrt(greatest) + self.eps)


class NAdam(_Moments):
    """Adam with Nesterov's look-ahead, and without PyTorch's schedule for the momentum."""

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        (m, v), (beta1, beta2) = _moments(slots, g, self.betas), self.betas
        ahead = m * (beta1 / (1 - beta1 ** (t + 1))) + g * ((1 - beta1) / (1 - beta1**t))
        return (m, v), self.lr * ahead / (np.sqrt(v * (beta2 / (1 - beta2**t))) + self.eps)


class AdaBelief(_Moments):
    """Adam with ``v`` an average of ``(g - m) ** 2``, which also gains ``eps`` at each step."""

    eps: float = 1e-16

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        m = averaged(slots[0], g, self.betas[0])
        v = averaged(slots[1], squared_modulus(g - m), self.betas[1]) + self.eps
        return (m, v), _adam_step(self, m, v, t)


class Lion(Rule):
    """Chen et al.'s Lion: ``lr * sign(beta1 * m + (1 - beta1) * g)``; ``m`` decays by ``beta2``."""

    lr: Rate = 1e-3
    betas: Betas = (0.9, 0.99)

    def init(self, x: Array) -> Slots:
        return zeros(x)

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        (m,), (beta1, beta2) = slots, self.betas
        step = self.lr * np.sign(beta1 * m + (1 - beta1) * g)
        return (averaged(m, g, beta2),), step


def _moments(slots: Slots, g: Array, betas: Betas) -> tuple[Array, Array]:
    return averaged(slots[0], g, betas[0]), averaged(slots[1], squared_modulus(g), betas[1])


def _adam_step(rule: _Moments | AdamW, m: Array, v: Array, t: Array) -> Array:
    # Both corrections are folded into the numbers, which saves two passes over the arrays.
    beta1, beta2 = rule.betas
    root = (1 - beta2**t) ** 0.5
    spread = np.sqrt(v)
    spread += rule.eps * root
    step = m / spread
    step *= rule.lr * root / (1 - beta1**t)
    return step

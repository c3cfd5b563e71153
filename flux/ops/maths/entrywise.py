"""Elementwise primitives that are no row of the table of ufuncs."""

import functools
import math

import numpy as np

from flux.core.primitive import DType, Operands, Parametrised, Typed
from flux.dtypes import kind_of
from flux.ops.elementwise import Pointwise, times
from flux.tree.leaves import Array

_NEAR, _TERMS = 2, 14
"""Within this angle of zero, so many terms of the series for sinc reach float64's precision."""


class Round(Pointwise, Parametrised):
    decimals: int
    differentiable = False

    def value(self, x: Array) -> Array:
        return np.round(np.array(x), self.decimals)  # of a copy, since integers come back as is

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return args[0].dtype, self.value(np.zeros(1, args[0].dtype)).dtype

    def expression(self, dtypes: tuple[DType, ...]) -> str | None:
        return "rint({0})" if self.decimals == 0 and kind_of(dtypes[0]) == "f" else None


class Sinc(Pointwise, Parametrised):
    """A derivative of ``np.sinc``. The quotient rule would lose every digit near zero."""

    order: int

    def value(self, x: Array) -> Array:
        if self.order == 0:
            return np.sinc(x)
        angle = np.pi * np.asarray(x, np.promote_types(x.dtype, np.float64))
        return self.at_angle(angle).astype(x.dtype)

    def at_angle(self, angle: Array) -> Array:
        is_near = abs(angle) < _NEAR
        near, far = np.where(is_near, angle, 0), np.where(is_near, 1, angle)
        found: Array = np.where(is_near, self._by_series(near), self._by_recurrence(far))
        return found * np.pi**self.order

    def _by_series(self, t: Array) -> Array:
        n = self.order
        powers = range(n % 2, 2 * _TERMS, 2)
        terms = ((-1) ** ((p + n) // 2) / (math.factorial(p) * (p + n + 1)) for p in powers)
        series = functools.reduce(lambda total, c: total * (t * t) + c, list(terms)[::-1])
        return t ** (n % 2) * series

    def _by_recurrence(self, t: Array) -> Array:
        """Differentiate ``t * f(t) = sin(t)`` again and again."""
        wave, next_wave = np.sin(t), np.cos(t)
        found = wave / t
        for n in range(1, self.order + 1):
            wave, next_wave = next_wave, -wave
            found = (wave - n * found) / t
        return found

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return args[0].dtype, np.result_type(args[0].dtype, 1.0)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return times(g, Sinc(self.order + 1)(args[0]))


class Exponent(Pointwise, Parametrised):
    """The second result of ``np.frexp``."""

    differentiable = False

    def value(self, x: Array) -> Array:
        return np.frexp(x)[1]

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return args[0].dtype, np.dtype(np.intc)

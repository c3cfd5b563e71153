"""The ufuncs of ``scipy.special``. SciPy gives the values, and is loaded by whoever calls one."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.primitive import DType, Operands, Parametrised, Typed
from flux.errors import LostGradientError
from flux.ops.elementwise import Elementwise, Pointwise, Rule, as_wide_as, over, times
from flux.tree.leaves import Array

Slope = Callable[..., Array]
"""Takes the result and the operands; returns the derivative for one operand."""

ROOT_2, ROOT_PI, ROOT_2PI = math.sqrt(2), math.sqrt(math.pi), math.sqrt(math.tau)


class _Loaded:
    """``scipy.special``, looked up when it is used, without the wrappers of ``SCIPY_ARRAY_API``."""

    def __getattr__(self, name: str) -> Any:
        return inspect.unwrap(getattr(sys.modules["scipy.special"], name))


special = _Loaded()


class Polygamma(Pointwise, Parametrised):
    """A derivative of digamma. SciPy's own is no ufunc, and so has no hook."""

    order: int

    def value(self, x: Array) -> Array:
        return special.polygamma(self.order, x).astype(x.dtype)

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return args[0].dtype, args[0].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return times(g, Polygamma(self.order + 1)(*args))


def _refuse(subject: str) -> Array:
    raise LostGradientError(
        f"flux cannot differentiate {subject}. Give it a derivative with flux.custom_gradient."
    )


def _trigamma(out: Array, x: Array) -> Array:
    return _refuse("digamma of a complex number") if x.dtype.kind == "c" else Polygamma(1)(x)


def _in_order(*_: Array) -> Array:
    return _refuse("a Bessel function with respect to its order")


def _neighbours(bessel: np.ufunc, order: Array, x: Array, combine: np.ufunc) -> Array:
    return combine(bessel(order.real - 1, x), bessel(order.real + 1, x)) / 2


def _betaln_slope(a: Array, b: Array) -> Array:
    return special.psi(a) - special.psi(a + b)


# fmt: off
SLOPES: dict[str, tuple[Slope, ...]] = {
    "erf": (lambda out, x: 2 / ROOT_PI * np.exp(-x * x),),
    "erfc": (lambda out, x: -2 / ROOT_PI * np.exp(-x * x),),
    "erfcx": (lambda out, x: 2 * x * out - 2 / ROOT_PI,),
    "erfinv": (lambda out, x: ROOT_PI / 2 * np.exp(out * out),),
    "erfcinv": (lambda out, x: -ROOT_PI / 2 * np.exp(out * out),),
    "ndtr": (lambda out, x: np.exp(-x * x / 2) / ROOT_2PI,),
    "ndtri": (lambda out, x: ROOT_2PI * np.exp(out * out / 2),),
    # Far to the left, the density and ndtr both underflow, but their ratio does not.
    "log_ndtr": (lambda out, x: 2 / ROOT_2PI / special.erfcx(-x / ROOT_2),),

    "gamma": (lambda out, x: out * special.psi(x),),
    "gammaln": (lambda out, x: special.psi(x),),
    "loggamma": (lambda out, x: special.psi(x),),
    "psi": (_trigamma,),  # which is the name that digamma goes by
    "beta": (lambda out, a, b: out * _betaln_slope(a, b),
             lambda out, a, b: out * _betaln_slope(b, a)),
    "betaln": (lambda out, a, b: _betaln_slope(a, b), lambda out, a, b: _betaln_slope(b, a)),

    "expit": (lambda out, x: out * special.expit(-x),),
    "log_expit": (lambda out, x: special.expit(-x),),
    "logit": (lambda out, x: 1 / (x * (1 - x)),),
    "xlogy": (lambda out, x, y: np.log(y), lambda out, x, y: over(x, y)),
    "xlog1py": (lambda out, x, y: np.log1p(y), lambda out, x, y: over(x, 1 + y)),
    "entr": (lambda out, x: -np.log(x) - 1,),
    "rel_entr": (lambda out, x, y: np.log(over(x, y)) + 1, lambda out, x, y: -over(x, y)),

    "i0": (lambda out, x: special.i1(x),),
    "i1": (lambda out, x: (special.i0(x) + special.iv(x.dtype.type(2), x)) / 2,),
    "iv": (_in_order, lambda out, v, x: _neighbours(special.iv, v, x, np.add)),
    "j0": (lambda out, x: -special.j1(x),),
    "j1": (lambda out, x: (special.j0(x) - special.jv(x.dtype.type(2), x)) / 2,),
    "jv": (_in_order, lambda out, v, x: _neighbours(special.jv, v, x, np.subtract)),
}
# fmt: on

_KERNELS = {"expit": "1 / (1 + exp(-{0}))"}


def _rule(slope: Slope) -> Rule:
    return lambda g, out, *args: times(g, slope(out, *(as_wide_as(arg, out) for arg in args)))


@functools.cache
def _primitive(name: str) -> Elementwise:
    ufunc = getattr(special, name)

    def value(*args: Array) -> Array:
        return ufunc(*args)

    value.__name__ = name
    return Elementwise(value, _KERNELS.get(name), *map(_rule, SLOPES[name]), like=ufunc)


def call_named(name: str, *args: Array) -> Array:
    return _primitive(name)(*args)

"""Special functions that NumPy lacks, as primitives."""

import functools
import math

import numpy as np

from flux.core.primitive import DType
from flux.ops.elementwise import Elementwise, cast, relu, sigmoid, times
from flux.tree.leaves import Array

# The Chebyshev series of (1 + 2x) exp(x²) erfc(x) for x >= 0, in t = (x - 4) / (x + 4).
# fmt: off
_SERIES = (
    1.1774832005374487, -0.007260796620301901, -0.081265123236185,
    0.06009212804122225, -0.02875393558027666, 0.01059566336347286,
    -0.003136927294554264, 0.0007456494372536184, -0.0001369696503010054,
    1.7183861600300937e-05, -7.158364623450346e-07, -2.4261399442449534e-07,
    5.5765709395703566e-08, -2.1057869513809494e-09, -1.1717889351884957e-09,
    1.9098355172456688e-10, 1.408871764208813e-11, -6.901108320480815e-12,
    9.167958364111294e-14, 2.1454508286554553e-13, -1.4716575027010623e-14,
    -6.668675118770408e-15, 7.504598509880083e-16, 2.22009300666632e-16,
)
# fmt: on
_UNDERFLOW = 28
"""From here on, erfc is zero even in float64."""


@functools.cache
def _polynomial(dtype: DType) -> list[float]:
    """Return as much of the series as ``dtype`` can feel, in rising powers of t."""
    chebyshev = np.polynomial.Chebyshev(_SERIES).trim(np.finfo(dtype).eps / 8)
    return [float(c) for c in chebyshev.convert(kind=np.polynomial.Polynomial).coef]


def _evaluated(terms: list[Array], t: Array) -> Array:
    """Estrin's scheme. In Horner's, each step of a kernel would wait for the one before."""
    pairs = [low + high * t for low, high in zip(terms[::2], terms[1::2], strict=False)]
    pairs += terms[2 * len(pairs) :]
    return _evaluated(pairs, t * t) if pairs[1:] else pairs[0]


def _erfc(x: Array) -> Array:
    size = np.minimum(np.abs(cast(x, np.promote_types(x.dtype, np.float32))), _UNDERFLOW)
    t = (size - 4) / (size + 4)
    # exp would magnify what rounding takes from the square. That of the head is exact.
    head, square = np.rint(size * 64) * (1 / 64), size * size
    lost = (head * head - square) + (size - head) * (size + head)
    tail = _evaluated(_polynomial(t.dtype), t) * ((1 - lost) / (1 + 2 * size) * np.exp(-square))
    return cast(np.where(x < 0, 2 - tail, tail), x.dtype)


def _softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


_GELU_GAIN, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715


def _gelu_gate(x: Array) -> tuple[Array, Array]:
    """Return ``-|x|`` and its gate. gelu(x) = x + gelu(-x), so both tails keep their digits."""
    z = np.maximum(np.where(x > 0, -x, x), -30)  # where the gate is shut, and the cube in range
    return z, sigmoid(_GELU_GAIN * z * (1 + _GELU_CUBIC * z**2))  # = (1 + tanh(half of it)) / 2


def _gelu(x: Array) -> Array:
    z, gate = _gelu_gate(x)
    return relu(x) + z * gate


def _gelu_slope(x: Array) -> Array:
    z, gate = _gelu_gate(x)
    slope = gate + gate * (1 - gate) * z * (_GELU_GAIN + 3 * _GELU_GAIN * _GELU_CUBIC * z**2)
    return np.where(x > 0, 1 - slope, slope)


# Its slope as a formula takes a third of the operations that the chain rule would.
gelu = Elementwise(_gelu, None, lambda g, out, x: times(g, _gelu_slope(x)), like=np.exp)
gelu.decompose = _gelu

erfc = Elementwise(
    _erfc, None, lambda g, out, x: times(g, -2 / math.sqrt(math.pi) * np.exp(-x * x)), like=np.exp
)
erfc.decompose = _erfc  # it vectorises, which a call of C's erfc does not

# Composed of the parts of its value, it would have their kinks at 0. In C, log1p(e) is spelt as
# log(1 + e) plus what that sum rounded away, since log vectorises and log1p does not.
softplus = Elementwise(
    _softplus,
    "({0} > 0 ? {0} : 0) + (log(1 + E) + (E - (1 + E - 1)))".replace("E", "exp(-fabs({0}))"),
    lambda g, out, x: times(g, sigmoid(x)),
    like=np.exp,
)

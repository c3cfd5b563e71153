"""Each elementwise primitive in MLX, by name. Operands come in the dtypes that NumPy would use."""

import math
from collections.abc import Callable

import mlx.core as mx

from flux.backends.mlx.memory import Value


def nan_like(x: Value) -> Value:
    """From its bits: before 0.32, ``mx.compile`` spells a constant NaN in code that is not C++."""
    return mx.array(0x7FC00000, mx.int32).view(mx.float32).astype(x.dtype)


def _is_float(x: Value) -> bool:
    return bool(mx.issubdtype(x.dtype, mx.floating))


def _if_float(f: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: f(x) if _is_float(x) else x


def _bits(x: Value) -> Value:
    return x.view(mx.int32 if x.dtype == mx.float32 else mx.int16)


def _signbit(x: Value) -> Value:
    return _bits(x) < 0


def _nextafter(x: Value, y: Value) -> Value:
    """Floats of one sign are in the order of their bits."""
    start = mx.where(x == 0, mx.where(y < 0, -mx.abs(x), mx.abs(x)), x)
    step = mx.where((x == 0) | ((y > x) == (x > 0)), 1, -1).astype(_bits(x).dtype)
    tie = x if x.dtype == mx.float16 else y  # as in NumPy, where the two zeros meet
    moved = (_bits(start) + step).view(x.dtype)
    return mx.where(mx.isnan(x) | mx.isnan(y), nan_like(x), mx.where(x == y, tie, moved))


def _spacing(x: Value) -> Value:
    is_negative = _signbit(x) if x.dtype == mx.bfloat16 else x < 0
    is_down = is_negative & (x.dtype != mx.float16)  # NumPy's float16 always looks upwards
    beyond = _nextafter(x, mx.where(is_down, -math.inf, math.inf).astype(x.dtype))
    return mx.where(mx.isinf(x), nan_like(x), beyond - x)


def _times_log(log: Callable[[Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: mx.where((x == 0) & ~mx.isnan(y), 0, x * log(y))


def _remainder(x: Value, y: Value) -> Value:
    if _is_float(x):
        return mx.remainder(x, y)
    return mx.remainder(x, mx.where(_traps(y), mx.ones_like(y), y))


def _floor_divide(x: Value, y: Value) -> Value:
    """Round towards zero first, as taking off the remainder could overflow."""
    rest = _fmod(x, y)
    is_below = ((rest != 0) & ((rest < 0) != (y < 0))).astype(x.dtype)
    if _is_float(x):
        return mx.where(y == 0, x / y, mx.round((x - rest) / y) - is_below)
    quotient = (x - rest) // mx.where(_traps(y), mx.ones_like(y), y)
    return mx.where(_traps(y), x * y, quotient - is_below)


def _traps(divisor: Value) -> Value:
    is_signed = mx.issubdtype(divisor.dtype, mx.signedinteger)
    return (divisor == 0) | (divisor == -1) if is_signed else divisor == 0


def _fmod(x: Value, y: Value) -> Value:
    if _is_float(x):
        size = mx.remainder(mx.abs(x), mx.abs(y))
        return mx.where(x < 0, -size, size)
    rest = _remainder(x, y)
    return mx.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def _ldexp(x: Value, n: Value) -> Value:
    """In thirds, each of which is a float32 even where the whole power is not."""
    wide = mx.clip(n.astype(mx.float32), -300, 300)
    third = mx.round(wide / 3)
    return x.astype(mx.float32) * 2**third * 2**third * 2 ** (wide - 2 * third)


def _hypot(x: Value, y: Value) -> Value:
    large, small = mx.maximum(mx.abs(x), mx.abs(y)), mx.minimum(mx.abs(x), mx.abs(y))
    scaled = large * mx.sqrt(1 + mx.square(small / large))
    return mx.where(mx.isinf(x) | mx.isinf(y), math.inf, mx.where(large == 0, 0, scaled))


def _logaddexp(x: Value, y: Value) -> Value:
    return mx.maximum(x, y) + mx.log1p(mx.exp(mx.where(x == y, 0, -mx.abs(x - y))))


def _sigmoid(x: Value) -> Value:
    small = mx.exp(-mx.abs(x))
    return mx.where(x >= 0, 1, small) / (1 + small)


def _sign(x: Value) -> Value:
    return mx.where(mx.isnan(x), x, mx.sign(x))


_SAME_NAME = """
    add subtract multiply divide power negative square sqrt reciprocal maximum minimum
    exp expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh
    arcsinh arccosh arctanh equal not_equal less less_equal greater greater_equal
    isnan isinf isfinite logical_and logical_or logical_not bitwise_and bitwise_or bitwise_xor
    left_shift right_shift erf
"""

FORMULAS: dict[str, Callable[..., Value]] = {name: getattr(mx, name) for name in _SAME_NAME.split()}
FORMULAS |= {
    **dict.fromkeys(("positive", "conjugate", "real"), lambda x: x),
    **dict.fromkeys(("absolute", "fabs"), mx.abs),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "imag": mx.zeros_like,
    "sign": _sign,
    "signbit": _signbit,
    "nextafter": _nextafter,
    "spacing": _spacing,
    "copysign": lambda x, y: mx.where(_signbit(y), -mx.abs(x), mx.abs(x)),
    "heaviside": lambda x, y: mx.where(x == 0, y, mx.maximum(_sign(x), 0)),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "floor": _if_float(mx.floor),
    "ceil": _if_float(mx.ceil),
    "rint": mx.round,
    "trunc": _if_float(lambda x: mx.where(x < 0, mx.ceil(x), mx.floor(x))),
    "cbrt": lambda x: _sign(x) * mx.power(mx.abs(x), 1 / 3),
    "hypot": _hypot,
    "exp2": lambda x: mx.power(2, x),
    "ldexp": _ldexp,
    "logaddexp": _logaddexp,
    "logaddexp2": lambda x, y: _logaddexp(x * math.log(2), y * math.log(2)) / math.log(2),
    "fmax": lambda x, y: mx.where((x > y) | mx.isnan(y), x, y),
    "fmin": lambda x, y: mx.where((x < y) | mx.isnan(y), x, y),
    "logical_xor": lambda x, y: (x != 0) != (y != 0),
    "invert": lambda x: ~x,
    "chain": lambda g, slope: mx.where((g == 0) | (slope == 0), 0, g * slope),
    "relu": lambda x: mx.maximum(x, 0),
    **dict.fromkeys(("sigmoid", "expit"), _sigmoid),
    "log_expit": lambda x: mx.minimum(x, 0) - mx.log1p(mx.exp(-mx.abs(x))),
    "logit": lambda x: mx.log(x / (1 - x)),
    "xlogy": _times_log(mx.log),
    "xlog1py": _times_log(mx.log1p),
    "softplus": lambda x: mx.maximum(x, 0) + mx.log1p(mx.exp(-mx.abs(x))),
    "shift": lambda x, peak: mx.where(x == math.inf, 0, x - peak),
}

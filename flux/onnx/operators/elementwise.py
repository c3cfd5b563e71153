"""Elementwise primitives and checks: an operator of ONNX's, or a formula in those."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flux.dtypes import SINGLE, kind_of
from flux.loops.body import Type
from flux.onnx.writer import INT, RULES, Lacking, Stored, Value, Writer, shared_order, translates
from flux.ops.checks import CheckFinite, CheckIndex, Require
from flux.ops.elementwise import Cast, Elementwise, Where, cast
from flux.ops.maths.entrywise import Round, Sinc
from flux.tree.leaves import Array

# fmt: off
_OPERATORS = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow",
    "negative": "Neg", "absolute": "Abs", "fabs": "Abs", "sign": "Sign", "sqrt": "Sqrt",
    "exp": "Exp", "log": "Log", "sin": "Sin", "cos": "Cos", "tan": "Tan", "arcsin": "Asin",
    "arccos": "Acos", "arctan": "Atan", "sinh": "Sinh", "cosh": "Cosh", "tanh": "Tanh",
    "arcsinh": "Asinh", "arccosh": "Acosh", "arctanh": "Atanh", "maximum": "Max", "minimum": "Min",
    "relu": "Relu", "sigmoid": "Sigmoid", "expit": "Sigmoid", "softplus": "Softplus", "erf": "Erf",
    "floor": "Floor", "ceil": "Ceil", "rint": "Round", "reciprocal": "Reciprocal",
    "equal": "Equal", "less": "Less", "less_equal": "LessOrEqual", "greater": "Greater",
    "greater_equal": "GreaterOrEqual", "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor", "invert": "BitwiseNot",
}
_ON_BOOLEANS = {
    "Add": "Or", "Mul": "And", "Max": "Or", "Min": "And", "BitwiseAnd": "And", "BitwiseOr": "Or",
    "BitwiseXor": "Xor", "BitwiseNot": "Not", "Abs": "Identity", "Equal": "Equal",
}
# fmt: on
_IN_SINGLE = "tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh erf softplus"
_ROUNDING = "Floor", "Ceil", "Round"
_COMPARING = "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"


def computable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Runtimes have few kernels for booleans, or for narrow or unsigned integers."""
    if kind_of(dtype) == "f":
        return np.dtype(np.float32) if dtype.kind == "V" else dtype
    return np.dtype(np.int32) if np.can_cast(dtype, np.int32) else INT


def applied(w: Writer, operator: str, args: Any, dtypes: Any, **attributes: Any) -> Stored:
    """Apply an operator to operands cast to ``dtypes``, of which the last is the result's."""
    order, result = shared_order(args), dtypes[-1]
    if all(dtype.kind == "b" for dtype in dtypes) and operator in _ON_BOOLEANS:
        return Stored(w.add(_ON_BOOLEANS[operator], *(w.name(x, bool, order) for x in args)), order)
    wide = [*map(computable, dtypes[:-1])]
    if operator == "Where":
        wide[0] = dtypes[0]
    names = (
        w.name(cast(x, own), to, order) for x, own, to in zip(args, dtypes, wide, strict=False)
    )
    name = w.add(operator, *names, **attributes)
    is_exact = operator in _COMPARING or wide[-1] == result
    return Stored(name if is_exact else w.add("Cast", name, to=result), order)


@translates(*_OPERATORS)
@translates(*_IN_SINGLE.split(), in_single=True)
def _direct(w: Writer, primitive: Elementwise, *args: Value) -> Any:
    operator, dtypes = _OPERATORS[primitive.name], primitive.signature(*(x.node for x in args))
    if kind_of(dtypes[-1]) != "f":
        if operator in _ROUNDING:
            return args[0]
        if operator == "Relu":
            return np.maximum(args[0], 0)
        if operator == "Reciprocal":
            raise Lacking("the reciprocal of integers")
    return applied(w, operator, args, dtypes)


@translates("log")
def _log(w: Writer, primitive: Elementwise, x: Value) -> Any:
    """ONNX Runtime's sigmoid is right only to 1e-7, and then 0, whose logarithm is infinite."""
    maker, operands = x.made_by()
    if isinstance(maker, Elementwise) and _OPERATORS.get(maker.name) == "Sigmoid":
        return -_logaddexp(0, -cast(operands[0], x.dtype))
    return _direct(w, primitive, x)


@translates(Where)
def _where(w: Writer, primitive: Where, *args: Value) -> Stored:
    return applied(w, "Where", args, primitive.signature(*(x.node for x in args)))


@translates(Cast)
def _cast(w: Writer, primitive: Cast, x: Value) -> Stored:
    return Stored(w.name(x, primitive.dtype, x.order), x.order)


@translates("gelu")
def _gelu(w: Writer, primitive: Elementwise, x: Value) -> Stored:
    return applied(w, "Gelu", [x], primitive.signature(x.node), approximate="tanh")


@translates("remainder", "fmod", "floor_divide")
def _division(w: Writer, primitive: Elementwise, x: Value, y: Value) -> Any:
    dtype = primitive.signature(x.node, y.node)[-1]
    x, y, is_float = cast(x, dtype), cast(y, dtype), kind_of(dtype) == "f"

    def operate(operator: str, a: Array, b: Array, **attributes: Any) -> Array:
        name, order = applied(w, operator, [a, b], [dtype] * 3, **attributes)
        return w.value(name, w.type_of(primitive, x, y), order)

    # An integer's division by zero gives zero in NumPy, and would stop a runtime.
    divisor = y if is_float else np.where(y == 0, 1, y)
    if is_float:
        rest = operate("Mod", x, divisor, fmod=1)
    else:
        rest = x - operate("Div", x, divisor) * divisor
    if primitive.name == "fmod":
        return rest
    rest = np.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)
    if primitive.name == "remainder":
        return rest
    quotient = operate("Div", x - rest, divisor)
    return np.where(y == 0, x / y if is_float else 0, np.rint(quotient) if is_float else quotient)


def _log1p(x: Array) -> Array:
    """Dividing by what ``1 + x`` kept of ``x`` undoes its rounding."""
    total = 1 + x
    return np.where((total == 1) | (x == np.inf), x, np.log(total) * (x / (total - 1)))


def _expm1(x: Array) -> Array:
    grown = np.exp(x)
    return np.where(abs(x) < 0.5, np.tanh(x / 2) * (grown + 1), grown - 1)


def _signbit(x: Array) -> Array:
    return (x < 0) | (1 / x < 0)


def _arctan2(y: Array, x: Array) -> Array:
    angle = np.where((y == 0) & (x == 0), y, np.arctan(y / x))
    return np.where(_signbit(x), angle + np.copysign(math.pi, y), angle)


def _hypot(x: Array, y: Array) -> Array:
    large, small = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    return large * np.sqrt(1 + np.square(np.where(large == small, 1, small / large)))


def _logaddexp(x: Array, y: Array) -> Array:
    return np.maximum(x, y) + np.log1p(np.exp(np.where(x == y, 0, -abs(x - y))))


def _rel_entr(x: Array, y: Array) -> Array:
    beyond = np.where((x < 0) | (y < 0), np.inf, x * np.log(x / y))
    return np.where((x == 0) & (y >= 0), 0, beyond)


def _erf(x: Value) -> Array:
    name, order = applied(x.trace_, "Erf", [x], [SINGLE] * 2)
    return cast(x.trace_.value(name, Type(x.shape, SINGLE), order), x.dtype)


_LN2 = math.log(2)
_FORMULAS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(["positive", "conjugate", "real"], lambda x: x),
    "imag": np.zeros_like,
    "chain": lambda x, y: np.where((x == 0) | (y == 0), 0, x * y),
    "shift": lambda x, peak: np.where(x == np.inf, 0, x - peak),
    "square": lambda x: x * x,
    "cbrt": lambda x: np.sign(x) * abs(x) ** (1 / 3),
    "hypot": _hypot,
    "exp2": lambda x: 2**x,
    "expm1": _expm1,
    "log2": lambda x: np.log(x) / _LN2,
    "log10": lambda x: np.log(x) / math.log(10),
    "log1p": _log1p,
    "logaddexp": _logaddexp,
    "logaddexp2": lambda x, y: _logaddexp(x * _LN2, y * _LN2) / _LN2,
    **dict.fromkeys(["deg2rad", "radians"], lambda x: x * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda x: x * (180 / math.pi)),
    "arctan2": _arctan2,
    "copysign": lambda x, y: np.where(_signbit(y), -abs(x), abs(x)),
    "heaviside": lambda x, y: np.where(x == 0, y, np.maximum(np.sign(x), 0)),
    "ldexp": lambda x, n: x * 2 ** cast(n, x.dtype),
    "fmax": lambda x, y: np.where((x > y) | (y != y), x, y),
    "fmin": lambda x, y: np.where((x < y) | (y != y), x, y),
    "trunc": lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    "not_equal": lambda x, y: ~(x == y),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == np.inf,
    "isfinite": lambda x: abs(x) < np.inf,
    "signbit": _signbit,
    "logical_and": lambda x, y: cast(x, bool) & cast(y, bool),
    "logical_or": lambda x, y: cast(x, bool) | cast(y, bool),
    "logical_xor": lambda x, y: cast(x, bool) ^ cast(y, bool),
    "logical_not": lambda x: ~cast(x, bool),
    "left_shift": lambda x, n: x * 2**n,
    "right_shift": lambda x, n: x // 2**n,
    "erfc": lambda x: 1 - _erf(x),
    "ndtr": lambda x: (1 + _erf(x * math.sqrt(0.5))) / 2,
    "logit": lambda x: np.log(x / (1 - x)),
    "log_expit": lambda x: -_logaddexp(0, -x),
    "xlogy": lambda x, y: np.where(x == 0, 0, x * np.log(y)),
    "xlog1py": lambda x, y: np.where(x == 0, 0, x * np.log1p(y)),
    "entr": lambda x: np.where(x < 0, -np.inf, np.where(x == 0, 0, -x * np.log(x))),
    "rel_entr": _rel_entr,
}


def _by_formula(
    formula: Callable[..., Array], w: Writer, primitive: Elementwise, *args: Value
) -> Array:
    *dtypes, result = primitive.signature(*(x.node for x in args))
    return cast(formula(*(Cast(dtype)(x) for x, dtype in zip(args, dtypes, strict=True))), result)


RULES.update({name: functools.partial(_by_formula, f) for name, f in _FORMULAS.items()})


@translates(Round)
def _round(w: Writer, primitive: Round, x: Value) -> Array:
    scale = 10.0 ** abs(primitive.decimals)
    if primitive.decimals < 0:
        return cast(np.rint(x / scale) * scale, x.dtype)
    return np.rint(x * scale) / scale if kind_of(x.dtype) == "f" else x


@translates(Sinc)
def _sinc(w: Writer, primitive: Sinc, x: Value) -> Array:
    return primitive.at_angle(math.pi * x)


@translates(Require)
def _require(w: Writer, check: Require, holds: Value, *shown: Value) -> Value:
    w.require(cast(holds, bool), check.message)
    return holds


@translates(CheckFinite)
def _check_finite(w: Writer, check: CheckFinite, x: Value) -> Array:
    w.require(is_finite := np.isfinite(x), "A value is not finite.")
    return is_finite


@translates(CheckIndex)
def _check_index(w: Writer, check: CheckIndex, index: Value) -> Array:
    index = cast(index, INT)
    w.require((index >= check.start) & (index < check.size), "An index is out of range.")
    return index if check.labels else np.where(index < 0, index + check.size, index)

"""Primitives that act on each element alone: value, kernel expression and derivative."""

import dis
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from flux.core.operands import NUMBERS
from flux.core.primitive import (
    EVERYTHING,
    OPERAND,
    DType,
    Linear,
    Operands,
    Parametrised,
    Primitive,
    Stackable,
    Tangents,
    Typed,
    broadcast_shapes,
)
from flux.dtypes import SINGLE, is_half, kind_of
from flux.fast_paths import fast_path
from flux.ops.shapes import broadcast, padded_examples
from flux.tree.leaves import Array, OnDevice, Shape

Rule = Callable[..., Array | None]
"""Takes the gradient, the result and the operands; returns one operand's gradient."""


class Pointwise(Primitive):
    """A primitive whose operands broadcast, and whose kernel is one C expression."""

    __slots__ = ()
    code: str | None = None
    is_symmetric = False
    """Whether ``vjp`` serves forwards even for a complex result, as it does if holomorphic."""
    takes_halves = False
    """Whether its C knows that it gets a half as its bits. Any other is given float32."""

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        """Return the dtype to which each operand is cast, then the result's."""
        raise NotImplementedError

    def expression(self, dtypes: tuple[DType, ...]) -> str | None:
        """Return C for this signature, with ``{0}``, ``{1}`` for the operands, if there is any."""
        return self.code

    def failure(self) -> str:
        """Return, for a check, the C condition under which it fails."""
        raise NotImplementedError

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return broadcast_shapes(*(arg.shape for arg in args)), self.signature(*args)[-1]

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array | None:
        shape, dtype, found = out.shape, out.dtype, None
        if dtype.kind == "c" and not self.is_symmetric:
            return NotImplemented
        for i, t in tangents.items():
            if t.dtype is not dtype or t.shape != shape:  # as a rule expects of a gradient
                t = broadcast(cast(t, np.promote_types(t.dtype, dtype)), shape)
            if (share := self.vjp(i, t, out, args)) is not None:
                found = share if found is None else found + share
        return found

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        return self(*aligned(args, mapped))


def aligned(args: Operands, mapped: Sequence[bool]) -> list[Array]:
    """Pad each mapped operand with axes, so that broadcasting leaves the examples in front."""
    ranks = [getattr(arg, "ndim", 0) - own for arg, own in zip(args, mapped, strict=True)]
    ndim, each = max(ranks), zip(args, mapped, ranks, strict=True)
    return [padded_examples(arg, ndim) if own and rank < ndim else arg for arg, own, rank in each]


class Elementwise(Pointwise):
    """A row of the table below. It promotes dtypes as the ufunc ``like`` does."""

    def __init__(
        self,
        value: Callable[..., Array],
        code: str | None,
        *rules: Rule,
        kinds: str = "f",
        like: np.ufunc | None = None,
        is_symmetric: bool = False,
    ) -> None:
        self.value = value
        self.name = value.__name__.strip("_")
        self.code = code
        self.kinds = kinds  # of the dtypes for which the code is right
        self.rules = rules
        self.like: Any = like or value
        self.differentiable = bool(rules)
        self.is_symmetric = is_symmetric
        if isinstance(value, np.ufunc):
            UFUNCS[value] = self

    def __repr__(self) -> str:
        return self.name

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return _resolved(self.like, *[(arg.dtype, arg.weak) for arg in args])

    def expression(self, dtypes: tuple[DType, ...]) -> str | None:
        uniform = len(set(dtypes[:-1])) == 1
        return self.code if uniform and dtypes[0].kind in self.kinds else None

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        return self.rules[i](g, out, *args)

    def reads(self, i: int) -> int:
        return self._read[i]

    @functools.cached_property
    def _read(self) -> list[int]:
        return [EVERYTHING if self.shows_logits else _mentioned_by(rule) for rule in self.rules]


def _mentioned_by(rule: Rule) -> int:
    """Return the values that a rule's code names. Read off the code, they cannot go stale."""
    if not isinstance(rule, FunctionType) or not rule.__code__.co_argcount:
        return EVERYTHING
    code, names = rule.__code__, set[str]()
    for step in dis.get_instructions(code):
        if step.opcode in dis.haslocal + dis.hasfree:
            names.update([step.argval] if isinstance(step.argval, str) else step.argval)
    _, *values = code.co_varnames[: code.co_argcount]
    named = sum(1 << place for place, name in enumerate(values) if name in names)
    return named | (EVERYTHING << len(values) if inspect.getargs(code).varargs in names else 0)


def gives_number(primitive: Primitive, args: Sequence[Typed], dtype: DType) -> bool:
    """Tell whether a result of ``dtype`` is weak: arithmetic on Python's numbers gives one."""
    is_on_numbers = isinstance(primitive, Elementwise) and all(arg.weak for arg in args)
    return is_on_numbers and kind_of(dtype) in "fi"


class Where(Pointwise):
    value = staticmethod(np.where)
    code = "{0} ? {1} : {2}"
    is_symmetric = True

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        dtype = np.result_type(*map(promoted_as, args[1:]))
        return np.dtype(bool), dtype, dtype, dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        if i == 0:
            return None
        return where(args[0], g, 0) if i == 1 else where(args[0], 0, g)

    def reads(self, i: int) -> int:
        return OPERAND


class Cast(Linear, Pointwise, Parametrised):
    dtype: DType
    takes_halves = True

    def value(self, x: Array) -> Array:
        return np.asarray(x).astype(self.dtype)

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return args[0].dtype, self.dtype

    def expression(self, dtypes: tuple[DType, ...]) -> str | None:
        source, target = dtypes
        if is_half(source):
            return f"from_{source}({{0}})" if target == SINGLE else None
        if is_half(target):
            single = {"float32": "{0}", "float64": "to_odd({0})"}.get(source.name)
            return single and f"to_{target}({single})"
        # C leaves the conversion of NaN, or of a huge float, to an integer undefined.
        return None if kind_of(dtypes[0]) == "f" and self.dtype.kind in "iu" else "{0}"

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return g


class Copy(Linear, Stackable):
    differentiable: bool = True
    order: str = "C"

    def value(self, x: Array) -> Array:
        return x.copy(self.order) if hasattr(x, "copy") else np.array(x)  # or a Python number

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return g

    def decompose(self, x: Array) -> Array:
        return x


@functools.cache
def _resolved(ufunc: Any, *operands: tuple[DType, bool]) -> tuple[DType, ...]:
    has_array = not all(weak for _, weak in operands)
    given = (
        type(dtype.type(0).item()) if weak and has_array else dtype for dtype, weak in operands
    )
    return ufunc.resolve_dtypes((*given, None))  # type: ignore[no-any-return]


def promoted_as(arg: Typed) -> Any:
    """Return what NumPy's promotion should see: a Python number if weak, else the dtype."""
    return arg.dtype.type(0).item() if arg.weak else arg.dtype


def cast(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else Cast(np.dtype(dtype))(x)


def conjugate(x: Array) -> Array:
    """``np.conjugate``, but a real array is returned as it is, uncopied."""
    return np.conjugate(x) if x.dtype.kind == "c" else x


def all_finite(x: Array) -> bool:
    if isinstance(x, OnDevice):
        return bool(np.all(np.isfinite(x)))  # type: ignore[call-overload]
    # One pass that makes no array settles it, unless the squares overflow.
    return math.isfinite(abs(np.vdot(x, x))) or bool(np.isfinite(x).all())


@fast_path
def _has_nan(x: Array) -> bool:
    probe = np.vdot(x, x)  # one pass, which makes no array
    return bool(probe != probe)


def _chain(g: Array, slope: Array) -> Array:
    product = g * slope
    return np.where((g == 0) | (slope == 0), 0, product) if _has_nan(product) else product


def times(g: Array, slope: Array) -> Array:
    """Multiply by a slope so that zero absorbs: a branch not taken adds nothing, not NaN."""
    if type(slope) in (float, int) and 0 < abs(slope) < math.inf:
        return g * slope
    return chain(g, slope)


def over(g: Array, divisor: Array) -> Array:
    is_zero = type(divisor) in NUMBERS and divisor == 0
    return times(g, math.inf if is_zero else 1 / divisor)


def _relu(x: Array) -> Array:
    return np.maximum(x, 0)


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def _shift(x: Array, peak: Array) -> Array:
    if all_finite(peak):
        return x - peak
    with np.errstate(invalid="ignore"):
        return np.where(x == np.inf, 0, x - peak)


def _same(g: Array, *_: Array) -> Array:
    return g


def _flat(*_: Array) -> None:
    return None


def _promoted(x: Array, out: Array) -> Array:
    """Return a constant operand as the ufunc saw it: in its own dtype it may wrap or round."""
    return x if type(x) in NUMBERS else cast(x, out.dtype)


def as_wide_as(x: Array, out: Array) -> Array:
    """As ``_promoted``, but a Python number takes the dtype too, for a function of it alone."""
    return out.dtype.type(x) if type(x) in NUMBERS else cast(x, out.dtype)


def _power_base(g: Array, out: Array, x: Array, y: Array) -> Array:
    y = _promoted(y, g)
    return times(g, times(x ** (y - 1), y))


def _power_exponent(g: Array, out: Array, x: Array, y: Array) -> Array:
    return times(g, times(out, np.log(as_wide_as(x, out))))


def _over_radius_squared(side: Array, out: Array, x: Array, y: Array) -> Array:
    x, y = _promoted(x, out), _promoted(y, out)
    return over(_promoted(side, out), x * x + y * y)


def _share(g: Array, wins: Array, ties: Array) -> Array:
    return where(wins, g, where(ties, g * 0.5, 0))


def _share_unless_nan(g: Array, wins: Array, x: Array, other: Array) -> Array:
    return _share(g, wins | ((other != other) & (x == x)), x == other)


def _absolute(g: Array, out: Array, x: Array) -> Array:
    return times(g, over(np.conjugate(x), out) if x.dtype.kind == "c" else np.sign(x))


def _sign(g: Array, out: Array, x: Array) -> Array | None:
    if x.dtype.kind != "c":
        return None
    return over(g - np.conjugate(g * out * out), 2 * np.abs(x))


UFUNCS: dict[np.ufunc, Elementwise] = {}
"""Each NumPy ufunc that has a row below."""

ALL, REAL, WHOLE = "fiub", "fiu", "iub"
LN2, LN10, DEGREE = math.log(2), math.log(10), math.pi / 180
# C's integer division may trap on these divisors, and it rounds towards zero.
_TRAPS, _ROUNDED_UP = "({1} == 0) | ({1} == -1)", "({0} % {1} != 0) & (({0} ^ {1}) < 0)"
row = functools.partial(Elementwise, is_symmetric=True)

where = Where()
copy = Copy()
stop_gradient = Copy(differentiable=False)

# fmt: off
chain = row(_chain, "({0} == 0) | ({1} == 0) ? 0 : {0} * {1}",
            lambda g, out, x, y: times(g, y), lambda g, out, x, y: times(g, x), like=np.multiply)

add = row(np.add, "{0} + {1}", _same, _same, kinds=REAL)
subtract = row(np.subtract, "{0} - {1}", _same, lambda g, out, x, y: -g, kinds=REAL)
multiply = row(np.multiply, "{0} * {1}", *chain.rules, kinds=ALL)
divide = row(np.divide, "{0} / {1}",
             lambda g, out, x, y: over(g, _promoted(y, g)),
             lambda g, out, x, y: times(g, -out / y))
power = row(np.power, "pow({0}, {1})", _power_base, _power_exponent)
row(np.remainder, f"{_TRAPS} ? 0 : {{0}} % {{1}} + ({_ROUNDED_UP} ? {{1}} : 0)",
    _same, lambda g, out, x, y: times(g, -(x // y)), kinds="i")
row(np.fmod, "fmod({0}, {1})", _same, lambda g, out, x, y: times(g, np.rint((out - x) / y)))
negative = row(np.negative, "-{0}", lambda g, out, x: -g, kinds=REAL)
row(np.positive, "{0}", _same, kinds=REAL)
row(np.absolute, "fabs({0})", _absolute)
row(np.fabs, "fabs({0})", _absolute)
row(np.sign, "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}", _sign,
    kinds="fi", is_symmetric=False)
row(np.copysign, "copysign({0}, {1})",
    lambda g, out, x, y: times(g, np.sign(_promoted(x, out) * np.sign(out))), _flat)
row(np.heaviside, "{0} > 0 ? 1 : {0} < 0 ? 0 : {0} == 0 ? {1} : {0}",
    _flat, lambda g, out, x, y: where(x == 0, g, 0))
row(np.nextafter, None, _same, _flat)
row(np.ldexp, None, lambda g, out, x, n: np.ldexp(g, n), _flat)
row(np.conjugate, "{0}", lambda g, out, x: np.conjugate(g), kinds=REAL)
real = row(np.real, "{0}", _same, like=np.absolute)
imag = row(np.imag, None, lambda g, out, x: g * -1j, like=np.absolute)

square = row(np.square, "{0} * {0}", lambda g, out, x: times(g, 2 * x), kinds=REAL)
sqrt = row(np.sqrt, "sqrt({0})", lambda g, out, x: times(g, 0.5 / out))
row(np.cbrt, "cbrt({0})", lambda g, out, x: over(g, 3 * out * out))
row(np.reciprocal, "1 / {0}", lambda g, out, x: times(g, -out * out))
row(np.hypot, "hypot({0}, {1})",
    lambda g, out, x, y: times(g, over(x, out)), lambda g, out, x, y: times(g, over(y, out)))

row(np.exp, "exp({0})", lambda g, out, x: times(g, out))
row(np.exp2, "exp2({0})", lambda g, out, x: times(g, out * LN2))
row(np.expm1, "expm1({0})", lambda g, out, x: times(g, np.exp(x)))
row(np.log, "log({0})", lambda g, out, x: over(g, x))
row(np.log2, "log2({0})", lambda g, out, x: over(g, x * LN2))
row(np.log10, "log10({0})", lambda g, out, x: over(g, x * LN10))
row(np.log1p, "log1p({0})", lambda g, out, x: over(g, 1 + x))
row(np.logaddexp, "({0} > {1} ? {0} : {1}) + log1p(exp({0} == {1} ? 0 : -fabs({0} - {1})))",
    lambda g, out, x, y: times(g, sigmoid(x - y)), lambda g, out, x, y: times(g, sigmoid(y - x)))
row(np.logaddexp2,
    "({0} > {1} ? {0} : {1}) + log1p(exp2({0} == {1} ? 0 : -fabs({0} - {1}))) / " + str(LN2),
    lambda g, out, x, y: times(g, sigmoid((x - y) * LN2)),
    lambda g, out, x, y: times(g, sigmoid((y - x) * LN2)))

row(np.deg2rad, f"{{0}} * {DEGREE}", lambda g, out, x: g * DEGREE)
row(np.radians, f"{{0}} * {DEGREE}", lambda g, out, x: g * DEGREE)
row(np.rad2deg, f"{{0}} * {1 / DEGREE}", lambda g, out, x: g / DEGREE)
row(np.degrees, f"{{0}} * {1 / DEGREE}", lambda g, out, x: g / DEGREE)
row(np.sin, "sin({0})", lambda g, out, x: times(g, np.cos(x)))
row(np.cos, "cos({0})", lambda g, out, x: times(g, -np.sin(x)))
row(np.tan, "tan({0})", lambda g, out, x: times(g, 1 + out * out))
row(np.arcsin, "asin({0})", lambda g, out, x: over(g, np.sqrt((1 - x) * (1 + x))))
row(np.arccos, "acos({0})", lambda g, out, x: over(g, -np.sqrt((1 - x) * (1 + x))))
row(np.arctan, "atan({0})", lambda g, out, x: over(g, 1 + x * x))
row(np.arctan2, "atan2({0}, {1})",
    lambda g, out, y, x: times(g, _over_radius_squared(x, out, x, y)),
    lambda g, out, y, x: times(g, -_over_radius_squared(y, out, x, y)))
row(np.sinh, "sinh({0})", lambda g, out, x: times(g, np.cosh(x)))
row(np.cosh, "cosh({0})", lambda g, out, x: times(g, np.sinh(x)))
row(np.tanh, "tanh({0})", lambda g, out, x: times(g, 1 - out * out))
row(np.arcsinh, "asinh({0})", lambda g, out, x: over(g, np.sqrt(x * x + 1)))
row(np.arccosh, "acosh({0})", lambda g, out, x: over(g, np.sqrt(x - 1) * np.sqrt(x + 1)))
row(np.arctanh, "atanh({0})", lambda g, out, x: over(g, (1 - x) * (1 + x)))

maximum = row(np.maximum, "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
              lambda g, out, x, y: _share(g, x > y, x == y),
              lambda g, out, x, y: _share(g, y > x, x == y), kinds=ALL)
minimum = row(np.minimum, "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
              lambda g, out, x, y: _share(g, x < y, x == y),
              lambda g, out, x, y: _share(g, y < x, x == y), kinds=ALL)
row(np.fmax, "({0} > {1}) | ({1} != {1}) ? {0} : {1}",
    lambda g, out, x, y: _share_unless_nan(g, x > y, x, y),
    lambda g, out, x, y: _share_unless_nan(g, y > x, y, x), kinds=ALL)
row(np.fmin, "({0} < {1}) | ({1} != {1}) ? {0} : {1}",
    lambda g, out, x, y: _share_unless_nan(g, x < y, x, y),
    lambda g, out, x, y: _share_unless_nan(g, y < x, y, x), kinds=ALL)

relu = row(_relu, "{0} <= 0 ? 0 : {0}", lambda g, out, x: chain(g, out > 0),
           kinds=REAL, like=np.positive)
sigmoid: Elementwise = row(_sigmoid, "({0} >= 0 ? 1 : exp(-fabs({0}))) / (1 + exp(-fabs({0})))",
                           lambda g, out, x: times(g, out * (1 - out)), like=np.exp)
sigmoid.shows_logits = True
# x - peak, for a softmax: it does not depend on the peak, and infinite entries share its mass.
shift = row(_shift, "{0} == INFINITY ? 0 : {0} - {1}", _same, _flat, like=np.subtract)

# These are piecewise constant, so their results are not tracked.
row(np.floor, "floor({0})")
row(np.ceil, "ceil({0})")
row(np.trunc, "trunc({0})")
row(np.rint, "rint({0})")
row(np.spacing, None)
row(np.floor_divide, f"{_TRAPS} ? {{0}} * {{1}} : {{0}} / {{1}} - ({_ROUNDED_UP})", kinds="i")
row(np.equal, "{0} == {1}", kinds=ALL)
row(np.not_equal, "{0} != {1}", kinds=ALL)
row(np.less, "{0} < {1}", kinds=ALL)
row(np.less_equal, "{0} <= {1}", kinds=ALL)
row(np.greater, "{0} > {1}", kinds=ALL)
row(np.greater_equal, "{0} >= {1}", kinds=ALL)
row(np.isnan, "{0} != {0}", kinds=ALL)
row(np.isinf, "fabs({0}) == INFINITY")
row(np.isfinite, "fabs({0}) < INFINITY")
row(np.signbit, None)
row(np.logical_and, "({0} != 0) & ({1} != 0)", kinds=ALL)
row(np.logical_or, "({0} != 0) | ({1} != 0)", kinds=ALL)
row(np.logical_xor, "({0} != 0) ^ ({1} != 0)", kinds=ALL)
row(np.logical_not, "{0} == 0", kinds=ALL)
row(np.bitwise_and, "{0} & {1}", kinds=WHOLE)
row(np.bitwise_or, "{0} | {1}", kinds=WHOLE)
row(np.bitwise_xor, "{0} ^ {1}", kinds=WHOLE)
row(np.invert, "!{0}", kinds="b")
row(np.left_shift, None)
row(np.right_shift, None)
# fmt: on

"""C for what the CPU leaves to NumPy. A GPU has no NumPy to fall back on."""

import functools
import math
from string import Template

import numpy as np

from flux.compiler.graph import Graph, Node, name_of
from flux.compiler.kernels import C_TYPES, Kernel, Operand, has_kernel, literal
from flux.compiler.passes.rewrite import rewrite, with_args
from flux.compiler.program import Launch, LibraryCall
from flux.compiler.statements import Kind, Statement
from flux.core.primitive import DType, Parametrised, Typed
from flux.ops.checks import CheckIndex
from flux.ops.elementwise import Cast, Pointwise
from flux.ops.gathering import ScatterAdd, ScatterExtreme, ScatterProd
from flux.ops.reductions import Prod, Reduce
from flux.ops.rows import Claim, SetRows

Scatter = ScatterAdd | ScatterExtreme | ScatterProd
_BOOL, _I32, _I64 = map(np.dtype, (bool, np.int32, np.int64))

_MOD = "fmod({0}, {1})"
_SIGNS_DIFFER = f"({_MOD} != 0) & (({{1}} < 0) != ({_MOD} < 0))"
_QUOTIENT = f"(({{0}} - {_MOD}) / {{1}} - ({_SIGNS_DIFFER} ? 1 : 0))"
_IN_RANGE = "(u64){1} < 8 * sizeof(($T)0)"
_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}

# By name, and by the kinds of first operand for which the code is right. $T is the result's type,
# and $U an unsigned one that is as wide: C lets a compiler assume that signed sums never wrap.
# fmt: off
_CODES: dict[str, dict[str, str]] = {
    "add": {"i": "($U){0} + ($U){1}", "b": "{0} | {1}"},
    "subtract": {"i": "($U){0} - ($U){1}"},
    "multiply": {"iu": "($U){0} * ($U){1}"},
    "square": {"iu": "($U){0} * ($U){0}"},
    "negative": {"i": "0 - ($U){0}"},
    "absolute": {"i": "{0} < 0 ? 0 - ($U){0} : ($U){0}", "ub": "{0}"},
    "real": {"b": "{0}"},
    "imag": {"fiub": "0"},
    "sign": {"u": "{0} != 0"},
    "power": {"iu": "whole_power({0}, {1})"},
    "reciprocal": {"i": "({0} == 1) | ({0} == -1) ? {0} : 0", "u": "{0} == 1"},
    "remainder": {
        "f": f"{_MOD} == 0 ? copysign(($T)0, {{1}}) : {_MOD} + ({_SIGNS_DIFFER} ? {{1}} : 0)",
        "u": "{1} ? {0} % {1} : 0",
    },
    "floor_divide": {
        "f": f"{{1}} == 0 ? {{0}} / {{1}} : {_QUOTIENT} == 0 ? copysign(($T)0, {{0}} / {{1}}) "
             f": floor({_QUOTIENT}) + ({_QUOTIENT} - floor({_QUOTIENT}) > 0.5f ? 1 : 0)",
        "u": "{1} ? {0} / {1} : 0",
    },
    "fmod": {"i": "({1} == 0) | ({1} == -1) ? 0 : {0} % {1}", "u": "{1} ? {0} % {1} : 0"},
    **{name: {"iub": "{0}"} for name in ("floor", "ceil", "trunc")},
    "isinf": {"iub": "0"},
    "isfinite": {"iub": "1"},
    "checkfinite": {"iub": "1"},
    "invert": {"iu": "~{0}"},
    "left_shift": {"iu": f"{_IN_RANGE} ? ($U){{0}} << {{1}} : 0"},
    "right_shift": {"iu": f"{_IN_RANGE} ? {{0}} >> {{1}} : {{0}} < 0 ? -1 : 0"},
    "signbit": {"f": "signbit({0})"},
    "nextafter": {"f": "nextafter({0}, {1})"},
    "spacing": {"f": "nextafter({0}, ($T)({0} < 0 ? -INFINITY : INFINITY)) - {0}"},
    "ldexp": {"f": "ldexp({0}, (i32)({1} < -9999 ? -9999 : {1} > 9999 ? 9999 : {1}))"},
    "exponent": {"f": "({0} != 0) & (fabs({0}) < INFINITY) ? ilogb({0}) + 1 : 0"},
    "erf": {"f": "erf({0})"},
    "erfc": {"f": "erfc({0})"},
    "ndtr": {"f": f"erfc({{0}} * ($T){-math.sqrt(0.5)}) / 2"},
    "gamma": {"f": "tgamma({0})"},
    "gammaln": {"f": "lgamma({0})"},
    "logit": {"f": "log({0} / (1 - {0}))"},
    "log_expit": {"f": "({0} < 0 ? {0} : 0) - log1p(exp(-fabs({0})))"},
    "xlogy": {"f": "({0} == 0) & ({1} == {1}) ? 0 : {0} * log({1})"},
    "xlog1py": {"f": "({0} == 0) & ({1} == {1}) ? 0 : {0} * log1p({1})"},
}
# fmt: on


class Spelt(Pointwise, Parametrised):
    """An elementwise operation that exists only as C, for one signature."""

    name: str
    dtypes: tuple[DType, ...]
    code: str
    fails: str = ""
    differentiable = False
    takes_halves = True

    @property
    def is_check(self) -> bool:  # type: ignore[override]
        return bool(self.fails)

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return self.dtypes

    def failure(self) -> str:
        return self.fails


def spelt_out(graph: Graph) -> Graph:
    return rewrite(graph, _with_kernel)


def is_extra_op(node: Node) -> bool:
    is_scatter = isinstance(node.primitive, Scatter | SetRows) and node.dtype in C_TYPES
    return is_scatter or _spelling(node) is not None


def _with_kernel(node: Node, args: tuple[Node, ...]) -> Node:
    if isinstance(node.primitive, Scatter) and node.dtype.itemsize < 4:  # no atomic is so narrow
        rows, *indices = args
        wide = Node.of(node.primitive, Node.of(Cast(_I32), rows), *indices)
        if not isinstance(node.primitive, ScatterExtreme):
            return Node.of(Cast(node.dtype), wide)
        start = node.primitive.extreme(()).start  # which a row that gets nothing keeps
        code = f"{{0}} == (i32){literal(start(_I32))} ? {int(start(node.dtype))} : {{0}}"
        return Node.of(Spelt("narrowed", (_I32, node.dtype), code), wide)
    spelling = _spelling(node)
    if spelling is None:
        return with_args(node, args)
    return Node(spelling, args, node.shape, node.dtype, node.weak)


def _spelling(node: Node) -> Spelt | None:
    primitive = node.primitive
    if not isinstance(primitive, Pointwise):
        return None
    dtypes = primitive.signature(*node.args)
    if has_kernel(node) and dtypes[-1].kind not in "iu":
        return None
    if any(dtype not in C_TYPES for dtype in (*dtypes, *(arg.dtype for arg in node.args))):
        return None
    return _spell(primitive, name_of(node), dtypes, tuple(arg.weak for arg in node.args))


@functools.lru_cache(maxsize=4096)
def _spell(
    primitive: Pointwise, name: str, dtypes: tuple[DType, ...], weak: tuple[bool, ...]
) -> Spelt | None:
    *operands, result = dtypes
    kind = operands[0].kind
    narrowed = [i for i, d in enumerate(operands) if weak[i] and d.kind in "iu" and d != _I64]
    widened = tuple(_I64 if i in narrowed else dtype for i, dtype in enumerate(dtypes))
    if name in _COMPARISONS and kind in "iu":
        return Spelt(name, widened, _compared(primitive, widened))
    if isinstance(primitive, CheckIndex) and kind == "u":
        fails = f"({{0}} >= {primitive.size})"
        return Spelt(name, dtypes, f"{fails} ? 0 : {{0}}", fails)
    if isinstance(primitive, Cast) and kind == "f" and result.kind in "iu":
        return Spelt(name, dtypes, _truncated(result))

    own = next((code for kinds, code in _CODES.get(name, {}).items() if kind in kinds), None)
    code = own or primitive.expression(dtypes)
    if code is None or not (own or narrowed):
        return None
    unsigned = "u64" if result.itemsize == 8 else "u32"
    code = Template(code).substitute(T=C_TYPES[result], U=unsigned)
    places = [f"{{{i}}}" for i in range(len(operands))]
    # These are the cases in which NumPy raises.
    failures = ["({1} < 0)"] * (name == "power" and kind == "i")
    for i in narrowed:
        narrow = places[i] = f"(({C_TYPES[operands[i]]}){{{i}}})"
        failures.append(f"({{{i}}} < 0)" if operands[i] == np.uint64 else f"({narrow} != {{{i}}})")
    return Spelt(name, widened, code.format(*places), " | ".join(failures))


def _compared(comparison: Pointwise, dtypes: tuple[DType, ...]) -> str:
    """Compare integers by value, where C would make a negative one unsigned."""
    code = comparison.expression((_I64, _I64, _BOOL))
    assert code is not None
    if {dtype.kind for dtype in dtypes[:2]} != {"i", "u"}:
        return code
    signed, if_negative = ("{0}", (0, 1)) if dtypes[0].kind == "i" else ("{1}", (1, 0))
    return f"{signed} < 0 ? {code.format(*if_negative)} : {code.format('(u64){0}', '(u64){1}')}"


def _truncated(dtype: DType) -> str:
    """Convert a float as x86 does, where C leaves NaN and huge numbers undefined."""
    bits = 64 if dtype.itemsize == 8 or dtype == np.uint32 else 32
    lowest = f"(i{bits}){literal(-(2 ** (bits - 1)))}"
    signed = f"(fabs({{0}}) < {2 ** (bits - 1)}.0f ? (i{bits}){{0}} : {lowest})"
    if dtype != np.uint64:
        return signed
    return f"({{0}} > 0) & ({{0}} < {2**64}.0f) ? (u64){{0}} : (u64){signed}"


def claim_kernels(launch: Launch) -> list[Launch] | None:
    """Threads store a claim's numbers in any order, so a second kernel finds the greatest."""
    if not (launch.node and isinstance(launch.node.primitive, Claim)):
        return None
    *rest, store = launch.kernel.body
    update = store._replace(kind=Kind.UPDATE, code=f"so_far > {store.code} ? so_far : {store.code}")
    kernels = launch.kernel._replace(target=None), launch.kernel._replace(body=(*rest, update))
    return [launch._replace(kernel=kernel) for kernel in kernels]


def scatter_kernels(call: LibraryCall) -> list[Launch] | None:
    """Return, for a scatter that is not a sum, a fill and then atomic updates."""
    primitive = call.node and call.node.primitive
    if not isinstance(primitive, ScatterExtreme | ScatterProd) or call.refs[0].dtype not in C_TYPES:
        return None
    rows, index, result = call.refs
    fold: Reduce = primitive.extreme(()) if isinstance(primitive, ScatterExtreme) else Prod(())
    assert fold.combine.code is not None
    dtype, shape, (row_stride, *strides) = rows.dtype, rows.layout.shape, result.layout.strides

    start = Statement(Kind.STORE, "a0[o0]", literal(fold.start(dtype)), operand=0)
    filled = Operand(dtype, result.layout.strides)
    fill = Kernel(result.layout.shape, (filled,), (), (start,), stores=frozenset({0}))
    launches = [Launch(f"start of {call.name}", fill.with_merged_axes(), (result,), call.node)]
    if 0 in shape:
        return launches
    operands = (
        Operand(dtype, rows.layout.strides),
        Operand(index.dtype, index.layout.strides + (0,) * len(strides)),
        Operand(dtype, (0, *strides)),
    )
    element, update = f"a2[o2 + v1 * {row_stride}]", fold.combine.code.format("so_far", "v0")
    body = (
        Statement(Kind.LOAD, "v0", "a0[o0]", C_TYPES[dtype], operand=0),
        Statement(Kind.LOAD, "v1", "a1[o1]", C_TYPES[index.dtype], operand=1),
        Statement(Kind.UPDATE, element, update, reads=("v1", "v0"), operand=2),
    )
    into = frozenset({2})
    kernel = Kernel(shape, operands, (), body, 2, stores=into, tables=into).with_merged_axes()
    return [*launches, Launch(call.name, kernel, call.refs, call.node)]

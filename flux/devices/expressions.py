"""C for the elementwise cases that the CPU leaves to NumPy, and a GPU has to do itself."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flux.compiler.graph import Node
from flux.ops.checks import INDEX
from flux.ops.elementwise import Cast, Pointwise, cast
from flux.ops.primitive import DType, Parametrised, Typed
from flux.tree.leaves import Array

_REST = "fmod({0}, {1})"
_WRAPS = f"({_REST} != 0) & (({_REST} < 0) != ({{1}} < 0))"
_TRUNCATED = f"rint(({{0}} - {_REST}) / {{1}})"
_FITS = "(u64){1} < 8 * sizeof({0})"

_EXPRESSIONS = {
    ("add", "b"): "{0} | {1}",
    ("absolute", "i"): "{0} < 0 ? -{0} : {0}",
    ("sign", "u"): "{0} != 0",
    ("signbit", "f"): "signbit({0})",
    ("invert", "iu"): "~{0}",
    ("left_shift", "iu"): f"{_FITS} ? (u64){{0}} << {{1}} : 0",
    ("right_shift", "iu"): f"{_FITS} ? {{0}} >> {{1}} : -({{0}} < 0)",
    ("remainder", "f"): f"{_REST} + ({_WRAPS} ? {{1}} : 0)",
    ("remainder", "u"): "{1} == 0 ? 0 : {0} % {1}",
    ("fmod", "iu"): "({1} == 0) | (({1} < 0) & ({1} == -1)) ? 0 : {0} % {1}",
    (
        "floor_divide",
        "f",
    ): f"{{1}} == 0 ? {{0}} / {{1}} : {_TRUNCATED} - ({_WRAPS})",
    ("floor_divide", "u"): "{1} == 0 ? 0 : {0} / {1}",
    ("isfinite", "iub"): "1",
    ("isinf", "iub"): "0",
    ("imag", "fiub"): "0",
    **{(name, "ub"): "{0}" for name in ("absolute", "real")},
    **{(name, "iub"): "{0}" for name in ("floor", "ceil", "trunc")},
}
"""By the primitive's name and the kinds of its operands."""

_TO_INTEGER = "fabs({0}) < 9223372036854775808.0f ? (i64){0} : -9223372036854775807LL - 1"
"""What has no integer becomes the least one, as it does on x86."""


class Spelt(Pointwise, Parametrised):
    """Another primitive, with this C."""

    original: Pointwise
    code: str

    @property
    def name(self) -> str:
        return getattr(self.original, "name", "cast")

    def value(self, *args: Array) -> Array:
        return self.original.value(*args)

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return self.original.signature(*args)

    def expression(self, dtypes: tuple[DType, ...]) -> str:
        return self.code


class Narrow(Parametrised):
    """A Python integer in a dtype that must hold it. With no kernel, it is left to the host."""

    dtype: DType

    def value(self, number: int) -> Array:
        return np.array(number, self.dtype)

    def infer(self, *args: Typed) -> tuple[tuple[()], DType]:
        return (), self.dtype


def with_expression(node: Node) -> Callable[..., Array] | None:
    """Return what to call, with the primitive and its operands, to get a node with a kernel."""
    primitive: Any = node.primitive
    *dtypes, _ = primitive.signature(*node.args)
    pairs = zip(node.args, dtypes, strict=True)
    narrows = [arg.weak and dtype.kind in "iu" and dtype != INDEX for arg, dtype in pairs]
    if any(narrows):
        if node.dtype.kind == "b" and dtypes[0] != np.uint64:  # a comparison takes any integer
            return lambda _, *args: primitive(*(cast(arg, INDEX) for arg in args))
        return lambda _, *args: primitive(
            *(Narrow(d)(a) if n else a for a, d, n in zip(args, dtypes, narrows, strict=True))
        )
    code = _code(primitive, dtypes)
    return None if code is None else lambda _, *args: Spelt(primitive, code)(*args)


def _code(primitive: Pointwise, dtypes: list[DType]) -> str | None:
    if isinstance(primitive, Spelt) or len(set(dtypes)) > 1:
        return None
    if isinstance(primitive, Cast):
        return _TO_INTEGER if dtypes[0].kind == "f" and primitive.dtype.kind in "iu" else None
    name, kind = getattr(primitive, "name", None), dtypes[0].kind
    rows = _EXPRESSIONS.items()
    return next((code for (of, kinds), code in rows if of == name and kind in kinds), None)

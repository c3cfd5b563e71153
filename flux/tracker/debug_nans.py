"""Finding the operation that first makes a NaN."""

import functools
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from flux.core.box import is_traced
from flux.core.primitive import Operands, Primitive, Tangents
from flux.dtypes import kind_of
from flux.errors import NonFiniteError
from flux.ops.elementwise import Pointwise
from flux.tracker.nodes import Node
from flux.tree.leaves import Array

_infinities: ContextVar[list[str] | None] = ContextVar("infinities", default=None)
"""Within ``debug_nans``: the derivatives of the present backward pass that became infinite."""

debugging = _infinities.get


@contextmanager
def debug_nans() -> Iterator[None]:
    """Within this block, the first operation that makes a NaN raises, and names its source line.

    That holds for derivatives too, and for a branch of ``np.where`` that is not taken. A NaN that
    was already in the data passes. Everything runs eagerly, and slowly.
    """

    def on_invalid(*_: Any) -> None:
        raise NonFiniteError(f"NumPy made a NaN at {_source_line()}")

    token = _infinities.set([])
    try:
        with np.errstate(invalid="call", call=on_invalid):
            yield
    finally:
        _infinities.reset(token)


@dataclass(eq=False)
class Witness(Primitive):
    """Stands on a tape for a primitive, watches its results, and knows who called it."""

    primitive: Primitive
    line: str

    @staticmethod
    def of(primitive: Primitive) -> "Witness":
        return Witness(primitive, _source_line())

    @property
    def name(self) -> str:
        return getattr(self.primitive, "name", None) or type(self.primitive).__name__.lower()

    def __call__(self, *args: Array) -> Array:
        with np.errstate(invalid="ignore"):
            out = self.primitive(*args)
        self.check(out, args)
        return out

    def check(self, out: Array, args: Operands) -> None:
        if kind_of(out.dtype) not in "fc" or not _holds(np.isnan, out):
            return
        if isinstance(self.primitive, Pointwise):  # a NaN elsewhere in the data is no excuse
            is_new = functools.reduce(np.logical_and, (a == a for a in args), np.isnan(out))
            is_made = _holds(np.any, is_new)
        else:
            is_made = not any(_holds(np.isnan, arg) for arg in args)
        if is_made:
            raise NonFiniteError(f"{self.name} made a NaN at {self.line}")

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        share: Any = self.primitive.vjp(i, g, out, args)
        infinities = debugging()
        if infinities is None or share is None or any(_holds(np.isnan, x) for x in (out, *args)):
            return share
        values, where = getattr(share, "values", share), f"{self.name} at {self.line}"
        if _holds(np.isnan, g):
            raise _on_the_way_back(f"adding up the gradients for the result of {where}")
        if _holds(np.isnan, values):
            raise _on_the_way_back(f"the derivative of {where}")
        if _holds(np.isinf, values) and not _holds(np.isinf, g):
            infinities.append(where)
        return share

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array | None:
        t, given = self.primitive.jvp(tangents, out, args), (out, *args, *tangents.values())
        is_nan = t is not None and t is not NotImplemented and _holds(np.isnan, t)
        if is_nan and not any(_holds(np.isnan, x) for x in given):
            raise NonFiniteError(f"The derivative of {self.name} made a NaN at {self.line}")
        return t


def rule_of(node: Node) -> Any:
    """Return the primitive of ``node``, seen through a witness."""
    return node.primitive.primitive if isinstance(node.primitive, Witness) else node.primitive


def check_sources(grads: Any) -> None:
    """End a backward pass, whose last sums no ``Witness`` has seen."""
    infinities = debugging()
    if infinities and any(_holds(np.isnan, g) for g in grads):
        raise _on_the_way_back("adding up the gradients for an argument")
    if infinities:
        infinities.clear()


def _on_the_way_back(what: str) -> NonFiniteError:
    infinities = debugging() or []
    causes = (f"\nBefore it came an infinite derivative, of {where}" for where in infinities[:2])
    return NonFiniteError(f"On the way back, a NaN was made by {what}{''.join(causes)}")


def _holds(test: Any, x: Array) -> bool:
    while is_traced(x):
        if x.trace_.is_lazy:  # the body of a scan is watched when its laps run
            return False
        x = x.unwrapped()
    return bool(test(x).any())


def _source_line() -> str:
    """Return the place and text of the innermost line that is neither flux's nor NumPy's."""
    frame = sys._getframe()
    while frame.f_back and is_library(frame):
        frame = frame.f_back
    file, number = frame.f_code.co_filename, frame.f_lineno
    return f'"{file}", line {number}\n    {linecache.getline(file, number).strip()}'.rstrip()


def is_library(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("flux", "numpy", "contextlib")

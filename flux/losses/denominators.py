"""How the denominator of a weighted mean travels with it, out of the user's loss.

Means of batches combine into that of one large batch only if each counts by its denominator. So
while training or validation calls a loss, a weighted mean is a box that remembers it. Adding and
scaling keep track of each mean's part in the result. Anything else gives a plain number.
"""

import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from flux.core.box import Box
from flux.core.operands import NUMBERS
from flux.core.primitive import Operands, Primitive
from flux.core.trace import Trace
from flux.dtypes import kind_of
from flux.numpy_api.surface import NumpySurface
from flux.ops.elementwise import Cast, Copy, add, cast, divide, multiply, negative, subtract
from flux.ops.reductions import Sum
from flux.ops.shapes import Assembly, View
from flux.tracker.tape import new_level
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Array

weighing: ContextVar["Weighing | None"] = ContextVar("weighing", default=None)
"""That of the call of a loss in progress."""


class Term(NamedTuple):
    """What one weighted mean adds to a figure."""

    part: Array
    denominator: Array


class Weighed(NamedTuple):
    """What a loss returned, if it took weighted means."""

    result: Any
    terms: dict[str, list[Term]]
    """Of ``"loss"``, and of the entries beside it. The rest of each counts by the batch's rows."""
    has_rest: bool
    """Whether anything but constants may have been added to the terms."""


class WeightedMean(NumpySurface):
    """A sum of scaled means. Its ``node`` has the part of each, by the mean's number."""

    __slots__ = ()


class Weighing(Trace):
    """One call of a loss, under ``tape`` if its gradient is being taken."""

    denominators: tuple[Array, ...] = ()
    has_rest = False

    def __init__(self, tape: Any = None, divides: bool = True) -> None:
        """Unless it ``divides``, a weighted mean takes the number of its terms for their weight."""
        self.level, self.open, self._tape, self.divides = new_level(), True, tape, divides

    def __enter__(self) -> Self:
        self._token = weighing.set(self)
        return self

    def __exit__(self, *_: Any) -> None:
        weighing.reset(self._token)
        if self.denominators:  # or else it has no boxes
            self.close()

    def reaches(self, x: Array) -> bool:
        """Tell whether ``x`` is outside any inner transformation, which would not know its box."""
        if not isinstance(x, Box):
            return True
        return x.trace_.level <= self.level and x.scope() in (None, self._tape)

    def carry(self, mean: Array, denominator: Array) -> Array:
        self.denominators += (denominator,)
        return WeightedMean(mean, {len(self.denominators) - 1: mean}, self)

    def apply(self, primitive: Primitive, args: Operands) -> Array:
        if not self.open:
            return super().apply(primitive, args)
        if higher := self.outranked_by(args):
            return higher.apply(primitive, args)
        own = [i for i, arg in enumerate(args) if self._owns(arg)]
        others = list(map(self._plain, args))
        out = primitive(*others)
        if not is_linear(primitive, own) or kind_of(out.dtype) != "f":
            return out
        if primitive is not multiply and primitive is not divide:
            self.has_rest |= sum(type(arg) not in NUMBERS for arg in args) > len(own)
            others = [0 if type(x) in NUMBERS else np.zeros(x.shape, x.dtype) for x in others]
        parts: dict[int, Array] = {}
        for i in own:
            for k, old in args[i].node.items():
                new = primitive(*others[:i], old, *others[i + 1 :])
                parts[k] = parts[k] + new if k in parts else new
        return WeightedMean(out, parts, self)

    def weighed(self, result: Any) -> Any:
        """Return what the loss returned, as ``Weighed`` if that holds any of these boxes."""
        if not self.denominators:
            return result
        loss, *extras = result if isinstance(result, tuple) and result else (result,)
        figures = {name: x for e in extras if isinstance(e, Mapping) for name, x in e.items()}
        terms = {
            name: [Term(part, self.denominators[k]) for k, part in sorted(x.node.items())]
            for name, x in (figures | {"loss": loss}).items()
            if self._owns(x)
        }
        result = map_leaves(self._plain, result)
        return Weighed(result, terms, self.has_rest) if terms else result

    def _owns(self, x: Any) -> bool:
        return isinstance(x, Box) and x.trace_ is self

    def _plain(self, x: Any) -> Any:
        return x.inner if self._owns(x) else x


def weighed_call(loss: Callable[..., Any], *args: Any) -> Any:
    with Weighing() as call:
        return call.weighed(loss(*args))


def is_linear(primitive: Any, operands: list[int]) -> bool:
    """Tell whether ``primitive`` only scales, adds up or moves the operands at these positions."""
    if primitive is multiply or primitive is divide:
        return operands == [0] or (primitive is multiply and operands == [1])
    is_sum = primitive in (add, subtract, negative) or isinstance(primitive, Sum)
    return is_sum or isinstance(primitive, View | Assembly | Cast | Copy)


def mean_of_products(products: Array, weights: Array, dtype: Any) -> Array:
    """Return the mean of values, given their ``products`` with ``weights``, or 0 if none counts.

    ``weights`` has the leading axes, and each of them is shared evenly by the rest.
    """
    call = weighing.get()
    call = call if call is not None and call.reaches(products) else None
    if call is not None and not call.divides:
        return cast(np.mean(products), dtype)
    denominator, shared_by = np.sum(weights), math.prod(products.shape[weights.ndim :]) or 1
    mean = cast(np.sum(products) / (np.where(denominator > 0, denominator, 1) * shared_by), dtype)
    return mean if call is None else call.carry(mean, denominator)

"""Running totals along an axis, and the linear recurrence that is their derivative."""

import numpy as np

from flux.core.primitive import EVERYTHING, NOTHING, DType, Operands, Stackable, Tangents, Typed
from flux.dtypes import wide_dtype
from flux.ops.elementwise import Elementwise, add, chain, times
from flux.tree.leaves import Array, Shape


def span(x: Array, axis: int, start: int | None, stop: int | None = None) -> Array:
    """``x[start:stop]`` along ``axis``."""
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, stop),)]


class Accumulate(Stackable):
    """``out[i] = combine(out[i - 1], x[i])`` along a negative ``axis``, keeping the dtype."""

    combine: Elementwise
    axis: int

    def value(self, x: Array) -> Array:
        totals = self.combine.like.accumulate(x, self.axis, wide_dtype(x.dtype))
        return totals.astype(x.dtype, copy=False)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        axis = self.axis
        if g.shape[axis] < 2:
            return g
        if self.combine is add:
            return np.flip(self(np.flip(g, axis)), axis)
        # The chain rule through every step. Nothing is divided, so a product is right at zeros.
        results, operands = span(out, axis, 1), (span(out, axis, 0, -1), span(args[0], axis, 1))

        def share(operand: int, g: Array) -> Array:
            found = self.combine.vjp(operand, g, results, operands)
            return np.zeros_like(g) if found is None else found

        totals = Recurrence(axis, backwards=True)(share(0, np.ones_like(results)), g)
        return np.concatenate([span(totals, axis, 0, 1), share(1, span(totals, axis, 1))], axis)

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array:
        return self(tangents[0]) if self.combine is add else NotImplemented

    def reads(self, i: int) -> int:
        return NOTHING if self.combine is add else EVERYTHING


class Recurrence(Stackable):
    """``out[i + 1] = links[i] * out[i] + terms[i + 1]`` along a negative ``axis``.

    There is one link fewer than there are terms. Run ``backwards``, it is its own adjoint.
    """

    axis: int
    backwards: bool

    def value(self, links: Array, terms: Array) -> Array:
        out = np.array(terms, order="C")
        step = -1 if self.backwards else 1
        _propagate(*(np.moveaxis(x, self.axis, 0)[::step] for x in (links, out)))
        return out

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[1].shape, args[1].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        totals = Recurrence(self.axis, not self.backwards)(args[0], g)
        if i == 1:
            return totals
        earlier, later = (totals, out) if self.backwards else (out, totals)
        return times(span(earlier, self.axis, 0, -1), span(later, self.axis, 1))


def _propagate(links: Array, out: Array) -> None:
    """Solve a recurrence in place, in linear time: first at the odd places, then at the even."""
    if len(out) < 2:
        return
    into_odd, into_even, odd = links[::2], links[1::2], out[1::2]
    odd += chain(into_odd, out[:-1:2])
    _propagate(chain(into_odd[1:], into_even[: len(odd) - 1]), odd)
    out[2::2] += chain(into_even, odd[: len(into_even)])

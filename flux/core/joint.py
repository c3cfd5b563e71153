"""Primitives with several results, which pass through every trace as one value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flux.core.box import Box
from flux.core.primitive import NOTHING, DType, Operands, Parametrised, Primitive, Tangents, Typed
from flux.tree.leaves import Array, Shape


class Results:
    """The value of a joint primitive. A trace takes it for a number, and boxes it as one."""

    __slots__ = ("parts",)
    shape: Shape = ()
    size = 1
    dtype: DType = np.dtype(np.float32)

    def __init__(self, parts: Sequence[Array]) -> None:
        self.parts = parts


class Share(NamedTuple):
    """The gradient of one result. The backward pass gathers them into ``Shares``."""

    position: int
    values: Array


class Shares:
    """The gradients of a joint primitive's results, by position. Missing ones are zero."""

    def __init__(self, parts: Sequence[Share], wanted: Sequence[int]) -> None:
        self.given: dict[int, Array] = {}
        for position, values in parts:
            self.given[position] = (
                self.given[position] + values if position in self.given else values
            )
        self.wanted = tuple(wanted)
        self.found: dict[int, Any] | None = None


class Joint(Primitive):
    """A primitive whose value is ``Results``. Calling it boxes each part, and drops the whole."""

    __slots__ = ()

    count: int
    """Of its results."""

    def infer_all(self, *args: Typed) -> Sequence[Typed]:
        raise NotImplementedError

    def vjp_all(
        self, wanted: tuple[int, ...], grads: dict[int, Array], outs: Operands, args: Operands
    ) -> dict[int, Any]:
        """Return the gradients of the ``wanted`` operands at once, leaving out those of zero."""
        raise NotImplementedError

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return Results.shape, Results.dtype

    def vjp(self, i: int, g: Shares, out: Array, args: Operands) -> Array | None:
        if g.found is None:
            g.found = self.vjp_all(g.wanted, g.given, self.split(out).parts, args)
        return g.found.pop(i, None)

    def split(self, whole: Array) -> Results:
        if isinstance(whole, Box):
            return Results([Result(position)(whole) for position in range(self.count)])
        return whole  # type: ignore[no-any-return]

    def __call__(self, *args: Array) -> Results:
        return self.split(super().__call__(*args))


class Result(Parametrised):
    """One result of a joint primitive."""

    position: int

    def value(self, whole: Results) -> Array:
        return whole.parts[self.position]

    def infer(self, *args: Any) -> tuple[Shape, DType]:
        result = args[0].primitive.infer_all(*args[0].args)[self.position]
        return result.shape, result.dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Share:
        return Share(self.position, g)

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array | None:
        return self.value(tangents[0])

    def reads(self, i: int) -> int:
        return NOTHING

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        return self.value(args[0])

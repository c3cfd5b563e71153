"""The body of a loop: primitives to apply in order, to arrays or boxes of any kind."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flux.core.box import Box, create
from flux.core.joint import Joint, Result
from flux.core.operands import NUMBERS
from flux.core.primitive import DType, Operands, Primitive, Typed
from flux.core.sizes import Size
from flux.dtypes import kind_of
from flux.ops.elementwise import Elementwise, gives_number
from flux.tree.leaves import Array, Shape


class Type(NamedTuple):
    """All that is known of a value before the loop runs."""

    shape: Shape
    dtype: DType
    weak: bool = False

    @staticmethod
    def of(x: Array) -> "Type":
        if type(x) in NUMBERS:
            return _NUMBER_TYPES[type(x.value if type(x) is Size else x)]
        shape = x.shape
        return Type(shape, x.dtype, not shape and isinstance(x, Box) and _is_number(x))

    @staticmethod
    def inferred(primitive: Primitive, args: Sequence[Typed]) -> "Type":
        shape, dtype = primitive.infer(*args)
        return Type(shape, dtype, gives_number(primitive, args, dtype))

    @property
    def row(self) -> "Type":
        return Type(self.shape[1:], self.dtype)


_NUMBER_TYPES = {kind: Type((), np.dtype(kind), True) for kind in (bool, int, float, complex)}


def _is_number(x: Box) -> bool:
    return bool(x.trace_.is_lazy and x.node.weak)


class Step(NamedTuple):
    primitive: Primitive
    args: tuple[int, ...]


class Body(NamedTuple):
    """One lap. Each value has a slot: first the inputs, of three kinds, and then the steps.

    It holds no arrays and no types, so equal code gives an equal body.
    """

    carried: int
    """Inputs that the lap before has computed."""
    scanned: int
    """Inputs that are this lap's row of an array."""
    fixed: int
    """Inputs that are the same on every lap."""
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    """The next value of each carried input, and then the values to stack."""

    @property
    def inputs(self) -> int:
        return self.carried + self.scanned + self.fixed

    @property
    def stacked(self) -> tuple[int, ...]:
        return self.outputs[self.carried :]

    def numbered(self) -> Iterable[tuple[int, Step]]:
        return enumerate(self.steps, self.inputs)

    def parted(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Split a list with an entry for each input into the carried, scanned and fixed ones."""
        middle = self.carried + self.scanned
        return [*inputs[: self.carried]], [*inputs[self.carried : middle]], [*inputs[middle:]]

    def replay(
        self, inputs: Operands, like: Array, instead: Callable[[int], Any] | None = None
    ) -> list[Array]:
        """Return the outputs. An array that is made from no other is of the same kind as ``like``.

        ``instead`` may give, for each slot, a function to call in the place of its primitive.
        """
        values = list(inputs)
        for slot, (primitive, slots) in self.numbered():
            args = [values[arg] for arg in slots]
            values.append(applied(primitive if instead is None else instead(slot), args, like))
        return [values[slot] for slot in self.outputs]

    def evaluate(self, inputs: Operands) -> list[Array]:
        """Return the outputs for plain inputs, computed by NumPy alone."""
        values = list(inputs)
        for primitive, slots in self.steps:
            args = [values[slot] for slot in slots]
            is_number = args and type(args[0]) in NUMBERS and not isinstance(primitive, Joint)
            values.append(applied(primitive, args, None) if is_number else primitive.value(*args))
        return [values[slot] for slot in self.outputs]

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        """Return the type of each slot."""
        return _types(self, tuple(inputs))

    def influenced(
        self, inputs: Iterable[int], passes: Callable[[int], bool] = lambda slot: True
    ) -> set[int]:
        """Return what ``inputs`` reach on any lap, by steps that ``passes`` admits."""
        found, size = set(inputs), -1
        while size != len(found):
            size = len(found)
            for slot, step in self.numbered():
                if not found.isdisjoint(step.args) and passes(slot):
                    found.add(slot)
            found.update(k for k in range(self.carried) if self.outputs[k] in found)
        return found

    def needed(self, slots: Iterable[int], within: Collection[int] | None = None) -> set[int]:
        """Return the slots that these are made from on any lap, by way of those ``within``."""
        found, pending = set(), list(slots)
        while pending:
            if (slot := pending.pop()) not in found and (within is None or slot in within):
                found.add(slot)
                if slot >= self.inputs:
                    pending += self.steps[slot - self.inputs].args
                elif slot < self.carried:
                    pending.append(self.outputs[slot])
        return found

    def checks(self) -> list[int]:
        return [slot for slot, step in self.numbered() if step.primitive.is_check]

    def pruned(self, results: Collection[int]) -> tuple["Body", list[int], list[int]]:
        """Keep what some results and all checks need. Also return the inputs and results kept."""
        wanted = (k if k < self.carried else self.outputs[k] for k in results)
        needed = self.needed([*wanted, *self.checks()])
        if self.scanned and needed.isdisjoint(range(self.carried, self.carried + self.scanned)):
            needed.add(self.carried)  # its length is the loop's
        slots = {old: new for new, old in enumerate(sorted(needed))}
        kinds = [[i for i in kind if i in needed] for kind in self.parted(range(self.inputs))]
        kept = [*kinds[0], *sorted(k for k in results if k >= self.carried)]
        steps = (
            Step(primitive, tuple(slots[arg] for arg in args))
            for slot, (primitive, args) in self.numbered()
            if slot in needed
        )
        carried, scanned, fixed = map(len, kinds)
        outputs = tuple(slots[self.outputs[k]] for k in kept)
        inputs = [i for kind in kinds for i in kind]
        return Body(carried, scanned, fixed, tuple(steps), outputs), inputs, kept


def applied(primitive: Any, args: Operands, like: Array) -> Array:
    """Apply a step, so that arithmetic on Python's numbers gives one, as it does in Python."""
    if not all(type(arg) in NUMBERS for arg in args):
        return primitive(*args)
    if isinstance(primitive, Elementwise) and not (isinstance(like, Box) and like.trace_.is_lazy):
        value = np.asarray(primitive(*args))
        return value.item() if kind_of(value.dtype) in "fi" else value
    return create(like, primitive, *args) if isinstance(primitive, Primitive) else primitive(*args)


@functools.lru_cache(maxsize=1024)
def _types(body: Body, inputs: tuple[Type, ...]) -> tuple[Type, ...]:
    types, results = list(inputs), {}
    for slot, (primitive, slots) in body.numbered():
        args = [types[arg] for arg in slots]
        if isinstance(primitive, Joint):
            results[slot] = primitive.infer_all(*args)
        if isinstance(primitive, Result):
            part = results[slots[0]][primitive.position]
            types.append(Type(part.shape, part.dtype))
        else:
            types.append(Type.inferred(primitive, args))
    return tuple(types)

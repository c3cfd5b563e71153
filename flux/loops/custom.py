"""A derivative of the user's inside a loop, whose Python runs once, as the body's does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from flux.core.primitive import DType, Operands, Primitive, Stackable, Typed, repeated
from flux.dtypes import kind_of
from flux.errors import LostGradientError
from flux.loops.body import Type
from flux.loops.outlines import WithBody
from flux.ops.reductions import unbroadcast
from flux.tracker.custom_gradient import require_linear
from flux.tracker.forward import skipped_hooks
from flux.tracker.gradients import detach
from flux.tracker.vmap import Batch
from flux.tree.leaves import Array, Shape

_is_rough = ContextVar("is_rough", default=False)


@contextmanager
def rough_tangents() -> Iterator[None]:
    """Accept a ``back`` that is not linear, for a tangent that the user never sees."""
    token = _is_rough.set(True)
    try:
        yield
    finally:
        _is_rough.reset(token)


class RecordedRule(WithBody):
    """Its first operand. The next are tracked arguments, and the rest are what ``back`` remembers.

    Its body is ``back``, with an input for the gradient and one for each of those, and an output
    for each of the arguments at ``answered``.
    """

    answered: tuple[int, ...]
    is_hook: bool
    batches: tuple[tuple[int, tuple[bool, ...]], ...] = ()
    """For each ``vmap``, outermost first: its size, and which inputs of ``back`` it maps."""

    def value(self, result: Array, *operands: Array) -> Array:
        return result

    decompose = value

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape, args[0].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        if i not in self.answered:
            return None
        if (skipped := skipped_hooks.get()) is not None:  # for a derivative in a direction
            if self.is_hook:
                skipped.append(self)
                return g
            if not _is_rough.get():
                name = "a custom_gradient"
                require_linear(lambda g: {"": self._share(i, g, args)}, detach(g), name)
        return self._share(i, g, args)

    def _share(self, i: int, g: Array, args: Operands) -> Array:
        first = len(args) - self.body.fixed
        inputs, operand, batches = [g, *args[first:]], args[i], []
        for size, mapped in self.batches:
            batches.append(batch := Batch(size))
            inputs = [batch.box(x) if m else x for x, m in zip(inputs, mapped, strict=True)]
            operand = batch.box(operand)
        share = self.body.replay(inputs, g)[self.answered.index(i)]
        share = share if share.shape == operand.shape else unbroadcast(share, operand.shape)
        for batch in reversed(batches):
            share = batch.stacked(share)
        remembers = any(kind_of(x.dtype) in "fc" and not x.weak for x in map(Type.of, args[first:]))
        return _first_order(share, *args[1:first]) if remembers else share

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        first = len(args) - self.body.fixed
        own = (x if m else repeated(x, size) for x, m in zip(args[:first], mapped, strict=False))
        batches = (size, (True, *mapped[first:])), *self.batches
        return RecordedRule.of(self.body, self.answered, self.is_hook, batches)(*own, *args[first:])


class _FirstOrder(Stackable):
    """A gradient from a ``back``. How that changes with the other operands is not known."""

    def value(self, share: Array, *operands: Array) -> Array:
        return share

    decompose = value

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        if i:
            raise LostGradientError(
                "Inside scan a custom_gradient has no second derivative, unless its back uses "
                "only the gradient that it is given. Write that loop in Python."
            )
        return g


_first_order: Primitive = _FirstOrder()

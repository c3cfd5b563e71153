"""Traces, which say what applying a primitive to a box means."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from flux.core.box import Box, create, is_traced
from flux.core.operands import as_operand, unlabelled
from flux.core.primitive import Operands, Primitive
from flux.fast_paths import fast_path
from flux.tree.leaves import Array

Store = Callable[[Any, Any, Any], None]
"""Takes an array, a key and values, as item assignment and ``np.add.at`` do."""

exporting: ContextVar[bool] = ContextVar("exporting", default=False)


def is_exporting() -> bool:
    """Tell whether this call is being recorded for a file, which must serve any values and sizes.

    The library then reads no values, and takes no other path for a large array than for a small.
    """
    return exporting.get()


class Trace:
    """Interprets primitives on its own boxes: by taping, batching or recording them, say.

    The trace of the highest level among the operands acts first. A closed trace outranks all
    others and merely unwraps its boxes, so a box that outlives its call acts as its value.
    """

    __slots__ = ("__weakref__", "level", "open")

    is_lazy: Any = False
    """Whether its boxes have yet to get their numbers."""

    def __init__(self, level: float) -> None:
        self.level = level
        self.open = True

    def close(self) -> None:
        self.level = math.inf
        self.open = False

    def apply(self, primitive: Primitive, args: Operands) -> Array:
        own = (isinstance(arg, Box) and arg.trace_ is self for arg in args)
        unwrapped = (a.unwrapped() if mine else a for a, mine in zip(args, own, strict=True))
        return primitive(*map(as_operand, map(unlabelled, unwrapped)))

    def outranked_by(self, args: Operands) -> "Trace | None":
        """Return a trace among the operands' that must act before this one, if there is any."""
        for arg in args:
            if isinstance(arg, Box) and arg.trace_.level > self.level:
                return arg.trace_  # type: ignore[no-any-return]
        return None

    def create(self, like: Box, primitive: Primitive, args: Operands) -> Array:
        """Apply ``primitive`` to plain operands, giving an array of the same kind as ``like``."""
        return create(like.unwrapped(), primitive, *args)

    def call_pure(self, f: Callable[..., Array], args: Operands) -> Array:
        return f(*args)

    def call_staged(self, f: Callable[..., Operands], args: Operands) -> Operands:
        """As ``call_pure``, for a function of arrays and numbers alone that has several results."""
        return f(*args)

    def call_composite(self, f: Callable[..., Array], args: Operands) -> Array:
        return f(*args)

    def is_source(self, box: Box) -> bool:
        """Tell whether ``box`` is an array of the user's, which a write must reach."""
        return False

    def is_argument(self, box: Box) -> bool:
        """Tell whether ``box`` holds an array just as the user gave it."""
        return self.is_source(box)

    def place_of(self, box: Box) -> Any:
        """If it is lazy, return a key to the present value of ``box``, for ``laid_out``."""
        return box.node

    def laid_out(self, place: Any) -> Array:
        """Return an array with the strides that eager code would give to the one at ``place``."""
        raise NotImplementedError

    def maker_of(self, box: Box) -> Primitive | None:
        """Return the primitive that made ``box``, if this trace keeps a graph, as lazy ones do."""
        return box.node.primitive if self.is_lazy else None

    def operands_of(self, box: Box, with_values: bool = False) -> Iterator[Array]:
        """Yield its maker's operands. Those in a checkpoint have numbers only ``with_values``."""
        return (type(box)(None, node, self) for node in box.node.args)

    def refuse_store(self, box: Box, new: Array) -> None:
        """Raise if ``new`` may not be written into ``box``."""

    def store(self, box: Box, key: Any, values: Array, how: Store = operator.setitem) -> bool:
        """If ``box`` shows memory of the user's, do ``how(box, key, values)`` there and say so.

        The key is NumPy's, or a ``Slice``.
        """
        return False

    def rebind(self, box: Box, new: Array) -> None:
        """Give ``box`` a new value, which may belong to a newer trace."""
        if is_traced(new):
            box.__class__ = type(new)  # boxes share their slots, so one can become another
            box.inner, box.node, box.trace_ = new.inner, new.node, new.trace_
            new.trace_.adopt(box)
        else:
            box.inner = new

    def note_examples(self, count: int) -> None:
        """Learn that a ``vmap`` over so many examples has returned one of this trace's arrays."""

    def refuse_escape(self) -> None:
        """Raise if this trace has ended in a way that leaves its boxes without a meaning."""

    def adopt(self, box: Box) -> None:
        """Learn of a box that was made by copying another."""


def pure(f: Callable[..., Array]) -> Callable[..., Array]:
    """Mark a function of the library's own that a recording may note once and then reuse.

    It must return a new array, have no other effect, and look only at its arguments: at the
    arrays' shapes and dtypes, and at settings. Each value of a setting is noted for good, so none
    should be a size or change from step to step.
    """

    @fast_path
    def call(*args: Any) -> Array:
        for arg in args:
            if isinstance(arg, Box):
                return arg.trace_.call_pure(f, args)
        return f(*args)

    return functools.wraps(f)(call)


def composite(f: Callable[..., Array]) -> Callable[..., Array]:
    """Mark a function of the library's own that an exported graph keeps as one operation.

    It must return one new array, and have no other effect. Its other arguments must be hashable.
    """

    @functools.wraps(f)
    def call(*args: Any) -> Array:
        if exporting.get():
            for arg in args:
                if isinstance(arg, Box):
                    return arg.trace_.call_composite(f, args)
        return f(*args)

    return call

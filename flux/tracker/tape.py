"""Tracked arrays, and the tape on which they note how they were made."""

import itertools
import threading
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flux.core.box import Box, create, is_differentiated, is_traced
from flux.core.capture import capture
from flux.core.operands import NUMBERS, as_array, unlabelled
from flux.core.primitive import EVERYTHING, NOTHING, OPERAND, RESULT, Operands, Primitive
from flux.core.trace import Trace
from flux.dtypes import kind_of
from flux.fast_paths import fast_path
from flux.numpy_api.surface import NumpySurface
from flux.ops.elementwise import copy
from flux.tracker.backward import backpropagate, owned, unit_seed
from flux.tracker.debug_nans import Witness, debugging
from flux.tracker.nodes import Hollow, Node
from flux.tracker.segments import Segment, forget, recompute
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Array, OnDevice, Scope, Tree

new_level = itertools.count(1).__next__

SMALL = 256
"""An array of up to this many elements takes about as much memory as its entry on a tape."""


class _Open(threading.local):
    tapes: tuple["BaseTape", ...] = ()


_open = _Open()

params_alive: "weakref.WeakSet[Node]" = weakref.WeakSet()
"""The sources that ``param`` has made, which any gradient may come to depend on."""


def open_tapes() -> list["BaseTape"]:
    return [tape for tape in _open.tapes if tape.open]


class TrackedArray(NumpySurface):
    """An array whose gradient is being taken. ``gradient`` and ``param`` make them.

    It works with NumPy's operators and functions. Once its gradient has been taken it acts
    as the plain array that it holds.
    """

    __slots__ = ()
    trace_: "Tape"

    @property
    def grad(self) -> Array | None:
        """What ``back`` has added up for this ``param``. Set it to ``None`` to start afresh."""
        return self._source().grad

    @grad.setter
    def grad(self, value: Array | None) -> None:
        self._source().grad = value

    def __deepcopy__(self, memo: Any) -> Array:
        return self.trace_.duplicate(self)

    def __reduce__(self) -> Any:
        return self.trace_.pickled(self) or super().__reduce__()

    def _source(self) -> Any:
        if not self.trace_.is_source(self):
            raise AttributeError(
                "Only an array made by flux.param has a .grad. To update one and keep it so, "
                "write in place: w -= lr * w.grad."
            )
        return self.node

    def differentiated(self) -> bool:
        return self.trace_.follows(self) or is_differentiated(self.inner)

    def for_buffer(self) -> Array:
        detached = self.detached()
        return detached.for_buffer() if isinstance(detached, Box) else detached

    def scope(self) -> Scope | None:
        return self.trace_ if self.trace_.open and self.trace_.level else super().scope()


class BaseTape:
    """What one call of ``gradient`` needs of a tape, whether it is eager or a recording's graph."""

    nodes: Any
    """What has been done so far, in order."""

    def __init__(self) -> None:
        self.open = True
        self.segments: list[Segment] = []
        self.checkpoints = 0  # in progress; their operations will be replayed
        _open.tapes = (*open_tapes(), self)

    @abstractmethod
    def watch_all(self, values: list[Array]) -> list[Any]:
        """Return a new source for each value."""

    @abstractmethod
    def owns(self, x: Any) -> bool: ...

    @abstractmethod
    def value_at(self, node: Any) -> Array:
        """Return what a node holds, to compute with."""

    @abstractmethod
    def untracked(self, x: Box) -> Array:
        """Return a copy of one of its arrays, for the user."""

    @abstractmethod
    def forget(self, segment: Segment) -> None:
        """Drop the values of some ``nodes``, to compute them again on the way back."""

    @abstractmethod
    def backward(self, loss: Box, sources: Sequence[Any]) -> list[Array]:
        """End the forward pass, and return the gradient at each source, or else ``None``."""

    @abstractmethod
    def release(self) -> None: ...

    def are_sources(self, boxes: list[Any], sources: list[Any]) -> bool:
        """Tell whether ``boxes`` still hold what they were watched with."""
        return [box.node for box in boxes] == sources

    def gradients(self, grads: list[Array], sources: Sequence[Any]) -> list[Array]:
        """Return the results of a backward pass as arrays for the user, with zeros for ``None``."""
        handed_out: set[int] = set()
        return [
            np.zeros_like(like) if g is None else owned(g, like.dtype, handed_out)
            for g, like in zip(grads, map(self.value_at, sources), strict=True)
        ]

    def settled(self, x: Any) -> Any:
        """Unwrap an array that has outlived an inner gradient, and may hold one of this tape's."""
        while isinstance(x, TrackedArray) and x.trace_ is not self and not x.trace_.open:
            x = x.inner
        if isinstance(x, Box):
            x.trace_.refuse_escape()
        return x

    def unwrap(self, result: Tree) -> Tree:
        """Replace the tape's arrays in ``result`` with copies of their values."""

        def plain(leaf: Any) -> Any:
            return self.untracked(x) if self.owns(x := self.settled(leaf)) else leaf

        return self.untracked(result) if self.owns(result) else map_leaves(plain, result)


class Tape(Trace, BaseTape):
    """One call of ``gradient``. Its level is a tag that is never reused, so calls can nest."""

    is_frugal = False
    """Whether it has met an array large enough that freeing values is worth the time."""

    def __init__(self, keeps_rows: bool = False) -> None:
        """If it ``keeps_rows``, the gradient of a source that was only looked up is ``Rows``."""
        BaseTape.__init__(self)
        self.level, self.nodes, self._keeps_rows = new_level(), [], keeps_rows

    def watch_all(self, values: list[Array]) -> list[Any]:
        return [self.watch(x.snapshot() if is_traced(x) else x) for x in values]

    def watch(self, value: Array) -> TrackedArray:
        node = Node(None, value)
        self.nodes.append(node)
        return TrackedArray(value, node, self)

    def apply(self, primitive: Primitive, args: Operands) -> Array:
        if not self.open:
            return super().apply(primitive, args)
        values: list[Array] = []
        parents, constants = [], []
        for arg in args:
            if isinstance(arg, Box):
                if arg.trace_ is self:
                    parents.append((len(values), arg.node))
                    arg = arg.inner
                elif arg.trace_.level > self.level:
                    return arg.trace_.apply(primitive, args)
                else:
                    if isinstance(arg, OnDevice):
                        constants.append(len(values))
                    arg = arg.snapshot()
            elif type(arg) not in NUMBERS:
                constants.append(len(values))
                arg = as_array(unlabelled(arg))
            values.append(arg)
        applied = primitive if debugging() is None else Witness.of(primitive)
        if applied.with_residuals is None or self.checkpoints:
            out = applied(*values)
        else:
            out, *residuals = applied.with_residuals(*values)
            values += residuals
        if not primitive.differentiable or kind_of(out.dtype) not in "fc":
            return out
        node = Node(applied, out, values, parents)
        if constants or self.is_frugal or isinstance(out, Box) or out.size > SMALL:
            self.keep(node, constants)
        else:
            self.nodes.append(node)
        return TrackedArray(out, node, self)

    @fast_path
    def keep(self, node: Node, constants: Sequence[int]) -> None:
        """Add ``node``, with only the values that its derivatives read.

        The operands at ``constants`` are the user's own arrays, so those that it keeps are copied.
        """
        out, values, primitive = node.out, node.args, node.primitive
        read = EVERYTHING if self.checkpoints else NOTHING
        for i, _ in node.parents:
            read |= primitive.reads(i)
        for i in constants:
            is_kept = read & OPERAND << i or not values[i].shape
            values[i] = capture(values[i]) if is_kept else Hollow(values[i])
        if self.is_frugal or isinstance(out, Box) or out.size > SMALL:
            self.is_frugal = True
            for i, parent in node.parents:
                if not read & OPERAND << i:
                    values[i] = parent.out  # which has the shape, and takes no more memory
            if not read & RESULT and out.shape:
                node.out = Hollow(out)
        self.nodes.append(node)

    def create(self, like: Box, primitive: Primitive, args: Operands) -> Array:
        value = create(like.inner, primitive, *args)
        if not (self.open and kind_of(value.dtype) in "fc"):
            return value
        box = self.watch(value)
        if value.shape:
            box.node.out = Hollow(value)
        return box

    def is_argument(self, box: Box) -> bool:
        inner = box.inner
        return box.node.primitive is None and (
            not isinstance(inner, Box) or inner.trace_.is_argument(inner)
        )

    def maker_of(self, box: Box) -> Primitive | None:
        return box.node.primitive if self.open and box.node.out is not None else None

    def operands_of(self, box: Box, with_values: bool = False) -> Iterator[Array]:
        node, parents = box.node, dict(box.node.parents)
        values = node.args
        if with_values and any(value is None for value in values):
            place = self.nodes.index(node)
            segment = next(s for s in self.segments[::-1] if s.start <= place < s.stop)
            recompute(self.nodes, segment)
            values = list(node.args)
            forget(self.nodes, segment)
        for i, value in enumerate(values):
            if i in parents:
                value = TrackedArray(parents[i].out if value is None else value, parents[i], self)
            yield value

    def forget(self, segment: Segment) -> None:
        if segment.start < segment.stop:
            forget(self.nodes, segment)
            self.segments.append(segment)

    def owns(self, x: Any) -> bool:
        return isinstance(x, TrackedArray) and x.trace_ is self

    def value_at(self, node: Node) -> Array:
        return node.out

    def untracked(self, x: Box) -> Array:
        if isinstance(x.inner, OnDevice):
            return copy(x.inner)
        return x.inner.snapshot() if isinstance(x.inner, Box) else np.array(x.inner)[()]

    def backward(self, loss: Box, sources: Sequence[Node]) -> list[Array]:
        self.close()
        seeds, as_rows = {loss.node: unit_seed(loss.inner)}, {*sources} if self._keeps_rows else ()
        grads = backpropagate(self.nodes, seeds, self.segments, as_rows=as_rows)
        return list(map(grads.get, sources))

    def follows(self, box: TrackedArray) -> bool:
        """Tell whether a gradient may yet flow through ``box``."""
        return self.open

    def duplicate(self, box: TrackedArray) -> Array:
        return box.copy("K")

    def pickled(self, box: TrackedArray) -> Any:
        return None

    def release(self) -> None:
        """Drop the graph, so that a tracked array which outlives it holds only its value."""
        self.close()
        for node in self.nodes:
            if node.out is not None:
                node.release()
        self.nodes = []

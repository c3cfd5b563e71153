"""Recording one call of a model at one set of sizes, with no numbers for its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Never

import numpy as np

from flux.core.box import Box, fetched
from flux.core.operands import as_array, unlabelled
from flux.core.primitive import DType, Operands, Primitive
from flux.core.trace import Trace
from flux.errors import ExportError
from flux.loops.body import Type
from flux.numpy_api.surface import NumpySurface
from flux.onnx.origins import Origin, current_origin
from flux.onnx.steps import Call, Constant, Input, Program, Step, computed_on_numpy
from flux.ops.elementwise import Copy
from flux.ops.shapes import Arrange
from flux.tree.leaves import Array, Shape, is_array

_SAMPLED = 64
"""So many entries of an array are its key among those that are kept."""
_READ = (
    "The model needs the value of an array that depends on its inputs, and a file cannot "
    "hold that Python: an `if`, a shape or a plain number made from a value, or a function "
    "that flux does not know. Use np.where for a branch or a mask, flux.gather(table, i) "
    "for table[i], and np.zeros_like(x, shape=...) for an array to write into."
)


@dataclass(eq=False, slots=True)
class Node:
    primitive: Any
    """``None`` for a ``source``."""
    args: tuple["Node", ...]
    shape: Shape
    dtype: DType
    weak: bool
    origin: Origin
    is_known: bool
    """Whether it depends on no input, so that Python may read it."""
    source: Input | Constant | None = None


class ExportedArray(NumpySurface):
    __slots__ = ()
    node: Node
    trace_: "Recorder"

    shape = property(attrgetter("node.shape"))
    dtype = property(attrgetter("node.dtype"))
    device = "cpu"

    def unwrapped(self) -> Array:
        if not self.node.is_known:
            self._refuse_text()
            self.trace_.refuse(_READ)
        view = np.asarray(_value_of(self.node)).view()
        view.flags.writeable = False  # a write to it would not reach the graph
        return view

    def __repr__(self) -> str:
        self._refuse_text()
        return f"{self.dtype}{list(self.shape)} (being exported)"

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return str(self)

    def __eq__(self, other: Any) -> Any:
        self._refuse_text()  # or Python would find it unequal to any string
        return super().__eq__(other)

    def __ne__(self, other: Any) -> Any:
        self._refuse_text()
        return super().__ne__(other)

    def _refuse_text(self) -> None:
        if self.dtype.hasobject:
            self.trace_.refuse("In a file only flux.Lookup can read text. Give it to that first.")


class Copies:
    """One copy of each plain array that any recording has met, since Python may write to it."""

    def __init__(self) -> None:
        self._kept: dict[Any, list[Array]] = {}

    def of(self, x: Array) -> Array:
        sample = x.flat[:: x.size // _SAMPLED + 1].tobytes()
        similar = self._kept.setdefault((x.shape, x.dtype, sample), [])
        for kept in similar:
            if x.size < _SAMPLED or np.array_equal(_bits(kept), _bits(x)):
                return kept
        is_uniform = x.size > _SAMPLED and (_bits(x) == _bits(x).flat[0]).all()
        similar.append(
            np.broadcast_to(x.flat[0], x.shape) if is_uniform else np.array(x, order="C")
        )
        return similar[-1]


class Recorder(Trace):
    """Notes each primitive and each composite, with the line that it came from."""

    is_lazy = True

    def __init__(self, copies: Copies, finds_origins: bool) -> None:
        super().__init__(-1)
        self.refusal: ExportError | None = None
        """Kept, since the model may catch it and carry on down another path."""
        self._copies = copies
        self._nodes: list[Node] = []
        self._start = current_origin()
        self._origin = current_origin if finds_origins else lambda: self._start  # which is quicker

    def source(self, source: Input | Constant, kind: Type) -> ExportedArray:
        return ExportedArray(None, self._source(source, kind, self._start), self)

    def _source(self, source: Input | Constant, kind: Type, origin: Origin) -> Node:
        self._nodes.append(Node(None, (), *kind, origin, isinstance(source, Constant), source))
        return self._nodes[-1]

    def node_of(self, x: Array, origin: Origin, beside: Operands = ()) -> Node:
        if isinstance(x, Box) and x.trace_ is self:
            return x.node  # type: ignore[no-any-return]
        if type(x) is complex or (type(x) is int and abs(x) >= 2**63):
            x = np.asarray(x, np.result_type(x, *(a.dtype for a in beside if is_array(a))))
        if type(x) not in (int, float):
            x = self._copies.of(np.asarray(fetched(as_array(unlabelled(x)))))
        return self._source(Constant(x), Type.of(x), origin)

    def apply(self, primitive: Primitive, args: Operands) -> Array:
        if not self.open:
            return super().apply(primitive, args)
        if higher := self.outranked_by(args):
            return higher.apply(primitive, args)
        origin = self._origin()
        nodes = tuple([self.node_of(arg, origin, args) for arg in args])
        if primitive.per_call:  # a derivative of the user's, which leaves the value as it is
            return ExportedArray(None, nodes[0], self)
        is_known = all(node.is_known for node in nodes)
        kind = Type.inferred(primitive, nodes)
        self._nodes.append(Node(primitive, nodes, *kind, origin, is_known))
        return ExportedArray(None, self._nodes[-1], self)

    def create(self, like: Box, primitive: Primitive, args: Operands) -> Array:
        return self.apply(primitive, args)

    def call_composite(self, f: Callable[..., Array], args: Operands) -> Array:
        parts = f(*args)  # for its type and its errors: nothing will read these steps
        if not (isinstance(parts, Box) and parts.trace_ is self):
            return parts
        settings = tuple(... if is_array(x) else tuple(x) if type(x) is list else x for x in args)
        return Call(f, settings, parts.shape, parts.dtype)(*filter(is_array, args))

    def rebind(self, box: Box, new: Array) -> None:
        if not (isinstance(new, Box) and new.trace_.level >= self.level):
            new = ExportedArray(None, self.node_of(new, self._origin()), self)
        super().rebind(box, new)

    def is_argument(self, box: Box) -> bool:
        return box.node.primitive is None

    def laid_out(self, place: Node) -> Array:
        """Only strides are asked for, so zeros serve for the inputs."""
        with np.errstate(all="ignore"):
            return _value_of(place)

    def refuse(self, reason: str) -> Never:
        self.refusal = current_origin().refusal(reason)
        raise self.refusal

    def finish(self, outputs: dict[str, Array]) -> Program:
        """Return the steps that ``outputs`` and the checks need."""
        results = {name: _uncopied(self.node_of(x, self._start)) for name, x in outputs.items()}
        needed = set(results.values())
        for node in reversed(self._nodes):
            if node in needed or (node.primitive and node.primitive.is_check and not node.is_known):
                needed.update((node, *map(_uncopied, node.args)))
        slots = {node: i for i, node in enumerate(filter(needed.__contains__, self._nodes))}
        steps = [
            Step(
                node.source or node.primitive,
                tuple([slots[_uncopied(arg)] for arg in node.args]),
                Type(node.shape, node.dtype, node.weak),
                node.origin,
            )
            for node in slots
        ]
        return Program(steps, {name: slots[node] for name, node in results.items()})


def _uncopied(node: Node) -> Node:
    """Look through the steps that only change how an array lies in memory."""
    while isinstance(node.primitive, Copy | Arrange) and not node.args[0].weak:
        node = node.args[0]
    return node


def _value_of(root: Node) -> Any:
    values: dict[Node, Any] = {}
    pending = [root]
    while pending:
        node = pending[-1]
        if missing := [arg for arg in node.args if arg not in values]:
            pending += missing
            continue
        if isinstance(node.source, Constant):
            values[node] = node.source.value
        elif node.source is not None or (node.primitive.is_check and not node.is_known):
            values[node] = np.zeros(node.shape, node.dtype)
        elif node not in values:
            values[node] = computed_on_numpy(
                node.primitive, [*map(values.get, node.args)], node.weak
            )
        pending.pop()
    return values[root]


def _bits(x: Array) -> Array:
    """Return what is equal only for equal numbers, NaN and signed zeros included."""
    return x.view(f"u{x.itemsize}") if x.itemsize <= 8 and x.dtype.kind != "O" else x

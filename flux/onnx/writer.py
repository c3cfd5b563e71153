"""A trace in which applying a primitive adds ONNX's nodes, so that rules can be plain NumPy.

ONNX convolves with channels first. So each tensor has an ``order`` in which its axes are stored,
most rules keep it, and a transpose is written only where some operator needs another.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from flux.core.box import Box
from flux.core.joint import Joint, Result
from flux.core.operands import NUMBERS
from flux.core.primitive import DType, Operands, Primitive
from flux.core.sizes import Size, Variable, is_fixed, sizes_in
from flux.core.trace import Trace
from flux.dtypes import SINGLE
from flux.loops.body import Type
from flux.numpy_api.surface import NumpySurface
from flux.onnx.graph import SMALL, Graph
from flux.onnx.steps import Call, computed_on_numpy
from flux.ops.elementwise import Cast, Elementwise, Pointwise, cast
from flux.ops.gathering import gather
from flux.tree.leaves import Array, Shape

INT = np.dtype(np.int64)


class Lacking(Exception):
    """ONNX has no operator for what this names."""


class Stored(NamedTuple):
    """A name in the graph, whose axis ``k`` is the array's axis ``order[k]``."""

    name: str
    order: Shape


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: DType
    weak: bool
    content: Any
    """A name, a constant array, or the boxes that are a loop's results."""
    order: Shape
    primitive: Any = None
    args: tuple["Tensor", ...] = ()
    size: Any = None
    """The integer or ``Size`` that it stands for, if any."""


class Value(NumpySurface):
    __slots__ = ()
    node: Tensor

    shape = property(attrgetter("node.shape"))
    dtype = property(attrgetter("node.dtype"))
    order = property(attrgetter("node.order"))

    @property
    def is_constant(self) -> bool:
        return isinstance(self.node.content, np.ndarray)

    def unwrapped(self) -> Array:
        assert self.is_constant, "a rule has read a value"
        return self.node.content.transpose(np.argsort(self.order))

    def made_by(self) -> tuple[Any, list["Value"]]:
        return self.node.primitive, [Value(None, arg, self.trace_) for arg in self.node.args]


Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[Any, Callable[..., Any]] = {}
"""By a primitive's class, an elementwise one's name, or a composite function.

A rule takes the writer, the primitive and its operands, or the writer and a composite's arguments.
It returns a box, a ``Stored``, a name in the usual order, or ``NotImplemented`` to be decomposed.
"""


_IN_SINGLE: set[Any] = set()


def translates(*keys: Any, in_single: bool = False) -> Callable[[Rule], Rule]:
    """Enter a rule. It works ``in_single`` precision if ONNX Runtime has no kernel for float64."""
    keys = tuple(getattr(key, "__wrapped__", key) for key in keys)

    def register(rule: Rule) -> Rule:
        _IN_SINGLE.update(keys if in_single else ())
        RULES.update(dict.fromkeys(keys, rule))
        return rule

    return register


_ON_ARRAYS: dict[Any, Any] = {
    min: np.minimum,
    max: np.maximum,
    math.log: np.log,
    operator.getitem: lambda table, i: gather(np.array(table), i),
}
"""The functions of sizes that do not take arrays as they are."""


def _called_on_arrays(function: Any, *args: Any) -> Any:
    return _ON_ARRAYS.get(function, function)(*args)


class Writer(Trace):
    is_lazy = True

    def __init__(self, graph: Graph, weight_names: dict[int, str]) -> None:
        super().__init__(-1)
        self.graph, self.add, self.integers = graph, graph.add, graph.integers
        self.lengths: dict[Variable, Value] = {}
        self.guards: list[str] = []
        """Zeros that cannot be computed if a check fails, which some output must depend on."""
        self._weight_names = weight_names
        self._weights: dict[int, tuple[Array, Stored]] = {}

    def value(self, content: Any, kind: Type, order: Shape | None = None) -> Value:
        usual = tuple(range(len(kind.shape)))
        return Value(None, Tensor(*kind, content, usual if order is None else order), self)

    def boxed(self, x: Any) -> Value:
        if isinstance(x, Value):
            return x
        if type(x) is Size:
            found = x.at(self.lengths.__getitem__, _called_on_arrays)
            return Value(
                None, replace(found.node, weak=True, primitive=None, args=(), size=x), self
            )
        value = self.value(np.asarray(x), Type.of(x if type(x) in NUMBERS else np.asarray(x)))
        value.node.size = x if type(x) is int else None
        return value

    @staticmethod
    def type_of(primitive: Primitive, *args: Value) -> Type:
        return Type.inferred(primitive, [x.node for x in args])

    def apply(self, primitive: Primitive, args: Operands) -> Array:
        if higher := self.outranked_by(args):
            return higher.apply(primitive, args)
        values = [*map(self.boxed, args)]
        if isinstance(primitive, Result):
            return values[0].node.content[primitive.position]
        nodes = tuple(x.node for x in values)
        kind = Type.inferred(primitive, nodes)
        is_known = all(x.is_constant for x in values) and not sizes_in((primitive, kind.shape))
        if is_known and math.prod(kind.shape) <= SMALL and not isinstance(primitive, Joint):
            return self._folded(primitive, values, kind)
        try:
            found = self._translated(primitive, values, kind)
        except Lacking:
            if not is_known:
                raise
            return self._folded(primitive, values, kind)
        if isinstance(found, Value):
            found = Stored(found.node.content, found.order)
        result = (
            self.value(found[0], kind, found[1])
            if type(found) is Stored
            else self.value(found, kind)
        )
        result.node.primitive, result.node.args = primitive, nodes
        return result

    def _translated(self, primitive: Primitive, values: list[Value], kind: Type) -> Any:
        name = getattr(primitive, "name", None) or type(primitive).__name__
        if kind.dtype.kind == "c" or any(x.dtype.kind == "c" for x in values):
            raise Lacking("complex numbers")
        if isinstance(primitive, Pointwise) and any(x.dtype.hasobject for x in values):
            raise Lacking(f"{name} of text")
        key = primitive.function if isinstance(primitive, Call) else name
        if kind.dtype == np.float64 and (key in _IN_SINGLE or type(primitive) in _IN_SINGLE):
            if isinstance(primitive, Call):
                primitive = Call(primitive.function, primitive.settings, kind.shape, SINGLE)
            return cast(primitive(*(Cast(SINGLE)(x) for x in values)), np.float64)
        if isinstance(primitive, Call):
            args = primitive.arguments(values)
            found = RULES[primitive.function](self, *args)
            return primitive.function(*args) if found is NotImplemented else found
        keys = [name] if isinstance(primitive, Elementwise) else type(primitive).__mro__
        rule = next((RULES[key] for key in keys if key in RULES), None)
        found = NotImplemented if rule is None else rule(self, primitive, *values)
        if found is not NotImplemented:
            return found
        if primitive.decompose is None:
            raise Lacking(name)
        return primitive.decompose(*values)

    def _folded(self, primitive: Primitive, values: list[Value], kind: Type) -> Value:
        args = [x.unwrapped().item() if x.node.weak else x.unwrapped() for x in values]
        with np.errstate(all="ignore"):
            found = computed_on_numpy(primitive, args, is_weak=False)
        return self.value(
            [*map(self.boxed, found.parts)] if isinstance(primitive, Joint) else found, kind
        )

    def create(self, like: Box, primitive: Primitive, args: Operands) -> Array:
        return self.apply(primitive, args)

    def name(self, x: Any, dtype: Any = None, order: Shape | None = None) -> str:
        """Return a name for ``x`` in this dtype, with its axes in ``order``, or as usual.

        A longer order adds axes in front, as broadcasting would.
        """
        x = self.boxed(x)
        order = tuple(range(x.ndim)) if order is None else order
        added = len(order) - x.ndim
        if added and (not x.ndim or order == tuple(sorted(order))):
            order, added = tuple(range(x.ndim)), 0
        dtype = x.dtype if dtype is None else np.dtype(dtype)
        if x.is_constant and x.size <= SMALL:
            array = x.unwrapped()[(None,) * added + (...,)].transpose(order)
            with np.errstate(all="ignore"):
                return self.graph.constant(array.astype(dtype), self._hint(x))
        name, own = self._weight(x, order) if x.is_constant else (x.node.content, x.order)
        if added:
            name = self.add("Unsqueeze", name, self.integers(range(added)))
            own = (*range(added), *(axis + added for axis in own))
        if own != order:
            name = self.add("Transpose", name, perm=[own.index(axis) for axis in order])
        return name if dtype == x.dtype else self.add("Cast", name, to=dtype)

    def _hint(self, x: Value) -> str:
        return self._weight_names.get(id(x.node.content), "constant")

    def _weight(self, x: Value, order: Shape) -> Stored:
        """Store a large array once, however it is tied, in the order of its first use."""
        array = x.node.content
        if id(array) not in self._weights:
            axes = tuple(map(x.order.index, order if len(order) == x.ndim else x.order))
            name = self.graph.constant(array.transpose(axes), self._hint(x))
            self._weights[id(array)] = array, Stored(name, axes)
        name, axes = self._weights[id(array)][1]
        return Stored(name, tuple(x.order[axis] for axis in axes))

    def vector(self, sizes: Iterable[Any]) -> str:
        """Return a name for a list of integers, such as a shape."""
        if is_fixed(sizes := tuple(sizes)):
            return self.integers(sizes)
        parts = (
            self.integers([n])
            if is_fixed(n)
            else self.add("Unsqueeze", self.name(n), self.integers([0]))
            for n in sizes
        )
        return self.add("Concat", *parts, axis=0)

    def require(self, holds: Array, message: str) -> None:
        """Make a runtime stop, with ``message`` as the name of the node, unless all are true."""
        if holds.is_constant and holds.unwrapped().all():
            return
        failures = self.add("ReduceSum", self.name(~holds, INT, holds.order), keepdims=0)
        self.guards += self.graph.add_several(
            "Gather", 1, self.integers([0]), failures, label=message
        )

    def guarded(self, x: Value) -> str:
        """Return a name for ``x`` that has no value until the guards so far have passed."""
        name = self.name(x)
        if self.guards:
            shape = self.add("Shape", name := self.add("Unsqueeze", name, self.integers([0])))
            for guard in dict.fromkeys(self.guards):
                shape = self.add("Add", shape, guard)
            name = self.add(
                "Squeeze", self.add("Reshape", name, shape, allowzero=1), self.integers([0])
            )
        return name


def shared_order(operands: Sequence[Value]) -> Shape:
    """Return the order for a result that ``operands`` broadcast to, which spares the largest."""
    ndim = max(x.ndim for x in operands)
    orders = (x.order for x in operands if x.ndim == ndim and not x.is_constant)
    return next((order for order in orders if order != tuple(range(ndim))), tuple(range(ndim)))


def without_axes(order: Shape, axes: Iterable[int]) -> Shape:
    kept = sorted(set(order) - set(axes))
    return tuple(kept.index(axis) for axis in order if axis in kept)


def channels_first(ndim: int) -> Shape:
    return 0, ndim - 1, *range(1, ndim - 1)

"""The recorded graph. Equal computations share one node, so a graph is compared by identity."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from flux.core.primitive import DType, Operands, Parametrised, Primitive, Stackable
from flux.core.sized import Sized
from flux.core.sizes import Size
from flux.dtypes import kind_of
from flux.ops.elementwise import gives_number
from flux.tree.leaves import Array, Shape


class Input(Sized):
    """The array with this ordinal among a run's arrays, with its strides in elements."""

    ordinal: int
    strides: Shape
    sized = ("strides",)


class DeviceInput(Input):
    """An input that is in a device's memory already."""


class Number(Parametrised):
    """The Python number with this ordinal among a run's numbers."""

    ordinal: int


class Identity(Stackable):
    """Its first operand, with a mark that only differentiation heeds."""

    def value(self, result: Array, *operands: Array) -> Array:
        return result

    decompose = value

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return g


watched = Identity()
"""Marks a source of a gradient."""


class RuleSlot(Identity):
    """Marks where a user's derivative, kept outside the graph, applies to the first operand."""

    ordinal: int


@dataclass(eq=False, slots=True, repr=False)
class Node:
    primitive: Primitive
    args: tuple["Node", ...]
    shape: Shape
    dtype: DType
    weak: bool = False
    """Whether it is a Python number, which takes on the dtype of the array beside it."""
    live: int = 0
    """A bit for each call of ``gradient`` whose sources it depends on, differentiably."""
    origin: Any = None
    """Under ``profile``, the source line that it came from."""
    varies: bool = field(init=False)
    """Whether its shape holds a ``Size``."""

    def __post_init__(self) -> None:
        self.varies = Size in map(type, self.shape)

    @staticmethod
    def of(primitive: Primitive, *args: "Node") -> "Node":
        shape, dtype = primitive.infer(*args)
        live = 0
        if primitive.differentiable and kind_of(dtype) in "fc":
            for arg in args:
                live |= arg.live
        return Node(primitive, args, shape, dtype, gives_number(primitive, args, dtype), live)

    def __repr__(self) -> str:
        return f"{self.primitive!r} -> {self.dtype}{list(self.shape)}"


Table = dict[Any, Any]
"""Every node that a function has recorded, by its primitive and operands, and every pure call."""


class Write(NamedTuple):
    """Overwrites an input with a value of its shape and dtype."""

    target: Node
    value: Node


Writes = tuple[tuple[Write, ...], ...]
"""Writes in bundles of one shape, such as a parameter and its optimiser state."""


class Graph(NamedTuple):
    """What one run must do. Nothing is written unless all ``checks`` pass."""

    nodes: list[Node]
    """Everything that the rest depends on, each after its operands."""
    outputs: tuple[Node, ...]
    checks: tuple[Node, ...]
    writes: Writes
    examples: int = 0
    """The size of the last ``vmap`` that was recorded, if any: a hint, which changes no value."""
    allows_coarse: bool = False
    """Whether a product may round its operands to bfloat16, where the device gains by that."""

    @staticmethod
    def of(
        program: Iterable[Node],
        outputs: tuple[Node, ...],
        checks: tuple[Node, ...],
        writes: Writes,
        examples: int,
    ) -> "Graph":
        """Gather what these depend on, in the order of ``program``."""
        written = (node for bundle in writes for write in bundle for node in write)
        position = {node: i for i, node in enumerate(dict.fromkeys(program))}
        nodes = sorted(ancestors([*outputs, *checks, *written]), key=lambda n: position.get(n, -1))
        return Graph(nodes, outputs, checks, writes, examples)


def written_ordinals(writes: Writes) -> Iterator[int]:
    """Yield the ordinal of each input that ``writes`` overwrite."""
    for bundle in writes:
        for write in bundle:
            yield write.target.primitive.ordinal  # type: ignore[attr-defined]


def ancestors(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """List ``roots`` and what they depend on, each after its operands, stopping at ``known``."""
    order: dict[Node, None] = {}
    pending = list(roots)[::-1]
    while pending:
        if (node := pending[-1]) not in order and node not in known:
            depth = len(pending)
            for arg in reversed(node.args):
                if arg not in order and arg not in known:
                    pending.append(arg)
            if len(pending) > depth:
                continue
            order[node] = None
        pending.pop()
    return list(order)


def use_counts(graph: Graph) -> Counter[Node]:
    """Count the nodes, outputs and writes that read each node."""
    written = (write.value for bundle in graph.writes for write in bundle)
    operands = (arg for node in graph.nodes for arg in set(node.args))
    return Counter(chain(operands, graph.outputs, written))


def name_of(node: Node) -> str:
    primitive = node.primitive
    return getattr(primitive, "name", None) or type(primitive).__name__.lower()

"""Recording a body, by calling a function once on arrays that stand for those of any lap."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from operator import attrgetter
from typing import Any, Never, Self

import numpy as np

from flux.core.box import Box, is_differentiated, is_traced
from flux.core.capture import capture, is_read_only
from flux.core.operands import as_array, unlabelled
from flux.core.primitive import DType, Operands, Primitive
from flux.core.sizes import Size
from flux.core.trace import Trace
from flux.dtypes import kind_of
from flux.errors import NeedsOneValue
from flux.indexing.write_log import settled
from flux.loops.body import Body, Step, Type
from flux.loops.custom import RecordedRule
from flux.numpy_api.surface import NumpySurface
from flux.tracker.tape import new_level, open_tapes, params_alive
from flux.tree.leaves import Array, OnDevice, Shape, device_name

_MOST_NODES = 2**14


class Role(IntEnum):
    """The kinds of input, in the order of their slots."""

    CARRIED, SCANNED, FIXED = range(3)


@dataclass(eq=False, slots=True)
class Node:
    primitive: Any
    """``None`` for an input."""
    args: tuple["Node", ...]
    shape: Shape
    dtype: DType
    weak: bool
    flows: bool
    """Whether a gradient may come to flow through it."""


_nodes: dict[tuple[Any, ...], Node] = {}
"""Those of recent bodies, so that recording one again infers no shapes."""


class LapArray(NumpySurface):
    """An array in the body of a loop. It has a shape and a dtype, and no numbers."""

    __slots__ = ()
    node: Node
    trace_: "BodyTrace"

    shape = property(attrgetter("node.shape"))
    dtype = property(attrgetter("node.dtype"))

    @property
    def device(self) -> str:
        return device_name(self.trace_.like)

    def lacks(self, dtype: Any) -> bool:
        return self.trace_.like is not None and self.trace_.like.lacks(dtype)

    def differentiated(self) -> bool:
        return self.node.flows

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)} (one for each lap)"

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return str(self)

    def for_buffer(self) -> Never:
        self.trace_.refuse_escape()
        raise buffer_error()

    def unwrapped(self) -> Never:
        self.trace_.refuse_escape()
        raise NeedsOneValue(
            "Inside scan, while_loop or a solver this array has a value for each lap, and the "
            "Python runs only once. So it cannot decide an `if` or a shape, become a plain array "
            "or number, or pass to a function that flux does not know. Use np.where for a branch, "
            "& and | for `and` and `or`, np.stack for np.array([a, b]), flux.gather(table, i) for "
            "table[i], and np.zeros_like(carry) for an array to write into. To see a value, "
            "return it among the outputs. Or else write a Python loop."
        )

    def released(self, into: str) -> Never:
        self.unwrapped()


def buffer_error() -> NeedsOneValue:
    return NeedsOneValue(
        "The body of a scan may not write to a Buffer, since its Python runs once and not on each "
        "lap. Keep that state in the carry. For a layer with running statistics, put it in "
        "flux.testmode, or use one without them, such as LayerNorm."
    )


class BodyTrace(Trace):
    """Notes each primitive. Any array from outside that meets one of its own becomes an input.

    What is computed from outside arrays alone never comes here, and so is done before the loop.
    """

    is_lazy = True
    like: Array = None
    """An input that is on a device, if any is."""

    def __init__(self) -> None:
        super().__init__(new_level())
        self._inputs: tuple[dict[Node, Any], ...] = tuple({} for _ in Role)
        """For each role, the inputs and what each stands for."""
        self._steps: dict[Node, None] = {}
        self._passed: frozenset[Node] = frozenset()
        self._seen: dict[Any, tuple[Any, Node]] = {}
        if len(_nodes) > _MOST_NODES:
            _nodes.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
        self._inputs, self._steps, self._seen, self.like = tuple({} for _ in Role), {}, {}, None

    def input(self, role: Role, kind: Type, operand: Any, flows: bool = False) -> LapArray:
        return LapArray(None, self._input(role, kind, operand, flows), self)

    def _input(self, role: Role, kind: Type, operand: Any, flows: bool) -> Node:
        key = role, len(self._inputs[role]), kind, flows
        node = _nodes.get(key) or _nodes.setdefault(key, Node(None, (), *kind, flows))
        self._inputs[role][node] = operand
        if self.like is None and isinstance(operand, Box) and operand.device != "cpu":
            self.like = operand
        return node

    def carry(self, first: Array) -> LapArray:
        # Whether a tracked array reaches it is not known until the whole lap has been seen.
        kind = Type.of(first)
        flows = kind_of(kind.dtype) in "fc" and bool(open_tapes() or params_alive)
        return self.input(Role.CARRIED, kind, first, flows)

    def row(self, stack: Array) -> LapArray:
        return self.input(Role.SCANNED, Type.of(stack).row, stack, is_differentiated(stack))

    def node_of(self, x: Array, beside: Operands = ()) -> Node:
        """Return the node of one of its own arrays, or of an input that holds any other."""
        if isinstance(x, Box) and x.trace_ is self:
            return x.node  # type: ignore[no-any-return]
        if type(x) in (float, Size) or (type(x) is int and abs(x) < 2**63):
            return self._input(Role.FIXED, Type.of(x), x, False)
        return self._traced(settled(x)) if is_traced(x) else self._plain(x, beside)

    def _traced(self, x: Box) -> Node:
        """A read may have cut a recording since ``x`` was last used, and its nodes mean anew."""
        kept, node = self._seen.get(key := (id(x.node), id(x.inner)), (None, None))
        if kept is None or node is None or kept.node is not x.node or kept.trace_ is not x.trace_:
            kept = x.snapshot()
            node = self._input(Role.FIXED, Type.of(kept), kept, kept.differentiated())
            self._seen[key] = kept, node
        return node

    def _plain(self, x: Any, beside: Operands) -> Node:
        """The body may have written to ``x`` since it last used it."""
        if type(x) in (int, complex):  # too wide to pass as a number, so give it its dtype now
            dtypes = (arg.dtype for arg in beside if hasattr(arg, "dtype"))
            x = np.asarray(x, np.result_type(x, *dtypes))
        x = as_array(unlabelled(x))
        key = id(x), x.write_mark(0) if isinstance(x, OnDevice) else None
        _, node = self._seen.get(key, (None, None))
        if node is None or not (
            isinstance(x, Box) or _are_equal(x, self._inputs[Role.FIXED][node])
        ):
            kept = x if is_read_only(x) else capture(x)
            node = self._input(Role.FIXED, Type.of(x), kept, False)
            self._seen[key] = x, node
        return node

    def apply(self, primitive: Primitive, args: Operands) -> Array:
        if higher := self.outranked_by(args):
            return higher.apply(primitive, args)
        if not self.open:
            self.refuse_escape()
        if primitive.per_call:
            return self.customised(primitive, args)
        key: Any = (primitive,)
        for arg in args:
            key += (
                arg.node
                if type(arg) is LapArray and arg.trace_ is self
                else self.node_of(arg, args),
            )
        if (node := _nodes.get(key)) is None:
            nodes = key[1:]
            kind = Type.inferred(primitive, nodes)
            flows = primitive.differentiable and kind_of(kind.dtype) in "fc"
            node = Node(primitive, nodes, *kind, flows and any(arg.flows for arg in nodes))
            node = _nodes.setdefault(key, node)
        self._steps[node] = None
        return LapArray(None, node, self)

    def customised(self, rule: Primitive, args: Operands) -> Array:
        """Apply a primitive that carries a derivative of the user's."""
        result, *tracked = args
        plain = [x.detached() if isinstance(x, Box) else x for x in args]
        with BodyTrace() as inner:
            g = inner.input(Role.CARRIED, Type.of(result), None)
            found = {i: rule.vjp(i, g, plain[0], plain) for i in range(1, len(args))}
            shares = {i: share for i, share in found.items() if share is not None}
            back, (_, *remembered) = inner.finish([*shares.values()])
        return self.apply(
            RecordedRule.of(back, tuple(shares), getattr(rule, "is_hook", False)),
            [result, *tracked, *remembered],
        )

    def create(self, like: Box, primitive: Primitive, args: Operands) -> Array:
        return self.apply(primitive, args)

    def rebind(self, box: Box, new: Array) -> None:
        is_newer = isinstance(new, Box) and new.trace_.level >= self.level
        super().rebind(box, new if is_newer else LapArray(None, self.node_of(new), self))

    def refuse_escape(self) -> None:
        if not self.open:
            raise NeedsOneValue(
                "This array has a value for each lap of a scan that has ended: it was stored "
                "outside the body. Return it from the body instead, in the carry or as an output."
            )

    def is_argument(self, box: Box) -> bool:
        return box.node.primitive is None

    def operands_of(self, box: Box, with_values: bool = False) -> Iterator[Array]:
        fixed = self._inputs[Role.FIXED]
        return (fixed[n] if n in fixed else LapArray(None, n, self) for n in box.node.args)

    def laid_out(self, node: Node) -> Array:
        """Only strides are asked for, so zeros serve for the numbers."""
        values = {n: np.zeros(n.shape, n.dtype) for inputs in self._inputs for n in inputs}
        for step in self._steps:
            if node in values:
                break
            values[step] = np.zeros(step.shape, step.dtype)
            with suppress(Exception), np.errstate(all="ignore"):  # zeros may fail a check
                values[step] = step.primitive.value(*(values[arg] for arg in step.args))
        return values[node]

    def operand_of(self, node: Node, role: Role) -> Any:
        """Return what ``node`` stands for, if it is an input of this kind."""
        return self._inputs[role].get(node)

    def forget_checks(self) -> None:
        """Let the checks so far be dropped if their values are not used. They have run before."""
        self._passed = frozenset(self._steps)

    def finish(self, outputs: Sequence[Array]) -> tuple[Body, list[Any]]:
        """Return the body that gives ``outputs``, and what each of its inputs stands for.

        It has every carried input, and of the rest those that are used, but at least one row.
        """
        results = tuple(map(self.node_of, outputs))
        inputs = tuple(map(tuple, self._inputs))
        body, used = _body_of(inputs, tuple(self._steps), results, self._passed)
        return body, [self._inputs[role][node] for role, node in used]


@functools.lru_cache(maxsize=256)
def _body_of(
    inputs: tuple[tuple[Node, ...], ...],
    nodes: tuple[Node, ...],
    results: tuple[Node, ...],
    passed: frozenset[Node],
) -> tuple[Body, list[tuple[Role, Node]]]:
    needed = {*results, *inputs[Role.CARRIED]}
    for node in reversed(nodes):
        if node in needed or (node.primitive.is_check and node not in passed):
            needed.update((node, *node.args))
    if needed.isdisjoint(inputs[Role.SCANNED]):
        needed.update(inputs[Role.SCANNED][:1])
    used = [(role, node) for role in Role for node in inputs[role] if node in needed]
    slots = {node: slot for slot, (_, node) in enumerate(used)}
    steps = []
    for node in filter(needed.__contains__, nodes):
        steps.append(Step(node.primitive, tuple([slots[arg] for arg in node.args])))
        slots[node] = len(slots)
    carried, scanned, fixed = (sum(own is role for own, _ in used) for role in Role)
    return Body(carried, scanned, fixed, tuple(steps), tuple([slots[n] for n in results])), used


def _are_equal(x: Array, kept: Array) -> bool:
    return x is kept or (x.shape == kept.shape and bool((x == kept).all()))

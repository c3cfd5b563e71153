"""Where the arrays of a loop lie on each lap, so that its body is lowered like any other graph."""

from collections.abc import Container, Iterable, Sequence
from itertools import pairwise
from typing import Any

from flux.compiler.graph import Graph, Input, Node, Number
from flux.compiler.laps import outermost
from flux.compiler.program import Cursor, Home, Loop, Ref, Step, Storage
from flux.core.joint import Result
from flux.core.primitive import Primitive
from flux.loops.conditional import While
from flux.loops.primitive import Scan
from flux.ops.shapes import Layout


def body_graph(node: Node, results: Iterable[int] | None = None) -> tuple[Graph, list[Node]]:
    """Return the graph that gives one lap's part of some of a loop's results, and its inputs."""
    scan: Any = node.primitive
    nodes = [
        Node(Number(i) if isinstance(arg.primitive, Number) else Input(i, ()), (), *kind)
        for i, (arg, kind) in enumerate(zip(node.args, scan.lap_types(node.args), strict=True))
    ]
    for primitive, slots in scan.body.steps:
        nodes.append(Node.of(primitive, *(nodes[slot] for slot in slots)))
    results = range(scan.count) if results is None else results
    outputs = tuple(nodes[scan.body.outputs[k]] for k in results)
    checks = tuple(each for each in nodes if each.primitive.is_check)
    return Graph.of(nodes, outputs, checks, (), 0), nodes[: scan.body.inputs]


class LoopLayout:
    """Gives places to a loop's ``results``, and to the ``inputs`` and ``outputs`` of its body.

    A carried array moves along a stack that has one more row than there are laps, if its values
    are wanted anyway. Otherwise it goes back and forth between two rows, or if it is ``staying``,
    is changed where it lies. That of a ``While`` must stay, so a lap's outputs are moved there.
    """

    def __init__(
        self,
        node: Node,
        operands: Sequence[Ref],
        homes: dict[Primitive, Ref],
        first: int,
        staying: Container[int] = (),
    ) -> None:
        """``homes`` has places for some results. ``first`` counts the cursors of outer loops."""
        scan: Scan = node.primitive  # type: ignore[assignment]
        body, types = scan.body, scan.infer_all(*node.args)
        self.laps, self._reverse, self._first = scan.laps(node.args), scan.reverse, first
        self.cursors: list[Cursor] = []
        self.copies: list[tuple[Ref, Ref]] = []
        """To make before the loop."""
        self.alternating: list[int] = []
        self.inputs: dict[int, Ref] = {}
        self.outputs: dict[int, Ref] = {}
        """Where a lap stores its part of each result, unless that is a stack of a carry."""
        self.results: dict[int, Ref] = {}

        carries, scanned, fixed = body.parted(operands)
        stacks = {slot: k for k, slot in enumerate(body.stacked, body.carried)}
        # As in ``old, new = new, f(old, new)``, where the one is only a row behind the other.
        passed_on = enumerate(body.outputs[: body.carried])
        followers = {
            k: j for j, k in passed_on if k < body.carried and k in stacks and j not in stacks
        }
        for k, start in enumerate(carries):
            if isinstance(scan, While):
                self._stay(k, start)
                self.outputs[k] = Ref.fresh(Home.TEMPORARY, start.layout.shape, start.dtype)
                continue
            before = stacks.pop(k, None)
            after = stacks.pop(body.outputs[k], None) if body.outputs[k] >= body.inputs else None
            if k in staying:
                self._stay(k, start)
            elif before is not None or after is not None:
                line = [k, followers[k]] if k in followers else [k]
                self._keep_history({j: carries[j] for j in line}, before, after)
            elif k not in followers.values():
                self._alternate(k, start)
        self.inputs |= enumerate([*map(self._along, scanned), *fixed], body.carried)
        for k, kind in enumerate(types):
            if k not in self.results:
                self.results[k] = homes.get(Result(k)) or Ref.fresh(
                    Home.TEMPORARY, kind.shape, kind.dtype
                )
                self.outputs[k] = self._along(self.results[k])

    def _stay(self, k: int, start: Ref) -> None:
        """It has a cursor all the same, since passes take all else from outside for unchanging."""
        place = self.results[k] = Ref.fresh(Home.TEMPORARY, start.layout.shape, start.dtype)
        self.copies.append((start, place))
        self.inputs[k] = self.outputs[k] = self._cursor(place, 0)

    def _alternate(self, k: int, start: Ref) -> None:
        """The last lap writes the first row. Which the first lap reads depends on the length."""
        rows = Ref.fresh(Home.TEMPORARY, (2, *start.layout.shape), start.dtype)
        step = rows.layout.strides[0]
        self.alternating.append(k)
        self.copies.append((start, rows))
        self.inputs[k] = self._cursor(_row(rows, 0), step, alternates=True)
        self.outputs[k] = self._cursor(_row(rows, 1), -step, alternates=True)
        self.results[k] = _row(rows, 0)

    def _keep_history(self, line: dict[int, Ref], before: int | None, after: int | None) -> None:
        """``line`` has the start of a carry, and of any that follows it.

        The results ``before`` and ``after`` stack the first as each lap finds it and leaves it.
        """
        (leader, like), *_ = line.items()
        rows = Ref.fresh(Home.TEMPORARY, (self.laps + len(line), *like.layout.shape), like.dtype)
        by_age = [_rows(rows, first, self.laps) for first in range(len(line) + 1)]
        by_age = by_age if self._reverse else by_age[::-1]
        first, last = (self.laps - 1, 0) if self._reverse else (0, self.laps - 1)
        for (k, start), (left, found) in zip(line.items(), pairwise(by_age), strict=True):
            self.copies.append((start, _row(found, first)))
            self.inputs[k], self.results[k] = self._along(found), _row(left, last)
        self.outputs[leader] = self._along(by_age[0])
        self.results |= {k: by_age[age] for age, k in enumerate((after, before)) if k is not None}

    def _along(self, stack: Ref) -> Ref:
        step = stack.layout.strides[0]
        if self._reverse:
            return self._cursor(_row(stack, self.laps - 1), -step)
        return self._cursor(_row(stack, 0), step)

    def _cursor(self, start: Ref, step: int, alternates: bool = False) -> Ref:
        storage = Storage(Home.LAP, self._first + len(self.cursors), start.storage.nbytes)
        self.cursors.append(Cursor(storage, start, step * start.dtype.itemsize, alternates))
        return Ref(storage, start.dtype, start.layout._replace(offset=0))


def in_place(steps: list[Step], old: Ref, new: Ref, copy: list[Step]) -> list[Step] | None:
    """Return a lap that stores a carry over its ``old`` value, unless that is read too late.

    ``copy`` is what would copy the old to the new.
    """
    units = [*outermost(steps)]
    uses = [{ref.storage for i in unit for ref in steps[i].refs} for unit in units]
    last = max((i for i, own in enumerate(uses) if old.storage in own), default=0)
    if any(new.storage in own for own in uses[:last]):
        return None
    if uses and {old.storage, new.storage} <= uses[last]:
        found = steps[at := units[last].start]
        if not any(type(found) is type(x) and found[1:-1] == x[1:-1] for x in copy):
            return None
        steps = [*steps[:at], *steps[at + 1 :]]

    def moved(ref: Ref) -> Ref:
        return ref._replace(storage=old.storage) if ref.storage is new.storage else ref

    return [
        step._replace(cursors=tuple(c._replace(start=moved(c.start)) for c in step.cursors))
        if isinstance(step, Loop)
        else step._replace(refs=tuple(map(moved, step.refs)))  # type: ignore[arg-type]
        for step in steps
    ]


def _row(stack: Ref, i: int) -> Ref:
    shape, strides, offset = stack.layout
    return stack.seen_as(Layout(shape[1:], strides[1:], offset + i * strides[0]))


def _rows(stack: Ref, first: int, count: int) -> Ref:
    shape, strides, offset = stack.layout
    return stack.seen_as(Layout((count, *shape[1:]), strides, offset + first * strides[0]))

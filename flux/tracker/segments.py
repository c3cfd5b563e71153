"""Stretches of a tape whose values are dropped, and computed again on the way back."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from flux.core.box import Box
from flux.core.primitive import Operands, Parametrised, Primitive
from flux.ops.shapes import Layout, View
from flux.tracker.nodes import Hollow
from flux.tree.leaves import Array

follower: ContextVar[Callable[[Any, str], None] | None] = ContextVar("follower", default=None)
"""Under ``profile``: is told of each node that a backward pass comes to, and then of ``None``."""


class Segment(NamedTuple):
    start: int
    stop: int


class _Afresh(View, Parametrised):
    """Its operand. A compiler would otherwise see the repeated work, and keep the first results."""

    segment: Segment

    def value(self, x: Array) -> Array:
        return x

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return g

    def layout(self, source: Layout) -> Layout:
        return source

    def over_batch(self, size: int) -> Primitive:
        return self


def forget(nodes: Sequence[Any], segment: Segment) -> None:
    inside = {n for n in nodes[segment.start : segment.stop] if n.primitive and n.out is not None}
    for node in inside:
        node.out = Hollow(node.out)
        for i, parent in node.parents:
            if parent in inside:
                node.args[i] = None


def newest_first(nodes: Sequence[Any], segments: Sequence[Segment]) -> Iterator[Any]:
    """Yield a tape's nodes for the backward pass, with the values of one segment at a time."""
    ending, starting = defaultdict(list), defaultdict(list)
    for number, segment in reversed(list(enumerate(segments))):  # outer ones were closed later
        ending[segment.stop].append(number)
        starting[segment.start].append(segment)
    for position in reversed(range(len(nodes))):
        for number in ending.get(position + 1, ()):
            recompute(nodes, segments[number])
            for inner in _inside(segments, number):
                forget(nodes, inner)
        _tell(nodes[position], "backward")
        yield nodes[position]
        for segment in starting.get(position, ()):
            forget(nodes, segment)
    _tell(None, "forward")


def _tell(node: Any, phase: str) -> None:
    if (follow := follower.get()) is not None:
        follow(node, phase)


def _inside(segments: Sequence[Segment], number: int) -> Iterator[Segment]:
    for earlier in reversed(range(number)):
        if segments[earlier].start < segments[number].start:
            return
        yield segments[earlier]


def recompute(nodes: Sequence[Any], segment: Segment) -> None:
    done = set()
    for node in nodes[segment.start : segment.stop]:
        if node.primitive is None:
            continue
        _tell(node, "recompute")
        operands = list(node.args)
        for i, parent in node.parents:
            if parent in done or operands[i] is None:
                operands[i] = node.args[i] = parent.out
            elif isinstance(operands[i], Box):
                operands[i] = _Afresh(segment)(operands[i])
        node.out = node.primitive(*operands)
        done.add(node)

"""Gradients inside a recording, where the graph itself is the tape."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import ref

from flux.compiler.builder import GraphBuilder, RecordedArray
from flux.compiler.graph import Node, RuleSlot, watched
from flux.core.box import Box
from flux.dtypes import kind_of
from flux.fast_paths import fast_path
from flux.ops.gathering import Rows
from flux.ops.shapes import Patch
from flux.system.garbage import without_collections
from flux.tracker.backward import backpropagate, unit_seed
from flux.tracker.nodes import Node as TapeNode
from flux.tracker.segments import Segment, forget
from flux.tracker.tape import BaseTape
from flux.tree.leaves import Array

Seeds = dict[Node, Node | None]
"""The gradient that arrives at each of some nodes. ``None`` is a gradient of one."""


class Derived(NamedTuple):
    grads: list[Node | None]
    """One for each source."""
    parts: list[tuple[Node, Patch | Rows]]
    """If asked for: the shares of small slices and gathers of a source, which ``grads`` lack."""


class GraphTape(BaseTape):
    """One call of ``gradient`` on recorded arrays. Its forward pass is recorded like any other.

    A bit of ``Node.live`` marks what depends on its sources. The backward pass is derived once for
    each forward graph, by the engine that eager code uses, and later calls splice it in.
    """

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__()
        self._builder, self.bit = builder, 1 << len(builder.tapes)
        self.nodes, self._start = builder.nodes, len(builder.nodes)
        builder.tapes.append(self)
        builder.differentiating |= self.bit

    def watch_all(self, values: list[Array]) -> list[Any]:
        # An array that is watched twice, or met again in the batch, stands apart each time.
        nodes, table = self._builder.nodes_of(values), self._builder.table
        key = GraphTape, self.bit, len(self.nodes) - self._start, *nodes
        if key not in table:
            table[key] = [
                Node(watched, (x,), x.shape, x.dtype, live=x.live | self.bit) for x in nodes
            ]
        self.nodes += table[key]
        return [*map(self._builder.box, table[key])]

    def owns(self, x: Any) -> bool:
        return type(x) is RecordedArray and x.trace_ is self._builder and x.node.live & self.bit > 0

    def value_at(self, node: Node) -> Array:
        return self._box(node)

    def _box(self, node: Node) -> Array:
        return RecordedArray(None, node, self._builder)

    def untracked(self, x: Box) -> Array:
        return self._builder.box(x.node)

    @fast_path
    def gradients(self, grads: list[Array], sources: Sequence[Node]) -> list[Array]:
        for i, g in enumerate(grads):
            if g is None or g.node.dtype != sources[i].dtype:
                return super().gradients(grads, sources)
        self._builder.boxes += map(ref, grads)
        return grads

    def forget(self, segment: Segment) -> None:
        self.segments.append(Segment(segment.start - self._start, segment.stop - self._start))

    def release(self) -> None:
        self.open = False
        self._builder.differentiating &= ~self.bit

    def backward(self, loss: Box, sources: Sequence[Node], seed: Array = None) -> list[Array]:
        """The results are not among the builder's boxes, so a plan need not store them."""
        self.release()
        found = self.derived({loss.node: None if seed is None else seed.node}, sources)
        return [node and self._box(node) for node in found.grads]

    def derived(self, seeds: Seeds, sources: Sequence[Node], in_parts: bool = False) -> Derived:
        """Add the backward pass from ``seeds`` to the graph."""
        builder = self._builder
        if builder.rules:  # a user's derivative is Python, and so must run on every call
            return self._derive(seeds, sources, in_parts)
        key = *seeds.items(), *sources, *self.segments, self.bit, builder.differentiating, in_parts
        return builder.memoised(key, self._derive_for_good, seeds, sources, in_parts)

    def _derive_for_good(self, seeds: Seeds, sources: Sequence[Node], in_parts: bool) -> Derived:
        with without_collections():
            return self._derive(seeds, sources, in_parts)

    def _derive(self, seeds: Seeds, sources: Sequence[Node], in_parts: bool) -> Derived:
        builder = self._builder
        taped = {source: TapeNode(None, self._box(source)) for source in sources}
        positions = [-1] * len(taped)
        for position, node in enumerate(self.nodes[self._start :]):
            if node.live & self.bit and node not in taped:
                parents = [(i, taped[arg]) for i, arg in enumerate(node.args) if arg in taped]
                rule = node.primitive
                rule = builder.rules[rule.ordinal] if isinstance(rule, RuleSlot) else rule
                out, *args = map(self._box, (node, *node.args))
                taped[node] = TapeNode(rule if parents else None, out, args, parents)
                positions.append(position)
        nodes = list(taped.values())
        spans = (Segment(*(bisect_left(positions, end) for end in each)) for each in self.segments)
        segments = [span for span in spans if span.start < span.stop]
        for segment in segments:
            forget(nodes, segment)
        given = {
            taped[node]: unit_seed(self._box(node)) if seed is None else self._box(seed)
            for node, seed in seeds.items()
        }
        parts: dict[Node, list[Any]] = {
            x: [] for x in sources if in_parts and kind_of(x.dtype) == "f"
        }
        grads = backpropagate(nodes, given, segments, apart={taped[x]: parts[x] for x in parts})

        def node_of(g: Array) -> Node:
            return builder.nodes_of([g])[0]

        return Derived(
            [None if (g := grads.get(taped[x])) is None else node_of(g) for x in sources],
            [(source, mapped(node_of, part)) for source in parts for part in parts[source]],
        )


def mapped(f: Callable[[Any], Any], part: Patch | Rows) -> Patch | Rows:
    """Apply ``f`` to the arrays of a sparse gradient."""
    if isinstance(part, Patch):
        return Patch(part.place, f(part.values))
    return Rows(list(map(f, part.indices)), f(part.values))

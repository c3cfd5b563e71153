"""The gradient of a function that reads values: one backward pass for each of its stretches."""

from collections.abc import Sequence
from typing import Any
from weakref import ref

from flux.compiler.derivation import Derived, GraphTape, Seeds, mapped
from flux.compiler.graph import Node
from flux.compiler.stretches.arrivals import Arrivals
from flux.compiler.stretches.builder import StretchBuilder
from flux.compiler.stretches.carried import Carried, Stretch
from flux.core.box import Box
from flux.core.sizes import present
from flux.tracker.segments import Segment
from flux.tree.leaves import Array


class StretchTape(GraphTape):
    """It goes back to each stretch that the loss depends on, the latest first.

    There it records that stretch's backward pass, like any other work, so a gradient of a higher
    order finds only more stretches. What has come back so far is carried in, and added to.
    """

    _builder: StretchBuilder
    _spanning = 0  # the checkpoints in progress that began in an earlier stretch

    def __init__(self, builder: StretchBuilder) -> None:
        super().__init__(builder)
        self._sources: list[Node] = []
        self._moved: dict[Node, Carried] = {}  # the sources, once their stretch has ended
        self._stretches: list[ref[Stretch]] = []
        self._aliases: dict[Node, Node] = {}  # sources that have been renamed, by their new nodes

    def watch_all(self, values: list[Array]) -> list[Any]:
        boxes = super().watch_all(values)
        self._sources += self.nodes[len(self.nodes) - len(boxes) :]
        return boxes

    def are_sources(self, boxes: list[Any], sources: list[Node]) -> bool:
        if not self._stretches:
            return super().are_sources(boxes, sources)
        origins = self._builder.origins
        pairs = zip(boxes, sources, strict=True)
        return all(origins.get(box.node, box.node) is self._moved[node] for box, node in pairs)

    def value_at(self, node: Node) -> Array:
        return self._builder.glimpse(self._moved.get(node, node))

    def unmoved(self) -> list[Node]:
        return [] if self._stretches else self._sources

    def move(self, stretch: Stretch, carried: dict[Node, Carried]) -> None:
        """Go on to a new stretch."""
        self._moved = self._moved or {source: carried[source] for source in self._sources}
        self._stretches.append(ref(stretch))
        self._start, self._spanning, self.segments = 0, self.checkpoints, []

    def follow(self, renamed: dict[Node, Node]) -> None:
        for node, source in self._spellings().items():
            if renamed.get(node, node) is not node:
                self._aliases[renamed[node]] = source

    def _spellings(self) -> dict[Node, Node]:
        return {source: source for source in self._sources} | self._aliases

    def checkpointed(self) -> list[Segment]:
        """Return the segments of this stretch. A checkpoint that is in progress takes it all."""
        spans = [Segment(start + self._start, stop + self._start) for start, stop in self.segments]
        return [*spans, Segment(0, len(self.nodes))] if self.checkpoints else spans

    def forget(self, segment: Segment) -> None:
        if self.checkpoints < self._spanning:
            segment, self._spanning = segment._replace(start=0), self.checkpoints
        super().forget(segment)

    def release(self) -> None:
        super().release()
        for reference in self._stretches:
            if (stretch := reference()) is not None:
                stretch.release()
        self._moved, self._stretches = {}, []

    def backward(self, loss: Box, sources: Sequence[Node], seed: Array = None) -> list[Array]:
        builder = self._builder
        super().release()
        if not self._stretches:
            found = self.derived({loss.node: None}, sources)
            return [node and builder.glimpse(node) for node in found.grads]
        arrivals = Arrivals(sources)
        if isinstance(end := builder.origins.get(loss.node, loss.node), Carried):
            arrivals.of(end.stretch).dense[end.node] = None
        else:
            with builder.uncut():
                self._pass_back({end: None}, arrivals)
        for stretch, sums in arrivals:
            builder.cut(back_to=stretch)
            stretch.release()
            with builder.uncut():
                seeds, renamed = sums.completed(builder), builder.renamed
                for node in [*seeds] if renamed else ():
                    seeds[renamed[node]] = seeds.pop(node)
                self._pass_back(seeds, arrivals)
        if not builder.has_plan:
            builder.cut()
        return list(map(arrivals.totals.completed(builder).get, sources))

    def _pass_back(self, seeds: dict[Node, Array], arrivals: Arrivals) -> None:
        """Take the gradients at some nodes of the present stretch back to its inputs."""
        builder = self._builder
        ends = {
            node: (arrivals.at(origin), origin.node)
            for node, origin in builder.origins.items()
            if self in origin.tapes
        }
        in_parts = bool(ends or arrivals.totals.parts) and not builder.differentiating
        if self._aliases or self._sources[0] in self.nodes:
            here, sources = {*self.nodes}, self._spellings().items()
            ends |= {node: (arrivals.totals, source) for node, source in sources if node in here}
        for node, (sums, key) in ends.items():
            if key in sums.dense:
                seeds[node] = sums.dense.pop(key)
        given: Seeds = {n: None if g is None else builder.node_of(g, n) for n, g in seeds.items()}
        seeds.clear()  # or the next cut would keep them
        grads, parts = self.derived(given, [*ends], in_parts)
        for (sums, key), g in zip(ends.values(), grads, strict=True):
            if g is not None:
                sums.add(key, builder.glimpse(g))
        for node, part in parts:
            sums, key = ends[node]
            sums.add_part(key, present(node.shape), mapped(builder.glimpse, present(part)))

    def _derive(self, seeds: Seeds, sources: Sequence[Node], in_parts: bool) -> Derived:
        with self._builder.uncut():  # a user's derivative may read
            return super()._derive(seeds, sources, in_parts)

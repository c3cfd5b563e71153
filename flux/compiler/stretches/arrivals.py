"""The gradients that a backward pass has so far brought back to earlier stretches."""

import heapq
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from flux.compiler.derivation import mapped
from flux.compiler.graph import Node
from flux.compiler.stretches.builder import StretchBuilder
from flux.compiler.stretches.carried import Carried, Stretch
from flux.core.box import concrete
from flux.ops.gathering import Rows
from flux.ops.shapes import Patch
from flux.tracker.backward import joined, merged
from flux.tree.leaves import Array, Shape


class Sums:
    """The gradients of some nodes of one stretch.

    A lap that reads a row of a large array must not pay for all of it. So such shares are kept
    apart until all have come, and are then merged outside any graph, as their number varies.
    """

    def __init__(self) -> None:
        self.dense: dict[Node, Array] = {}
        self.parts: dict[Node, tuple[Shape, list[Patch | Rows]]] = {}

    def add(self, node: Node, g: Array) -> None:
        self.dense[node] = self.dense[node] + g if node in self.dense else g

    def add_part(self, node: Node, shape: Shape, part: Patch | Rows) -> None:
        self.parts.setdefault(node, (shape, []))[1].append(part)

    def completed(self, builder: StretchBuilder) -> dict[Node, Array]:
        """Return the whole gradient of each node."""

        def recorded(value: Array) -> Array:
            return builder.glimpse(builder.add_input(value))

        while self.parts:
            node, (shape, parts) = self.parts.popitem()
            like, values = SimpleNamespace(shape=shape), [mapped(concrete, part) for part in parts]
            if patches := [part for part in values if isinstance(part, Patch)]:
                self.add(node, recorded(merged(like, None, patches)))
            rows = [part for part in values if isinstance(part, Rows)]
            for depth in sorted({len(part.indices) for part in rows}):
                # The scatter is left to the graph, where an update may take only its rows.
                found = joined([part for part in rows if len(part.indices) == depth], shape)
                self.add(node, merged(like, None, [mapped(recorded, found)]))
        return self.dense


class Arrivals:
    def __init__(self, sources: Sequence[Node]) -> None:
        self._sources = set(sources)
        self.totals = Sums()
        """Those of the sources."""
        self._sums: dict[Stretch, Sums] = {}
        self._queue: list[tuple[int, Stretch]] = []

    def at(self, carried: Carried) -> Sums:
        """Return the sums among which the gradient of ``carried`` belongs."""
        return self.totals if carried.node in self._sources else self.of(carried.stretch)

    def of(self, stretch: Any) -> Sums:
        if stretch not in self._sums:
            self._sums[stretch] = Sums()
            heapq.heappush(self._queue, (-stretch.serial, stretch))
        return self._sums[stretch]

    def __iter__(self) -> Iterator[tuple[Stretch, Sums]]:
        """Yield each stretch that has any, the latest first, while more arrive."""
        while self._queue:
            stretch = heapq.heappop(self._queue)[1]
            if (sums := self._sums.pop(stretch)).dense or sums.parts:
                yield stretch, sums

"""What outlasts a stretch: the values that it computed, and what a backward pass needs of it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from flux.compiler.graph import Input, Node, ancestors
from flux.compiler.stretches.layouts import Fixer, evaluate_fixed
from flux.core.primitive import Primitive
from flux.core.sizes import present
from flux.tree.leaves import Array

_serial = itertools.count().__next__


class Carried(Node):
    """A value from an earlier stretch. No graph holds one: at its first use it becomes an input.

    For a few primitives it notes how it was made, as ``needs.py`` says.
    """

    primitive = Primitive()
    args: tuple["Carried", ...] = ()
    varies = False

    stretch: "Stretch | None" = None
    """Where its gradient goes, if it has one: to ``node`` there."""
    tapes: Sequence[Any] = ()
    is_borrowed = False
    """Whether its value shares the memory of an input, which may be written to."""
    is_argument = False
    cut = 0
    """Which of the call's cuts made it."""
    place: Any = None
    """Unless eager code would hold it in C order: where to find out its strides."""

    def __init__(self, node: Node, value: Array | None, fixed: Fixer = present) -> None:
        self.node, self.value, self.dtype, self.weak = node, value, node.dtype, node.weak
        self.shape, self.origin = fixed(node.shape) if node.varies else node.shape, node.origin

    @property
    def live(self) -> int:  # type: ignore[override]
        """Once a gradient is taken, a later one may be given its bit."""
        bits = 0
        for tape in self.tapes:
            if tape.open:
                bits |= tape.bit
        return bits

    def computed(self) -> Array:
        """Return the value. One that a loss has looked back for may not have been stored."""
        if self.value is None:
            if self.stretch is None:
                raise RuntimeError("This array has no value: the line that made it failed.")
            self.value = self.stretch.value_of(self.node)
        return self.value

    def replace_arrays(self, replacement: Callable[[Array], Array]) -> None:
        self.value = replacement(self.value)


class Stretch:
    """A builder as it was at a cut. Going back to it makes its nodes mean the same again."""

    def __init__(self, builder: Any) -> None:
        self.serial = _serial()
        self.arrays, self.numbers = [*builder.arrays], [*builder.numbers]
        self.nodes, self.rules, self.tapes = [*builder.nodes], [*builder.rules], [*builder.tapes]
        self.has_plan: bool = builder.has_plan
        self.known: dict[Node, Array] = builder.known
        self.origins: dict[Node, Carried] = builder.origins
        self.layouts, self.held = builder.layouts, [*builder.held.values()]
        self.segments = {tape: tape.checkpointed() for tape in self.tapes if tape.open}

    def carry(self, node: Node, value: Array | None) -> Carried:
        """Return the value of ``node`` for later stretches, with the way back to this one."""
        carried = Carried(node, value, self.layouts.fixed)
        carried.stretch = self
        carried.tapes = [tape for tape in self.segments if node.live & tape.bit]
        return carried

    def value_of(self, node: Node) -> Array:
        values, fixed = dict(self.known), self.layouts.fixed
        numbers = list(map(fixed, self.numbers))
        for each in ancestors([node], self.known):
            evaluate_fixed(each, values, self.arrays, numbers, fixed)
        return values[node]

    def replace_arrays(self, replacement: Callable[[Array], Array]) -> None:
        for ordinal in self._read if self.arrays else ():
            self.arrays[ordinal] = replacement(self.arrays[ordinal])

    @functools.cached_property
    def _read(self) -> list[int]:
        sources = (node.primitive for node in ancestors(self.nodes))
        return [source.ordinal for source in sources if isinstance(source, Input)]

    def release(self) -> None:
        """Let go of all values, and of earlier stretches, unless a gradient has yet to come."""
        if not any(tape.open for tape in self.segments):
            self.arrays, self.rules, self.known, self.origins = [], [], {}, {}

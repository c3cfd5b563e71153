"""Bringing values from earlier stretches into the present one, and looking back at their making."""

from collections.abc import Iterator, Sequence
from typing import Any
from weakref import ref

from flux.compiler.builder import GraphBuilder, RecordedArray
from flux.compiler.graph import DeviceInput, Input, Node, Table, watched
from flux.compiler.stretches.carried import Carried, Stretch
from flux.compiler.stretches.layouts import Layouts, Place
from flux.core.box import Box
from flux.core.primitive import Primitive
from flux.core.sizes import present
from flux.fast_paths import fast_path
from flux.ops.shapes import Layout
from flux.tracker.singular.squares import ROOTS
from flux.tree.leaves import Array, OnDevice


class Carrier(GraphBuilder):
    """A builder whose boxes may hold carried values, which become inputs as they are used."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self.borrowers: list[ref[Any]] = []  # the values and stretches that hold inputs
        self._begin()

    def _begin(self) -> None:
        self.known: dict[Node, Array] = {}  # what plans have computed, so that none does again
        self.origins: dict[Node, Carried] = {}  # of the inputs from earlier stretches
        self.layouts = Layouts()
        self.glimpses: list[ref[Any]] = []
        self.peeked: dict[Node, Any] = {}  # what NumPy has computed
        self.drawn_on: set[int] = set()  # the cuts that those inputs come from
        self._inputs: dict[Carried, Node] = {}
        self._users: list[ref[Any]] = []  # the boxes that now hold those inputs
        self._behind: dict[tuple[Stretch, Node], Carried] = {}

    @fast_path
    def glimpse(self, node: Node) -> RecordedArray:
        """Return a box of the library's own. It lasts through a read, but not a write."""
        box = RecordedArray(None, node, self)
        self.glimpses.append(ref(box))
        return box

    def glimpsed(self) -> list[RecordedArray]:
        boxes = (reference() for reference in self.glimpses)
        return [x for x in boxes if x is not None and x.trace_ is self and type(x.node) is Node]

    def node_of(self, box: Box, like: Node | None = None) -> Node:
        """Return the node that ``box`` has in this stretch, where it may be a new input.

        If it is sure to have the shape of ``like``, it need not wait to be seen to vary.
        """
        if type(carried := box.node) is not Carried or not self.open:
            return carried  # type: ignore[no-any-return]
        if carried.primitive in ROOTS and carried.live:  # a square of it must find its operand
            operand = self.box(self._input(carried.args[0]))
            box.node = GraphBuilder.apply(self, carried.primitive, (operand,)).node
            if (value := carried.computed()).flags.c_contiguous:
                self.known.setdefault(box.node, value)
            self.adopt(box)
        else:
            box.node = self._input(carried, like)
            self._users.append(ref(box))
        return box.node  # type: ignore[no-any-return]

    def _input(self, carried: Carried, like: Node | None = None) -> Node:
        if (node := self._inputs.get(carried)) is not None:
            return node
        value = carried.computed()
        if carried.weak:
            return self.add_number(value)
        if like is None or carried.is_borrowed or not value.flags.c_contiguous:
            node = given = self.held.get(id(value)) or self.add_input(value)
        else:
            node = given = self._add_input_like(like, value)
        if (live := carried.live) or carried.is_borrowed:
            # Its own node, as two values that take separate gradients may be one held array.
            key = Carried, given, live, len(self.origins)
            node = self.table.get(key) or self.table.setdefault(
                key, Node(watched, (given,), given.shape, given.dtype, live=live)
            )
        if carried.place is not None and not carried.is_argument:
            self.layouts.earlier[given] = carried.place
        self._inputs[carried], self.origins[node] = node, carried
        self.drawn_on.add(carried.cut)
        return node

    def _add_input_like(self, like: Node, value: Array) -> Node:
        key = (ordinal := len(self.arrays)), like, value.dtype, type(value)
        self.arrays.append(value)
        return self.table.get(key) or self.table.setdefault(key, input_like(like, value, ordinal))  # type: ignore[no-any-return]

    def give_back(self) -> None:
        """Let the boxes that have been used as inputs hold their carried values again."""
        for reference in self._users:
            if (box := reference()) is not None and box.trace_ is self:
                box.node = self.origins.get(box.node, box.node)

    def is_as_given(self, node: Node) -> bool:
        """Tell whether ``node`` is an array just as the user gave it."""
        while node.primitive is watched and node not in self.origins:
            node = node.args[0]
        if type(node := self.origins.get(node, node)) is Carried:
            return node.is_argument
        return isinstance(node.primitive, Input)

    @fast_path
    def place_of(self, box: Box) -> Place:
        if type(node := box.node) is not Carried:
            return Place(self.layouts, node)
        return node.place or Place(Layouts(), Node(Carried.primitive, (), node.shape, node.dtype))

    def maker_of(self, box: Box) -> Primitive | None:
        if not self.open:
            return None
        node = self.origins.get(box.node, box.node)
        if type(node) is Carried and node.live and node.stretch:
            return node.stretch.layouts.fixed(node.node.primitive)  # type: ignore[no-any-return]
        return node.primitive if self.is_symbolic else present(node.primitive)

    def operands_of(self, box: Box, with_values: bool = False) -> Iterator[Array]:
        node = self.origins.get(box.node, box.node)
        operands: Sequence[Node] = node.args
        if type(node) is Carried and node.live and node.stretch:
            operands = [self._look_behind(node.stretch, arg) for arg in node.node.args]
        return iter(list(map(self.glimpse, operands)))

    def _look_behind(self, stretch: Stretch, node: Node) -> Carried:
        if (found := stretch.origins.get(node) or self._behind.get((stretch, node))) is None:
            found = self._behind[stretch, node] = stretch.carry(node, stretch.known.get(node))
            found.is_borrowed = found.value is None  # it may be an input, or a view of one
            self.borrowers.append(ref(found))
        return found


def input_like(node: Node, value: Array, ordinal: int) -> Node:
    """Return an input for a ``value`` in C order that has the shape of ``node``."""
    kind = DeviceInput if isinstance(value, OnDevice) else Input
    return Node(kind(ordinal, Layout.dense(node.shape).strides), (), node.shape, value.dtype)

"""A builder that runs what it has recorded when Python reads a value, and then starts afresh.

What lies between two such cuts is a **stretch**. Its inputs are numbered as it first uses them, so
the laps of a loop are one graph and have one plan, however many came before.
"""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import ref

from flux.compiler.builder import GraphBuilder, RecordedArray, T
from flux.compiler.closed_over import is_better_done_now, is_large
from flux.compiler.graph import Node, Table, Write, Writes, ancestors
from flux.compiler.interpreter import evaluate, value_of
from flux.compiler.passes.rewrite import with_args
from flux.compiler.stretches.carried import Carried, Stretch
from flux.compiler.stretches.carrier import Carrier, input_like
from flux.compiler.stretches.needs import Needs, is_exact, is_exact_and_brief, needs_of
from flux.compiler.stretches.renaming import Renaming
from flux.compiler.stretches.scatters import set_aside
from flux.compiler.varying import kept_for
from flux.core import effects
from flux.core.box import Box, concrete
from flux.core.operands import NUMBERS
from flux.core.primitive import Operands, Primitive
from flux.core.sizes import Variable, present, sizes_in, variables_in
from flux.fast_paths import fast_path
from flux.numpy_api.shapes import JOINS
from flux.tree.leaves import Array

Run = Callable[[GraphBuilder, tuple[Node, ...], Writes], list[Array]]
"""Makes the writes, and returns the values of the nodes."""

_FREE_TESTS = 2
_MANY_PARTS = 4
_MOST_WIDTHS = 8
"""Of the large arrays that one primitive reads at once. More are taken to be one that varies."""
_MOST_CUTS_DRAWN_ON = 8
"""By one stretch. That is enough for a multistep solver."""


class StretchBuilder(Carrier):
    """A node means something only in its own stretch. To keep a value across a read, keep a box."""

    has_plan = True
    """Unless this stretch only joins the results of earlier ones, and so is left to NumPy."""
    has_read = False
    """Whether any value has been computed for Python, so that the graph may depend on it."""
    _uncut = 0  # the blocks in progress that hold nodes of this stretch
    _passed = 0  # how many of its checks have been run
    _tested = 0  # how many of its nodes came before the last test that Python made
    _tests = _cuts = 0
    _most_references = 64  # before the dead ones are dropped

    def __init__(self, table: Table, run: Run) -> None:
        super().__init__(table)
        self._run = run
        self.earlier: list[ref[Any]] = []  # the boxes that were given carried values

    @contextmanager
    def uncut(self) -> Iterator[None]:
        """Let a read in this block compute what it needs, but leave all nodes their meaning."""
        self._uncut += 1
        try:
            yield
        finally:
            self._uncut -= 1

    def value_of(self, node: Node) -> Any:
        self.has_read = True
        if type(node := self.origins.get(node, node)) is Carried:
            return node.computed()
        if effects.recording.get() is not self:
            return self.peek(node)
        if is_exact_and_brief(node, self.known) and not self._steers_a_loop(node):
            return self.peek(node)
        return self.cut(node)[node]

    def _steers_a_loop(self, node: Node) -> bool:
        """A test of the arguments needs no cut, but many with work between would vary the graph."""
        if node.shape or node.dtype.kind != "b" or node in self.peeked:
            return False
        since, self._tested = self.nodes[self._tested :], len(self.nodes)
        if all(map(is_exact, since)):
            return False
        self._tests += 1
        return self._tests > _FREE_TESTS

    def peek(self, node: Node) -> Any:
        """Compute ``node`` on NumPy."""
        values: Any = ChainMap(self.peeked, self.known) if self.known else self.peeked
        return value_of(node, values, self.arrays, self.numbers)

    def cut(self, *wanted: Node, back_to: Stretch | None = None) -> dict[Node, Any]:
        """Compute ``wanted`` and all that Python holds, and unless it must not, end the stretch.

        Then begin a new one, or go ``back_to`` an earlier.
        """
        self.has_read = True
        boxes = (pending := self.pending()) + self.glimpsed()
        scatters = set_aside(self, boxes, among=pending, wanted=wanted)
        tapes: list[Any] = [tape for tape in self.tapes if tape.open]
        sources = [source for tape in tapes for source in tape.unmoved()]
        living = tuple(dict.fromkeys([*wanted, *[box.node for box in boxes], *sources]))
        needs = self._needs(living, tapes)
        if needs.stored or len(self.checks) > self._passed:
            self.known.update(zip(needs.stored, self.compute(needs.stored), strict=True))
            self._passed = len(self.checks)
        values = dict(self.known) if needs.derived else self.known
        if needs.derived:
            evaluate(needs.derived, values, self.arrays, self.numbers)
        if self._uncut or (needs.is_inseparable and back_to is None):
            return values
        self._cuts += 1
        stretch = Stretch(self) if tapes else None
        places = self.layouts.places(living, self.table)
        carried = {node: self._carried(node, values, needs, stretch) for node in living}
        for node, place in places.items():
            carried[node].place = carried[node].place or place
        for box in boxes:
            box.node = carried.get(box.node, box.node)  # it may be listed twice
        self._keep(pending)
        for tape in tapes:
            tape.move(stretch, carried)
        self.borrowers += [ref(stretch)] if stretch else []
        self.restart()
        if back_to is not None:
            self.take_up(back_to)
        for scatter in scatters:
            scatter.record_again()
        return values

    def _needs(self, living: tuple[Node, ...], tapes: list[Any]) -> Needs:
        spans = [span for tape in tapes for span in tape.checkpointed()]
        key = Needs, living, self.differentiating, self.device, self.has_plan, *spans, *self.known
        if (needs := self.table.get(key)) is None:
            setting = (
                self.known,
                self.differentiating,
                spans,
                self.device is not None,
                self.has_plan,
            )
            needs = self.table[key] = needs_of(self.nodes, living, *setting)
        return needs

    def _carried(
        self, node: Node, values: dict[Node, Any], needs: Needs, stretch: Stretch | None
    ) -> Carried:
        if node in self.origins:
            return self.origins[node]
        if stretch and node.live & self.differentiating:
            carried = stretch.carry(node, values.get(node))
        else:
            carried = Carried(node, values.get(node))
        carried.cut = self._cuts
        if node in needs.trails:
            operand = self._carried(node.args[0], values, needs, stretch)
            carried.primitive, carried.args = present(node.primitive), (operand,)
        if node in needs.borrowed:
            carried.is_borrowed, carried.is_argument = True, self.is_as_given(node)
            self.borrowers.append(ref(carried))
        return carried

    def compute(self, outputs: tuple[Node, ...], writes: Writes = ()) -> list[Array]:
        """Run a plan, which takes what is known as inputs."""
        if not (self.known or self._passed):
            return self._run(self, outputs, writes)
        rest, checks, known = self.fork(), self.checks[self._passed :], self.known
        rest.arrays += known.values()
        kinds = map(type, known.values()) if self.device else ()
        key = StretchBuilder, len(self.arrays), outputs, writes, tuple(checks), *known, *kinds
        if (found := self.table.get(key)) is None:
            inputs = enumerate(known.items(), len(self.arrays))
            new = {node: input_like(node, value, ordinal) for ordinal, (node, value) in inputs}
            written = [node for bundle in writes for write in bundle for node in write]
            for node in ancestors([*outputs, *checks, *written], known):
                new[node] = with_args(node, tuple([new[arg] for arg in node.args]))
            found = self.table[key] = (
                [new[node] for node in self.nodes if node in new],
                [new[node] for node in checks],
                tuple(new[node] for node in outputs),
                tuple(tuple(Write(w.target, new[w.value]) for w in bundle) for bundle in writes),
            )
        rest.nodes, rest.checks, outputs, writes = found
        rest.examples = self.examples
        return self._run(rest, outputs, writes)

    def pending(self) -> list[RecordedArray]:
        """List the arrays that Python still holds, and that this stretch has to compute."""
        boxes, carried, origins = [], [], self.origins
        for box in self._unresolved():
            if type(node := origins.get(box.node, box.node)) is Carried:
                box.node = node
                carried.append(box)
            else:
                boxes.append(box)
        if carried:
            self._keep(carried)
        return boxes

    @fast_path
    def _unresolved(self) -> list[RecordedArray]:
        """List the arrays that Python still holds and that have no value yet."""
        found = {  # one that was written to has been noted more than once
            id(box): box
            for reference in self.boxes
            if (box := reference()) is not None and box.trace_ is self and box.inner is None
        }
        return list(found.values())

    def _keep(self, boxes: list[RecordedArray]) -> None:
        self.earlier += map(ref, boxes)
        if len(self.earlier) + len(self.borrowers) > self._most_references:
            self.earlier = [reference for reference in self.earlier if reference() is not None]
            self.borrowers = [reference for reference in self.borrowers if reference() is not None]
            self._most_references = 64 + 2 * (len(self.earlier) + len(self.borrowers))

    def restart(self) -> None:
        """Begin a new stretch. Every box that is still of use must hold a carried value."""
        self.give_back()
        for log in (self.nodes, self.checks, self.numbers, self.rules, self.boxes):
            log.clear()
        while self.tapes and not self.tapes[-1].open:
            self.tapes.pop()  # so that a gradient in each lap has the same bit
        if self.sizes is not None and self.sizes.bound:
            self.layouts.sizes = self.sizes.saved()
            self.sizes.keep_only(self._held_variables())
        self._passed = self._tested = self.examples = 0
        self.has_plan = True
        self._begin()

    def _held_variables(self) -> list[Variable]:
        if (found := self.table.get(key := (Variable, *self.held.values()))) is None:
            layouts = tuple((node.shape, node.primitive) for node in self.held.values())
            found = self.table[key] = variables_in(sizes_in(layouts))
        return found

    def close(self) -> None:
        if self.sizes is not None and self.sizes.bound:
            self.layouts.sizes = self.sizes.saved()
        super().close()

    def take_up(self, stretch: Stretch) -> None:
        """Just after a cut, go back to an earlier stretch, for its backward pass to join."""
        self.arrays[:], self.numbers[:] = stretch.arrays, stretch.numbers
        self.nodes[:], self.rules[:], self.tapes[:] = stretch.nodes, stretch.rules, stretch.tapes
        self.known, self.origins = dict(stretch.known), dict(stretch.origins)
        self.has_plan = stretch.has_plan
        self.layouts.earlier |= stretch.layouts.earlier
        for tape, segments in stretch.segments.items():
            tape.segments[:] = segments
        self.renamed: dict[Node, Node] = {}
        if (binding := stretch.layouts.sizes) is None:
            self.variables().restart()
        elif (renaming := Renaming.needed_by(binding, self.table)) is None:
            self.variables().restore(binding)
        else:
            self.variables().restore(renaming.binding(binding))
            self._rename(renaming)
            for tape in stretch.segments:
                tape.follow(self.renamed)

    def _rename(self, renaming: Renaming) -> None:
        renaming.add([*self.nodes, *self.known, *self.origins], self.numbers, self.table)
        new = self.renamed = renaming.nodes
        self.nodes[:] = [new[node] for node in self.nodes]
        self.numbers[:] = map(renaming.sizes, self.numbers)
        self.known = {new[node]: value for node, value in self.known.items()}
        self.origins = {new[node]: carried for node, carried in self.origins.items()}
        self.layouts.earlier = {new[node]: place for node, place in self.layouts.earlier.items()}

    @fast_path
    def apply(self, primitive: Primitive, args: Operands) -> Array:
        if any(map(is_large, args)) and (result := self._at_once(primitive, args)) is not None:
            return result
        self._cut_if_gathering(args)
        return super().apply(primitive, self._carried_in(args))

    def _at_once(self, primitive: Primitive, args: Operands) -> Array | None:
        """Read large arrays from outside where they lie, if that costs less than copying them."""
        copied = [x for x in args if is_large(x) and not self.can_wait(x)]
        is_ours = all(x.trace_ is self and not x.node.weak for x in args if isinstance(x, Box))
        can_cut = self.open and is_ours and not self._uncut and self.device is None
        if not (copied and can_cut and is_better_done_now(primitive, args, copied)):
            return None
        values, tables = list(map(concrete, args)), self.table.setdefault(type(primitive), {})
        widths = tuple([x.shape[1:] for x in copied])  # which tell one layer from another
        alone = GraphBuilder(kept_for(widths, tables, _MOST_WIDTHS, dict))
        try:
            operands = [x if type(x) in NUMBERS else alone.box(alone.add_input(x)) for x in values]
            (value,) = self._run(alone, (alone.apply(primitive, operands).node,), ())
        finally:
            alone.close()
        return self.box(self.add_input(value))

    def can_wait(self, array: Array) -> bool:
        """Tell whether a plain array is sure to be as it is now when a plan reads it."""
        return False

    def memoised(self, parts: Iterable[Hashable], f: Callable[..., T], *args: Any) -> T:
        return super().memoised(parts, self._call_uncut, f, *args)  # type: ignore[no-any-return]

    def _call_uncut(self, f: Callable[..., T], *args: Any) -> T:
        with self.uncut():
            return f(*args)

    @fast_path
    def call_pure(self, f: Callable[..., Array], args: Operands) -> Array:
        if not (f in JOINS and self._are_many_results(args)):
            self._cut_if_gathering(args)
            return super().call_pure(f, self._carried_in(args))
        self.cut()  # or there would be a plan for each number of laps
        self.has_plan = bool(self.nodes)
        try:
            return super().call_pure(f, self._carried_in(args))
        finally:
            self.cut()

    def call_staged(self, f: Callable[..., Operands], args: Operands) -> Operands:
        self._cut_if_gathering(args)
        return super().call_staged(f, self._carried_in(args))

    def _cut_if_gathering(self, args: Operands) -> None:
        """A later loop over the laps' results, as in ``sum(losses)``, goes in repeating pieces."""
        if not self.open or len(self.drawn_on) < _MOST_CUTS_DRAWN_ON or self._uncut:
            return
        nodes = [x.node for x in args if type(x) is RecordedArray and x.trace_ is self]
        is_new = any(type(x) is Carried and x.cut not in self.drawn_on for x in nodes)
        if is_new and effects.recording.get() is self:
            self.cut()

    def _are_many_results(self, args: Operands) -> bool:
        boxes = [x for x in args if isinstance(x, Box)]
        if self._uncut or effects.recording.get() is not self:
            return False
        is_ours = all(x.trace_ is self for x in boxes)
        return is_ours and sum(type(x.node) is Carried for x in boxes) >= _MANY_PARTS

    @fast_path
    def nodes_of(self, arrays: Sequence[Array]) -> list[Node]:
        return super().nodes_of(self._carried_in(arrays))

    def _carried_in(self, args: Operands) -> Operands:
        for x in args:
            if type(x) is RecordedArray and type(x.node) is Carried and x.trace_ is self:
                self.node_of(x)
        return args

"""One call of a compiled function: the user's arrays in, and values and writes back out."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import byte_bounds

from flux.compiler.buffers import postponed
from flux.compiler.builder import RecordedArray
from flux.compiler.closed_over import is_large
from flux.compiler.graph import Node, Table, Write, Writes, written_ordinals
from flux.compiler.stretches.builder import Run, StretchBuilder
from flux.compiler.stretches.carried import Carried, Stretch
from flux.compiler.stretches.scatters import set_aside
from flux.compiler.stretches.tape import StretchTape
from flux.core import effects
from flux.core.borrowing import Guard, may_overlap
from flux.core.box import Box, is_traced
from flux.core.capture import is_lendable, is_read_only
from flux.core.effects import Effect
from flux.core.operands import as_array, is_cuda_array
from flux.core.primitive import Operands
from flux.core.sizes import shape_evaluator, sizes_in
from flux.core.trace import Store
from flux.fast_paths import fast_path
from flux.indexing.in_place import Assignment, is_writable
from flux.indexing.views import derive_again, lineage, living_views, writable
from flux.ops.shapes import Slice, numpy_key
from flux.tree.leaves import Array, OnDevice, Shape, Tree
from flux.tree.transaction import Cell, is_free_to_write, lend_through, private_copy

_QUICK_COPY_BYTES = 2**18


class Recording(StretchBuilder):
    """It borrows the call's arrays, and runs what it has recorded before it writes to any of them.

    They are the first inputs of every stretch, and so keep their nodes.
    """

    guard: Guard | None = None
    _is_scattered = False  # whether some have had to become later inputs
    _spared: set[int] | None = None  # during a write: the views that it will derive again, by id

    def __init__(self, table: Table, run: Run, is_read_only: bool = False) -> None:
        """If it ``is_read_only``, assigning into a borrowed array raises."""
        super().__init__(table, run)
        self._is_read_only = is_read_only
        self.sources: dict[int, RecordedArray] = {}
        self._buffers: dict[int, Cell] = {}  # whose values are among the sources, by their ids
        self.gradients: dict[int, Any] = {}  # what each new tree of gradients is made of, by its id

    def __enter__(self) -> Self:
        self._token, self._lender = effects.recording.set(self), lend_through(self.lend_buffer)
        return self

    def __exit__(self, _: Any, failure: BaseException | None, *__: Any) -> None:
        effects.recording.reset(self._token)
        lend_through(self._lender)
        if failure is not None:
            self._salvage()
            if RecordedArray.__name__ in str(failure):
                failure.add_note(
                    "In a compiled call, arrays are stand-ins that record. np.asarray(x) gives a "
                    "plain one, and compile=False turns compiling off."
                )
        self.close()

    def tape(self) -> StretchTape:
        return StretchTape(self)

    @fast_path
    def hold(self, array: Array) -> Node:
        """Make an input of one of the call's own arrays, which is not copied."""
        if (node := self.held.get(key := id(array))) is None:
            node = self.held[key] = self.add_input(array)
        return node

    def borrow(self, array: Array) -> RecordedArray:
        """Return the recorded form of such an array."""
        if (box := self.sources.get(key := id(array))) is None:
            box = self.sources[key] = RecordedArray(array, self.hold(array), self)
        return box

    def borrow_all(self, arrays: list[Array]) -> list[Array]:
        """With ``lend`` and ``guarding``, it does in a step what a ``Loan`` does eagerly."""
        for array in arrays:
            if type(array) is not np.ndarray and is_traced(array):
                raise TypeError(
                    "The model holds a tracked array, but a compiled step trains plain ones. "
                    "Pass flux.detach(model)."
                )
            self.hold(array)
        return arrays

    @fast_path
    def lend(self, leaf: Any) -> Any:
        if is_lendable(leaf):
            return self.borrow(leaf)
        return self.borrow(as_array(leaf)) if is_cuda_array(leaf) else leaf

    def lend_buffer(self, cell: Cell, array: Array) -> Array:
        """Borrow the value of a large buffer, which a transaction would copy."""
        if id(array) not in self.sources:
            self._buffers[id(array)] = cell
            self._watch(array)
        return self.borrow(array)

    def can_wait(self, array: Array) -> bool:
        if id(array) in self.held:
            return True
        return is_read_only(array) and not (self.guard and self.guard.has_locked(array))

    def _captured(self, x: Any, args: Operands) -> Node:
        if self._uncut or not (is_large(x) and self.can_wait(x)):
            return super()._captured(x, args)
        self._watch(x)
        return self.held.get(id(x)) or self.add_input(x)

    def _watch(self, array: Array) -> None:
        if self.guard is not None and self.guard.is_open and id(array) not in self.held:
            self.guard.add(array)

    def guarding(self, f: Any, arguments: Tree) -> Guard:
        """Return a block in which only this recording may write to the arrays held so far."""
        self.guard = Guard(self.arrays, f, arguments)
        return self.guard

    @fast_path
    def is_source(self, box: Box) -> bool:
        return self.open and self.sources.get(id(box.inner)) is box

    @fast_path
    def is_argument(self, box: Box) -> bool:
        return self.open and self.is_as_given(box.node)

    def laid_out(self, place: Any) -> Array:
        return place.blank() if self.open else np.empty(place.shape, place.node.dtype)

    def flush(self, writes: Writes = (), goes_on: bool = True) -> None:
        """Run the checks and ``writes``, and give a value to each array that Python still holds.

        Then begin a new stretch, if the recording ``goes_on``.
        """
        self.gradients.clear()  # or the plan would store those that the user has let go of
        pending = self.pending() if self.boxes else []
        if self._spared:
            pending = [box for box in pending if id(box) not in self._spared]
        boxes = pending + self.glimpsed() if self.glimpses and not writes else pending
        is_last = self._spared is None  # and then Python needs every array whole
        scatters = [] if is_last else set_aside(self, boxes, among=pending)
        if self.earlier:
            self._hand_out()
        if boxes or writes or self.checks:
            if writes and self.origins:
                self._copy_borrowed([self.arrays[i] for i in written_ordinals(writes)])
            try:
                self.commit(self._resolve, boxes, writes, written=written_ordinals(writes))
            except Exception:  # the function may catch it and go on, and must not meet it again
                self._spared = None
                self._carry(self._salvage())
                self.restart()
                raise
        if boxes or self.nodes or writes:
            self._carry(boxes, is_last)
            if goes_on:
                self.restart()
        for scatter in scatters:
            scatter.record_again()

    def _resolve(self, boxes: list[RecordedArray], writes: Writes) -> None:
        for i, value in enumerate(self.compute(tuple([box.node for box in boxes]), writes)):
            boxes[i].inner = value

    def commit(
        self, effect: Callable[..., Any], *args: Any, written: Iterable[int] | None = None
    ) -> None:
        """Change the user's state, or only the inputs ``written``. A dry run replaces this."""
        effect(*args)

    @fast_path
    def refuse_store(self, box: Box, new: Array) -> None:
        """What eager code would hold as a plain array takes no tracked or batched value."""
        if not (self.open and is_traced(new)) or box.differentiated():
            return
        if new.differentiated() or self.level < new.trace_.level < math.inf:
            new.released("part of an array that is not tracked")

    @fast_path
    def rebind(self, box: Box, new: Array) -> None:
        if not self.is_source(box):
            return super().rebind(box, new)
        self.store(box, ..., new)
        return None

    def store(self, box: Box, key: Any, values: Array, how: Store = operator.setitem) -> bool:
        """Put off nothing: Python may read the array by another name, which no box would notice."""
        owner, lenses = lineage(box)
        if not (self.is_source(owner) and all(map(is_writable, lenses))):
            return False
        cell = self._buffers.get(place := id(owner.inner))
        self.refuse_store(box, values)
        key = (*numpy_key(key.index), ...) if isinstance(key, Slice) else key
        assignment = Assignment(lenses, key, values, how)
        if cell is not None and not is_free_to_write(cell, owner.inner):
            if postponed(cell, box, assignment):
                del self.sources[place]
                return True
            self._move(owner, cell)
        self._write([owner.inner], assignment.boxes(), self._store, owner, assignment)
        return True

    def _move(self, source: Box, cell: Cell) -> None:
        """Give a buffer's box a copy that a failure can throw away."""
        views, array = living_views(source), private_copy(cell, source.inner)
        del self.sources[id(source.inner)]
        source.inner, source.node = array, self.hold(array)
        self.sources[id(array)], self._buffers[id(array)] = source, cell  # type: ignore[assignment]
        derive_again(source, views)

    def _store(self, owner: Box, assignment: Assignment) -> None:
        if not self.differentiating:
            self.flush()
        assignment = assignment.resolved(array := owner.inner)  # which may number the inputs anew
        ordinal, guard = owner.node.primitive.ordinal, self.guard
        args = array, ordinal, assignment
        if guard is None or not guard.is_open:
            return self._assign(*args)
        if self.arrays[ordinal] is not array:
            return guard.lifted(self._assign, *args)
        return guard.lifted_from(array, self._assign, *args)

    def _assign(self, array: Array, ordinal: int, assignment: Assignment) -> None:
        if not array.flags.writeable or (self._is_read_only and id(array) not in self._buffers):
            raise ValueError("assignment destination is read-only: write into a .copy() of it")
        self.commit(lambda: assignment.make_in(self.arrays[ordinal]), written=[ordinal])
        if self.arrays[ordinal] is not array:  # kernels read a copy of it
            self.commit(array.__setitem__, ..., self.arrays[ordinal])

    def perform(self, effect: Effect) -> None:
        """Run all that is recorded so far, with ``effect`` as the plan's last part."""
        targets = [
            x.inner if type(x) is RecordedArray and self.sources.get(id(x.inner)) is x else x
            for x in effect.targets
        ]
        if self.guard is None or not self.guard.is_open:
            return self._write(targets, effect.operands, self._perform, effect, targets)
        lifted = self.guard.lifted
        return self._write(targets, effect.operands, lifted, self._perform, effect, targets)

    def _perform(self, effect: Effect, targets: list[Array]) -> None:
        is_recordable, nodes = not self.differentiating, []
        for x in targets:
            if isinstance(x, Box) and not isinstance(x, OnDevice) and x.trace_ is not self:
                is_recordable = False
            elif type(x) is not RecordedArray and (flags := x.flags).writeable and flags.aligned:
                nodes.append(self.hold(x))
            else:
                raise ValueError(
                    "Inside flux.compile, update can write only to arrays that exist before the "
                    f"call, and one of shape {x.shape} is new or read-only. Pass the model as an "
                    "argument, or step it with flux.fmap(lambda p, g: p - lr * g, model, grads)."
                )
        tracked = [x for x in effect.operands if type(x) is not RecordedArray and is_traced(x)]
        if tracked or not is_recordable:
            if not self.differentiating:
                self.flush()
            return self.commit(effect._replace(targets=targets).perform_eagerly)
        operands = self.nodes_of(effect.operands)
        arrays, numbers = len(self.arrays), len(self.numbers)
        for state in effect.state:
            self.arrays += state
        self.numbers += effect.numbers
        key = effect.key, *nodes, *operands
        self.flush(self.memoised(key, self._record, effect, nodes, operands, arrays, numbers))
        return self.commit(effect.then)

    def _record(
        self, effect: Effect, targets: list[Node], operands: list[Node], array: int, number: int
    ) -> Writes:
        """Call an effect's function on stand-ins, and see which of them it has written to."""
        for size in sizes_in(tuple([target.shape for target in targets])):
            size.pinned()  # as the shapes of their state are constants, and no part of the key
        inputs = map(self.input_node, range(array, len(self.arrays)))
        pairs = zip(targets, effect.state, strict=True)
        bundles = [[target, *(next(inputs) for _ in state)] for target, state in pairs]
        boxes = [[writable(self.box(node)) for node in bundle] for bundle in bundles]
        numbers = [self.box(self.number_node(i)) for i in range(number, len(self.numbers))]
        firsts, rests = [own[0] for own in boxes], [own[1:] for own in boxes]
        effect.function(firsts, rests, list(map(self.box, operands)), numbers)
        writes = (
            tuple(
                Write(old, new.node) for old, new in zip(*each, strict=True) if new.node is not old
            )
            for each in zip(bundles, boxes, strict=True)
        )
        return tuple(filter(None, writes))

    def _write(
        self, arrays: list[Array], operands: Sequence[Array], write: Callable[..., Any], *args: Any
    ) -> None:
        """Let ``write`` change some borrowed ``arrays``, and then derive all views again.

        So none is computed meanwhile, unless it is among the write's ``operands``.
        """
        families = _families(self.sources)
        if self.differentiating:
            self._keep_old_values(arrays)
        self._spared = {id(view) for _, views in families for view in views}
        if self._spared:
            self._spared.difference_update(map(id, operands))
        try:
            write(*args)
        finally:
            self._spared = None
            for source, views in families:  # another argument may share a written one's memory
                derive_again(source, views)

    def _keep_old_values(self, arrays: Sequence[Array]) -> None:
        """A gradient has yet to read the old values of ``arrays``, so let it read copies."""
        is_large = sum(x.nbytes for x in arrays) >= _QUICK_COPY_BYTES
        if self.checks or (is_large and (self.nodes or self.pending())):
            self.cut()  # a stretch that has ended needs only the arrays that it read
        kept = _copier(arrays)
        for reference in self.borrowers:
            if (borrower := reference()) is not None:
                borrower.replace_arrays(kept)
        if self.nodes or self.origins or self.pending():
            held = self._held_arrays()
            self.arrays[:], self.peeked = map(kept, self.arrays), {}
            self._hold_again({key: x for key, x in held.items() if kept(x) is not x})

    def _copy_borrowed(self, written: Sequence[Array]) -> None:
        """A plan cannot know that an input from an earlier stretch is a view of one it writes."""
        kept = _copier(written)
        for node, carried in self.origins.items():
            if carried.is_borrowed and id(carried.value) not in self.held:
                ordinal = node.args[0].primitive.ordinal  # type: ignore[attr-defined]
                self.arrays[ordinal] = kept(self.arrays[ordinal])

    def _held_arrays(self) -> dict[int, Array]:
        return {key: self.arrays[node.primitive.ordinal] for key, node in self.held.items()}  # type: ignore[attr-defined]

    def _hold_again(self, arrays: dict[int, Array]) -> None:
        """Make new inputs of some held ``arrays``."""
        self._is_scattered = True
        for key, array in arrays.items():
            self.held[key] = self.add_input(array)
            if key in self.sources:
                self.sources[key].node = self.held[key]

    def restart(self) -> None:
        super().restart()
        last: Any = next(reversed(self.held.values()), None)
        if self._is_scattered or (last and last.primitive.ordinal >= len(self.held)):
            held = self._held_arrays()
            self.arrays.clear()
            self.variables().restart()
            self._hold_again(held)
            self._is_scattered = False
        del self.arrays[len(self.held) :]

    def take_up(self, stretch: Stretch) -> None:
        held = [*self.arrays]
        super().take_up(stretch)
        is_same = stretch.held == [*self.held.values()]
        if not (is_same and all(map(operator.is_, held, self.arrays))):
            self._hold_again(dict(zip(self.held, held, strict=True)))

    def _carry(self, resolved: list[RecordedArray], is_last: bool = False) -> None:
        """Let the values that a flush has given to the ``resolved`` boxes outlast the stretch."""
        nodes = () if is_last else tuple([box.node for box in resolved])
        places = self.layouts.places(nodes, self.table) if nodes else None
        for box in resolved:
            node, box.node = box.node, Carried(box.node, box.inner, _evaluated)
            if places:
                box.node.place = places.get(node)
        self.give_back()

    def _hand_out(self) -> None:
        """Give each box from an earlier stretch an array of its own."""
        self.give_back()
        for reference in self.earlier:
            box = reference()
            if box is None or box.trace_ is not self or box.inner is not None:
                continue
            if self._spared and id(box) in self._spared:
                continue
            if type(old := box.node) is Carried and old.value is not None:
                box.inner = _own(old.value)
                box.node = Carried(old.node, box.inner)
                box.node.place = old.place
        self.earlier = []

    def _salvage(self) -> list[RecordedArray]:
        """Give values to the arrays that outlive a failure, as eager code would have."""
        boxes = self.pending()
        self._hand_out()
        for box in boxes:
            with suppress(Exception):  # this one is at or after the failure
                box.inner = _own(self.peek(box.node))
        return boxes


@fast_path
def _families(sources: dict[int, RecordedArray]) -> list[tuple[Box, list[Box]]]:
    """List each source that has living views, with those."""
    parents = [box for box in sources.values() if box.links and box.links.children]
    return [(box, views) for box in parents if (views := living_views(box))]


def _evaluated(shape: Shape) -> Shape:
    return shape_evaluator(shape)()


def _own(value: Array) -> Array:
    return np.copy(value) if isinstance(value, OnDevice) else np.array(value, order="C")  # type: ignore[call-overload]


def _copier(written: Sequence[Array]) -> Callable[[Array], Array]:
    """Return a function that gives a twin of any array that a write to these may reach."""
    twins: dict[int, tuple[Array, Array]] = {}

    def kept(x: Array) -> Array:
        if id(x) not in twins:
            is_reached = any(may_overlap(x, array) for array in written)
            twins[id(x)] = x, twin_of(x) if is_reached else x
        return twins[id(x)][1]

    return kept


def twin_of(array: Array) -> Array:
    """Return a copy with the same strides, which a plan for the original can run on."""
    if isinstance(array, OnDevice):
        return array.snapshot()
    low, high = byte_bounds(array)
    memory, offset = np.empty(high - low, np.uint8), array.ctypes.data - low
    twin = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    twin[...] = array
    return twin

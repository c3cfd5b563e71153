"""A write into a large buffer during a step, put off until the step can no longer fail."""

import copy
import operator
from typing import Any
from weakref import ref

import numpy as np

from flux.core.box import Box, is_traced
from flux.core.primitive import Operands, Primitive
from flux.core.trace import Store, Trace
from flux.indexing.in_place import Assignment
from flux.indexing.views import living_views
from flux.indexing.write_log import Pending, settled
from flux.tree.leaves import Array
from flux.tree.transaction import Cell, WrittenDraft, seen, write_later


def postponed(cell: Cell, box: Array, assignment: Assignment) -> bool:
    """Leave a plain ``box[key] = values`` to the transaction, unless a view would miss it."""
    lenses, key, values, how = assignment
    if lenses or how is not operator.setitem or seen(cell)._value is not box.inner:
        return False
    if living_views(box) or (box.links and box.links.exports):
        return False
    if any(is_traced(x) and x.trace_ is not box.trace_ for x in assignment.boxes()):
        return False
    shape = box[key].shape  # which also records the checks of the indices
    if values.ndim > len(shape) or np.broadcast_shapes(values.shape, shape) != shape:
        return False
    later = Assignment((), copy.deepcopy(key), values.copy(), how)
    draft = write_later(cell, lambda array: later.resolved(array).make_in(array))
    _Outdated(box, cell, draft).take_over(box, is_draft=False)
    return True


class _Outdated(Pending):
    """The trace of the box that was written to. If it is used again, a copy takes the write."""

    def __init__(self, box: Box, cell: Cell, draft: WrittenDraft) -> None:
        super().__init__(box)
        self.base.inner = box.inner  # so that no plan computes it
        self.cell, self.draft = cell, draft

    def apply(self, primitive: Primitive, args: Operands) -> Array:
        return primitive(*map(settled, args))

    def is_source(self, box: Box) -> bool:
        return True

    def store(self, box: Box, key: Any, values: Array, how: Store = operator.setitem) -> bool:
        return settled(box).trace_.store(box, key, values, how)  # type: ignore[no-any-return]

    def settle(self, box: Box) -> None:
        recording, array = self.base.trace_, self.draft.written
        if recording.open:
            view = recording.lend_buffer(self.cell, array)[...]
            Trace.rebind(self, box, view)
            box.links = view.links
            box.links.parent.links.children.append(ref(box))
        else:
            Trace.rebind(self, box, self.base)
            box.inner = array

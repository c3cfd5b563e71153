"""Small writes into a large array, put off so that filling it in a loop takes linear time.

An array being filled becomes a ``Draft``: its old value, and a log of blocks written since. Small
slices are read from the log. Any other use first settles it, in one pass, into an ordinary box.
"""

import math
import threading
import weakref
from typing import Any

import numpy as np

from flux.core.box import Box, create
from flux.core.primitive import Operands, Primitive, broadcast_shapes
from flux.core.sizes import is_fixed
from flux.core.trace import Trace, is_exporting
from flux.fast_paths import fast_path
from flux.ops.elementwise import copy, where
from flux.ops.shapes import (
    Index,
    SetSlice,
    Slice,
    Unslice,
    broadcast,
    laid_out_like,
    numpy_key,
    reshape,
)
from flux.tree.leaves import Array, Shape

Block = tuple[int | range, ...]
"""An index with no new axes and no steps, so that its elements are one solid block."""

LEAST_SIZE = 512
"""A smaller array is quicker to copy."""
_MEDIUM = 128
"""Up to so many times that size, a few copies still cost less than a log, as for a grid's edges."""
_PART_COST = 4096
"""Piecing one write into a read takes about as long as settling this many elements."""
_FEW = 8
"""Up to so many blocks, it is quicker to store each into a copy than to make a mask of them."""


class _Frame(threading.local):
    written: dict[int, weakref.ref[Box]] | None = None
    """The drafts that the innermost call of a user's function has written to, by their ids."""


frame = _Frame()


class Pending(Trace):
    """The trace of one box whose value is yet to be put together. It acts before all others."""

    def __init__(self, box: Box) -> None:
        self.close()
        self.base = box.snapshot()

    def take_over(self, box: Box, is_draft: bool = True) -> None:
        """A draft is settled when the user's function returns, if not before."""
        box.become_draft()
        box.inner, box.node, box.trace_ = self.base, None, self
        if frame.written is None:
            frame.written = {}
        frame.written[id(box)] = weakref.ref(box)
        if not is_draft:
            del frame.written[id(box)]

    def settle(self, box: Box) -> None:
        raise NotImplementedError

    def create(self, like: Box, primitive: Primitive, args: Operands) -> Array:
        return create(self.base, primitive, *args)

    def refuse_store(self, box: Box, new: Array) -> None:
        self.base.trace_.refuse_store(self.base, new)

    def rebind(self, box: Box, new: Array) -> None:
        Trace.rebind(self, box, self.base)
        box.trace_.rebind(box, settled(new))


class Log(Pending):
    def __init__(self, box: Box) -> None:
        super().__init__(box)
        self.blocks: list[Block] = []
        self.values: list[Box] = []
        self.writers = np.zeros(box.shape, np.int32)
        """For each element, the block that last wrote it, counted from 1."""
        self.elements = 0
        """In all the blocks, so that those which overlap count twice."""

    @fast_path
    def apply(self, primitive: Primitive, args: Operands) -> Array:
        if isinstance(primitive, Slice) and (found := self._read(primitive.index)) is not None:
            return found
        return primitive(*map(settled, args))

    def settle(self, box: Box) -> None:
        whole = self.base
        if len(self.blocks) <= _FEW:
            for block, values in zip(self.blocks, self.values, strict=True):
                whole = SetSlice(block)(whole, values)
            box.links.small_writes = -8 * _FEW  # the log was not worth it, so wait longer
            return self.rebind(box, whole)
        blocks, parts, is_written = self.blocks, self.values, self.writers > 0
        if np.count_nonzero(is_written) < self.elements:
            blocks, parts = self._without_overlaps()
        written = Unslice(whole.shape, tuple(blocks))(*parts)
        return self.rebind(box, laid_out_like(where(is_written, written, whole), whole))

    def _without_overlaps(self) -> tuple[list[Block], list[Box]]:
        """Return the blocks that still show, with zeros wherever a later one covers them."""
        blocks, parts, showing = [], [], np.bincount(self.writers.ravel())
        for i in np.flatnonzero(showing[1:]).tolist():
            block, values = self.blocks[i], self.values[i]
            if values.shape and showing[i + 1] < values.size:
                is_current = self.writers[numpy_key(block)] == i + 1
                values = where(is_current, values, np.zeros((), values.dtype))
            blocks.append(block)
            parts.append(values)
        return blocks, parts

    def _read(self, index: Index) -> Array | None:
        wanted = _block_of(index, self.base.size)
        if wanted is None:
            return None
        writers = sorted(set(self.writers[numpy_key(wanted)].ravel().tolist()))
        if len(writers) > max(_FEW, self.base.size // _PART_COST):
            return None
        found = None if len(writers) == 1 and writers[0] else Slice(wanted)(self.base)
        for writer in filter(None, writers):
            block, values = self.blocks[writer - 1], self.values[writer - 1]
            shared = tuple(map(_overlap, wanted, block))
            part = values.snapshot() if shared == block else Slice(_within(shared, block))(values)
            found = part if found is None else SetSlice(_within(shared, wanted))(found, part)
        return reshape(found, _shape_of(index))


@fast_path
def defer(box: Box, view: Slice, values: Array) -> bool:
    """Note a write to a ``view`` of ``box`` in its log, or return false if it cannot wait."""
    trace, size = box.trace_, box.size
    can_wait = isinstance(trace, Log) or (trace.open and not trace.is_source(box))
    block = _block_of(view.index, size) if can_wait and size >= LEAST_SIZE else None
    if block is None or is_exporting():
        return False
    if not isinstance(trace, Log) and size < _MEDIUM * LEAST_SIZE:
        box.links.small_writes += 1
        if box.links.small_writes <= _FEW:
            return False
    log = trace if isinstance(trace, Log) else Log(box)
    values = (
        settled(values).snapshot() if isinstance(values, Box) else create(log.base, copy, values)
    )
    if not isinstance(values, Box):
        return False
    shape = _shape_of(view.index)
    if broadcast_shapes(values.shape, shape) != shape:
        raise ValueError(f"could not broadcast shape {values.shape} into shape {shape}")
    log.values.append(reshape(broadcast(values, shape), _shape_of(block)))
    log.blocks.append(block)
    log.writers[numpy_key(block)] = len(log.blocks)
    log.elements += math.prod(shape)
    log.take_over(box)
    return True


def settled(x: Any) -> Any:
    """Return ``x``, having turned it into an ordinary box if it was a draft."""
    if isinstance(x, Box) and isinstance(x.trace_, Pending):
        x.trace_.settle(x)
    return x


def settling(f: Any, args: Any) -> Any:
    """Call ``f``, and settle the drafts that it wrote to, while their traces are still open."""
    enclosing, frame.written = frame.written, None
    try:
        result = f(*args)
        if frame.written is not None:
            for draft in list(frame.written.values()):
                settled(draft())
        return result
    finally:
        frame.written = enclosing


def _block_of(index: Index, whole: int) -> Block | None:
    """Return the region of ``index`` if it is one solid block, and a small part of the whole."""
    block: Any = tuple([i for i in index if i is not None])
    if not (is_fixed(whole) and {*map(type, block)} <= {int, range}):
        return None
    is_solid = all(span.step == 1 for span in block if isinstance(span, range))
    return block if is_solid and 0 < 4 * math.prod(_shape_of(block)) <= whole else None


def _overlap(a: int | range, b: int | range) -> int | range:
    """Return the part of ``a`` that is in ``b``, as an entry of the same kind. They must meet."""
    if isinstance(a, int):
        return a
    b = range(b, b + 1) if isinstance(b, int) else b
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _within(inner: Block, outer: Block) -> Index:
    """Return the index that picks ``inner`` from the elements of ``outer``."""
    index: list[int | range | None] = []
    for a, b in zip(inner, outer, strict=True):
        if isinstance(b, int):
            index += [] if isinstance(a, int) else [None]
        elif isinstance(a, int):
            index.append(a - b.start)
        else:
            index.append(range(a.start - b.start, a.stop - b.start))
    return tuple(index)


def _shape_of(index: Index) -> Shape:
    return tuple(1 if i is None else len(i) for i in index if not isinstance(i, int))

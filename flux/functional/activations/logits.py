"""Finding the softmax or sigmoid behind a prediction, for the losses to work from or refuse.

A traced array knows how it was made, so its graph is walked back. An array that has memory does
not, so its logits are noted beside it for as long as it lives.
"""

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from flux.core.box import Box, fetched, is_differentiated, is_traced
from flux.core.primitive import Primitive
from flux.dtypes import kind_of
from flux.indexing.write_log import settled
from flux.ops.elementwise import Cast, Copy, add, divide, maximum, minimum, multiply, sigmoid, where
from flux.ops.gathering import Gather
from flux.ops.normalising import Softmax
from flux.ops.reductions import Sum
from flux.ops.shapes import Arrange, Broadcast, Concatenate, Reshape, Slice, Transpose
from flux.tracker.debug_nans import Witness
from flux.tracker.vmap import BatchedArray
from flux.tree.leaves import Array, OnDevice, Shape

_VIEWS = {Reshape, Slice, Transpose, Broadcast}
_MOVES = _VIEWS | {Copy, Cast, Gather, Arrange}
"""Plain code cannot see past a copy, so only a gradient follows one. Compiling changes nothing."""
_BLENDS = where, maximum, minimum


class Logits(NamedTuple):
    values: Array
    axis: int | None
    """That of a softmax, counted from the end, or ``None`` for a sigmoid."""


class Squash(NamedTuple):
    """The function that made some probabilities."""

    name: str
    classes: int | None

    @staticmethod
    def of(shape: Shape, axis: int | None) -> "Squash":
        return Squash("sigmoid", None) if axis is None else Squash("softmax", shape[axis])


_notes: dict[int, tuple[Any, Logits]] = {}
"""By the identity of the owner of the probabilities' memory."""


def with_logits(p: Array, logits: Array, axis: int | None) -> Array:
    """Return ``p``, having noted its logits if no graph will show them."""
    if isinstance(p, BatchedArray):
        with_logits(p.inner, logits.inner, axis)
    elif isinstance(p, np.ndarray | OnDevice) and kind_of(logits.dtype) == "f":
        kept = logits.copy("K")
        if (inner := logits_behind(logits)) and (inner.axis is None) == (axis is None):
            with_logits(kept, *inner)  # applied twice, which a loss will refuse
        owner = p.owner() if isinstance(p, OnDevice) else p
        key, forget = id(owner), _notes.pop
        _notes[key] = weakref.ref(owner, lambda _: forget(key, None)), Logits(kept, axis)
    return p


def logits_behind(p: Array) -> Logits | None:
    """Return the logits of ``p``, if it is just a sigmoid, or whole rows of a softmax."""
    if not is_traced(p):
        return _noted(p)
    if isinstance(settled(p), BatchedArray):
        found = logits_behind(p.inner)
        if found is None or found.axis == -p.inner.ndim:
            return None
        return Logits(p.trace_.box(found.values), found.axis)
    if p.differentiated():
        return _traced(p, _MOVES)
    return _traced(p, _VIEWS) if p.inner is None else logits_behind(p.inner)


def squash_behind(p: Array) -> Squash | None:
    """Return what made ``p`` probabilities. In a gradient, they may have been blended since."""
    while isinstance(p, BatchedArray):
        p = p.inner
    if not is_differentiated(p):
        found = logits_behind(p)
        return found and Squash.of(found.values.shape, found.axis)
    squash, seen, trail = None, set(), [iter([p])]
    while trail:
        x = next(trail[-1], None)
        if x is None:
            trail.pop()
        elif is_differentiated(x) and x.node not in seen:
            seen.add(x.node)
            primitive = _maker(x)
            if _is_squash(primitive):
                squash = Squash.of(x.shape, _axis_of(primitive, x))
            elif (parts := _blended(primitive, x)) is None:
                return None
            else:
                trail.append(parts)
    return squash


def _maker(x: Array) -> Any:
    """Return the primitive that made ``x``, seen through the wrappers of eager code."""
    primitive = x.trace_.maker_of(x) if isinstance(x, Box) else None
    if type(primitive) is Witness:
        return primitive.primitive
    function, settings = getattr(primitive, "formula", (None, [None]))
    return settings[-1] if function is squashed else primitive


def squashed(x: Array, primitive: Primitive) -> Array:
    """The function by which a softmax or sigmoid is known, once it has become native kernels."""
    return primitive(x)


def _is_squash(primitive: Any) -> bool:
    return primitive is sigmoid or (type(primitive) is Softmax and len(primitive.axes) == 1)


def _axis_of(squash: Any, x: Array) -> int | None:
    return None if squash is sigmoid else squash.axes[0] - x.ndim


def _traced(p: Array, moves: set[Any]) -> Logits | None:
    """Walk back through ``moves`` to the logits, and then make the same moves on those."""
    path = []
    while type(primitive := _maker(p)) in moves and kind_of(p.dtype) == "f":
        source, *others = p.trace_.operands_of(p)
        path.append((primitive, others, source.shape, p.shape))
        p = source
    if not (_is_squash(primitive) and kind_of(p.dtype) == "f"):
        return None
    axis = _axis_of(primitive, p)
    for primitive, others, before, after in reversed(path):
        if axis is not None and (axis := _moved(axis, primitive, others, before, after)) is None:
            return None
    (logits,) = p.trace_.operands_of(p, with_values=True)
    for primitive, others, *_ in reversed(path):
        logits = logits if isinstance(primitive, Arrange) else primitive(logits, *others)
    return Logits(logits, axis)


def _moved(axis: int, move: Any, others: list[Array], before: Shape, after: Shape) -> int | None:
    """Return where a move puts an axis, counted from the end, unless it breaks that axis up."""
    if isinstance(move, Transpose):
        return move.axes.index(axis % len(before)) - len(after)
    if isinstance(move, Slice):
        place = [i for i, entry in enumerate(move.index) if entry is not None][axis]
        is_whole = move.index[place] == range(before[axis])
        return -sum(type(entry) is not int for entry in move.index[place:]) if is_whole else None
    if isinstance(move, Gather):
        return axis if axis % len(before) >= len(others) else None
    rows = before[axis], math.prod(before[axis:])
    places = (i for i in range(-1, -len(after) - 1, -1) if (after[i], math.prod(after[i:])) == rows)
    return next(places, None) if isinstance(move, Reshape) else axis


def _blended(primitive: Any, x: Array) -> Iterator[Array] | None:
    """Return the arrays that ``x`` moves, joins, clips, drops out or averages, if it does."""
    if type(primitive) in _MOVES or type(primitive) is Concatenate or primitive in _BLENDS:
        parts: Iterator[Array] = x.trace_.operands_of(x)
        if primitive is where:
            _, kept, dropped = parts
            is_dropout = _maker(kept) is multiply and _is_number(dropped, 0)
            parts = kept.trace_.operands_of(kept) if is_dropout else iter([kept, dropped])
        return parts
    if primitive is divide:
        total, count = x.trace_.operands_of(x)
        is_sum = (maker := _maker(total)) is add or type(maker) is Sum
        return _averaged(total, count) if is_sum and not is_differentiated(count) else None
    return None


def _averaged(total: Array, count: Array) -> Iterator[Array]:
    """Yield the terms of ``total``, and unless there are ``count`` of them, ``total`` too."""
    waiting, elements = [total], 0
    while waiting:
        x = waiting.pop()
        if (maker := _maker(x)) is add or type(maker) is Sum:
            waiting += filter(is_differentiated, x.trace_.operands_of(x))
        else:
            elements += np.size(x)
            yield x
    if not _is_number(count, elements / max(np.size(total), 1)):
        yield total


def _is_number(x: Array, number: float) -> bool:
    return not (is_differentiated(x) or np.ndim(x)) and bool(fetched(x) == number)


def _noted(p: Array) -> Logits | None:
    owner: Any = p.owner() if isinstance(p, OnDevice) else getattr(p, "base", None)
    owner = p if id(p) in _notes else owner
    if id(owner) not in _notes:
        return None
    logits, axis = _notes[id(owner)][1]
    if not (p.ndim and p.size and p.dtype == logits.dtype):
        return None
    rows = None if axis is None else (logits.shape[axis], logits.strides[axis])
    if isinstance(p, OnDevice):
        logits = logits.seen_like(p)
    elif p is not owner:
        offset = p.ctypes.data - owner.ctypes.data
        logits = np.ndarray(p.shape, p.dtype, logits.ravel("K"), offset, p.strides)
    if rows is not None and p is not owner:
        axes = (i for i in range(-1, -p.ndim - 1, -1) if (p.shape[i], p.strides[i]) == rows)
        axis = next(axes, -1)
    # Nothing tells of a write to an array that has memory, or whether a view has whole rows.
    with np.errstate(all="ignore"):
        again = (sigmoid if axis is None else Softmax((axis % p.ndim,)))(logits)
        is_intact = np.all(np.abs(again - p) <= 4 * float(np.finfo(p.dtype).eps) * again)
    return Logits(logits, axis) if is_intact else None

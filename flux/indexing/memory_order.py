"""An array's order in memory, which decides whether NumPy makes a view or a copy of it.

Primitives give NumPy's order. A function that is written in several of them may not, when an
operand is out of C order. Its call then casts a doubt on all that its trace computes.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from flux.core.box import Box, is_traced
from flux.core.trace import Trace
from flux.tree.leaves import Array

_doubts: "WeakKeyDictionary[Trace, dict[Any, str]]" = WeakKeyDictionary()
"""The functions' names, under ``None``, or under a recorded operand whose order is yet unknown."""


def strides_of(box: Box) -> Callable[[], Array]:
    """Return a way to get a NumPy array that is laid out as ``box`` is now."""
    x = _innermost(box)
    return functools.partial(x.trace_.laid_out, x.trace_.place_of(x)) if is_traced(x) else lambda: x


def cast_doubt(result: Box, name: str, operands: Iterable[Any] | None) -> None:
    """Note that ``result`` may not have NumPy's order, unless given ``operands`` in C order."""
    inner = [_innermost(x) for x in operands or () if getattr(x, "ndim", 0) > 1]
    for x in filter(is_traced, inner):
        _doubts.setdefault(x.trace_, {})[x.trace_.place_of(x)] = name
    if operands is None or not all(is_traced(x) or _has_c_order(x) for x in inner):
        for trace in _traces(result):
            _doubts.setdefault(trace, {})[None] = name


def is_doubted(box: Box) -> bool:
    """Tell quickly whether ``doubt_about`` might find anything."""
    return bool(_doubts) and any(trace in _doubts for trace in _traces(box))


def doubt_about(box: Box) -> str | None:
    """Name a function that may have given ``box`` another order than NumPy would."""
    if sum(size > 1 for size in box.shape) > 1:
        for trace in _traces(box):
            for place, name in list(_doubts.get(trace, {}).items()):
                if trace.open and (place is None or not _has_c_order(trace.laid_out(place))):
                    return name
    return None


def _traces(x: Array) -> Iterator[Trace]:
    while is_traced(x):
        yield x.trace_
        x = x.inner


def _innermost(x: Array) -> Array:
    """Return the recorded array inside ``x``, or else the array that has its numbers."""
    while is_traced(x) and not x.trace_.is_lazy:
        x = x.inner
    return x


def _has_c_order(x: Array) -> bool:
    if not hasattr(x, "strides"):
        return True
    steps = [abs(step) for size, step in zip(x.shape, x.strides, strict=True) if size > 1]
    return steps == sorted(steps, reverse=True)

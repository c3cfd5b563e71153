"""``checkpoint``: trading time for memory, on a tape and in a recorded step alike."""

import functools
from types import MethodType
from typing import Any

from flux.indexing.write_log import settling
from flux.tracker.gradients import Function
from flux.tracker.segments import Segment
from flux.tracker.tape import open_tapes
from flux.tree.layer import Layer, Wrapped


def checkpoint(f: Function) -> Function:
    """Return ``f`` such that a gradient does not keep its intermediate values, but recomputes them.

    The operations are replayed and the Python is not, so dropout has the same masks, a buffer is
    written once, and ``f`` may close over parameters.
    """
    if isinstance(f, Layer):
        return Checkpointed(f)
    if isinstance(f, MethodType):
        return functools.partial(_checkpointed, f)  # a tree sees through this to the method's layer
    return functools.wraps(f)(lambda *args, **kwargs: _checkpointed(f, *args, **kwargs))


class Checkpointed(Wrapped):
    _name = "checkpoint"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _checkpointed(self.layer, *args, **kwargs)


def _checkpointed(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    starts = [(tape, len(tape.nodes)) for tape in open_tapes()]
    for tape, _ in starts:
        tape.checkpoints += 1
    try:
        result = settling(functools.partial(f, **kwargs), args)
    finally:
        for tape, _ in starts:
            tape.checkpoints -= 1
    for tape, start in starts:
        tape.forget(Segment(start, len(tape.nodes)))
    return result

"""``np.array([a, b])`` of boxes, which is how SciPy's users write their equations.

NumPy has no hook for that call, but it will make an array of objects. Arithmetic on one goes to
each box, and is right for real numbers. Any function that needs plain numbers raises, as does any
of flux's that takes a tree. It would be slow and surprising in a model, so only a solver's function
may do it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from flux.core.box import Box
from flux.errors import NeedsOneValue
from flux.indexing.views import is_scalar
from flux.tree.flattening import held
from flux.tree.leaves import Array

_ADVICE = (
    "np.array([a, b]) of values that flux records holds them as objects, which serve only for real "
    "arithmetic, for @ and as the result. Write np.stack([a, b]), which serves for everything."
)


@contextmanager
def objects_allowed() -> Iterator[None]:
    boxes = [*(held.get() or ())]  # an outer solver's arrays are still in reach
    token = held.set(boxes)
    try:
        yield
    except Exception as error:
        if boxes:
            error.add_note(_ADVICE)
        raise
    finally:
        held.reset(token)
    if any(x.node is not node and not is_scalar(x) for x, node in boxes):  # it is there, not a copy
        raise NeedsOneValue(f"An entry of an array was changed in place afterwards. {_ADVICE}")


def as_object(x: Box, dtype: Any) -> Array | None:
    """Return an array of objects that holds ``x``, if that is allowed."""
    boxes = held.get()
    if boxes is None or x.shape or x.dtype.kind != "f" or dtype is not None:
        return None
    boxes.append((x, x.node))
    array = np.empty((), object)
    array[()] = x
    return array


def stacked(x: Any) -> Any:
    """Return an array of objects as one box, and anything else as it is."""
    holds_objects = type(x) is np.ndarray and x.dtype == object and x.size
    return np.stack([*x.flat]).reshape(x.shape) if holds_objects else x


def gathered(x: Any) -> Any:
    """Return an operand, or a list of them, fit to meet a box."""
    if not held.get():
        return x
    if type(x) is complex:  # NumPy takes any object for real, and would give zeros for .imag
        raise NeedsOneValue("Arithmetic with a complex number cannot follow np.array([a, b]) here.")
    if type(x) in (list, tuple):
        return type(x)(map(gathered, x))
    copy = stacked(x)
    return x if copy is x else np.broadcast_to(copy, x.shape)  # read-only: a write would be lost

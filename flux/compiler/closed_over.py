"""Sparing a compiled call the copy of a large array that is not among its arguments.

A plan runs later than the line that used the array, and Python may change it in between. No copy
is needed if it cannot, or if the operation is done at once.
"""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from flux.core.box import Box, is_differentiated
from flux.core.capture import is_lendable
from flux.core.joint import Joint
from flux.core.operands import NUMBERS
from flux.core.primitive import Operands, Primitive

_LARGE_BYTES = 2**20
"""Copying less takes no longer than ending a stretch."""


def is_large(x: Any) -> bool:
    """A broadcast is not, as only its source is copied."""
    if not isinstance(x, np.ndarray) or x.nbytes < _LARGE_BYTES:
        return False
    return is_lendable(x) and not any(
        n > 1 and not s for n, s in zip(x.shape, x.strides, strict=True)
    )


def is_better_done_now(primitive: Primitive, args: Operands, copied: list[Any]) -> bool:
    """Tell whether the result is far smaller than the operands that would be ``copied``.

    A derivative would read them later still, so none may be flowing.
    """
    if isinstance(primitive, Joint) or primitive.per_call or any(map(is_differentiated, args)):
        return False
    if not all(isinstance(arg, Box | np.ndarray) or type(arg) in NUMBERS for arg in args):
        return False
    shape, dtype = primitive.infer(*map(_typed, args))
    return 4 * math.prod(shape) * dtype.itemsize <= sum(x.nbytes for x in copied)


def _typed(x: Any) -> Any:
    if type(x) in NUMBERS:
        return SimpleNamespace(shape=(), dtype=np.dtype(type(x)), weak=True)
    return SimpleNamespace(shape=x.shape, dtype=x.dtype, weak=False)

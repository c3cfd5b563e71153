"""Letting eager code use native kernels, where an array is large enough to pay for them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.box import Box
from flux.core.services import services
from flux.dtypes import is_half
from flux.tracker.debug_nans import debugging
from flux.tracker.tape import Tape, TrackedArray
from flux.tree.leaves import Array

Function = Callable[..., Array]

LARGE = 2**14
"""Elements in a function's largest array."""


def fused(f: Function, untracked: bool = False) -> Function:
    """Mark a function of the library's own, whose gradient then takes a few native passes.

    It must return one new array, and have no other effect. Its other arguments must be hashable.
    With ``untracked`` it is native outside a gradient too. Only shapes decide, so equal calls give
    equal results.
    """

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Array:
        if not kwargs and pays_natively(args, untracked):
            return natively(f, args)
        return f(*args, **kwargs)

    return call


def pays_natively(args: tuple[Any, ...], untracked: bool = False) -> bool:
    """Tell whether ``args`` hold a large array, and are only differentiated to the first order."""
    for arg in args:
        array = arg.inner if type(arg) is TrackedArray else arg
        if type(array) is np.ndarray and array.size >= LARGE:
            break
    else:
        return False
    arrays = [arg for arg in args if isinstance(arg, np.ndarray | Box)]
    tapes = {x.trace_ for x in arrays if isinstance(x, Box)}
    is_first_order = len(tapes) <= 1 and all(map(_is_plain, arrays))
    return is_first_order and bool(tapes or untracked) and debugging() is None


def natively(f: Function, args: tuple[Any, ...]) -> Array:
    arrays: list[Array] = [arg for arg in args if isinstance(arg, np.ndarray | Box)]
    settings = tuple(... if isinstance(arg, np.ndarray | Box) else arg for arg in args)
    wanted = tuple(i for i, x in enumerate(arrays) if isinstance(x, Box))
    # Shapes that differ at one place in the program vary. Elsewhere, they are another layer's.
    place = len(arrays[wanted[0]].trace_.nodes) if wanted else arrays[-1].shape
    return services.native_call(f, settings, wanted, place)(*arrays)


def _is_plain(x: Array) -> bool:
    if isinstance(x, Box):
        if not (isinstance(x.trace_, Tape) and x.trace_.open):
            return False
        x = x.inner
    is_typed = type(x) is np.ndarray and (x.dtype.char in "fd?" or is_half(x.dtype))
    return is_typed and x.dtype.isnative

"""Checks of a function's settings, whose complaints name the function."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from flux.core.box import fetched, is_differentiated
from flux.core.operands import as_array
from flux.core.trace import is_exporting
from flux.errors import ShapeError
from flux.ops.checks import Require
from flux.tree.leaves import Array, Shape, briefly


def number(
    caller: str, name: str, value: Any, least: float = -math.inf, most: float = math.inf
) -> float:
    """Return a setting as a Python float, which unlike NumPy's does not widen an array."""
    if getattr(value, "shape", None) == () and not is_differentiated(value):
        value = fetched(value).item()
    if not isinstance(value, int | float):
        raise TypeError(f"{caller} needs a constant number for {name} but got {briefly(value)}.")
    if not least <= value <= most:
        raise ValueError(
            f"{caller} needs {least:g} <= {name} <= {most:g} but got {briefly(value)}."
        )
    return float(value)


def positive(caller: str, name: str, value: Any) -> float:
    checked = number(caller, name, value)
    if not 0 < checked < math.inf:
        raise ValueError(f"{caller} needs a positive, finite {name} but got {briefly(value)}.")
    return checked


def checked_axis(caller: str, x: Array, axis: Any) -> int:
    """Return ``axis`` counted from the front."""
    ndim = len(x.shape)
    if type(axis) is not int and not isinstance(axis, np.integer):
        raise TypeError(f"{caller} needs an integer for axis but got {axis!r}.")
    if not -ndim <= axis < ndim:
        raise ShapeError(f"{caller} needs an array with an axis {axis} but got shape {x.shape}.")
    return int(axis) % ndim


def check_axes(caller: str, x: Array, axes: Any) -> None:
    """Check an axis, a tuple of them, or ``None`` for all."""
    if axes is not None:
        for axis in axes if isinstance(axes, tuple | list) else (axes,):
            checked_axis(caller, x, axis)


def checked_shape(caller: str, shape: tuple[Any, ...]) -> Shape:
    if not all(isinstance(size, int | np.integer) for size in shape):
        given = ", ".join(map(repr, shape))
        raise TypeError(
            f"{caller} needs one integer for each axis, as in {caller}(3, 4), and any options "
            f"by name, but got {caller}({given})."
        )
    if any(size < 0 for size in shape):
        raise ValueError(f"{caller} needs sizes of 0 or more but got {shape}.")
    return tuple(map(int, shape))


_trusts_lengths = ContextVar("trusts_lengths", default=False)


@contextmanager
def trusting_lengths() -> Iterator[None]:
    """Leave lengths unread, for a look at a graph in which any read would count as a use."""
    token = _trusts_lengths.set(True)
    try:
        yield
    finally:
        _trusts_lengths.reset(token)


def checked_lengths(
    caller: str, lengths: Any, batch: Shape, most: int, name: str = "lengths", context: str = ""
) -> Array:
    """Return, as NumPy's, the number of real entries in each of a ``batch`` of sequences."""
    lengths = as_array(lengths)
    if lengths.shape != batch or not is_whole(lengths):
        raise ShapeError(
            f"{caller} needs integer {name} of shape {batch}{context} but got {lengths.dtype} of "
            f"shape {lengths.shape}."
        )
    if is_exporting():
        complaint = f"{caller} needs {name} from 0 to the padded length."
        Require(ShapeError, complaint)((lengths >= 0) & (lengths <= most))
        return lengths
    if _trusts_lengths.get():
        return lengths
    counts = read(lengths)
    if (wrong := counts[(counts < 0) | (counts > most)]).size:
        raise ShapeError(f"{caller} needs {name} from 0 to {most}{context} but got {wrong[0]}.")
    return counts


def read(x: Any) -> Array:
    """Reading a few integers lets an error name them. To a plan they stay data all the same."""
    return np.asarray(fetched(as_array(x)))


def is_whole(x: Array) -> bool:
    return x.dtype.kind in "iu" or not x.size  # NumPy takes an empty list for floats


def is_count(n: Any) -> bool:
    return isinstance(n, int | np.integer) and not isinstance(n, bool) and bool(n >= 0)


def is_flag(x: Any) -> bool:
    return type(x) is bool or (getattr(x, "shape", None) == () and x.dtype.kind == "b")

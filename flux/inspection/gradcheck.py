"""Comparing derivatives with finite differences."""

from typing import Any

import numpy as np

from flux.core.box import concrete, fetched
from flux.core.operands import as_array
from flux.dtypes import is_inexact
from flux.errors import LostGradientError
from flux.indexing.views import writable
from flux.tracker.gradients import Function, gradient
from flux.tracker.tape import Tape
from flux.tracker.watching import Watched
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Array, Tree, is_parameter
from flux.tree.modes import evaluating
from flux.tree.transaction import Trial
from flux.tree.walking import walk

_STEP = 1e-6
_MOST_PROBES = 24
"""A larger array is probed along this many random directions, not element by element."""


def gradcheck(
    f: Function, *args: Tree, order: int = 1, rtol: float = 1e-5, atol: float = 1e-7
) -> bool:
    """Check the derivatives of ``f`` at ``args``, up to ``order``, against central differences.

    It works in float64 and in test mode, and ``f`` may return an array. It returns ``True``,
    or raises an ``AssertionError`` that names the entry that differs.
    """
    if order < 1:
        raise ValueError(f"order must be at least 1 but is {order}.")
    tape = Tape()
    templates = [Watched(tape, arg, loan=None).copy for arg in args]
    tape.release()
    places = {
        id(box): (f"argument {i}{path}", box)
        for i, template in enumerate(templates)
        for path, box, _ in walk(template, "")
        if tape.owns(box)
    }
    if not places:
        raise TypeError("gradcheck needs a number, a float array or a model with parameters.")
    names = [name for name, _ in places.values()]
    point = [writable(_widened(concrete(box)[...])) for _, box in places.values()]

    def objective(*arrays: Array) -> Array:
        swaps = dict(zip(places, (array.copy() for array in arrays), strict=True))
        with Trial():  # so a layer in trainmode repeats its draws
            result = f(*map_leaves(lambda leaf: swaps.get(id(leaf), _widened(leaf)), templates))
        return _weighted_sum([x for _, x, _ in walk(result) if _is_number(x)])

    with evaluating():
        for degree in range(1, order + 1):
            try:
                _compare(objective, point, names, degree, rtol, atol)
            except LostGradientError as error:
                if degree == 1:
                    raise
                raise AssertionError(
                    f"The derivative of order {degree} is wrong. {error}"
                ) from None
            objective = _slope_of(objective)
            point, names = [*point, np.array(1.0)], [*names, "the seed"]
    return True


def _slope_of(f: Function) -> Function:
    """Add the seed as a last argument, since a rule must be differentiable in that too."""

    def slope(*args: Array) -> Array:
        *arrays, seed = args
        return _weighted_sum(gradient(lambda *arrays: f(*arrays) * seed, *arrays))

    return slope


def _compare(
    f: Function, point: list[Array], names: list[str], degree: int, rtol: float, atol: float
) -> None:
    grads = gradient(f, *point)
    rounding = 100 * np.finfo(float).eps * abs(fetched(f(*point)))
    for i, (name, x, g) in enumerate(zip(names, point, grads, strict=True)):
        x, g = fetched(x), fetched(g)
        for place, direction in _directions(x):
            step = _STEP * max(1, np.abs(x * direction).max())

            def moved(distance: float, i: int = i, direction: Array = direction) -> Any:
                nudged = writable(as_array(point[i] + distance * direction))
                return fetched(f(*point[:i], nudged, *point[i + 1 :]))

            expected = (moved(step) - moved(-step)) / (2 * step)
            found = np.vdot(g, direction).real
            if not abs(found - expected) <= atol + rtol * abs(expected) + rounding / step:
                raise AssertionError(
                    f"The derivative of order {degree} for {name} {place} is {found:.9g}, "
                    f"but finite differences give {expected:.9g}."
                )


def _directions(x: Array) -> Any:
    rng = np.random.default_rng(x.size)
    for unit in (1, 1j) if x.dtype.kind == "c" else (1,):
        if x.size <= _MOST_PROBES:
            for index, row in zip(np.ndindex(x.shape), np.eye(x.size), strict=True):
                yield f"at {list(index)}", unit * row.reshape(x.shape)
            continue
        for _ in range(_MOST_PROBES):
            direction = rng.normal(size=x.shape)
            yield "along a random direction", unit * direction / np.linalg.norm(direction)


def _weighted_sum(outputs: Any) -> Array:
    """Fold arrays into one number with fixed, uneven weights, so that errors cannot cancel."""
    outputs = list(map(as_array, outputs))
    if not outputs:
        raise TypeError("gradcheck needs a function that returns numbers or arrays.")
    rng = np.random.default_rng(0)
    parts = [p for x in outputs for p in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
    if len(parts) == 1 and parts[0].shape == ():
        return parts[0]
    return sum(np.sum(part * rng.uniform(0.5, 1.5, part.shape)) for part in parts)


def _is_number(x: Any) -> bool:
    return is_parameter(x) or is_inexact(x) or isinstance(x, int | np.integer)


def _widened(leaf: Any) -> Any:
    return leaf.astype(np.promote_types(leaf.dtype, np.float64)) if is_parameter(leaf) else leaf

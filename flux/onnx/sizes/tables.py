"""Finding how NumPy made an array from sizes, as ``np.arange(n)`` and ``np.tri(n)`` do."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from flux.core.box import create
from flux.core.primitive import DType
from flux.core.sizes import is_fixed
from flux.core.spans import span_from
from flux.dtypes import kind_of
from flux.errors import ShapeError
from flux.onnx.sizes.formulas import Formulas, NoFormula
from flux.onnx.steps import Table
from flux.ops.checks import Require
from flux.ops.elementwise import Cast, where
from flux.ops.shapes import Broadcast, Concatenate, Iota, Slice, whole
from flux.tree.leaves import Array, Shape

_AMPLE_LENGTH, _AMPLE_ENTRIES = 4096, 2**18
"""A stored table is no longer than it takes to reach both."""
_MOST_JOINED = 8


def table_for(arrays: Sequence[Array], formulas: Formulas) -> Table:
    """Return what makes each of ``arrays``, which come from the probes in order."""
    shape = tuple(map(formulas.count, zip(*(x.shape for x in arrays), strict=True)))
    free = [axis for axis, size in enumerate(shape) if not is_fixed(size)]
    same = [axis for axis in free if all(_is_same_along(x, axis) for x in arrays)]
    key = tuple(slice(1 if axis in same else None) for axis in range(len(shape)))
    cores = [x[(*key, ...)] for x in arrays]
    core = tuple(1 if axis in same else size for axis, size in enumerate(shape))
    free = [axis for axis in free if axis not in same]
    for family in _ramps, _shifts, _bands, _corners, _far_corners, _joins:
        with suppress(NoFormula, ArithmeticError), np.errstate(all="ignore"):
            for make, settings in family(cores, core, free, formulas):
                return Table(_spread, (shape, make, settings))
    raise NoFormula


def _spread(like: Array, shape: Shape, make: Any, settings: tuple[Any, ...]) -> Array:
    return Broadcast(shape)(make(like, *settings))


def _is_same_along(x: Array, axis: int) -> bool:
    return not (x.size and x.strides[axis]) or bool((x == x.take([0], axis)).all())


def _positions(like: Array, shape: Shape, axis: int) -> Array:
    return create(like, Iota((shape[axis], *(1,) * (len(shape) - 1 - axis))))


def _ramp(like: Array, shape: Shape, dtype: DType, start: Any, *steps: tuple[int, Any]) -> Array:
    wide = Cast(np.dtype(np.float64 if kind_of(dtype) == "f" else np.int64))
    total = create(like, wide, start)
    for axis, step in steps:
        total = total + _positions(like, shape, axis) * create(like, wide, step)
    return Cast(dtype)(total)


def _ramps(arrays: list[Array], shape: Shape, free: list[int], formulas: Formulas) -> Iterator[Any]:
    """Equal steps along each free axis: ``arange``, ``linspace``, ``full``, and their products."""
    dtype = arrays[0].dtype
    is_float = kind_of(dtype) == "f"
    precision = float(np.spacing(dtype.type(1))) if is_float else 0
    wide = [x.astype(np.float64 if is_float else np.int64) for x in arrays]

    def at(x: Array, axis: int | None) -> Array:
        """Return the first entries, or the last along ``axis``."""
        ends = (
            slice(-1, None) if a == axis else slice(1 if a in free else None) for a in range(x.ndim)
        )
        return x[(*ends, ...)]

    def fitted(parts: dict[int, Array]) -> Any:
        """Return one array that serves all probes, or one formula for all of its entries."""
        last = parts[max(parts, key=lambda i: wide[i].size)]
        if all(np.allclose(x, last, 2 * precision, 0, equal_nan=True) for x in parts.values()):
            return last
        if any((x != x.flat[0]).any() for x in parts.values()):
            raise NoFormula
        values, some = [x.flat[0].item() for x in parts.values()], formulas.among(tuple(parts))
        return some.real(values, precision) if is_float else some.integer(values)

    filled = {i: x for i, x in enumerate(wide) if x.size}
    if not filled:
        yield _ramp, (shape, dtype, 0)
    start, steps = fitted({i: at(x, None) for i, x in filled.items()}), []
    for axis in free:
        rises = {i: (at(x, axis) - at(x, None), x.shape[axis] - 1) for i, x in filled.items()}
        slopes = {i: y / n if is_float else y // n for i, (y, n) in rises.items() if n}
        steps.append((axis, fitted(slopes)))
    settings = shape, dtype, start, *steps
    for i, x in filled.items():
        found = _ramp(None, *formulas.at(i, settings)).astype(x.dtype)
        slack = (
            4
            * precision
            * abs(np.nan_to_num(x, posinf=0, neginf=0)).max(tuple(free), keepdims=True)
        )
        if not ((found == x) | (abs(found - x) <= slack)).all():
            return
    yield _ramp, settings


def _shifted(like: Array, table: Array, offset: Any) -> Array:
    return table + create(like, Cast(table.dtype), offset)


def _shifts(arrays: list[Array], _: Shape, free: list[int], formulas: Formulas) -> Iterator[Any]:
    """Fixed integers plus a size, such as ``np.arange(n - 3, n)``."""
    if not free and arrays[0].dtype.kind == "i" and arrays[0].size:
        offsets, table = [int(x.flat[0]) for x in arrays], arrays[0] - arrays[0].flat[0]
        if all((x - x.flat[0] == table).all() for x in arrays):
            yield _shifted, (table, formulas.integer(offsets))


def _band(like: Array, shape: Shape, axes: Shape, low: Any, high: Any, *values: Array) -> Array:
    rows, columns = (_positions(like, shape, axis) for axis in axes)
    offsets = columns - rows
    inside = np.True_ if low is None else offsets >= low
    return where(inside if high is None else inside & (offsets <= high), *values)


def _bands(arrays: list[Array], shape: Shape, free: list[int], formulas: Formulas) -> Iterator[Any]:
    """One value between two diagonals and another outside: ``tri``, ``eye``, a sliding window."""
    largest = max(arrays, key=np.size)
    if len(free) != 2 or largest.size != math.prod(largest.shape[axis] for axis in free):
        return
    if len(values := np.unique(largest)) != 2:
        return
    matrices = [x.reshape([x.shape[axis] for axis in free]) for x in arrays]
    for inside, outside in itertools.permutations(values):
        diagonals = [_diagonals_of(x, inside) for x in matrices]
        lows, highs = (_bounds(diagonals, matrices, side, formulas) for side in (0, -1))
        for low, high in itertools.product(lows, highs):
            settings = shape, tuple(free), low, high, inside, outside
            made = (_band(None, *formulas.at(i, settings)) for i in range(len(arrays)))
            if (low, high) != (None, None) and all(
                (x == found).all() for x, found in zip(arrays, made, strict=True)
            ):
                yield _band, settings


def _diagonals_of(matrix: Array, value: Any) -> Array:
    """Return the offsets of the diagonals that begin with ``value``."""
    starts = np.concatenate([matrix[:0:-1, :1].ravel(), matrix[:1].ravel()])
    return np.flatnonzero(starts == value) - (len(matrix) - 1)


def _bounds(
    diagonals: list[Array], matrices: list[Array], side: int, formulas: Formulas
) -> list[Any]:
    """Return what one side of a band may be. Only a matrix that reaches past it shows it."""
    seen = {
        i: int(own[side])
        for i, (own, x) in enumerate(zip(diagonals, matrices, strict=True))
        if own.size and own[side] != (1 - len(x), x.shape[1] - 1)[side]
    }
    if not seen:
        return [None]
    with suppress(NoFormula):
        return [formulas.among(tuple(seen)).integer([*seen.values()])]
    return []


def _corner(like: Array, shape: Shape, table: Array) -> Array:
    for size, most in zip(shape, table.shape, strict=True):
        if not is_fixed(size):
            message = f"A table in this file has {most} rows. Export it with a longer example."
            Require(ShapeError, message)(create(like, Cast(np.dtype(np.int64)), size) <= most)
    return create(like, Slice(whole(shape)), table)


def _corners(arrays: list[Array], shape: Shape, free: list[int], _: Formulas) -> Iterator[Any]:
    """Whatever depends on the position alone, as sinusoids do. The longest is stored, and cut."""
    largest = max(arrays, key=np.size)
    is_float = kind_of(largest.dtype) == "f"
    precision = 4 * float(np.spacing(largest.dtype.type(1))) if is_float else 0
    for x in arrays:
        corner = largest[(*map(slice, x.shape), ...)]
        if corner.shape != x.shape or not np.allclose(x, corner, precision, 0, equal_nan=True):
            return
    first = arrays[0]
    ample = (
        x
        for x in arrays
        if x.size >= _AMPLE_ENTRIES
        and all(x.shape[axis] >= max(_AMPLE_LENGTH, 2 * first.shape[axis]) for axis in free)
    )
    yield _corner, (shape, min(ample, key=np.size, default=largest))


def _far_corner(like: Array, axes: Shape, shape: Shape, table: Array) -> Array:
    backwards = (
        span_from(n - 1, n, -1) if axis in axes else span_from(0, n) for axis, n in enumerate(shape)
    )
    return Slice(tuple(backwards))(_corner(like, shape, table))


def _far_corners(
    arrays: list[Array], shape: Shape, free: list[int], formulas: Formulas
) -> Iterator[Any]:
    """Whatever depends on the distance from the end alone, as the weights of a decay do."""
    for _, settings in _corners([np.flip(x, tuple(free)) for x in arrays], shape, free, formulas):
        yield _far_corner, (tuple(free), *settings)


def _joined(like: Array, axis: int, *parts: Table) -> Array:
    join = Concatenate(axis, tuple(range(len(parts) + 1)))
    return join(*(make(like, *settings) for make, settings in parts))


def _joins(arrays: list[Array], shape: Shape, _: list[int], formulas: Formulas) -> Iterator[Any]:
    """A few tables side by side, as in ``[0, n - 1]`` or a stack of coordinates."""
    for axis in [a for a, n in enumerate(shape) if is_fixed(n) and 1 < n <= _MOST_JOINED][-1:]:
        parts = zip(*(np.split(x, shape[axis], axis) for x in arrays), strict=True)
        yield _joined, (axis, *(table_for(part, formulas) for part in parts))

"""Telling by trial whether the model's own steps at some sizes mean what a general program does.

Paths differ harmlessly at special sizes: NumPy code skips a broadcast to length 1, say.
"""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from flux.core.sizes import present
from flux.dtypes import kind_of
from flux.onnx.sizes.probing import Point, Probes
from flux.onnx.steps import Constant, Program
from flux.ops.elementwise import Elementwise
from flux.ops.shapes import View
from flux.tree.leaves import Array

_CHEAP, _MOST_COMPARED = 2**18, 2**28
"""Elements in all the arrays of a call that is run."""


def worth_comparing(points: list[Point], probes: Probes) -> list[Point]:
    """Return the two smallest, and the largest that is cheap, where a cut may first take effect."""
    points = sorted(points, key=math.prod)
    return points[:2] + [p for p in points[2:] if _cost(probes.programs[p]) <= _CHEAP][-1:]


def agree(general: Program, probes: Probes, point: Point) -> bool:
    """The variables of ``general`` must have been set to ``point``."""
    own = probes.programs[point]
    if _cost(own) > _MOST_COMPARED or own.outputs.keys() != general.outputs.keys():
        return False
    if any(n < 0 for step in general.steps for n in present(step.type.shape)):
        return False
    if _arithmetic(own) != _arithmetic(general):  # such as a clip, which mild inputs would pass
        wild = [_enlarged(x) for x in next(_trial_inputs(probes, point))]
        if (wanted := _result(own, wild)) and not _are_close(_result(general, wild), wanted):
            return False
    has_run = False
    for inputs in _trial_inputs(probes, point):
        if wanted := _result(own, inputs):
            if not _are_close(_result(general, inputs), wanted):
                return False
            has_run = True
            if all(np.isfinite(x).all() for x in wanted.values()):
                break
    return has_run


def _cost(program: Program) -> int:
    steps = (s for s in program.steps if not isinstance(s.operation, View | Constant))
    return sum(math.prod(step.type.shape) for step in steps)


def _arithmetic(program: Program) -> Counter[str]:
    operations = (step.operation for step in program.steps)
    return Counter(each.name for each in operations if isinstance(each, Elementwise))


def _result(program: Program, inputs: list[Array]) -> dict[str, Array]:
    """Return the outputs, or none if these inputs are not allowed."""
    try:
        return program.evaluated(inputs)
    except (ArithmeticError, IndexError, ValueError):
        return {}


def _trial_inputs(probes: Probes, point: Point) -> Iterator[list[Array]]:
    """Yield random inputs, and then tamer ones, which more models accept."""
    rng = np.random.default_rng(0)

    def drawn(x: Array, shape: tuple[int, ...], most: float, is_positive: bool) -> Array:
        if x.dtype.hasobject:
            return rng.choice(x.ravel(), shape)
        if kind_of(x.dtype) == "f":
            return rng.uniform(0.1, 0.9, shape) if is_positive else rng.normal(size=shape)
        highest = int(min(max(x.max(initial=0), 1), most))
        return rng.integers(highest + 1, size=shape)

    for most, is_positive in (math.inf, False), (min(point), False), (1, True), (0, True):
        pairs = zip(probes.inputs.arrays, probes.shapes_at(point), strict=True)
        yield [np.asarray(drawn(x, shape, most, is_positive)).astype(x.dtype) for x, shape in pairs]


def _enlarged(x: Array) -> Array:
    return np.asarray(x * 10_000, x.dtype) if kind_of(x.dtype) == "f" else x


def _are_close(found: dict[str, Array], wanted: dict[str, Array]) -> bool:
    return bool(found) and all(_is_close(found[name], x) for name, x in wanted.items())


def _is_close(found: Array, wanted: Array) -> bool:
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    if kind_of(wanted.dtype) != "f":
        return np.array_equal(found, wanted)
    tolerance = max(1e-5, 4 * float(np.spacing(wanted.dtype.type(1))))
    scale = float(abs(wanted[np.isfinite(wanted)]).max(initial=0))
    return np.allclose(found, wanted, tolerance, tolerance * scale, equal_nan=True)

"""Making one program for all sizes out of the recordings at each, or saying why there is none."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from flux.core.sized import Sized
from flux.core.sizes import Size
from flux.core.spans import span_from
from flux.errors import ExportError
from flux.loops.body import Type
from flux.onnx.sizes.comparing import agree, worth_comparing
from flux.onnx.sizes.formulas import Formulas, NoFormula
from flux.onnx.sizes.probing import Point, Probes
from flux.onnx.sizes.tables import table_for
from flux.onnx.steps import Constant, Program, Step
from flux.ops.checks import Require
from flux.system.notices import notify
from flux.tree.leaves import is_array

_PATHS_TRIED, _FEWEST_LENGTHS = 3, 3
_SHORT = 17
"""A file may refuse lengths below this, which are less than a margin or a shift of the model's."""
_FIXING = "Or fix the axis: leave it out of dynamic=, or for the batch pass dynamic={0: None}."

Paths = list[list[Point]]
"""Points, gathered by the steps that the model takes there. The commonest path is first."""


def generalised(probes: Probes) -> tuple[Program, Formulas]:
    """Return a program whose sizes are formulas in the variables, one for each free axis."""
    _require_repeatable(probes.example, probes.record([x.shape for x in probes.inputs.arrays]))
    probes.explore()
    try:
        return _for_all(list(probes.programs), probes)
    except ExportError:
        with suppress(ExportError):
            return _for_all_but_short(probes)
        raise


def _for_all(wanted: list[Point], probes: Probes) -> tuple[Program, Formulas]:
    paths: dict[Hashable, list[Point]] = {}
    for point in wanted:
        paths.setdefault(_path_of(probes.programs[point]), []).append(point)
    refusals = []
    for points, others in _choices(sorted(paths.values(), key=len, reverse=True)):
        try:
            return _along(points, others, probes)
        except ExportError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _for_all_but_short(probes: Probes) -> tuple[Program, Formulas]:
    """Serve the longer inputs, and note in each free axis from which length on that holds."""
    # A batch of one must run, and so must the example, and the point that each axis moves from.
    floors = [
        1 if free.axes[0].axis == 0 else min(*lengths, _SHORT)
        for free, *lengths in zip(probes.free, probes.given, probes.base, strict=True)
    ]
    short = {point: [k for k, n in enumerate(point) if n < floors[k]] for point in probes.programs}
    program, formulas = _for_all([point for point, axes in short.items() if not axes], probes)
    first, shortest = [variable.value for variable in formulas.variables], [1] * len(floors)
    for point in sorted(filter(short.get, short), key=lambda point: len(short[point])):
        formulas.set_to(point)
        if all(map(operator.ge, point, shortest)) and not agree(program, probes, point):
            k = min(short[point], key=point.__getitem__)
            shortest[k] = min(other[k] for other in short if other[k] > point[k])
    formulas.set_to(first)
    for k, length in enumerate(shortest):
        if length > 1:
            probes.free[k] = probes.free[k]._replace(shortest=length)
            notify(
                f"The file takes {probes.free[k].name} from {length} on, as the model treats "
                "shorter inputs in another way."
            )
    return program, formulas


def _choices(paths: Paths) -> Iterator[tuple[list[Point], Paths]]:
    """Yield the points to take formulas from, and groups of those that must then be tried."""
    for points in paths[:_PATHS_TRIED]:  # the commonest may skip a step that other lengths need
        others = [path for path in paths if path is not points]
        yield points, others
        tiny = [point for point in points if min(point, default=3) < 3]  # where indices may wrap
        if 0 < len(tiny) < len(points):
            yield [point for point in points if point not in tiny], others + [[p] for p in tiny]


def _along(points: list[Point], others: Paths, probes: Probes) -> tuple[Program, Formulas]:
    """Generalise the path that the model takes at ``points``, and try it at the ``others``."""
    points = sorted(points, key=lambda point: (point != probes.base, 1 in point, math.prod(point)))
    rest = [point for point in probes.programs if point not in points]
    if any(len(set(lengths)) < _FEWEST_LENGTHS for lengths in zip(*points, strict=True)):
        raise _other_path(probes, points[0], others[0][0] if others else rest[0])
    formulas = Formulas(points, rest)
    programs = [probes.with_origins(points[0]), *(probes.programs[point] for point in points[1:])]
    steps: list[Step] = []
    for versions in zip(*(program.steps for program in programs), strict=True):
        try:
            steps.append(_general_step(versions, steps, formulas))
        except NoFormula:
            raise _no_formula(versions[0]) from None
    program = Program(steps, programs[0].outputs)
    for path in others:
        for point in worth_comparing(path, probes):
            formulas.set_to(point)
            if not agree(program, probes, point):
                raise _other_path(probes, points[0], point)
    formulas.set_to(points[0])
    return program, formulas


def _require_repeatable(first: Program, second: Program) -> None:
    def content(step: Step) -> Hashable:
        operation = step.operation
        if not isinstance(operation, Constant):
            return operation, step.args
        return id(operation.value) if is_array(operation.value) else repr(operation.value)

    for a, b in zip(first.steps, second.steps, strict=False):
        if content(a) != content(b):
            raise a.origin.refusal(
                "The model does something else each time that it is called, even in test mode: it "
                "draws random numbers, or keeps a count. A file would repeat one call for ever. "
                "Pass the noise or the state as an input instead."
            )


def _map_integers(f: Callable[[int], Any], x: Any) -> Any:
    """Apply ``f`` to each integer among a primitive's sized settings."""
    if isinstance(x, Sized):
        return x.with_sizes(functools.partial(_map_integers, f))
    if isinstance(x, range):
        return span_from(f(x.start), f(len(x)), f(x.step) if x.step > 1 else x.step)
    if isinstance(x, tuple):
        parts = [_map_integers(f, part) for part in x]
        return tuple(parts) if type(x) is tuple else type(x)(*parts)
    return f(int(x)) if isinstance(x, int | np.integer) and type(x) is not bool else x


@functools.lru_cache(maxsize=4096)
def _taken_apart(primitive: Sized) -> tuple[Hashable, list[int]]:
    """Return all that ``primitive`` is but for its integers, and then those."""
    integers: list[int] = []

    def blank(x: Any) -> Hashable:
        if isinstance(x, Sized):
            return type(x), *(blank(v) if name in x.sized else v for name, v in vars(x).items())
        if isinstance(x, tuple):
            return tuple(map(blank, x))
        before = len(integers)
        _map_integers(lambda n: integers.append(n) or n, x)  # type: ignore[func-returns-value]
        if isinstance(x, range):
            return range, min(x.step, 2)
        return x if len(integers) == before else int

    return blank(primitive), integers


def _form_of(step: Step) -> Hashable:
    operation: Any = step.operation
    if isinstance(operation, Sized):
        operation = _taken_apart(operation)[0]
    elif isinstance(operation, Constant | Require):  # a message may spell out a size
        operation = type(operation)
    shape, dtype, weak = step.type
    return operation, step.args, len(shape), 0 in shape, dtype, weak  # an empty slice has no start


def _path_of(program: Program) -> Hashable:
    return *map(_form_of, program.steps), *program.outputs.items()


def _general_step(versions: Sequence[Step], earlier: list[Step], formulas: Formulas) -> Step:
    first, operations = versions[0], [step.operation for step in versions]
    operation: Any = first.operation
    if isinstance(operation, Constant):
        operation = _general_constant([x.value for x in operations], formulas)  # type: ignore[union-attr]
    elif isinstance(operation, Sized) and any(x is not operation for x in operations):
        columns = zip(*(_taken_apart(x)[1] for x in operations), strict=True)
        operation = _map_integers(lambda _: formulas.count(next(columns)), operation)
    lengths = list(zip(*(step.type.shape for step in versions), strict=True))
    if first.args and not all(map(formulas.knows, lengths)):
        with suppress(AttributeError):  # the result of a loop asks the loop itself
            inferred = operation.infer(*(earlier[arg].type for arg in first.args))[0]
            for size, values in zip(inferred, lengths, strict=True):
                if type(size) is Size and all(
                    formulas.at(i, size) == n for i, n in enumerate(values)
                ):
                    formulas.learn(values, size)
    shape = tuple(map(formulas.count, lengths))
    formulas.learn_products(lengths)
    return first._replace(operation=operation, type=Type(shape, *first.type[1:]))


def _general_constant(values: Sequence[Any], formulas: Formulas) -> Any:
    if all(x is values[0] for x in values):
        return Constant(values[0])
    if isinstance(values[0], np.ndarray):
        return table_for(values, formulas)
    return Constant(formulas.integer(values) if type(values[0]) is int else formulas.real(values))


def _spelt(point: Point, probes: Probes) -> str:
    return ", ".join(f"{free.name}={n}" for free, n in zip(probes.free, point, strict=True))


def _other_path(probes: Probes, usual: Point, point: Point) -> ExportError:
    a, b = sorted((probes.with_origins(p).steps for p in (usual, point)), key=len)
    parting = next((y for x, y in zip(a, b, strict=False) if _form_of(x) != _form_of(y)), b[-1])
    return parting.origin.refusal(
        f"The model takes other steps at {_spelt(point, probes)} than at {_spelt(usual, probes)}, "
        "so no one file serves both. For a Python loop over a free axis, use flux.scan or "
        f"flux.vmap. For an `if` on its length, use np.where. {_FIXING}"
    )


def _no_formula(step: Step) -> ExportError:
    is_table = isinstance(step.operation, Constant) and np.ndim(step.operation.value)
    return step.origin.refusal(
        f"The model makes {'an array' if is_table else 'a number'} from the length of a free axis, "
        "in Python and by no formula that flux knows. Compute it from the inputs, as in "
        "np.ones_like(x).sum(axis) for a length, or np.cumsum of those ones for positions. "
        + _FIXING
    )

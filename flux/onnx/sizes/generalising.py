"""Making one program for all sizes out of the recordings at each, or saying why there is none."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from flux.core.sized import Sized
from flux.core.sizes import Size
from flux.core.spans import span_from
from flux.dtypes import kind_of
from flux.errors import ExportError
from flux.loops.body import Type
from flux.onnx.sizes.formulas import Formulas, NoFormula
from flux.onnx.sizes.probing import Point, Probes
from flux.onnx.sizes.tables import table_for
from flux.onnx.steps import Constant, Program, Step
from flux.ops.checks import Require
from flux.ops.shapes import View
from flux.tree.leaves import Array, is_array

_MOST_COMPARED = 2**28
"""Elements in all the arrays of a call that is run to see whether another path means the same."""
_COMPARED_PER_PATH, _PATHS_TRIED, _FEWEST_LENGTHS = 2, 3, 3


def generalised(probes: Probes) -> tuple[Program, Formulas]:
    """Return a program whose sizes are formulas in the variables, one for each free axis."""
    _require_repeatable(probes.example, probes.record([x.shape for x in probes.inputs.arrays]))
    probes.explore()
    paths: dict[Hashable, list[Point]] = {}
    for point, program in probes.programs.items():
        paths.setdefault(_path_of(program), []).append(point)
    refusals = []
    for points, others in _choices(sorted(paths.values(), key=len, reverse=True)):
        try:
            return _along(points, others, probes)
        except ExportError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _choices(paths: list[list[Point]]) -> Iterator[tuple[list[Point], list[list[Point]]]]:
    """Yield the points to take formulas from, and groups of those that must then be tried."""
    for points in paths[:_PATHS_TRIED]:  # the commonest may skip a step that other lengths need
        others = [path for path in paths if path is not points]
        yield points, others
        tiny = [point for point in points if min(point, default=3) < 3]  # where indices may wrap
        if 0 < len(tiny) < len(points):
            yield [point for point in points if point not in tiny], others + [[p] for p in tiny]


def _along(
    points: list[Point], others: list[list[Point]], probes: Probes
) -> tuple[Program, Formulas]:
    """Generalise the path that the model takes at ``points``, and try it at the ``others``."""
    points = sorted(points, key=lambda point: (point != probes.base, 1 in point, math.prod(point)))
    if any(len(set(lengths)) < _FEWEST_LENGTHS for lengths in zip(*points, strict=True)):
        raise _other_path(probes, points[0], others[0][0])
    formulas = Formulas(points)
    programs = [probes.with_origins(points[0]), *(probes.programs[point] for point in points[1:])]
    steps: list[Step] = []
    for versions in zip(*(program.steps for program in programs), strict=True):
        try:
            steps.append(_general_step(versions, steps, formulas))
        except NoFormula:
            raise _no_formula(versions[0]) from None
    program = Program(steps, programs[0].outputs)
    for path in others:
        for point in sorted(path, key=math.prod)[:_COMPARED_PER_PATH]:
            formulas.set_to(point)
            if not _agree(program, probes, point):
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
        operation = _map_integers(lambda _: formulas.integer(next(columns)), operation)
    lengths = list(zip(*(step.type.shape for step in versions), strict=True))
    if first.args and not all(map(formulas.knows, lengths)):
        with suppress(AttributeError):  # the result of a loop asks the loop itself
            inferred = operation.infer(*(earlier[arg].type for arg in first.args))[0]
            for size, values in zip(inferred, lengths, strict=True):
                if type(size) is Size and all(
                    formulas.at(i, size) == n for i, n in enumerate(values)
                ):
                    formulas.learn(values, size)
    shape = tuple(map(formulas.integer, lengths))
    formulas.learn_products(lengths)
    return first._replace(operation=operation, type=Type(shape, *first.type[1:]))


def _general_constant(values: Sequence[Any], formulas: Formulas) -> Any:
    if all(x is values[0] for x in values):
        return Constant(values[0])
    if isinstance(values[0], np.ndarray):
        return table_for(values, formulas)
    return Constant(formulas.integer(values) if type(values[0]) is int else formulas.real(values))


def _agree(general: Program, probes: Probes, point: Point) -> bool:
    """Tell whether the model's own path at ``point`` gives what the general program does.

    Paths differ harmlessly at special sizes: NumPy code skips a broadcast to length 1, say.
    """
    own = probes.programs[point]
    computed = (s for s in own.steps if s.args and not isinstance(s.operation, View))
    is_large = sum(math.prod(step.type.shape) for step in computed) > _MOST_COMPARED
    if is_large or own.outputs.keys() != general.outputs.keys():
        return False
    has_run = False
    for inputs in _trial_inputs(probes, point):
        try:
            wanted = own.evaluated(inputs)
        except (ArithmeticError, IndexError, ValueError):  # these inputs are not allowed
            continue
        try:
            found = general.evaluated(inputs)
        except (ArithmeticError, IndexError, ValueError):
            return False
        if not all(_is_close(found[name], x) for name, x in wanted.items()):
            return False
        has_run = True
        if all(np.isfinite(x).all() for x in wanted.values()):
            break
    return has_run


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


def _is_close(found: Array, wanted: Array) -> bool:
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    if kind_of(wanted.dtype) != "f":
        return np.array_equal(found, wanted)
    tolerance = max(1e-5, 4 * float(np.spacing(wanted.dtype.type(1))))
    scale = float(abs(wanted[np.isfinite(wanted)]).max(initial=0))
    return np.allclose(found, wanted, tolerance, tolerance * scale, equal_nan=True)


def _spelt(point: Point, probes: Probes) -> str:
    return ", ".join(f"{free.name}={n}" for free, n in zip(probes.free, point, strict=True))


def _other_path(probes: Probes, usual: Point, point: Point) -> ExportError:
    a, b = sorted((probes.with_origins(p).steps for p in (usual, point)), key=len)
    parting = next((y for x, y in zip(a, b, strict=False) if _form_of(x) != _form_of(y)), b[-1])
    return parting.origin.refusal(
        f"The model takes other steps at {_spelt(point, probes)} than at {_spelt(usual, probes)}, "
        "so no one file serves both. For a Python loop over a free axis, use flux.scan or "
        "flux.vmap. For an `if` on its length, use np.where. Or fix the axis, as in "
        "dynamic={0: None}."
    )


def _no_formula(step: Step) -> ExportError:
    is_table = isinstance(step.operation, Constant) and np.ndim(step.operation.value)
    return step.origin.refusal(
        f"The model makes {'an array' if is_table else 'a number'} from the length of a free axis, "
        "in Python and by no formula that flux knows. Compute it from the inputs, as in "
        "np.ones_like(x).sum(axis) for a length, or np.cumsum of those ones for positions. Or fix "
        "the axis, as in dynamic={0: None}."
    )

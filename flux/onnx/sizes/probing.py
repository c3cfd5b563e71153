"""Recording a model at many sizes. Nothing is computed, so a large one costs what a small does."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flux.core.randomness import drawing_from
from flux.errors import ExportError
from flux.indexing.views import writable
from flux.indexing.write_log import settled
from flux.loops.body import Type
from flux.numpy_api.one_hot import OneHotArray
from flux.onnx.origins import current_origin
from flux.onnx.recording import Copies, Recorder
from flux.onnx.signature import Free, Inputs, named_outputs, unused
from flux.onnx.steps import Constant, Input, Program
from flux.tracker.gradients import call_clearly
from flux.tree.flattening import Flattened
from flux.tree.leaves import Array, Shape, Tree
from flux.tree.transaction import Trial

Point = tuple[int, ...]
"""A length for each free axis."""

_SMALL = range(1, 10)
_LADDER = (12, 16, 17, 24, 32, 47, 64, 100, 128, 193, 256, 383, 512, 1000, 1024, 2048, 4096)
_LADDER += (2**13 + 1, 2**14, 2**16, 2**18, 2**20)
_MOST_IN_A_TABLE = 2**20
_MOST_ELEMENTS = 2**32
"""An axis grows no further once NumPy makes so large a table for it, or it has such an array."""
_FEWEST_LENGTHS = 4
_JOINT_POINTS = 8


class Probes:
    """The recordings of a model, by point. Sizes at which the model raises are left out."""

    def __init__(self, model: Tree, inputs: Inputs, free: list[Free]) -> None:
        self.inputs, self.free = inputs, free
        self.programs: dict[Point, Program] = {}
        self._model, self._copies = Flattened((model,)), Copies()
        self._calls, self._failure = 0, Exception()
        self.example = self.record([x.shape for x in inputs.arrays])

    def record(self, shapes: Sequence[Shape]) -> Program:
        recorder, leaves = Recorder(self._copies), self._model.leaves
        weights = {id(x): x for x in leaves if isinstance(x, np.ndarray)}
        boxes = {key: recorder.source(Constant(x), Type.of(x)) for key, x in weights.items()}
        (model,) = self._model.parts(self._model.swapped(boxes), None, False)[-1]
        arrays = [
            writable(recorder.source(Input(i), Type(shape, x.dtype)))
            for i, (shape, x) in enumerate(zip(shapes, self.inputs.arrays, strict=True))
        ]
        self._calls += 1
        try:
            with drawing_from(self._calls), Trial(keeps_draws=True):  # so that a draw shows
                result = call_clearly(self.inputs.call, model, arrays)
            outputs = named_outputs(result, self.inputs.names)
            return recorder.finish({name: _dense(x) for name, x in outputs.items()})
        finally:
            recorder.close()
            if recorder.refusal is not None:
                raise recorder.refusal from None

    def shapes_at(self, point: Point) -> list[Shape]:
        shapes = [list(x.shape) for x in self.inputs.arrays]
        for free, length in zip(self.free, point, strict=True):
            for i, axis in free.axes:
                shapes[i][axis] = length
        return list(map(tuple, shapes))

    def explore(self) -> None:
        """Move each free axis alone, and then all together."""
        self._settle_guesses()
        base = self._given()
        self.programs = {base: self.example}
        for k in range(len(base)):
            base = self._apart(base, k)
        lengths = [self._sweep(base, k) for k in range(len(base))]
        rng = np.random.default_rng(0)
        for _ in range(_JOINT_POINTS * (len(base) - 1)):
            self._works(tuple(int(rng.choice(own[: len(own) // 2 + 2])) for own in lengths))
        self.base = base

    def _given(self) -> Point:
        return tuple(self.inputs.length_of(free.axes[0]) for free in self.free)

    def _settle_guesses(self) -> None:
        """Of axes that only have one length in the example, find those that must keep one."""
        for guess in [free for free in self.free if free.is_tentative]:
            others = [free for free in self.free if free is not guess]
            alone = [axis for axis in guess.axes if self._moves([axis])]
            tied = [axis for axis in guess.axes if axis not in alone]
            # One that has the same length by chance, as a state may, cannot move with the rest.
            choices = [tied, *([axis for axis in tied if axis != odd] for odd in tied[::-1])]
            tied = next((axes for axes in choices if len(axes) > 1 and self._moves(axes)), [])
            groups = sorted([*([axis] for axis in alone), *filter(None, [tied])])
            if not groups and not any(axis.input == 0 for axis in guess.axes):
                self.free = others  # such as the features of a second input
                continue
            place, found = self.free.index(guess), list[Free]()
            for axes in groups or [[*guess.axes]]:
                name = unused(guess.name, [free.name for free in others + found])
                found.append(Free(name, tuple(axes)))
            self.free = [*others[:place], *found, *others[place:]]

    def _moves(self, axes: Sequence[Any]) -> bool:
        """Tell whether the model takes these axes at another length, with all else the same."""
        for factor in 2, 3:
            shapes = [list(x.shape) for x in self.inputs.arrays]
            for i, axis in axes:
                shapes[i][axis] *= factor
            if self._tried(list(map(tuple, shapes))) is not None:
                return True
        given = self.inputs.length_of(axes[0])
        for i, axis in axes:
            shapes[i][axis] = given // 2
        return given > 3 and self._tried(list(map(tuple, shapes))) is not None

    def _apart(self, point: Point, k: int) -> Point:
        """Give an axis a short length that is not 1, nor another's: those may be special cases."""
        fixed = {n for x in self.inputs.arrays for n in x.shape}
        lengths = (3, 5, 7, 6, 11, 12) if k == 0 or point[k] < 2 or point[k] in point[:k] else ()
        for length in (*lengths, *(point[k] * n for n in (2, 3) if lengths)):
            moved = (*point[:k], length, *point[k + 1 :])
            if length not in (0, *point, *fixed) and self._works(moved):
                return moved
        return point

    def _sweep(self, base: Point, k: int) -> list[int]:
        """Return the lengths of one axis at which the model works."""
        found = []
        for length in _lengths_near(base[k]):
            point = (*base[:k], length, *base[k + 1 :])
            if self._works(point):
                found.append(length)
                if length > 2 * base[k] and _is_full(self.programs[point], self.programs[base]):
                    break
        if len(found) < _FEWEST_LENGTHS:
            free = self.free[k]
            fixing = {self.inputs.names[i]: {axis: None} for i, axis in free.axes}
            raise current_origin().refusal(
                f"The length of {self.inputs.describe(free)} cannot be free, since at most other "
                f"lengths the model raises {type(self._failure).__name__}: {self._failure}\n"
                f"If it should be fixed, pass dynamic={fixing}."
            ) from self._failure
        return found

    def _works(self, point: Point) -> bool:
        if point not in self.programs and (program := self._tried(self.shapes_at(point))):
            self.programs[point] = program
        return point in self.programs

    def _tried(self, shapes: Sequence[Shape]) -> Program | None:
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                return self.record(shapes)
        except ExportError:
            raise
        except Exception as error:
            self._failure = error
            return None


def _dense(x: Array) -> Array:
    return x.unwrapped() if isinstance(x, OneHotArray) else settled(x)


def _lengths_near(given: int) -> Iterator[int]:
    multiples = (given * n for n in (1, 2, 3, 4, 5))
    near = (given // 4, given // 2, given - 1, given + 1, given + 2, given + 3)
    return iter(sorted({*_SMALL, *multiples, *near, *_LADDER} - {0, -1}))


def _is_full(program: Program, base: Program) -> bool:
    """Tell whether longer axes would cost much, in Python's loops or in NumPy's tables."""
    known = {id(s.operation.value) for s in base.steps if isinstance(s.operation, Constant)}
    for operation, _, kind, _ in program.steps:
        is_table = isinstance(operation, Constant) and id(operation.value) not in known
        if math.prod(kind.shape) >= (_MOST_IN_A_TABLE if is_table else _MOST_ELEMENTS):
            return True
    return len(program.steps) > 2 * len(base.steps) + 16

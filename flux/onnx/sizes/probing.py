"""Recording a model at many sizes. Nothing is computed, so a large one costs what a small does."""

import itertools
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from flux.core.box import Box
from flux.core.randomness import drawing_from
from flux.dtypes import kind_of
from flux.errors import ExportError
from flux.indexing.views import writable
from flux.indexing.write_log import settled
from flux.loops.body import Type
from flux.numpy_api.one_hot import OneHotArray
from flux.onnx.origins import current_origin
from flux.onnx.recording import Copies, Recorder
from flux.onnx.signature import Axis, Free, Inputs, named_outputs, unused
from flux.onnx.steps import Constant, Input, Program
from flux.tracker.gradients import call_clearly
from flux.tree.buffer import Buffer
from flux.tree.flattening import Flattened
from flux.tree.leaves import Array, Shape, Tree
from flux.tree.modes import testmode
from flux.tree.transaction import Trial, seen

Point = tuple[int, ...]
"""A length for each free axis."""

_LENGTHS = [*range(1, 10), 12, 16, 17, 24, 32, 47, 64, 100, 128, 193, 256, 383, 512, 1000]
_LENGTHS += [*(2**n for n in range(10, 21)), 2**13 + 1, 2**20 - 1]
_MOST_ENTRIES, _MOST_EQUAL_ENTRIES = 2**21, 2**25
"""An axis grows no further once NumPy makes so large an array for it."""
_LONG, _MOST_SECONDS = 2048, 0.15
"""Nor from this length on, if Python takes so much longer: its memory may be growing as fast."""
_MOST_GUESSED = 5
_FEWEST_LENGTHS = 4
_JOINT_POINTS = 8


class Probes:
    """The recordings of a model, by point. Sizes at which the model raises are left out."""

    def __init__(self, model: Tree, inputs: Inputs, free: list[Free]) -> None:
        self.inputs, self.free = inputs, free
        self.programs: dict[Point, Program] = {}
        self.base: Point = ()
        """The point from which each axis is moved."""
        self._model, self._copies = Flattened((model,)), Copies()
        self._calls, self._failure = 0, Exception()
        self._seconds: dict[Point, float] = {}
        self.example = self.record([x.shape for x in inputs.arrays])

    def record(self, shapes: Sequence[Shape], finds_origins: bool = True) -> Program:
        recorder = Recorder(self._copies, finds_origins)
        lent = {id(leaf): _lent(leaf, recorder) for leaf in self._model.leaves}
        buffers = [(x, x.value.node) for x in lent.values() if isinstance(x, _LentBuffer)]
        (model,) = self._model.parts(self._model.swapped(lent), None, False)[-1]
        arrays = [
            writable(recorder.source(Input(i), Type(shape, x.dtype)))
            for i, (shape, x) in enumerate(zip(shapes, self.inputs.arrays, strict=True))
        ]
        self._calls += 1
        testmode(model)
        try:
            with drawing_from(self._calls), Trial(keeps_draws=True):  # so that a draw shows
                result = call_clearly(self.inputs.call, model, arrays)
            if any(getattr(buffer.value, "node", None) is not node for buffer, node in buffers):
                recorder.refuse(
                    "The model writes to a Buffer even in test mode, and a file keeps nothing "
                    "between runs. Pass that state as an input, and return its next value."
                )
            outputs = named_outputs(result, self.inputs.names)
            return recorder.finish({name: _dense(x) for name, x in outputs.items()})
        finally:
            recorder.close()
            if recorder.refusal is not None:
                raise recorder.refusal from None

    def with_origins(self, point: Point) -> Program:
        """Return the recording at ``point``, with the line that each step came from."""
        with _quietly():
            return self.record(self.shapes_at(point))

    def shapes_at(self, point: Point) -> list[Shape]:
        pairs = zip(self.free, point, strict=True)
        return self._shapes_with({axis: length for free, length in pairs for axis in free.axes})

    def _shapes_with(self, lengths: dict[Axis, int]) -> list[Shape]:
        return [
            tuple(lengths.get(Axis(i, axis), n) for axis, n in enumerate(x.shape))
            for i, x in enumerate(self.inputs.arrays)
        ]

    def explore(self) -> None:
        """Move each free axis alone, and then all together."""
        self._settle_guesses()
        base = self.given
        self.programs = {base: self.example}
        for k in range(len(base)):
            base = self._apart(base, k)
        lengths = [self._sweep(base, k) for k in range(len(base))]
        rng = np.random.default_rng(0)
        for _ in range(_JOINT_POINTS * (len(base) - 1)):
            self._works(tuple(int(rng.choice(own[: len(own) // 2 + 2])) for own in lengths))
        self.base = base

    @property
    def given(self) -> Point:
        """The example's lengths."""
        return tuple(self.inputs.length_of(free.axes[0]) for free in self.free)

    def _settle_guesses(self) -> None:
        """Of axes that only have one length in the example, find those that must keep one."""
        settled: list[Free] = []
        for guess in self.free:
            is_plain = not guess.is_tentative or (len(guess.axes) == 1 and not guess.may_be_fixed)
            groups = [guess.axes] if is_plain else self._groups_among(guess.axes)
            if not (guess.may_be_fixed or any(guess.axes[0] in axes for axes in groups)):
                groups = [guess.axes]  # which will fail, and say why
            for axes in groups:
                settled.append(Free(unused(guess.name, [free.name for free in settled]), axes))
        self.free = settled

    def _groups_among(self, axes: tuple[Axis, ...]) -> list[tuple[Axis, ...]]:
        """Return the least sets of axes that the model lets change length together."""
        length, groups = self.inputs.length_of(axes[0]), []
        if length == 1 and self._takes(dict.fromkeys(axes, 2)):
            length = 2  # or each would seem to move alone, as the others broadcast
        start, others = dict.fromkeys(axes, length), {2 * length, 3 * length, max(length // 2, 2)}
        while axes:
            first, *rest = axes
            counts = (
                range(len(axes)) if len(axes) <= _MOST_GUESSED else (0, len(rest), len(rest) - 1)
            )
            choices = ((first, *more) for n in counts for more in itertools.combinations(rest, n))
            moving = (
                choice
                for choice in choices
                if any(self._takes(start | dict.fromkeys(choice, n)) for n in others - {length})
            )
            groups.append(next(moving, ()))
            axes = tuple(axis for axis in rest if axis not in groups[-1])
        return [group for group in groups if group]

    def _takes(self, lengths: dict[Axis, int]) -> bool:
        return self._tried(self._shapes_with(lengths)) is not None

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

        def at(length: int) -> Point:
            return (*base[:k], length, *base[k + 1 :])

        found, given = [], max(base[k], self.given[k])
        lengths = sorted({*_LENGTHS, *_near(base[k]), given, 2 * given} - {0, -1})
        for length in lengths:
            if self._works(at(length)):
                found.append(length)
                if length >= 2 * given and self._is_costly(at(length), base, length):
                    self.free[k] = self.free[k]._replace(longest=length)
                    break
        else:  # find the model's own limit, if it has one, so that its tables are seen whole
            beyond = next((n for n in lengths if found and n > found[-1]), 0)
            while found and beyond - found[-1] > 1:
                if self._works(at(middle := (found[-1] + beyond) // 2)):
                    found.append(middle)
                else:
                    beyond = middle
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
        start = time.thread_time()
        if point not in self.programs and (program := self._tried(self.shapes_at(point))):
            self.programs[point], self._seconds[point] = program, time.thread_time() - start
        return point in self.programs

    def _is_costly(self, point: Point, base: Point, length: int) -> bool:
        """Tell whether a longer axis would cost much, in Python's loops or in NumPy's arrays."""
        known = set(map(id, _arrays_in(self.programs[base])))
        for x in _arrays_in(self.programs[point]):
            most = _MOST_ENTRIES if any(x.strides) else _MOST_EQUAL_ENTRIES
            if id(x) not in known and x.size >= most:
                return True
        allowed = _MOST_SECONDS * (1 if length >= _LONG else 10)
        is_slow = (
            self._seconds.get(point, 0) > 10 * min(self._seconds.values(), default=0) + allowed
        )
        return is_slow or len(self.programs[point].steps) > 2 * len(self.programs[base].steps) + 16

    def _tried(self, shapes: Sequence[Shape]) -> Program | None:
        try:
            with _quietly():
                return self.record(shapes, finds_origins=False)
        except ExportError:
            raise
        except Exception as error:
            self._failure = error
            return None


class _LentBuffer(Buffer):
    value: Any = None  # a plain attribute, which can hold a box


def _lent(leaf: Any, recorder: Recorder) -> Any:
    """Return a model's leaf as a recorded array, if it holds numbers."""
    if type(leaf) is Buffer and isinstance(box := _lent(seen(leaf)._value, recorder), Box):
        twin = object.__new__(_LentBuffer)
        vars(twin).update(vars(leaf), value=box)
        return twin
    if isinstance(leaf, np.ndarray) and kind_of(leaf.dtype) in "biufc":
        return writable(recorder.source(Constant(leaf), Type.of(leaf)))
    return leaf


@contextmanager
def _quietly() -> Iterator[None]:
    """The user did not choose these sizes, so a warning about them would only puzzle."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def _dense(x: Array) -> Array:
    return x.unwrapped() if isinstance(x, OneHotArray) else settled(x)


def _near(length: int) -> list[int]:
    """Multiples suit a model that halves its input, and neighbours show how it rounds."""
    multiples = (length * n for n in range(1, 6))
    return [length // 4, length // 2, *range(length - 1, length + 4), *multiples]


def _arrays_in(program: Program) -> Iterator[Array]:
    values = (
        step.operation.value for step in program.steps if isinstance(step.operation, Constant)
    )
    return (x for x in values if isinstance(x, np.ndarray))

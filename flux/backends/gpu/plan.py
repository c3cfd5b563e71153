"""A schedule, built and given memory, to run again and again."""

import struct
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from flux.backends.device import Resident
from flux.backends.gpu.driver import Driver, Place
from flux.backends.gpu.schedule import schedule
from flux.backends.gpu.source import FLAG, Call, Task
from flux.compiler.codegen.source import round_up
from flux.compiler.graph import Graph
from flux.compiler.laps import outermost
from flux.compiler.program import Home, Loop, Ref, Storage, plan_memory
from flux.compiler.timings import Timing
from flux.core.sizes import evaluator, sizes_in
from flux.dtypes import kind_of
from flux.ops.shapes import Layout
from flux.system.interrupts import is_insistent

ALIGNMENT = 256
"""Of temporaries, in bytes. Libraries take their fastest paths only on such addresses."""

_FRAME, _ARENA, _FIRST_INPUT = range(3)
_SINGLE_MAX = float(np.finfo(np.float32).max) * (1 + 2**-25)


class Bound(NamedTuple):
    """A task whose arrays each lie so many bytes into one of a run's bases."""

    task: Task
    function: Any
    """For a loop, the bound tasks of its body."""
    arguments: Sequence[tuple[int, int]]


class Plan:
    """A run's bases are its frame, its arena of temporaries, its inputs and its outputs.

    The frame is the flag, cleared, and then the Python numbers, each in eight bytes. Inside a loop
    its cursors are bases too, which move from lap to lap.
    """

    def __init__(self, device: Driver, graph: Graph) -> None:
        tasks, self.outputs = schedule(graph, device)
        self.device = device
        refs = {ref.storage: ref for task in tasks for ref in task.refs}
        inputs = [storage for storage in refs if storage.home is Home.INPUT]
        numbers = [s for s in refs if s.home is Home.NUMBER and s is not FLAG.storage]
        self.inputs = [storage.ordinal for storage in inputs]
        self.numbers = [storage.ordinal for storage in numbers]
        double = "d" if device.hardware.has_float64 else "f4x"
        codes = (double if kind_of(refs[storage].dtype) == "f" else "q" for storage in numbers)
        self.frame = struct.Struct("=8x" + "".join(codes))
        self.has_checks = FLAG.storage in refs

        uses = [[ref.storage for ref in task.refs] for task in tasks]
        offsets, self.arena_bytes = plan_memory(uses, ALIGNMENT)
        bases = [*inputs, *(ref.storage for ref in self.outputs)]
        self._homes: dict[Storage, tuple[int, int]] = {
            **{storage: (_FRAME, 8 * i) for i, storage in enumerate([FLAG.storage, *numbers])},
            **{storage: (_ARENA, offset) for storage, offset in offsets.items()},
            **{storage: (base, 0) for base, storage in enumerate(bases, _FIRST_INPUT)},
        }
        self._first_cursor = _FIRST_INPUT + len(bases)
        sources = [task.routine.source for task in tasks if isinstance(task, Call)]
        self._built = device.functions(sources)
        self.steps = self._bound(tasks)
        self.output_bytes = tuple(ref.storage.nbytes for ref in self.outputs)
        sized = (*map(_to_run, self.steps),), (*self.outputs,), self.output_bytes, self.arena_bytes
        self.resized = evaluator(sized) if sizes_in(sized) else None
        """If its sizes vary: what gives these four for the present call."""

    def _bound(self, tasks: list[Task]) -> list[Bound]:
        found = []
        for unit in outermost(tasks):
            task, inside = tasks[unit.start], tasks[unit.start + 1 : unit.stop - 1]
            function = self._bound(inside) if isinstance(task, Loop) else self.function_for(task)
            found.append(Bound(task, function, [self._argument(ref) for ref in task.refs]))
        return found

    def function_for(self, task: Task) -> Any:
        return self._built[task.routine.source] if isinstance(task, Call) else None

    def run(self, arrays: Sequence[Any], numbers: Sequence[float]) -> list[Any] | None:
        """Return the outputs, or ``None`` if a check failed, in which case nothing was written."""
        device = self.device
        if self.resized is not None:
            self.steps, self.outputs, self.output_bytes, self.arena_bytes = self.resized()
        with device.at_work:
            frame, inputs, outputs = self._operands(arrays, numbers)
            if not self.execute(frame, inputs, outputs):
                return None
        return [
            Resident(device, memory, ref.dtype, ref.layout)
            for (memory, _), ref in zip(outputs, self.outputs, strict=True)
        ]

    def time_steps(self, arrays: Sequence[Any], numbers: Sequence[float]) -> list[Timing]:
        """Run once, a step at a time."""
        with self.device.at_work:
            bases = self._bases(*self._operands(arrays, numbers))
            times = self.device.timed([partial(self.perform, step, bases) for step in self.steps])
        return list(map(_timing_of, self.steps, times))

    def execute(self, frame: bytes, inputs: list[Place], outputs: list[Place]) -> bool:
        """Do every step, and tell whether all checks passed."""
        bases = self._bases(frame, inputs, outputs)
        for step in self.steps:
            if not self.perform(step, bases):
                return False
        return self.has_passed(bases)

    def perform(self, step: Bound, bases: list[Place]) -> bool:
        if not isinstance(loop := step.task, Loop):
            return self.launch(step, bases)
        starts = list(zip(places(step, bases), loop.cursors, strict=True))
        for lap in count() if loop.is_conditional and not loop.laps else range(loop.laps):
            if loop.is_conditional and not self._goes_on(starts[0][0], bases):
                break
            cursors = [
                (memory, at + cursor.stride * ((loop.laps - lap) % 2 if cursor.alternates else lap))
                for (memory, at), cursor in starts
            ]
            if not all(self.perform(each, bases + cursors) for each in step.function):
                return False
        return True

    def _goes_on(self, condition: Place, bases: list[Place]) -> bool:
        """Wait for a loop's condition. After a failed check it might hold for ever."""
        if is_insistent():
            raise KeyboardInterrupt
        flag = np.empty((), np.uint8)
        self.device.fetch(condition, flag)
        return bool(flag) and self.has_passed(bases)

    def launch(self, step: Bound, bases: list[Place]) -> bool:
        assert isinstance(step.task, Call)
        self.device.launch(step.function, step.task.routine, places(step, bases))
        return True

    def has_passed(self, bases: list[Place]) -> bool:
        """Wait for the checks so far, if there are any."""
        if not self.has_checks:
            return True
        flag = np.empty((), np.int32)
        self.device.fetch(bases[_FRAME], flag)
        return not flag

    def _operands(
        self, arrays: Sequence[Any], numbers: Sequence[float]
    ) -> tuple[bytes, list[Place], list[Place]]:
        allocate, given = self.device.allocate, [numbers[i] for i in self.numbers]
        return (
            self.frame.pack(*given if self.device.hardware.has_float64 else map(_as_single, given)),
            [self._place(arrays[i]) for i in self.inputs],
            [(allocate(nbytes), 0) for nbytes in self.output_bytes],
        )

    def _bases(self, frame: bytes, inputs: list[Place], outputs: list[Place]) -> list[Place]:
        device = self.device
        has_frame = self.numbers or self.has_checks
        stored = device.store(np.frombuffer(frame, np.uint8)) if has_frame else None
        arena = device.allocate(self.arena_bytes) if self.arena_bytes else None
        return [(stored, 0), (arena, 0), *inputs, *outputs]

    def _argument(self, ref: Ref) -> tuple[int, int]:
        is_cursor = ref.storage.home is Home.LAP
        base, offset = (
            (self._first_cursor + ref.storage.ordinal, 0) if is_cursor else self._homes[ref.storage]
        )
        return base, offset + ref.layout.offset * ref.dtype.itemsize

    def _place(self, array: Any) -> Place:
        if type(array) is Resident:
            return array.memory, array.layout.offset * array.dtype.itemsize
        array = np.asarray(array)
        if array.flags.c_contiguous:
            return self.device.store(array), 0
        # Send all the memory under it, gaps included, since the kernels follow its strides.
        size = array.itemsize
        covered = Layout(array.shape, tuple(step // size for step in array.strides)).span()
        lowest = array[tuple(slice(None, None, -1 if step < 0 else 1) for step in array.strides)]
        memory = np.lib.stride_tricks.as_strided(lowest, (len(covered),), (size,))
        return self.device.store(memory), -covered.start * size


def _to_run(step: Bound) -> Bound:
    """Return no more of a step than running it takes, all in tuples."""
    task, function, arguments = step
    task = task._replace(refs=(), steps=()) if isinstance(task, Call) else task
    function = tuple(map(_to_run, function)) if isinstance(task, Loop) else function
    return Bound(task, function, tuple(arguments))


def _timing_of(step: Bound, seconds: float) -> Timing:
    task = step.task
    if isinstance(task, Loop):
        return Timing.of_loop(task, [_timing_of(each, 0) for each in step.function], seconds)
    return Timing.of(task.steps if isinstance(task, Call) else [task], seconds)


def places(step: Bound, bases: list[Place]) -> list[Place]:
    return [(bases[base][0], bases[base][1] + offset) for base, offset in step.arguments]


def aligned(nbytes: int) -> int:
    return round_up(max(nbytes, 1), ALIGNMENT)


def _as_single(number: float) -> float:
    """Let a number overflow to infinity, as NumPy does and ``struct`` does not."""
    return number * np.inf if type(number) is float and abs(number) >= _SINGLE_MAX else number

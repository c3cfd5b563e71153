"""A program, built and laid out as tables for runtime.c, so that a run is one native call."""

import ctypes
import time
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import numpy as np

from flux.backends.cpu.bands import Band, CpuStep
from flux.backends.cpu.building import Function, load
from flux.backends.cpu.callbacks import callback_for
from flux.backends.cpu.frames import Arena, Argument, Frame
from flux.backends.cpu.routines.calls import NativeCall
from flux.backends.cpu.schedule import routines_of, schedule, timing_of
from flux.backends.cpu.source import SCRATCH_BYTES, Routine
from flux.backends.cpu.toolchain import Toolchain
from flux.compiler.codegen.source import template
from flux.compiler.graph import Graph
from flux.compiler.laps import outermost, with_lifetimes
from flux.compiler.program import EndLoop, Home, LibraryCall, Loop, Ref
from flux.compiler.timings import Timing
from flux.core.sizes import Size, evaluator, is_fixed, is_same
from flux.fast_paths import fast_path
from flux.system.interrupts import is_insistent
from flux.system.notices import notify
from flux.tree.leaves import Array

_RUNTIME = Function(template("c/runtime.c", __file__), flags=("-O1", "-pthread"))
_BAND = Function(template("c/band.c", __file__))
_RUN = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p)
_GIVES_UP = ctypes.CFUNCTYPE(ctypes.c_int)(is_insistent)
_END_LOOP, _LOOP, _WHILE = 1, 2, 3
"""As ``enum mark`` in runtime.c."""


class CpuBackend:
    takes_sizes = True
    works = True
    """Turns false for the whole process once a build has failed."""

    def __init__(self, toolchain: Toolchain) -> None:
        self.toolchain = toolchain
        self.arena = Arena()

    def build(self, graph: Graph) -> "Executable | None":
        try:
            return Executable(graph, self.toolchain, self.arena) if self.works else None
        except OSError as error:  # a BuildError is one
            notify(
                "kernels could not be built, so steps run on NumPy. Set FLUX_CC to a working C "
                f"compiler, or FLUX_CACHE to a folder that it can write to. ({error})"
            )
            CpuBackend.works = False
            return None


class _Phase(NamedTuple):
    """Tasks that threads may share: ``struct step`` in runtime.c."""

    kernel: int
    first_task: int
    tasks: int
    args: list[Argument]


class _Shift(NamedTuple):
    """What a band adds to an argument: a thread's scratch space, or so many bytes a chunk."""

    in_scratch: bool = False
    stride: int = 0
    lap_stride: int = 0
    alternates: bool = False
    """With ``lap_stride``: how it moves if it is a cursor of the band's own loop."""


class _Member(NamedTuple):
    """One kernel of a band: ``struct member`` in band.c."""

    kernel: int
    tasks: int
    args: list[_Shift]


class _Entry(NamedTuple):
    """The function that runs a routine's tasks, and what it takes around the operands."""

    kernel: int
    before: list[Argument]
    after: list[Argument]


class Executable:
    def __init__(self, graph: Graph, toolchain: Toolchain, arena: Arena) -> None:
        steps, outputs = schedule(graph, toolchain.target)
        self.steps = with_lifetimes(steps)
        routines = [routines_of(step, toolchain.target) for step in self.steps]
        workspaces = list(map(_workspace, routines))
        uses = [[*step.refs, *own] for step, own in zip(self.steps, workspaces, strict=True)]
        self._frame = Frame(uses, outputs, arena, toolchain.is_sanitising)

        functions = [f for own in routines for r in own for f in (r.function, r.driver) if f]
        functions += [_BAND] if any(isinstance(step, Band) for step in self.steps) else []
        self._linker = _Linker(toolchain, [_RUNTIME, *functions], self._frame)
        self._native = _RUN(self._linker.address(_RUNTIME))
        self._phases = list(map(self._linker.phases, self.steps, routines, workspaces))
        self._units = list(outermost(self.steps))
        self._segments = self._segments_of(self._units)
        self._fill_in_sizes = self._linker.filler()

    def run(self, arrays: Sequence[Array], numbers: Sequence[float]) -> list[Array] | None:
        """Return the outputs, or ``None`` if a check failed, in which case nothing was written."""
        if self._fill_in_sizes is not None:
            self._fill_in_sizes()
        fresh, operands, frame = self._frame.fill(arrays, numbers)
        for segment in self._segments:
            if isinstance(segment, LibraryCall):
                if not self._call_library(segment, operands, numbers):
                    return None
            elif self._native(segment, frame):
                if is_insistent():  # a while_loop has given up
                    raise KeyboardInterrupt
                return None
        return fresh

    def time_steps(self, arrays: Sequence[Array], numbers: Sequence[float]) -> list[Timing]:
        _, operands, frame = self._frame.fill(arrays, numbers)
        segments = [self._segments_of([unit])[0] for unit in self._units]
        if (fill_in_sizes := self._linker.filler()) is not None:  # these tables are new
            fill_in_sizes()
        ticks = [time.perf_counter()]
        for segment in segments:
            if isinstance(segment, LibraryCall):
                self._call_library(segment, operands, numbers)
            else:
                self._native(segment, frame)
            ticks.append(time.perf_counter())
        units = (self.steps[unit.start : unit.stop] for unit in self._units)
        return list(map(timing_of, units, np.diff(ticks).tolist()))

    def _segments_of(self, units: Iterable[range]) -> list[int | LibraryCall]:
        """Return some steps and loops, with each stretch of native ones as one table."""
        found: list[Any] = []
        for is_library, run in groupby(units, lambda u: isinstance(self.steps[u[0]], LibraryCall)):
            positions = [i for unit in run for i in unit]
            if is_library:
                found += [self.steps[i] for i in positions]
            else:
                found.append(self._linker.table(p for i in positions for p in self._phases[i]))
        return found

    def _call_library(
        self, call: LibraryCall, operands: list[Array], numbers: Sequence[float]
    ) -> bool:
        *args, result = (self._frame.view(ref, operands, numbers) for ref in call.refs)
        args = [arg.item() if weak else arg for arg, weak in zip(args, call.weak, strict=True)]
        try:
            with np.errstate(all="ignore"):
                result[...] = call.function(*args)
        except (IndexError, FloatingPointError):  # a check, to be reported in the program's order
            return False
        return True


class _Linker:
    """Turns steps into addresses and tables, which are valid for as long as it is held."""

    def __init__(self, toolchain: Toolchain, functions: list[Function], frame: Frame) -> None:
        self._symbols, self._frame = load(toolchain, functions), frame
        self._callbacks: list[Any] = []
        self._kept: dict[tuple[int, ...], array[int]] = {}
        self._gaps: list[tuple[memoryview, Size]] = []

    def address(self, function: Function | None) -> int:
        return self._symbols[function].address if function else 0

    def phases(self, step: CpuStep, routines: list[Routine], workspace: list[Ref]) -> list[_Phase]:
        if isinstance(step, LibraryCall):  # which is in a table only as part of a loop
            return [_Phase(self._calling(step), 0, 1, [*map(self._frame.argument, step.refs)])]
        if isinstance(step, Loop | EndLoop):
            return [self._loop(step) if isinstance(step, Loop) else _Phase(_END_LOOP, 0, 0, [])]
        if isinstance(step, Band):
            return [self._band(step, routines)]
        (routine,) = routines
        kernel, before, after = self._entry(routine, workspace)
        if isinstance(step, NativeCall):
            after = [Argument.at(self._calling(step.call)), *after]
        args = [*before, *map(self._frame.argument, step.refs), *after]
        spans = zip(accumulate(routine.phases, initial=0), routine.phases, strict=False)
        return [_Phase(kernel, first_task, tasks, args) for first_task, tasks in spans]

    def table(self, rows: Iterable[_Phase | _Member]) -> int:
        """Lay out each row's fields, then the count of its arguments, then those. A 0 ends it."""
        words: list[int] = []
        for row in rows:
            words += *row[:-1], len(row.args), *chain.from_iterable(row.args)
        return self._keep((*words, 0))

    def _calling(self, call: LibraryCall) -> int:
        """Return the address of a kernel that calls NumPy."""
        self._callbacks.append(callback := callback_for(call))
        return ctypes.c_void_p.from_buffer(callback).value or 0

    def _loop(self, loop: Loop) -> _Phase:
        args: list[Argument] = []
        for _, start, stride, alternates in loop.cursors:
            args += self._frame.argument(start), Argument.at(stride), Argument.at(alternates)
        first = loop.cursors[0].storage.ordinal
        if not loop.is_conditional:
            return _Phase(_LOOP, first, loop.laps, args)
        args.append(Argument.at(ctypes.c_void_p.from_buffer(_GIVES_UP).value or 0))
        return _Phase(_WHILE, first, loop.laps or 2**62, args)

    def _band(self, band: Band, routines: list[Routine]) -> _Phase:
        """band.c takes a table of the members, the laps, and then the arguments of them all."""
        members = []
        args: list[Argument] = []
        for (launch, strides), routine in zip(band.chunks, routines, strict=True):
            kernel, before, after = self._entry(routine, workspace=[])
            own = [self._in_band(band, *each) for each in zip(launch.refs, strides, strict=True)]
            own = [*((x, _Shift()) for x in before), *own, *((x, _Shift()) for x in after)]
            args += [argument for argument, _ in own]
            members.append(_Member(kernel, sum(routine.phases), [shift for _, shift in own]))
        head = self.table(members), band.loop.laps if band.loop else 1
        return _Phase(self.address(_BAND), 0, band.tasks, [*map(Argument.at, head), *args])

    def _in_band(self, band: Band, ref: Ref, stride: int) -> tuple[Argument, _Shift]:
        offset = ref.layout.offset * ref.dtype.itemsize
        if ref.storage in band.local:
            return Argument.at(SCRATCH_BYTES + band.local[ref.storage] + offset), _Shift(True)
        for storage, start, lap_stride, alternates in band.loop.cursors if band.loop else ():
            if storage is ref.storage:
                base, word, first = self._frame.argument(start)
                return Argument(base, word, first + offset), _Shift(
                    False, stride, lap_stride, alternates
                )
        return self._frame.argument(ref), _Shift(False, stride)

    def _entry(self, routine: Routine, workspace: list[Ref]) -> _Entry:
        function = self.address(routine.function)
        sizes = [Argument.at(self._keep(routine.sizes))] if routine.sizes else []
        if routine.driver is None:
            return _Entry(function, [], sizes)
        spare = self._frame.argument(workspace[0]) if workspace else Argument.at(0)
        head = [Argument.at(self._keep(routine.geometry)), Argument.at(function), spare]
        return _Entry(self.address(routine.driver), head, sizes)  # as struct args in matmul.c

    def _keep(self, words: tuple[Any, ...]) -> int:
        """Return the address of a copy of ``words``, with a gap for each size that varies."""
        if (table := self._kept.get(words)) is None:
            table = self._kept[words] = array("q", [n if is_fixed(n) else 0 for n in words])
            view = memoryview(table)
            self._gaps += [(view[i : i + 1], n) for i, n in enumerate(words) if not is_fixed(n)]
        return table.buffer_info()[0]

    def filler(self) -> Callable[[], None] | None:
        """Return what writes this call's sizes into the tables so far, if they have any gaps."""
        if not self._gaps:
            return None
        gaps, values = [gap for gap, _ in self._gaps], evaluator(size for _, size in self._gaps)
        return lambda: _fill_gaps(gaps, values())


@fast_path
def _fill_gaps(gaps: list[memoryview], values: tuple[int, ...]) -> None:
    for gap, value in zip(gaps, values, strict=True):
        gap[0] = value


def _workspace(routines: list[Routine]) -> list[Ref]:
    """Return the memory that a step needs for partial results, if it needs any."""
    nbytes = sum(routine.workspace_bytes for routine in routines)
    return (
        [Ref.fresh(Home.TEMPORARY, (nbytes,), np.dtype(np.uint8))] if not is_same(nbytes, 0) else []
    )

"""A program, built and laid out as tables, so that a run is one native call."""

import ctypes
import functools
import struct
import threading
from array import array
from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import numpy as np

from flux.compiler.kernels import Kernel
from flux.compiler.program import (
    ALIGNMENT,
    Home,
    Launch,
    LibraryCall,
    Program,
    Ref,
    Storage,
    plan_memory,
)
from flux.devices.cpu.building import Function, load, template
from flux.devices.cpu.loops import render_loops
from flux.devices.cpu.products import render_product
from flux.devices.cpu.source import SCRATCH_BYTES, Routine
from flux.devices.cpu.toolchain import BuildError, Target, Toolchain, thread_count
from flux.tree.leaves import Array

_DATA_OFFSET = object.__basicsize__
"""An ndarray's data pointer follows its header. Reading it in C saves a microsecond an array."""

_RUN = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p)


class _Base(IntEnum):
    """What an argument's offset is counted from, as ``enum base`` in runtime.c."""

    ARRAY, NUMBER, ARENA, ADDRESS = range(4)


@functools.lru_cache(maxsize=4096)
def render(kernel: Kernel, target: Target) -> Routine:
    return render_product(kernel, target) if kernel.product else render_loops(kernel)


class Arena(threading.local):
    """Memory for temporaries, which the plans of one function share. Each thread has its own."""

    size = -1

    def reserve(self, size: int) -> int:
        """Return the address of a thread's scratch space, which ``size`` more bytes follow."""
        if size > self.size:
            self.memory = np.empty(SCRATCH_BYTES + size + ALIGNMENT, np.uint8)
            self.address = self.memory.ctypes.data + -self.memory.ctypes.data % ALIGNMENT
            self.size = size
        return self.address


class Executable:
    def __init__(self, program: Program, toolchain: Toolchain, arena: Arena) -> None:
        _check_array_layout()
        launches = [step for step in program.steps if isinstance(step, Launch)]
        routines = {id(step): render(step.kernel, toolchain.target) for step in launches}
        runtime = Function(template("runtime.c"), flags=("-O1", "-pthread"))
        functions = [f for r in routines.values() for f in (r.function, r.driver) if f is not None]
        self._addresses = load(toolchain, [runtime, *functions])
        self._native = _RUN(self._addresses[runtime])
        self._arena = arena
        self._threads = thread_count()

        workspaces = {
            key: Storage(Home.TEMPORARY, nbytes=routine.workspace_bytes)
            for key, routine in routines.items()
            if routine.workspace_bytes
        }
        uses = [[ref.storage for ref in step.refs] for step in program.steps]
        for step, storages in zip(program.steps, uses, strict=True):
            storages += [workspaces[id(step)]] if id(step) in workspaces else []
        self._lay_out_frame(program, uses, separately=toolchain.is_sanitising)

        self._tables: list[array[int]] = []  # kept alive for the addresses taken of them
        self._segments: list[int | LibraryCall] = []
        for is_native, steps in groupby(program.steps, lambda step: isinstance(step, Launch)):
            if is_native:
                rows = (self._rows(s.refs, routines[id(s)], workspaces.get(id(s))) for s in steps)
                self._segments.append(self._table([word for row in rows for word in row] + [0]))
            else:
                self._segments += [step for step in steps if isinstance(step, LibraryCall)]

    def run(self, arrays: Sequence[Array], numbers: Sequence[float]) -> list[Array] | None:
        """Return the outputs, or ``None`` if a check failed, in which case nothing was written."""
        fresh = [np.empty(shape, dtype) for shape, dtype in self._fresh]
        operands = [arrays[i] for i in self._arrays] + fresh
        scratch = self._arena.reserve(self._arena_size)
        head = self._threads, SCRATCH_BYTES, _DATA_OFFSET, scratch, scratch + SCRATCH_BYTES
        frame = self._pack(*head, *map(id, operands), *[numbers[i] for i in self._numbers])
        for segment in self._segments:
            if isinstance(segment, LibraryCall):
                if not self._call_library(segment, operands, numbers, scratch + SCRATCH_BYTES):
                    return None
            elif self._native(segment, frame):
                return None
        return fresh

    def _lay_out_frame(self, program: Program, uses: list[list[Storage]], separately: bool) -> None:
        """Give each storage its word in the frame, or its place in the arena."""
        used = list(dict.fromkeys(storage for storages in uses for storage in storages))
        inputs, numbers, temporaries = (
            [storage for storage in used if storage.home is home]
            for home in (Home.INPUT, Home.NUMBER, Home.TEMPORARY)
        )
        # A sanitiser sees a stray access only between separate allocations.
        loose = temporaries if separately else []
        self._offsets, self._arena_size = ({}, 0) if separately else plan_memory(uses)
        self._fresh: list[Any] = [(ref.layout.shape, ref.dtype) for ref in program.outputs]
        self._fresh += [(storage.nbytes, np.uint8) for storage in loose]
        self._arrays = [storage.ordinal for storage in inputs]
        self._numbers = [storage.ordinal for storage in numbers]
        operands = [*inputs, *(ref.storage for ref in program.outputs), *loose]
        self._words = {storage: word for word, storage in enumerate([*operands, *numbers])}
        dtypes = {ref.storage: ref.dtype for step in program.steps for ref in step.refs}
        codes = "".join("d" if dtypes[storage].kind == "f" else "q" for storage in numbers)
        self._pack: Callable[..., bytes] = struct.Struct(f"{5 + len(operands)}Q{codes}").pack

    def _rows(self, refs: Sequence[Ref], routine: Routine, workspace: Storage | None) -> list[int]:
        """Return one ``struct step`` for each phase of a kernel."""
        args = [self._argument(ref.storage, ref.layout.offset * ref.dtype.itemsize) for ref in refs]
        spare = self._argument(workspace) if workspace else (_Base.ADDRESS, 0, 0)
        entry = self._addresses[routine.function]
        if routine.driver is None:
            args.append(spare)
        else:
            geometry = self._table(routine.geometry)
            args[:0] = (_Base.ADDRESS, 0, geometry), (_Base.ADDRESS, 0, entry), spare
            entry = self._addresses[routine.driver]
        words, first_task = [], 0
        for tasks in routine.phases:
            words += [entry, first_task, tasks, len(args), *(word for arg in args for word in arg)]
            first_task += tasks
        return words

    def _argument(self, storage: Storage, offset: int = 0) -> tuple[int, int, int]:
        if storage in self._offsets:
            return _Base.ARENA, 0, self._offsets[storage] + offset
        base = _Base.NUMBER if storage.home is Home.NUMBER else _Base.ARRAY
        return base, self._words[storage], offset

    def _table(self, words: Sequence[int]) -> int:
        self._tables.append(array("q", words))
        return self._tables[-1].buffer_info()[0]

    def _call_library(
        self, call: LibraryCall, operands: list[Array], numbers: Sequence[float], arena: int
    ) -> bool:
        def view(ref: Ref) -> Array:
            storage, (shape, strides, offset), size = ref.storage, ref.layout, ref.dtype.itemsize
            if storage.home is Home.NUMBER:
                return np.broadcast_to(numbers[storage.ordinal], shape)
            if storage in self._offsets:
                start = arena + self._offsets[storage]
            else:
                start = operands[self._words[storage]].ctypes.data
            interface = {"version": 3, "typestr": ref.dtype.str, "shape": shape}
            interface["strides"] = tuple(stride * size for stride in strides)
            interface["data"] = start + offset * size, False
            return np.asarray(SimpleNamespace(__array_interface__=interface))

        *args, result = map(view, call.refs)
        args = [arg.item() if weak else arg for arg, weak in zip(args, call.weak, strict=True)]
        try:
            with np.errstate(all="ignore"):
                result[...] = call.function(*args)
        except (IndexError, FloatingPointError):  # a check, to be reported in the program's order
            return False
        return True


@functools.cache
def _check_array_layout() -> None:
    probe = np.empty(1)
    if ctypes.c_void_p.from_address(id(probe) + _DATA_OFFSET).value != probe.ctypes.data:
        raise BuildError("this Python lays out NumPy's arrays in a way that flux does not know")

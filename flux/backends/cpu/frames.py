"""Where a plan's arrays lie during one run.

Temporaries have fixed places in an arena. Inputs, outputs and Python numbers differ from run to
run, so each has a word in a frame, which is ``struct frame`` in runtime.c.
"""

import ctypes
import struct
import threading
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from flux.backends.cpu.callbacks import view_at
from flux.backends.cpu.source import SCRATCH_BYTES
from flux.backends.cpu.toolchain import BuildError
from flux.compiler.program import ALIGNMENT, Home, Ref, plan_memory
from flux.core.sizes import evaluator, present, sizes_in
from flux.dtypes import kind_of
from flux.fast_paths import fast_path
from flux.system.cores import thread_count
from flux.tree.leaves import Array

_SCRATCH = 2 * SCRATCH_BYTES
_HEADER = "5Q"
"""The threads, the bytes of scratch space, the data offset, the scratch space and the arena."""

_DATA_OFFSET = object.__basicsize__
"""An ndarray's data pointer follows its header. Reading it in C saves a microsecond an array."""


class Base(IntEnum):
    """What an argument's offset is counted from, as ``enum base`` in runtime.c."""

    ARRAY, NUMBER, ARENA, ADDRESS, CURSOR = range(5)


class Argument(NamedTuple):
    """How the runtime finds one pointer for a kernel."""

    base: Base
    word: int
    """Of the frame, for an array or a number. For a cursor, its ordinal."""
    offset: int

    @staticmethod
    def at(address: int) -> "Argument":
        return Argument(Base.ADDRESS, 0, address)


class Arena(threading.local):
    """Memory for temporaries, which the plans of one function share. Each thread has its own."""

    size = -1

    def reserve(self, size: int) -> int:
        """Return the address of a thread's scratch space, which ``size`` more bytes follow."""
        if size > self.size:
            size += self.size // 4 if self.size > 0 else 0  # a growing size moves it seldom
            self.memory = np.empty(_SCRATCH + size + ALIGNMENT, np.uint8)
            self.address = self.memory.ctypes.data + -self.memory.ctypes.data % ALIGNMENT
            self.size = size
        return self.address


class Frame:
    """Gives each storage its word in the frame, or its place in the arena."""

    def __init__(
        self, uses: list[list[Ref]], outputs: list[Ref], arena: Arena, is_sanitising: bool
    ) -> None:
        """``uses`` holds the refs of each step."""
        _check_array_layout()
        dtypes = {ref.storage: ref.dtype for refs in uses for ref in refs}
        inputs, numbers, temporaries = (
            [storage for storage in dtypes if storage.home is home]
            for home in (Home.INPUT, Home.NUMBER, Home.TEMPORARY)
        )
        # A sanitiser sees a stray access only between separate allocations.
        loose = temporaries if is_sanitising else []
        in_arena = [] if is_sanitising else [[ref.storage for ref in refs] for refs in uses]
        self._offsets, self._arena_size = plan_memory(in_arena)
        self._arena, self._threads, self._outputs = arena, thread_count(), len(outputs)

        self._inputs = [storage.ordinal for storage in inputs]
        self._fresh: list[Any] = [(ref.layout.shape, ref.dtype) for ref in outputs]
        self._fresh += [((storage.nbytes,), np.uint8) for storage in loose]
        self._varies = bool(sizes_in((self._arena_size, *self._fresh)))
        if self._varies:
            self._sizes = evaluator([self._arena_size, *(shape for shape, _ in self._fresh)])
        self._numbers = [storage.ordinal for storage in numbers]
        arrays = [*inputs, *(ref.storage for ref in outputs), *loose]
        self._words = {storage: word for word, storage in enumerate([*arrays, *numbers])}
        codes = "".join("d" if kind_of(dtypes[storage]) == "f" else "q" for storage in numbers)
        self._pack = struct.Struct(f"{_HEADER}{len(arrays)}Q{codes}").pack

    def argument(self, ref: Ref) -> Argument:
        storage, offset = ref.storage, ref.layout.offset * ref.dtype.itemsize
        if storage.home is Home.LAP:
            return Argument(Base.CURSOR, storage.ordinal, offset)
        if storage in self._offsets:
            return Argument(Base.ARENA, 0, self._offsets[storage] + offset)
        base = Base.NUMBER if storage.home is Home.NUMBER else Base.ARRAY
        return Argument(base, self._words[storage], offset)

    @fast_path
    def fill(
        self, given: Sequence[Array], numbers: Sequence[float]
    ) -> tuple[list[Array], list[Array], bytes]:
        """Return a run's outputs, all of its arrays, and the frame that points to them."""
        if self._varies:
            arena_size, *shapes = self._sizes()
            fresh = [np.empty(shapes[i], dtype) for i, (_, dtype) in enumerate(self._fresh)]
        else:
            arena_size, fresh = self._arena_size, [np.empty(*each) for each in self._fresh]
        arrays = [given[i] for i in self._inputs] + fresh
        scratch = self._arena.reserve(arena_size)
        header = self._threads, _SCRATCH, _DATA_OFFSET, scratch, scratch + _SCRATCH
        frame = self._pack(*header, *map(id, arrays), *[numbers[i] for i in self._numbers])
        return fresh[: self._outputs], arrays, frame

    def view(self, ref: Ref, arrays: list[Array], numbers: Sequence[float]) -> Array:
        """Return ``ref`` as NumPy's view of the memory, in the run that has these arrays."""
        base, word, offset = present(self.argument(ref))
        if base is Base.NUMBER:
            return np.broadcast_to(numbers[ref.storage.ordinal], present(ref.layout.shape))
        is_temporary = base is Base.ARENA  # the run has reserved enough already
        start = self._arena.reserve(0) + _SCRATCH if is_temporary else arrays[word].ctypes.data
        return view_at(start + offset, ref)


def _check_array_layout() -> None:
    probe = np.empty(1)
    if ctypes.c_void_p.from_address(id(probe) + _DATA_OFFSET).value != probe.ctypes.data:
        raise BuildError("this Python lays out NumPy's arrays in a way that flux does not know")

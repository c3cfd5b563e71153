"""Plans that run as one CUDA graph.

A graph freezes addresses. Parameters keep theirs, and are used where they lie. An input whose
address has been seen to change is copied into the arena by the graph's first kernel, and the
outputs are copied out by its last. Both find the addresses in a table that follows the frame.
"""

import ctypes
import math
import struct
import weakref
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any

from flux.backends.backend import Backend
from flux.backends.cuda.cublas import Gemm
from flux.backends.cuda.cupy_ops import call_cupy
from flux.backends.cuda.stream import Stream
from flux.backends.gpu.driver import Driver, Place
from flux.backends.gpu.plan import Bound, Plan, aligned, places
from flux.backends.gpu.source import Call, Routine, Task
from flux.compiler.codegen.source import ceil_div, template
from flux.compiler.graph import Graph, written_ordinals
from flux.compiler.program import Home, LibraryCall, Loop, MatrixProduct, Ref

FEWEST_STEPS = 4
"""That are quicker to replay than to launch."""

_MOST_REPLAYS = 8
"""For one plan: each set of parameters that it writes needs a graph of its own."""

_BYTES_A_GROUP, _ROW_BYTES = 16384, 32
"""As in transfer.c."""

_SPARSE = 2**20
"""Bytes of gaps in a view, beyond which copying it whole would cost more than launches do."""


class CudaBackend(Backend):
    """Builds plans whose graphs share one arena, as only one runs at a time."""

    def __init__(self, device: Driver, stream: Stream) -> None:
        self.device, self.stream = device, stream
        self._arena: Any = None
        self._size = 0
        self._users: weakref.WeakSet[CudaPlan] = weakref.WeakSet()

    def build(self, graph: Graph) -> "CudaPlan":
        return CudaPlan(self, graph)

    def reserve(self, nbytes: int, user: "CudaPlan") -> Any:
        if nbytes > self._size:
            for plan in self._users:
                plan.replays.clear()
            self._arena, self._size = None, 0  # first, so that the two need not fit together
            self._arena, self._size = self.device.allocate(nbytes), nbytes
        self._users.add(user)
        return self._arena


class CudaPlan(Plan):
    """Its first run launches each step, which shows what lies where and warms cuBLAS up."""

    def __init__(self, backend: CudaBackend, graph: Graph) -> None:
        super().__init__(backend.device, graph)
        self.backend, self.stream = backend, backend.stream
        self.replays: dict[tuple[int, ...], Replay] = {}
        self._last_seen: dict[tuple[int, ...], list[int]] = {}
        self._moving: set[int] = set()
        given = filter(None, map(Ref.given, graph.nodes))
        self._given = {ref.storage.ordinal: ref for ref in given if ref.storage.home is Home.INPUT}
        written = set(written_ordinals(graph.writes))
        self._written = [i for i, ordinal in enumerate(self.inputs) if ordinal in written]
        has_loop = any(isinstance(step.task, Loop) for step in self.steps)
        is_long = has_loop or len(self.steps) >= FEWEST_STEPS
        is_decided = any(
            map(_reads_condition, self.steps)
        )  # a graph freezes the laps, and sizes too
        self._is_replayed = is_long and self.resized is None and not is_decided

    def function_for(self, task: Task) -> Any:
        return Gemm.of(task) if isinstance(task, MatrixProduct) else super().function_for(task)

    def execute(self, frame: bytes, inputs: list[Place], outputs: list[Place]) -> bool:
        if self._is_replayed:
            addresses = [memory.ptr + offset for memory, offset in inputs]
            key = tuple([addresses[i] for i in self._written])
            replay = self.replays.get(key)
            if replay is None or not replay.fits(addresses):
                replay = self._capture(key, addresses, inputs)
            if replay is not None:
                return replay.run(self, frame, addresses, inputs, outputs)
        return super().execute(frame, inputs, outputs)

    def launch(self, step: Bound, bases: list[Place]) -> bool:
        task, arrays = step.task, places(step, bases)
        if isinstance(task, Call):
            self.device.launch(step.function, task.routine, arrays)
        elif isinstance(task, MatrixProduct):
            a, b, c = [memory.ptr + offset for memory, offset in arrays]
            assert self.stream.cublas is not None
            self.stream.cublas.multiply(step.function, a, b, c, self.stream.handle)
        elif isinstance(task, LibraryCall):  # CuPy knows nothing of the flag, and may write inputs
            return self.has_passed(bases) and call_cupy(task, arrays)
        return True

    def _capture(
        self, key: tuple[int, ...], addresses: list[int], inputs: list[Place]
    ) -> "Replay | None":
        before = self._last_seen.pop(key, None)
        self._last_seen[key] = addresses
        if len(self._last_seen) > _MOST_REPLAYS:
            oldest = next(iter(self._last_seen))
            del self._last_seen[oldest]
            self.replays.pop(oldest, None)
        if before is None:
            return None
        self._moving.update(i for i, address in enumerate(addresses) if address != before[i])
        staged = {}
        for i in sorted(self._moving):
            _, dtype, layout = self._given[self.inputs[i]]
            covered, size = layout.span(), dtype.itemsize
            if (len(covered) - 2 * math.prod(layout.shape)) * size > _SPARSE:
                self._is_replayed = False
                self.replays.clear()
                return None
            staged[i] = range(covered.start * size, covered.stop * size)
        replay = self.replays[key] = Replay(self, inputs, staged)
        return replay


class Replay:
    """A plan's graph, for one set of fixed addresses. A library call cuts the graph in two."""

    def __init__(self, plan: CudaPlan, inputs: list[Place], staged: dict[int, range]) -> None:
        self._staged = [(i, covered.start) for i, covered in staged.items()]
        self._fixed = [i for i in range(len(inputs)) if i not in staged]
        self._expected = [inputs[i][0].ptr + inputs[i][1] for i in self._fixed]

        sizes_in = [len(covered) for covered in staged.values()]
        sizes_out = [ref.storage.nbytes for ref in plan.outputs]
        rows = len(sizes_in) + len(sizes_out) + 1
        head = plan.frame.size + rows * _ROW_BYTES
        sizes = map(aligned, (head, plan.arena_bytes, *sizes_in, *sizes_out))
        temporaries, *starts, end = accumulate(sizes)
        arena = self._arena = plan.backend.reserve(end, plan)
        starts_in, starts_out = starts[: len(staged)], starts[len(staged) :]
        self._frame_and_arena = [(arena, 0), (arena, temporaries)]
        self._stages = {
            i: (arena, start - covered.start)
            for (i, covered), start in zip(staged.items(), starts_in, strict=True)
        }
        self._outputs = [(arena, start) for start in starts_out]

        # The last row hands the flag to the host.
        rows_in = [(0, arena.ptr + at, n) for at, n in zip(starts_in, sizes_in, strict=True)]
        rows_out = [(arena.ptr + at, 0, n) for at, n in zip(starts_out, sizes_out, strict=True)]
        rows_out.append((arena.ptr, plan.stream.host_flag.ptr, 4))
        table_in, groups_in = _table(rows_in)
        table_out, groups_out = _table(rows_out)
        self._head = (ctypes.c_char * head)()
        self._address = ctypes.addressof(self._head)
        struct.pack_into(f"{4 * rows}Q", self._head, plan.frame.size, *table_in, *table_out)
        self._bytes = memoryview(self._head).cast("B")
        self._table = self._bytes[plan.frame.size :].cast("Q")

        source = template("transfer.c", __file__)
        transfer = plan.device.functions([source])[source]

        def copies(groups: int, count: int, first_row: int) -> list[Bound]:
            call = Call("transfer", Routine(source, groups, (count,)), ())
            table = 0, plan.frame.size + first_row * _ROW_BYTES
            return [Bound(call, transfer, [table])] if groups else []

        steps = copies(groups_in, len(rows_in), 0) + plan.steps
        steps += copies(groups_out, len(rows_out), len(rows_in))
        bases = self._bases(inputs)
        self._segments: list[Any] = []
        for is_library, run in groupby(steps, _calls_library):
            if is_library:
                self._segments += run
            else:
                launches = [partial(plan.perform, step, bases) for step in run]
                self._segments.append(plan.stream.captured(launches))

    def fits(self, addresses: list[int]) -> bool:
        return [addresses[i] for i in self._fixed] == self._expected

    def run(
        self,
        plan: CudaPlan,
        frame: bytes,
        addresses: list[int],
        inputs: list[Place],
        outputs: list[Place],
    ) -> bool:
        table, word = self._table, 0
        for i, start in self._staged:
            table[word] = addresses[i] + start
            word += 4
        for memory, _ in outputs:
            table[word + 1] = memory.ptr
            word += 4
        self._bytes[: len(frame)] = frame
        plan.stream.send(self._arena.ptr, self._address, len(self._bytes))
        for segment in self._segments:
            if not isinstance(segment, Bound):
                segment.launch()
            elif not plan.perform(segment, self._bases(inputs)):
                return False
        if not plan.has_checks:
            return True
        plan.stream.wait()
        return not plan.stream.host_flag_value.value

    def _bases(self, inputs: list[Place]) -> list[Place]:
        given = [self._stages.get(i, place) for i, place in enumerate(inputs)]
        return [*self._frame_and_arena, *given, *self._outputs]


def _reads_condition(step: Bound) -> bool:
    task = step.task
    return isinstance(task, Loop) and (
        task.is_conditional or any(map(_reads_condition, step.function))
    )


def _calls_library(step: Bound) -> bool:
    if isinstance(step.task, Loop):
        return any(map(_calls_library, step.function))
    return isinstance(step.task, LibraryCall)


def _table(rows: Sequence[tuple[int, int, int]]) -> tuple[list[int], int]:
    """Return the words of a table for transfer.c, and the groups that it needs."""
    words, groups = [], 0
    for row in rows:
        words += [*row, groups]
        groups += ceil_div(row[2], _BYTES_A_GROUP)
    return words, groups

"""Sharing a loop among threads by its batch, where each row needs only itself from lap to lap.

Such a loop is one band, whose task takes a chunk of rows through every lap. Threads then meet once
and not after each kernel, even the smallest kernels are shared, and no row changes its cache.
"""

import math
from collections.abc import Sequence
from typing import Any

from flux.backends.cpu.band_chunks import Span, chunk_of, finest_cut, spans_of
from flux.backends.cpu.bands import SHARED_BYTES, Band, CpuStep, in_scratch
from flux.compiler.program import EndLoop, Home, Launch, Loop, Storage
from flux.core.sizes import is_fixed, present, sizes_in

_FEWEST_ROWS = 4
"""Of a product in one chunk."""
_ENOUGH_WORK = 400_000
"""Elements times statements, or multiply-adds, over all laps. It repays waking the threads."""
_TASK_WORK = 250_000
"""Of one lap, with which another thread would help even if they met after each kernel."""


def with_banded_loops(steps: Sequence[CpuStep], threads: int) -> list[CpuStep]:
    result: list[CpuStep] = []
    for step in steps:
        result.append(step)
        if isinstance(step, EndLoop):
            start = next(
                i for i in reversed(range(len(result) - 1)) if not isinstance(result[i], Launch)
            )
            loop, *launches, _ = result[start:]
            if isinstance(loop, Loop) and (band := _band(loop, launches, threads)):
                result[start:] = [band]
    return result


def _band(loop: Loop, launches: list[Any], threads: int) -> Band | None:
    if (
        loop.is_conditional
        or not launches
        or (count := _count_chunks(loop, launches, threads)) == 1
    ):
        return None
    if (spans := _written_spans(loop, launches, count)) is None:
        return None
    private = [storage for storage in spans if storage.home is Home.TEMPORARY]
    if (local := in_scratch(launches, {storage: spans[storage] for storage in private})) is None:
        return None
    chunks = tuple(chunk_of(launch, count)[0] for launch in launches)
    inner = {*local, *(cursor.storage for cursor in loop.cursors)}
    refs = (ref for launch in launches for ref in launch.refs if ref.storage not in inner)
    name = f"{loop.name} in {count} chunks: " + "; ".join(launch.name for launch in launches)
    return Band(name, count, chunks, local, (*loop.refs, *refs), tuple(launches), loop)


def _count_chunks(loop: Loop, launches: list[Launch], threads: int) -> int:
    """Return one for each thread, as near as the rows allow. Any number gives the same bits."""
    kernels = [launch.kernel for launch in launches]
    if any(sizes_in((k.shape, k.product)) or 0 in k.folded_axes() for k in kernels):
        return 1
    weights = {
        launch.refs[1]: launch.kernel.product for launch in launches if launch.kernel.product
    }
    shared = sum(
        p.depth * p.columns * ref.dtype.itemsize for ref, p in weights.items() if p.stacks == 1
    )
    work = sum(
        math.prod(k.shape) * (len(k.body) + (k.product.depth if k.product else 0)) for k in kernels
    )
    if shared > SHARED_BYTES or work * present(loop.laps) < _ENOUGH_WORK:
        return 1
    finest = math.gcd(*map(finest_cut, launches))
    most = min([threads, *(p.stacks * p.rows // _FEWEST_ROWS for p in weights.values())])
    count = max((n for n in range(1, most + 1) if finest % n == 0), default=1)
    return count if 2 * count > min(threads, work // _TASK_WORK) else 1


def _written_spans(loop: Loop, launches: list[Launch], count: int) -> dict[Storage, Span] | None:
    """Return the span of all that the loop writes, unless one chunk would meet another's part."""
    owners = {cursor.storage: cursor.start.storage for cursor in loop.cursors}
    stored = {ref.storage for launch in launches for ref in launch.written}
    written = {owners.get(storage, storage) for storage in stored}
    watched = stored | {storage for storage, owner in owners.items() if owner in written}
    for launch in launches:
        for i, ref in zip(launch.kernel.in_memory(), launch.refs, strict=True):
            if ref.storage in watched and (
                i in launch.kernel.tables or not is_fixed(launch.kernel.operands[i].strides)
            ):
                return None
    spans = spans_of(launches, count, {}, among=watched)
    whole: dict[
        Storage, Span
    ] = {}  # a carry is read through one cursor and written through another
    for storage, span in spans.items():
        owner = owners.get(storage, storage)
        whole[owner] = span.joined(whole.get(owner, span))
    return spans if all(span.is_confined for span in whole.values()) else None

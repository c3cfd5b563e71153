"""Fusion across reductions and products: running neighbouring kernels chunk by chunk.

A softmax, a layer norm or an attention head is several kernels, each of which needs only the same
rows of the one before. In a band, one task takes a chunk of rows through them all. The chunk stays
in the cache, and what only the band needs never has a place in memory at all.
"""

import math
from collections import Counter
from typing import NamedTuple

from flux.backends.cpu.band_chunks import Chunk, Span, chunk_of, finest_cut, most_chunks, spans_of
from flux.backends.cpu.products.packing import Pack
from flux.backends.cpu.routines.calls import NativeCall
from flux.backends.cpu.source import SCRATCH_BYTES
from flux.compiler.program import (
    EndLoop,
    Home,
    Launch,
    LibraryCall,
    Loop,
    Ref,
    Step,
    Storage,
    plan_memory,
)
from flux.core.sizes import sizes_in

_FEWEST_CHUNKS = 16
_CHUNK_BYTES = 2**18
"""That one kernel touches in a chunk. Several such must fit the second-level cache."""
SHARED_BYTES = 2**19
"""That every chunk reads, such as weights, which must stay in that cache too."""
_LARGE_BYTES = 2**18
"""A kernel that touches less finds its operands in the cache anyway."""


class Band(NamedTuple):
    name: str
    tasks: int
    """One for each chunk."""
    chunks: tuple[Chunk, ...]
    local: dict[Storage, int]
    """Storages that hold one chunk at a time, with their offsets in a thread's scratch space."""
    refs: tuple[Ref, ...]
    """The refs to all other storages."""
    launches: tuple[Launch, ...]
    """What it stands for."""
    loop: Loop | None = None
    """If each task takes its chunk through all the laps of one."""


CpuStep = Step | Pack | Band | NativeCall


def with_bands(steps: list[CpuStep]) -> list[CpuStep]:
    if any(isinstance(step, Launch) and _varies(step) for step in steps):
        return [*steps]  # equal chunks depend on what divides a size
    uses = Counter(storage for step in steps for storage in {ref.storage for ref in step.refs})
    result: list[CpuStep] = []
    band = _Builder()
    for step in steps:
        if band.launches:
            if band.absorbs(step):
                continue
            result += band.finish(uses)
            band = _Builder()
        if not (isinstance(step, Launch) and _is_large(step) and band.joins(step)):
            result.append(step)
    return result + band.finish(uses)


class _Builder:
    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.before: list[Step | Pack] = []
        self.after: list[Step | Pack] = []
        """With ``before``: small steps that came in between, and stand aside."""
        self.finest, self.most = 0, math.inf
        self.spans: dict[Storage, Span] = {}
        self.written: set[Storage] = set()
        self.later: set[Storage] = set()
        """Storages that are not complete until the band is over."""

    def absorbs(self, step: CpuStep) -> bool:
        if isinstance(step, LibraryCall | NativeCall | Band | Loop | EndLoop) or any(
            s.home is Home.INPUT for s in _stores(step)
        ):
            return False
        if changed := {storage for storage in _stores(step) if storage.home is Home.LAP}:
            earlier = (ref.storage for each in (*self.launches, *self.after) for ref in each.refs)
            if not changed.isdisjoint(earlier):  # a carry that is overwritten where it lies
                return False
        storages = {ref.storage for ref in step.refs}
        if isinstance(step, Launch) and not storages & self.later and self.joins(step):
            return True
        if isinstance(step, Launch) and _is_large(step):
            return False
        if storages & (self.written | self.later):
            self.after.append(step)
            self.later |= _stores(step)
        else:
            self.before.append(step)
        return True

    def joins(self, launch: Launch) -> bool:
        finest = math.gcd(self.finest, finest_cut(launch))
        most = min(self.most, most_chunks(launch))
        stores = _stores(launch)
        if not _counts(finest, _FEWEST_CHUNKS, most) or any(s.home is Home.INPUT for s in stores):
            return False
        if self.launches and not self._is_related(launch):
            return False
        joined = {launch.target.storage} if 0 in launch.kernel.folded_axes() else set()
        written = self.written | (stores - joined)
        known = self.spans if finest == self.finest else spans_of(self.launches, finest, {})
        spans = spans_of([launch], finest, known)
        if joined & written or not all(spans[storage].is_confined for storage in written):
            return False
        if sum(span.shared for span in spans.values()) > SHARED_BYTES:
            return False
        self.spans = spans
        self.launches.append(launch)
        self.finest, self.most, self.written = finest, most, written
        self.later |= joined
        return True

    def _is_related(self, launch: Launch) -> bool:
        """Tell whether it would find some of its operands in the cache."""
        storages = _storages(launch)
        shares = _is_large(launch) and storages & _storages(self.launches[-1])
        return bool(storages & self.written or shares)

    def finish(self, uses: Counter[Storage]) -> list[CpuStep]:
        return [*self.before, *(self._band(uses) or self.launches), *self.after]

    def _band(self, uses: Counter[Storage]) -> list[CpuStep] | None:
        if len(self.launches) < 2:
            return None
        largest = max(launch.kernel.traffic() for launch in self.launches)
        wanted = max(_FEWEST_CHUNKS, largest // _CHUNK_BYTES)
        enough = _counts(self.finest, wanted, self.most)
        count = (enough or _counts(self.finest, _FEWEST_CHUNKS, self.most)[::-1])[0]
        inside = Counter(storage for launch in self.launches for storage in _storages(launch))
        spans = spans_of(self.launches, count, {})
        private = [s for s in self.written if s.home is Home.TEMPORARY and inside[s] == uses[s]]
        local = in_scratch(self.launches, {s: spans[s] for s in private}) or {}
        chunks, joins = zip(*(chunk_of(launch, count) for launch in self.launches), strict=True)
        refs = tuple(r for chunk in chunks for r in chunk.launch.refs if r.storage not in local)
        name = f"in {count} chunks: " + "; ".join(launch.name for launch in self.launches)
        return [Band(name, count, chunks, local, refs, tuple(self.launches)), *filter(None, joins)]


def in_scratch(launches: list[Launch], spans: dict[Storage, Span]) -> dict[Storage, int] | None:
    """Place one chunk of each of these storages in a thread's scratch space, if they fit."""
    small = {s: Storage(Home.TEMPORARY, nbytes=span.stride or 0) for s, span in spans.items()}
    offsets, size = plan_memory(
        [[small[r.storage] for r in each.refs if r.storage in small] for each in launches]
    )
    starts = {s: offsets[small[s]] - span.start for s, span in spans.items()}
    return starts if size <= SCRATCH_BYTES else None


def _counts(finest: int, fewest: int, most: float) -> list[int]:
    """List numbers of chunks that will do, from ``fewest`` to not far above."""
    return [n for n in range(fewest, int(min(most, finest, 16 * fewest)) + 1) if finest % n == 0]


def _varies(launch: Launch) -> bool:
    """A kernel of a fixed shape may yet have strides that vary, or a product's inner axis."""
    return bool(sizes_in(tuple(launch.kernel.layouts())))


def _is_large(launch: Launch) -> bool:
    return launch.kernel.traffic() >= _LARGE_BYTES


def _storages(launch: Launch) -> set[Storage]:
    return {ref.storage for ref in launch.refs}


def _stores(step: Step | Pack) -> set[Storage]:
    if not isinstance(step, Launch):
        return {step.refs[0 if isinstance(step, Pack) else -1].storage}
    return {ref.storage for ref in step.written}

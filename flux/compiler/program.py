"""What the compiler hands to a device: steps over storages, and where the temporaries lie."""

import bisect
import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from flux.compiler.graph import Graph, Input, Node, Number
from flux.compiler.kernels import Kernel
from flux.core.primitive import DType
from flux.core.sizes import is_fixed, is_same
from flux.ops.shapes import Broadcast, Layout
from flux.tree.leaves import Array, Shape

ALIGNMENT = 64
_SEARCHED_GAPS = 64
"""A long loop may leave thousands, and searching them all would be quadratic."""


class Home(Enum):
    INPUT = "input"
    NUMBER = "number"
    OUTPUT = "output"
    TEMPORARY = "temporary"
    LAP = "lap"


@dataclass(eq=False)
class Storage:
    home: Home
    ordinal: int = 0
    nbytes: int = 0


class Ref(NamedTuple):
    """An array as a place in a storage."""

    storage: Storage
    dtype: DType
    layout: Layout

    @staticmethod
    def fresh(home: Home, shape: Shape, dtype: DType, ordinal: int = 0) -> "Ref":
        storage = Storage(home, ordinal, math.prod(shape) * dtype.itemsize)
        return Ref(storage, dtype, Layout.dense(shape))

    @staticmethod
    def given(node: Node) -> "Ref | None":
        """Return where the caller has put an input or a number."""
        source = node.primitive
        if isinstance(source, Input):
            layout = Layout(node.shape, source.strides)
            return Ref(Storage(Home.INPUT, source.ordinal), node.dtype, layout)
        if isinstance(source, Number):
            return Ref.fresh(Home.NUMBER, (), node.dtype, source.ordinal)
        return None

    def seen_as(self, layout: Layout) -> "Ref":
        return Ref(self.storage, self.dtype, layout)

    def is_same_as(self, other: "Ref") -> bool:
        """Compare with a ref of the same shape, but for the strides of axes of length one."""
        shape = self.layout.shape
        return self.storage is other.storage and (
            _spread(self.layout, shape) == _spread(other.layout, shape)
        )

    def spread(self, shape: Shape) -> "Ref":
        return (
            self if is_same(shape, self.layout.shape) else self.seen_as(_spread(self.layout, shape))
        )


def output_refs(graph: Graph) -> list[Ref]:
    return [Ref.fresh(Home.OUTPUT, n.shape, n.dtype, i) for i, n in enumerate(graph.outputs)]


@functools.lru_cache(maxsize=4096)
def _spread(layout: Layout, shape: Shape) -> Layout:
    return Broadcast(shape).layout(layout)


class Launch(NamedTuple):
    """Runs a kernel. It has a ref for each operand that has memory."""

    name: str
    kernel: Kernel
    refs: tuple[Ref, ...]
    node: Node | None = None
    """What it is chiefly there to compute."""

    def refs_of(self, operands: Iterable[int]) -> list[Ref]:
        ref_of = dict(zip(self.kernel.in_memory(), self.refs, strict=True))
        return [ref_of[i] for i in operands]

    @property
    def written(self) -> list[Ref]:
        return self.refs_of(self.kernel.stores)

    @property
    def target(self) -> Ref:
        """What a fold or a scatter adds into."""
        assert self.kernel.target is not None
        return self.refs_of([self.kernel.target])[0]


class MatrixProduct(NamedTuple):
    """Multiplies two stacks of matrices, with any strides, into a third. All have one stack."""

    name: str
    refs: tuple[Ref, Ref, Ref]
    node: Node | None = None
    is_coarse: bool = False
    """Whether it may round both operands to bfloat16."""


class LibraryCall(NamedTuple):
    """Calls NumPy on all but the last ref, and stores the result in the last."""

    name: str
    function: Callable[..., Array]
    weak: tuple[bool, ...]
    refs: tuple[Ref, ...]
    node: Node | None = None
    """``None`` for a copy."""


class Cursor(NamedTuple):
    """A storage that lies ``stride`` bytes further on with each lap, from ``start``.

    One that ``alternates`` lies so far on if an odd number of laps remain, and else at ``start``.
    """

    storage: Storage
    start: Ref
    stride: int
    alternates: bool


class Loop(NamedTuple):
    """Repeats the steps up to its ``EndLoop``. Loops may nest."""

    name: str
    laps: int
    cursors: tuple[Cursor, ...]
    """Their ordinals follow those of the loops around it."""
    node: Node
    is_conditional: bool = False
    """Whether it ends once its first cursor shows false. Then 0 ``laps`` stands for no limit."""

    @property
    def refs(self) -> tuple[Ref, ...]:
        return tuple(cursor.start for cursor in self.cursors)


class EndLoop(NamedTuple):
    name: str = "end of the loop"
    refs: tuple[Ref, ...] = ()
    """What must last from one lap to the next."""
    node: None = None


Step = Launch | MatrixProduct | LibraryCall | Loop | EndLoop


class Program(NamedTuple):
    """Steps to run in order, up to the first failed check. Those that write inputs come last."""

    steps: list[Step]
    outputs: list[Ref]


def plan_memory(
    uses: list[list[Storage]], alignment: int = ALIGNMENT
) -> tuple[dict[Storage, int], int]:
    """Give each temporary an offset in one arena, reusing space once its last step is done.

    ``uses`` holds the storages of each step. Returns the offsets and the arena's size.
    """
    offsets, size = _packed([[s for s in own if is_fixed(s.nbytes)] for own in uses], alignment)
    # Which of two varying sizes is larger may change, so those share space only with their equals.
    varying = [[s for s in own if not is_fixed(s.nbytes)] for own in uses]
    free: defaultdict[int, list[int]] = defaultdict(list)
    for born, dying in _lifetimes(varying):
        for storage in born:
            if not free[storage.nbytes]:
                free[storage.nbytes].append(size)
                size -= -storage.nbytes // alignment * alignment
            offsets[storage] = free[storage.nbytes].pop()
        for storage in dying:
            free[storage.nbytes].append(offsets[storage])
    return offsets, size


def _lifetimes(uses: list[list[Storage]]) -> Iterator[tuple[list[Storage], list[Storage]]]:
    """Yield the temporaries that each step uses first, and those that it uses last."""
    last_use = {storage: i for i, storages in enumerate(uses) for storage in storages}
    seen: set[Storage] = set()
    for i, storages in enumerate(uses):
        own = [s for s in dict.fromkeys(storages) if s.home is Home.TEMPORARY]
        yield [s for s in own if s not in seen], [s for s in own if last_use[s] == i]
        seen.update(own)


def _packed(uses: list[list[Storage]], alignment: int) -> tuple[dict[Storage, int], int]:
    spans: dict[Storage, tuple[int, int]] = {}
    gaps = [(0, sys.maxsize)]  # sorted
    for born, dying in _lifetimes(uses):
        for storage in born:
            padded = -(-max(storage.nbytes, 1) // alignment) * alignment
            spans[storage] = (start := _take(gaps, padded)), start + padded
        for storage in dying:
            _give_back(gaps, *spans[storage])
    size = max((end for _, end in spans.values()), default=0)
    return {storage: start for storage, (start, _) in spans.items()}, size


def _take(gaps: list[tuple[int, int]], nbytes: int) -> int:
    i = max(0, len(gaps) - _SEARCHED_GAPS)
    while gaps[i][1] - gaps[i][0] < nbytes:
        i += 1
    start, end = gaps[i]
    gaps[i : i + 1] = [(start + nbytes, end)] if start + nbytes < end else []
    return start


def _give_back(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    i = bisect.bisect(gaps, (start, end))
    if gaps[i][0] == end:
        end = gaps.pop(i)[1]
    if i and gaps[i - 1][1] == start:
        gaps[i - 1] = gaps[i - 1][0], end
    else:
        gaps.insert(i, (start, end))

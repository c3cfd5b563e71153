"""C for a kernel that maps, folds or scatters. Every such kernel is the same nest:

    for each result:        the axes that are kept, and a fold's parts. Tasks take a share each.
        for each round:     the axes that are folded.
            for each lane:  a block of one axis, for the compiler to vectorise.
                for each cell of a run:  a few more folded elements, unrolled.

``_nest_for`` chooses the sizes, and ``Nest`` and ``_Folding`` write the loops. Whatever it chooses,
a fold takes its terms in the order that ``folds.py`` describes.
"""

import functools
import math
from typing import Any, NamedTuple

from flux.backends.cpu.folds import is_interleaved, rounds_of
from flux.backends.cpu.look_ups import evaluated, prefetches, row_loads
from flux.backends.cpu.one_vector import one_vector
from flux.backends.cpu.source import (
    OWN_SLOT,
    TASK_WORK,
    VECTOR,
    Routine,
    covering_loop,
    function,
    loop,
    may_repeat,
    offsets,
    slots,
    vector_loop,
)
from flux.compiler.codegen.source import Lines, block, ceil_div, offset, round_up, unravel
from flux.compiler.kernels import Fold, Kernel
from flux.compiler.statements import Statement
from flux.core.sizes import computed, is_fixed, is_same, present

_SHORT_SUM = 64
"""Terms in each lane, up to which a plain sum is about as accurate as NumPy's pairwise one."""
_LONGEST_RUN, _MOST_UNROLLED_LINES = 16, 64
_VARYING_BLOCK = 1024
"""Of an axis whose length varies: long enough to hide the loop's set-up, and short to share."""
_COSTLY = {"exp", "log", "tanh"}


class Counter(NamedTuple):
    """A loop that counts through several axes, and is cut into equal shares."""

    name: str
    sizes: dict[Any, int]
    """By axis. Where the inner loops take a block of an axis, this counts the blocks."""
    share: int

    @property
    def total(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def shares(self) -> int:
        return ceil_div(self.total, self.share)

    def loop(self, which: str, inside: Lines) -> Lines:
        """Return the loop over the share whose number is ``which``."""
        start = f"{which} * {self.share}"
        stop = f"least({start} + {self.share}, {self.total})"
        bounds = (0, self.total) if is_same(self.shares, 1) else (start, stop)
        return loop(self.name, *bounds, unravel(self.name, self.sizes), inside)


class Lanes(NamedTuple):
    """The block of one axis that the vector loop takes."""

    axis: int
    width: int
    is_folded: bool
    covers: bool
    """Whether a ragged end is one more whole vector, which visits some lanes twice."""

    @property
    def slots(self) -> int:
        """How many visits there are. A fold keeps a total for each."""
        return slots(self.width) if self.covers else self.width


class Nest(NamedTuple):
    """A kernel and its loops, outermost first."""

    kernel: Kernel
    results: Counter
    rounds: Counter
    lanes: Lanes
    run: dict[int, int]
    """The cells of each folded axis that a lane takes at once."""

    def indices(self) -> list[str]:
        indices = [f"i{axis}" for axis in range(len(self.kernel.shape))]
        for axis, cells in self.run.items():
            indices[axis] = f"(i{axis} * {cells} + j{axis})"
        axis, back = self.lanes.axis, " - back" * self.steps_back
        indices[axis] = f"(i{axis} * {self.lanes.width}{back} + lane)"
        return indices

    @property
    def steps_back(self) -> bool:
        """Whether a fold's last round may be ragged. Its first ``back`` lanes are then old ones."""
        axis, width, is_folded, _ = self.lanes
        is_even = is_same(self.kernel.shape[axis] % width, 0)
        return is_folded and self.kernel.fold is not None and not is_even

    def element(self) -> Lines:
        where = offsets(enumerate(self.kernel.operands), self.indices())
        hoisted = self.row_loads()
        return [*where, *(str(s) for s in self.kernel.body if s not in hoisted)]

    def row_loads(self) -> list[Statement]:
        return [] if self.run else row_loads(self.kernel, self.lanes.axis)

    def each_element(self, inside: Lines) -> Lines:
        """Return the loop over the lanes, after what their elements have in common."""
        kernel, indices, (axis, width, *_) = self.kernel, self.indices(), self.lanes
        before: Lines = []
        if self.steps_back:
            first, length = f"i{axis} * {width}", kernel.shape[axis]
            last = f"{length} - least({width}, {length})"
            before.append(f"const i64 back = {first} - least({first}, {last});")
            inside = inside if may_repeat(kernel) else block("if (lane >= back)", inside)
        if loads := self.row_loads():
            before += *prefetches(kernel, indices, axis, width), *evaluated(kernel, loads, indices)
        return block("", before, self.each_lane(inside, kernel.has_checks))

    def each_round(self, inside: Lines) -> Lines:
        return self.rounds.loop(self.part, inside) if self.rounds.sizes else inside

    @property
    def part(self) -> str:
        return "ipart" if "part" in self.results.sizes else "0"

    def each_lane(self, inside: Lines, has_checks: bool = False) -> Lines:
        axis, width, is_folded, covers = self.lanes
        if covers:
            return covering_loop(width, inside, has_checks)
        if self.kernel.fold and is_folded:
            return one_vector(self.kernel, axis, self.indices(), [OWN_SLOT, *inside], has_checks)
        if self.kernel.fold:
            lanes = vector_loop("lanes", [OWN_SLOT, *inside], has_checks)
        elif is_folded:  # a scatter may repeat an index, so its lanes go in order
            lanes = loop("lane", 0, "lanes", inside)
        else:
            lanes = vector_loop("lanes", inside, has_checks)
        length = self.kernel.shape[axis]
        rest = f"least({width}, {length} - i{axis} * {width})"
        count = width if is_same(length % width, 0) else rest
        return block("", [f"const i64 lanes = {count};"], lanes)


def render_loops(kernel: Kernel, most_tasks: int) -> Routine:
    nest = _nest_for(kernel, most_tasks)
    if kernel.fold is None:
        each = nest.each_round(nest.each_element(nest.element()))
    else:
        each = _Folding(nest, kernel.fold).lines()
    return Routine(*function(kernel, nest.results.loop("task", each)), (nest.results.shares,))


def _nest_for(kernel: Kernel, most_tasks: int) -> Nest:
    shape, folded, fold = kernel.shape, kernel.folded_axes(), kernel.fold
    costly = sum(name in _COSTLY for statement in kernel.body for name in statement.calls)
    tasks = computed(_tasks, math.prod(shape) * (len(kernel.body) + 8 * costly + 2), most_tasks)
    parts = {} if fold is None or fold.parts is None else {"part": fold.parts}

    lanes = _lanes_for(kernel, present(tasks), is_costly=costly > 0)
    run = _run_for(kernel) if fold and not lanes.is_folded else {}
    inner = run | {lanes.axis: lanes.width}
    blocks = [ceil_div(size, inner.get(axis, 1)) for axis, size in enumerate(shape)]
    # The results of a part read the same stretch of memory, which one task keeps in its cache.
    kept_blocks = parts | {axis: n for axis, n in enumerate(blocks) if axis not in folded}
    folded_blocks = {axis: blocks[axis] for axis in folded}
    results, rounds = math.prod(kept_blocks.values()), math.prod(folded_blocks.values())
    over_results = Counter("result", kept_blocks, ceil_div(results, tasks))
    over_rounds = Counter("round", folded_blocks, ceil_div(rounds, parts.get("part", 1)))
    return Nest(kernel, over_results, over_rounds, lanes, run)


@functools.lru_cache(maxsize=1024)  # a plan for any size asks on every run
def _tasks(work: int, most: int) -> int:
    return min(most, 1 << (work // TASK_WORK | 1).bit_length() - 1)  # to share evenly


def _lanes_for(kernel: Kernel, tasks: int, is_costly: bool) -> Lanes:
    """Take the innermost axis, unless it is too short and a strided one pays better."""
    shape, folded = kernel.shape, kernel.folded_axes()
    axis = last = len(shape) - 1
    if is_costly or is_interleaved(kernel):
        long = (a for a, size in enumerate(shape) if not is_fixed(size) or size >= VECTOR)
        axis = max((a for a in long if a == last or a not in folded), default=last)
    length, is_folded = shape[axis], axis in folded
    if is_folded and not kernel.fold:
        width = length
    elif not is_fixed(length):
        width = (
            VECTOR if is_folded else 4 * VECTOR if kernel.fold or axis < last else _VARYING_BLOCK
        )
    elif is_folded:
        width = min(length, VECTOR)
    elif kernel.fold:
        width = length if length <= 8 * VECTOR else 4 * VECTOR
    else:
        rows = present(math.prod(shape) // length)
        pieces = ceil_div(tasks, rows) if axis == last else ceil_div(length, 4 * VECTOR)
        width = min(length, round_up(ceil_div(length, pieces), VECTOR))
    covers = is_fixed(length) and length % width == 0 and not is_folded and may_repeat(kernel)
    return Lanes(axis, width, is_folded, covers)


def _run_for(kernel: Kernel) -> dict[int, int]:
    assert kernel.fold is not None
    if is_interleaved(kernel):  # the last axis is short, and each cell has a total of its own
        return {len(kernel.shape) - 1: kernel.shape[-1]}
    if kernel.tables:  # each cell is another row
        return {}
    run, room = {}, min(_LONGEST_RUN, _MOST_UNROLLED_LINES // max(len(kernel.body), 1))
    share = 0 if kernel.fold.parts is None else ceil_div(rounds_of(kernel), kernel.fold.parts)
    for axis in reversed(kernel.folded_axes()):
        if not is_fixed((size := kernel.shape[axis], share)):
            break
        cells = max((n for n in range(2, room + 1) if size % n == share % n == 0), default=1)
        if cells > 1:
            run[axis] = cells
        room, share = room // cells if cells == size else 0, share // cells
    return run


class _Folding:
    """Writes what a fold does for one result. Each slot of the lanes has a total of its own."""

    def __init__(self, nest: Nest, fold: Fold) -> None:
        self.nest, self.fold, self.last = nest, fold, len(nest.kernel.shape) - 1
        self.is_across_rows = is_interleaved(nest.kernel) and not nest.lanes.is_folded
        """If so, the lanes are results, and there is a set of slots for each cell of a row."""
        self.slots = nest.lanes.slots * (nest.run[self.last] if self.is_across_rows else 1)
        terms = ceil_div(rounds_of(nest.kernel), 1 if fold.parts is None else fold.parts)
        self.is_long = fold.drifts and computed(_is_long, terms)

    def lines(self) -> Lines:
        declaration = f"{self.fold.accumulator} total[{self.slots}];"
        start = self._each_slot([f"total[slot] = {self.fold.start};"])
        return [declaration, *start, *self._accumulate(), *self._halve(), *self._store()]

    def _accumulate(self) -> Lines:
        """Fold one part into ``total``. A long sum also keeps what rounding lost, and adds it."""
        nest = self.nest
        if self.is_across_rows:
            cell, slot = f"j{self.last}", f"j{self.last} * {nest.lanes.slots} + slot"
            lanes = nest.each_element(self._term(f"total[{slot}]", slot))
            rounds = nest.each_round(loop(cell, 0, nest.run[self.last], lanes))
        else:
            add = self._run() if nest.run else self._term("total[slot]")
            rounds = nest.each_round(nest.each_element(add))
        if self.is_long is False:
            return rounds
        mend = "total[slot] += lost[slot] == lost[slot] ? lost[slot] : 0;"  # NaN after an infinity
        mended = block(
            f"if ({'1' if self.is_long is True else self.is_long})", self._each_slot([mend])
        )
        return [f"f64 lost[{self.slots}] = {{0}};", *rounds, *mended]

    def _term(self, total: str, slot: str = "slot") -> Lines:
        lost = [] if self.is_long is False else [f"lost[{slot}] += lost_in_sum(so_far, next);"]
        value, start = self.fold.value, f"({self.fold.accumulator}){self.fold.start}"
        value = f"(int)lane < (int)back ? {start} : {value}" if self.nest.steps_back else value
        return [*self.nest.element(), *self.fold.add(total, value), *lost]

    def _run(self) -> Lines:
        """Fold a few cells into ``run``, which unlike ``total`` stays in a register."""
        lines = self._term("run")
        for axis, cells in self.nest.run.items():
            lines = [f'_Pragma("GCC unroll {cells}")', *loop(f"j{axis}", 0, cells, lines)]
        return [f"{self.fold.accumulator} run = total[slot];", *lines, "total[slot] = run;"]

    def _halve(self) -> Lines:
        """Join a row's interleaved totals by halves, so that the lanes stay vectors."""
        if not is_interleaved(self.nest.kernel):
            return []
        lines, each = [], self.nest.lanes.slots if self.is_across_rows else 1
        cells, half = self.slots // each, VECTOR
        while half := half // 2:
            if cells > half:
                add = self.fold.add("total[slot]", f"total[slot + {half * each}]")
                lines += vector_loop((cells - half) * each, [OWN_SLOT, *add])
                cells = half
        return lines

    def _store(self) -> Lines:
        nest, kernel = self.nest, self.nest.kernel
        assert kernel.target is not None
        place = offset(nest.indices(), kernel.operands[kernel.target].strides)
        if self.fold.parts is not None:
            place += f" + ipart * {math.prod(kernel.kept_shape())}"
        if nest.lanes.is_folded:
            return [f"a{kernel.target}[{place}] = total[0];"]
        return nest.each_lane([f"a{kernel.target}[{place}] = total[slot];"])

    def _each_slot(self, inside: Lines) -> Lines:
        return vector_loop(self.slots, [OWN_SLOT, *inside])


def _is_long(terms: int) -> bool:
    return terms > _SHORT_SUM

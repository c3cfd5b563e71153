"""The order in which a fold takes its terms, and cutting a long one into parts.

The order depends on the shape and the folded axes alone. So fusion, bands, threads and whether a
size is a constant change no bit of a result.

The folded elements are taken in row-major order, a **round** at a time. If the last axis is folded,
a round is 16 of its elements, each goes to a total of its own, and those are joined by halves at
the end. A ragged round that follows a whole one steps back to fit, so its elements go to the last
totals. On other axes a round is one element. The rounds may be cut into equal **parts**, whose
totals are then folded one after the other.
"""

import functools
import math

from flux.backends.cpu.source import VECTOR
from flux.compiler.codegen.source import ceil_div
from flux.compiler.kernels import C_TYPES, Kernel, Operand
from flux.compiler.program import Home, Launch, Ref
from flux.compiler.statements import Kind, Statement
from flux.core.sizes import computed, is_fixed, is_same

_SHORTEST_PART, _FEWEST_ELEMENTS, _MOST_PARTS = 32, 4096, 1024
"""Rounds and elements, with which a part's own totals cost little."""
_ENOUGH_ROWS, _ENOUGH_RESULTS = 16, 4096
"""With so many, tasks share the results instead."""

_DTYPES = {name: dtype for dtype, name in C_TYPES.items()}


def is_interleaved(kernel: Kernel) -> bool:
    return kernel.fold is not None and len(kernel.shape) - 1 in kernel.folded_axes()


def rounds_of(kernel: Kernel) -> int:
    *outer, inner = [kernel.shape[axis] for axis in kernel.folded_axes()] or [1]
    return math.prod(outer) * (ceil_div(inner, VECTOR) if is_interleaved(kernel) else inner)


def parts_of_fold(kernel: Kernel) -> int:
    if kernel.fold is None or not (folded := kernel.folded_axes()):
        return 1
    kept = kernel.kept_shape()
    rows, results = math.prod(kept[: folded[-1]]), math.prod(kept)
    if is_fixed(rows) and rows >= _ENOUGH_ROWS:
        return 1
    return computed(_parts, rounds_of(kernel), math.prod(kernel.shape), rows, results)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)  # a plan for any size asks on every run
def _parts(rounds: int, elements: int, rows: int, results: int) -> int:
    """Prefer a number that divides the rounds, as a band's chunks must be whole parts."""
    if rows >= _ENOUGH_ROWS or results > _ENOUGH_RESULTS:
        return 1
    wanted = max(1, min(rounds // _SHORTEST_PART, elements // _FEWEST_ELEMENTS, _MOST_PARTS))
    return next((n for n in range(wanted, wanted // 2, -1) if rounds % n == 0), wanted)


def in_parts(launch: Launch) -> list[Launch]:
    """Return ``launch``, or else one that leaves each part's totals and one that joins them."""
    kernel, fold = launch.kernel, launch.kernel.fold
    if fold is None or is_same(parts := parts_of_fold(kernel), 1):
        return [launch]
    assert kernel.target is not None
    kept, result, target = kernel.kept_shape(), launch.target, kernel.operands[kernel.target]
    totals = Ref.fresh(Home.TEMPORARY, (parts, *kept), _DTYPES[fold.accumulator])
    apart, *dense = totals.layout.strides
    folded = kernel.folded_axes()
    own = Operand(totals.dtype, tuple(0 if a in folded else n for a, n in enumerate(dense)))
    operands = tuple(own if i == kernel.target else o for i, o in enumerate(kernel.operands))
    first = launch._replace(
        kernel=kernel._replace(operands=operands, fold=fold._replace(parts=parts)),
        refs=tuple(totals if ref is result else ref for ref in launch.refs),
    )
    # The parts are a first axis, which must not merge or go, or the order would change.
    each = Kernel(kept, (own, target), (), ()).with_merged_axes()
    source, target = each.operands
    load = Statement(Kind.LOAD, "share", "a0[o0]", fold.accumulator, operand=0)
    join = Kernel(
        (parts, *each.shape),
        (source._replace(strides=(apart, *source.strides)), _behind_parts(target)),
        (),
        (load,),
        target=1,
        fold=fold._replace(value="share"),
        stores=frozenset({1}),
    )
    return [first, Launch(f"join over {join.shape}", join, (totals, result), launch.node)]


def _behind_parts(target: Operand) -> Operand:
    """A lone result still has a stride, since an axis with none would count as folded."""
    return target._replace(strides=(0, *(step or 1 for step in target.strides)))

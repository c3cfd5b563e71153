"""Pieces of C that every generated function shares."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flux.backends.cpu.building import Function
from flux.compiler.codegen.source import Lines, block, offset, round_up, with_sizes_numbered
from flux.compiler.kernels import C_TYPES, FOLD_LANES, Kernel, Operand
from flux.compiler.statements import Kind
from flux.core.sizes import Size

VECTOR = FOLD_LANES
"""The most elements that loops are laid out to take at once."""
OWN_SLOT = "const i64 slot = lane;"
MOST_TASKS = 64
TASK_WORK = 100_000
"""Elements times statements. With less, waking another thread costs more than it saves."""
SCRATCH_BYTES = 4 * 2**20
"""What each thread may use within one task. As much again follows, for the chunks of a band."""


class Routine(NamedTuple):
    """A kernel, ready to build."""

    function: Function | None
    sizes: tuple[Size, ...]
    """Those that vary. The function takes a table of them after its operands."""
    phases: tuple[int, ...]
    """The number of tasks in each phase. A phase ends before the next begins."""
    workspace_bytes: int = 0
    driver: Function | None = None
    """For a matrix product: what runs the tasks, and calls ``function`` on each block."""
    geometry: tuple[int, ...] = ()


def function(
    kernel: Kernel, lines: Lines, parameters: str = "i64 task, char *scratch", first: int = 0
) -> tuple[Function, tuple[Size, ...]]:
    """Put the loops of a kernel in a function, whose ``args`` are its operands from ``first``."""
    types = {i: C_TYPES[o.dtype] for i, o in enumerate(kernel.operands) if o.dtype is not None}
    taken = [i for i in types if i >= first]
    pointers = (f"{types[i]} *const a{i} = ({types[i]} *)args[{at}];" for at, i in enumerate(taken))
    lines, sizes = with_sizes_numbered([*kernel.setup, *lines], "size")
    given = (f"const i64 size{i} = ((i64 *)args[{len(taken)}])[{i}];" for i in range(len(sizes)))
    body = ["int bad = 0;", *pointers, *given, *lines, "return bad;"]
    return Function("\n".join(block(f"int KERNEL(char **args, {parameters})", body))), sizes


def loop(name: str, start: object, stop: object, *parts: Lines) -> Lines:
    return block(f"for (i64 {name} = {start}; {name} < {stop}; {name}++)", *parts)


def vector_loop(stop: object, inside: Lines, has_checks: bool = False, name: str = "lane") -> Lines:
    """Return a loop with the promise that its rounds are independent."""
    return ["#pragma omp simd" + " reduction(|:bad)" * has_checks, *loop(name, 0, stop, inside)]


def covering_loop(count: int, inside: Lines, has_checks: bool) -> Lines:
    """Return a loop over ``count`` lanes in whole vectors, the last of which steps back to fit.

    So a ragged end costs one vector and no scalar code, but its lanes are visited twice. Each
    visit has its own ``slot``, of ``slots(count)``.
    """
    width = _width_within(count)
    if count % width == 0:
        return vector_loop(count, [OWN_SLOT, *inside], has_checks)
    start = f"const i64 start = least(first, {count - width});"  # inside, GCC would gather
    lane = "const i64 slot = first + i, lane = start + i;"
    head = f"for (i64 first = 0; first < {count}; first += {width})"
    unroll = ['_Pragma("GCC unroll 4")'] if count <= 4 * width else []
    return [*unroll, *block(head, [start], vector_loop(width, [lane, *inside], has_checks, "i"))]


def slots(count: int) -> int:
    return round_up(count, _width_within(count))


def _width_within(count: int) -> int:
    return count if count < 4 else min(VECTOR, 1 << count.bit_length() - 1)


def may_repeat(kernel: Kernel) -> bool:
    """Tell whether an element may be computed twice: nothing that it stores is also read."""
    return all(s.kind is Kind.STORE for s in kernel.body if s.operand in kernel.stores)


def offsets(operands: Iterable[tuple[int, Operand]], indices: Sequence[str]) -> Lines:
    return [f"const i64 o{i} = {offset(indices, operand.strides)};" for i, operand in operands]

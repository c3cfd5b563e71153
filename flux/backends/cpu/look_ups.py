"""What a kernel looks up once for each row, outside the loop over its elements."""

from flux.backends.cpu.source import loop, offsets
from flux.compiler.codegen.source import Lines
from flux.compiler.kernels import Kernel
from flux.compiler.statements import Kind, Statement
from flux.core.sizes import is_fixed, is_same
from flux.dtypes import kind_of

_ROWS_AHEAD = 16
_LINE_BYTES = 64
_MOST_LINES = 8
"""Of one row. By then the processor has seen where it is going."""


def row_loads(kernel: Kernel, axis: int) -> list[Statement]:
    """Return the loads that are the same all along ``axis``.

    Inside the loop, an index would leave it scalar, as a compiler fears that a store changes it.
    A mask would narrow its vectors, as their lanes are counted in bytes.
    """
    loads = (s for s in kernel.body if s.kind is Kind.LOAD and not s.reads)
    return [s for s in loads if is_same(_strides(kernel, s)[axis], 0)]


def evaluated(kernel: Kernel, loads: list[Statement], indices: list[str]) -> Lines:
    return [*_offsets(kernel, loads, indices), *map(str, loads)]


def prefetches(kernel: Kernel, indices: list[str], axis: int, width: int) -> Lines:
    """Ask for the rows to come. The processor cannot foresee them, and would mostly be waiting."""
    loads = {s.result: s for s in row_loads(kernel, axis)}
    lines: Lines = []
    for access in (s for s in kernel.body if s.operand is not None and s.operand in kernel.tables):
        dtype = kernel.operands[access.operand].dtype  # type: ignore[index]
        own = [loads[name] for name in _indices(access) if name in loads]
        if dtype is None or kind_of(dtype) != "f" or not own or len(own) < len(_indices(access)):
            continue
        line = _LINE_BYTES // dtype.itemsize
        if not (is_same(_strides(kernel, access)[axis], 1) and is_fixed(width) and width >= line):
            continue
        steps = (pair for s in own for pair in enumerate(_strides(kernel, s)))
        rows = max(a for a, step in steps if not is_same(step, 0))
        later, span = [*indices], min(width, _MOST_LINES * line)
        later[rows] = f"least({indices[rows]} + {_ROWS_AHEAD}, {kernel.shape[rows]} - 1)"
        element = access.code if access.kind is Kind.LOAD else access.result
        lane = f"const i64 lane = least(line * {line}, {span - 1});"  # a row may start mid-line
        inside = [lane, *_offsets(kernel, [access, *own], later), *map(str, own)]
        lines += loop("line", 0, span // line + 1, inside, [f"__builtin_prefetch(&{element});"])
    return lines


def _indices(access: Statement) -> tuple[str, ...]:
    return access.reads if access.kind is Kind.LOAD else access.reads[:-1]


def _strides(kernel: Kernel, access: Statement) -> tuple[int, ...]:
    assert access.operand is not None
    return kernel.operands[access.operand].strides


def _offsets(kernel: Kernel, accesses: list[Statement], indices: list[str]) -> Lines:
    used = {s.operand for s in accesses}
    return offsets(((i, o) for i, o in enumerate(kernel.operands) if i in used), indices)

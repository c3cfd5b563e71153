"""C for the statements that finish a matrix product, one block at a time."""

from flux.backends.cpu.building import Function
from flux.backends.cpu.look_ups import evaluated, row_loads
from flux.backends.cpu.one_vector import one_vector
from flux.backends.cpu.source import (
    OWN_SLOT,
    VECTOR,
    covering_loop,
    function,
    loop,
    may_repeat,
    offsets,
    vector_loop,
)
from flux.compiler.codegen.source import Lines, block, unravel
from flux.compiler.kernels import C_TYPES, Kernel
from flux.core.sizes import Size, is_fixed


def epilogue_of(kernel: Kernel) -> tuple[Function, tuple[Size, ...]]:
    """Return what finishes a block. The block's sizes are its arguments."""
    dtype, rows = kernel.operands[0].dtype, dict(enumerate(kernel.shape[:-1]))
    assert dtype is not None
    real, operands = C_TYPES[dtype], list(enumerate(kernel.operands))[2:]
    indices = [*(f"i{axis}" for axis in rows), "(n0 + left + lane)"]
    hoisted = row_loads(kernel, len(rows))
    element = [f"const {real} product = c[row * c_row + left + lane];"]
    element += offsets(operands, indices)
    element += (str(statement) for statement in kernel.body if statement not in hoisted)
    each_row = evaluated(kernel, hoisted, indices), _each_column(kernel, indices, element)
    lines = loop("row", 0, "rows", unravel("(m0 + row)", rows), *each_row)
    if kernel.has_checks:  # gathering the lanes' flags costs more than a row, so it is done once
        gather = vector_loop(VECTOR, ["bad |= failed[lane];"], has_checks=True)
        lines = [f"int failed[{VECTOR}] = {{0}};", *lines, *gather]
    parameters = f"i64 m0, i64 n0, i64 rows, i64 columns, {real} *c, i64 c_row"
    epilogue, sizes = function(kernel, lines, parameters, first=2)
    comment = "/* Finishes one block c of a product from matmul.c. */"
    return Function(f"{comment}\n{epilogue.source}"), sizes


def _each_column(kernel: Kernel, indices: list[str], element: Lines) -> Lines:
    """Return a loop over a row of a block. Where it may, its last vector steps back to fit."""
    n = kernel.shape[-1]
    if kernel.has_checks:
        element = ["int bad = 0;", *element, "failed[slot] |= bad;"]
    if may_repeat(kernel) and is_fixed(n) and n < VECTOR:
        return block("", ["const i64 left = 0;"], covering_loop(n, element, has_checks=False))
    inside = [OWN_SLOT, *element]
    if may_repeat(kernel):
        left = f"least(first, columns - least({VECTOR}, {n}))"  # inside, GCC would gather
        lanes = one_vector(kernel, len(indices) - 1, indices, inside, has_checks=False)
    else:
        left, lanes = "first", vector_loop(f"least({VECTOR}, columns - first)", inside)
    head = f"for (i64 first = 0; first < columns; first += {VECTOR})"
    return block(head, [f"const i64 left = {left};"], lanes)

"""C for the statements that finish a matrix product, one block at a time."""

from flux.backends.cpu.building import Function
from flux.backends.cpu.source import (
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
    indices = [*(f"i{axis}" for axis in rows), "(n0 + lane)"]
    element = [f"const {real} product = c[row * c_row + lane];", *offsets(operands, indices)]
    element += map(str, kernel.body)
    lines = loop("row", 0, "rows", unravel("(m0 + row)", rows), _each_column(kernel, element))
    if kernel.has_checks:  # gathering the lanes' flags costs more than a row, so it is done once
        gather = vector_loop(VECTOR, ["bad |= failed[lane];"], has_checks=True)
        lines = [f"int failed[{VECTOR}] = {{0}};", *lines, *gather]
    parameters = f"i64 m0, i64 n0, i64 rows, i64 columns, {real} *c, i64 c_row"
    epilogue, sizes = function(kernel, lines, parameters, first=2)
    comment = "/* Finishes one block c of a product from matmul.c. */"
    return Function(f"{comment}\n{epilogue.source}"), sizes


def _each_column(kernel: Kernel, element: Lines) -> Lines:
    """Return a loop over a row of a block. Where it may, its last vector steps back to fit."""
    n = kernel.shape[-1]
    steps_back = is_fixed(n) and may_repeat(kernel)
    if kernel.has_checks:
        element = ["int bad = 0;", *element, "failed[slot] |= bad;"]
    if steps_back and n <= VECTOR:
        return covering_loop(n, element, has_checks=False)
    start = f"least(first, columns - {VECTOR})" if steps_back else "first"
    count = VECTOR if steps_back else f"least({VECTOR}, columns - first)"
    lanes = vector_loop(count, ["const i64 lane = start + slot;", *element], name="slot")
    head = f"for (i64 first = 0; first < columns; first += {VECTOR})"
    return block(head, [f"const i64 start = {start};"], lanes)  # inside, GCC would gather

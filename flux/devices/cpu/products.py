"""C for a matrix product: a choice of tile and blocks for ``matmul.c``, and the epilogue."""

import math
from typing import NamedTuple

import numpy as np

from flux.compiler.kernels import C_TYPES, Kernel
from flux.devices.cpu.building import Function, template
from flux.devices.cpu.source import (
    MOST_TASKS,
    SCRATCH_BYTES,
    Routine,
    block,
    ceil_div,
    loop,
    offsets,
    pointers,
    round_up,
    unravel,
    vector_loop,
)
from flux.devices.cpu.toolchain import Target

_TASK_WORK = 250_000
"""Multiply-adds. With less, waking another thread costs more than it saves."""
_STRIP_BYTES = 32 * 1024
"""Of the right operand, to stay in the first-level cache while tiles pass over it."""
_STREAM_BYTES = 2**21
"""A left operand larger than this is taken to come from memory, and is prefetched."""


class Geometry(NamedTuple):
    """Lengths and strides in elements, in the order of ``struct geometry``."""

    m: int
    n: int
    k: int
    a_row: int
    a_column: int
    b_row: int
    b_column: int
    stacks: int
    block_m: int
    block_n: int
    block_k: int
    part_k: int
    packs_a: int
    packs_b: int
    ahead: int
    ahead_row: int
    ahead_step: int
    """A tile prefetches from ``ahead + first row * ahead_row`` past the left operand's block, and
    moves on by ``ahead_step`` for each step of the inner axis."""


class Tile(NamedTuple):
    rows: int
    vectors: int
    width: int


def render_product(kernel: Kernel, target: Target) -> Routine:
    a, b = kernel.operands[:2]
    assert a.dtype is not None
    real, stack = C_TYPES[a.dtype], kernel.shape[:-2]
    tile = _tile(kernel.shape[-1], target.vector_bytes // a.dtype.itemsize, target.registers)
    g = _geometry(kernel, tile, a.dtype.itemsize)
    definitions = (
        f"typedef {'float' if real == 'f32' else 'double'} real;\n"
        f"#define VECTOR_BYTES {target.vector_bytes}\n"
        f"#define ROWS {tile.rows}\n#define VECTORS {tile.vectors}\n"
    )
    driver = Function(definitions + template("matmul.c"), flags=("-ffp-contract=fast",))
    places = np.indices(stack).reshape(len(stack), g.stacks).T
    starts = places @ np.array([a.strides[:-2], b.strides[:-2]], np.int64).T
    count = g.stacks * ceil_div(g.m, g.block_m) * ceil_div(g.n, g.block_n)
    parts = ceil_div(g.k, g.part_k)
    phases = (count,) if parts == 1 else (parts * count, count)
    workspace = 0 if parts == 1 else parts * count * g.block_m * g.block_n * a.dtype.itemsize
    return Routine(
        _epilogue(kernel, real, g), phases, workspace, driver, (*g, *starts.ravel().tolist())
    )


def _tile(columns: int, lanes: int, registers: int) -> Tile:
    """Choose as many sums as fit in the registers, in a shape that wastes few columns."""
    padding = round_up(columns, 4 * lanes) - round_up(columns, 2 * lanes)
    if registers >= 32 and padding * 8 <= columns:
        return Tile(6, 4, 4 * lanes)
    return Tile(8 if registers >= 32 else 6, 2, 2 * lanes)


def _geometry(kernel: Kernel, tile: Tile, itemsize: int) -> Geometry:
    assert kernel.product is not None
    (*stack, m, n), k = kernel.shape, kernel.product.depth
    (a_row, a_column), (b_row, b_column) = (o.strides[-2:] for o in kernel.operands[:2])
    stacks = math.prod(stack)
    tasks = max(1, min(MOST_TASKS, stacks * m * max(n, tile.width) * k // _TASK_WORK))
    is_narrow = n <= tile.width
    is_transposed = a_row == 1 and a_column > 1
    packs_a = is_transposed and n > 2 * tile.width
    packs_b = not (b_column == 1 and n % tile.width == 0 and b_row <= 2 * tile.width)
    streams = is_narrow and m * k * itemsize > _STREAM_BYTES

    block_k = _STRIP_BYTES // (tile.width * itemsize)
    block_m, block_n, ahead = 264, 256, (0, 0, 1)
    if streams and is_transposed and a_column == m:  # whole rows of memory, a few at a time
        block_m, block_k = min(m, 1024), 32
        ahead = (block_k * a_column, block_k, tile.rows) if block_m == m else ahead
    elif is_narrow and is_transposed:  # a later tile's cache lines, which lie far apart
        ahead = 2 * tile.rows, 1, a_column
    elif is_narrow and not is_transposed and k <= 8 * block_k:  # nothing to reuse: one pass
        block_k = k
        ahead = (2 * tile.rows * k, k, tile.rows) if (a_row, a_column) == (k, 1) else ahead
    block_m, block_n = _even(m, block_m, tile.rows), _even(n, block_n, tile.width)
    block_k = _even(k, block_k, 1)

    def count() -> int:
        return stacks * ceil_div(m, block_m) * ceil_div(n, block_n)

    # A long inner axis is cut first, since smaller blocks would each read all of it again.
    parts = max(1, min(tasks // count(), k // max(4 * block_k, 2048)))
    while count() * parts < min(tasks, 16):
        if block_n > tile.width and (not packs_a or block_n > 128):
            block_n = _even(n, block_n // 2, tile.width)
        elif block_m > (8 if packs_b else 2) * tile.rows:
            block_m = _even(m, block_m // 2, tile.rows)
        else:
            break
    part_k = round_up(ceil_div(k, parts), block_k)
    scratch = block_m * block_n + block_k * (tile.width + packs_a * block_m)
    assert scratch * itemsize <= SCRATCH_BYTES
    strides = a_row, a_column, b_row, b_column
    blocking = block_m, block_n, block_k, part_k, packs_a, packs_b, *ahead
    return Geometry(m, n, k, *strides, stacks, *blocking)


def _even(length: int, most: int, unit: int) -> int:
    """Return a block size, near ``most`` and a multiple of ``unit``, that leaves no sliver."""
    return round_up(ceil_div(length, ceil_div(length, max(most // unit, 1) * unit)), unit)


def _epilogue(kernel: Kernel, real: str, g: Geometry) -> Function:
    stack = dict(enumerate(kernel.shape[:-2]))
    operands = list(enumerate(kernel.operands))[2:]
    indices = [*(f"i{axis}" for axis in stack), "(m0 + row)", "(n0 + lane)"]
    element = [f"const {real} product = c[row * {g.block_n} + lane];", *offsets(operands, indices)]
    is_even = g.n <= g.block_n or g.n % g.block_n == 0
    lanes = vector_loop(min(g.n, g.block_n) if is_even else "columns", element, kernel.body)
    lines = block(
        f"int KERNEL(char **args, i64 stack, i64 m0, i64 n0, i64 rows, i64 columns, {real} *c)",
        ["int bad = 0;", *pointers(operands), *kernel.setup, *unravel("stack", stack)],
        loop("row", 0, "rows", lanes),
        ["return bad;"],
    )
    return Function("\n".join(["/* Finishes one block c of a product from matmul.c. */", *lines]))

"""How the work of a matrix product is laid out, as data for ``matmul.c``.

Only ``parts_of`` bears on the result. All the rest is a matter of speed.
"""

from enum import IntEnum
from typing import NamedTuple

from flux.backends.cpu.source import MOST_TASKS, VECTOR
from flux.backends.cpu.toolchain import Target
from flux.compiler.codegen.source import ceil_div, round_up
from flux.compiler.kernels import Product
from flux.compiler.matrix_operands import Axis, Matrix
from flux.core.primitive import DType
from flux.dtypes import is_half, wide_dtype

ROWS, THIN_ROWS = 6, 8
"""Of a tile, and of one that is at most half as wide, which needs more to keep the adders busy."""
FEW_ROWS = 8
"""With no more, a product takes as long as its right operand takes to come from memory."""
_SEGMENT = 512
"""Terms that are added one by one: few enough to keep rounding errors as small as BLAS's."""
_TASK_WORK = 250_000
"""Multiply-adds. With less, waking another thread costs more than it saves."""
_ENOUGH_TASKS, _TASKS_A_THREAD = 16, 3
_BLOCK_M, _BLOCK_N = 264, 256
"""The most of the result that a task takes, to stay in the second-level cache."""
_SHORTEST_CUT, _SHORTEST_PART, _LONG_PART = 1024, 256, 2048
"""Of the inner axis. Adding up short parts costs little beside computing them, and long nothing."""
_STRIP_BYTES = 32 * 1024
"""Of the right operand, to stay in the first-level cache while tiles pass over it."""
_SHORT_SIDE = 128
"""Of a result that can stay in the cache while a long operand streams past."""
_CACHED_BYTES, _STREAM_BYTES = 2**18, 2**21
"""An operand that fits the second-level cache with ease, and one that must come from beyond."""
_SHORTEST_RUN = 32
"""Of neighbours along the left operand's rows, among which ``zeros.c`` can find the zeros."""
_LINE_BYTES, _PAGE_BYTES = 64, 4096


class Tile(NamedTuple):
    """The sums that stay in registers, beside one row of a strip of the right operand."""

    vectors: int
    stored: DType
    """Of the right operand as it is stored."""
    target: Target

    @staticmethod
    def of(columns: int, stored: DType, target: Target) -> "Tile":
        """Take the widest that the columns need. The last strip may get a narrower one."""
        needed = ceil_div(columns * wide_dtype(stored).itemsize, target.vector_bytes)
        return Tile(min(needed, most_vectors(target)), stored, target)

    @property
    def dtype(self) -> DType:
        return wide_dtype(self.stored)

    @property
    def rows(self) -> int:
        return THIN_ROWS if 2 * self.vectors <= most_vectors(self.target) else ROWS

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.dtype.itemsize

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def depth(self) -> int:
        """Steps of the inner axis in a block: a power of two, so that blocks fill a segment."""
        most = min(_STRIP_BYTES // (self.vectors * self.target.vector_bytes), _SEGMENT)
        return 1 << most.bit_length() - 1


def most_vectors(target: Target) -> int:
    return 4 if target.registers >= 32 else 2


class Way(IntEnum):
    """How tiles prefetch: all straight on through an operand, or each down a line of a strip.

    That strip lies below the one in use, or is the next to be used.
    """

    THROUGH_A, THROUGH_B, DOWN_B, NEXT_STRIP = range(4)


_Triple = tuple[int, int, int]


class Blocking(NamedTuple):
    """Lengths in elements, in the order of ``struct geometry``. It starts with only the cut."""

    stacks: int
    m: int
    n: int
    k: int
    part_k: int
    segment_k: int
    block_m: int = 0
    block_n: int = 0
    block_k: int = 0
    width: int = 0
    """Of a strip of the right operand."""
    panel_m: int = 0
    """The rows that meet all of a block's strips before the next rows meet any."""
    packs_a: int = 0
    packs_b_from: int = 0
    """The first column whose strip is copied before it is read."""
    way: int = Way.THROUGH_A
    distance: int = 0
    step_bytes: int = 0
    """Tiles prefetch from ``distance`` past what they read, and move on with each step."""
    task_blocks: int = 1
    is_turned: int = False
    """Whether the rest describes ``b.T @ a.T``, each block of which is then transposed."""
    skips_zeros: int = False
    """Whether each task looks if the left operand is mostly zeros."""

    @property
    def blocks(self) -> int:
        return self.stacks * ceil_div(self.m, self.block_m) * ceil_div(self.n, self.block_n)

    @property
    def phases(self) -> tuple[int, ...]:
        """The tasks that multiply, and if there are several parts, those that then add them."""
        parts, blocks = ceil_div(self.k, self.part_k), self.blocks
        return (ceil_div(blocks, self.task_blocks),) if parts == 1 else (parts * blocks, blocks)

    @property
    def partials(self) -> int:
        """The elements that the parts' results take in the workspace."""
        return 0 if self.part_k >= self.k else self.phases[0] * self.block_m * self.block_n

    @property
    def pieces(self) -> int:
        """The tasks that there would be if one block held a whole result."""
        return self.stacks * ceil_div(self.k, self.part_k)

    def blocked(
        self, block: _Triple, width: int, panel_m: int, packing: tuple[bool, int], ahead: _Triple
    ) -> "Blocking":
        """Return it with the blocks that it lacked."""
        block_m, block_n, block_k = block
        while block_n < self.n and 0 < self.n % block_n < VECTOR:  # an epilogue takes whole vectors
            block_n += width
        block = block_m, block_n, min(block_k, self.part_k)
        each = _TASK_WORK // _work(block_m, block_n, self.k) if self.part_k == self.k else 1
        cut = self.stacks, self.m, self.n, self.k, self.part_k, self.segment_k
        return Blocking(*cut, *block, width, panel_m, *packing, *ahead, max(each, 1))


def parts_of(stacks: int, m: int, n: int, k: int) -> int:
    """Return how many parts the inner axis is cut into, which tasks may sum side by side.

    Nothing else bears on the order of summation, so this may depend on nothing but the sizes. A
    long axis is cut where the result is small, since smaller blocks would each read all of it.
    """
    if stacks == 1 and m <= FEW_ROWS:  # so that each task reads whole rows of a weight
        parts = min(_work(m, n, k) // _TASK_WORK, k // 64, max(8, k // _LONG_PART), MOST_TASKS)
    elif k < _SHORTEST_CUT or k < 2 * m or k < 2 * n:
        return 1
    else:
        blocks = stacks * ceil_div(m, _BLOCK_M) * ceil_div(n, _BLOCK_N)
        tasks = min(MOST_TASKS, stacks * _work(m, n, k) // _TASK_WORK)
        short = min(ceil_div(min(tasks, _ENOUGH_TASKS), blocks), k // _SHORTEST_PART)
        parts = max(short, min(tasks // blocks, k // _LONG_PART))
    return 1 << max(parts, 1).bit_length() - 1  # to share evenly


def tasks_for(threads: int) -> int:
    """Return enough tasks to even out the threads' work. More would pack the same strips again."""
    return min(_TASKS_A_THREAD * threads, _ENOUGH_TASKS)


def blocking(
    product: Product, n: int, tile: Tile, most_tasks: int, is_coarse: bool = False
) -> Blocking:
    """Lay out the work. One task is a band's chunk, and no product that is cut joins a band."""
    (a, b), stacks, m, k = product, product.stacks, product.rows, product.depth
    part_k = ceil_div(k, parts_of(stacks, m, n, k)) if most_tasks > 1 else k
    cut, size = Blocking(stacks, m, n, k, part_k, min(part_k, _SEGMENT)), tile.dtype.itemsize
    tasks = max(1, min(most_tasks, stacks * _work(m, n, k) // _TASK_WORK))
    if is_coarse:
        return _in_pairs(tile, cut, tasks)
    is_long = k >= _SHORTEST_CUT and max(m, n) * k * size > _STREAM_BYTES
    streams = is_long and min(m, n) <= _SHORT_SIDE and _lies_along(a.rows, a.columns)
    if streams and m > n and not is_half(tile.stored):  # vectors along the long side waste no lanes
        turned = Product(*(Matrix(x.stack, x.columns, x.rows) for x in (b, a)))
        tile = Tile.of(m, tile.dtype, tile.target)
        return _along_rows(turned, tile, cut._replace(m=n, n=m), tasks)._replace(is_turned=True)
    if (streams or m <= FEW_ROWS) and _lies_along(b.columns, b.rows):
        return _along_rows(product, tile, cut, tasks)
    if m <= FEW_ROWS and part_k <= _SEGMENT and n >= tasks * VECTOR:
        cut = cut._replace(part_k=k)  # short parts add up as segments do, with no second phase
    most_rows = 4 * FEW_ROWS if k * n * size > _CACHED_BYTES else FEW_ROWS
    if m <= most_rows and _lies_along(b.rows, b.columns):
        return _along_columns(product, tile, cut, tasks)
    return _in_blocks(product, tile, cut, tasks)


def reads_in_place(b: Matrix, tile: Tile) -> bool:
    """Tell whether the strips of a right operand are whole, and close to packed already."""
    (size, step), is_near = b.columns[-1], 0 <= b.rows[-1].stride <= 2 * tile.width
    is_whole = size % (tile.width if b.columns[1:] else tile.lanes) == 0
    return len(b.rows) == 1 and step == 1 and is_whole and is_near and not is_half(tile.stored)


def _along_rows(product: Product, tile: Tile, cut: Blocking, tasks: int) -> Blocking:
    """For ``x @ W`` with a small result: read ``W`` once, several whole rows at a time."""
    m, n, size, width = round_up(cut.m, 2), cut.n, tile.stored.itemsize, tile.width
    stride, strips = product.b.rows[0].stride, ceil_div(n, width)
    shares = ceil_div(tasks, cut.pieces)
    if m <= FEW_ROWS:  # memory sets the pace, and short pieces of rows are slower to come
        shares = min(shares, max(n * size // _PAGE_BYTES, 2 // cut.pieces, 1))
    widest = min(4096, 2 * _CACHED_BYTES // (m * tile.dtype.itemsize))
    block_n = _even(n, min(ceil_div(strips, shares) * width, widest), width)
    fewest = 8 if cut.k * n * size > _CACHED_BYTES else 32
    block_k = min(max(4 * m, fewest), 64) if strips > 1 else tile.depth
    distance, packs_from = block_k * stride, n - n % width if n % tile.lanes else n
    if is_half(tile.stored) or (m > 2 * FEW_ROWS and _collides(stride * size)):
        packs_from = 0
    if block_n >= stride:
        ahead = Way.THROUGH_B, distance, ceil_div(stride * size, strips * ceil_div(m, tile.rows))
    else:
        ahead = Way.DOWN_B, distance, stride * size
    return cut.blocked((m, block_n, block_k), width, m, (False, packs_from), ahead)


def _along_columns(product: Product, tile: Tile, cut: Blocking, tasks: int) -> Blocking:
    """For a few rows times ``W.T``: turn a few whole rows of ``W`` at a time, in the cache."""
    m, n, size, block_k = round_up(cut.m, 2), cut.n, tile.stored.itemsize, 4096
    tile = tile._replace(vectors=min(tile.vectors, _LINE_BYTES // tile.target.vector_bytes))
    stride, width = product.b.columns[0].stride, tile.width
    block_n = _even(n, min(round_up(ceil_div(n * cut.pieces, tasks), width), 1024), width)
    passes = tile.vectors + ceil_div(m, tile.rows)  # down a strip, to turn it and then to multiply
    step = ceil_div(width * size, passes) if stride == cut.part_k <= block_k else 0
    ahead = Way.THROUGH_B, width * stride, step
    return cut.blocked((m, block_n, block_k), width, m, (False, 0), ahead)


def _in_blocks(product: Product, tile: Tile, cut: Blocking, tasks: int) -> Blocking:
    (a, b), (_, m, n, k, part_k, *_) = product, cut
    size, width, rows = tile.dtype.itemsize, tile.width, tile.rows
    a_row, a_column, b_row = a.rows[-1].stride, a.columns[-1].stride, b.rows[-1].stride
    is_transposed = a_row == 1 and a_column > 1
    packs_a = is_transposed and n > 2 * width and _collides(a_column * size) and _ascends(a)
    packs_b = not reads_in_place(b, tile)
    is_narrow = n <= (width if packs_b else max(2 * width, 64))

    block_m, block_k, panel_m, ahead = _BLOCK_M, tile.depth, 0, (Way.THROUGH_A, 0, 0)
    if is_narrow and not is_transposed and part_k <= 8 * block_k:  # nothing to reuse: one pass
        block_k, panel_m = part_k, 0 if packs_b else rows
        if (a_row, a_column) == (part_k, 1):
            ahead = Way.THROUGH_A, 2 * rows * a_row, ceil_div(rows * size, ceil_div(n, width))
    elif len(b.rows) == b.columns[-1].stride == 1 and k * n * size > _CACHED_BYTES:
        ahead = Way.NEXT_STRIP, 0, b_row * tile.stored.itemsize

    block_m, block_n = _even(m, block_m, rows), _even(n, _BLOCK_N, width)
    while cut.pieces * ceil_div(m, block_m) * ceil_div(n, block_n) < tasks:
        is_tall = block_m > _BLOCK_M // 2  # and then it keeps the two strips that zeros.c needs
        narrowest = 128 if packs_a else 2 * width if is_tall else width
        if block_n > narrowest and not is_narrow:
            block_n = _even(n, max(block_n // 2, narrowest), width)
        elif block_m > (8 if packs_b else 2) * rows:
            block_m = _even(m, block_m // 2, rows)
        else:
            break
    packing = packs_a, 0 if packs_b else n
    blocks = cut.blocked((block_m, block_n, block_k), width, panel_m or block_m, packing, ahead)
    return blocks._replace(skips_zeros=a_column == 1 and a.columns[-1].size >= _SHORTEST_RUN)


def _in_pairs(tile: Tile, cut: Blocking, tasks: int) -> Blocking:
    """Each block packs both operands, so blocks stay square, and are cut only for a few threads."""
    m, n, rows, width = cut.m, cut.n, tile.rows, tile.width
    block_m, block_n = _even(m, _BLOCK_M, rows), _even(n, 2 * _BLOCK_N, width)
    while cut.pieces * ceil_div(m, block_m) * ceil_div(n, block_n) < min(tasks, _ENOUGH_TASKS // 2):
        if block_n >= block_m and block_n > 2 * width:
            block_n = _even(n, block_n // 2, width)
        elif block_m > 2 * width:
            block_m = _even(m, block_m // 2, rows)
        else:
            break
    block = block_m, block_n, 2 * tile.depth
    return cut.blocked(block, width, block_m, (True, 0), (Way.THROUGH_A, 0, 0))


def _lies_along(axis: Axis, other: Axis) -> bool:
    """Tell whether a matrix is evenly spaced, with its neighbours in memory along ``axis``."""
    return len(axis) == len(other) == axis[0].stride == 1


def _work(m: int, n: int, k: int) -> int:
    """Count multiply-adds, with those that the idle rows and lanes of a tile could have done."""
    return max(m, FEW_ROWS) * max(n, VECTOR) * k


def _collides(stride_bytes: int) -> bool:
    """Tell whether lines so far apart share a few sets of the cache, and so evict each other."""
    return stride_bytes % 1024 == 0


def _ascends(a: Matrix) -> bool:
    """Tell whether each row starts after the one before, as ``pack_a`` takes for granted."""
    reach = 0
    for size, stride in reversed(a.rows):
        if stride <= reach:
            return False
        reach += (size - 1) * stride
    return True


def _even(length: int, most: int, unit: int) -> int:
    """Return a block size, near ``most`` and a multiple of ``unit``, that leaves no sliver."""
    return round_up(ceil_div(length, ceil_div(length, max(most // unit, 1) * unit)), unit)

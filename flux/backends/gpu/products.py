"""Matrix products as launches of ``matmul.c`` and ``small_matmul.c``."""

import math
from collections.abc import Iterator
from string import Template

import numpy as np

from flux.backends.gpu.source import Call, Hardware, Routine, needs_wide_offsets
from flux.compiler.codegen.source import ceil_div, template
from flux.compiler.codegen.writer import KernelWriter
from flux.compiler.graph import Node
from flux.compiler.kernels import C_TYPES, Fold, Kernel, Operand
from flux.compiler.program import Home, Launch, MatrixProduct, Ref
from flux.core.sizes import computed_each, is_fixed, is_same, present
from flux.dtypes import SINGLE, is_half
from flux.ops.elementwise import Cast
from flux.ops.shapes import Layout

_SIDE, _FEW_ROWS = 16, 64
_SHORTEST_PART = 128
"""Terms of the inner axis that are worth a group of their own."""
_STRETCH_BYTES = 1024
"""Of one row of a small product's operand. Two operands' tiles then take 34 KiB of a group's 48."""
_SHORTEST, _LONGEST, _TILES_A_UNIT = 16, 1024, 2


def stacked(product: MatrixProduct, axes: int) -> Iterator[MatrixProduct]:
    """Restate ``product`` with so many axes of stack: as several products, if it has more."""
    refs = product.refs
    operands = tuple(Operand(ref.dtype, ref.layout.strides[:-2]) for ref in refs)
    merged = Kernel(refs[2].layout.shape[:-2], operands, (), ()).with_merged_axes()
    shape = (1,) * axes + merged.shape
    order = sorted(range(len(shape)), key=shape.__getitem__)
    looped, kept = order[:-axes], order[-axes:]
    for index in np.ndindex(*(shape[axis] for axis in looped)):
        parts = []
        for ref, operand in zip(refs, merged.operands, strict=True):
            strides, whole = (0,) * axes + operand.strides, ref.layout
            layout = Layout(
                (*(shape[axis] for axis in kept), *whole.shape[-2:]),
                (*(strides[axis] for axis in kept), *whole.strides[-2:]),
                whole.offset + sum(i * strides[a] for i, a in zip(index, looped, strict=True)),
            )
            parts.append(ref.seen_as(layout))
        yield product._replace(refs=(parts[0], parts[1], parts[2]))


def widened_first(product: MatrixProduct) -> tuple[Launch, MatrixProduct] | None:
    """Return a copy of a matrix of halves, and the product with that, if many rows repay it."""
    a, b, c = product.refs
    *stack, depth, columns = b.layout.shape
    if any(b.layout.strides[:-2]) or a.layout.shape[-2] <= _FEW_ROWS:
        return None
    source = b.seen_as(Layout((depth, columns), b.layout.strides[-2:], b.layout.offset))
    wide = Ref.fresh(Home.TEMPORARY, (depth, columns), SINGLE)
    if abs(source.layout.strides[0]) < abs(source.layout.strides[1]):
        wide = wide.seen_as(Layout((depth, columns), (1, depth)))
    writer = KernelWriter((depth, columns), dict[Node, Ref]().__getitem__, set())
    writer.store(wide, writer.apply(Cast(SINGLE), (b.dtype, SINGLE), [writer.load(source)]))
    refs = a, wide.spread((*stack, depth, columns)), c
    return writer.finish(product.node, "widen"), product._replace(refs=refs)


def tiled(product: MatrixProduct, hardware: Hardware) -> list[Call | Launch]:
    """Return the launches for a product with two axes of stack."""
    a, b, c = product.refs
    *stack, rows, columns = shape = c.layout.shape
    depth = a.layout.shape[-1]
    given = math.prod(stack), rows, columns, depth, hardware
    parts, part_depth = computed_each(2, _cut, *given)
    high, wide, _ = _tile(*present(given))  # any tile gives the same sums
    tiles = math.prod(stack) * ceil_div(rows, _SIDE * high) * ceil_div(columns, _SIDE * wide)
    if is_fixed(depth) and depth < 2 * _SHORTEST_PART:
        parts = 1
    into = c if is_same(parts, 1) else Ref.fresh(Home.TEMPORARY, (parts, *shape), c.dtype)

    place = "i64" if needs_wide_offsets((a, b, into)) else "i32"
    source = _source("matmul.c", present(product), place=place, rows=high, columns=wide)
    strides = *a.layout.strides, *b.layout.strides, *into.layout.strides[-4:], math.prod(shape)
    sizes = rows, columns, depth, part_depth, parts, stack[1], *strides
    call = Call(product.name, Routine(source, tiles * parts, sizes), (a, b, into), (product,))
    if into is c:
        return [call]
    total = Fold("", "{0} + {1}", "0", C_TYPES[c.dtype])
    kernel = total.joining(into.layout, c.dtype, Operand(c.dtype, (0, *c.layout.strides)))
    return [call, Launch(f"sum of the parts of {product.name}", kernel, (into, c), product.node)]


def _cut(matrices: int, rows: int, columns: int, depth: int, hardware: Hardware) -> tuple[int, int]:
    """Return how many parts the inner axis is cut into, and their length."""
    tiles = _tile(matrices, rows, columns, depth, hardware)[2]
    parts = max(1, min(4 * hardware.units // tiles, depth // _SHORTEST_PART))
    part_depth = _SIDE * ceil_div(depth, _SIDE * parts)
    return ceil_div(depth, part_depth), part_depth


def _tile(
    matrices: int, rows: int, columns: int, depth: int, hardware: Hardware
) -> tuple[int, int, int]:
    """Return the rows and columns that each thread sums, and how many tiles that makes."""
    for most in 4, 2, 1:
        high, wide = (min(most, 1 if n <= 16 else 2 if n <= 32 else 4) for n in (rows, columns))
        tiles = matrices * ceil_div(rows, _SIDE * high) * ceil_div(columns, _SIDE * wide)
        if tiles * max(1, depth // _SHORTEST_PART) >= hardware.units:
            break
    return high, wide, tiles


def small_product(product: MatrixProduct, hardware: Hardware) -> Call | None:
    """Return a launch for a product so small that cuBLAS, built for throughput, would wait."""
    a, _, c = product.refs
    *stack, rows, columns = c.layout.shape
    depth, tiles = a.layout.shape[-1], ceil_div(rows, _SIDE) * ceil_div(columns, _SIDE)
    is_small = _SHORTEST <= depth <= _LONGEST and tiles <= _TILES_A_UNIT * hardware.units
    if not is_small or math.prod(stack) > 1 or needs_wide_offsets(product.refs):
        return None
    stretch = 64 if depth <= 64 else 128 if depth <= 128 else _STRETCH_BYTES // c.dtype.itemsize
    strides = (step for ref in product.refs for step in ref.layout.strides[-2:])
    source = _source("small_matmul.c", product, turns=stretch // _SIDE)
    routine = Routine(source, tiles, (rows, columns, depth, *strides))
    return Call(product.name, routine, product.refs, (product,))


def _source(name: str, product: MatrixProduct, **words: object) -> str:
    """Fill a template in. It is told whose terms are what lies closer in memory."""
    a, b, _ = (ref.layout.strides for ref in product.refs)
    stored = product.refs[1].dtype
    return Template(template(name, __file__)).safe_substitute(
        words,
        T=C_TYPES[product.refs[2].dtype],
        B=C_TYPES[stored],
        widen=f"from_{stored}" if is_half(stored) else "",
        a_along_terms=int(abs(a[-1]) <= abs(a[-2])),
        b_along_terms=int(abs(b[-2]) < abs(b[-1])),
    )

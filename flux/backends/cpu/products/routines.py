"""A matrix product as a routine: the driver in ``matmul.c``, its geometry, and an epilogue."""

import functools
from typing import NamedTuple

from flux.backends.cpu.building import Function, prelude
from flux.backends.cpu.products.blocking import (
    FEW_ROWS,
    ROWS,
    THIN_ROWS,
    Blocking,
    Tile,
    blocking,
    most_vectors,
)
from flux.backends.cpu.products.epilogues import epilogue_of
from flux.backends.cpu.source import Routine
from flux.backends.cpu.toolchain import Target
from flux.compiler.codegen.source import ceil_div, template
from flux.compiler.kernels import Kernel, Product, Summing
from flux.core.primitive import DType
from flux.core.sizes import computed_each, is_fixed, is_same
from flux.dtypes import is_half, wide_dtype
from flux.tree.leaves import Shape


def tile_for(kernel: Kernel, target: Target) -> Tile:
    dtype = kernel.operands[1].dtype
    assert dtype is not None
    return Tile.of(kernel.shape[-1], dtype, target)


def render_product(kernel: Kernel, target: Target, most_tasks: int) -> Routine:
    product, dtype = kernel.product, kernel.operands[1].dtype
    assert product is not None and dtype is not None
    given = product, kernel.shape[-1], dtype, target, most_tasks, kernel.summing is Summing.COARSE
    multiplying, adding, partials, *g = computed_each(3 + len(Blocking._fields), _work, *given)
    phases = (multiplying,) if is_same(adding, 0) else (multiplying, adding)
    workspace, geometry = partials * wide_dtype(dtype).itemsize, _geometry(Blocking(*g), product)
    driver = _driver(dtype, target, _method_for(product, dtype, kernel.summing))
    return Routine(*epilogue_of(kernel), phases, workspace, driver, geometry)


def _work(
    product: Product, n: int, dtype: DType, target: Target, most_tasks: int, is_coarse: bool
) -> Shape:
    """Return all that depends on the sizes: the tasks of two phases, the workspace, the blocks."""
    g = blocking(product, n, Tile.of(n, dtype, target), most_tasks, is_coarse)
    return *(*g.phases, 0)[:2], g.partials, *g


def render_packing(product: Product, tile: Tile) -> Routine:
    """Return a routine that copies the right operand into the left, as the tile reads it."""
    n, k, width = product.columns, product.depth, tile.width
    g = Blocking(1, 1, n, k, k, k, 1, width, tile.depth, width, 1, False, 0)
    tasks = ceil_div(n, width) * ceil_div(k, g.block_k)
    driver = _driver(tile.stored, tile.target, _METHODS[Summing.IN_ORDER])
    return Routine(None, (), (tasks,), 0, driver, _geometry(g, product))


class _Method(NamedTuple):
    """The files that multiply a block for ``matmul.c``, and a macro that they heed."""

    files: tuple[str, ...]
    macro: str = ""


_METHODS = {
    Summing.IN_ORDER: _Method(("tiles.c", "zeros.c", "blocks.c")),
    Summing.DEALT: _Method(("dots.c",)),
    Summing.COARSE: _Method(("tiles.c", "pairs.c"), "PAIRS"),
}


def _method_for(product: Product, stored: DType, summing: Summing) -> _Method:
    """Choose what is right for all values of the sizes that vary."""
    b, rows = product.b, product.rows
    is_along_memory = is_same(b.rows[0].stride, 1) or is_same(b.columns[0].stride, 1)
    if summing is not Summing.IN_ORDER or not (product.is_even and is_along_memory):
        return _METHODS[summing]
    # Tiles keep up with memory from two rows on, unless they have to widen what they read.
    is_few = rows <= FEW_ROWS if is_fixed(rows) and is_half(stored) else rows == 1
    return _Method(("few_rows.c",), f"HEIGHT {int(rows)}") if is_few else _METHODS[summing]


@functools.cache
def _driver(stored: DType, target: Target, method: _Method) -> Function:
    size = wide_dtype(stored).itemsize
    lanes = target.vector_bytes // size
    real, integer = ("float", "int") if size == 4 else ("double", "long long")
    each_lane = ", ".join(f"f({lane}, x)" for lane in range(lanes))
    macros = [f"LANES {lanes}", f"EACH_LANE(f, x) {each_lane}", stored.name.upper(), method.macro]
    macros += f"ROWS {ROWS}", f"THIN_ROWS {THIN_ROWS}", f"VECTORS {most_vectors(target)}"
    lines = [prelude(), f"typedef {real} real;", f"typedef {integer} integer;"]
    lines += (f"#define {macro}" for macro in macros if macro)
    lines += (template(name, __file__) for name in ("vectors.h", "matmul.c", *method.files))
    return Function("\n".join(lines), flags=("-ffp-contract=fast",))


def _geometry(g: Blocking, product: Product) -> tuple[int, ...]:
    heads: list[int] = []
    runs: list[int] = []
    for axis in (*product.a, *product.b):
        heads += len(runs) // 2, len(axis)
        runs += (word for run in reversed(axis) for word in run)
    return *g, *heads, *runs

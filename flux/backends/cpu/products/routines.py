"""A matrix product as a routine: the driver in ``matmul.c``, its geometry, and an epilogue."""

import functools

from flux.backends.cpu.building import Function, prelude
from flux.backends.cpu.products.blocking import (
    ROWS,
    THIN_ROWS,
    Blocking,
    Tile,
    blocking,
    most_vectors,
    untiled_rows,
)
from flux.backends.cpu.products.epilogues import epilogue_of
from flux.backends.cpu.source import Routine
from flux.backends.cpu.toolchain import Target
from flux.compiler.codegen.source import ceil_div, template
from flux.compiler.kernels import Kernel, Product
from flux.core.primitive import DType
from flux.core.sizes import computed_each, is_same
from flux.dtypes import is_half, wide_dtype
from flux.tree.leaves import Shape


def tile_for(kernel: Kernel, target: Target) -> Tile:
    dtype = kernel.operands[1].dtype
    assert dtype is not None
    return Tile.of(kernel.shape[-1], dtype, target)


def render_product(kernel: Kernel, target: Target, most_tasks: int) -> Routine:
    product, dtype = kernel.product, kernel.operands[1].dtype
    assert product is not None and dtype is not None
    given = product, kernel.shape[-1], dtype, target, most_tasks, kernel.is_coarse
    multiplying, adding, partials, *g = computed_each(3 + len(Blocking._fields), _work, *given)
    phases = (multiplying,) if is_same(adding, 0) else (multiplying, adding)
    workspace, geometry = partials * wide_dtype(dtype).itemsize, _geometry(Blocking(*g), product)
    driver = _driver(dtype, target, untiled_rows(product, dtype), kernel.is_coarse)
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
    return Routine(
        None, (), (tasks,), 0, _driver(tile.stored, tile.target, None), _geometry(g, product)
    )


@functools.cache
def _driver(stored: DType, target: Target, rows: int | None, is_coarse: bool = False) -> Function:
    """Return the driver for any number of ``rows``, or else for just so few."""
    dtype = wide_dtype(stored)
    lanes = target.vector_bytes // dtype.itemsize
    real, integer = ("float", "int") if dtype.itemsize == 4 else ("double", "long long")
    each_lane = ", ".join(f"f({lane}, x)" for lane in range(lanes))
    definitions = (
        f"typedef {real} real;\ntypedef {integer} integer;\n"
        f"#define LANES {lanes}\n#define EACH_LANE(f, x) {each_lane}\n"
    )
    if rows is None:
        definitions += f"#define ROWS {ROWS}\n#define THIN_ROWS {THIN_ROWS}\n"
        definitions += f"#define VECTORS {most_vectors(target)}\n" + "#define PAIRS\n" * is_coarse
        names = ["tiles.c", "pairs.c" if is_coarse else "blocks.c"]
    else:
        definitions += f"#define HEIGHT {rows}\n"
        names = ["few_rows.c"]
    if is_half(stored):
        definitions += f"#define {stored.name.upper()}\n"
    source = (
        prelude()
        + definitions
        + "".join(template(name, __file__) for name in ("vectors.h", "matmul.c", *names))
    )
    return Function(source, flags=("-ffp-contract=fast",))


def _geometry(g: Blocking, product: Product) -> tuple[int, ...]:
    heads: list[int] = []
    runs: list[int] = []
    for axis in (*product.a, *product.b):
        heads += len(runs) // 2, len(axis)
        runs += (word for run in reversed(axis) for word in run)
    return *g, *heads, *runs

"""Packing a right operand once, where many blocks, products or laps would each have packed it."""

from collections import Counter
from itertools import chain
from typing import NamedTuple

from flux.backends.cpu.products.blocking import Tile, blocking, reads_in_place
from flux.backends.cpu.products.routines import tile_for
from flux.backends.cpu.toolchain import Target
from flux.compiler.codegen.source import ceil_div
from flux.compiler.graph import Node
from flux.compiler.kernels import Product, Summing
from flux.compiler.laps import earliest_places
from flux.compiler.matrix_operands import Axis, Matrix, Run
from flux.compiler.program import Home, Launch, Ref, Step
from flux.core.sizes import present, sizes_in
from flux.dtypes import is_half

_FEWEST_REPEATS = 4
_FEW_FOR_HALVES = 32
"""Rows, up to which a wider copy of a weight would cost more to read than it saves."""
_MOST_BYTES = 2**22
"""A larger copy would not stay in the cache, and so would save nothing."""


class Pack(NamedTuple):
    """Copies the last ref into the first, in the order in which ``tile`` reads it."""

    name: str
    product: Product
    tile: Tile
    refs: tuple[Ref, Ref]
    node: Node | None


_Key = tuple[Ref, Matrix, Tile]


def with_packing(steps: list[Step], target: Target, tasks: int) -> list[Step | Pack]:
    keys = [_key(step, target) for step in steps]
    repeats: Counter[_Key] = Counter()
    places = earliest_places(steps, [key and key[0].storage for key in keys])
    for position, (step, key) in enumerate(zip(steps, keys, strict=True)):
        if key is not None and places[position] < position:
            repeats[key] += _FEWEST_REPEATS  # on every lap of a loop
        elif key is not None and isinstance(step, Launch) and step.kernel.product:
            g = blocking(present(step.kernel.product), step.kernel.shape[-1], key[2], tasks)
            repeats[key] += g.stacks * ceil_div(g.m, g.block_m)
    packed: dict[_Key, Ref] = {}
    result: list[list[Step | Pack]] = []  # each step, after what is packed just before it
    for step, key, place in zip(steps, keys, places, strict=True):
        result.append([])
        if key is not None and repeats[key] >= _FEWEST_REPEATS and isinstance(step, Launch):
            (source, _, tile), product = key, step.kernel.product
            assert product is not None
            shape = ceil_div(product.columns, tile.width), product.depth, tile.width
            if key not in packed:
                packed[key] = Ref.fresh(Home.TEMPORARY, shape, tile.dtype)
                name = f"pack over {product.depth, product.columns}"
                result[place].insert(0, Pack(name, product, tile, (packed[key], source), step.node))
            columns: Axis = Run(shape[0], shape[1] * tile.width), Run(tile.width, 1)
            b = Matrix(product.b.stack, (Run(product.depth, tile.width),), columns)
            left, right, *others = step.kernel.operands
            operands = left, right._replace(dtype=tile.dtype), *others
            kernel = step.kernel._replace(operands=operands, product=product._replace(b=b))
            step = step._replace(kernel=kernel, refs=(step.refs[0], packed[key], *step.refs[2:]))
        result[-1].append(step)
    return [*chain.from_iterable(result)]


def _key(step: Step, target: Target) -> _Key | None:
    if not (isinstance(step, Launch) and (product := step.kernel.product)):
        return None
    if step.kernel.summing is not Summing.IN_ORDER or sizes_in((product.b.rows, product.b.columns)):
        return None
    tile, b = tile_for(step.kernel, target), product.b
    is_small = product.depth * product.columns * tile.dtype.itemsize <= _MOST_BYTES
    is_one = not any(run.stride for run in b.stack)
    if is_half(tile.stored) and present(product.rows) <= _FEW_FOR_HALVES:
        return None
    needs_it = is_small and is_one and not reads_in_place(b, tile)
    return (step.refs[1], b._replace(stack=(Run(1, 0),)), tile) if needs_it else None

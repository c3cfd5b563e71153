"""A graph's structure and cost, in numbers that are the same in every process.

Its sizes may be constants in one run and variables in another, which can add a view or a border of
zeros. So a sketch sees through whatever only moves numbers about.
"""

import functools
import math
import zlib
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from flux.compiler.graph import Graph, Input, Node
from flux.core.primitive import Primitive
from flux.core.sizes import evaluator
from flux.loops.primitive import Scan
from flux.ops.elementwise import Cast
from flux.ops.shapes import SetSlice, Unslice, View
from flux.tree.leaves import Shape

_ELEMENTS_AN_OPERATION = 16384
"""That take about as long, in an eager gradient, as an operation's bookkeeping."""
_MOVES = View, Unslice, SetSlice, Cast


class Sketch(NamedTuple):
    structure: int
    operations: int
    work: Callable[[], tuple[int]]
    """Gives its eager time at the present sizes, in small operations."""


def sketch_of(graph: Graph) -> Sketch:
    digests: dict[Node, int] = {}  # 0 for what depends on no array
    shapes: dict[int, Shape] = {}  # of each operation, by its digest
    for node in graph.nodes:
        primitive, operands = node.primitive, [digests[arg] for arg in node.args]
        if isinstance(primitive, Input):
            digests[node] = 1 + primitive.ordinal
        elif isinstance(primitive, _MOVES) or not any(operands):
            digests[node] = hash(sum(operands))
        else:
            digests[node] = digest = hash((_digest_of(primitive), *operands))
            shapes.setdefault(digest, node.shape)
    structure = hash((sum(shapes), *[digests[node] for node in graph.outputs]))
    elements = sum(count * math.prod(shape) for shape, count in Counter(shapes.values()).items())
    operations = 1 + len(shapes)
    work = operations + elements // _ELEMENTS_AN_OPERATION
    return Sketch(structure, operations, evaluator([work]))


def _digest_of(primitive: Primitive) -> int:
    if isinstance(primitive, Scan):
        steps = (step for _, (step, _) in primitive.body.numbered())
        return sum({_digest_of(step) for step in steps if not isinstance(step, _MOVES)})
    return _checksum(getattr(primitive, "name", None) or type(primitive).__name__)


@functools.lru_cache(maxsize=1024)
def _checksum(name: str) -> int:
    """Python's own hash of a string differs from process to process."""
    return zlib.crc32(name.encode())

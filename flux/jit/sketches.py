"""A graph's structure and cost, in numbers that are the same in every process.

Its sizes may be constants in one run and variables in another, which can add a view or a border of
zeros. So a sketch sees through whatever only moves numbers about.
"""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from flux.compiler.graph import Graph, Input, Node
from flux.core.primitive import Parametrised, Primitive, Typed
from flux.core.sizes import evaluator
from flux.loops.primitive import Scan
from flux.ops.convolution import Convolve
from flux.ops.elementwise import Cast
from flux.ops.products import Affine, MatMul
from flux.ops.shapes import SetSlice, Unslice, View

_ELEMENTS_AN_OPERATION = 16384
"""That take about as long, in an eager gradient, as an operation's bookkeeping."""
_TERMS_AN_ELEMENT = 32
"""Multiply-adds of a product that take as long as one element of another operation."""
_MOVES = View, Unslice, SetSlice, Cast


class Sketch(NamedTuple):
    structure: int
    operations: int
    work: Callable[[], tuple[int]]
    """Gives its eager time at the present sizes, in small operations."""


def sketch_of(graph: Graph) -> Sketch:
    digests: dict[Node, int] = {}  # 0 for what depends on no array
    steps: dict[int, Node] = {}  # by their digests
    for node in graph.nodes:
        primitive, operands = node.primitive, [digests[arg] for arg in node.args]
        if isinstance(primitive, Input):
            digests[node] = 1 + primitive.ordinal
        elif isinstance(primitive, _MOVES) or not any(operands):
            digests[node] = hash(sum(operands))
        else:
            digests[node] = digest = hash((_digest_of(primitive), *operands))
            steps.setdefault(digest, node)
    structure = hash((sum(steps), *[digests[node] for node in graph.outputs]))
    terms = sum(_terms(node.primitive, node.args, node) for node in steps.values())
    operations = 1 + len(steps)
    work = operations + terms // (_TERMS_AN_ELEMENT * _ELEMENTS_AN_OPERATION)
    return Sketch(structure, operations, evaluator([work]))


def _terms(primitive: Primitive, args: Sequence[Typed], result: Typed) -> int:
    """Return an operation's work in multiply-adds. Of a loop, only what is surely there counts."""
    if isinstance(primitive, Scan):
        body, types = primitive.body, primitive.body.types(primitive.lap_types(args))
        lap = _TERMS_AN_ELEMENT * sum(math.prod(x.shape) for x in types[: body.carried])
        for slot, (step, operands) in body.numbered():
            if isinstance(step, MatMul | Affine | Convolve | Scan):
                lap += _terms(step, [types[i] for i in operands], types[slot])
        return primitive.laps(args) * lap
    each = _TERMS_AN_ELEMENT
    if isinstance(primitive, MatMul | Affine):
        each += args[0].shape[-1]
    elif isinstance(primitive, Convolve):
        each += math.prod(args[1].shape[:-1])
    return each * math.prod(result.shape)


def _digest_of(primitive: Primitive) -> int:
    if isinstance(primitive, Scan):
        steps = (step for _, (step, _) in primitive.body.numbered())
        return sum({_digest_of(step) for step in steps if not isinstance(step, _MOVES)})
    name = getattr(primitive, "name", None) or type(primitive).__name__
    if isinstance(primitive, Parametrised):  # a float is no size, so each value needs a plan
        name += repr([x for x in vars(primitive).values() if type(x) is float])
    return _checksum(name)


@functools.lru_cache(maxsize=1024)
def _checksum(name: str) -> int:
    """Python's own hash of a string differs from process to process."""
    return zlib.crc32(name.encode())

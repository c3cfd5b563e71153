"""Float16 as NumPy has it: stored in 16 bits, computed in float32, and rounded after each step."""

import numpy as np

from flux.backends.gpu.extra_ops import Spelt
from flux.compiler.graph import Graph, Input, Node, ancestors, name_of
from flux.compiler.passes.rewrite import rewrite, with_args
from flux.core.primitive import DType
from flux.ops.elementwise import Cast, Pointwise
from flux.ops.gathering import Gather
from flux.ops.rows import SetRows
from flux.ops.shapes import Concatenate, SetSlice, View

HALF, _BITS, _SINGLE = map(np.dtype, (np.float16, np.uint16, np.float32))

_widen = Spelt("from float16", (_BITS, _SINGLE), "from_float16({0})")
_round = Spelt("to float16", (_SINGLE, _BITS), "to_float16({0})")

# Floats of one sign are in the order of their bits. NumPy's spacing of a float16 looks upwards.
_X, _Y, _NAN = "from_float16({0})", "from_float16({1})", "0x7e00"
_STEP = f"{_X} == 0 ? ({{1}} & 0x8000) + 1 : ({_Y} > {_X}) == ({_X} > 0) ? {{0}} + 1 : {{0}} - 1"
_ABOVE = f"from_float16({_X} == 0 ? 1 : {_X} > 0 ? {{0}} + 1 : {{0}} - 1)"
_NEIGHBOURS = {
    "nextafter": f"({_X} != {_X}) | ({_Y} != {_Y}) ? {_NAN} : {_X} == {_Y} ? {{0}} : {_STEP}",
    "spacing": f"({{0}} & 0x7c00) == 0x7c00 ? {_NAN} : to_float16({_ABOVE} - {_X})",
}


def without_halves(graph: Graph) -> Graph:
    """Return ``graph`` with every float16 array as the uint16 array of its bits."""
    return rewrite(graph, _as_bits) if any(map(uses_float16, graph.nodes)) else graph


def uses_float16(node: Node) -> bool:
    return HALF in (node.dtype, *(arg.dtype for arg in node.args), *signature_of(node))


def in_single(node: Node) -> list[Node]:
    """Return the nodes that would do the work of one that uses float16."""
    args = tuple(Node(a.primitive, (), a.shape, _BITS) if a.dtype == HALF else a for a in node.args)
    return ancestors([_as_bits(node, args)], known=args)


def signature_of(node: Node) -> tuple[DType, ...]:
    return node.primitive.signature(*node.args) if isinstance(node.primitive, Pointwise) else ()


def _as_bits(node: Node, args: tuple[Node, ...]) -> Node:
    primitive = node.primitive
    if not uses_float16(node):
        return with_args(node, args)
    if isinstance(primitive, Input | View | Gather | Concatenate | SetSlice | SetRows):
        return Node(primitive, args, node.shape, _BITS)
    if (name := name_of(node)) in _NEIGHBOURS and node.dtype == HALF:
        pairs = zip(node.args, args, strict=True)
        bits = [new if old.dtype == HALF else _rounded(new) for old, new in pairs]
        return Node.of(
            Spelt(f"float16 {name}", (_BITS,) * (len(bits) + 1), _NEIGHBOURS[name]), *bits
        )
    operands = []
    for i, (old, new) in enumerate(zip(node.args, args, strict=True)):
        is_rounded = old.dtype != HALF and signature_of(node)[i : i + 1] == (HALF,)
        new = _rounded(new) if is_rounded else new
        operands.append(Node.of(_widen, new) if is_rounded or old.dtype == HALF else new)
    if isinstance(primitive, Cast) and node.dtype == HALF:
        return _rounded(operands[0])
    result = Node.of(primitive, *operands)
    return _rounded(result) if node.dtype == HALF else result


def _rounded(node: Node) -> Node:
    return Node.of(_round, node if node.dtype == _SINGLE else Node.of(Cast(_SINGLE), node))

"""Half precision as NumPy has it: stored in 16 bits, computed in float32, rounded after each step.

After this pass, kernels only move halves, convert them, or multiply by a matrix of them.
"""

from collections.abc import Callable

import numpy as np

from flux.compiler.graph import Graph, Input, Node, ancestors
from flux.compiler.kernels import has_kernel
from flux.compiler.passes.rewrite import rewrite, with_args
from flux.core.joint import Result
from flux.core.primitive import DType
from flux.dtypes import SINGLE, is_half
from flux.loops.primitive import Scan
from flux.ops.elementwise import Cast, Pointwise
from flux.ops.rows import SetRows
from flux.ops.shapes import View


def with_halves_widened(graph: Graph, can_run: Callable[[Node], bool] = has_kernel) -> Graph:
    """Do in float32 all that has no kernel for halves, if a device ``can_run`` it then."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        node = with_args(node, args)
        steps = in_single(node)
        return steps[-1] if steps and all(map(can_run, steps)) else node

    return rewrite(graph, rule) if any(is_half(node.dtype) for node in graph.nodes) else graph


def in_single(node: Node) -> list[Node]:
    """Return the nodes that would do its work in float32, its result last, if it needs any."""
    primitive, signature = node.primitive, signature_of(node)
    uses_halves = any(map(is_half, (node.dtype, *(arg.dtype for arg in node.args), *signature)))
    if not uses_halves or isinstance(primitive, Input | View | SetRows | Scan | Result):
        return []
    if has_kernel(node):
        return []
    operands = []
    for i, arg in enumerate(node.args):
        arg = rounded(arg, signature[i]) if signature and is_half(signature[i]) else arg
        # Each reader has a conversion of its own, which so joins its kernel and is never stored.
        operands.append(Node.of(Cast(SINGLE), arg) if is_half(arg.dtype) else arg)
    is_rounding = isinstance(primitive, Cast) and is_half(node.dtype)
    result = operands[0] if is_rounding else Node.of(primitive, *operands)
    return ancestors([rounded(result, node.dtype) if is_half(node.dtype) else result], node.args)


def signature_of(node: Node) -> tuple[DType, ...]:
    return node.primitive.signature(*node.args) if isinstance(node.primitive, Pointwise) else ()


def rounded(node: Node, half: DType) -> Node:
    if node.dtype == half:
        return node
    is_direct = node.dtype in (SINGLE, np.float64)
    return Node.of(Cast(half), node if is_direct else Node.of(Cast(SINGLE), node))

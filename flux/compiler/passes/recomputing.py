"""Finding the values that are cheaper to compute again than to store and load."""

import math
from collections import Counter
from typing import NamedTuple

from flux.compiler.graph import Node, Number
from flux.compiler.kernels import has_kernel
from flux.compiler.statements import Formula
from flux.core.sizes import is_same
from flux.ops.elementwise import Pointwise
from flux.ops.gathering import Regather
from flux.ops.shapes import Broadcast, Iota, Reshape

_DEEPEST_INLINE = 12

_LARGE = 2**15
"""Elements. A smaller array stays in the cache, so storing it costs little."""
_MOST_SOURCES = 2
_MOST_OPERATIONS = 24


def inline_nodes(nodes: list[Node]) -> set[Node]:
    """Find counters, and scalars that come from Python numbers alone."""
    depths: dict[Node, int] = {}
    inline = set()
    for node in nodes:
        primitive = node.primitive
        if isinstance(primitive, Number):
            depths[node] = 0
        elif isinstance(primitive, Iota) and has_kernel(node):
            inline.add(node)
        elif node.args and all(arg in depths for arg in node.args) and not primitive.is_check:
            is_scalar = math.prod(node.shape) == 1 and isinstance(primitive, Pointwise)
            depth = 1 + max(depths[arg] for arg in node.args)
            spreads = isinstance(primitive, Broadcast | Reshape)
            if depth <= _DEEPEST_INLINE and (spreads or (is_scalar and has_kernel(node))):
                depths[node] = depth
    return inline | depths.keys()


class _Recipe(NamedTuple):
    sources: frozenset[Node]
    """The stored arrays of full size that it reads."""
    operations: frozenset[Node]


def recomputed_nodes(nodes: list[Node], uses: Counter[Node], is_exact: bool) -> set[Node]:
    """Find large arrays that a little arithmetic gives from those that are stored anyway.

    A norm's centred, scaled and rectified values all come from its input, for one. A size that
    varies counts as large, unless the choice ``is_exact`` because it may reorder a sum.
    """
    recipes: dict[Node, _Recipe] = {}
    for node in nodes:
        is_judged = not node.varies or (is_exact and _is_cheap(node))
        if (is_judged and math.prod(node.shape) < _LARGE) or not _is_cheap(node):
            continue
        arrays = (arg for arg in node.args if not isinstance(arg.primitive, Broadcast))
        full = {arg for arg in arrays if is_same(arg.shape, node.shape)}
        if any(uses[arg] == 1 and arg.args and arg not in recipes for arg in full):
            continue  # nothing else needs that operand, so this is stored in its stead
        parts = [recipes.get(arg) or _Recipe(frozenset({arg}), frozenset()) for arg in full]
        sources = frozenset().union(*(part.sources for part in parts))
        operations = frozenset({node}).union(*(part.operations for part in parts))
        if len(sources) <= _MOST_SOURCES and len(operations) <= _MOST_OPERATIONS:
            recipes[node] = _Recipe(sources, operations)
    return {*recipes, *(n for n in nodes if isinstance(n.primitive, Regather) and has_kernel(n))}


def _is_cheap(node: Node) -> bool:
    primitive = node.primitive
    if not isinstance(primitive, Pointwise) or primitive.is_check or not has_kernel(node):
        return False
    formula = Formula.of(primitive.expression(primitive.signature(*node.args)))
    return not formula.divides and set(formula.calls) <= {"fabs"}

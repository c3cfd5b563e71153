"""``sqrt(x) ** 2`` and ``abs(x) ** 2``, which are smooth at zero although their parts are not."""

from typing import Any

import numpy as np

from flux.core.primitive import Operands, Primitive, SelfAdjoint
from flux.ops.elementwise import UFUNCS, conjugate, copy, multiply, sqrt, square, times
from flux.tracker.nodes import Node
from flux.tree.leaves import Array


class _SquaredModulus(SelfAdjoint):
    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return times(g, 2 * conjugate(args[0]))


_SQUARED: dict[Any, Primitive] = {sqrt: copy, UFUNCS[np.absolute]: _SquaredModulus()}
ROOTS = frozenset(_SQUARED)


def smoothed(node: Node) -> Node:
    """Return ``node``, or if it squares a square root or a modulus, one node that does both."""
    if node.primitive is not square and node.primitive is not multiply:
        return node
    root = node.parents[0][1]
    if root.primitive not in _SQUARED or not root.args or root.args[0] is None:  # it was dropped
        return node
    if [parent for _, parent in node.parents] != [root] * len(node.args):
        return node
    return Node(_SQUARED[root.primitive], node.out, root.args, root.parents)

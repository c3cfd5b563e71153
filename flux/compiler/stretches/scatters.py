"""Taking a look-up's gradient through a cut as its rows, though Python holds the whole array."""

from collections.abc import Container
from typing import NamedTuple

from flux.compiler.builder import GraphBuilder, RecordedArray
from flux.compiler.graph import Node
from flux.core.primitive import Primitive
from flux.core.sizes import present
from flux.core.trace import Trace
from flux.ops.elementwise import Cast
from flux.ops.gathering import ScatterAdd
from flux.ops.rows import is_sparse
from flux.ops.shapes import Transpose

_KINDS = ScatterAdd, Transpose, Cast


class Scatter(NamedTuple):
    """An array that is mostly zeros, and how to record it again."""

    box: RecordedArray
    operands: list[RecordedArray]
    steps: tuple[Primitive, ...]
    """The scatter and what was done to its result, the last first."""

    def record_again(self) -> None:
        whole = self.steps[-1](*self.operands)
        for step in reversed(self.steps[:-1]):
            whole = step(whole)
        Trace.rebind(self.box.trace_, self.box, whole)


def set_aside(
    builder: GraphBuilder,
    boxes: list[RecordedArray],
    among: list[RecordedArray],
    wanted: Container[Node] = (),
) -> list[Scatter]:
    """In ``boxes``, replace each such array ``among`` these with its operands, if none read it."""
    found = []
    for box in [box for box in among if type(box.node.primitive) in _KINDS]:
        node, steps = box.node, [box.node.primitive]
        while isinstance(node.primitive, Transpose | Cast):
            steps.append((node := node.args[0]).primitive)
        if not isinstance(node.primitive, ScatterAdd) or box.differentiated() or box.node in wanted:
            continue
        is_worth_it = is_sparse(present(node.shape), present(node.args[0].shape))
        if is_worth_it and not any(box.node in other.args for other in builder.nodes):
            found.append(Scatter(box, list(map(builder.box, node.args)), present(tuple(steps))))
    for scatter in found:
        boxes[:] = [box for box in boxes if box is not scatter.box] + scatter.operands
    return found

"""Kernels that store rows at indices, and touch nothing else of their target."""

from collections.abc import Callable

from flux.compiler.codegen.writer import KernelWriter, Value
from flux.compiler.graph import Node
from flux.compiler.program import LibraryCall, Ref
from flux.compiler.statements import Kind
from flux.ops.gathering import gather
from flux.ops.shapes import Transpose


class RowWriter(KernelWriter):
    def set_rows(self, node: Node, value: Value, into: Ref) -> None:
        """Store the rows of a ``SetRows``. Repeats bring equal rows, so any order will do."""
        x, rows, *indices = node.args
        table = into.seen_as(Transpose(node.primitive.axes).layout(into.layout))  # type: ignore[attr-defined]
        places = Node(gather, (x, *indices), rows.shape, rows.dtype)
        self._write(Kind.STORE, self._indexed(places, table), value)

    def claim(self, node: Node, into: Ref) -> None:
        """Store the numbers of a ``Claim`` in order, which leaves the greatest in each place."""
        value, element = self.value(node.args[0]), self._indexed(node, into)
        self.target = element.operand
        self._write(Kind.STORE, element, value)


def set_rows_call(node: Node, into: Ref, locate: Callable[[Node], Ref]) -> LibraryCall:
    """NumPy does it, for a dtype with no kernels. It skips the copy of an array onto itself."""
    refs = into, *map(locate, node.args[1:])
    function = node.primitive.in_place  # type: ignore[attr-defined]
    return LibraryCall("write rows", function, (False,) * len(refs), (*refs, into), node)

"""The strides that eager code would give an array, though a plan's results are all in C order."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from flux.compiler.graph import DeviceInput, Identity, Input, Node, Table, ancestors
from flux.compiler.interpreter import evaluate
from flux.compiler.varying import Binding
from flux.core.sizes import is_same, present
from flux.ops.elementwise import Copy, Pointwise
from flux.ops.normalising import Softmax, Standardise
from flux.ops.products import Affine, MatMul
from flux.ops.reductions import Reduce
from flux.ops.shapes import Arrange, Broadcast, Concatenate, Layout, Pattern, Reshape, Slice, View
from flux.tree.leaves import Array, Shape

Fixer = Callable[[Any], Any]
"""Turns the sizes in a shape or a primitive into integers."""

_KEEP_C_ORDER = (
    *(Pointwise, Reduce, Softmax, Standardise, MatMul, Concatenate),
    *(Slice, Reshape, Broadcast, Arrange, Pattern),
)


class Place(NamedTuple):
    """A node of some stretch. It holds no values, and so may be kept for a whole call."""

    layouts: "Layouts"
    node: Node

    @property
    def shape(self) -> Shape:
        return self.layouts.fixed(self.node.shape)  # type: ignore[no-any-return]

    def blank(self) -> Array:
        """Return an array with the strides that eager code would give."""
        pending = [self]
        while pending:
            layouts, node = pending[-1]
            pending += layouts.find(node)
            if node in layouts.blanks:
                pending.pop()
        return self.layouts.blanks[self.node]


class Layouts:
    """Those of one stretch. Where there is a doubt, NumPy settles it on arrays of zeros."""

    sizes: Binding | None = None
    """As they were when the stretch ended, if it has and any varied."""

    def __init__(self) -> None:
        self.earlier: dict[Node, Place] = {}
        """The inputs that eager code may hold in another order than the plan's."""
        self.blanks: dict[Node, Array] = {}
        self._orders: dict[Node, _Order] = {}

    def fixed(self, x: Any) -> Any:
        return present(x) if self.sizes is None else self.sizes.fixed(x)

    def places(self, nodes: tuple[Node, ...], table: Table) -> dict[Node, Place]:
        """Return a place for each of ``nodes`` that may be out of C order."""
        if (unsure := table.get(key := (Layouts, nodes, *self.earlier))) is None:
            self._sort_out(matrices := [node for node in nodes if len(node.shape) > 1])
            unsure = table[key] = [node for node in matrices if not self._orders[node].is_dense]
        return {node: Place(self, node) for node in unsure}

    def find(self, root: Node) -> list[Place]:
        """Add ``root`` to the ``blanks``, or else return the places that must be found first."""
        self._sort_out([root])
        blanks, pending = self.blanks, [root]
        missing: list[Place] = []
        while pending and not missing:
            if (node := pending[-1]) in blanks:
                pending.pop()
            elif (place := self.earlier.get(node)) is None:
                operands = () if self._orders[node].is_dense else node.args
                pending += [arg for arg in operands if arg not in blanks]
                if pending[-1] is node:
                    blanks[node] = _blank(node, self.fixed)
                    if operands:
                        with suppress(Exception):  # zeros do not suit every check and solver
                            evaluate_fixed(node, blanks, (), (), self.fixed)
            elif place.node in place.layouts.blanks:
                blanks[node] = place.layouts.blanks[place.node]
            else:
                missing.append(place)
        return missing

    def _sort_out(self, roots: list[Node]) -> None:
        for node in ancestors(roots, self._orders):
            primitive, operands = node.primitive, [self._orders[arg] for arg in node.args]
            on_device = isinstance(primitive, DeviceInput) or any(x.on_device for x in operands)
            if isinstance(primitive, Identity):
                order = operands[0]
            elif isinstance(primitive, Input):
                is_dense = is_same(primitive.strides, Layout.dense(node.shape).strides)
                is_dense = is_dense and node not in self.earlier
                order = _Order(is_dense or len(node.shape) < 2, is_dense, on_device)
            else:
                is_ordered = _is_always_ordered(node, on_device) or (
                    _keeps_order(primitive) and all(x.is_ordered for x in operands)
                )
                order = _Order(
                    is_ordered, is_ordered and not isinstance(primitive, View), on_device
                )
            self._orders[node] = order


class _Order(NamedTuple):
    is_ordered: bool
    """Whether it is sure to be in C order."""
    is_dense: bool
    """Whether it is sure to have no gaps as well."""
    on_device: bool


def _is_always_ordered(node: Node, is_on_device: bool) -> bool:
    if isinstance(node.primitive, View):
        return len(node.shape) < 2
    is_product = isinstance(node.primitive, MatMul | Affine) and len(node.shape) == 2
    return is_on_device or is_product or len(node.shape) < 2


def _keeps_order(primitive: Any) -> bool:
    is_copy = isinstance(primitive, Copy) and primitive.order != "F"
    return is_copy or isinstance(primitive, _KEEP_C_ORDER)


def evaluate_fixed(
    node: Node, values: dict[Node, Any], arrays: Sequence[Array], numbers: Any, fixed: Fixer
) -> None:
    """Compute a node of a stretch whose variables may since have taken other values."""
    evaluate([twin := replace(node, primitive=fixed(node.primitive))], values, arrays, numbers)
    values[node] = values.pop(twin)


def _blank(node: Node, fixed: Fixer) -> Any:
    shape = fixed(node.shape)
    if node.weak:
        return node.dtype.type(1).item()
    if not isinstance(node.primitive, Input) or 0 in shape:
        return np.zeros(shape, node.dtype)
    strides = fixed(node.primitive.strides)
    spans = [step * (size - 1) for step, size in zip(strides, shape, strict=True)]
    memory = np.zeros(1 + sum(map(abs, spans)), node.dtype)[-sum(min(span, 0) for span in spans) :]
    return as_strided(memory, shape, [step * memory.itemsize for step in strides])

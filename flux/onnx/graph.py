"""ONNX's nodes by name, before the ``onnx`` package turns them into a file."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from flux.loops.body import Type
from flux.onnx.signature import unused
from flux.tree.leaves import Array

SMALL = 1024
"""Constants of up to so many elements are computed in advance, and equal ones stored once."""


class Node(NamedTuple):
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    label: str = ""


class Subgraph(NamedTuple):
    nodes: list[Node]
    inputs: dict[str, Type]
    outputs: dict[str, Type]


class Graph:
    """Equal nodes are made once, and each outside every loop that it does not depend on."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.initializers: dict[str, Array] = {}
        self.scopes: list[list[Node]] = [[]]
        self._depths = dict.fromkeys(["", *reserved], 0)
        self._made: dict[Hashable, Any] = {}

    def new_name(self, hint: str, depth: int = 0) -> str:
        name = hint if "." in hint or "[" in hint else f"{hint}_{len(self._depths)}"
        name = unused(name, self._depths) if name in self._depths else name
        self._depths[name] = depth
        return name

    def constant(self, array: Array, name: str = "constant") -> str:
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= SMALL else object()
        if key not in self._made:
            self._made[key] = name = self.new_name(name)
            self.initializers[name] = array
        return self._made[key]  # type: ignore[no-any-return]

    def integers(self, values: Any) -> str:
        return self.constant(np.array(values, np.int64))

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.add_several(operator, 1, *inputs, **attributes)[0]

    def add_several(
        self, operator: str, count: int, *inputs: str, label: str = "", **attributes: Any
    ) -> tuple[str, ...]:
        has_body = "body" in attributes
        key = object() if has_body else (operator, inputs, label, repr(attributes))
        if key not in self._made:
            depth = len(self.scopes) - 1 if has_body else max(map(self._depths.__getitem__, inputs))
            outputs = tuple(self.new_name(operator.lower(), depth) for _ in range(count))
            self.scopes[depth].append(Node(operator, inputs, outputs, attributes, label))
            self._made[key] = outputs
        return self._made[key]  # type: ignore[no-any-return]

    @contextmanager
    def scope(self) -> Iterator[list[Node]]:
        self.scopes.append([])
        try:
            yield self.scopes[-1]
        finally:
            self.scopes.pop()

    def local(self, hint: str) -> str:
        """Return a new name in the innermost scope."""
        return self.new_name(hint, len(self.scopes) - 1)

    def give(self, value: str, name: str) -> None:
        """Make ``value`` an output of the innermost scope, under ``name``."""
        self.scopes[-1].append(Node("Identity", (value,), (name,), {}))


def pruned(nodes: Sequence[Node], needed: set[str]) -> list[Node]:
    """Return the nodes that the ``needed`` names depend on, and add all that those read."""
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            if body := node.attributes.get("body"):
                needed.update(body.outputs)
                body = body._replace(nodes=pruned(body.nodes, needed))
                node = node._replace(attributes=node.attributes | {"body": body})
            kept.append(node)
    return kept[::-1]

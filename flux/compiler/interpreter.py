"""Running a graph on NumPy: for a value that Python asks for, or to raise a check's error."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from flux.compiler.graph import Graph, Identity, Input, Node, Number, ancestors
from flux.core.joint import Joint, Result
from flux.core.sizes import present
from flux.tree.leaves import Array, OnDevice


def evaluate(
    nodes: Iterable[Node], values: dict[Node, Any], arrays: Sequence[Array], numbers: Sequence[Any]
) -> None:
    """Compute ``nodes`` into ``values``. What depends on a device's arrays is computed there."""
    with np.errstate(all="ignore"):
        for node in nodes:
            primitive, args = present(node.primitive), [values[arg] for arg in node.args]
            if isinstance(primitive, Input):
                values[node] = arrays[primitive.ordinal]
            elif isinstance(primitive, Number):
                values[node] = present(numbers[primitive.ordinal])
            elif isinstance(primitive, Identity):
                values[node] = args[0]
            elif any(isinstance(arg, OnDevice) for arg in args):
                values[node] = primitive(*args)
            elif isinstance(primitive, Joint) and not primitive.is_check:
                values[node] = primitive(*args)  # a long loop need not be slow if it cannot fail
            elif isinstance(primitive, Joint | Result):
                values[node] = primitive.value(*args)
            else:
                value = np.asarray(primitive.value(*args))
                values[node] = value.item() if node.weak else value


def value_of(
    node: Node, known: dict[Node, Any], arrays: Sequence[Array], numbers: Sequence[Any]
) -> Any:
    evaluate(ancestors([node], known), known, arrays, numbers)
    return known[node]


def interpret(graph: Graph, arrays: Sequence[Array], numbers: Sequence[Any]) -> list[Array]:
    """Run ``graph`` on NumPy. Unlike a kernel, this raises the error of a check that fails."""
    values: dict[Node, Any] = {}
    evaluate(graph.nodes, values, arrays, numbers)
    outputs = [np.array(values[node], order="C") for node in graph.outputs]
    staged = [(values[w.target], np.array(values[w.value])) for ws in graph.writes for w in ws]
    for target, value in staged:
        target[...] = value
    return outputs

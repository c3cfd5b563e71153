"""Turning a graph's varying sizes into constants."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from flux.compiler.graph import Graph, Node
from flux.compiler.passes.rewrite import rewrite
from flux.core.sizes import Variable, replaced, sizes_in, variables_in


def variables_of(graph: Graph) -> list[Variable]:
    found = (size for node in graph.nodes for size in sizes_in((node.shape, node.primitive)))
    return variables_in({*found, *sizes_in(graph.examples)})


def specialise(graph: Graph, value_of: Callable[[Variable], Any]) -> Graph:
    """Return ``graph`` with these values for its variables."""

    def resized(x: Any) -> Any:
        return replaced(x, lambda size: size.at(value_of))

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        return replace(
            node, primitive=resized(node.primitive), args=args, shape=resized(node.shape)
        )

    return rewrite(graph, rule)._replace(examples=resized(graph.examples))

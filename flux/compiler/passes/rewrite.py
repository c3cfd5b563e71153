"""The one loop by which every pass replaces the nodes of a graph."""

from collections.abc import Callable
from dataclasses import replace

from flux.compiler.builder import GraphBuilder
from flux.compiler.graph import Graph, Node, Write, ancestors
from flux.core.joint import Joint
from flux.tree.leaves import Array

Rule = Callable[[Node, tuple[Node, ...]], Node]
"""Takes a node and its operands' replacements, and returns its own."""


def rewrite(graph: Graph, rule: Rule, builder: GraphBuilder | None = None) -> Graph:
    """Apply ``rule`` to every node, and drop those that are then dead.

    The order of the program is kept, since fusion follows it. So is the order in which the rule
    records new nodes, if it uses a ``builder``.
    """
    new: dict[Node, Node] = {}
    order: dict[Node, None] = {}
    recorded = [] if builder is None else builder.nodes
    for node in graph.nodes:
        recorded.clear()
        new[node] = rule(node, tuple([new[arg] for arg in node.args]))
        for made in ancestors([*recorded, new[node]], order):
            order[made], made.origin = None, made.origin or node.origin
    outputs = tuple(new[node] for node in graph.outputs)
    checks = tuple(node for node in order if node.primitive.is_check)
    writes = tuple(tuple(Write(new[t], new[value]) for t, value in ws) for ws in graph.writes)
    rewritten = Graph.of(order, outputs, checks, writes, graph.examples)
    return rewritten._replace(allows_coarse=graph.allows_coarse)


def with_args(node: Node, args: tuple[Node, ...]) -> Node:
    return node if args == node.args else replace(node, args=args)


def recorded(builder: GraphBuilder, f: Callable[..., Array], args: tuple[Node, ...]) -> Node:
    """Return the node of ``f(*args)``, which is an earlier one if that computes the same."""
    boxes = [*map(builder.box, args)]
    return (builder.apply(f, boxes) if isinstance(f, Joint) else f(*boxes)).node  # type: ignore[no-any-return]

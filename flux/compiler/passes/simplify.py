"""From a graph as it was recorded to one in primitives that have kernels."""

from flux.compiler.builder import GraphBuilder
from flux.compiler.graph import Graph, Node
from flux.compiler.passes.loops import with_simple_loops
from flux.compiler.passes.merge_products import Series, find_series
from flux.compiler.passes.rewrite import recorded, rewrite
from flux.compiler.passes.stencils import as_stencil
from flux.ops.elementwise import Cast
from flux.ops.products import product


def simplify(graph: Graph, builder: GraphBuilder) -> Graph:
    """Decompose primitives. Dead code goes, and equal computations merge as they are rebuilt."""
    graph = with_simple_loops(graph, builder)
    graph = _decomposed(graph, builder, find_series(graph))
    # A decomposition may use primitives that have their own. Only a product may stay as it is.
    while any(n.primitive.decompose and n.primitive is not product for n in graph.nodes):
        graph = _decomposed(graph, builder, {})
    return graph


def _decomposed(graph: Graph, builder: GraphBuilder, series: dict[Node, Series]) -> Graph:
    new: dict[Node, Node] = {}

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node in series:
            new[node] = series[node].total(lambda old: builder.box(new[old])).node
        elif isinstance(node.primitive, Cast) and args[0].dtype == node.dtype and not args[0].weak:
            new[node] = args[0]  # as astype asks for a copy, which no value here needs
        elif stencil := as_stencil(node.primitive, args):
            new[node] = recorded(builder, stencil, args)
        elif node.primitive.decompose is None and args == node.args:
            new[node] = node
        else:
            new[node] = recorded(builder, node.primitive.decompose or node.primitive, args)
        return new[node]

    return rewrite(graph, rule, builder)

"""Simplifying loops: dropping results that nothing reads, and moving out what no lap changes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection

from flux.compiler.builder import GraphBuilder
from flux.compiler.graph import Graph, Node
from flux.compiler.passes.rewrite import recorded, rewrite
from flux.compiler.passes.stencils import as_stencil
from flux.core.joint import Result, Results
from flux.core.primitive import Operands
from flux.loops.body import Body
from flux.loops.primitive import Scan
from flux.loops.tracing import BodyTrace
from flux.tree.leaves import Array


def with_simple_loops(graph: Graph, builder: GraphBuilder) -> Graph:
    if not any(isinstance(node.primitive, Scan) for node in graph.nodes):
        return graph
    return _replaced(graph, builder, unrolled=())


def with_unrolled(graph: Graph, builder: GraphBuilder, loops: Collection[Node]) -> Graph:
    """Replace some loops by the steps of all their laps, for a device that cannot repeat them."""
    return _replaced(graph, builder, loops)


def _replaced(graph: Graph, builder: GraphBuilder, unrolled: Collection[Node]) -> Graph:
    live, read = _liveness(graph)
    loops: dict[Node, Results] = {}

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node in live and isinstance(scan := node.primitive, Scan):
            boxes = map(builder.box, args)
            loops[node] = _simplified(scan, read[node], *boxes, unrolls=node in unrolled)
        if node not in live or node in loops:
            return graph.nodes[0]  # which nothing will read in its place
        if isinstance(node.primitive, Result):
            return builder.nodes_of([node.primitive.value(loops[node.args[0]])])[0]
        return node if args == node.args else recorded(builder, node.primitive, args)

    return rewrite(graph, rule, builder)


def _liveness(graph: Graph) -> tuple[set[Node], dict[Node, set[int]]]:
    """Return the nodes, and the results of each loop, that are needed once loops are pruned."""
    written = (node for bundle in graph.writes for write in bundle for node in write)
    live = {*graph.outputs, *graph.checks, *written}
    read: defaultdict[Node, set[int]] = defaultdict(set)
    for node in reversed(graph.nodes):
        if node not in live:
            continue
        if isinstance(node.primitive, Result):
            read[node.args[0]].add(node.primitive.position)
        if isinstance(node.primitive, Scan):
            live.update(node.args[i] for i in node.primitive.pruned(read[node])[1])
        else:
            live.update(node.args)
    return live, read


def _simplified(
    scan: Scan, results: Collection[int], *args: Array, unrolls: bool = False
) -> Results:
    """Apply a loop with its steps decomposed. Only these ``results`` are sure to exist."""
    body, inputs, kept = scan.pruned(results)
    before, operands = None, [args[i] for i in inputs]
    while body != before:
        before, (body, operands) = body, _decomposed(body, operands)
    simple = scan.with_body(body)
    parts = dict(zip(kept, (simple.unrolled if unrolls else simple)(*operands).parts, strict=True))
    return Results([parts.get(position) for position in range(scan.count)])


def _decomposed(body: Body, operands: Operands) -> tuple[Body, list[Array]]:
    """The body is given the fixed operands themselves, so what it makes of those stays outside."""
    read = defaultdict(list)
    for primitive, args in body.steps:
        if isinstance(primitive, Result):
            read[args[0]].append(primitive.position)

    def simpler(slot: int) -> Callable[..., Array]:
        primitive, args = body.steps[slot - body.inputs]
        if isinstance(primitive, Scan):
            return functools.partial(_simplified, primitive, read[slot])
        return as_stencil(primitive, args) or primitive.decompose or primitive

    carries, scanned, fixed = body.parted(operands)
    with BodyTrace() as trace:
        rows = [*map(trace.row, scanned)]
        inputs = [*map(trace.carry, carries), *rows, *fixed]
        return trace.finish(body.replay(inputs, inputs[0], simpler))

"""A loop as ONNX's ``Scan`` or ``Loop``, whose body is translated like any other steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flux.loops.body import Type
from flux.loops.conditional import While
from flux.loops.primitive import Scan
from flux.onnx.graph import Subgraph
from flux.onnx.writer import Lacking, Value, Writer, translates


@translates(While)
def _while(w: Writer, loop: While, *args: Value) -> list[Value]:
    if loop.most:
        raise Lacking("the gradient of a while_loop")
    types = [Type(x.shape, x.dtype) for x in args[: loop.count]]
    subgraph = _lap(w, loop, args, types, types)
    counter = {w.graph.local("lap"): Type((), np.dtype(np.int64))}
    names = w.graph.add_several(
        "Loop",
        loop.count - 1,
        "",
        *map(w.name, args[: loop.count]),
        body=subgraph._replace(inputs=counter | subgraph.inputs),
    )
    return [w.boxed(np.False_), *map(w.value, names, types[1:])]


@translates(Scan)
def _scan(w: Writer, scan: Scan, *args: Value) -> list[Value]:
    body, graph = scan.body, w.graph
    types = scan.lap_types([x.node for x in args])[: body.carried + body.scanned]
    results = [Type(x.shape, x.dtype) for x in scan.infer_all(*(x.node for x in args))]
    rows = [*results[: body.carried], *(x.row for x in results[body.carried :])]
    subgraph = _lap(w, scan, args, types, rows)
    if not results:  # a loop that is there for its checks alone has nothing to hang them on
        return []
    directions: dict[str, Any] = {}
    if scan.reverse:
        directions["scan_input_directions"] = [1] * body.scanned
    if scan.reverse and body.stacked:
        directions["scan_output_directions"] = [1] * len(body.stacked)
    names = graph.add_several(
        "Scan",
        len(results),
        *map(w.name, args[: len(types)]),
        body=subgraph,
        num_scan_inputs=body.scanned,
        **directions,
    )
    return [*map(w.value, names, results)]


def _lap(
    w: Writer, scan: Scan, args: Sequence[Value], types: Sequence[Type], results: Sequence[Type]
) -> Subgraph:
    """``types`` are those of the inputs that change from lap to lap."""
    graph, outer_guards, w.guards = w.graph, w.guards, []
    with graph.scope() as nodes:
        inputs = {graph.local("lap"): kind for kind in types}
        given = [w.value(name, kind) for name, kind in inputs.items()]
        values = scan.body.replay([*given, *args[len(types) :]], args[0])
        outputs = {graph.local("next"): kind for kind in results}
        for x, name in zip(values, outputs, strict=True):
            graph.give(w.guarded(w.boxed(x)), name)
    w.guards = outer_guards
    return Subgraph(nodes, inputs, outputs)

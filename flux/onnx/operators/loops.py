"""A loop as ONNX's ``Scan``, whose body is translated like any other steps."""

from flux.loops.body import Type
from flux.loops.primitive import Scan
from flux.onnx.graph import Subgraph
from flux.onnx.writer import Value, Writer, translates


@translates(Scan)
def _scan(w: Writer, scan: Scan, *args: Value) -> list[Value]:
    body, graph = scan.body, w.graph
    types = scan.lap_types([x.node for x in args])[: body.carried + body.scanned]
    results = [Type(x.shape, x.dtype) for x in scan.infer_all(*(x.node for x in args))]
    rows = [*results[: body.carried], *(x.row for x in results[body.carried :])]
    outer_guards, w.guards = w.guards, []
    with graph.scope() as nodes:
        inputs = {graph.local("lap"): kind for kind in types}
        given = [w.value(name, kind) for name, kind in inputs.items()]
        values = body.replay([*given, *args[len(types) :]], args[0])
        outputs = {graph.local("next"): kind for kind in rows}
        for x, name in zip(values, outputs, strict=True):
            graph.give(w.guarded(w.boxed(x)), name)
    w.guards = outer_guards
    if not results:  # a loop that is there for its checks alone has nothing to hang them on
        return []
    directions = {"scan_input_directions": [1] * body.scanned} if scan.reverse else {}
    if scan.reverse and body.stacked:
        directions["scan_output_directions"] = [1] * len(body.stacked)
    names = graph.add_several(
        "Scan",
        len(results),
        *map(w.name, args[: len(types)]),
        body=Subgraph(nodes, inputs, outputs),
        num_scan_inputs=body.scanned,
        **directions,
    )
    return [*map(w.value, names, results)]

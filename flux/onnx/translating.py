"""Running a program in the writer's trace, from a file's inputs to its outputs."""

import importlib
from collections.abc import Sequence
from typing import Any

from flux.core.sizes import is_fixed
from flux.loops.body import Type
from flux.onnx.graph import Graph, Subgraph, pruned
from flux.onnx.sizes.formulas import Formulas
from flux.onnx.sizes.probing import Probes
from flux.onnx.steps import Constant, Input, Program, Step, Table
from flux.onnx.writer import INT, Lacking, Value, Writer
from flux.tree.leaves import Array

for _family in "elementwise", "moving", "folding", "spatial", "norms", "loops", "text":
    importlib.import_module(f"flux.onnx.operators.{_family}")


def translated(
    program: Program, formulas: Formulas, probes: Probes, weight_names: dict[int, str]
) -> tuple[Subgraph, dict[str, Array]]:
    """Return the graph and its constants. In its inputs and outputs, a free length has its name."""
    inputs, free = probes.inputs, dict(zip(formulas.variables, probes.free, strict=True))
    graph = Graph([*inputs.names, *program.outputs])
    writer = Writer(graph, weight_names)
    shapes: list[list[Any]] = [list(x.shape) for x in inputs.arrays]
    for variable, own in free.items():
        name, axes = own.name, own.axes
        lengths = [_length(writer, inputs.names[i], axis) for i, axis in axes]
        writer.lengths[variable] = lengths[0]
        if own.shortest is not None:
            limit = f"This file takes {name} from {own.shortest} on."
            writer.require(lengths[0] >= own.shortest, limit)
        if own.longest is not None:
            limit = f"This file takes {name} up to {own.longest}. Export it with a longer example."
            writer.require(lengths[0] <= own.longest, limit)
        for other in lengths[1:]:
            writer.require(other == lengths[0], f"The inputs must have one length for {name}.")
        for i, axis in axes:
            shapes[i][axis] = variable.size
    kinds = [Type(tuple(shape), x.dtype) for shape, x in zip(shapes, inputs.arrays, strict=True)]
    given = [*map(writer.value, inputs.names, kinds)]
    values: list[Value] = []
    formulas.has_frozen_any()
    for step in program.steps:
        try:
            values.append(_value_of(step, [values[arg] for arg in step.args], given, writer))
            if formulas.has_frozen_any():
                raise Lacking("this operation along a free axis")
        except Lacking as error:
            raise step.origin.refusal(
                f"ONNX has no operator for {error}. Write it with other functions, or export the "
                "part of the model that comes before it."
            ) from None
    for name, slot in program.outputs.items():
        graph.give(writer.guarded(values[slot]), name)
    names = {variable.size: own.name for variable, own in free.items()}

    def declared(kind: Type) -> Type:
        return kind._replace(shape=tuple(n if is_fixed(n) else names.get(n) for n in kind.shape))  # type: ignore[misc]

    outputs = {name: declared(program.steps[slot].type) for name, slot in program.outputs.items()}
    nodes = pruned(graph.scopes[0], needed := set(outputs))
    constants = {name: x for name, x in graph.initializers.items() if name in needed}
    return Subgraph(
        nodes, dict(zip(inputs.names, map(declared, kinds), strict=True)), outputs
    ), constants


def _length(writer: Writer, name: str, axis: int) -> Value:
    length = writer.add("Gather", writer.add("Shape", name), writer.integers(axis))
    return writer.value(length, Type((), INT, weak=True))


def _value_of(step: Step, args: Sequence[Value], inputs: Sequence[Value], writer: Writer) -> Value:
    match step.operation:
        case Input(ordinal):
            return inputs[ordinal]
        case Constant(value):
            return writer.boxed(value)
        case Table(make, settings):
            return writer.boxed(make(inputs[0], *settings))
    found: Value = writer.apply(step.operation, args)
    found.node.shape = step.type.shape  # in which equal lengths are one object
    return found

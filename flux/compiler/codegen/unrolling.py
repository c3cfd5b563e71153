"""A ``vmap`` of a small function as one kernel, in which each example's arrays are scalars.

From the outputs backwards, each element that is needed names the elements that it is made of.
Then they are written forwards, one line each. Views and assemblies only change which element is
meant, and sums and matrix products become their terms. Anything else, or anything large, is left
to the usual lowering.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from flux.compiler.codegen.positions import Line, Position, Unsuited, inside, offset_of, position_of
from flux.compiler.codegen.scalars import ScalarWriter
from flux.compiler.codegen.writer import Value
from flux.compiler.graph import Graph, Input, Node, Number
from flux.compiler.kernels import C_TYPES, has_kernel
from flux.compiler.passes.specialise import specialise, variables_of
from flux.compiler.program import Program, Ref, output_refs
from flux.core.sizes import Variable, sizes_in, variables_in
from flux.dtypes import is_half
from flux.ops.elementwise import Pointwise, multiply
from flux.ops.gathering import Gather, ScatterAdd
from flux.ops.products import MatMul
from flux.ops.reductions import Reduce, Sum
from flux.ops.shapes import Assembly, Broadcast, Iota, Layout, Unslice, View
from flux.tree.leaves import Shape

_MOST_OPERATIONS = 3000
"""For one example. It bounds the time that the C compiler takes."""
_MOST_ACCESSES = 100
"""Of memory, by one example. Longer rows fill vectors by themselves, and run faster as usual."""
_MOST_READS = 8 * _MOST_OPERATIONS
"""Those through views included. It bounds the time lost on a graph that proves too large."""
_MOST_TERMS = 256
"""In one sum, which is added in order and with no spare digits."""

Element = tuple[Node, Position]


class _Recipe(NamedTuple):
    reads: Sequence[Element]
    make: Callable[[list[Value]], Value]


def unroll(graph: Graph, most_operands: int) -> Program | None:
    """Return ``graph`` as one kernel over its examples, if it can be and is small enough."""
    if not _is_promising(graph):
        return None
    if counted := _counted_variables(graph):
        graph = specialise(graph, lambda v: v.size.pinned() if v in counted else v.size)
    if (program := _attempt(graph, most_operands)) or not (variables := variables_of(graph)):
        return program
    # Constants let more elements be seen to be one. As sums differ here, their choice must stand.
    if program := _attempt(specialise(graph, lambda v: v.value), most_operands):
        for variable in variables:
            variable.size.pinned()
    return program


def _attempt(graph: Graph, most_operands: int) -> Program | None:
    try:
        program = _Unroller(graph).run()
    except Unsuited:
        return None
    return program if len(program.steps[0].refs) <= most_operands else None


def _counted_variables(graph: Graph) -> set[Variable]:
    """Each element is a line, so only the examples may vary, and where they lie in the inputs."""
    in_memory = _places(graph.nodes)
    computed = [node for node in graph.nodes if node not in in_memory]
    shapes = [node.shape for node in (*computed, *graph.outputs)]
    shapes += [x.shape for n in computed for x in n.args[isinstance(n.primitive, Gather) :]]
    settings = [node.primitive for node in computed if not node.primitive.is_check]
    counted = variables_in(sizes_in((*shapes, *settings)))
    return {*counted}.difference(variables_in(sizes_in(graph.examples)))


def _is_promising(graph: Graph) -> bool:
    """Judge by shapes alone, which costs little."""
    examples = graph.examples
    if not examples or graph.writes or any(_size(node) % examples for node in graph.outputs):
        return False
    operations = sum(map(_size, graph.outputs)) // examples
    if operations > _MOST_ACCESSES:
        return False
    for node in graph.nodes:
        if node.dtype not in C_TYPES or is_half(node.dtype):
            return False
        if isinstance(node.primitive, Input | Number | View | Assembly) or 0 in node.shape:
            continue
        if not has_kernel(node):
            return False
        if isinstance(node.primitive, MatMul):
            operations += 2 * _size(node) * node.args[0].shape[-1] // examples
        else:
            operations += max(map(_size, (node, *node.args[:1]))) // examples
    return operations <= _MOST_OPERATIONS


def _size(node: Node) -> int:
    return math.prod(node.shape)


class _Unroller:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.examples = graph, graph.examples
        self.writer = ScalarWriter(graph.examples)
        self.places = _places(graph.nodes)

    def run(self) -> Program:
        graph, writer = self.graph, self.writer
        shares = {node: self.share(node) for node in (*graph.outputs, *graph.checks)}
        values: dict[Element, Value] = {}
        for element, (reads, make) in reversed(self.recipes(shares).items()):
            values[element] = make([values[read] for read in reads])
        outputs = output_refs(graph)
        for node, output in zip(graph.outputs, outputs, strict=True):
            for position in shares[node]:
                writer.put(output, offset_of(position, output.layout), values[node, position])
        launch = writer.launch(graph.nodes[-1])
        is_long = len(writer.setup) + len(writer.body) > _MOST_OPERATIONS
        if is_long or sum(map(launch.kernel.accesses, writer.tables)) > _MOST_ACCESSES:
            raise Unsuited
        return Program([launch], outputs)

    def share(self, node: Node) -> list[Position]:
        """Return the positions that fall to an example: an equal part of them, or else all."""
        count, rest = divmod(_size(node), self.examples)
        if rest:
            return self.terms(node.shape, {})
        step = count if self.examples > 1 else 0
        return [position_of(Line(i, step), node.shape, self.examples) for i in range(count)]

    def recipes(self, shares: dict[Node, list[Position]]) -> dict[Element, _Recipe]:
        """Return a recipe for every element that is needed, each before those that it reads."""
        wanted: defaultdict[Node, set[Position]] = defaultdict(set)
        wanted.update((node, set(positions)) for node, positions in shares.items())
        found, reads = {}, 0
        for node in reversed(self.graph.nodes):
            for position in sorted(wanted[node], reverse=True):
                recipe = found[node, position] = self.recipe(node, position)
                for source, at in recipe.reads:
                    wanted[source].add(at)
                if (reads := reads + len(recipe.reads)) > _MOST_READS:
                    raise Unsuited
        return found

    def recipe(self, node: Node, position: Position) -> _Recipe:
        primitive, writer = node.primitive, self.writer
        if node in self.places:
            source, layout = self.places[node]
            offset = offset_of(position, layout)
            return _Recipe((), lambda _: writer.get(source, offset))
        if isinstance(primitive, View):
            return _Recipe([self.behind(node, primitive, position)], lambda values: values[0])
        if isinstance(primitive, Pointwise):
            reads = [_operand(arg, position) for arg in node.args]
            signature = primitive.signature(*node.args)
            return _Recipe(reads, functools.partial(writer.apply, primitive, signature))
        if isinstance(primitive, Reduce):
            return self.reduced(node, primitive, position)
        if isinstance(primitive, Assembly):
            return self.assembled(node, primitive, position)
        if isinstance(primitive, Gather):
            return self.gathered(node, position)
        rules = {MatMul: self.multiplied, ScatterAdd: self.scattered}
        return rules[type(primitive)](node, position)

    def behind(self, node: Node, view: View, position: Position) -> Element:
        (source,) = node.args
        layout = view.layout(Layout.dense(source.shape))
        assert layout is not None
        return source, position_of(offset_of(position, layout), source.shape, self.examples)

    def reduced(self, node: Node, reduction: Reduce, position: Position) -> _Recipe:
        (x,) = node.args
        kept = [axis for axis in range(len(x.shape)) if axis not in reduction.axes]
        lines = [position[axis] for axis in kept] if reduction.keepdims else position
        reads = [(x, at) for at in self.terms(x.shape, dict(zip(kept, lines, strict=True)))]
        if isinstance(reduction, Sum):
            return _Recipe(reads, functools.partial(self.writer.total, node.dtype))
        step = functools.partial(self.writer.combine, reduction.combine)
        return _Recipe(reads, functools.partial(functools.reduce, step))

    def multiplied(self, node: Node, position: Position) -> _Recipe:
        (a, b), (*stack, row, column) = node.args, position
        inner = [k for (k,) in self.terms(a.shape[-1:], {})]
        reads = [_operand(a, (*stack, row, k)) for k in inner]
        reads += [_operand(b, (*stack, k, column)) for k in inner]

        def make(values: list[Value]) -> Value:
            times = functools.partial(self.writer.combine, multiply)
            return self.writer.total(node.dtype, list(map(times, values, values[len(inner) :])))

        return _Recipe(reads, make)

    def assembled(self, node: Node, assembly: Assembly, position: Position) -> _Recipe:
        reads: list[Element] = []
        for place, operand, adds in assembly.pieces(node.shape):
            if (at := inside(position, place, node.shape)) is not None:
                reads = reads if adds else []
                reads += [] if operand is None else [_operand(node.args[operand], at)]
        if isinstance(assembly, Unslice):
            return _Recipe(reads, functools.partial(self.writer.total, node.dtype))
        return _Recipe(reads, lambda values: values[0])

    def gathered(self, node: Node, position: Position) -> _Recipe:
        """Read a table in memory at the indices, or else choose among a table's scalars."""
        table, *indices = node.args
        split = len(position) - len(table.shape) + len(indices)
        fixed = dict(enumerate(position[split:], len(indices)))
        unknown: dict[int, Element] = {}
        for axis, index in enumerate(indices):
            element = _operand(index, position[:split])
            if (counter := self.counter(index)) is None:
                unknown[axis] = element
            else:
                fixed[axis] = offset_of(element[1], counter)
        reads = list(unknown.values())
        if table in self.places:
            source, layout = self.places[table]
            corner = offset_of(
                tuple(fixed.get(a, Line(0)) for a in range(len(table.shape))), layout
            )
            strides = [layout.strides[axis] for axis in unknown]
            return _Recipe(reads, lambda jumps: self.writer.get(source, corner, jumps, strides))
        options = self.terms(table.shape, fixed)

        def make(values: list[Value]) -> Value:
            picks, (chosen, *others) = values[: len(reads)], values[len(reads) :]
            for at, other in zip(options[1:], others, strict=True):
                chosen = self.writer.select(picks, [at[axis] for axis in unknown], other, chosen)
            return chosen

        return _Recipe([*reads, *((table, at) for at in options)], make)

    def scattered(self, node: Node, position: Position) -> _Recipe:
        """Add up the rows whose indices are this position's."""
        rows, *indices = node.args
        split = len(rows.shape) - len(node.shape) + len(indices)
        fixed = dict(enumerate(position[len(indices) :], split))
        unknown: list[tuple[Node, Line]] = []
        for index, line, size in zip(indices, position, node.shape, strict=False):
            axis = self.axis_counted(index, rows.shape[:split], size)
            if axis is None or axis in fixed:
                unknown.append((index, line))
            else:
                fixed[axis] = line
        reads = []
        for at in self.terms(rows.shape, fixed):
            reads += [(rows, at), *(_operand(index, at[:split]) for index, _ in unknown)]

        def make(values: list[Value]) -> Value:
            writer, width, lines = self.writer, len(unknown) + 1, [line for _, line in unknown]
            groups = (values[i : i + width] for i in range(0, len(values), width))
            zero = writer.total(node.dtype, [])
            hits = [writer.select(picks, lines, row, zero) for row, *picks in groups]
            return writer.total(node.dtype, hits)

        return _Recipe(reads, make)

    def counter(self, node: Node) -> Layout | None:
        """Return, for a view of an ``Iota``, the layout whose offsets are its values."""
        place = self.places.get(node)
        return place.layout if place and place.source is None else None

    def axis_counted(self, index: Node, shape: Shape, size: int) -> int | None:
        """Return the axis of ``shape`` along which ``index`` is ``range(size)``, as vmap's is."""
        if (counter := self.counter(index)) is None:
            return None
        _, strides, offset = Broadcast(shape).layout(counter)
        moves = {axis: (shape[axis], step) for axis, step in enumerate(strides) if step}
        return next(iter(moves)) if not offset and [*moves.values()] == [(size, 1)] else None

    @staticmethod
    def terms(shape: Shape, fixed: dict[int, Line]) -> list[Position]:
        """List in order the positions of an array that have these indices on some of its axes."""
        if math.prod(n for axis, n in enumerate(shape) if axis not in fixed) > _MOST_TERMS:
            raise Unsuited
        spans = ([fixed[a]] if a in fixed else map(Line, range(n)) for a, n in enumerate(shape))
        return list(itertools.product(*spans))


class _Place(NamedTuple):
    source: Ref | None
    """``None`` for a counter, whose offsets are its values."""
    layout: Layout


def _places(nodes: list[Node]) -> dict[Node, _Place]:
    """Find the nodes that need no computing: inputs, counters, and views that strides can give."""
    places = {}
    for node in nodes:
        primitive = node.primitive
        if source := Ref.given(node):
            places[node] = _Place(source, source.layout)
        elif isinstance(primitive, Iota):
            places[node] = _Place(None, Layout.dense(node.shape))
        elif isinstance(primitive, View) and node.args[0] in places:
            viewed = places[node.args[0]]
            if seen := primitive.layout(viewed.layout):
                places[node] = _Place(viewed.source, seen)
    return places


def _operand(node: Node, position: Position) -> Element:
    """Return the element of an operand that broadcasting brings to ``position``."""
    own = position[len(position) - len(node.shape) :]
    return node, tuple(Line(0) if n == 1 else line for line, n in zip(own, node.shape, strict=True))

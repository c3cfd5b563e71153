"""From fused groups to a program: every value gets a place, and every group a step."""

import functools
from collections.abc import Callable

import numpy as np

from flux.compiler.codegen.loops import LoopLayout, body_graph, in_place
from flux.compiler.codegen.rows import RowWriter, set_rows_call
from flux.compiler.codegen.unrolling import unroll
from flux.compiler.codegen.writer import KernelWriter, Value
from flux.compiler.graph import Graph, Node, name_of
from flux.compiler.kernels import C_TYPES, has_kernel
from flux.compiler.matrix_operands import Matrix, axes_seen
from flux.compiler.passes.copy_elision import find_homes
from flux.compiler.passes.fusion import MOST_NODES, Fusion, Group, matmul_in, sets_rows
from flux.compiler.program import (
    EndLoop,
    Home,
    LibraryCall,
    Loop,
    MatrixProduct,
    Program,
    Ref,
    Step,
    Storage,
    output_refs,
)
from flux.core.joint import Result
from flux.core.primitive import Primitive
from flux.core.sizes import present, sizes_in
from flux.loops.conditional import While
from flux.loops.primitive import Scan
from flux.ops.gathering import Gather
from flux.ops.products import MatMul
from flux.ops.reductions import Reduce
from flux.ops.rows import Claim, SetRows
from flux.ops.shapes import Layout, Overwrite, Piece, Reshape, Slice, Transpose, View, are_equal
from flux.tree.leaves import Array, Shape


def lower(
    graph: Graph,
    fuses_products: bool = True,
    most_operands: int = 1000,
    most_nodes: int = MOST_NODES,
    prepare: Callable[[Graph], Graph] = lambda graph: graph,
) -> Program:
    """Without ``fuses_products``, each matrix product is a step of its own, for a library.

    ``prepare`` does to the body of each loop what the device has done to ``graph``.
    """
    fuse = functools.partial(Fusion, fuses_products=fuses_products, most_nodes=most_nodes)
    program = _Lowering(graph, output_refs(graph), fuse, prepare).run()
    return (len(program.steps) > 1 and unroll(graph, most_operands)) or program


class _Lowering:
    cursors = 0
    """Of the loops that ``graph`` is a body of."""

    def __init__(
        self,
        graph: Graph,
        outputs: list[Ref],
        fuse: Callable[[Graph], Fusion],
        prepare: Callable[[Graph], Graph],
    ) -> None:
        self.graph, self.fuse, self.prepare, fusion = graph, fuse, prepare, fuse(graph)
        self.groups, self.stored, self.inline = fusion.groups, fusion.stored, fusion.inline
        self.homes = find_homes(self.groups, self.stored, graph)
        self.steps: list[Step] = []
        self.places: dict[Node, Ref] = {}
        self.loops: dict[Node, LoopLayout] = {}
        self.outputs = outputs
        self.output_of = dict(zip(graph.outputs, self.outputs, strict=True))

    def run(self) -> Program:
        for group in self.groups:
            if group.anchor and isinstance(group.anchor.primitive, Scan | Result):
                self.repeat(group.anchor)
            elif group.is_library_call:
                self.call_library(group)
            elif not (group.writes or 0 in group.shape or self.is_in_place(group)):
                self.steps.append(self.kernel(group, self.locate))
        for node, output in zip(self.graph.outputs, self.outputs, strict=True):
            if not (place := self.locate(node)).is_same_as(output):
                self.steps += self.copy(place, output)
        targets = {self.locate(w.target).storage for bundle in self.graph.writes for w in bundle}
        # Writing these may add steps that save old values, and those must run before any write.
        writes = [step for g in self.groups if g.writes for step in self.write(g, targets)]
        return Program(self.steps + writes, self.outputs)

    def locate(self, node: Node) -> Ref:
        """Return where ``node`` is stored, first computing it if it is a view or inline."""
        views = []
        while node not in self.places and isinstance(node.primitive, View):
            views.append((node, node.primitive))
            node = node.args[0]
        place = self.places.get(node) or self.materialise(node)
        for node, view in reversed(views):
            if view.layout(place.layout) is None:
                place = self.compacted(place)
            layout = view.layout(place.layout)
            assert layout is not None
            place = self.places[node] = place.seen_as(layout)
        return place

    def materialise(self, node: Node) -> Ref:
        if given := Ref.given(node):
            self.places[node] = given
        else:
            assert node in self.inline
            place = self.allocate(node)
            if 0 not in node.shape:
                writer = KernelWriter(node.shape, self.locate, self.inline)
                writer.store(place, writer.value(node))
                self.steps.append(writer.finish(node, name_of(node)))
        return self.places[node]

    def allocate(self, node: Node) -> Ref:
        if node not in self.places:
            place = self.output_of.get(node) or self.at_home(node)
            self.places[node] = place or Ref.fresh(Home.TEMPORARY, node.shape, node.dtype)
        return self.places[node]

    def at_home(self, node: Node) -> Ref | None:
        """Return the memory of another array that ``node`` can be stored in, to save a copy."""
        if isinstance(node.primitive, Overwrite):
            return self.locate(node.args[0]) if Ref.given(node.args[0]) else None
        if node not in self.homes:
            return None
        host, views = self.homes[node]
        if isinstance(host.primitive, View):  # it has no memory of its own to ask for
            place = self.output_of.get(host) or Ref.fresh(Home.TEMPORARY, host.shape, host.dtype)
        else:
            place = self.allocate(host)
        layout: Layout | None = place.layout
        for view in views:
            layout = layout and view.layout(layout)
        return layout and place.seen_as(layout)

    def part(self, assembly: Node, piece: Piece) -> Ref:
        whole = self.allocate(assembly)
        return whole.seen_as(Slice(piece.place).layout(whole.layout))

    def is_in_place(self, group: Group) -> bool:
        """Tell whether ``group`` would only copy pieces onto themselves."""
        if group.members or group.product or not group.pieces:
            return False
        return not any(self.is_missing(group, piece) for piece in group.pieces)

    def is_missing(self, group: Group, piece: Piece) -> bool:
        assert group.anchor is not None
        operand = None if piece.operand is None else group.anchor.args[piece.operand]
        if operand is None or operand in self.inline or not are_equal(operand.shape, group.shape):
            return True
        if operand is group.product or operand in group.members:
            return True
        return not self.locate(operand).is_same_as(self.part(group.anchor, piece))

    def matrix(self, node: Node, stack: Shape) -> tuple[Ref, Matrix]:
        """Locate an operand of a product, which can follow reshapes that strides cannot."""
        source, views = node, []
        while source not in self.places and isinstance(source.primitive, Reshape | Transpose):
            views.append(source.primitive)
            source = source.args[0]
        place = self.locate(source)
        axes = axes_seen(place.layout, reversed(views))
        if axes is None:
            self.locate(node)
            return self.matrix(node, stack)
        return place, Matrix.of(axes, stack)

    def compacted(self, source: Ref) -> Ref:
        dense = Ref.fresh(Home.TEMPORARY, source.layout.shape, source.dtype)
        self.steps += self.copy(source, dense)
        return dense

    def copy(self, source: Ref, target: Ref) -> list[Step]:
        if 0 in target.layout.shape or source is target:
            return []
        if source.dtype not in C_TYPES:
            return [LibraryCall("copy", np.asarray, (False,), (source, target))]
        writer = KernelWriter(target.layout.shape, self.locate, self.inline)
        writer.store(target, writer.load(source))
        return [writer.finish()]

    def call_library(self, group: Group) -> None:
        node = group.anchor
        assert node is not None
        refs = (*map(self.locate, node.args), self.allocate(node))
        weak = tuple(arg.weak for arg in node.args)
        name = f"{name_of(node)} over {node.shape}"
        if isinstance(node.primitive, MatMul) and has_kernel(node):
            a, b, out = (ref.spread(node.shape[:-2] + ref.layout.shape[-2:]) for ref in refs)
            self.steps.append(MatrixProduct(name, (a, b, out), node))
        elif isinstance(node.primitive, Claim) and 0 not in node.args[0].shape:
            writer = RowWriter(node.args[0].shape, self.locate, self.inline)
            writer.claim(node, refs[-1])
            self.steps.append(writer.finish(node, name_of(node)))
        elif isinstance(node.primitive, SetRows):
            self.steps += self.copy(refs[0], refs[-1])
            self.steps += self.set_rows([node], [refs[-1]], [], self.locate)
        else:
            self.steps.append(LibraryCall(name, _value_of(node.primitive), weak, refs, node))

    def repeat(self, node: Node) -> None:
        """Lower a loop, or find one of its results."""
        if isinstance(node.primitive, Result):
            self.places[node] = self.loops[node.args[0]].results[node.primitive.position]
            return
        homes = {n.primitive: ref for n, ref in self.output_of.items() if n.args == (node,)}
        operands = [*map(self.locate, node.args)]
        layout = LoopLayout(node, operands, homes, self.cursors)
        is_conditional = isinstance(node.primitive, While)
        steps = self.lap(node, layout) if is_conditional or layout.laps != 0 else []
        if is_conditional:
            steps = self.with_carries_kept(steps, layout, node.primitive.body.carried)  # type: ignore[attr-defined]
        elif staying := {k for k in layout.alternating if self.is_copied_last(steps, layout, k)}:
            layout = LoopLayout(node, operands, homes, self.cursors, staying)
            steps = self.lap(node, layout)
        self.loops[node] = layout
        for source, target in layout.copies:
            self.steps += self.copy(source, target)
        if steps or is_conditional:
            name = "loop on a condition" if is_conditional else f"loop of {layout.laps!r} laps"
            loop = Loop(name, layout.laps, tuple(layout.cursors), node, is_conditional)
            self.steps += [loop, *steps, EndLoop()]

    def lap(self, node: Node, layout: LoopLayout) -> list[Step]:
        graph, inputs = body_graph(node, layout.outputs)
        body = _Lowering(self.prepare(graph), [*layout.outputs.values()], self.fuse, self.prepare)
        body.cursors = self.cursors + len(layout.cursors)
        body.places |= {inputs[slot]: ref for slot, ref in layout.inputs.items()}
        return body.run().steps

    def with_carries_kept(self, steps: list[Step], layout: LoopLayout, carried: int) -> list[Step]:
        """Return a lap that leaves each carry where it found it."""
        for k in range(carried):
            old, new = layout.inputs[k], layout.outputs[k]
            direct = in_place(steps, old, new, self.copy(old, new))
            steps = [*steps, *self.copy(new, old)] if direct is None else direct
        return steps

    def is_copied_last(self, steps: list[Step], layout: LoopLayout, k: int) -> bool:
        """Tell whether a carry's new value starts as a copy, after which the old is not read."""
        old, new = layout.inputs[k], layout.outputs[k]
        uses = [{ref.storage for ref in step.refs} for step in steps]
        last = max((i for i, own in enumerate(uses) if old.storage in own), default=None)
        if last is None or any(new.storage in own for own in uses[:last]):
            return False
        found, copies = steps[last], self.copy(old, new)
        return any(type(found) is type(x) and found[1:-1] == x[1:-1] for x in copies)

    def kernel(self, group: Group, locate: Callable[[Node], Ref]) -> Step:
        writer, members = KernelWriter(group.shape, locate, self.inline), group.members[::-1]
        if group.product is not None:
            product = matmul_in(group.product)
            a, b = (self.matrix(arg, product.shape[:-2]) for arg in product.args)
            writer.multiply(group.product, a, b)
        for node in members:
            writer.compute(node)
        anchor = group.anchor
        results: dict[Ref, Value | None] = {}
        if anchor is not None and group.pieces:
            for piece in filter(functools.partial(self.is_missing, group), group.pieces):
                value = None if piece.operand is None else writer.value(anchor.args[piece.operand])
                results[self.part(anchor, piece)] = value
        elif anchor is not None and isinstance(anchor.primitive, Reduce):
            writer.reduce(anchor, anchor.primitive, self.allocate(anchor))
        elif anchor is not None:
            writer.scatter(anchor, self.allocate(anchor))
        for place, value in results.items():
            writer.store(place, value, adds=group.pieces[0].adds)
        kept = [node for node in (group.product, *members) if node in self.stored]
        others = [(self.allocate(node), writer.value(node)) for node in kept]
        others += [(self.locate(w.target), writer.value(w.value)) for w in group.writes]
        for place, value in others:
            if place not in results:
                writer.store(place, value)
        purpose = "write" if group.writes else name_of(anchor) if anchor and group.pieces else ""
        return writer.finish(group.product or anchor or next(iter(group.members), None), purpose)

    def write(self, group: Group, targets: set[Storage]) -> list[Step]:
        own = {self.locate(write.target) for write in group.writes}
        # An element may be read just before it is overwritten, but a gather reads other elements.
        tables = (node.args[0] for node in group.members if isinstance(node.primitive, Gather))
        in_step = set() if sets_rows(group.writes[0]) else own - set(map(self.locate, tables))

        def locate_old(node: Node) -> Ref:
            """Locate the value that ``node`` had before any write."""
            place = self.locate(node)
            is_safe = place.storage not in targets or place in in_step
            return place if is_safe else self.compacted(place)

        if 0 in group.shape:
            return []
        if sets_rows(group.writes[0]):
            places = [self.locate(write.target) for write in group.writes]
            return self.set_rows([w.value for w in group.writes], places, group.members, locate_old)
        if all(place.dtype in C_TYPES for place in own):
            return [self.kernel(group, locate_old)]
        pairs = [
            (self.compacted(self.locate(w.value)), self.locate(w.target)) for w in group.writes
        ]
        return [step for source, target in pairs for step in self.copy(source, target)]

    def set_rows(
        self, nodes: list[Node], into: list[Ref], members: list[Node], locate: Callable[[Node], Ref]
    ) -> list[Step]:
        """Return the steps that do ``SetRows`` nodes, of one shape of rows, in these places."""
        shape, pairs = nodes[0].args[1].shape, list(zip(nodes, into, strict=True))
        if 0 in shape:
            return []
        if any(place.dtype not in C_TYPES for place in into):
            return [set_rows_call(node, place, locate) for node, place in pairs]
        writer = RowWriter(shape, locate, self.inline)
        for member in reversed(members):
            writer.compute(member)
        stores = [(node, writer.value(node.args[1]), place) for node, place in pairs]
        for member in filter(self.stored.__contains__, members):
            writer.store(self.allocate(member), writer.value(member))
        for node, value, place in stores:
            writer.set_rows(node, value, place)
        return [writer.finish(nodes[0], "write rows")]


def _value_of(primitive: Primitive) -> Callable[..., Array]:
    if not sizes_in(primitive):
        return primitive.value
    return lambda *args: present(primitive).value(*args)

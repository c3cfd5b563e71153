"""Deciding which nodes share a kernel.

The graph is visited from its end. A node joins the kernel of its earliest reader if that reads
it element for element; otherwise it starts a kernel. So kernels never form a cycle, and running
them in the order of their last nodes is always valid.
"""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from flux.compiler.graph import Graph, Input, Node, Number, Write
from flux.compiler.kernels import C_TYPES
from flux.ops.checks import CheckFinite
from flux.ops.elementwise import Pointwise
from flux.ops.gathering import Gather, ScatterAdd
from flux.ops.primitive import DType, Primitive
from flux.ops.products import MatMul
from flux.ops.reductions import Reduce
from flux.ops.shapes import Assembly, Broadcast, Iota, Piece, Reshape, Slice, View, whole
from flux.tree.leaves import Shape

_MOST_NODES = 64
"""In one kernel. It bounds compile time, and cuts a long loop into kernels that repeat."""

_DEEPEST_INLINE = 12


@dataclass(eq=False)
class Group:
    """Nodes that one loop over ``shape`` computes, and what else becomes of their values."""

    shape: Shape
    members: list[Node] = field(default_factory=list)
    """Last first."""
    anchor: Node | None = None
    """A reduction, scatter or assembly that the loop feeds, or a node for NumPy to compute."""
    piece: Piece | None = None
    product: Node | None = None
    writes: tuple[Write, ...] = ()
    is_library_call: bool = False

    @property
    def takes_product(self) -> bool:
        folds = self.anchor is not None and self.piece is None
        return self.product is None and not folds and not self.writes


class Fusion(NamedTuple):
    groups: list[Group]
    stored: set[Node]
    """Members that are needed outside their group."""
    inline: set[Node]
    """Nodes so cheap that every kernel which needs one computes it again."""


def has_kernel(node: Node) -> bool:
    return _has_kernel(node.primitive, *[(n.shape, n.dtype, n.weak) for n in (node, *node.args)])


@functools.lru_cache(maxsize=4096)
def _has_kernel(primitive: Primitive, *types: tuple[Shape, DType, bool]) -> bool:
    if any(dtype not in C_TYPES or 0 in shape for shape, dtype, _ in types):
        return False
    result, *args = (SimpleNamespace(shape=s, dtype=d, weak=w) for s, d, w in types)
    if isinstance(primitive, Pointwise):
        dtypes = primitive.signature(*args)
        # NumPy checks that a Python integer fits the array's dtype, which C would not.
        narrows = (
            arg.weak and dtype.kind in "iu" and dtype != np.int64
            for arg, dtype in zip(args, dtypes, strict=False)
        )
        is_typed = all(dtype in C_TYPES for dtype in dtypes) and not any(narrows)
        return is_typed and primitive.expression(dtypes) is not None
    if isinstance(primitive, MatMul):
        return bool(result.dtype.kind == "f")
    return isinstance(primitive, Reduce | Gather | ScatterAdd | Assembly | Iota)


def fuse(graph: Graph, fuses_products: bool) -> Fusion:
    return _Fuser(graph, fuses_products).run()


class _Fuser:
    def __init__(self, graph: Graph, fuses_products: bool) -> None:
        self.graph = graph
        self.fuses_products = fuses_products
        self.nodes = _with_checks_early(graph.nodes)
        self.inline = _inline_nodes(self.nodes)
        self.epilogues = _epilogue_nodes(self.nodes) if fuses_products else set()
        self.ranks: dict[Group, int] = {}  # a higher rank runs earlier
        self.readers: defaultdict[Node, dict[Group, bool]] = defaultdict(dict)
        """The groups that read each node, and whether they do so only element for element."""
        self.stored: set[Node] = set()

    def run(self) -> Fusion:
        for bundle in reversed(self.graph.writes):
            group = self.start(Group(bundle[0].target.shape, writes=bundle))
            fuses = all(write.value.dtype in C_TYPES for write in bundle)
            for write in bundle:
                self.read(write.value, group, direct=fuses)
        caller = self.start(Group(()))
        for node in self.graph.outputs:
            self.read(node, caller, direct=False)
        for node in reversed(self.nodes):
            self.place(node)
        groups = [group for group in reversed(self.ranks) if group is not caller]
        return Fusion(groups, self.stored, self.inline)

    def place(self, node: Node) -> None:
        primitive = node.primitive
        if isinstance(primitive, Input | Number) or node in self.inline:
            return
        if isinstance(primitive, View):
            for group in self.readers[node]:
                self.read(node.args[0], group, direct=False)
        elif not has_kernel(node) or (isinstance(primitive, MatMul) and not self.fuses_products):
            group = self.start(Group(node.shape, anchor=node, is_library_call=True))
            self.read_operands(node, group, direct=False)
        elif isinstance(primitive, Assembly):
            self.place_pieces(node, list(primitive.pieces(node.shape)))
        elif isinstance(primitive, Reduce | ScatterAdd):
            self.read_operands(node, self.start(Group(node.args[0].shape, anchor=node)))
            if isinstance(primitive, ScatterAdd):
                self.place_pieces(node, [Piece(whole(node.shape), None)])
        else:
            self.place_member(node)

    def place_pieces(self, node: Node, pieces: list[Piece]) -> None:
        for piece in reversed(pieces):
            group = self.start(Group(Slice(piece.place).infer(node)[0], anchor=node, piece=piece))
            if piece.operand is not None:
                self.read(node.args[piece.operand], group)

    def place_member(self, node: Node) -> None:
        readers = self.readers[node]
        group = max(readers, key=self.ranks.__getitem__, default=None)
        if group is None or not (readers[group] and self.fits(node, group)):
            group = self.start(Group(node.shape))
        if readers.keys() - {group}:
            self.stored.add(node)
        group.members.append(node)
        if isinstance(node.primitive, MatMul):
            group.product = node
        self.read_operands(node, group)

    def fits(self, node: Node, group: Group) -> bool:
        if node.shape != group.shape or len(group.members) >= _MOST_NODES:
            return False
        if group.writes and node.primitive.is_check:
            return False
        return group.takes_product or node not in self.epilogues

    def start(self, group: Group) -> Group:
        self.ranks[group] = len(self.ranks)
        return group

    def read(self, node: Node, group: Group, direct: bool = True) -> None:
        self.readers[node][group] = direct and self.readers[node].get(group, True)

    def read_operands(self, node: Node, group: Group, direct: bool = True) -> None:
        primitive = node.primitive
        for i, arg in enumerate(node.args):
            is_table = isinstance(primitive, MatMul) or (isinstance(primitive, Gather) and i == 0)
            is_row_index = i > 0 and row_axes(node) > 0
            self.read(arg, group, direct and not is_table and not is_row_index)


def row_axes(node: Node) -> int:
    """Return how many trailing axes each index of a gather or scatter spans."""
    if isinstance(node.primitive, Gather):
        return len(node.args[0].shape) - len(node.args) + 1
    if isinstance(node.primitive, ScatterAdd):
        return len(node.shape) - len(node.args) + 1
    return 0


def _with_checks_early(nodes: list[Node]) -> list[Node]:
    """Move each finiteness check next to its operand, so that it fuses with what makes that."""
    checks = defaultdict(list)
    for node in nodes:
        if isinstance(node.primitive, CheckFinite):
            checks[node.args[0]].append(node)
    others = (node for node in nodes if not isinstance(node.primitive, CheckFinite))
    return [each for node in others for each in (node, *checks.get(node, ()))]


def _inline_nodes(nodes: list[Node]) -> set[Node]:
    """Find counters, and scalars that come from Python numbers alone."""
    depths: dict[Node, int] = {}
    inline = set()
    for node in nodes:
        primitive = node.primitive
        if isinstance(primitive, Number):
            depths[node] = 0
        elif isinstance(primitive, Iota) and has_kernel(node):
            inline.add(node)
        elif node.args and all(arg in depths for arg in node.args) and not primitive.is_check:
            is_scalar = math.prod(node.shape) == 1 and isinstance(primitive, Pointwise)
            depth = 1 + max(depths[arg] for arg in node.args)
            spreads = isinstance(primitive, Broadcast | Reshape)
            if depth <= _DEEPEST_INLINE and (spreads or (is_scalar and has_kernel(node))):
                depths[node] = depth
    return inline | depths.keys()


def _epilogue_nodes(nodes: list[Node]) -> set[Node]:
    """Find matrix products, and the chains of first readers that could finish their tiles."""
    found: set[Node] = set()
    already_read: set[Node] = set()
    for node in nodes:
        continues = isinstance(node.primitive, Pointwise) and any(
            arg in found and arg not in already_read and arg.shape == node.shape
            for arg in node.args
        )
        if continues or isinstance(node.primitive, MatMul):
            found.add(node)
        already_read.update(node.args)
    return found

"""Deciding which nodes share a kernel.

The graph is visited from its end. A node joins the kernel of its earliest reader if that reads
it element for element; otherwise it starts a kernel. So kernels never form a cycle, and running
them in the order of their last nodes is always valid.
"""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from flux.compiler.graph import Graph, Input, Node, Number, Write, use_counts
from flux.compiler.kernels import C_TYPES, has_kernel
from flux.compiler.passes.recomputing import inline_nodes, recomputed_nodes
from flux.core.sizes import is_same
from flux.ops.checks import CheckFinite
from flux.ops.elementwise import Pointwise
from flux.ops.gathering import Gather, ScatterAdd
from flux.ops.products import MatMul
from flux.ops.reductions import Reduce
from flux.ops.rows import SetRows
from flux.ops.shapes import Assembly, Index, Layout, Piece, Reshape, Slice, View, are_equal, whole
from flux.tree.leaves import Shape

MOST_NODES = 64
"""In one kernel. It bounds compile time, and cuts a long loop into kernels that repeat."""

_MOST_PIECES = 4
"""That one kernel stores, such as the gradients of a recurrent cell's gates."""


@dataclass(eq=False)
class Group:
    """Nodes that one loop over ``shape`` computes, and what else becomes of their values."""

    shape: Shape
    members: list[Node] = field(default_factory=list)
    """Last first."""
    anchor: Node | None = None
    """A reduction, scatter or assembly that the loop feeds, or a node for NumPy to compute."""
    pieces: tuple[Piece, ...] = ()
    product: Node | None = None
    """A matrix product, or a reshape of one, whose blocks the members finish."""
    writes: tuple[Write, ...] = ()
    is_library_call: bool = False

    @property
    def takes_product(self) -> bool:
        folds = self.anchor is not None and not self.pieces
        return self.product is None and not folds and not self.writes


class Fusion:
    """The ``groups`` of a graph, in the order in which they run."""

    def __init__(self, graph: Graph, fuses_products: bool, most_nodes: int) -> None:
        self.most_nodes = most_nodes
        nodes = _with_checks_early(graph.nodes)
        uses = use_counts(graph)
        self.inline = inline_nodes(nodes)
        """Nodes so cheap that every kernel which needs one computes it again."""
        self.recomputed = recomputed_nodes(nodes, uses, is_exact=not fuses_products)
        self.products = _product_nodes(nodes, uses) if fuses_products else set()
        self.epilogues = _epilogue_nodes(nodes, self.products, self.recomputed)
        self.ranks: dict[Group, int] = {}  # a higher rank runs earlier
        self.readers: defaultdict[Node, dict[Group, bool]] = defaultdict(dict)
        """The groups that read each node, and whether they do so only element for element."""
        self.stored: set[Node] = set()
        """Members that are needed outside their group."""

        for bundle in reversed(graph.writes):
            in_rows = [write for write in bundle if sets_rows(write)]
            for part in [write for write in bundle if write not in in_rows], in_rows:
                if part:
                    self.place_writes(tuple(part))
        caller = self.start(Group(()))
        for node in graph.outputs:
            self.read(node, caller, direct=False)
        for node in reversed(nodes):
            self.place(node)
        self.groups = [group for group in reversed(self.ranks) if group is not caller]

    def place_writes(self, writes: tuple[Write, ...]) -> None:
        group = self.start(Group(written_by(writes[0]).shape, writes=writes))
        fuses = all(write.value.dtype in C_TYPES for write in writes)
        for write in writes:
            self.read(written_by(write), group, direct=fuses)
            for index in write.value.args[2:] if sets_rows(write) else ():
                self.read(index, group, direct=False)

    def place(self, node: Node) -> None:
        primitive = node.primitive
        if isinstance(primitive, Input | Number) or node in self.inline:
            return
        if node in self.products:
            self.place_member(node)
        elif isinstance(primitive, MatMul) and node not in self.readers and has_kernel(node):
            return  # its reshape has taken its place
        elif isinstance(primitive, SetRows) and node not in self.readers:
            return  # a write does it in place
        elif isinstance(primitive, View):
            for group in self.readers[node]:
                self.read(node.args[0], group, direct=False)
        elif not has_kernel(node) or isinstance(primitive, MatMul):
            group = self.start(Group(node.shape, anchor=node, is_library_call=True))
            self.read_operands(node, group, direct=False)
        elif isinstance(primitive, Assembly):
            self.place_pieces(node, list(primitive.pieces(node.shape)), primitive.is_mosaic)
        elif isinstance(primitive, Reduce | ScatterAdd):
            self.read_operands(node, self.start(Group(node.args[0].shape, anchor=node)))
            if isinstance(primitive, ScatterAdd):
                self.place_pieces(node, [Piece(whole(node.shape), None)], is_mosaic=False)
        else:
            self.place_member(node)

    def place_pieces(self, node: Node, pieces: list[Piece], is_mosaic: bool) -> None:
        shares_loops = is_mosaic and len(pieces) <= _MOST_PIECES
        group = None
        for piece in reversed(pieces):
            shape = piece_shape(node.shape, piece.place)
            if group is None or not is_same(group.shape, shape) or not shares_loops:
                group = self.start(Group(shape, anchor=node))
            group.pieces = (piece, *group.pieces)
            if piece.operand is not None:
                self.read(node.args[piece.operand], group)

    def place_member(self, node: Node) -> None:
        readers = self.readers[node]
        if node in self.recomputed and all(readers[g] and self.fits(node, g) for g in readers):
            for reader in readers:
                reader.members.append(node)
                self.read_operands(node, reader)
            return
        group = max(readers, key=self.ranks.__getitem__, default=None)
        if group is None or not (readers[group] and self.fits(node, group)):
            group = self.start(Group(node.shape))
        if readers.keys() - {group}:
            self.stored.add(node)
        if node in self.products:
            group.product = node
            self.read_operands(matmul_in(node), group, direct=False)
        else:
            group.members.append(node)
            self.read_operands(node, group)

    def fits(self, node: Node, group: Group) -> bool:
        if not are_equal(node.shape, group.shape) or len(group.members) >= self.most_nodes:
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
            is_table = isinstance(primitive, Gather) and i == 0
            is_row_index = i > 0 and row_axes(node) > 0
            self.read(arg, group, direct and not is_table and not is_row_index)


def sets_rows(write: Write) -> bool:
    """Tell whether a write leaves its target as it was but for some rows."""
    return isinstance(write.value.primitive, SetRows) and write.value.args[0] is write.target


def written_by(write: Write) -> Node:
    return write.value.args[1] if sets_rows(write) else write.value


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


def matmul_in(product: Node) -> Node:
    return product.args[0] if isinstance(product.primitive, Reshape) else product


@functools.lru_cache(maxsize=4096)
def piece_shape(shape: Shape, place: Index) -> Shape:
    return Slice(place).layout(Layout.dense(shape)).shape


def _product_nodes(nodes: list[Node], uses: Counter[Node]) -> set[Node]:
    """Find matrix products. A lone reshape that only splits one's rows stands in for it."""
    found = {node for node in nodes if isinstance(node.primitive, MatMul) and has_kernel(node)}
    for node in nodes:
        if isinstance(node.primitive, Reshape) and (source := node.args[0]) in found:
            is_lone = uses[source] == 1 and isinstance(source.primitive, MatMul)
            if is_lone and node.shape[-1:] == source.shape[-1:]:
                found ^= {source, node}
    return found


def _epilogue_nodes(nodes: list[Node], products: set[Node], recomputed: set[Node]) -> set[Node]:
    """Find the chains of first readers that could finish the blocks of ``products``."""
    found = set(products)
    already_read: set[Node] = set()
    for node in nodes:
        continues = isinstance(node.primitive, Pointwise) and any(
            arg in found and arg not in already_read and are_equal(arg.shape, node.shape)
            for arg in node.args
        )
        if continues and node not in recomputed:
            found.add(node)
        already_read.update(node.args)
    return found

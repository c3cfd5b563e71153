"""Halves on a GPU: all is done in float32, but for finding a number's neighbours."""

from flux.backends.gpu.extra_ops import Spelt
from flux.compiler.graph import Graph, Node, name_of
from flux.compiler.passes.halves import rounded, with_halves_widened
from flux.compiler.passes.rewrite import rewrite, with_args
from flux.core.primitive import DType
from flux.dtypes import is_bfloat16, is_half


def without_halves(graph: Graph) -> Graph:
    if not any(is_half(node.dtype) for node in graph.nodes):
        return graph
    return with_halves_widened(rewrite(graph, _spelt), can_run=lambda node: True)


def _spelt(node: Node, args: tuple[Node, ...]) -> Node:
    half, name = node.dtype, name_of(node)
    if not (is_half(half) and name in ("nextafter", "spacing")):
        return with_args(node, args)
    primitive = Spelt(f"{half} {name}", (half,) * (len(args) + 1), _neighbour(name, half))
    return Node.of(primitive, *(rounded(arg, half) for arg in args))


def _neighbour(name: str, half: DType) -> str:
    """Floats of one sign are in the order of their bits."""
    x, y, nan = f"from_{half}({{0}})", f"from_{half}({{1}})", "0x7fc0"
    if name == "nextafter":
        step = f"{x} == 0 ? ({{1}} & 0x8000) + 1 : ({y} > {x}) == ({x} > 0) ? {{0}} + 1 : {{0}} - 1"
        tie = "{1}" if is_bfloat16(half) else "{0}"
        return f"({x} != {x}) | ({y} != {y}) ? {nan} : {x} == {y} ? {tie} : {step}"
    # NumPy's spacing of a float16 looks upwards, and that of any other float away from zero.
    beside = "{0} + 1" if is_bfloat16(half) else f"{x} == 0 ? 1 : {x} > 0 ? {{0}} + 1 : {{0}} - 1"
    return f"fabs({x}) < INFINITY ? to_{half}(from_{half}({beside}) - {x}) : {nan}"

"""Primitives that have no kernel, in terms of those that do, for a device that has no other way."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flux.backends.device import Device
from flux.backends.host_prologue import left_to_host
from flux.compiler.builder import GraphBuilder
from flux.compiler.graph import Graph, Input, Node, Number
from flux.compiler.passes.loops import with_unrolled
from flux.compiler.passes.rewrite import recorded, rewrite
from flux.compiler.passes.simplify import simplify
from flux.core.box import create
from flux.dtypes import kind_of
from flux.loops.primitive import Scan
from flux.ops.checks import INDEX
from flux.ops.elementwise import Cast, add, cast, chain, where
from flux.ops.gathering import Neighbours, Put, ScatterExtreme, gather, put
from flux.ops.linalg.matrix_functions import Expm
from flux.ops.linalg.triangular import LU, LUSolve, RowOrder, TriangularSolve
from flux.ops.maths.entrywise import Round, Sinc
from flux.ops.maths.scans import Accumulate, Recurrence, span
from flux.ops.maths.signals import Convolve
from flux.ops.maths.sorting import ArgSort, Permutation, SearchSorted
from flux.ops.products import MatMul, product
from flux.ops.reductions import Max, Sum
from flux.ops.rows import SetRows, in_order
from flux.ops.shapes import Concatenate, Iota, SetSlice, Unslice, broadcast, move_axes, reshape
from flux.ops.sparse import HostProduct
from flux.ops.windows import Windows
from flux.tree.leaves import Array

Substitute = Callable[..., Array]
"""Takes the primitive and its operands."""

_ASSOCIATIVE = {
    *("add", "multiply", "maximum", "minimum", "fmax", "fmin", "hypot", "logaddexp", "logaddexp2"),
    *(f"{kind}_{how}" for kind in ("logical", "bitwise") for how in ("and", "or", "xor")),
}


def with_fallbacks(graph: Graph, builder: GraphBuilder, device: Device) -> Graph:
    """Replace all that the device cannot run, where there is a substitute."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        f = functools.partial(found[node], node.primitive) if node in found else node.primitive
        return recorded(builder, f, args) if args else node

    while True:
        on_host = left_to_host(graph, device)
        scans = (node for node in graph.nodes if type(node.primitive) is Scan)  # not a While
        if loops := [node for node in scans if not (node in on_host or device.runs(node))]:
            graph = simplify(with_unrolled(graph, builder, loops), builder)
            continue
        found = {
            node: substitute
            for node in graph.nodes
            if not (isinstance(node.primitive, Input | Number) or node in on_host)
            and not device.runs(node)
            and (substitute := _substitute_for(node))
        }
        if not found:
            return graph
        graph = simplify(rewrite(graph, rule, builder), builder)


def _substitute_for(node: Node) -> Substitute | None:
    if node.args and any(0 in each.shape for each in (node, *node.args)):
        return functools.partial(_without_empties, node)
    for kind, substitute in _SUBSTITUTES.items():
        if isinstance(node.primitive, kind) and (kind is not MatMul or node.dtype.kind == "b"):
            return substitute
    return None


def _without_empties(node: Node, primitive: Any, *args: Array) -> Array:
    parts = [arg for arg in args if arg.size]
    if isinstance(primitive, SetSlice | Put | SetRows):
        return args[0]
    if isinstance(primitive, Concatenate) and parts:
        return np.concatenate(parts, primitive.axis)
    if isinstance(primitive, Unslice) and parts:
        places = (place for place, arg in zip(primitive.places, args, strict=True) if arg.size)
        return Unslice(primitive.shape, tuple(places))(*parts)
    fill = np.zeros((), node.dtype)
    if math.prod(node.shape) and not parts:  # a fold of nothing
        fill = np.ravel(primitive.value(*(np.zeros(a.shape, a.dtype) for a in args)))[0]
    return broadcast(create(args[0], Cast(node.dtype), fill), node.shape)


def _scan(scan: Accumulate, x: Array) -> Array:
    """Each round doubles how far back an entry has looked, if the grouping makes no difference."""
    axis = scan.axis
    if scan.combine.name == "subtract":
        return Accumulate(add, axis)(np.concatenate([span(x, axis, 0, 1), -span(x, axis, 1)], axis))
    if scan.combine.name not in _ASSOCIATIVE:
        entries = (span(x, axis, i, i + 1) for i in range(x.shape[axis]))
        return np.concatenate(list(itertools.accumulate(entries, scan.combine)), axis)
    for reach in _doublings(x.shape[axis]):
        combined = scan.combine(span(x, axis, 0, -reach), span(x, axis, reach))
        x = np.concatenate([span(x, axis, 0, reach), combined], axis)
    return x


def _recurrence(recurrence: Recurrence, links: Array, terms: Array) -> Array:
    axis = recurrence.axis
    if recurrence.backwards:
        forwards = Recurrence(axis, backwards=False)
        return np.flip(_recurrence(forwards, np.flip(links, axis), np.flip(terms, axis)), axis)
    for reach in _doublings(terms.shape[axis]):  # each link then spans so many steps
        later = span(terms, axis, reach) + chain(links, span(terms, axis, 0, -reach))
        terms = np.concatenate([span(terms, axis, 0, reach), later], axis)
        links = chain(span(links, axis, reach), span(links, axis, 0, -reach))
    return terms


def _doublings(length: int) -> list[int]:
    return [*itertools.takewhile(lambda n: n < length, (2**p for p in itertools.count()))]


def _precedes(a: Array, b: Array) -> Array:
    """The order of a sort, in which NaN comes last."""
    return (a < b) | ((a == a) & (b != b))


def _sorting_order(sort: Permutation, x: Array) -> Array:
    """A bitonic network in which every pair rises, so that any length will do."""
    axis = sort.axis % x.ndim
    lanes, length = move_axes(x, (axis,), x.ndim - 1), x.shape[axis]
    keys = reshape(lanes, (x.size // length, length))
    rows, places = create(x, Iota((len(keys), 1))), create(x, Iota((length,)))
    order = broadcast(places, keys.shape)
    for half in _doublings(length):
        for mask in 2 * half - 1, *reversed(_doublings(half)):
            partners = where((places ^ mask) < length, places ^ mask, places)
            other = gather(order, rows, partners)
            ours, theirs = gather(keys, rows, order), gather(keys, rows, other)
            is_before = _precedes(theirs, ours) | (~_precedes(ours, theirs) & (other < order))
            order = where(is_before == (partners > places), other, order)
    return move_axes(reshape(order, lanes.shape), (x.ndim - 1,), axis)


def _bisection(search: SearchSorted, a: Array, v: Array) -> Array:
    count = broadcast(create(a, Cast(INDEX), 0), v.shape)
    for step in reversed(_doublings(len(a) + 1)):
        probe = gather(a, np.minimum(count + step, len(a)) - 1)
        is_past = _precedes(probe, v) if search.side == "left" else ~_precedes(v, probe)
        count = where(is_past & (count + step <= len(a)), count + step, count)
    return count


def _put(_: Put, x: Array, values: Array, positions: Array) -> Array:
    turns = cast(create(x, Iota(positions.shape)), np.int32 if positions.size < 2**31 else INDEX)
    last = cast(ScatterExtreme(x.shape, Max)(turns, positions), INDEX)
    return where(last < 0, x, gather(broadcast(values, positions.shape), np.maximum(last, 0)))


def _set_rows(setting: SetRows, x: Array, rows: Array, *indices: Array) -> Array:
    positions = gather(in_order(create(x, Iota(x.shape)), setting.axes), *indices)
    return reshape(put(*(reshape(a, (a.size,)) for a in (x, rows, positions))), x.shape)


def _neighbours(neighbours: Neighbours, index: Array) -> Array:
    order = ArgSort(-1)(index)[:: 1 if neighbours.later else -1]
    sources, targets = order[:-1], order[1:]
    links = where(gather(index, sources) == gather(index, targets), targets, len(index))
    return put(broadcast(create(index, Cast(INDEX), len(index)), (len(index) + 1,)), links, sources)


def _convolved(convolution: Convolve, a: Array, v: Array) -> Array:
    a, v = (a, v) if a.shape[-1] >= v.shape[-1] else (v, a)
    *stack, width = v.shape
    if convolution.mode == "full":
        edge = np.zeros_like(a, shape=(*stack, width - 1))
        a = np.concatenate([edge, a, edge], -1)
    lanes = math.prod(stack)
    windows = Windows((width,), (1,), (1,))(reshape(a, (lanes, a.shape[-1], 1)))
    terms = windows * reshape(np.flip(v, -1), (lanes, 1, width, 1))
    return reshape(Sum((2, 3))(terms), (*stack, terms.shape[1]))


def _rounded(rounding: Round, x: Array) -> Array:
    scale = 10 ** abs(rounding.decimals)
    if rounding.decimals >= 0:
        return np.rint(x * scale) / scale if kind_of(x.dtype) == "f" else x
    return cast(np.rint(x / scale) * scale, x.dtype)


_SUBSTITUTES: dict[type, Substitute] = {
    Accumulate: _scan,
    Recurrence: _recurrence,
    Permutation: _sorting_order,
    SearchSorted: _bisection,
    Put: _put,
    SetRows: _set_rows,
    Neighbours: _neighbours,
    Convolve: _convolved,
    Round: _rounded,
    Expm: Expm.by_products,
    HostProduct: HostProduct.on_any_device,
    Sinc: lambda sinc, x: sinc.at_angle(np.pi * x),
    **dict.fromkeys((LU, LUSolve, RowOrder, TriangularSolve), lambda own, *args: own.value(*args)),
    MatMul: lambda _, a, b: product(cast(a, np.float32), cast(b, np.float32)) > 0,
}

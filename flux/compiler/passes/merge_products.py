"""Turning the many small shares of a gradient that a loop leaves into a few large ones.

A weight used on every lap gets ``x0.T @ g0 + x1.T @ g1 + ...``, which is ``X.T @ G`` for the rows
of all laps together. A bias gets a sum of sums, likewise.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from flux.compiler.graph import Graph, Node, use_counts
from flux.dtypes import kind_of
from flux.ops.elementwise import add
from flux.ops.products import product
from flux.ops.reductions import Sum
from flux.ops.shapes import Concatenate, Transpose
from flux.tree.leaves import Array

_FEWEST_TERMS = 4
_SMALL_TERM = 512
"""Rows. A longer product is efficient as it is."""
_MOST_ROWS = 4096
"""In one merged term, since they must all be kept until it is computed."""

_flip, _sum_rows = Transpose((1, 0)), Sum((0,))


class Series(NamedTuple):
    """A sum of like terms, each given by the arrays whose rows it runs over."""

    terms: list[tuple[Node, ...]]
    rest: Node | None
    """What else the chain of additions began with."""

    def total(self, box: Callable[[Node], Array]) -> Array:
        columns = zip(*self.terms, strict=True)
        *left, right = (_joined([box(node) for node in column]) for column in columns)
        merged = product.decompose(_flip(*left), right) if left else _sum_rows(right)
        return merged if self.rest is None else box(self.rest) + merged


def find_series(graph: Graph) -> dict[Node, Series]:
    """Return the series that can replace each of some additions."""
    uses = use_counts(graph)
    growing: dict[Node, tuple[Series, int]] = {}  # with its rows

    def term(node: Node) -> tuple[Node, ...]:
        rows = node.args if node.primitive is _sum_rows else ()
        if node.primitive is product and node.args[0].primitive is _flip:
            rows = node.args[0].args[0], node.args[1]
        is_small = all(len(x.shape) == 2 and x.shape[0] <= _SMALL_TERM for x in rows)
        return rows if is_small and uses[node] == 1 and kind_of(node.dtype) == "f" else ()

    for node in graph.nodes:
        if node.primitive is not add or not (new := term(node.args[1])):
            continue
        head, tail = node.args
        if head is tail or (head.shape, head.dtype) != (tail.shape, tail.dtype):
            continue
        if head in growing and uses[head] == 1 and growing[head][1] < _MOST_ROWS:
            series, rows = growing.pop(head)
        elif first := term(head):
            series, rows = Series([first], None), first[0].shape[0]
        else:
            series, rows = Series([], head), 0
        series.terms.append(new)
        growing[node] = series, rows + new[0].shape[0]
    return {node: s for node, (s, _) in growing.items() if len(s.terms) >= _FEWEST_TERMS}


def _joined(arrays: list[Array]) -> Array:
    return Concatenate(0, (0, *accumulate(x.shape[0] for x in arrays)))(*arrays)

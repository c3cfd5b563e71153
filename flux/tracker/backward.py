"""The backward pass."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flux.core.box import Box, create
from flux.core.joint import Share, Shares
from flux.dtypes import is_half, kind_of, wide_dtype
from flux.indexing.views import writable
from flux.ops.elementwise import Cast, cast, conjugate, copy, multiply, real, square
from flux.ops.gathering import Rows, ScatterAdd
from flux.ops.reductions import unbroadcast
from flux.ops.rows import is_sparse
from flux.ops.shapes import Patch, Reshape, Slice, Transpose, Unslice, broadcast, reshape
from flux.tracker.debug_nans import check_sources, debugging
from flux.tracker.nodes import Node
from flux.tracker.segments import Segment, follower, newest_first
from flux.tracker.singular.repeated_spectra import refuse_matrix_functions
from flux.tracker.singular.squares import smoothed
from flux.tree.leaves import Array, OnDevice

_DEEPEST = 4
"""Sparse gradients pass through at most this many views in a row, since merging them recurses."""


class Viewed(NamedTuple):
    """Sparse gradients of a view, kept so until they can join those of equal views."""

    view: Any
    out: Array
    parts: list[Any]
    depth: int


def backpropagate(
    nodes: Sequence[Node],
    seeds: dict[Node, Array],
    segments: Sequence[Segment] = (),
    keep: bool = False,
    as_rows: Container[Node] = (),
    apart: Mapping[Node, list[Any]] = {},
) -> dict[Node, Array]:
    """Return the gradient of each source that the ``seeds`` reach.

    Nodes are released on the way, unless ``keep`` is set. Complex gradients travel conjugated,
    which lets one rule serve real and complex operands. Those of half precision travel, and are
    returned, in float32: that does what scaling the loss would, with no scale to find.
    A source in ``as_rows`` that was only looked up gets its ``Rows``, and no array of its shape.
    For one in ``apart``, the gradients of small slices and gathers are added to its list instead.
    """
    refuse_matrix_functions(nodes, segments, seeds, _sweep)
    is_plain = not segments and follower.get() is None
    order = reversed(nodes) if is_plain else newest_first(nodes, segments)
    return _sweep(order, seeds, keep, as_rows=as_rows, apart=apart)


def _sweep(
    nodes: Iterable[Node],
    seeds: dict[Node, Array],
    keep: bool,
    ends: Container[Node] = (),
    as_rows: Container[Node] = (),
    apart: Mapping[Node, list[Any]] = {},
) -> dict[Node, Array]:
    grads = {node: conjugate(_fitted(seed, seed.dtype)) for node, seed in seeds.items()}
    sparse: defaultdict[Node, list[Any]] = defaultdict(list)
    looked_up: dict[Node, Array] = {}
    with np.errstate(all="ignore"):  # a branch that was not taken may overflow harmlessly
        for node in nodes:
            if node in sparse:
                parts = sparse.pop(node)
                if node not in grads and (viewed := _kept_sparse(node, parts)):
                    sparse[node.parents[0][1]].append(viewed)
                    if not keep:
                        node.release()
                    continue
                if node in as_rows and node not in grads and _are_rows(node.out, parts):
                    looked_up[node] = joined(parts, node.out.shape)
                    continue
                if type(parts[0]) is Share:
                    grads[node] = Shares(parts, [i for i, _ in node.parents])
                else:
                    grads[node] = merged(node.out, grads.get(node), parts)
            primitive = node.primitive
            if primitive is None or node not in grads or node in ends:
                continue
            step = smoothed(node) if primitive is square or primitive is multiply else node
            g, primitive, out, args = grads.pop(node), step.primitive, step.out, step.args
            for i, parent in step.parents:
                share = primitive.vjp(i, g, out, args)
                if share is None:
                    continue
                if isinstance(share, tuple):
                    is_apart = parent in apart and _is_small(share, args[i].shape)
                    (apart if is_apart else sparse)[parent].append(share)
                    continue
                operand = args[i]
                shape = operand.shape  # comparing other ranks would tie a varying size
                if len(share.shape) != len(shape) or share.shape != shape:
                    share = unbroadcast(share, shape)
                if share.dtype is not operand.dtype or is_half(share.dtype):
                    share = _fitted(share, operand.dtype)
                grads[parent] = grads[parent] + share if parent in grads else share
            if not keep:
                node.release()
    check_sources(grads.values())
    return {node: conjugate(g) for node, g in grads.items()} | looked_up


def unit_seed(loss: Array) -> Array:
    return broadcast(create(loss, Cast(loss.dtype), 1.0), loss.shape)


def owned(g: Array, dtype: Any, handed_out: set[int]) -> Array:
    """Return a gradient as an array that its receiver may write to without changing another."""
    g = cast(g, dtype)
    if isinstance(g, OnDevice):
        return writable(copy(g))
    if isinstance(g, Box):
        return g.snapshot()
    if type(g) is not np.ndarray or g.base is not None or id(g) in handed_out:
        return np.array(g, order="C")
    handed_out.add(id(g))
    return g


def _fitted(g: Array, dtype: Any) -> Array:
    return cast(real(g) if g.dtype.kind == "c" and dtype.kind != "c" else g, wide_dtype(dtype))


def _kept_sparse(node: Node, parts: list[Any]) -> Viewed | None:
    """Spare a look-up such as ``table[:, i]`` an array of zeros for the transpose within it."""
    if not isinstance(node.primitive, Slice | Transpose | Reshape):
        return None
    depth = 1 + max(part.depth if isinstance(part, Viewed) else 0 for part in parts)
    return Viewed(node.primitive, node.out, parts, depth) if depth <= _DEEPEST else None


def merged(like: Array, total: Array | None, parts: list[Any]) -> Array:
    """Add up gradients of slices and gathers with one array of zeros, not one for each."""
    shape = like.shape
    dense = []
    patches = [part for part in parts if isinstance(part, Patch)]
    by_view = defaultdict(list)
    for part in parts:
        if isinstance(part, Viewed):
            by_view[part.view].append(part)
    for view, group in by_view.items():
        out = group[0].out
        g = merged(out, None, [part for viewed in group for part in viewed.parts])
        share = view.vjp(0, g, out, (like,))
        if isinstance(share, Patch):
            patches.append(share)
        else:
            total = share if total is None else total + share
    if patches:
        places, values = zip(*patches, strict=True)
        dense.append(Unslice(shape, places)(*values))
    by_depth = defaultdict(list)
    for part in parts:
        if isinstance(part, Rows):
            by_depth[len(part.indices)].append(part)
    for gathers in by_depth.values():
        indices, values = joined(gathers, shape)
        dense.append(ScatterAdd(shape)(values, *indices))
    for part in dense:
        total = part if total is None else total + part
    return total


def _is_small(part: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(part, Patch | Rows) and is_sparse(shape, part.values.shape)


def _are_rows(like: Array, parts: list[Any]) -> bool:
    depths = {len(part.indices) if isinstance(part, Rows) else 0 for part in parts}
    return (
        len(depths) == 1 and 0 not in depths and kind_of(like.dtype) == "f" and debugging() is None
    )


def joined(gathers: list[Rows], shape: tuple[int, ...]) -> Rows:
    """Put the rows of several gathers one after another, with a vector for each index."""
    row_shape = shape[len(gathers[0].indices) :]
    columns = zip(*(_flattened(rows, row_shape) for rows in gathers), strict=True)
    values, *indices = (np.concatenate(c) if c[1:] else c[0] for c in columns)
    return Rows(indices, values)


def _flattened(rows: Rows, row_shape: tuple[int, ...]) -> list[Array]:
    picked = rows.values.shape[: rows.values.ndim - len(row_shape)]
    count = math.prod(picked)
    indices = (reshape(broadcast(index, picked), (count,)) for index in rows.indices)
    return [reshape(rows.values, (count, *row_shape)), *indices]

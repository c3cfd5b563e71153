"""Jacobians and Hessians, whole or times a vector. All of them run a model in test mode."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from flux.core.box import Box
from flux.core.capture import Loan
from flux.core.operands import as_array
from flux.dtypes import is_inexact, kind_of
from flux.errors import LostGradientError, NeedsOneValue
from flux.indexing.views import is_scalar, writable
from flux.indexing.write_log import settled
from flux.tracker.backward import owned
from flux.tracker.forward import Forward, linearised
from flux.tracker.gradients import Function, Pullback, call_clearly, gradient, paired, watch_all
from flux.tracker.vmap import vmap
from flux.tree.buffer import Buffer
from flux.tree.flattening import Flattened
from flux.tree.layer import Layer
from flux.tree.leaves import Array, Tree, is_array, is_parameter
from flux.tree.modes import evaluating
from flux.tree.parameters import counterparts
from flux.tree.transaction import provisionally
from flux.tree.walking import Owner, walk

_AT_ONCE = 128
"""Rows or columns of a Jacobian in one pass. Each needs the memory of a pass of its own."""


def jacobian(f: Function, x: Array) -> Array:
    """Return the derivatives of ``f(x)`` by each element of ``x``: ``f(x).shape + x.shape``.

    It calls ``f`` once, and then takes columns forwards or rows backwards, whichever are fewer.
    """
    return _jacobian(f, x, is_hessian=False)


def hessian(f: Function, x: Array) -> Array:
    """Return the second derivatives of the number ``f(x)``, in shape ``x.shape + x.shape``."""
    return _jacobian(lambda x: gradient(f, x)[0], x, is_hessian=True)


def jvp(f: Function, x: Tree, v: Tree) -> tuple[Any, Any]:
    """Return ``f(x)``, and its derivative in the direction ``v``, which is shaped like ``x``.

    Both come from one forward pass, whose memory does not grow with its length.
    """
    with evaluating():
        counterparts(Flattened(x), v)  # raises unless v has the structure and the ties of x
        return provisionally(_jvp, f, x, v)


def hvp(f: Function, x: Tree, v: Tree) -> Tree:
    """Return the Hessian of the number ``f(x)`` times ``v``, without forming the Hessian."""
    return jvp(lambda x: gradient(f, x)[0], x, v)[1]


def _jvp(f: Function, x: Tree, v: Tree) -> tuple[Any, Any]:
    trace = Forward()
    try:
        _, (dual,), _ = watch_all(trace, (x,), loan := Loan())
        boxes = ((path, leaf) for path, leaf, _ in walk(dual, "direction") if trace.owns(leaf))
        for source, tangent in paired(boxes, v, "direction"):
            source.tangent = tangent
        with loan.guarding(f, (x,)):
            result = call_clearly(f, dual)
        found = _tangents_of(trace, result)
        return trace.unwrap(result), found
    finally:
        trace.release()


def _tangents_of(trace: Forward, result: Tree) -> Tree:
    """Return a tree like ``result`` with a tangent for each float, and ``None`` for integers."""
    flat, handed_out = Flattened(result), set[int]()
    leaves = {id(leaf): trace.settled(settled(leaf)) for leaf in flat.leaves}
    duals = {key: leaf.node for key, leaf in leaves.items() if trace.owns(leaf)}
    tangents = dict(zip(duals, trace.tangents(list(duals.values())), strict=True))
    made: dict[int, Array] = {}

    def tangent_of(leaf: Any, owner: Owner) -> Any:
        is_number = is_inexact(leaf) and not isinstance(owner, Layer)
        if not (is_parameter(leaf) or is_number):
            return None if owner is None or is_array(leaf) or isinstance(leaf, Buffer) else leaf
        if (key := id(leaf)) not in made:
            value = leaves[key].inner if key in duals else as_array(leaves[key])
            t = tangents.get(key)
            t = np.zeros_like(value) if t is None else owned(t, value.dtype, handed_out)
            is_scalar_like = is_scalar(leaf) if isinstance(leaf, Box) else not is_array(leaf)
            made[key] = t[()] if is_scalar_like else writable(t)
        return made[key]

    return flat.rebuilt(map(tangent_of, flat.leaves, flat.owners))


def _jacobian(f: Function, x: Array, is_hessian: bool) -> Array:
    x = _real("its argument", x)
    with evaluating():
        y, back = provisionally(Pullback.of, lambda x: _real("the function's result", f(x)), (x,))
        shape = y.shape + x.shape
        if 0 in shape:
            return np.zeros(shape, x.dtype)
        if back.outputs and (is_hessian or x.size < y.size):
            with suppress(LostGradientError):  # a custom back may give rows and not columns
                (source,), result = back.sources, back.outputs[0][1].node
                push, has_hooks = linearised(back.nodes, back.tape.segments, source, result)
                if is_hessian or not has_hooks:
                    columns = _stacked_over_basis(
                        lambda t: np.zeros_like(y) if (t := push(t)) is None else t, x
                    )
                    return columns.T.reshape(shape).astype(x.dtype)
        return _stacked_over_basis(lambda seed: back(seed)[0], y).reshape(shape)


def _stacked_over_basis(linear: Function, like: Array) -> Array:
    """Apply ``linear`` to each unit array shaped like ``like``, and give each result a row."""
    count, rows = math.prod(like.shape), []
    for start in range(0, count, _AT_ONCE):
        units = np.eye(min(_AT_ONCE, count - start), count, start, like.dtype)
        units = units.reshape(len(units), *like.shape)
        try:
            results = vmap(linear)(units)
        except NeedsOneValue:  # a custom back that calls another library
            results = np.stack([linear(unit) for unit in units])
        rows.append(results.reshape(len(units), -1))
    return np.concatenate(rows)


def _real(what: str, x: Any) -> Array:
    if not (is_array(x) or is_inexact(x) or isinstance(x, int | np.integer | list | tuple)):
        raise TypeError(
            f"A Jacobian or Hessian needs an array as {what}, not a {type(x).__name__}. "
            "For a model, use flux.destructure."
        )
    if isinstance(x, list | tuple) and x:
        return np.stack([_real(what, part) for part in x])
    x = as_array(x)
    if x.dtype.kind == "c":
        raise TypeError(
            f"A Jacobian or Hessian needs real numbers as {what}. Treat the real and imaginary "
            "parts as separate entries, or use flux.jvp."
        )
    return x if kind_of(x.dtype) == "f" else x.astype(np.float64)

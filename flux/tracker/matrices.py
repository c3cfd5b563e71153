"""Jacobians and Hessians, whole or times a vector. All of them run a model in test mode."""

import math
from typing import Any

import numpy as np

from flux.errors import LostGradientError, NeedsOneValue
from flux.ops.primitive import as_array
from flux.tracker.batching import vmap
from flux.tracker.gradients import Function, gradient, pullback
from flux.tree.leaves import Array, Tree, is_array, is_parameter
from flux.tree.modes import evaluating
from flux.tree.walking import map_leaves

_AT_ONCE = 128
"""Rows of a Jacobian in one pass. Each needs the memory of a backward pass."""


def jacobian(f: Function, x: Array) -> Array:
    """Return the derivatives of ``f(x)`` by each element of ``x``: ``f(x).shape + x.shape``."""
    x = _real("its argument", x)
    with evaluating():
        y, back = pullback(lambda x: _real("the function's result", f(x)), x)
        shape = y.shape + x.shape
        if 0 in shape:
            return np.zeros(shape, x.dtype)
        if 4 * x.size < y.size:  # a pass for each column is then far less work
            try:
                return _stacked_over_basis(_transposed(back, y), x).T.reshape(shape).astype(x.dtype)
            except LostGradientError:
                pass  # a custom back that is not differentiable still gives rows
        return _stacked_over_basis(lambda seed: back(seed)[0], y).reshape(shape)


def hessian(f: Function, x: Array) -> Array:
    """Return the second derivatives of the number ``f(x)``, in shape ``x.shape + x.shape``."""
    return jacobian(lambda x: gradient(f, x)[0], x)


def jvp(f: Function, x: Tree, v: Tree) -> tuple[Any, Any]:
    """Return ``f(x)``, and its derivative in the direction ``v``, which is shaped like ``x``."""
    with evaluating():
        y, back = pullback(f, x)
        return y, _transposed(back, y)(v)


def hvp(f: Function, x: Tree, v: Tree) -> Tree:
    """Return the Hessian of the number ``f(x)`` times ``v``, without forming the Hessian."""
    with evaluating():
        return pullback(lambda x: gradient(f, x)[0], x)[1](v)[0]


def _transposed(back: Function, y: Tree) -> Function:
    """Return the map from a change of the argument to that of ``y``.

    ``back`` is linear, and is the transpose of that map, so its own pullback is the map.
    """

    rng = np.random.default_rng(0)

    def seed_for(leaf: Any) -> Any:
        """Any seed would do, but at zero a rule that has no derivative would not object."""
        if not (is_parameter(leaf) or isinstance(leaf, float | complex | np.inexact)):
            return None
        dtype, (real, imaginary) = np.result_type(leaf), rng.uniform(0.5, 1.5, (2, *np.shape(leaf)))
        return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)

    forward = pullback(lambda seed: back(seed)[0], map_leaves(seed_for, y))[1]
    return lambda v: forward(v)[0]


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
    if not (is_array(x) or isinstance(x, int | float | complex | np.number | list | tuple)):
        raise TypeError(
            f"A Jacobian or Hessian needs an array as {what}, not a {type(x).__name__}. "
            "For a model, use flux.destructure."
        )
    x = (
        np.stack([_real(what, part) for part in x])
        if isinstance(x, list | tuple) and x
        else as_array(x)
    )
    if x.dtype.kind == "c":
        raise TypeError(
            f"A Jacobian or Hessian needs real numbers as {what}. Treat the real and imaginary "
            "parts as separate entries, or use flux.jvp."
        )
    return x if x.dtype.kind == "f" else x.astype(np.float64)

"""Derivatives of a solution by the implicit function theorem, however that was found.

Each is the solution of a linear system, and so has derivatives by the same rule.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from flux.core.box import is_differentiated
from flux.core.primitive import DType, Operands, Tangents, Typed, repeated
from flux.dtypes import kind_of
from flux.errors import SolverError
from flux.linalg import lu_factor, lu_solve
from flux.loops.body import Body, Type
from flux.loops.outlines import WithBody
from flux.loops.staging import staged
from flux.ops.checks import Require
from flux.solvers.equations import (
    Map,
    epsilon,
    held_still,
    length,
    recorded,
    replayed,
    scattered,
    signs_like,
)
from flux.solvers.krylov import MOST_BY_LU, Krylov
from flux.solvers.singular import require_regular
from flux.tracker.forward import with_tangents
from flux.tracker.gradients import pullback
from flux.tracker.vmap import Batch, vmap
from flux.tree.leaves import Array, Shape

_require_solved = Require(
    SolverError,
    "A linear solve did not converge. If this is flux.solve, the function must be linear and have "
    "an inverse, and may need more max_steps or a larger rtol. If it is the derivative of a root "
    "or a fixed point, the Jacobian there is singular or nearly so.",
)


class Implicit(WithBody):
    """Its first operand, at which ``body`` gives zeros. The rest are the body's other inputs."""

    krylov: Krylov
    tracked: tuple[int, ...]
    """The operands whose gradients are likely to be asked for, and so are found together."""
    is_linear: bool
    batches: tuple[tuple[int, tuple[bool, ...]], ...] = ()
    """For each ``vmap``, outermost first: its size, and which operands it maps."""

    def value(self, x: Array, *constants: Array) -> Array:
        return x

    decompose = value

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape, args[0].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        if i not in self.tracked:
            return staged(_gradients, (self, (i,)), [g, out, *args[1:]])[0] if i else None
        if not _last.answers(self, g, i):
            found = staged(_gradients, (self, self.tracked), [g, out, *args[1:]])
            _last.keep(self, g, dict(zip(self.tracked, found, strict=True)))
        return _last.shares.pop(i)

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array | None:
        if not (moved := tuple(i for i in tangents if i)):
            return None
        return staged(_tangent, (self, moved), [*map(tangents.get, moved), out, *args[1:]])[0]

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        batches = (size, (True, *mapped[1:])), *self.batches
        x = args[0] if mapped[0] else repeated(args[0], size)
        return Implicit.of(self.body, self.krylov, self.tracked, self.is_linear, batches)(
            x, *args[1:]
        )

    def for_each(self, f: Callable[..., Array], vector: Array, args: Operands) -> Array:
        """Stack ``f(args, vector)`` of each example."""
        batches = []
        for size, mapped in self.batches:
            batches.append(batch := Batch(size))
            args = [batch.box(x) if m else x for x, m in zip(args, mapped, strict=True)]
            vector = batch.box(vector)
        result = f(args, vector)
        for batch in reversed(batches):
            result = batch.stacked(result)
        return result

    def residual(self, args: Operands) -> Array:
        return self.for_each(lambda args, _: self.body.replay(args, args[0])[0], args[0], args)

    def adjoint(self, args: Operands, g: Array) -> Array:
        """Return how the equations of one example count towards a gradient."""
        back = pullback(replayed(self.body, args[1:]), args[0])[1]
        weights = solved(lambda v: back(v)[0], -g, self.krylov, is_jacobian=True)
        if not self.is_linear:
            x, *constants = held_still(args)
            times = slope(replayed(self.body, constants), x)
            roughly = partial(searched, times, krylov=self.krylov._replace(rtol=0.1))
            require_regular(self.body, [x, *constants], held_still([weights])[0], roughly)
        return weights

    def tangent(self, args: Operands, b: Array) -> Array:
        """Return the change in the solution of one example that changes its equations by ``b``."""
        if not self.is_linear:
            self.adjoint(held_still(args), scattered(args[0]))  # for its checks
        return solved(
            slope(replayed(self.body, args[1:]), args[0]), b, self.krylov, is_jacobian=True
        )


class _LastAnswer(threading.local):
    """A backward pass asks for one operand after another, and one adjoint solve serves them all."""

    def __init__(self) -> None:
        self.asked: Any = None
        self.shares: dict[int, Array] = {}

    def keep(self, rule: Implicit, g: Array, shares: dict[int, Array]) -> None:
        self.asked, self.shares = (rule, weakref.ref(g, lambda _: shares.clear())), shares

    def answers(self, rule: Implicit, g: Array, i: int) -> bool:
        return i in self.shares and self.asked[0] is rule and self.asked[1]() is g


_last = _LastAnswer()


def _gradients(rule: Implicit, wanted: tuple[int, ...], arrays: Operands) -> Operands:
    def residual(changing: list[Array]) -> Array:
        given = dict(zip(wanted, changing, strict=True))
        return rule.residual([given.get(i, x) for i, x in enumerate(args)])

    g, *args = arrays
    weights = rule.for_each(rule.adjoint, g, args)
    return pullback(residual, [args[i] for i in wanted])[1](weights)[0]  # type: ignore[no-any-return]


def _tangent(rule: Implicit, moved: tuple[int, ...], arrays: Operands) -> Operands:
    tangents, args = dict(zip(moved, arrays, strict=False)), arrays[len(moved) :]
    _, (change,) = with_tangents(lambda args: [rule.residual(args)], args, tangents)
    if change is None:
        return [np.zeros_like(args[0])]
    return [rule.for_each(rule.tangent, -change, args)]


def slope(f: Map, x: Array) -> Map:
    """Return the product with the Jacobian of ``f`` at ``x``."""

    def times(v: Array) -> Array:
        _, (change,) = with_tangents(lambda xs: [f(*xs)], [x], {0: v})
        return np.zeros_like(v) if change is None else change

    return times


def solution(
    body: Body, x: Array, constants: Operands, krylov: Krylov, is_linear: bool = False
) -> Array:
    """Give ``x``, at which ``body`` is zero, its derivatives."""
    kinds = enumerate(map(Type.of, constants), 1)
    floats = [i for i, kind in kinds if kind_of(kind.dtype) in "fc" and not kind.weak]
    tracked = [i for i in floats if is_differentiated(constants[i - 1])] or floats
    return Implicit.of(body, krylov, tuple(tracked), is_linear)(x, *constants)


def solved(f: Map, b: Array, krylov: Krylov, is_jacobian: bool = False) -> Array:
    """Return the ``x`` for which a linear ``f(x)`` is ``b``."""
    body, constants = recorded(f, b)
    krylov = krylov.beside([b, *constants])
    # A Jacobian is sure to be linear, and its terms may cancel far more than its size shows.
    is_exact = is_jacobian and b.shape[0] <= krylov.most_dense
    search = _checked_division if is_exact else _checked_search
    (x,) = staged(search, (body, krylov), held_still([b, *constants]))
    body, constants = recorded(lambda x: replayed(body, constants)(x) - b, b)
    return solution(body, x, constants, krylov, is_linear=True)


def _checked_search(body: Body, krylov: Krylov, arrays: Operands) -> Operands:
    b, *constants = arrays
    f = replayed(body, constants)
    x, probe = searched(f, b, krylov), np.zeros_like(b) + signs_like(b)
    goal, rounding = krylov.tolerance(b), 64 * epsilon(b) * length(f(probe)) / length(probe)
    # With a singular matrix, a vast x would excuse any residual, or leave none by luck.
    least, most = 4 * goal * length(b), max(4 * goal, 0.01) * length(b)
    allowed = np.clip(rounding * length(x), least, most)
    is_solved = (length(f(x) - b) <= allowed) & (length(f(0.7 * x) - 0.7 * b) <= most)
    return [_required(is_solved, x, b)]


def _checked_division(body: Body, krylov: Krylov, arrays: Operands) -> Operands:
    """Large terms that cancel leave a large residual, so it is judged by the error that it shows.

    That is as large as ``x`` if the matrix is singular, and does not depend on anything's units.
    """
    b, *constants = arrays
    f = replayed(body, constants)
    x = _divided(matrix := _written_out(f, b), b)
    residuals = np.stack([f(x) - b, f(0.7 * x) - 0.7 * b], axis=1)  # one may be zero by luck
    errors, sizes = _divided(matrix, residuals), np.abs(matrix)
    is_slight = sizes @ np.abs(errors) < 0.01 * (sizes @ np.abs(x))[:, None]
    is_solved = length(np.where(is_slight, 0, residuals)) <= 0.01 * length(b)
    return [_required(is_solved, x - errors[:, 0], b)]


def _required(is_solved: Array, x: Array, b: Array) -> Array:
    is_given = np.all(np.isfinite(b))  # or else the NaN passes on, as through any operation
    _require_solved(is_solved | ~is_given)
    return np.where(is_given, x, np.nan)


def searched(f: Map, b: Array, krylov: Krylov) -> Array:
    """Solve a linear system. Where that fails, the result is not finite."""
    if b.shape[0] > krylov.most_dense:
        x, left = krylov.solve(f, b)
        return np.where(left <= length(b) / 2, x, np.nan)
    return _divided(_written_out(f, b), b)


def _written_out(f: Map, like: Array) -> Array:
    return vmap(f)(np.zeros_like(like) + np.eye(len(like), dtype=like.dtype)).T


def _divided(matrix: Array, b: Array) -> Array:
    if len(b) > MOST_BY_LU:
        identity = np.eye(len(b), dtype=b.dtype)
        is_regular = np.isfinite(np.linalg.slogdet(matrix)[1])  # or else NumPy would raise
        x = np.linalg.solve(np.where(is_regular, matrix, identity), np.where(is_regular, b, np.nan))
    else:
        x = lu_solve(lu_factor(matrix, check_finite=False), b, check_finite=False)
    return np.where(np.all(b == 0), 0, x)

"""``root`` and ``fixed_point``: the searches. Their derivatives are in ``implicit.py``."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.primitive import DType, Operands, Typed
from flux.errors import SolverError, require_count
from flux.loops.body import Body
from flux.loops.conditional import repeat
from flux.loops.outlines import WithBody
from flux.loops.staging import staged
from flux.ops.checks import INDEX, Require
from flux.ops.elementwise import where
from flux.solvers.equations import (
    Unknowns,
    called,
    epsilon,
    held_still,
    length,
    peak,
    recorded,
    replayed,
    signs_like,
)
from flux.solvers.implicit import searched, slope, solution
from flux.solvers.krylov import Krylov
from flux.solvers.linear import tolerance
from flux.tree.leaves import Array, Shape, Tree, briefly

Solver = Callable[[Callable[[Any], Any], Any], Any]

_LEAST_DAMPING, _STALLED = 2.0**-30, 2.0**-8
"""Of Newton's step. If not even the second share of a tiny one helps, it is lost in rounding."""
_SHRINKING, _QUICK = 0.9, 1e-3
"""Shares of the last step, below which the next one makes progress, and confirms a root."""
_OTHERS_RTOL = 1e-4
"""By which another solver's answer is judged, whose own tolerance is not known."""


def root(
    f: Callable[..., Tree],
    x0: Tree,
    *args: Tree,
    solver: Solver | None = None,
    rtol: float | None = None,
    max_steps: int = 200,
) -> Tree:
    """Return an ``x``, shaped like the guess ``x0``, at which ``f(x, *args)`` is zero.

    Gradients reach ``args`` and all that ``f`` closes over, by the implicit function theorem. The
    search is Newton's with a line search, until a step is below ``rtol`` times ``x``. Or else
    ``solver(g, x0)`` makes it on plain arrays, as ``scipy.optimize.root`` does. If it does not
    converge, that is a ``SolverError``.
    """
    return _found(f, x0, args, solver, rtol, max_steps, is_fixed_point=False)


def fixed_point(
    f: Callable[..., Tree],
    x0: Tree,
    *args: Tree,
    solver: Solver | None = None,
    rtol: float | None = None,
    max_steps: int = 10_000,
) -> Tree:
    """Return an ``x`` that equals ``f(x, *args)``, by repeating ``f`` from ``x0``.

    Gradients are as for ``root``, so they need no memory for the steps. It ends when the estimated
    error is below ``rtol`` times ``x``. A ``solver(g, x0)``, such as
    ``scipy.optimize.fixed_point``, gets the function to repeat.
    """
    return _found(f, x0, args, solver, rtol, max_steps, is_fixed_point=True)


def _found(
    f: Any, x0: Tree, args: Any, solver: Any, rtol: Any, max_steps: int, is_fixed_point: bool
) -> Tree:
    if not callable(f):
        raise TypeError(f"The first argument must be a function f(x, *args), not {briefly(f)}.")
    if not (solver is None or callable(solver)):
        raise TypeError(
            f"solver must be a function solver(g, x0), such as scipy.optimize.root, not {solver!r}."
        )
    rtol, max_steps = tolerance("rtol", rtol), require_count("max_steps", max_steps)
    unknowns = Unknowns(x0, "x0", "The result of f")

    def residual(x: Array) -> Array:
        y = unknowns.vector(called(f, unknowns.tree(x), *args))
        return y - x if is_fixed_point else y

    body, constants = recorded(residual, unknowns.start)
    given = held_still([unknowns.start, *constants])
    krylov = Krylov().beside(given)
    if solver is not None:
        x = _Delegated.of(body, solver, unknowns.shape, is_fixed_point, rtol)(*given)
    elif is_fixed_point:
        (x,) = staged(_iterated, (body, rtol, max_steps), given)
    else:
        (x,) = staged(_newton, (body, rtol, max_steps, krylov), given)
    return unknowns.tree(solution(body, x, constants, krylov))


def _newton(
    body: Body, rtol: float | None, max_steps: int, krylov: Krylov, arrays: Operands
) -> Operands:
    x0, *constants = arrays
    f, eps = replayed(body, constants), epsilon(x0)
    rtol = eps**0.5 if rtol is None else rtol  # and the last step then squares the error
    krylov, scale = krylov._replace(rtol=eps**0.4), np.where(peak(x0) == 0, 1, peak(x0))

    def unsettled(step: Array, x: Array) -> Array:
        """Each unknown is judged by its own size, which may be far below the others'."""
        is_settled = np.abs(step) <= rtol * np.abs(x) + eps * (np.abs(x0) + eps * peak(x))
        return peak(np.where(is_settled, 0, step))

    def lap(carries: list[Array]) -> Operands:
        x, step, size, damping, count = carries[2:]
        trial = x + damping * step
        r = f(trial)
        onward = searched(slope(f, trial), -r, krylov)
        is_nearer = unsettled(onward, trial) < _SHRINKING * unsettled(step, x)
        # Near the end, the rounding of large equations hides the progress of small ones.
        is_refined = is_nearer & (peak(step) <= rtol * peak(x))
        is_better = (length(r) < (1 - 1e-4 * damping) * size) | is_refined
        # An infinite slope gives a step of zero, as a root does.
        is_better &= np.all(np.isfinite(onward)) & ((peak(onward) > 0) | (peak(r) == 0))
        # Steps are short near a pole too, but only near a root do they shrink so quickly.
        is_quick = is_better & (peak(onward) <= _QUICK * peak(step))
        x, step = np.where(is_better, trial, x), np.where(is_better, onward, step)
        size = where(is_better, length(r), size)
        damping = np.where(is_better, 1, damping / 2)
        is_rounding = ~is_nearer & (count > 0) & (peak(step) <= eps * (16 * peak(x) + peak(x0)))
        is_close = (is_quick & (unsettled(step, x) == 0)) | is_rounding
        is_stalled = (damping < _STALLED) & (peak(step) <= rtol * np.maximum(peak(x), scale))
        has_begun = size < np.inf
        is_done = has_begun & (is_close | is_stalled)
        goes_on = has_begun & ~is_done & (damping > _LEAST_DAMPING) & (count < max_steps)
        return [goes_on, is_done, x, step, size, damping, count + 1]

    inf, one = (np.array(number, x0.dtype) for number in (np.inf, 1))
    start = [np.True_, np.False_, x0, np.zeros_like(x0), inf, one, np.zeros((), INDEX)]
    _, is_done, x, step, size, _, count = repeat(lap, start)
    nearby = length(f(x * (1 + eps**0.5)))
    is_pole = (nearby > 0) & (nearby < _QUICK * size) & np.all(x == x0)
    Require(
        SolverError,
        "root cannot start: at x0 the function or its Jacobian is not finite, or that is "
        "singular. Pass another x0.",
    )((size < np.inf) & ~(is_pole & is_done))
    Require(
        SolverError,
        f"root did not converge in {max_steps} steps. Pass a better x0, or more max_steps.",
    )(is_done | (count <= max_steps))
    Require(
        SolverError,
        "root did not converge: it came to a point that is no root, from which no step makes f "
        "smaller. If there is a root, pass an x0 nearer to it, or another solver=.",
    )(is_done)
    return [x + step]


def _iterated(body: Body, rtol: float | None, max_steps: int, arrays: Operands) -> Operands:
    x0, *constants = arrays
    f, eps = replayed(body, constants), epsilon(x0)
    rtol = eps ** (2 / 3) if rtol is None else rtol

    def lap(carries: list[Array]) -> Operands:
        x, last, before, greatest, was_near, count = carries[2:]
        step = f(x)
        x = x + step
        greatest = np.maximum(greatest, np.abs(x))
        # The last digit of a large unknown must not hide the steps of a small one.
        step = np.where(np.abs(step) < 2 * eps * np.abs(x), 0, np.abs(step))
        size, allowed = peak(step), rtol * np.abs(x) + eps * greatest
        # If steps shrink by a ratio q, then what is left is 1 / (1 - q) times this one.
        share = 1 - np.maximum(size / last, last / before)
        is_close = np.all(step <= share * allowed)
        is_near = was_near | (size <= share * peak(allowed))
        noise = np.where(is_near, peak(allowed), 16 * eps * peak(x))
        is_rounding = (last > 0) & (size >= np.maximum(last, before)) & (size <= noise)
        is_done = (is_close | is_rounding | (size == 0)) & (size < np.inf)
        goes_on = ~is_done & (size < np.inf) & (count < max_steps)
        return [goes_on, is_done, x, size, last, greatest, is_near, count + 1]

    zero = np.zeros((), x0.dtype)
    start = [np.True_, np.False_, x0, zero, zero, np.zeros_like(x0), np.False_, np.ones((), INDEX)]
    _, is_done, x, *_ = repeat(lap, start)
    Require(
        SolverError,
        f"fixed_point did not converge in {max_steps} steps. Repeating f finds only a point that "
        "attracts. Pass more max_steps, or find any other with flux.root of f(x) - x.",
    )(is_done)
    return [x]


class _Delegated(WithBody):
    """The search by another solver, whose answer is checked."""

    solver: Any
    shape: Shape
    """In which the solver gets the guess."""
    is_fixed_point: bool
    rtol: float | None

    differentiable = False
    is_check = True

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape, args[0].dtype

    def value(self, x0: Array, *constants: Array) -> Array:
        def residual(x: Array) -> Array:
            with np.errstate(all="ignore"):
                return self.body.evaluate([np.array(x, x0.dtype).reshape(x0.shape), *constants])[0]

        def g(x: Any) -> Array:
            r = np.array(residual(x)).reshape(np.shape(x))
            return (x + r if self.is_fixed_point else r)[()]

        answer = self.solver(g, x0.reshape(self.shape).copy()[()])
        x = getattr(answer, "x", getattr(answer, "root", answer))
        if x is None or isinstance(x, tuple) or np.size(x) != x0.size:
            raise TypeError(
                f"The solver must return the solution, or a result that has it as .x, but it "
                f"returned {briefly(x)}."
            )
        x = np.array(x, x0.dtype).reshape(x0.shape)
        # It is close enough if so small a change of x would explain the residual.
        rtol = max(_OTHERS_RTOL, epsilon(x) ** 0.5) if self.rtol is None else self.rtol
        nudge, r = rtol * (np.abs(x) + 1e-3 * (peak(x0) or 1)) * signs_like(x), residual(x)
        explained = np.fmax(*(peak(residual(x + dx) - r) for dx in (nudge, -nudge)))
        # Nor may a steep equation excuse a flat one. Alone, each gets a wider margin.
        shifts = 100 * nudge * np.random.default_rng(0).normal(size=(4, x.size))
        each = np.fmax.reduce([np.abs(residual(x + dx) - r) for dx in (*shifts, *-shifts)])
        if not peak(r) <= explained or np.any(np.abs(r) > each):
            raise SolverError(
                f"The solver did not converge: at its answer, the residual is still {peak(r):.3g}. "
                f"Pass a better x0, or tighten its tolerance. {getattr(answer, 'message', '')}"
            )
        return x

"""The loops of a solve: a scan over the times that are asked for, around one of steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flux.core.primitive import DType, Operands, Stackable, Tangents, Typed
from flux.errors import SolverError
from flux.loops.body import Body
from flux.loops.conditional import repeat
from flux.loops.primitive import loop
from flux.ops.checks import INDEX, Require
from flux.ops.elementwise import cast, stop_gradient, where
from flux.solvers.ode.jumps import Jumps
from flux.solvers.ode.lead import Lead, Start
from flux.solvers.ode.methods import Method, Stepped, interpolated, rk4
from flux.solvers.ode.sensitivity import Sensitivity, field_of
from flux.tree.leaves import Array

_AIM = 0.05
"""Of the tolerance. With the usual 0.6, steps into a tight turn are rejected or barely pass, which
costs nearly as much and leaves many times the error."""
_LEAST_GROWTH = 0.2
_SWING, _LEAST_EXCESS = 1.5, -2.0
"""Logarithms of an error over the aim: one that starts the damping, and the least that it heeds."""
_ORDER = 5
"""Of the error in one step, as a power of its length."""


class _Reached(Require):
    """Its second operand is the time that was reached, for "some t" in the message."""

    def value(self, holds: Array, t: Array) -> Array:  # type: ignore[override]
        holds, t = np.broadcast_arrays(holds, t)
        if not holds.all():
            example = f" in example {', '.join(map(str, np.argwhere(~holds)[0]))}" * bool(t.ndim)
            raise self.error(self.message.replace("some t", f"t = {t[~holds][0]:.7g}{example}"))
        return holds

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return np.dtype(bool), args[1].dtype, np.dtype(bool)


_in_order = Require(
    ValueError,
    "The times of odeint must be finite, and in rising or in falling order. Sort them, and put "
    "the time of y0 first.",
)
_diverged = _Reached(
    SolverError,
    "odeint diverged at some t: no step from there, however short, was finite and within the "
    "tolerance. Either the solution blows up, or y0 or f has NaN or infinity there. Correct f, or "
    "end ts before that time.",
)
_overflowed = _Reached(
    SolverError,
    "odeint diverged after some t, where the state was last finite. rk4 does not control its "
    "error, so pass a smaller dt, or use method='tsit5'.",
)
_no_moving_jump = _Reached(
    SolverError,
    "f jumps just after some t, at a moment that depends on y or on a tracked value, and the "
    "derivative of odeint would leave out the shift of that moment. Smooth the jump, as with "
    "flux.sigmoid, or make one solve on each side of it. If the moment cannot shift, put "
    "flux.detach around what the condition reads.",
)
_TOO_MANY_STEPS = (
    "odeint took max_steps steps and only reached some t. Under a gradient they must also follow "
    "the derivative, which may need more than the solution does. "
)
_too_many = {
    True: _Reached(
        SolverError,
        _TOO_MANY_STEPS + "If the equation is stiff, with some parts far quicker than others, use "
        "method='stiff'. Otherwise loosen rtol and atol, or raise max_steps.",
    ),
    False: _Reached(SolverError, _TOO_MANY_STEPS + "Loosen rtol and atol, or raise max_steps."),
}
"""For an explicit method, and for an implicit one."""


class _AsIf(Stackable):
    """Its first operand, with the derivative of its second. A plan never computes that one."""

    def value(self, x: Array, twin: Array) -> Array:
        return x

    decompose = value

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        return g if i else None

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array | None:
        return tangents.get(1)


class _State(NamedTuple):
    t: Array
    y: Array
    h: Array
    """The length of the step to try next, which has no sign."""
    steps: Array
    excess: Array
    """The logarithm of the last good step's error, over the aim. Infinite until steps swing."""
    is_pinned: Array
    """Whether ``t`` has no derivative, so that the steps stay put as ``y`` is changed."""
    tangents: Sequence[Array]
    """Of a solve that is differentiated."""
    extras: Sequence[Array]
    """The method's. If it has any, the time and the state before the last step follow."""

    def holding(self, carries: Operands) -> "_State":
        t, y, h, steps, excess, is_pinned, *rest = carries
        count = len(self.tangents)
        return _State(t, y, h, steps, excess, is_pinned, rest[:count], rest[count:])

    @property
    def carries(self) -> list[Array]:
        return [*self[:-2], *self.tangents, *self.extras]


def solve_adaptively(
    method: Method, field: Body, tracked: tuple[int, ...], operands: Operands
) -> list[Array]:
    """``tracked`` says which are differentiated, of ``y0`` and then the field's other inputs."""
    solve, ts = _Adaptive(method, field, tracked, operands), operands[1]
    (arrived, *carries), ys = loop(solve.advance, [np.array(True), *solve.first.carries], [ts])
    last = solve.first.holding(carries)
    _too_many[method.is_explicit](arrived | (last.steps < solve.max_steps), last.t)
    _diverged(arrived & np.all(np.isfinite(last.y)), last.t)
    return ys


def solve_evenly(field: Body, has_dt: bool, operands: Operands) -> list[Array]:
    y0, ts, dt, *fixed = operands
    f = field_of(field, fixed)
    _direction(ts)

    def in_pieces(t: Array, y: Array, gap: Array) -> Array:
        count = stop_gradient(np.maximum(np.ceil(np.abs(gap) / dt - 1e-4), 1))  # but for rounding
        is_finite = np.isfinite(count)  # the check of the times may come later in a plan

        def lap(carries: list[Array]) -> list[Array]:
            _, done, y = carries
            return [done + 1 < count, done + 1, rk4(f, t + gap * done / count, y, gap / count)]

        return repeat(lap, [is_finite, np.zeros_like(count), y])[2]

    def advance(carries: list[Array], times: list[Array]) -> tuple[list[Array], list[Array]]:
        (y, reached), (t, target) = carries, times
        y = in_pieces(t, y, target - t) if has_dt else rk4(f, t, y, target - t)
        return [y, where(np.all(np.isfinite(y)), stop_gradient(target), reached)], [y]

    (y, reached), (ys,) = loop(advance, [y0, stop_gradient(ts[0])], [ts[:-1], ts[1:]])
    _overflowed(np.all(np.isfinite(y)), reached)
    return [np.concatenate([y0[None], ys])]


class _Adaptive:
    """A gradient is that of the steps that were taken, and not of how they were chosen."""

    def __init__(
        self, method: Method, field: Body, tracked: Sequence[int], operands: Operands
    ) -> None:
        y0, ts, rtol, atol, self.max_steps, self.dt, *fixed = operands
        self.method, self.f = method, field_of(field, fixed)
        self.rtol, self.atol = rtol, atol + float(np.finfo(y0.dtype).tiny)
        self.small = self.atol / (rtol + 1e-6)
        self.sensitivity = Sensitivity(field, fixed, tracked, rtol + 1e-12, self.small)
        self.jumps = Jumps(field, y0, fixed, tracked)
        self.lead = Lead(field, self.f, (rtol + 1e-12) ** (1 / _ORDER - 1))
        self.sign, self.start, self.end = _direction(ts), *map(stop_gradient, (ts[0], ts[-1]))
        t0, slope = ts[0], self.f(ts[0], y0)
        h = stop_gradient(self._first_step(t0, y0, slope))
        self.origin, self.span = stop_gradient(y0), stop_gradient(np.abs(self.end - t0))
        zeros = np.zeros_like(y0)
        extras = [slope, slope, zeros, zeros, t0, y0] if method.is_explicit else []
        tangents = self.sensitivity.first(method, t0, y0) if tracked else []
        steps, excess = np.zeros((), INDEX), np.array(np.inf, np.float32)
        self.first = _State(t0, y0, h, steps, excess, np.array(False), tangents, extras)

    def advance(self, carries: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        """Step on to the next of the times. The first carry is whether all were reached."""
        (target,), state = row, self.first.holding(carries[1:])
        interpolates = self.method.is_explicit

        def is_short(state: _State) -> Array:
            return self.sign * (target - state.t) > 0

        def lap(carries: list[Array]) -> list[Array]:
            new = self._stepped(state.holding(carries[1:]), target)
            moves = np.abs(new.t + self.sign * new.h - new.t) > 0
            return [is_short(new) & moves & (new.steps < self.max_steps), *new.carries]

        # With no interpolant, even a step of no length is needed for the target's derivative.
        begins = carries[0] & is_short(state) if interpolates else carries[0]
        state = state.holding(repeat(lap, [begins, *state.carries], is_harmless=True)[1:])
        y = state.y
        if interpolates:
            _, *bulge, t, before = state.extras
            part = (target - t) / where(state.t == t, 1, state.t - t)
            y = interpolated(cast(part, y.dtype), before, y, bulge)
        return [carries[0] & ~is_short(state), *state.carries], [y]

    def _stepped(self, state: _State, target: Array) -> _State:
        """Try a step towards ``target``, and take it if it is good enough."""
        bound = self.end if self.method.is_explicit else target
        t, y, wanted, steps, before, is_pinned, tangents, extras = state
        wanted = stop_gradient(np.minimum(wanted, np.maximum(self._longest(y), _shortest(t))))
        gap = bound - t
        lands = np.abs(gap) <= wanted
        h = where(lands, gap, t + self.sign * wanted - t)
        trial, after, tangents_error = self._tried(state, h, target)
        scale = self.atol + self.rtol * np.maximum(np.abs(y), np.abs(trial.y))
        error = _mean_square((trial.error + (trial.y - trial.y)) / scale)  # NaN unless finite
        error = np.maximum(error, tangents_error)
        # Before a step that is pinned, one of no length takes back the lead of the others.
        start = Start(
            t, y, extras[0] if extras else self.f(t, y), tangents[0] if tangents else None
        )
        pins = stop_gradient(self.lead.pins(start, h, trial.y, scale) & (h != 0))
        is_good = (error <= 1) & (is_pinned | ~pins)
        tangents = [
            stop_gradient(where(is_good, *each)) for each in zip(after, tangents, strict=True)
        ]

        # A rejected step may have NaN anywhere, so to a derivative it is one of no length.
        lands = stop_gradient(lands & is_good)
        taken = stop_gradient(where(is_good, h, 0))
        later = where(lands, bound, t + taken)
        lead = self.lead.steps_ahead(y, where(is_good, (trial.y - y) / scale, 0), scale)
        taken = where(lands, gap, taken - where(pins, t - stop_gradient(t), taken * lead))
        twin = self.method.step(self.f, t, y, taken, extras)
        new = _AsIf()(where(is_good, trial.y, y), twin.y)
        if extras:
            slope, *bulge = trial.extras
            extras = [*map(_AsIf(), [where(is_good, slope, extras[0]), *bulge], twin.extras), t, y]

        if tangents and self.jumps.switches:
            self._refuse_jump(t, y, later, new)

        growth, excess = _growth(error, before if self.method.is_explicit else self.first.excess)
        h = np.minimum(np.abs(h), wanted) * np.minimum(growth, self.method.most_growth)
        h = where(lands, np.maximum(h, wanted), where((error <= 1) & ~is_good, wanted, h))
        t = _AsIf()(later, t + taken)
        return _State(t, new, stop_gradient(h), steps + 1, excess, pins, tangents, extras)

    def _tried(self, state: _State, h: Array, target: Array) -> tuple[Stepped, Operands, Array]:
        """Return a step, the tangents after it, and the mean square of their scaled error."""
        t, y, *_, tangents, extras = state
        if not tangents:
            return self.method.step(self.f, t, y, h, extras), [], 0.0
        trial, after, error = self.sensitivity.stepped(self.method, t, y, h, extras, tangents)
        # No step is short enough for a tangent that sets out from zero with a jolt. Steps that go
        # unchecked may be unstable, so they are too short to finish a solve.
        share = np.minimum(self.rtol, 0.1 / self.max_steps)
        harmless = share * np.abs(target - self.start) + 4 * _shortest(t)
        return trial, after, where(np.abs(h) > harmless, _mean_square(error), 0)

    def _refuse_jump(self, t: Array, y: Array, later: Array, new: Array) -> None:
        usual = (np.abs(y) + self.small) / cast(self.span, y.dtype)
        place = self.jumps.place((t, y), (later, new), usual)
        # A solve may set out from a switch, as from rest under friction.
        _no_moving_jump((place < 0) | ((place == 0) & (t == self.start)), t)

    def _longest(self, y: Array) -> Array:
        """Return the longest step. At rest one would keep growing, and miss a later push."""
        is_resting = _mean_square((y - self.origin) / (self.atol + self.rtol * np.abs(y))) < 1
        resting = (self.rtol + 1e-12) ** (1 / _ORDER) / 4 * self.span
        return np.minimum(where(is_resting, resting, np.inf), self.dt)

    def _first_step(self, t: Array, y: Array, slope: Array) -> Array:
        """As in Hairer, Nørsett and Wanner, "Solving Ordinary Differential Equations I"."""
        scale, span = self.atol + self.rtol * np.abs(y), np.abs(self.end - t)
        size, speed = (cast(_norm(x / scale), t.dtype) for x in (y, slope))
        probe = np.minimum(where(np.minimum(size, speed) > 1e-5, 0.01 * size / speed, 1e-6), span)
        later = self.f(t + self.sign * probe, y + cast(self.sign * probe, y.dtype) * slope)
        bend = np.maximum(speed, _norm((later - slope) / scale) / probe)
        h = np.minimum(100 * probe, (0.01 / bend) ** (1 / _ORDER))
        h = where(h > 0, h, where(probe > 0, probe, 1e-6))
        return np.maximum(h, _shortest(t))


def _growth(error: Array, before: Array) -> tuple[Array, Array]:
    """Return the next step's length over this one's, and the ``excess`` that it is to remember.

    Where stability limits them, steps that heed only the last error swing from too long to too
    short. Once they have swung, Gustafsson's weights on the last two damp their growth.
    """
    excess = np.log(cast(error, np.float32) / _AIM**2) / 2  # in float32 it is quick, and will do
    growth = np.exp(np.maximum(excess, 0.7 * excess - 0.4 * before) / -_ORDER)
    is_damped = (before < np.inf) | (excess > _SWING)
    kept = where(is_damped, np.maximum(excess, _LEAST_EXCESS), before)
    growth = where(growth > _LEAST_GROWTH, growth, _LEAST_GROWTH)
    return growth, stop_gradient(where(error <= 1, kept, 0))


def _direction(ts: Array) -> Array:
    ts = stop_gradient(ts)
    sign = cast(where(ts[-1] < ts[0], -1, 1), ts.dtype)
    _in_order(np.all(sign * (ts[1:] - ts[:-1]) >= 0) & np.all(np.isfinite(ts)))
    return sign


def _shortest(t: Array) -> Array:
    """Return a step that is not lost in the rounding of ``t``."""
    return 16 * float(np.finfo(t.dtype).eps) * np.abs(t)


def _mean_square(x: Array) -> Array:
    return np.mean(x * x)


def _norm(x: Array) -> Array:
    return np.sqrt(_mean_square(x))

"""odeint against closed forms and SciPy."""

import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import flux
from flux.errors import NeedsOneValue

TS = np.array([0.5, 0.7, 1.3, 2.0])
OPTIONS = {"tsit5": {}, "stiff": {}, "rk4": {"dt": 0.05}}
methods = pytest.mark.parametrize("method", OPTIONS)
on_numpy = pytest.mark.usefixtures("loops_on_numpy")


def solver(method):
    return partial(flux.odeint, method=method, **OPTIONS[method])


def decay(t, y, rate=1.0):
    return -rate * y


def lotka_volterra(t, y, p):
    return [p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]]


def van_der_pol(t, y, p):
    return [y[1], p[0] * (1 - y[0] ** 2) * y[1] - y[0]]


def robertson(t, y, p):
    a, b, c = p[0] * y[0], p[1] * y[1] ** 2, p[2] * y[1] * y[2]
    return [c - a, a - b - c, b]


@pytest.mark.parametrize(
    ("f", "y0", "ts", "p", "method"),
    [
        (lotka_volterra, [1, 1], np.linspace(0, 10, 21), [1.5, 1, 3, 1], "tsit5"),
        pytest.param(
            *(van_der_pol, [2, 0], np.linspace(0, 2000, 5), [1000], "stiff"), marks=pytest.mark.slow
        ),
        pytest.param(
            *(robertson, [1, 0, 0], [0, 1e-3, 1, 1e3, 1e7, 1e11], [0.04, 3e7, 1e4], "stiff"),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["lotka_volterra", "van_der_pol", "robertson"],
)
def test_solutions_and_gradients_agree_with_scipy(native, f, y0, ts, p, method):
    def theirs(x):
        name, rtol = ("Radau", 1e-9) if method == "stiff" else ("DOP853", 1e-13)
        span, y0, p = (0, ts[-1]), x[:size], x[size:]
        return solve_ivp(f, span, y0, name, ts, args=(p,), rtol=rtol, atol=1e-20).y.T

    def ours(x):
        ys = flux.odeint(f, x[:size], ts, x[size:], method=method, rtol=1e-10, atol=1e-20)
        return np.sum(ys[:, 0] ** 2), ys

    size, x = len(y0), np.array([*y0, *p], float)
    (_, ys), (grad,) = flux.compile(partial(flux.withgradient, ours))(x)
    assert_allclose(ys, theirs(x), rtol=1e-7)
    for i in np.flatnonzero(x):
        step = 3e-5 * x[i] * np.eye(len(x))[i]
        above, below = (np.sum(theirs(x + sign * step)[:, 0] ** 2) for sign in (1, -1))
        assert_allclose(grad[i], (above - below) / (2 * step[i]), rtol=1e-5)


def driven_van_der_pol(t, y, p):
    """By a second one, which the parameter does not reach."""
    (speed, push), driver = van_der_pol(t, y[:2], p), van_der_pol(t, y[2:], [700])
    return [speed, push + y[2] / 5, *driver]


def kepler(t, y, p):
    pull = p[0] * (y[0] ** 2 + y[1] ** 2) ** -1.5
    return [y[2], y[3], -pull * y[0], -pull * y[1]]


def pendulum(t, y, p):
    return [y[1], -p[0] * np.sin(y[0])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "y0", "ts", "p", "method", "within"),
    [
        (van_der_pol, [2, 0], np.linspace(0, 2000, 5), [1000], "stiff", 1e-4),  # jumps
        (kepler, [1, 0, 0, 0.1], [0, 3, 7], [1], "tsit5", 1e-3),  # near collisions
        (pendulum, [3.1, 0], np.linspace(0, 30, 7), [1], "tsit5", 1e-4),  # near the top
        (van_der_pol, [2, 0], np.linspace(0, 200, 5), [100], "tsit5", 1e-4),  # barely stable steps
    ],
)
def test_hard_gradients_are_right_at_the_default_tolerances(native, f, y0, ts, p, method, within):
    def loss(x, **tight):
        return np.sum(flux.odeint(f, x[:-1], ts, x[-1:], method=method, **tight)[:, 0] ** 2)

    x = np.array([*y0, *p], float)
    (found,), (wanted,) = (
        flux.gradient(each, x) for each in (loss, partial(loss, rtol=1e-12, atol=1e-14))
    )
    assert np.linalg.norm(found - wanted) < within * np.linalg.norm(wanted)


@on_numpy
@pytest.mark.parametrize(
    ("method", "strength", "unit"),
    [
        ("tsit5", 0.0, 1),
        ("tsit5", 1.0, 1e-8),
        pytest.param("stiff", 0.0, 1, marks=pytest.mark.slow),
    ],
)
def test_a_parameter_that_barely_moves_the_solution_has_the_right_gradient(method, strength, unit):
    def end(strength):
        def f(t, y):
            return unit * strength * np.sin(20 * t) - y / 10

        return flux.odeint(f, 1.0, [0, 3], method=method)[-1]

    wanted = (np.sin(60) / 10 - 20 * np.cos(60) + 20 * np.exp(-0.3)) / 400.01
    assert_allclose(flux.gradient(end, strength)[0], unit * wanted, rtol=1e-3)


@on_numpy
def test_a_gradient_follows_a_motion_that_the_solution_lacks():
    def end(y0):
        return flux.odeint(lambda t, y: [-y[0] / 10, 8 * y[2], -8 * y[1]], y0, [0, 3])[-1, 1]

    assert_allclose(flux.gradient(end, np.eye(3)[0])[0], [0, np.cos(24), np.sin(24)], atol=1e-4)


@on_numpy
def test_a_force_of_zero_that_begins_with_a_jolt():
    def end(force):
        ts = [1e6, 1e6 + 10]
        return flux.odeint(lambda t, y: force * (t > 1e6 + 5) - y / 10, 1.0, ts, atol=0)[-1]

    assert_allclose(flux.gradient(end, 0.0)[0], 10 - 10 * np.exp(-0.5), rtol=1e-4)


@on_numpy
def test_a_back_that_clips_does_not_trouble_the_choice_of_steps():
    clipped = flux.custom_gradient(lambda x: (x, lambda g: (np.clip(g, -1, 1),)))

    def end(rate):
        return flux.odeint(lambda t, y: -clipped(rate * y), 1.0, [0, 1])[-1]

    assert_allclose(flux.gradient(end, 1.0)[0], -1 / np.e, rtol=1e-5)


@on_numpy
def test_unlike_units_do_not_pass_for_stiffness():
    def f(t, y):  # metres and seconds, a day around the Earth
        return kepler(t, y, [3.986e14])

    speed = np.sqrt(3.986e14 / 4.2e7)
    ys = flux.odeint(f, [4.2e7, 0, 0, speed], [1e6, 1e6 + 2 * np.pi * 4.2e7 / speed], max_steps=80)
    assert_allclose(ys[-1, 0], 4.2e7, rtol=1e-5)


@on_numpy
def test_a_state_that_has_settled_keeps_to_stable_steps():
    def end(supply):
        return flux.odeint(lambda t, y: supply - 10 * y, 0.0, [0, 30])[-1]

    assert_allclose(flux.gradient(end, 1.0)[0], 0.1, rtol=1e-6)


@on_numpy
def test_a_spring_that_settles_far_from_zero_does_not_pass_for_stiff():
    ys = flux.odeint(lambda t, y: [y[1], 3 * (1e5 - y[0]) - y[1]], [0, 0], [0, 60], max_steps=600)
    assert_allclose(ys[-1], [1e5, 0], atol=1e-6)


@pytest.mark.slow
def test_the_rounding_in_a_settled_tangent_does_not_hold_the_steps_back(native):
    def end(k):
        def f(t, y):
            return [y[1], -9810 - k * y[0] - y[1]]

        return flux.odeint(f, [0, 0], [0, 1e4], method="stiff", max_steps=2000)[-1, 0]

    assert_allclose(flux.gradient(end, 3.0)[0], 1090, rtol=1e-6)


@pytest.mark.slow
def test_a_part_that_no_parameter_reaches_does_not_spoil_the_gradient_of_a_sharp_turn(native):
    def end(p, **tight):
        ts = np.linspace(0, 2000, 5)
        ys = flux.odeint(driven_van_der_pol, [2, 0, 2, 0], ts, p, method="stiff", **tight)
        return np.sum(ys[:, 0] ** 2)

    tight, p = partial(end, rtol=1e-11, atol=1e-13), np.array([1000.0])
    assert_allclose(flux.gradient(end, p)[0], (tight(p + 0.01) - tight(p - 0.01)) / 0.02, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("rtol", [1e-3, 1e-6])
def test_a_quick_decay_that_the_solution_does_not_show_keeps_its_gradient_stable(native, rtol):
    def end(y0):
        return np.sum(
            flux.odeint(lambda t, y: [-y[0] / 10, 1e3 * (1 - y[1])], y0, [0, 10], rtol=rtol)[-1]
        )

    assert_allclose(flux.gradient(end, np.ones(2))[0], [1 / np.e, 0], atol=rtol)


@on_numpy
def test_an_implicit_solve_sets_out_from_an_infinite_jacobian():
    ys = flux.odeint(lambda t, y: 1 - np.sqrt(y), 0, [0, 5], method="stiff")
    assert_allclose(ys[-1], 0.93866465, rtol=1e-6)


DOSES = {
    "by the time": lambda t, clock: np.where(t < 1, 1, 0),
    "steeply by the time": lambda t, clock: flux.sigmoid(1e4 * (1 - t)),
    "by a clock": lambda t, clock: np.where(flux.detach(clock) < 1, 1, 0),
    "steeply by a clock": lambda t, clock: flux.sigmoid(1e5 * (1 - clock)),
}


@on_numpy
@pytest.mark.parametrize("method", ["tsit5", pytest.param("stiff", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", DOSES)
def test_a_dose_that_ends_at_a_set_time_has_the_right_gradient(name, method):
    def end(dose):
        def f(t, y):
            return [1, dose * DOSES[name](t, y[0]) - y[1] / 2]

        return flux.odeint(f, [0, 0], [0, 3], method=method)[-1, 1]

    assert_allclose(flux.gradient(end, 1.3)[0], 2 * (np.exp(-1) - np.exp(-1.5)), rtol=1e-3)


@on_numpy
def test_a_dose_that_no_parameter_reaches_gets_no_gradient():
    def dosed(rate):
        def f(t, y):
            return [np.where(t < 1, 1, 0), -rate * y[1]]

        return flux.odeint(f, [0, 5], [0, 3])[-1, 0]

    assert_allclose(flux.gradient(dosed, 0.3)[0], 0, atol=1e-5)


@on_numpy
@pytest.mark.parametrize(
    "cut",
    [flux.detach, flux.custom_gradient(lambda x: (x, lambda g: (0 * g,)))],
    ids=["detach", "rule"],
)
def test_a_derivative_that_f_leaves_out_is_left_out_of_the_solution_s(cut):
    def end(rate):
        return flux.odeint(lambda t, y: -rate * cut(y), 1.0, [0, 2])[-1]

    assert_allclose(flux.gradient(end, 1.0)[0], np.exp(-2) - 1, rtol=1e-5)


MOVING_JUMPS = {
    "at a tracked time": lambda t, y, p: [y[1], np.where(t < p, 1, 0)],
    "faint": lambda t, y, p: [y[1], 1e-3 * (t > p) - y[0]],
    "friction": lambda t, y, p: [y[1], -9 * y[0] - p * np.sign(y[1])],
    "stairs": lambda t, y, p: [p + np.floor(y[0]), 0],
}


@on_numpy
@pytest.mark.parametrize("f", MOVING_JUMPS.values(), ids=MOVING_JUMPS)
def test_a_jump_that_can_shift_is_solved_but_refused_a_gradient(f):
    def end(p):
        return flux.odeint(f, [1, 0], [0, 1.5], p, rtol=1e-4)[-1, 0]

    assert np.isfinite(end(0.7))
    with pytest.raises(flux.SolverError, match=r"f jumps just after t = \d"):
        flux.gradient(end, 0.7)


NO_JUMPS = {
    "a corner": lambda t, y, p: [y[1], -9 * y[0] - np.where(y[0] > 0, p * y[0], 0)],
    "drag": lambda t, y, p: [y[1], -9 * y[0] - p * np.sign(y[1]) * y[1] ** 2],
    "a seam": lambda t, y, p: [y[1], -9 * p * np.where(abs(y[0]) < 0.01, y[0], np.sin(y[0]))],
    "from rest": lambda t, y, p: [y[1], 1 - p * np.sign(y[1])],
}


@on_numpy
@pytest.mark.parametrize("f", NO_JUMPS.values(), ids=NO_JUMPS)
def test_a_switch_that_makes_no_jump_has_a_gradient(f):
    def end(p):
        return solve_ivp(f, [0, 1.5], [1, 0], args=(p,), rtol=1e-10, atol=1e-12).y[0, -1]

    (found,) = flux.gradient(lambda p: flux.odeint(f, [1, 0], [0, 1.5], p)[-1, 0], 0.7)
    assert_allclose(found, (end(0.7001) - end(0.6999)) / 2e-4, rtol=1e-3)


@pytest.mark.slow
def test_compiled_solves_under_vmap_name_the_example_that_meets_a_jump(native):
    def end(p):
        return flux.odeint(MOVING_JUMPS["at a tracked time"], [1, 0], [0, 2], p)[-1, 0]

    slopes = flux.compile(partial(flux.gradient, lambda p: np.sum(flux.vmap(end)(p))))
    assert slopes(np.array([3.0, 4.0]))[0].tolist() == [0, 0]
    with pytest.raises(flux.SolverError, match="in example 1"):
        slopes(np.array([3.0, 1.0]))


def forced(solve, y0, ts, rate):
    return np.sum(np.sin(solve(lambda t, y, rate: rate * t * y, y0, ts, rate)))


def exactly(f, y0, ts, rate):
    return np.exp(rate * (ts**2 - ts[0] ** 2) / 2)[:, None] * y0


@on_numpy
@methods
@pytest.mark.parametrize(
    "ts", [TS, TS[::-1], TS[[0, 0, 1, 1, 3, 3]], TS[:1], TS[[1, 1]]], ids=lambda ts: f"{ts}"
)
def test_gradients_reach_the_start_the_times_and_the_arguments(method, ts):
    args = np.array([1.0, -0.5]), ts, -0.8
    value, grads = flux.withgradient(partial(forced, solver(method)), *args)
    wanted, theirs = flux.withgradient(partial(forced, exactly), *args)
    assert_allclose(value, wanted, rtol=2e-5)
    assert_allclose(np.hstack(grads), np.hstack(theirs), rtol=1e-4, atol=1e-4)


@on_numpy
@pytest.mark.parametrize("method", ["tsit5", pytest.param("stiff", marks=pytest.mark.slow)])
def test_forward_mode_and_second_derivatives(method):
    def end(rate):
        return flux.odeint(decay, 3.0, [0, 0.5], rate, method=method)[-1]

    def slope(rate):
        return flux.gradient(end, rate)[0]

    assert_allclose(flux.jvp(end, 2.0, 1.0)[1], -1.5 / np.e, rtol=1e-5)
    assert_allclose(flux.jvp(slope, 2.0, 1.0)[1], 0.75 / np.e, rtol=1e-4)
    assert_allclose(flux.gradient(slope, 2.0)[0], 0.75 / np.e, rtol=1e-4)


@on_numpy
@methods
def test_each_example_has_its_own_steps_and_times(method):
    def end(rate, ts):
        return solver(method)(decay, 1.0, ts, rate)[-1]

    rates, ts = np.array([0.1, 4, 1]), np.array([[0, 1], [0, 0.5], [1, 0.0]])
    wanted = [flux.withgradient(end, *each) for each in zip(rates, ts, strict=True)]
    values, (grads, _) = flux.vmap(partial(flux.withgradient, end))(rates, ts)
    assert_allclose(values, [value for value, _ in wanted], rtol=1e-10)
    assert_allclose(grads, [grads[0] for _, grads in wanted], rtol=1e-10)
    assert_allclose(flux.gradient(lambda r: np.sum(flux.vmap(end)(r, ts)), rates)[0], grads)


@on_numpy
def test_a_model_in_float32_as_an_argument_or_closed_over():
    def by_hand(model):
        x = x0
        for _ in range(50):
            x = x + model(x + model(x) / 100) / 50
        return np.sum(x**2)

    def passed(model):
        ys = flux.odeint(lambda t, y, model: model(y), x0, [0, 1], model)
        assert ys.dtype == np.float32
        return np.sum(ys[-1] ** 2)

    def closed_over(model):
        return np.sum(flux.odeint(lambda t, y: model(y), x0, [0, 1])[-1] ** 2)

    model, x0 = flux.Chain(flux.Dense(2, 8, np.tanh), flux.Dense(8, 2)), flux.randn32(3, 2)
    wanted = flux.gradient(by_hand, model)[0][0].weight
    for loss in passed, closed_over:
        assert_allclose(flux.gradient(loss, model)[0][0].weight, wanted, atol=2e-3)


@pytest.mark.slow
def test_one_plan_serves_any_batch_and_any_number_of_times(builds):
    def loss(rate, y0, ts):
        return np.sum(flux.odeint(decay, y0, ts, rate)[-1])

    step, counts = flux.compile(lambda *args: flux.gradient(loss, *args)[0]), []
    for n in range(4, 11):
        grad = step(np.array(1.0), np.ones((n, 2)), np.linspace(0, 1, 2 * n + n % 2))
        assert_allclose(grad, -2 * n / np.e, rtol=1e-5)
        counts.append(len(builds))
    assert counts[-1] == counts[-4]


@on_numpy
@methods
def test_a_tree_of_integers_singles_and_complex_numbers(method):
    def f(t, y):
        return {"turning": 1j * y["turning"], "pair": (1, -y["pair"][1])}

    y0 = {"pair": (2, np.ones((2, 2), np.float32)), "turning": np.array([1 + 0j])}
    ys = solver(method)(f, y0, range(2))
    assert_allclose(ys["pair"][0], np.array([2.0, 3]), rtol=1e-6, strict=True)
    assert_allclose(ys["pair"][1][1], np.full((2, 2), 1 / np.e, np.float32), 1e-5, strict=True)
    assert_allclose(ys["turning"], np.exp([[0j], [1j]]), rtol=1e-5, strict=True)


@on_numpy
@pytest.mark.parametrize("method", ["tsit5", "stiff"])
def test_float32_meets_the_default_tolerances_late_in_time(method):
    ts = 1e6 + np.linspace(0, 6, 4)
    ys = flux.odeint(lambda t, y: [y[1], -y[0]], np.float32([0, 1]), ts, method=method)
    assert_allclose(ys[:, 0], np.float32(np.sin(ts - 1e6)), atol=2e-5, strict=True)


@on_numpy
def test_nan_in_a_rejected_step_reaches_no_gradient():
    def total(w):  # once y is below atol the steps grow, until they take the log of less than 0
        return np.sum(flux.odeint(lambda t, y: -np.exp(np.log(y)) @ w, np.ones(1), [0, 1, 40]))

    value, (grad,) = flux.withgradient(total, np.eye(1))
    assert_allclose([value, grad[0, 0]], [1 + 1 / np.e, -1 / np.e], rtol=1e-5)


@on_numpy
@pytest.mark.parametrize("method", ["tsit5", pytest.param("stiff", marks=pytest.mark.slow)])
def test_a_state_at_rest_has_the_right_gradient_and_misses_no_push(method):
    def end(force):
        return solver(method)(lambda t, y: force * np.sin(3 * t) - 8 * y, 0.0, [0, 4])[-1]

    assert_allclose(flux.gradient(end, 0.0)[0], end(1.0), rtol=1e-4)
    pushed = flux.odeint(lambda t, y: np.where(abs(t - 5) < 0.1, 1.0, 0), 0, [0, 9], method=method)
    assert_allclose(pushed[-1], 0.2, rtol=1e-3)


@on_numpy
def test_a_stiff_solution_is_right_between_its_long_steps():
    ts = np.linspace(0, 10, 31)
    ys = flux.odeint(lambda t, y: -1e8 * (y - np.cos(t)) - np.sin(t), 1.0, ts, method="stiff")
    assert_allclose(ys, np.cos(ts), atol=1e-6)


@on_numpy
def test_f_is_called_once_and_never_beyond_the_last_time():
    calls = []
    ys = flux.odeint(lambda t, y: calls.append(t) or 2 * t + 0 * np.sqrt(1 - t), 0, [0, 0.5, 1])
    assert_allclose(ys, [0, 0.25, 1])
    assert len(calls) == 1


@on_numpy
@pytest.mark.parametrize(
    "f",
    [
        lambda t, y, k: np.array([y[1], -k * y[0]]),
        lambda t, y, k: np.array([[0, 1], [-k, 0]]) @ y,
        lambda t, y, k: np.dot(y, np.array([[0, -k], [1, 0]])),
        lambda t, y, k: np.eye(2)[::-1] @ np.array([-k * y[0], y[1]]),
        lambda t, y, k: np.array([k * y[1], -(k**2) * y[0]]) / k,
        lambda t, y, k: y[::-1] * np.array([1, -k]),
        lambda t, y, k: np.concatenate([y[1:], np.array([-k * y[0]])]),
    ],
)
def test_f_may_build_arrays_as_for_scipy(f):
    def end(k):
        return flux.odeint(f, [1, 0], [0, 1], k, method="rk4", dt=0.05)[-1, 0]

    value, (grad,) = flux.withgradient(end, 4.0)
    assert_allclose([end(4.0), value, grad], [np.cos(2), np.cos(2), -np.sin(2) / 4], rtol=1e-5)


@on_numpy
@pytest.mark.parametrize("method", ["tsit5", "stiff"])
def test_dt_keeps_a_step_from_passing_over_a_pulse(method):
    def f(t, y):
        return np.where((t > 5) & (t < 5.2), 1.0, 0) + 1

    assert_allclose(flux.odeint(f, 1.0, [0, 10], method=method, dt=0.2)[-1], 11.2, rtol=1e-4)


@on_numpy
def test_a_tuple_of_numbers_and_a_column_of_times():
    ts = pd.Series([0, 1.0], index=[7, 3])
    sine, cosine = flux.odeint(lambda t, y: np.array([y[1], -y[0]]), (0, 1), ts)
    assert_allclose([sine[-1], cosine[-1]], [np.sin(1), np.cos(1)], rtol=1e-6)


@on_numpy
def test_scipy_may_be_the_optimiser():
    def miss(rate):
        return flux.odeint(lambda t, y: np.array([-rate[0] * y[0]]), [1], [0, 1])[-1] - 0.5

    fit = least_squares(miss, [1], partial(flux.jacobian, miss))
    assert_allclose(fit.x, np.log(2), rtol=1e-6)


@on_numpy
def test_each_entry_may_have_its_own_tolerance():
    def end(atol):
        return flux.odeint(lambda t, y: y * [0, -5], [1, 1e-12], [0, 1], atol=atol)[-1, 1]

    assert_allclose(end([1e-8, 1e-22]), 1e-12 * np.exp(-5), rtol=1e-5)


@on_numpy
def test_rk4_has_the_fourth_order_and_takes_one_step_without_dt():
    def error(**options):
        return abs(flux.odeint(decay, 1.0, [0, 1], method="rk4", **options)[-1] - 1 / np.e)

    assert error() == pytest.approx(0.375 - 1 / np.e)
    assert 15 < error(dt=0.1) / error(dt=0.05) < 18


@pytest.mark.slow
def test_the_memory_of_a_gradient_does_not_grow_with_the_steps(native):
    def f(t, y, rate):
        return rate * y[::-1] * np.array([[1], [-1]])

    def peak(end):
        def loss(rate):
            return np.sum(flux.odeint(f, np.ones((2, 2000)), [0, end], rate)[-1])

        tracemalloc.start()
        (grad,), (_, most) = flux.gradient(loss, 1.0), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert_allclose(grad, -4000 * end * np.sin(end), rtol=1e-2)
        return most

    first = peak(2.0)
    assert peak(1000.0) <= first < 50e6  # all its steps would take 300 MB


def test_failures_give_the_time_and_the_fix(loops_on_numpy, staged):
    solve = staged(lambda y0, rate: flux.odeint(lambda t, y: rate * y**2, y0, [0, 2], rtol=1e-3))
    assert_allclose(solve(np.ones(1), -1.0)[-1], 1 / 3, rtol=1e-3)
    with pytest.raises(flux.SolverError, match=r"diverged at t = (0\.99|1\.00).*blows up"):
        solve(np.ones(1), 1.0)
    with pytest.raises(flux.SolverError, match="diverged at t = 0: "):
        solve(np.full(1, np.nan), 1.0)


@on_numpy
def test_other_failures():
    with pytest.raises(flux.SolverError, match=r"only reached t = 0\.0.*method='stiff'"):
        flux.odeint(decay, 1.0, [0, 1], 1e4, max_steps=50)
    with pytest.raises(flux.SolverError, match="in example 1"):
        flux.vmap(lambda rate: flux.odeint(decay, 1.0, [0, 1], rate, max_steps=30))(np.r_[1, 1e4])
    with pytest.raises(flux.SolverError, match=r"after t = 3, .*smaller dt"):
        flux.odeint(lambda t, y: y**2, 1.0, range(9), method="rk4")
    with pytest.raises(flux.SolverError, match="diverged at t = 0: "):
        flux.odeint(lambda t, y: np.log(y), -1.0, [0, 1], method="stiff")


def changing_an_entry(t, y):
    entry = np.zeros_like(y[0])
    slope = np.array([entry, y[0]])
    entry += 1
    return slope


@on_numpy
@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"ts": [0, 2, 1]}, ValueError, "rising or in falling"),
        ({"ts": [0, np.inf]}, ValueError, "must be finite"),
        ({"ts": [0, np.nan], "method": "rk4", "dt": 0.1}, ValueError, "must be finite"),
        ({"ts": [0, np.inf], "method": "rk4", "dt": 0.1}, ValueError, "must be finite"),
        ({"ts": 3.0}, flux.ShapeError, r"pass \[0, T\]"),
        ({"ts": []}, flux.ShapeError, "time of y0"),
        ({"y0": None}, TypeError, "y0 must be numbers"),
        ({"y0": []}, TypeError, "y0 must be numbers"),
        ({"y0": np.ones(2, np.float32), "rtol": 1e-10}, ValueError, "finer than float32"),
        ({"rtol": 0, "atol": 0}, ValueError, "not both 0"),
        ({"atol": [1, 2, 3]}, flux.ShapeError, "shape of y0"),
        ({"method": "RK45"}, ValueError, "Use 'tsit5'"),
        ({"f": lambda t, y: np.zeros(2).__setitem__(0, t)}, NeedsOneValue, "np.zeros_like"),
        ({"dt": -1, "method": "rk4"}, ValueError, "above 0"),
        ({"f": lambda y, t: -y}, flux.ShapeError, "time first"),
        ({"f": lambda t, y: y[:1]}, flux.ShapeError, "state's shape"),
        ({"f": lambda t, y: None}, TypeError, "must return the slope"),
        ({"f": lambda t, y: 1j * y}, TypeError, "Pass y0 as complex"),
        ({"f": lambda t, y: np.array([y[1], -y[0]], dtype=float)}, NeedsOneValue, "np.stack"),
        ({"f": lambda t, y: np.array([y, -y])[0]}, NeedsOneValue, "np.stack"),
        ({"f": lambda t, y: np.sin(np.array([y[1], -y[0]]))}, TypeError, "np.stack"),
        ({"f": lambda t, y: (1j * np.array([y[1], -y[0]])).imag}, NeedsOneValue, "np.stack"),
        ({"f": changing_an_entry}, NeedsOneValue, "changed in place"),
        ({"f": lambda t, y: y if t < 1 else -y}, NeedsOneValue, "np.where"),
        ({"f": lambda t, y: flux.randn32(2)}, NeedsOneValue, "Random numbers"),
    ],
)
def test_mistakes_are_named(changes, error, words):
    with pytest.raises(error, match=words):
        flux.odeint(**{"f": decay, "y0": np.ones(2), "ts": [0, 1]} | changes)

"""``root`` and ``fixed_point``."""

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from support.directions import assert_directions_agree

import flux

pytestmark = pytest.mark.usefixtures("loops_on_numpy")


def cubic(x, p):
    return x**3 + x - p


def derivative(f):
    return lambda p: flux.gradient(f, p)[0]


def bracketing(g, x0):
    return scipy.optimize.brentq(g, -5, 5)


@pytest.mark.parametrize("solver", [None, scipy.optimize.root, scipy.optimize.newton, bracketing])
def test_the_derivatives_of_a_cubics_root(solver):
    def x(p):
        return flux.root(cubic, 0.3, p, solver=solver)

    found = x(2.0), derivative(x)(2.0), derivative(derivative(x))(2.0), flux.jvp(x, 2.0, 1.0)[1]
    assert_allclose(found, [1, 0.25, -0.09375, 0.25], rtol=1e-9)
    assert_allclose(flux.vmap(derivative(x))(np.array([2.0, 10.0])), [1 / 4, 1 / 13])


def test_the_third_derivative_and_maps_inside_a_gradient():
    def x(p, a=1.0):
        return flux.root(lambda x: a * x**3 + x - p, 0.0)

    assert_allclose(derivative(derivative(derivative(x)))(2.0), 84 / 4**5)
    ps = np.array([[2.0, 10.0], [-2.0, 0.0]])

    def mapped(ps, a):
        return flux.vmap(flux.vmap(lambda p: x(p, a)))(ps)

    assert_allclose(mapped(ps, 1.0), [[1, 2], [-1, 0]], atol=1e-15)
    by_p, by_a = flux.gradient(lambda *args: np.sum(mapped(*args)), ps, 1.0)
    assert_allclose(by_p, [[1 / 4, 1 / 13], [1 / 4, 1]])
    assert_allclose(by_a, -8 / 13)


def test_trees_lists_and_complex_numbers():
    def f(x, p):
        return {"a": x["a"] ** 3 + x["a"] - p * x["z"].real, "z": x["z"] ** 2 - (p[0] + 1j)}

    def solution(p):
        return flux.root(f, {"a": np.zeros(2), "z": 1 + 0j}, p)

    p = np.array([1.5, -0.7])
    assert_allclose(solution(p)["z"], np.sqrt(1.5 + 1j))
    assert flux.gradcheck(solution, p)
    assert_allclose(flux.root(lambda v: [v[0] + v[1] - 3, v[0] * v[1] - 2], [0, 5]), [1, 2])


def test_only_the_equations_may_build_an_array_of_tracked_numbers():
    def f(v, p):
        return np.array([v[0] + v[1] - p, v[0] * v[1] - 2])

    assert_allclose(flux.jacobian(lambda p: flux.root(f, [0, 5], p), 3.0), [-1, 2])
    assert_allclose(flux.root(f, (0, 5), 3.0), (1, 2))
    with pytest.raises(flux.LostGradientError):
        flux.gradient(lambda p: np.sum(f(flux.root(f, [0, 5], p), p)), 3.0)


@pytest.mark.parametrize("rows", [2, 80], ids=["as a matrix", "by iteration"])
@pytest.mark.parametrize("find", ["fixed_point", "root"])
def test_an_equilibrium_model_has_the_gradient_of_many_steps(rows, find):
    model = flux.f64(flux.Dense(4, 4, np.tanh))
    model.weight *= 0.4
    x = np.random.default_rng(0).normal(size=(rows, 4))

    def implicit(model, x):
        if find == "root":
            return np.sum(flux.root(lambda z: model(z + x) - z, np.zeros_like(x)) ** 2)
        return np.sum(flux.fixed_point(lambda z, m: m(z + x), np.zeros_like(x), model) ** 2)

    def unrolled(model, x):
        return np.sum(flux.scan(lambda z, _: (model(z + x), None), 0 * x, length=80)[0] ** 2)

    (a, by_x), (b, wanted) = (flux.gradient(f, model, x) for f in (implicit, unrolled))
    for pair in (a.weight, b.weight), (a.bias, b.bias), (by_x, wanted):
        assert_allclose(*pair, atol=1e-8)


@pytest.mark.parametrize("solver", [None, scipy.optimize.fixed_point])
def test_a_fixed_point_in_both_directions(solver):
    def x(p):
        return flux.fixed_point(lambda x: p * np.cos(x), np.ones(2), solver=solver)

    assert_allclose(x(np.ones(2)), 0.7390851332151607, rtol=1e-9)
    assert_directions_agree(x, np.array([0.5, 1.0]))


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_tolerance_follows_the_scale(scale):
    assert_allclose(flux.root(lambda x: np.arctan(x / scale - 5), 0.0), 5 * scale, rtol=1e-12)
    assert_allclose(flux.root(lambda x: x**2 - 2 * scale**2, 9 * scale), 2**0.5 * scale, rtol=1e-12)
    assert_allclose(flux.fixed_point(lambda x: 0.95 * x + scale, 0.0), 20 * scale, rtol=1e-10)


def test_roots_at_zero_and_in_single_precision():
    assert abs(flux.root(lambda x: np.exp(x) - 1 + 0.1 * x, 1.0)) < 1e-15
    assert abs(flux.fixed_point(lambda x: x / 2, 1.0)) < 1e-15
    x = flux.root(cubic, np.zeros(2, np.float32), np.float32([2, 0]))
    np.testing.assert_allclose(x, np.float32([1, 0]), atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: flux.root(lambda x: x**2 + 1, 3.0), flux.SolverError, "no root"),
        (lambda: flux.root(lambda x: x**2 - 1, 0.0), flux.SolverError, "singular"),
        (lambda: flux.root(np.exp, 0.0, max_steps=9), flux.SolverError, "in 9 steps"),
        (lambda: flux.fixed_point(lambda x: 9 * x + 1, 1.0), flux.SolverError, "attracts"),
        (lambda: flux.fixed_point(lambda x: -x, 1.0, max_steps=9), flux.SolverError, "9 steps"),
        (
            lambda: flux.root(lambda x: x**2 + 1, 3.0, solver=scipy.optimize.root),
            flux.SolverError,
            "residual is still 1",
        ),
        (
            lambda: flux.gradient(lambda p: flux.root(lambda x: x**3 - p, 0.0), 0.0),
            flux.SolverError,
            "Jacobian there is singular",
        ),
        (lambda: flux.root(np.sum, np.ones(2)), flux.ShapeError, "shaped like x0"),
        (lambda: flux.root(lambda x: x - 1j, 0.0), TypeError, "complex x0"),
        (lambda: flux.root(np.sin, 1.0, solver="hybr"), TypeError, "scipy.optimize.root"),
    ],
)
def test_failures_are_loud(call, error, message):
    with pytest.raises(error, match=message):
        call()


def one_double(size):
    return lambda x, p: x**2 - np.arange(size).clip(0, 1) - p


@pytest.mark.parametrize(
    ("f", "x0", "solver"),
    [
        (lambda x, p: x**2 - p, 1.0, None),
        (lambda x, p: (x - 1) ** 2 - p, np.linspace(2, 3, 5, dtype=np.float32), None),
        (lambda x, p: 1 - np.cos(x) - p, 1.0, None),  # f rounds to zero well before the root
        (lambda x, p: np.maximum(x, 0) ** 1.5 - p, 1.0, None),
        (lambda x, p: p * x - x**3, 1.0, scipy.optimize.root),
        (lambda v, p: [v[0] ** 2 + v[1] ** 2 - 1, v[1] - 1 + p], [1, 2], None),
        (lambda v, p: [v[0] ** 2 - 2e12, v[1] ** 2 - p], [1e6, 1], None),
        (lambda x, p: x**2 - p, np.zeros(40), None),
        (one_double(300), np.r_[1e-9, np.ones(299)], lambda g, x0: x0),
    ],
)
def test_a_multiple_root_has_no_derivative(f, x0, solver):
    def total(p):
        return np.sum(flux.root(f, x0, p, solver=solver))

    assert np.isfinite(total(0.0))
    with pytest.raises(flux.SolverError, match="singular"):
        flux.gradient(total, 0.0)
    with pytest.raises(flux.SolverError, match="singular"):
        flux.jvp(total, 0.0, 1.0)


def test_a_fixed_point_with_a_slope_of_one_has_no_derivative():
    def x(p):
        return flux.fixed_point(lambda x: x - (x - 1) ** 2 + p, np.float32(1.0001))

    with pytest.raises(flux.SolverError, match="singular"):
        flux.gradient(x, np.float32(0))


@pytest.mark.parametrize(
    ("f", "x0", "p", "wanted"),
    [
        (lambda x, p: (x - 1) ** 2 - p, 3.0, 1e-20, 5e9),
        (lambda x, p: x * x - 2 * x + 1 - p, 3.0, 1e-12, 5e5),
        (lambda x, p: 1e-20 * np.tanh(x - 1) - p, 1.5, 0.0, 1e20),
        (lambda x, p: np.sin(x - 1.7e9) - p, 1.7e9 + 1.2, 0.5, 2 / 3**0.5),
        (lambda x, p: x - 1 + 1e6 * flux.relu(x - 1) - p, 0.0, 0.0, 1),
        (lambda x, p: [x[0] ** 2 - 2e24, x[1] ** 2 - p], [1e12, 1], 1e-20, 5e9),
        (lambda x, p: 0.9997 * x + p - x, np.float32(1), np.float32(1), 1 / 3e-4),
    ],
)
def test_a_slope_that_is_only_small_or_has_a_corner_is_not_refused(f, x0, p, wanted):
    (found,) = flux.gradient(lambda p: 1.3 * np.sum(flux.root(f, x0, p)), p)
    assert_allclose(found, 1.3 * wanted, rtol=1e-3)


def test_compiled_roots_are_native_and_still_raise():
    def slopes(p):
        return flux.gradient(
            lambda p: np.sum(flux.vmap(lambda p: flux.root(lambda x: x**2 - p, 1.0))(p)), p
        )[0]

    compiled, p = flux.compile(slopes), np.array([4.0, 9.0, 16.0])
    assert_allclose(compiled(p), 0.5 / np.sqrt(p))
    assert not flux.explain(slopes, p).library_calls
    with pytest.raises(flux.SolverError):
        compiled(-p)
    with pytest.raises(flux.SolverError, match="double root"):
        compiled(p - 4)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, scipy.optimize.fixed_point])
def test_an_equilibrium_model_trains_alike_compiled(solver):
    def loss(model, x, y):
        z = flux.fixed_point(lambda z: model(z) / 3 + x, np.zeros_like(x), solver=solver)
        return flux.mse(z, y)

    x, y = np.random.default_rng(0).normal(size=(2, 150, 3))
    models = [flux.f64(flux.Dense(np.eye(3), True, np.tanh)) for _ in range(2)]
    for model, compile in zip(models, (True, False), strict=True):
        flux.train(loss, model, flux.DataLoader((x, y), 100), flux.Descent(0.1), 2, compile=compile)
    assert_allclose(models[0].weight, models[1].weight, atol=1e-7)
    assert not np.allclose(models[0].weight, np.eye(3))


@pytest.mark.parametrize("large", [1e5, 1e12])
def test_a_large_unknown_does_not_excuse_a_small_one(large):
    x = flux.root(lambda x: [x[0] ** 2 - 2 * large**2, x[1] ** 2 - 1e-20], [large, 1.0])
    assert_allclose(x, [2**0.5 * large, 1e-10], rtol=1e-8)
    x = flux.fixed_point(lambda x: [large + x[0] / 3, np.cos(x[1])], [1.0, 1.0])
    assert_allclose(x, [1.5 * large, 0.7390851332151607], rtol=1e-10)
    with pytest.raises(flux.SolverError, match="did not converge"):
        flux.root(lambda x: [large * (x[0] - 1), x[1] ** 2 + 1], [1, 1], solver=lambda g, x: x)


@pytest.mark.parametrize(
    ("f", "x0"),
    [
        (lambda x: np.sqrt(x) - 2, 0.0),
        (lambda x: np.tan(x) - x, np.pi / 2),
        (lambda x: 1 / (x - 1), 1 + 1e-9),
    ],
)
def test_a_short_step_on_a_steep_slope_is_no_root(f, x0):
    with pytest.raises(flux.SolverError):
        flux.root(f, x0)


def test_a_root_far_from_the_origin():
    x = flux.root(lambda t: np.sin(t - 1.7e9) - 0.5, 1.7e9 + 1.2)
    assert_allclose(x - 1.7e9, np.pi / 6, atol=1e-6)


@pytest.mark.parametrize(("dtype", "unit"), [(np.float64, 6.022e23), (np.float32, 1e6)])
@pytest.mark.parametrize("is_divided", [False, True])
def test_units_do_not_make_a_simple_root_singular(dtype, unit, is_divided):
    def large(p):
        def f(x):
            return [
                x[0] ** 2 - p,
                x[1] / unit - 0.7 * x[0] if is_divided else x[1] - 0.7 * unit * x[0],
            ]

        return flux.root(f, np.array([1, unit], dtype))[1]

    found = derivative(large)(dtype(3)), flux.jvp(large, dtype(3), dtype(1))[1]
    assert_allclose(found, 0.35 * unit / 3**0.5, rtol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize("unit", [1, 1e20])
def test_a_jacobian_that_only_rounding_makes_regular_is_singular(unit):
    matrix = np.arange(1, 10).reshape(3, 3) / 10 * [1, 1, unit]

    def x(p):
        return flux.root(lambda x: matrix @ x - p, np.zeros(3), solver=lambda g, x0: x0)[0]

    with pytest.raises(flux.SolverError, match="singular"):
        derivative(x)(0.0)


@pytest.mark.parametrize(
    "solve",
    [
        lambda f: flux.root(lambda x: f(x) - 1, 1.0),
        lambda f: flux.solve(f, 1.0),
        lambda f: flux.odeint(lambda t, y: f(y), 1.0, [0, 1], method="stiff")[-1],
    ],
)
def test_a_hook_inside_a_solver_is_refused_by_name(solve):
    with pytest.raises(flux.LostGradientError, match=r"flux\.hook does not work inside"):
        flux.gradient(lambda k: solve(lambda x: flux.hook(lambda g: g / 2, k * x)), 2.0)

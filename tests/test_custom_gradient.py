"""Derivatives that the user writes."""

import math

import numpy as np
import pytest

import flux
from flux import custom_gradient, gradient
from flux.errors import LostGradientError, ShapeError

X = np.array([0.5, 2.0])


@custom_gradient
def erf(x):
    return np.vectorize(math.erf)(x), lambda g: g * 2 / math.sqrt(math.pi) * np.exp(-x * x)


@custom_gradient
def cube(x):
    """Its own docstring."""
    return x**3, lambda g: 3 * g * x**2


@custom_gradient
def product(x, y):
    return x * y, lambda g: (g * np.conj(y), g * np.conj(x))


@custom_gradient
def scale_gradient(x, *, by):
    return x, lambda g: g * by


def test_outside_a_gradient_it_returns_the_value():
    assert cube(2.0) == 8
    assert (cube.__name__, cube.__doc__) == ("cube", "Its own docstring.")


def test_the_function_may_call_any_library(staged):
    value, (grad,) = staged(lambda x: flux.withgradient(lambda x: erf(x).sum(), x))(X)
    assert value == pytest.approx(math.erf(0.5) + math.erf(2))
    np.testing.assert_allclose(grad, 2 / math.sqrt(math.pi) * np.exp(-X * X))


def test_back_replaces_the_true_derivative_on_every_call(staged):
    f = staged(lambda x, by: gradient(lambda x: scale_gradient(x * x, by=by).sum(), x)[0])
    assert [f(X, by).tolist() for by in (-1.0, 3.0)] == [[-1, -4], [3, 12]]


def test_a_training_step_runs_back_every_time(compiled):
    model, factors = {"w": np.zeros(2)}, iter([1.0, 10.0, 100.0])
    opt = flux.setup(flux.Descent(1.0), model)

    @custom_gradient
    def hook(x):
        return x, lambda g: g * next(factors)

    for _ in range(3):
        flux.train_step(lambda m, x: hook(m["w"]) @ x, model, (X,), opt, compile=compiled)
    np.testing.assert_array_equal(model["w"], -111 * X)


def test_higher_derivatives_differentiate_back(staged):
    def slope(f):
        return lambda x: gradient(lambda x: f(x).sum(), x)[0]

    second, third = staged(lambda x: (slope(slope(cube))(x), slope(slope(slope(cube)))(x)))(X)
    assert (second.tolist(), third.tolist()) == ([3, 12], [6, 6])


@pytest.mark.parametrize("args", [(X, X[::-1]), (X, 3.0), (X[:, None], X), (X + 1j, X * (2 - 1j))])
def test_rules_compose_broadcast_and_take_complex_numbers(args):
    assert flux.gradcheck(lambda x, y: product(product(x, x), y) ** 2, *args, order=2)


def test_a_rule_may_use_itself():
    @custom_gradient
    def exp(x):
        return np.exp(x), lambda g: g * exp(x)

    assert flux.gradcheck(exp, X, order=3)


def test_a_second_derivative_through_another_library_is_loud():
    with pytest.raises(LostGradientError):
        gradient(lambda x: gradient(erf, x)[0], 1.0)


def test_arguments_may_be_trees_and_back_runs_once(staged):
    calls = []

    @custom_gradient
    def affine(p, x, name):
        def back(g):
            calls.append(name)
            return {"w": g * x, "rest": [g, None]}, None, None

        return p["w"] * x + p["rest"][0] + p["rest"][1], back

    def f(p, x):
        return gradient(lambda p, x: affine(p, x, "once").sum(), p, x)

    grads, dx = staged(f)({"w": np.ones(2), "rest": [1.0, 1.0]}, X)
    assert (grads["w"].tolist(), grads["rest"], dx.tolist()) == ([0.5, 2], [2, 0], [0, 0])
    assert calls == ["once"]


def test_a_rule_may_overwrite_its_arguments_and_reuse_its_buffers():
    buffer = np.zeros(2)

    @custom_gradient
    def double(x):
        def back(g):
            g *= 2
            buffer[:] = g
            return buffer

        x *= 2
        return x, back

    x = np.ones(2)
    (grad,) = gradient(lambda x: np.sum((double(x) + x) * X + double(x)), x)
    assert (grad.tolist(), x.tolist()) == ([3.5, 8], [1, 1])


def test_it_works_in_the_classic_style():
    w = flux.param(X)
    flux.back(scale_gradient(w, by=5).sum())
    assert w.grad.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("error", "message", "rule"),
    [
        (TypeError, r"\(value, back\)", lambda x, y: x),
        (TypeError, "np.stack", lambda x, y: ((x, y), lambda g: g)),
        (TypeError, "tuple of 2", lambda x, y: (x, lambda g: g)),
        (TypeError, "no gradient for", lambda x, y: (x, lambda g: (g, g))),
        (ShapeError, r"shape \(3,\)", lambda x, y: (x, lambda g: (np.ones(3), None))),
        (LostGradientError, "float", lambda x, y: (x.astype(int), lambda g: (g, None))),
    ],
)
def test_a_faulty_rule_is_told_its_fault(error, message, rule):
    with pytest.raises(error, match=message):
        gradient(lambda x: custom_gradient(rule)(x, [x]).sum(), X)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: scale_gradient(x, by=x),
        lambda x: custom_gradient(lambda y: (x * y, lambda g: g))(x),
    ],
    ids=["keyword", "closure"],
)
def test_a_tracked_value_that_back_cannot_answer_for_raises(f):
    with pytest.raises(LostGradientError, match="positional argument"):
        gradient(f, 1.0)

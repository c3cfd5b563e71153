"""Inside a solver, ``np.array([a, b])`` gives what ``np.stack([a, b])`` gives, or raises."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import flux

pytestmark = pytest.mark.usefixtures("loops_on_numpy")


@flux.custom_gradient
def blocked(x):
    return x * 1, lambda g: 0 * g


def end(use, build):
    def solve(k):
        def f(t, y):
            a = build([k * y[1], -k])
            return a if (result := use(a, y)) is None else result

        return flux.odeint(f, [1.0, 2.0], [0, 0.1], method="rk4")[-1].sum()

    value, (grad,) = flux.withgradient(solve, 2.0)
    return value, grad


def in_another_solver(a, y):
    return flux.root(lambda x: x - flux.detach(a), y)


@pytest.mark.parametrize(
    "use",
    [
        lambda a, y: 2 * a + a * y - y / a[1],
        lambda a, y: np.dot(a, y) * np.where(y > 0, a, 0),
        lambda a, y: flux.detach(a[0]) + blocked(y) * a,
        lambda a, y: a.__setitem__(0, (a * y)[1]),
        lambda a, y: np.add.at(a, [0, 0], 1.0),
        lambda a, y: flux.root(lambda x: x - a, y),
    ],
)
def test_it_agrees_with_a_stack(use):
    assert_allclose(end(use, np.array), end(use, np.stack), rtol=1e-12)


@pytest.mark.parametrize(
    "use",
    [
        lambda a, y: flux.detach(a),
        lambda a, y: flux.detach({"a": [a]})["a"][0],
        lambda a, y: flux.hook(lambda g: 0 * g, a),
        lambda a, y: blocked(a),
        lambda a, y: flux.f32(a),
        lambda a, y: flux.gradient(lambda a, y: a @ y, a, y)[0],
        in_another_solver,
        lambda a, y: np.add.at(a, [0], y[0]),
        lambda a, y: np.copyto(a, y),
        lambda a, y: np.put(a, [0], y[0]),
        lambda a, y: np.putmask(a, [True, False], y),
        lambda a, y: np.dot(np.eye(2), y, a),
        lambda a, y: np.multiply(y, 2, a),
        lambda a, y: np.atleast_1d(a, y)[0].fill(0),
    ],
)
def test_what_would_pass_it_over_or_write_to_a_copy_raises(use):
    with pytest.raises((TypeError, ValueError, flux.errors.NeedsOneValue), match=r"np\.stack"):
        end(use, np.array)


def test_a_custom_gradient_cannot_return_what_it_closes_over():
    def use(a, y):
        return flux.custom_gradient(lambda x: (a, lambda g: 0 * g))(1.0)

    with pytest.raises(flux.LostGradientError, match="not a positional argument"):
        end(use, np.array)

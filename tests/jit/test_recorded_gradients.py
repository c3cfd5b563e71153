"""``gradient`` inside ``compile``, where the backward pass is derived once and then spliced in."""

import numpy as np
import pytest

import flux
from flux.compiler import derivation


@pytest.fixture
def derivations(native, monkeypatch):
    calls, backpropagate = [], derivation.backpropagate
    monkeypatch.setattr(
        derivation, "backpropagate", lambda *a, **k: calls.append(1) or backpropagate(*a, **k)
    )
    monkeypatch.setattr("flux.tracker.gradients.params_alive", ())  # other tests may keep some
    return calls


def both_ways(f, make):
    """Return what ``f`` returns and leaves in its arguments, eagerly and on two compiled calls."""
    compiled = flux.compile(f)
    eager, *others = [(g(*(args := make())), args) for g in (f, compiled, compiled)]
    for other in others:
        np.testing.assert_allclose(flux.destructure(other)[0], flux.destructure(eager)[0], 1e-6)


def test_the_backward_pass_of_a_loop_of_ones_own_is_derived_once(derivations):
    model, twin = (flux.Dense(np.ones((3, 2))) for _ in range(2))
    opt, twin_opt = (flux.setup(flux.Adam(0.1), each) for each in (model, twin))

    def loss(model, x, scale):
        return scale * np.sum(model(x) ** 2)

    @flux.compile
    def step(model, *batch):
        flux.update(opt, model, *flux.gradient(lambda m: loss(m, *batch), model))

    for n in range(1, 5):
        batch = np.full((4, 3), n / 2), n / 3
        step(model, *batch)
        flux.train_step(loss, twin, batch, twin_opt, compile=False)
    assert len(derivations) == 1
    np.testing.assert_allclose(model.weight, twin.weight, 1e-12)


def test_nested_gradients_are_each_derived_once(derivations):
    def slope(x):
        return flux.gradient(lambda x: np.sum(np.sin(x) * x), x)[0]

    curvature = flux.compile(lambda x: flux.gradient(lambda x: np.sum(slope(x)), x)[0])
    for x in np.arange(6.0).reshape(3, 2):
        np.testing.assert_allclose(curvature(x), 2 * np.cos(x) - x * np.sin(x))
    assert len(derivations) == 2


def test_a_later_gradient_takes_an_earlier_ones_results_as_constants(derivations):
    def f(x):
        value, (g,) = flux.withgradient(lambda x: np.sum(x**3), x)
        return flux.gradient(lambda x: np.sum(x * g) * value + float(value), x)

    both_ways(f, lambda: (np.array([1.0, 2]),))


def test_one_array_in_two_places_gets_two_gradients(derivations):
    both_ways(lambda x: flux.gradient(lambda a, b: np.sum(a * b**2), x, x), lambda: (np.ones(2),))


def test_an_argument_may_be_written_to_while_a_gradient_is_open(derivations):
    def f(w, state):
        def loss(w):
            total, first = 0, state[:1]
            for _ in range(3):
                total = total + np.sum(w * state) * first[0]
                state[...] = state * 2 + flux.detach(w)
            return total

        return flux.withgradient(loss, w), state * 1

    both_ways(f, lambda: (np.array([1.0, 2]), np.array([3.0, 4])))


def test_another_model_may_be_updated_while_a_gradient_is_open(derivations):
    def f(w, other):
        def loss(w):
            before = np.sum(w * other[0])
            flux.update(flux.setup(flux.Descent(1), other), other, [flux.detach(w)])
            return before + np.sum(w * other[0] ** 2)

        return flux.withgradient(loss, w)

    both_ways(f, lambda: (np.array([1.0, 2]), [np.array([5.0, 7])]))


def test_a_closed_over_array_may_change_after_its_gradient_was_taken(derivations):
    @flux.compile
    def f(x):
        (g,) = flux.gradient(lambda w: np.sum(w**2 * x), w)
        w[:] = 0
        return g

    w = np.array([1.0, 2])
    assert f(np.ones(2)).tolist() == [2, 4]


def test_a_gradient_that_depends_on_a_classic_param_keeps_that_dependence(native):
    p = flux.param(3.0)
    flux.back(flux.compile(lambda x: flux.gradient(lambda x: p * x**2, x)[0])(np.array(2.0)))
    assert p.grad == 4

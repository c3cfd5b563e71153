"""An eager tape keeps only the values that a derivative reads."""

import tracemalloc

import numpy as np
import pytest

import flux
from flux.core.primitive import NOTHING, Stackable
from flux.ops.elementwise import Elementwise

SHAPE = 100, 100
X = np.random.default_rng(0).uniform(0.5, 1.5, SHAPE)
ORDER = np.arange(100)[::-1]


def arrays_kept(lap, differentiate=flux.gradient, laps=12):
    """Count the arrays that each lap leaves alive until the backward pass."""
    used = []

    def f(x):
        for _ in range(2):
            for _ in range(laps):
                x = lap(x)
            used.append(tracemalloc.get_traced_memory()[0])
        return np.sum(x)

    tracemalloc.start()
    try:
        differentiate(f, X)
    finally:
        tracemalloc.stop()
    return round((used[1] - used[0]) / laps / X.nbytes)


def assigned(x):
    y = np.zeros_like(x)
    y[1:] = x[:-1]
    y[:50] += 1
    return y


def _halved(x):
    return x / 2


halved = Elementwise(_halved, None, lambda g, out, x: g / 2, like=np.exp)

KEPT = {
    "sums": (lambda x: -(x + x - X), 0),
    "numbers": (lambda x: 2 * x / 3, 0),
    "views": (lambda x: (x + 1).reshape(50, 200).T[::-1].reshape(SHAPE), 0),
    "a small view": (lambda x: x + (x + 1)[:1, :1], 0),
    "a reduction": (lambda x: x - (x + 1).mean(0) + x.cumsum(0), 0),
    "joining": (lambda x: np.concatenate([x[50:], x[:50]]), 0),
    "a look-up": (lambda x: x[ORDER], 0),
    "copies": (lambda x: x.copy().astype(np.float32).astype(float), 0),
    "assignment": (assigned, 0),
    "a choice": (lambda x: np.where(x > 1, x, X), 0),
    "a user's primitive": (halved, 0),
    "the result alone": (lambda x: np.tanh(x + 1), 1),
    "the operand alone": (lambda x: np.sin(x) + 1, 1),
    "the constant side of a product": (lambda x: x * X, 1),
    "the constant side of a matrix product": (lambda x: x @ (X / 100), 1),
    "both sides": (lambda x: (x - 1) * (x + 0) / 9, 2),
}


@pytest.mark.parametrize("name", KEPT)
def test_only_what_a_rule_reads_stays_alive(name):
    lap, count = KEPT[name]
    assert arrays_kept(lap) == count


def of_second_order(f, x):
    return flux.gradient(lambda x: np.sum(flux.gradient(f, x)[0] * x), x)


def mapped(f, x):
    return flux.vmap(lambda x: flux.gradient(f, x))(x[None])


def classic(f, x):
    flux.back(f(flux.param(x)))


@pytest.mark.parametrize("differentiate", [flux.pullback, of_second_order, mapped, classic])
def test_every_kind_of_eager_gradient_frees_values(differentiate):
    assert arrays_kept(lambda x: np.tanh((x + x).T / 2), differentiate) == 1


class Forgetful(Stackable):
    def value(self, x):
        return np.abs(x)

    def vjp(self, i, g, out, args):
        return np.where(out == args[0], g, -g)

    def reads(self, i):
        return NOTHING


def test_a_rule_that_reads_more_than_it_says_raises():
    with pytest.raises(TypeError, match="reads"):
        flux.gradient(lambda x: np.sum(Forgetful()(x + 1)), X)

"""A call that nearly repeats the last one takes short cuts, and still does its own work."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import flux
from flux.compiler.interpreter import interpret
from flux.jit.plan_cache import PlanCache


@pytest.fixture(autouse=True)
def plans(native, monkeypatch):
    """Lists the graphs that are planned. They run on NumPy, which spares the C compiler."""

    def build(cache, graph, device):
        graphs.append(graph)
        return SimpleNamespace(run=partial(interpret, graph))

    graphs = []
    monkeypatch.setattr(PlanCache, "build", build)
    return graphs


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)
    assert type(found) is np.ndarray


def test_operations_that_change_places_with_others_keep_their_own_operands():
    def program(x, n, picks):
        steps = [
            lambda y: y + x,
            lambda y: x + y,
            lambda y: y * 2,
            lambda y: y * 0.5,
            lambda y: 3 - y,
            lambda y: y * np.float32(picks[0]),
            lambda y: np.where(n > 1, 1, y * 1.5),
            lambda y: y[::-1],
            lambda y: y[n],
            lambda y: np.mean(y) + x,
        ]
        y = x
        for pick in picks:
            y = steps[pick](y)
        return y, n * 2

    rng, compiled = np.random.default_rng(0), flux.compile(program)
    x, n, picks = np.arange(3.0), np.array([2, 0, 1]), [0] * 6
    for _ in range(300):
        picks[rng.integers(6)] = int(rng.integers(10))
        np.testing.assert_allclose(compiled(x, n, picks), program(x, n, picks), 1e-14)


def test_a_check_is_made_on_every_call():
    look_up, x = flux.compile(lambda x, i: x[i].shape), np.ones((3, 2))
    for _ in range(3):
        assert look_up(x, np.array([2])) == (1, 2)
    with pytest.raises(IndexError):
        look_up(x, np.array([3]))


def test_settings_that_compare_equal_are_told_apart():
    x, join = np.ones((2, 2)), flux.compile(lambda x, axis: np.concatenate([x, x], axis))
    for _ in range(3):
        assert join(x, 1).shape == (2, 4)
    with pytest.raises(TypeError):
        join(x, 1.0)
    norm = flux.compile(lambda x, eps: flux.normalise(x, 1, eps))
    for eps in 0.5, 0.5, 0.25, 1, 0.5:
        np.testing.assert_allclose(norm(x * [1, 2], eps), flux.normalise(x * [1, 2], 1, eps))


@pytest.mark.parametrize("make", [np.zeros, np.ones])
def test_a_constant_array_is_as_numpy_makes_it_and_takes_tracked_values(make):
    def made(x, *args, **kwargs):
        return make(*args, **kwargs, like=x)

    x, compiled = np.ones(2, np.float32), flux.compile(made)
    for args in [((),), (3,), ([2, 3], bool), ((2, 0), "f2"), ((2, 3), None, "F")] * 2:
        assert_same(compiled(x, *args), make(*args))
    assert_same(compiled(x, shape=2, dtype=int), make(2, int))
    for args, error in [((-1,), ValueError), ((2.0,), TypeError), ((2, object), TypeError)]:
        with pytest.raises(error):
            compiled(x, *args)

    def filled(x, order):
        out = make((2, 3), x.dtype, order=order, like=x)
        out.reshape(-1)[:2] = x  # which in F order writes to a copy
        return np.sum(out) + np.sum(x)

    slope = flux.compile(lambda x, order: flux.gradient(lambda x: filled(x, order), x)[0])
    assert [slope(x, order).tolist() for order in "CCFF"] == [[2, 2]] * 2 + [[1, 1]] * 2


def test_functions_that_are_noted_once_serve_any_length_with_one_plan(plans):
    def step(table, tokens, cache):
        x = flux.normalise(table[tokens], -1)
        cache = np.concatenate([cache, x])
        seen = flux.dot_product_attention(x[-1:], cache, cache, nheads=2, causal=True)
        return np.stack([cache, np.zeros(cache.shape, like=x)], 1) @ seen.T

    rng, compiled = np.random.default_rng(0), flux.compile(step)
    table, counts = rng.normal(size=(9, 4)), []
    for new, old in [(2, 3), (3, 7), (5, 2), (4, 9), (6, 13), (7, 5), (9, 21), (2, 11)]:
        args = table, rng.integers(9, size=new), rng.normal(size=(old, 4))
        np.testing.assert_allclose(compiled(*args), step(*args), 1e-12, 1e-12)
        counts.append(len(plans))
    assert counts[3] == counts[-1] <= 3


@pytest.mark.parametrize("side", [5, 30])
def test_edges_that_are_set_on_each_lap_have_the_right_gradient(side):
    def heat(u):
        u = u.copy()
        for lap in range(25):
            u[1:-1] += (u[2:] + u[:-2]) / 9
            u[0], u[-1], u[:, 0] = 0, u[-2], np.float32(lap)
            u[2, 2] += 0.5
        return np.sum(u**2)

    u, v = np.random.default_rng(0).normal(size=(2, side, side))
    compiled, rise = flux.compile(flux.withgradient), (heat(u + v) - heat(u - v)) / 2
    for _ in range(2):
        value, (slope,) = compiled(heat, u)
        assert (value, np.sum(slope * v)) == pytest.approx((heat(u), rise), rel=1e-9)

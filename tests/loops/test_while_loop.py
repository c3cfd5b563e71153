"""A while_loop gives what Python's ``while`` gives, under every transform."""

import signal
import threading
from functools import partial

import numpy as np
import pytest
from support.exporting import Exported
from support.loops import arrays_in, python_while, settling

import flux
from flux.errors import NeedsOneValue

X, W = np.array([0.9, -0.4, 2.0]), np.sin(np.arange(9.0)).reshape(3, 3) / 2


def assert_close(found, wanted):
    for ours, theirs in zip(arrays_in(found), arrays_in(wanted), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11, strict=True)


def with_gradient(f):
    return partial(flux.withgradient, f)


def higher(f):
    return lambda *args: sum(np.sum(np.sin(g)) for g in flux.gradient(f, *args))


def forward(f):
    return lambda *args: flux.jvp(lambda args: f(*args), args, tuple(map(np.cos, args)))[1]


def nested(while_loop, x, w):
    def lap(state):
        total, x = state
        return total + 1 + settling(while_loop, x, w) ** 2, x / 2

    return while_loop(lambda state: state[0] < 3, lap, (0.0, x))[0]


def rotating(while_loop, x, w, laps=1000):
    """Nothing decays, so every lap counts in the gradient. The carries swap places."""

    def lap(state):
        i, a, b = state
        return i + 1, b, 0.1 * np.sin(b * w[0]) - a

    return np.sum(while_loop(lambda state: state[0] < laps, lap, (0, x, x**2))[1])


def test_values_and_gradients(staged):
    for scale in 1, 1e-3, 50:  # the second takes no laps
        found = staged(with_gradient(partial(settling, flux.while_loop)))(scale * X, W)
        assert_close(found, flux.withgradient(partial(settling, python_while), scale * X, W))


@pytest.mark.parametrize("program", [settling, nested])
@pytest.mark.parametrize(
    "transform",
    [
        forward,
        lambda f: with_gradient(higher(f)),
        lambda f: with_gradient(forward(f)),
        lambda f: forward(higher(f)),
    ],
    ids=["forward", "second", "reverse over forward", "forward over reverse"],
)
def test_other_derivatives(loops_on_numpy, program, transform):
    found, wanted = (transform(partial(program, f))(X, W) for f in (flux.while_loop, python_while))
    assert_close(found, wanted)


def test_third_derivative(loops_on_numpy):
    def cube(x):
        return flux.while_loop(lambda y: y < 5, lambda y: y * x, x)

    assert flux.gradient(lambda x: flux.hessian(cube, x), 2.0)[0] == pytest.approx(6)


@pytest.mark.parametrize("laps", [1, 255, 256, 257, 512, 1900])
def test_a_gradient_goes_back_through_many_blocks(native, laps):
    found, wanted = (
        flux.withgradient(partial(rotating, f, laps=laps), X, W)
        for f in (flux.while_loop, python_while)
    )
    assert_close(found, wanted)


def test_a_second_derivative_does_too(loops_on_numpy, monkeypatch):
    monkeypatch.setattr("flux.loops.conditional._MOST_LAPS", 4)
    found, wanted = (
        flux.gradient(higher(partial(rotating, f, laps=23)), X[:2], W[:, :2])
        for f in (flux.while_loop, python_while)
    )
    assert_close(found, wanted)


def test_each_example_takes_its_own_laps(loops_on_numpy, staged):
    xs, f = X * np.array([[1], [1e-3], [50]]), partial(settling, flux.while_loop)
    wanted = [flux.withgradient(partial(settling, python_while), x, W) for x in xs]

    def both(xs, w):
        total = flux.gradient(lambda w: np.sum(flux.vmap(lambda x: f(x, w))(xs)), w)[0]
        return total, flux.vmap(lambda x: flux.withgradient(f, x, w))(xs)

    total, each = staged(both)(xs, W)
    assert_close(each, [*map(np.stack, zip(*map(arrays_in, wanted), strict=True))])
    assert_close(total, sum(grads[1] for _, grads in wanted))


def test_an_example_that_has_ended_fails_no_check_and_makes_no_nan(loops_on_numpy):
    def search(while_loop, w, table, start):
        def lap(state):
            i, x = state
            return i + 1, np.sqrt(x * (3 - i)) @ w + flux.gather(table, i)

        return np.sum(while_loop(lambda state: state[0] < 3, lap, (start, X**2))[1])

    tables, starts, w = np.arange(9.0).reshape(3, 3), np.array([0, 2, 7]), W**2
    found = flux.withgradient(
        lambda w, tables: np.sum(flux.vmap(partial(search, flux.while_loop, w))(tables, starts)),
        *(w, tables),
    )
    wanted = flux.withgradient(
        lambda w, tables: sum(map(partial(search, python_while, w), tables, starts)), w, tables
    )
    assert_close(found, wanted)


def test_a_model_in_the_state_and_one_that_is_closed_over(loops_on_numpy):
    def loss(while_loop, inner, outer):
        def lap(state):
            smaller = flux.fmap(lambda p: 0.5 * p, state["model"])
            return {"model": smaller, "x": outer(smaller(state["x"]))}

        state = {"model": inner, "x": X[None]}
        return np.sum(while_loop(lambda s: np.max(s["model"].weight) > 0.1, lap, state)["x"])

    models = flux.f64((flux.Dense(3, 3, np.tanh), flux.Dense(3, 3)))
    found, wanted = (
        flux.gradient(partial(loss, f), *models) for f in (flux.while_loop, python_while)
    )
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours.weight, theirs.weight)


def test_a_long_eager_loop_becomes_a_plan_and_a_short_one_does_not(builds):
    def count(n):
        return flux.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] + s[0]), (0, 0))

    assert count(10) == (10, 45) and not builds
    assert count(10**6) == (10**6, 499999500000) and len(builds) == 1


def test_a_second_ctrl_c_ends_a_loop_that_never_would(native):
    count = flux.compile(lambda n: flux.while_loop(lambda i: i != n, lambda i: i + 2, 0 * n))
    assert count(np.array(8)) == 8

    def press():
        while not done.wait(0.05):
            signal.raise_signal(signal.SIGINT)

    done, previous = threading.Event(), signal.signal(signal.SIGINT, lambda *_: None)
    (presser := threading.Thread(target=press)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            count(np.array(7))
    finally:
        done.set(), presser.join(), signal.signal(signal.SIGINT, previous)
    assert count(np.array(4)) == 4


def test_numbers_promote_and_arguments_are_left_alone():
    def lap(state):
        total, x = state
        x[0] += 1
        return total + x[0], x

    x = np.zeros(2, np.float32)
    total, last = flux.while_loop(lambda state: state[0] < 5, lap, (0.0, x))
    assert (total, total.dtype, last.tolist(), x.tolist()) == (6, np.float32, [3, 0], [0, 0])


def test_a_failed_check_ends_the_loop(staged):
    def find(table):
        return flux.while_loop(lambda i: table[i] >= 0, lambda i: i + 1, np.array(0))

    def run(table):
        return staged(lambda t: flux.pullback(lambda t: t[find(t)], t)[0])(np.array(table))

    assert run([1.0, 2, -3]) == -3
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        run([1.0, 2, 3])


@pytest.mark.parametrize(
    ("condition", "body", "error", "words"),
    [
        (lambda x: x < 1, np.sin, flux.ShapeError, "np.any or np.all"),
        (np.sum, np.sin, TypeError, "true or false"),
        (lambda x: True, np.sin, ValueError, "never end"),
        (lambda x: x[0] < 1 and x[1] < 1, np.sin, NeedsOneValue, "& and |"),
        (np.any, lambda x: x[1:], flux.ShapeError, "keep its shape"),
        (np.any, lambda x: (x, x), TypeError, "keep its structure"),
        (np.any, lambda x: None, TypeError, "no arrays"),
        (np.any, lambda x: x + flux.rand32(3), NeedsOneValue, "Random numbers"),
        (np.any, X, TypeError, "two functions"),
    ],
)
def test_mistakes_are_named(condition, body, error, words):
    with pytest.raises(error, match=words):
        flux.while_loop(condition, body, X)


@pytest.mark.slow
def test_it_exports_as_a_loop():
    exported = Exported(lambda x: settling(flux.while_loop, x, np.float32(W)), np.float32([X]))
    assert "Loop" in exported.operators
    for scale in 1e-3, 50:
        exported.check(np.float32([scale * X]))


def test_a_hook_sees_the_gradient_of_each_lap(loops_on_numpy, staged):
    clipped = partial(flux.hook, lambda g: np.clip(g, -0.7, 0.7))

    def end(loop, k):
        return loop(lambda x: clipped(x) < 9, lambda x: clipped(x) * k + clipped(k * k), k)

    k = np.array(1.2)
    found = staged(with_gradient(partial(end, flux.while_loop)))(k)
    assert_close(found, flux.withgradient(partial(end, python_while), k))

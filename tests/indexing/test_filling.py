"""Filling a large array in a loop gives NumPy's numbers, in linear time."""

import functools

import numpy as np
import pytest

import flux
from flux.core.primitive import Primitive
from flux.indexing import write_log


def recurrence(x, n):
    out = np.zeros((n, 64), like=x)
    out[0] = x
    for i in range(1, n):
        out[i, 1:-1] = np.sin(out[i - 1, 2:]) + out[i - 1][:-2] / 2
        out[i] += x
        out[i][0] = out[i - 1, -1]
    return np.sum(out**2)


def test_a_recurrence_through_one_array_has_the_right_derivatives(staged):
    x = np.linspace(0, 1, 64)
    value, (slope,) = staged(flux.withgradient)(lambda x: recurrence(x, 9), x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(write_log, "LEAST_SIZE", np.inf)
        np.testing.assert_allclose(slope, flux.gradient(lambda x: recurrence(x, 9), x)[0], 1e-12)
    assert value == pytest.approx(recurrence(x, 9), rel=1e-14)


def through_views(x, n):
    """Columns with names of their own, a reshape and a transpose, and every row kept."""
    both, kept = np.zeros(2 * n * 64, like=x).reshape(n, 2, 64), []
    position, speed, columns = both[:, 0], both[:, 1], np.zeros((64, n), like=x).T
    position[0] = x
    for i in range(1, n):
        speed[i] = speed[i - 1] - np.sin(position[i - 1]) / 9
        position[i] = columns[i] = position[i - 1] + speed[i] / 9
        kept.append(position[i])
    return np.sum(both**2) + np.sum(columns) + np.sum(np.stack(kept) ** 3)


def test_filling_through_views_gives_numpys_value_and_its_derivative(staged):
    x, v = np.linspace(0, 1, 64), np.cos(np.arange(64))
    value, (slope,) = staged(flux.withgradient)(lambda x: through_views(x, 9), x)
    assert value == pytest.approx(through_views(x, 9), rel=1e-14)
    rise = through_views(x + 1e-5 * v, 9) - through_views(x - 1e-5 * v, 9)
    assert slope @ v == pytest.approx(rise / 2e-5)


@pytest.mark.parametrize("how", ["gradient", "twice", "classic", "vmap", "views"])
def test_the_elements_computed_grow_in_proportion_to_the_length(how, monkeypatch):
    def counting(primitive, *args):
        result = call(primitive, *args)
        sizes.append(result.size if isinstance(result, np.ndarray) else 0)
        return result

    def elements(n):
        def slope(x):
            return flux.gradient(lambda x: recurrence(x, n), x)[0]

        sizes.clear()
        x = np.linspace(0, 1, 64)
        {
            "gradient": lambda: slope(x),
            "twice": lambda: flux.gradient(lambda x: slope(x).sum(), x),
            "classic": lambda: flux.back(recurrence(flux.param(x), n)),
            "views": lambda: flux.gradient(lambda x: through_views(x, n), x),
            "vmap": lambda: flux.vmap(slope)(x[None]),
        }[how]()
        return sum(sizes)

    sizes, call = [], Primitive.__call__
    monkeypatch.setattr(Primitive, "__call__", counting)
    assert elements(100) < 5.5 * elements(20)


def test_a_compiled_fill_passes_over_the_whole_array_a_fixed_number_of_times():
    def passes(n):
        plan = flux.explain(flux.gradient, lambda x: recurrence(x, n), np.ones(64))
        return sum(f"({n}, 64)" in kernel.name for kernel in plan.kernels)

    assert 0 < passes(10) == passes(30)


def shuffle_about(x, seed):
    """Random reads and writes, through views that stay alive."""
    rng = np.random.default_rng(seed)

    def key(shape):
        starts = [int(rng.integers(n)) for n in shape]
        return tuple(
            [i, slice(i, i + 1), slice(i, i + 3), slice(None), slice(None, None, -2)][
                rng.choice(5, p=[0.3, 0.2, 0.3, 0.15, 0.05])
            ]
            for i in starts
        )

    out = x * 2
    views, total = [out], 0
    for _ in range(30):
        target = views[-1] if rng.random() < 0.3 else out
        at, action = key(target.shape), rng.integers(6)
        if action == 0:
            target[at] = float(rng.normal())
        elif action == 1:
            target[at] += np.sin(out[key(out.shape)]).mean()
        elif action in (2, 3):
            target[at] = np.cos(target[at]) * x[0, 0]
        elif action == 4 and target[at].ndim:
            views.append(target[at])
        else:
            total = total + np.sum(target[at] ** 2)
    return [out, total, *views[1:]]


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(write_log, "LEAST_SIZE", 1)
    monkeypatch.setattr(write_log, "_MEDIUM", 1)
    monkeypatch.setattr(write_log, "_FEW", 2)


@pytest.mark.usefixtures("always")
def test_random_writes_and_views_give_numpys_values_and_right_derivatives():
    x = np.random.default_rng(0).normal(size=(5, 6))
    for seed in range(60):
        f = functools.partial(shuffle_about, seed=seed)
        tracked, mapped = flux.pullback(f, x)[0], flux.vmap(f)(x[None])
        for a, b, expected in zip(tracked, mapped, f(x), strict=True):
            np.testing.assert_allclose([a, b[0]], [expected] * 2, 1e-13, 1e-14)
    for seed in range(3):
        assert flux.gradcheck(lambda x, seed=seed: shuffle_about(x, seed), x, order=2)


@pytest.mark.usefixtures("always", "native")
def test_a_filled_array_is_plain_when_a_compiled_call_returns_or_keeps_it():
    x, kept = np.random.default_rng(0).normal(size=(5, 6)), []
    found = flux.compile(lambda x: (kept.extend(shuffle_about(x, 1)), shuffle_about(x, 0))[1])(x)
    assert type(found[0]) is np.ndarray
    for a, b in zip(found + kept, shuffle_about(x, 0) + shuffle_about(x, 1), strict=True):
        np.testing.assert_allclose(a, b, 1e-13, 1e-14)


def test_a_write_that_does_not_fit_changes_nothing_and_a_conversion_is_still_loud():
    def f(x):
        out = np.zeros(1000, like=x)
        out[0] = x[0]
        with pytest.raises(ValueError, match="broadcast"):
            out[:3] = x
        with pytest.raises(flux.LostGradientError):
            np.asarray(out)
        return out.sum()

    assert flux.gradient(f, np.ones(2))[0].tolist() == [1, 0]

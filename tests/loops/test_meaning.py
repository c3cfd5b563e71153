"""A scan gives what the Python loop gives, under every transform."""

from functools import partial

import numpy as np
import pytest
from support.loops import PROGRAMS, arrays_in, nested, operands, python_scan, recurrent, with_trees

import flux

programs = pytest.mark.parametrize("program", PROGRAMS, ids=lambda f: f.__name__)


def assert_same(transform, program, args, staged=lambda f: f):
    found = staged(transform(partial(program, flux.scan)))(*args)
    wanted = transform(partial(program, python_scan))(*args)
    for ours, theirs in zip(arrays_in(found), arrays_in(wanted), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11, strict=True)


def with_gradient(f):
    return partial(flux.withgradient, f)


def second_order(f):
    def slope(*args):
        return sum(np.sum(np.sin(g)) for g in flux.gradient(f, *args))

    return with_gradient(slope)


def forward(f):
    return lambda *args: flux.jvp(lambda args: f(*args), args, tuple(map(np.cos, args)))


def over_examples(f, mapped):
    def call(*args):
        def one(own):
            return f(*(own if i == mapped else x for i, x in enumerate(args)))

        return flux.vmap(one)(np.stack([args[mapped], 0.5 * args[mapped]]))

    return call


@programs
def test_values_and_gradients(program, staged):
    assert_same(with_gradient, program, operands(), staged)


@programs
@pytest.mark.parametrize("laps", [1, 2])
def test_few_laps(program, laps):
    assert_same(with_gradient, program, operands(laps))


@programs
def test_second_derivatives(program):
    assert_same(second_order, program, operands(5))


@programs
def test_forward_mode_alone_and_with_reverse(program):
    assert_same(forward, program, operands(5))
    assert_same(lambda f: forward(with_gradient(f)), program, operands(3))
    assert_same(lambda f: with_gradient(lambda *a: forward(f)(*a)[1]), program, operands(3))


@programs
@pytest.mark.parametrize("mapped", range(3))
def test_under_vmap(program, mapped):
    def summed(f):
        return with_gradient(lambda *args: np.sum(over_examples(f, mapped)(*args) ** 2))

    assert_same(lambda f: over_examples(with_gradient(f), mapped), program, operands(5))
    assert_same(summed, program, operands(2))


def test_a_third_derivative():
    assert_same(lambda f: second_order(lambda *a: second_order(f)(*a)[0]), recurrent, operands(3))


@pytest.mark.parametrize(
    "program", [with_trees, pytest.param(nested, marks=pytest.mark.slow)], ids=lambda f: f.__name__
)
def test_transforms_together_when_compiled(program, native):
    assert_same(lambda f: over_examples(second_order(f), 1), program, operands(4), flux.compile)


def with_back(f):
    def call(*args):
        params = [*map(flux.param, args)]
        flux.back(f(*params))
        return [x.grad for x in params]

    return call


OTHER_TRANSFORMS = {
    "checkpoint": lambda f: second_order(flux.checkpoint(f)),
    "back": with_back,
    "hessian": lambda f: lambda w, h, xs: flux.hessian(lambda h: f(w, h, xs), h),
    "columns": lambda f: lambda w, h, xs: flux.jacobian(lambda k: f(k * w, h, xs) * xs, 0.7),
    "pullback twice": lambda f: lambda *a: [*map(flux.pullback(f, *a)[1], (1.0, 2.0))],
}


@pytest.mark.parametrize("name", OTHER_TRANSFORMS)
@pytest.mark.parametrize("program", [recurrent, nested], ids=lambda f: f.__name__)
def test_the_other_transforms(program, name):
    assert_same(OTHER_TRANSFORMS[name], program, operands(3))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in OTHER_TRANSFORMS if name != "back"])
@pytest.mark.parametrize("program", [recurrent, with_trees, nested], ids=lambda f: f.__name__)
def test_the_other_transforms_when_compiled(program, name, native):
    assert_same(OTHER_TRANSFORMS[name], program, operands(5), flux.compile)


@pytest.mark.parametrize("laps", [pytest.param(0, marks=pytest.mark.slow), 3])
def test_a_large_grid_keeps_its_border(laps, native):
    def loss(scan, w, u):
        def lap(pair, _):
            old, u = pair
            new = w * 0.5
            new[1:-1, 2:] = w[1:-1, 2:] * (u[2:, 2:] + u[:-2, 2:] + u[1:-1, :-2]) - old[1:-1, 2:]
            return (u, new), None

        pair = scan(lap, (2 * u, u), length=laps)[0] if laps or scan is flux.scan else (2 * u, u)
        return np.sum(np.sin(pair[0]) * pair[1])

    assert_same(with_gradient, loss, operands(rows=40, width=40)[:2], flux.compile)

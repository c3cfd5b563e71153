"""``flux.linalg`` against ``scipy.linalg``."""

import inspect

import numpy as np
import pytest
import scipy.linalg
from support.directions import assert_directions_agree

import flux


def noise(*shape, kind="f", seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=shape) + (1j * rng.normal(size=shape) if kind == "c" else 0)


def positive(a):
    return a @ a.conj().T + np.eye(len(a))


CASES = {
    "upper": lambda la, a, b: la.solve_triangular(a, b),
    "lower adjoint": lambda la, a, b: la.solve_triangular(a, b[:, 0], "C", lower=True),
    "unit transposed": lambda la, a, b: la.solve_triangular(a, b, 1, unit_diagonal=True),
    "cholesky": lambda la, a, b: la.cho_solve(la.cho_factor(positive(a)), b),
    "lower cholesky": lambda la, a, b: la.cho_solve(la.cho_factor(positive(a), True), b[:, 0]),
    "lu": lambda la, a, b: la.lu_solve(la.lu_factor(a), b),
    "lu adjoint": lambda la, a, b: la.lu_solve(la.lu_factor(a), b, trans=2),
    "tall lu": lambda la, a, b: la.lu_factor(b)[0],
    "wide lu": lambda la, a, b: la.lu_factor(b.T)[0],
    "expm": lambda la, a, b: la.expm(a),
    "sqrtm": lambda la, a, b: la.sqrtm(positive(a) + a / 3),
}


@pytest.mark.parametrize("kind", ["f", pytest.param("c", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives(name, kind):
    def f(a, b):
        return CASES[name](flux.linalg, a, b)

    a, b = noise(2, 3, 3, kind=kind), noise(2, 3, 2, kind=kind, seed=1)
    wanted = np.stack([CASES[name](scipy.linalg, *pair) for pair in zip(a, b, strict=True)])
    np.testing.assert_allclose(f(a[0], b[0]), wanted[0], rtol=1e-10, strict=True)
    np.testing.assert_allclose(flux.vmap(f)(a, b), wanted, rtol=1e-10)
    assert_directions_agree(f, a[0], b[0])
    flux.gradcheck(lambda s: f(a[0] + s[0] * a[1], b[0] + s[1] * b[1]), np.zeros(2), order=2)


@pytest.mark.parametrize("shape", [(70, 70), (30, 30), (41, 9), (9, 41), (1, 5), (5, 1)])
def test_lu_has_lapacks_pivots(shape):
    a = noise(*shape)
    for found, wanted in zip(flux.linalg.lu_factor(a), scipy.linalg.lu_factor(a), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-11)


@pytest.mark.parametrize("name", ["upper", "lower adjoint", "unit transposed", "lu", "lu adjoint"])
def test_large_matrices(name):
    a, b = noise(40, 40, kind="c") + 5 * np.eye(40), noise(40, 2)
    np.testing.assert_allclose(*(CASES[name](la, a, b) for la in (flux.linalg, scipy.linalg)))


def test_the_signatures_are_scipys():
    for name in flux.linalg.__all__:
        ours, theirs = (
            [(p.name, p.default) for p in inspect.signature(getattr(la, name)).parameters.values()]
            for la in (flux.linalg, scipy.linalg)
        )
        assert ours == theirs[: 1 if name == "sqrtm" else None]  # its others are deprecated


def test_the_exponentials_gradient_holds_at_any_scale_of_the_seed():
    a, g = noise(4, 4), noise(4, 4, seed=1)
    for scale in 1e-30, 1e30:
        (found,) = flux.pullback(flux.linalg.expm, a)[1](scale * g)
        np.testing.assert_allclose(found / scale, scipy.linalg.expm_frechet(a.T, g)[1], 1e-11)


def test_bad_matrices_are_loud():
    la, singular = flux.linalg, np.ones((2, 2))
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        la.lu_solve(la.lu_factor(singular), np.ones(2))
    assert not np.isfinite(la.lu_solve(la.lu_factor(singular), [1, 2], check_finite=False)).all()
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        la.solve_triangular(np.diag([1.0, 0]), np.ones(2))
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        la.cho_factor(-singular)
    with pytest.raises(ValueError, match="infs or NaNs"):
        la.solve_triangular(singular, [1, np.nan])
    np.testing.assert_allclose(la.sqrtm(-np.eye(2)), 1j * np.eye(2))
    with pytest.raises(ValueError, match=r"a \+ 0j"):
        flux.vmap(la.sqrtm)(-np.eye(2)[None])

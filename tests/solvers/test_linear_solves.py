"""``flux.solve``."""

import gc
import weakref

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_allclose
from support.directions import assert_directions_agree

import flux
from flux.ops.linalg import sparse_factors

pytestmark = pytest.mark.usefixtures("loops_on_numpy")
rng = np.random.default_rng(0)
PLACES = np.array([0, 1, 2, 3, 0, 2, 3, 0]), np.array([0, 1, 2, 3, 2, 1, 0, 2])


def sparse_solve(values, b):
    return flux.solve(flux.sparse(values, PLACES, (4, 4)), b)


@pytest.mark.parametrize("imaginary", [0, 1j])
def test_a_sparse_solve_is_the_dense_one(imaginary):
    values = rng.normal(size=(3, 8)) + imaginary * rng.normal(size=(3, 8))
    b = rng.normal(size=(3, 4, 2))
    dense = np.stack([scipy.sparse.coo_array((v, PLACES)).toarray() for v in values])
    assert_allclose(flux.vmap(sparse_solve)(values, b), np.linalg.solve(dense, b))
    matrix = scipy.sparse.csc_matrix(dense[0])
    found = flux.vmap(lambda b: flux.solve(matrix, b))(b[..., 0])
    assert_allclose(found, np.linalg.solve(dense[0], b[..., 0].T).T)
    assert flux.gradcheck(sparse_solve, values[0], b[0, :, 0], order=1 if imaginary else 2)
    assert_directions_agree(sparse_solve, values[0], b[0])


@pytest.mark.parametrize("staged", [lambda f: f, flux.compile], ids=["eager", "compiled"])
def test_the_gradient_reuses_the_factors_and_a_new_matrix_does_not(staged, monkeypatch):
    calls, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(
        scipy.sparse.linalg, "splu", lambda *a, **k: calls.append(1) or splu(*a, **k)
    )
    f = staged(lambda v: flux.withgradient(lambda v: np.sum(sparse_solve(v, np.ones(4))), v))
    values = rng.normal(size=8)
    first, (slope,) = f(values)
    values *= 2
    second, (other,) = f(values)
    assert_allclose([second, *other], [first / 2, *slope / 4])
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["csr", "coo", "dia"])
def test_factors_last_as_long_as_their_matrix_or_a_gradient_needs_them(kind, monkeypatch):
    alive, made, factorise = weakref.WeakSet(), [], sparse_factors._Factors

    def counted(*args):
        made.append(alive.add(factors := factorise(*args)))
        return factors

    def matrix():
        return scipy.sparse.diags_array([2.0, 4.0, 8.0], format=kind)

    monkeypatch.setattr(sparse_factors, "_Factors", counted)
    held, b = matrix(), np.ones(3)
    x = flux.solve(held, flux.solve(held, b))
    assert (len(made), len(alive)) == (1, 1)
    held.data *= 2
    assert_allclose(flux.solve(held, flux.solve(held, b)), x / 4)
    del held
    assert (len(made), len(alive)) == (2, 0)
    flux.gradient(lambda b: np.sum(flux.solve(matrix(), b)), b)
    flux.gradient(lambda k: np.sum(flux.solve(k * matrix(), b)), 3.0)
    assert (len(made), len(alive)) == (4, 0)
    flux.compile(lambda b: flux.solve(matrix(), b))(b)
    gc.collect()
    assert (len(made), len(alive)) == (5, 0)


@pytest.mark.parametrize("axis", [0, 1], ids=["columns", "rows"])
def test_a_dominant_diagonal_is_solved_both_ways_with_little_fill(axis):
    line = scipy.sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(30, 30))
    flows = scipy.sparse.kronsum(line, line, "csr")
    flows.data *= rng.lognormal(size=flows.nnz)
    matrix, (b, g) = (
        scipy.sparse.diags_array(flows.sum(axis) + 1) - flows,
        rng.normal(size=(2, 900)),
    )
    x, back = flux.pullback(lambda b: flux.solve(matrix, b), b)
    assert_allclose([matrix @ x, back(g)[0] @ matrix], [b, g], atol=1e-12)
    assert sparse_factors._kept[0].lu.nnz < 0.8 * scipy.sparse.linalg.splu(matrix.tocsc()).nnz


def test_a_singular_sparse_matrix_raises():
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        sparse_solve(np.arange(8), np.ones(4))
    edges = scipy.sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(49, 50))
    floating = edges.T @ scipy.sparse.diags_array(rng.uniform(1, 2, 49)) @ edges
    with pytest.raises(np.linalg.LinAlgError, match="boundary conditions"):
        flux.solve(floating, np.ones(50))
    with pytest.raises(flux.ShapeError, match="square"):
        flux.solve(edges, np.ones(49))


def diffusion(k, drift):
    def product(x):
        padded = np.pad(x, 1)
        flows = k * np.diff(padded)
        return flows[:-1] - flows[1:] + 0.05 * x + drift * np.diff(padded)[:-1]

    return product


@pytest.mark.parametrize(
    ("size", "drift", "options"), [(5, 1, {}), (300, 1, {}), (300, 0, {"positive_definite": True})]
)
def test_a_function_has_the_solution_and_gradient_of_its_matrix(size, drift, options):
    k, b = rng.uniform(1, 2, size + 1), rng.normal(size=size)

    def by_function(k, b):
        return np.sum(np.sin(flux.solve(diffusion(k, drift), b, **options)))

    def by_matrix(k, b):
        return np.sum(np.sin(flux.solve(flux.vmap(diffusion(k, drift))(np.eye(size)).T, b)))

    (value, found), (same, wanted) = (flux.withgradient(f, k, b) for f in (by_function, by_matrix))
    assert_allclose([value, *np.concatenate(found)], [same, *np.concatenate(wanted)], atol=1e-7)


def test_a_function_of_a_tree_to_second_order():
    def solution(p):
        return flux.solve(lambda x: (p[0] * x[0] + x[1], p[1] * x[1] - np.sum(x[0])), (p**2, 1.0))

    assert flux.gradcheck(solution, np.array([2.0, 3.0]), order=2)


def test_a_rotation_does_not_stall_the_iteration():
    def turned(x):
        return np.stack([-x[1], x[0]])

    b = rng.normal(size=(2, 200))
    assert_allclose(flux.solve(turned, b), -turned(b))


@pytest.mark.parametrize("size", [3, 300])
@pytest.mark.parametrize("f", [lambda x: x - np.mean(x), lambda x: x**2 + 2, np.zeros_like])
def test_a_function_that_is_singular_or_not_linear_raises(f, size):
    with pytest.raises(flux.SolverError, match="must be linear"):
        flux.solve(f, np.linspace(0.5, 1, size), max_steps=30)

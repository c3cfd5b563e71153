"""Sorts, scans, small factorisations and sparse products inside a plan."""

import numpy as np
import pytest
import scipy.sparse
from support import require

import flux
from flux.backends.cpu import callbacks, executable
from flux.backends.cpu.toolchain import find_toolchain

rng = np.random.default_rng(0)


@pytest.fixture
def numpy_calls(monkeypatch):
    """The names of the steps that NumPy has made from inside a plan."""
    require(find_toolchain(), "a C compiler")
    names, call_library = [], executable.Executable._call_library

    def noted(call):
        return call._replace(function=lambda *xs: names.append(call.name) or call.function(*xs))

    monkeypatch.setattr(executable, "callback_for", lambda c: callbacks.callback_for(noted(c)))
    monkeypatch.setattr(
        executable.Executable, "_call_library", lambda s, c, *rest: call_library(s, noted(c), *rest)
    )
    return names


def factorisations(a, b):
    factors, positive = flux.linalg.lu_factor(a), a @ a.mT
    return [
        *(np.linalg.solve(a, b), np.linalg.inv(a), np.linalg.det(a), *np.linalg.slogdet(a)),
        *(np.linalg.cholesky(positive), np.linalg.cholesky(positive, upper=True)),
        *(*np.linalg.qr(a[..., :2], "complete"), *np.linalg.qr(a[..., :3, :]), *factors),
        *(flux.linalg.lu_solve(factors, b, trans) for trans in (0, 1)),
        flux.linalg.solve_triangular(a, b),
        flux.linalg.solve_triangular(a, b, lower=True, unit_diagonal=True),
        *flux.gradient(lambda a: np.sum(np.linalg.det(a)), a),
    ]


def test_factorisations_call_no_library(numpy_calls):
    a, b = rng.normal(size=(2, 700, 4, 4)), rng.normal(size=(700, 4, 3))
    compiled = flux.compile(factorisations)
    for found, wanted in zip(compiled(a, b), factorisations(a, b), strict=True):
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found, wanted, rtol=1e-7, atol=1e-10)
    assert not numpy_calls


def test_the_exponential_is_scipys_and_leaves_it_a_huge_norm(numpy_calls):
    def f(a):
        return flux.withgradient(lambda a: (np.sum(y := flux.linalg.expm(a)), y), a)

    compiled, a = flux.compile(f), rng.normal(size=(8, 5, 5))
    a = (a - 0.9 * a.mT) * np.array([0, 1e-9, 0.1, 0.5, 1, 3, 20, 90])[:, None, None]
    for is_huge in False, True:
        a[0, 0, 1] = 1e9 * is_huge
        ((_, y), (slope,)), ((_, same), (wanted,)) = compiled(a), f(a)
        for pair in *zip(y, same, strict=True), *zip(slope, wanted, strict=True):
            np.testing.assert_allclose(*pair, 0, 1e-12 * np.abs(pair[1]).max())
        assert bool(numpy_calls) == is_huge


def sorts_and_scans(x, counts):
    return [
        *(np.sort(x, 0), np.argsort(x, stable=True), np.argsort(counts, 0, "stable")),
        *(np.cumsum(x, 0), np.cumprod(counts, 1), np.maximum.accumulate(x, 1)),
        *(np.searchsorted(np.sort(x[0]), x, side) for side in ("left", "right")),
        np.logical_xor.accumulate(x > 0),
    ]


def test_sorts_and_scans_have_numpys_bits_at_any_size(numpy_calls):
    compiled = flux.compile(sorts_and_scans)
    for shape in (7, 37), (9, 130), (300, 45):
        x = rng.normal(size=shape).round(1).astype(np.float32)
        x[0, :5] = np.nan, -0.0, 0.0, np.inf, -np.inf
        counts = rng.integers(-3, 4, shape, np.int16)
        for found, wanted in zip(compiled(x, counts), sorts_and_scans(x, counts), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
    assert not numpy_calls


def test_a_loop_holds_them_and_leaves_ties_and_errors_to_numpy(numpy_calls):
    def lap(x, a):
        x = np.linalg.solve(a, np.cumprod(x))
        return x / np.max(np.abs(x)), np.argsort(a.ravel())

    def run(x, stack):
        return flux.withgradient(lambda x: (np.sum((r := flux.scan(lap, x, stack))[0]), r[1]), x)

    compiled, x, stack = flux.compile(run), rng.normal(size=5), rng.normal(size=(3, 5, 5))
    np.testing.assert_allclose(compiled(x, stack)[1], run(x, stack)[1], atol=1e-10)
    assert not numpy_calls
    tied = stack.round() + 5 * np.eye(5)
    np.testing.assert_array_equal(compiled(x, tied)[0][1], np.argsort(tied.reshape(3, -1)))
    stack[1, 2] = stack[1, 0]
    with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
        compiled(x, stack)


def sparse_products(matrix, *xs):
    entries = matrix.tocoo()
    return [y for x in xs for y in (matrix @ x, (matrix @ x).T @ matrix, entries @ x)]


def test_sparse_products_at_any_size(numpy_calls):
    """Few entries take one task, and more are cut into parts or, beside a wide x, into bands."""
    compiled = flux.compile(sparse_products)
    for height, depth, count in (30, 20, 50), (900, 700, 60_000), (9000, 7000, 20_000):
        places = rng.integers(height, size=count), rng.integers(depth, size=count)
        matrix = scipy.sparse.csr_array((rng.normal(size=count), places), (height, depth))
        args = matrix, rng.normal(size=depth), rng.normal(size=(depth, 70))
        for found, wanted in zip(compiled(*args), sparse_products(*args), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-10, strict=True)
    assert not numpy_calls


@pytest.mark.parametrize(
    ("kind", "name"),
    [("csr", "indices"), ("csr", "indptr"), ("csc", "indices"), ("csc", "indptr"), ("coo", "col")],
)
def test_a_sparse_product_checks_its_indices(kind, name):
    matrix = scipy.sparse.eye_array(3, format=kind)
    compiled = flux.compile(lambda x: matrix @ x)
    for index in -1, 7:
        getattr(matrix, name)[1] = index
        with pytest.raises(IndexError, match=f"entry at {index}"):
            compiled(np.ones(3))

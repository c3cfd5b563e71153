"""Sparse matrices, LU factors and implicit solutions on each device."""

import numpy as np
import pytest
import scipy.sparse

import flux
from conformance.comparing import assert_agrees, assert_close, normal, with_gradients

pytestmark = pytest.mark.usefixtures("gpu")
MATRIX = scipy.sparse.csr_array(np.triu(normal(4, 4)) + 4 * np.eye(4, dtype=np.float32))


def test_a_scipy_matrix_moves_and_comes_back(device, staged):
    def f(matrix, x):
        return with_gradients(lambda x: (matrix @ x).T @ matrix)(x)

    assert_agrees(device, staged, f, MATRIX, normal(4, 3))
    assert flux.device_of(moved := flux.gpu(MATRIX, device)) == device
    assert type(back := flux.cpu(moved)) is type(MATRIX)
    assert (back != MATRIX).nnz == 0


def test_a_matrix_on_the_host_multiplies_arrays_on_a_device(device, staged):
    def f(x):
        def lap(y, _):  # its carry has yet to meet the device
            return MATRIX @ y + x, None

        return x @ MATRIX + flux.scan(lap, np.ones(4, np.float32), np.arange(2))[0]

    assert_agrees(device, staged, with_gradients(f), normal(4))


def test_tracked_entries(device, staged):
    def f(values, x, rows, columns):
        return flux.sparse(values, (rows, columns), (3, 4)) @ x

    places = np.array([0, 2, 2]), np.array([1, 3, 3])
    assert_agrees(device, staged, with_gradients(f), normal(3), normal(4, 2), *places)


def test_a_moved_matrix_is_no_parameter_and_is_saved_as_it_was(device, tmp_path):
    moved = flux.gpu({"graph": MATRIX, "weight": normal(4)}, device)
    assert len(flux.params(moved)) == 1
    flux.save(tmp_path / "model.h5", moved)
    for place in "cpu", device:
        other = flux.gpu({"graph": 2 * MATRIX, "weight": normal(4)}, place)
        flux.load(tmp_path / "model.h5", other)
        assert_close(other["graph"] @ other["weight"], MATRIX @ normal(4))


def test_fit_delivers_sparse_batches(device):
    models = [flux.gpu(flux.Dense(normal(4, 2)), place) for place in (device, "cpu")]
    for model in models:
        flux.seed(0)
        flux.fit(model, MATRIX, normal(4, 2), loss=flux.mse, batch_size=2, progress=False)
    assert_close(*models)


def test_lu_and_triangular_solves(device, staged):
    def f(a, b):
        return flux.linalg.lu_solve(flux.linalg.lu_factor(a), flux.linalg.solve_triangular(a, b))

    a = normal(3, 3) + 3 * np.eye(3, dtype=np.float32)[::-1]
    assert_agrees(device, staged, with_gradients(f), a, normal(3, 2), looser=10)


@pytest.mark.slow
def test_the_exponential_of_a_matrix(device, staged):
    a = normal(3, 4, 4) * np.float32([0, 0.1, 2])[:, None, None]
    assert_agrees(device, staged, with_gradients(flux.linalg.expm), a, looser=10)
    rates = np.float32([-6e4, -30, -0.1])
    found = flux.cpu(staged(flux.linalg.expm)(flux.gpu(np.diag(rates), device)))
    np.testing.assert_allclose(found, np.diag(np.exp(rates)), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [1, 10], ids=["as a matrix", "by iteration"])
def test_roots_and_sparse_solves(device, staged, blocks):
    def f(matrix, p):
        def solution(p):
            return flux.solve(matrix, flux.root(lambda x: x**3 + x - p, np.zeros_like(p)))

        return with_gradients(solution)(p)

    matrix = scipy.sparse.block_diag([MATRIX] * blocks)
    assert_agrees(device, staged, f, matrix, normal(4 * blocks))

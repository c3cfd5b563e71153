"""Sparse matrices, SciPy's and flux's."""

import sys

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from support import run_python
from support.directions import assert_directions_agree
from support.memory import peak_bytes

import flux

rng = np.random.default_rng(0)
DENSE = rng.normal(size=(5, 4)) * (rng.random((5, 4)) < 0.5)
PLACES = np.array([0, 4, 2, 2, 1]), np.array([3, 0, 1, 1, 1])
FORMATS = [
    f"{f}_{k}"
    for f in ["csr", "csc", "coo", "dia", "dok", "lil", "bsr"]
    for k in ("array", "matrix")
]


def same_gradients(f, g, *args):
    (value, found), (same, wanted) = (
        flux.withgradient(lambda *args, h=h: np.sum(np.sin(h(*args))), *args) for h in (f, g)
    )
    for pair in zip((value, *found), (same, *wanted), strict=True):
        assert_allclose(*pair, atol=1e-12)


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_multiplies_on_both_sides(kind):
    matrix = getattr(scipy.sparse, kind)(DENSE)
    for shape in (4,), (4, 3), (2, 4, 3):
        same_gradients(lambda x: matrix @ x, lambda x: DENSE @ x, rng.normal(size=shape))
    for shape in (5,), (3, 5), (2, 3, 5):
        same_gradients(lambda x: x @ matrix, lambda x: x @ DENSE, rng.normal(size=shape))
    x = rng.normal(size=4)
    same_gradients(matrix.dot, lambda x: DENSE @ x, x)
    same_gradients(
        lambda k: (k * matrix + matrix * k - matrix / k) @ x,
        lambda k: (2 * k - 1 / k) * DENSE @ x,
        0.3,
    )
    if kind.endswith("matrix"):
        same_gradients(lambda x: (matrix * x) * matrix, lambda x: DENSE @ x @ DENSE, x)
    else:
        same_gradients(lambda x: (x * matrix).toarray(), lambda x: DENSE * x, x)


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_assembles_with_tracked_entries(kind):
    matrix, i = getattr(scipy.sparse, kind)(DENSE), np.arange(5)
    same_gradients(
        lambda k: (matrix.T @ flux.sparse(k, (i, i), (5, 5)) @ matrix).toarray(),
        lambda k: DENSE.T @ np.diag(k) @ DENSE,
        rng.normal(size=5),
    )
    same_gradients(
        lambda x: (matrix + x) * (x + matrix) + (matrix - x) + 2 * (x - matrix),
        lambda x: (DENSE + x) ** 2 + x - DENSE,
        rng.normal(size=(5, 4)),
    )


def test_a_product_in_place():
    def f(x, matrix):
        x = 2 * x
        x @= matrix
        return x

    square = scipy.sparse.csr_array(DENSE[:4])
    same_gradients(lambda x: f(x, square), lambda x: f(x, DENSE[:4]), rng.normal(size=4))


def test_a_product_reads_the_matrix_as_it_was_at_that_line():
    def f(x):
        y = np.sum(matrix @ x)
        matrix.data[:] = 0
        return y

    matrix = scipy.sparse.csr_array(DENSE)
    assert_allclose(flux.gradient(f, np.ones(4))[0], DENSE.sum(0))


def dense(values):
    result = np.zeros_like(values, shape=(5, 4))
    np.add.at(result, PLACES, values)
    return result


@pytest.mark.parametrize(
    "f",
    [
        lambda a, x: a @ x,
        lambda a, x: x.T @ a.T,
        lambda a, x: a[[2, -1, 2], 1:] @ x[1:] + a[:0:-2][:, np.arange(4) > 0].sum(),
        lambda a, x: sum([a, a]).transpose() @ a @ x,
        lambda a, x: (x[:, 0] - a) @ x,
        lambda a, x: np.ones(5) @ (2 * a - a / 3) @ x,
        lambda a, x: a.sum(0) @ x + a.sum(1) @ a @ x + a.sum() + a.diagonal() @ x,
    ],
)
def test_tracked_entries(f):
    def ours(values, x):
        return f(flux.sparse(values, PLACES, (5, 4)), x)

    values, xs = rng.normal(size=(3, 5)), rng.normal(size=(3, 4, 2))
    same_gradients(ours, lambda values, x: f(dense(values), x), values[0], xs[0])
    assert_directions_agree(ours, values[0], xs[0])
    assert_allclose(flux.vmap(ours)(values, xs), [*map(ours, values, xs)])
    assert_allclose(flux.vmap(lambda x: ours(values[0], x))(xs), [ours(values[0], x) for x in xs])


def test_second_derivatives_and_each_examples_gradient():
    def f(values, x):
        return np.sum(np.sin(flux.sparse(values, PLACES, (5, 4)) @ x))

    values, xs = rng.normal(size=5), rng.normal(size=(3, 4))
    assert flux.gradcheck(f, values, xs[0], order=2)
    found = flux.vmap(lambda x: flux.gradient(f, values, x)[0])(xs)
    assert_allclose(found, [flux.gradient(f, values, x)[0] for x in xs])


def large(n=20_000, entries=200_000):
    return flux.sparse(rng.normal(size=entries), rng.integers(n, size=(2, entries)), (n, n))


def energy_gradient(matrix, x):
    by_matrix, by_x = flux.gradient(lambda matrix, x: np.sum((matrix @ x) ** 2) / 2, matrix, x)
    return by_matrix.values, by_x


@pytest.mark.parametrize("staged", [lambda f: f, flux.compile], ids=["eager", "compiled"])
def test_memory_follows_the_entries(staged):
    matrix, x, f = large(2000), rng.normal(size=(2000, 32)), staged(energy_gradient)
    assert (
        peak_bytes(f, matrix, x) < matrix.values.nbytes * 32 / 2
    )  # half of what the terms would take
    y = matrix.tocsr() @ x
    by_values, by_x = f(matrix, x)
    assert_allclose(by_x, matrix.tocsr().T @ y, atol=1e-9)
    assert_allclose(by_values, (y @ x.T)[matrix.rows, matrix.columns], atol=1e-9)
    assert not flux.explain(energy_gradient, matrix, x).library_calls


@pytest.mark.slow
def test_threads_do_not_change_a_bit():
    code = f"""if True:
        import runpy, zlib, flux
        own = runpy.run_path({__file__!r})
        args = own["large"](), own["rng"].normal(size=(20_000, 16))
        print([zlib.crc32(x) for x in flux.compile(own["energy_gradient"])(*args)])"""
    path = f"import sys; sys.path[:] = {sys.path!r}\n"
    assert len({run_python("-c", path + code, OMP_NUM_THREADS=n).stdout for n in "13"}) == 1


def classifier():
    flux.seed(0)
    return flux.Chain(flux.Dense(None, 8, flux.relu), flux.Dense(8, 3))


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["coo_matrix", "dok_array"])
def test_fit_evaluate_and_predict_take_a_sparse_x(kind, compile):
    x, y = rng.poisson(0.2, (50, 20)), rng.integers(3, size=50)
    x[:10] = 0
    results = []
    for given in getattr(scipy.sparse, kind)(x), x:
        model = classifier()
        options = {"batch_size": 16, "compile": compile, "loss": flux.logitcrossentropy}
        history = flux.fit(model, given, y, epochs=2, validation=0.2, progress=False, **options)
        scores = flux.evaluate(model, given, y, **options)
        predicted = flux.predict(model, given, 10, compile)
        results.append([*history["loss"], *history["val_loss"], scores["loss"], *predicted.ravel()])
    assert_allclose(*results, atol=1e-5)


def test_loaders_and_dropout_keep_it_sparse():
    matrix = scipy.sparse.csc_array(DENSE)
    for data, wanted in (matrix, DENSE), (flux.mapobs(lambda row: 2 * row, matrix), 2 * DENSE):
        assert_array_equal(scipy.sparse.vstack([*flux.DataLoader(data, 2)]).toarray(), wanted)
    flux.trainmode(dropout := flux.Dropout(0.5, rng=0))
    dropped = dropout(matrix).toarray()
    assert {*(dropped[DENSE != 0] / DENSE[DENSE != 0])} == {0, 2}


def test_a_sparse_weight_trains_and_is_saved(tmp_path):
    def make():
        return {"weight": flux.sparse(np.ones(5), PLACES, (5, 4))}

    model = make()
    flux.train_step(
        lambda m: np.sum(m["weight"] @ np.arange(4.0)),
        model,
        (),
        flux.setup(flux.Descent(1), model),
        compile=False,
    )
    flux.save(tmp_path / "model.h5", model)
    flux.load(tmp_path / "model.h5", other := make())
    assert_array_equal(other["weight"].values, 1 - PLACES[1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: flux.sparse(np.ones(5), PLACES, (4, 4)), IndexError, "entry at 4"),
        (lambda a: flux.sparse([1.0], ([-1], [0]), (4, 4)), IndexError, "entry at -1"),
        (lambda a: flux.sparse(np.ones(4), PLACES, (5, 4)), flux.ShapeError, "one length"),
        (lambda a: a @ np.ones(5), ValueError, "inner dimension"),
        (lambda a: flux.compile(lambda a: a @ a.T)(a), TypeError, r"A @ \(B @ x\)"),
        (lambda a: a[[0], [1]], TypeError, "for one of its axes"),
        (list, TypeError, r"A\[\[i\]\]"),
        (lambda a: a[[5]], IndexError, "out of bounds"),
        (lambda a: a @ a, ValueError, "inner dimension"),
        (
            lambda a: flux.gradient(lambda v: scipy.sparse.csr_array((v, PLACES)).sum(), a.values),
            flux.LostGradientError,
            "Use flux.sparse",
        ),
        (lambda a: a * np.ones(4), TypeError, "A.multiply"),
        (lambda a: flux.LayerNorm(4)(a), TypeError, "toarray"),
        (
            lambda a: flux.gradient(lambda k: (k * a).tocsr().sum(), 1.0),
            flux.LostGradientError,
            "SciPy",
        ),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(flux.sparse(np.ones(5), PLACES, (5, 4)))

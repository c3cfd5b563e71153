"""NumPy's functions and loops give the same in ONNX Runtime, or the export says what is lacking."""

from functools import partial

import numpy as np
import pytest
from support import loops
from support.exporting import Exported, normal
from support.numpy_cases import X, Y
from support.tables.numpy_functions import CASES

import flux


def _named(prefix, names):
    return {prefix + name for name in names.split()}


_SPECIAL = "erfcx erfinv erfcinv ndtri log_ndtr gamma gammaln loggamma psi beta betaln"
LACKING = {
    *(name for name in CASES if name.startswith("numpy.fft.") and "shift" not in name),
    *_named("numpy.", "real imag correlate angle vdot partition argpartition"),
    *_named("ufunc ", "vecdot vecmat nextafter spacing frexp"),
    *_named("method ", "real imag conj partition argpartition"),
    *_named("numpy.linalg.", "solve inv tensorsolve tensorinv cond slogdet matrix_power pinv"),
    *_named("numpy.linalg.", "cholesky qr eig eigh eigvals eigvalsh svd svdvals lstsq matrix_norm"),
    *_named("ufunc scipy.special.", f"{_SPECIAL} i0 i1 iv j0 j1 jv"),
    "norm over two of three axes",
}
READING = {*_named("numpy.", "where bincount real_if_close"), *_named("method ", "nonzero item")}
READING |= {"iteration"}


def check_a_case(name, dtype):
    x, y = X.astype(dtype), Y.astype(dtype)
    export = partial(Exported, CASES[name], x, y, dynamic={0: None})
    if name in LACKING | READING:
        reason = "has no operator for" if name in LACKING else "needs the value"
        with pytest.raises(flux.ExportError, match=rf"(?s){reason}.*numpy_cases"):
            export()
    else:
        export().check(x * 0.99, y * 1.01)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("ufunc")])
def test_a_ufunc(name):
    check_a_case(name, np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_function_or_a_ufunc_in_float64(name):
    check_a_case(name, np.float64 if name.startswith("ufunc") else np.float32)


def test_formulas_hold_at_the_edges():
    def edges(x, y, i, j):
        ones = np.log1p, np.expm1, np.trunc, np.isfinite, np.signbit, flux.softplus, flux.gelu
        twos = np.arctan2, np.hypot, np.logaddexp, np.remainder, np.floor_divide, np.fmax
        return [f(x) for f in ones], [f(x, y) for f in twos], i // j, i % j, np.fmod(i, j)

    values = np.float32([-90, -2.5, -1e-9, 0, 1e-9, 0.75, 3, 80])
    whole = np.array([-7, -3, -1, 0, 1, 2, 3, 2**40 + 1])
    example = values[:, None], values, whole[:, None], whole
    exported = Exported(edges, *example, dynamic={0: None})
    with np.errstate(all="ignore"):
        exported.check(*example)
    np.testing.assert_allclose(exported(*example)[0][4], 1e-9, 1e-6)


@pytest.mark.slow
def test_views_and_writes_keep_their_meaning_with_channels_first():
    def model(x):
        y = flux.maxpool(x, 1)
        z = y.copy()
        z[:, 1:, ::2] += y[:, :-1, ::-1][:, :, ::2]
        z.reshape(len(z), -1)[:, 0] = 7
        z[:, [0, 0], 1] = y[:, :2, 0]
        parts = y[:, None, 1], y[..., [2, 0]], y.argmax(1), np.cumsum(y, 2), y.sum((0, 2))
        return z, parts, np.concatenate([y, x], -1), flux.softmax(y), y * x[0, 0, 0]

    Exported(model, normal(2, 4, 5, 3)).check(normal(13, 4, 5, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", [*loops.PROGRAMS, *map(loops.random_program, range(2))], ids=lambda f: f.__name__
)
def test_a_loop_and_its_gradient_at_other_lengths(program):
    w, h, xs = loops.operands(dtype=np.float32)

    def model(h, xs):
        return flux.withgradient(lambda h: program(flux.scan, w, h, xs), h)

    is_fixed = program.__name__ in ("looking_up", "filling")
    dynamic = {"h": {0: "batch"}, "xs": {0: None if is_fixed else "laps", 1: "batch"}}
    exported = Exported(model, h, xs, dynamic=dynamic)
    assert "Scan" in exported.operators
    exported.check(*loops.operands(7 if is_fixed else 13, 10, dtype=np.float32)[1:])


def test_a_loop_checks_its_indices():
    table = normal(4, 2)

    def model(rows):
        return flux.scan(lambda total, i: (total + flux.gather(table, i), None), table[0], rows)[0]

    exported = Exported(model, np.array([0, 1]))
    exported.check(np.arange(13) % 4)
    with pytest.raises(Exception, match="An index is out of range"):
        exported(np.array([0, -1, 2]))


def test_the_logarithm_of_a_small_sigmoid_is_finite():
    x = np.float32([-60, -20, -12, 0, 30])
    Exported(lambda x: np.log(flux.sigmoid(x)), x).check(x)

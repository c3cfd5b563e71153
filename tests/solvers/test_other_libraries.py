"""SciPy's hooks, and einops."""

import itertools

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.signal
import scipy.sparse.linalg
from numpy.testing import assert_allclose
from support import optional, run_python

import flux

rng = np.random.default_rng(0)


def check_transform(name, x, *args, **kwargs):
    """Being linear, it is its own derivative."""

    def f(x):
        return getattr(scipy.fft, name)(x, *args, **kwargs)

    for found in flux.jvp(f, x, x):
        assert_allclose(found, f(x), atol=1e-12 if x.dtype != np.float32 else 1e-5, strict=True)


@pytest.mark.parametrize("name", ["dct", "idct", "dst", "idst"])
def test_cosine_and_sine_transforms(name):
    x = rng.normal(size=(5, 2))
    norms = None, "ortho", "forward"
    for kind, norm, orthogonal in itertools.product(range(1, 5), norms, (None, True, False)):
        check_transform(name, x, kind, axis=0, norm=norm, orthogonalize=orthogonal)
    check_transform(name, x.astype(np.float32), n=4)
    check_transform(name + "n", x * 1j + 1, 3, s=(3, -1))


@pytest.mark.parametrize(
    "name",
    [
        "fft",
        "ifft",
        "rfft",
        "irfft",
        "hfft",
        "ihfft",
        "fft2",
        "ifftn",
        "rfftn",
        "irfft2",
        "hfft2",
        "hfftn",
        "ihfft2",
        "ihfftn",
    ],
)
def test_fourier_transforms(name):
    x = rng.normal(size=(2, 5, 4))
    check_transform(name, x)
    check_transform(name, x if name.startswith(("r", "ih")) else x + 1j * x**2, norm="forward")
    check_transform(
        name, x.astype(np.float32), (3, 6) if name[-1] in "2n" else 6, norm="ortho", workers=2
    )


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (scipy.linalg.expm, "scipy.linalg.expm .* Call flux.linalg.expm"),
        (scipy.linalg.sqrtm, "scipy.linalg.sqrtm .* Call flux.linalg.sqrtm"),
        (scipy.linalg.lu_factor, "Call flux.linalg.lu_factor"),
        (scipy.linalg.cho_factor, "Call flux.linalg.cho_factor"),
        (lambda a: scipy.linalg.cho_solve((np.eye(2), True), a), "Call flux.linalg.cho_solve"),
        (lambda a: scipy.linalg.lu_solve((a, [0, 1]), a), "Call flux.linalg.lu_solve"),
        (lambda a: scipy.linalg.solve_triangular(a, a), "Call flux.linalg.solve_triangular"),
        (scipy.linalg.inv, "Call np.linalg.inv"),
        (
            lambda a: scipy.sparse.linalg.spsolve(scipy.sparse.csr_array(np.eye(2)), a),
            "Call flux.solve",
        ),
        (scipy.signal.medfilt, "scipy.signal.medfilt .* SCIPY_ARRAY_API=1"),
    ],
)
def test_a_function_with_no_hook_names_its_replacement(f, message):
    with pytest.raises(flux.LostGradientError, match=message):
        flux.gradient(lambda a: np.sum(f(a)), np.eye(2))
    with pytest.raises(Exception, match=message):
        flux.vmap(f)(np.eye(2)[None])


@pytest.mark.usefixtures("loops_on_numpy")
def test_a_linear_operator_multiplies_and_is_solved():
    dense, b = rng.normal(size=(4, 4)), rng.normal(size=(4, 2))
    of = scipy.sparse.linalg.aslinearoperator

    def by_operator(k, b):
        shift = scipy.sparse.linalg.LinearOperator((4, 4), lambda x: k * np.roll(x, 1), dtype=float)
        operator = of(dense).T @ of(scipy.sparse.csr_array(dense)) + 2 * shift
        return np.sum(flux.solve(operator, b[:, 0]) @ flux.solve(operator, of(dense) @ b))

    def by_matrix(k, b):
        matrix = dense.T @ dense + 2 * k * np.roll(np.eye(4), 1, 0)
        return np.sum(np.linalg.solve(matrix, b[:, 0]) @ np.linalg.solve(matrix, dense @ b))

    for pair in zip(*(flux.gradient(f, 3.0, b) for f in (by_operator, by_matrix)), strict=True):
        assert_allclose(*pair)
    with pytest.raises(ValueError, match="dimension mismatch"):
        flux.solve(of(dense), np.ones(3))


def test_einops():
    einops = optional("einops")

    def f(x):
        y = einops.reduce(einops.rearrange(x, "b (h w) -> b w h", h=2), "b w h -> b w", "max")
        packed, _ = einops.pack([y, einops.repeat(y, "b w -> b w c", c=2)], "b *")
        return einops.einsum(
            packed, einops.rearrange([packed, packed], "n b k -> b k n"), "b k, b k n -> n"
        )

    x = rng.normal(size=(2, 6))
    assert flux.gradcheck(f, x)
    assert_allclose(flux.compile(f)(x), f(x))


HOOKED = """
x = np.array([0.3, 0.5, 0.9])
eye = scipy.sparse.eye_array(3)
for f in [scipy.fft.dct, scipy.special.erf, scipy.special.gammaln, lambda x: eye @ x, *more]:
    flux.gradcheck(f, x, order=2)
    np.testing.assert_allclose(flux.jvp(f, x, x)[0], f(x))
"""
WITH_THE_ARRAY_API = """
import scipy.integrate, scipy.stats
more = [scipy.special.logsumexp, scipy.special.softmax, scipy.special.log_softmax, scipy.fft.rfft]
more += [scipy.integrate.trapezoid, scipy.stats.zscore, scipy.stats.skew, scipy.stats.entropy]
more += [lambda x: scipy.special.xlogy(np.ones(3), x), scipy.special.digamma]
more += [lambda x: scipy.stats.entropy(x, x**2)]
"""


@pytest.mark.parametrize("is_flux_first", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_order_of_imports_makes_no_difference(is_flux_first):
    imports = ["import flux, numpy as np", "import scipy.fft, scipy.sparse, scipy.special"]
    run_python("-c", "\n".join([*imports[:: 1 if is_flux_first else -1], "more = []", HOOKED]))


@pytest.mark.slow
def test_with_the_array_api():
    imports = "import flux, numpy as np, scipy.fft, scipy.sparse, scipy.special"
    run_python("-c", imports + WITH_THE_ARRAY_API + HOOKED, SCIPY_ARRAY_API="1")

"""What the table of cases cannot show of ``np.linalg``, ``np.fft`` and ``scipy.special``."""

import numpy as np
import pytest
from numpy import linalg
from numpy.testing import assert_allclose, assert_array_equal
from support import optional, run_python
from support.directions import assert_directions_agree

import flux
from flux.errors import LostGradientError


def sample(*shape, dtype=float, seed=0):
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape))
    return real + 1j * imag if dtype is complex else real


def adjoint(a):
    return a.conj().mT


def polar(a, module=np):
    u, _, vh = module.linalg.svd(a, full_matrices=False)
    return u @ vh


def projector(columns):
    return columns @ adjoint(columns)


def svd_invariants(a):
    u, s, vh = linalg.svd(a)
    rank = s.shape[-1]
    extra = projector(u[..., rank:]), projector(adjoint(vh)[..., rank:])
    return s, u[..., :1] @ vh[..., :1, :], *extra


def eigh_invariants(a, triangle):
    w, v = linalg.eigh(a, triangle)
    return w, projector(v[..., :1])


def complete_qr(a):
    q, r = linalg.qr(a, "complete")
    return q[..., : a.shape[-1]], r, projector(q[..., a.shape[-1] :])


def lifted(a):
    return a + 6 * np.eye(a.shape[-1])


SQUARE = {
    "solve": lambda a: linalg.solve(a, a.mT[..., :2]),
    "inv": linalg.inv,
    "det": linalg.det,
    "slogdet": linalg.slogdet,
    "matrix_power": lambda a: linalg.matrix_power(a, -3),
    "cholesky": lambda a: (linalg.cholesky(lifted(a)), linalg.cholesky(lifted(a), upper=True)),
    "eigh": lambda a: (eigh_invariants(a, "L"), eigh_invariants(a, "U")),
    "eigvalsh": linalg.eigvalsh,
    "eig": linalg.eig,
    "eigvals": linalg.eigvals,
    "hermitian svd": lambda a: [
        linalg.svd(a, hermitian=True).S,
        linalg.svd(a, compute_uv=False, hermitian=True),
    ],
    "hermitian pinv": lambda a: linalg.pinv(a, hermitian=True),
}
ANY_SHAPE = {
    "qr": linalg.qr,
    "complete qr": complete_qr,
    "svd": svd_invariants,
    "svdvals": linalg.svdvals,
    "pinv": linalg.pinv,
    "lstsq": lambda a: linalg.lstsq(a[0], a[1, :, :2]),
}
GENERAL = [
    *(pytest.param(f, (2, 3, 3), id=name) for name, f in SQUARE.items()),
    *(
        pytest.param(f, shape, id=f"{name} {shape}")
        for name, f in ANY_SHAPE.items()
        for shape in [(2, 4, 2), (2, 2, 4)]
    ),
]


def flattened(result):
    if isinstance(result, tuple | list):
        return np.concatenate([flattened(part) for part in result])
    return np.ravel(result)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(("f", "shape"), GENERAL)
def test_any_stack_agrees_with_numpy_and_with_finite_differences(f, shape, dtype):
    a = sample(*shape, dtype=dtype)
    assert_allclose(flattened(flux.pullback(f, a)[0]), flattened(f(a)), rtol=1e-12, atol=1e-14)
    # A plane through the point keeps the second order cheap, and still moves every entry.
    plane = sample(*shape, 2, dtype=dtype, seed=1) / 8
    assert flux.gradcheck(lambda t: flattened(f(a + plane @ t)) ** 2, np.zeros(2), order=2)
    assert_directions_agree(f, a)


WITH_PYTORCH = {
    "solve": lambda m, z: m.linalg.solve(z, z.T[:, :2]),
    "inv": lambda m, z: m.linalg.inv(z),
    "det": lambda m, z: m.linalg.det(z),
    "slogdet": lambda m, z: m.linalg.slogdet(z)[0] * m.linalg.slogdet(z)[1],
    "cholesky": lambda m, z: m.linalg.cholesky(z @ adjoint(z)),
    "eigh": lambda m, z: projector(m.linalg.eigh(z + adjoint(z))[1][:, :1]),
    "eigvals": lambda m, z: m.linalg.eigvals(z),
    "svd": lambda m, z: polar(z, m),
    "qr": lambda m, z: m.linalg.qr(z[:2])[1],
    "pinv": lambda m, z: m.linalg.pinv(z[:2]),
    "norm": lambda m, z: m.linalg.norm(z, "nuc"),
    "fft": lambda m, z: m.fft.fft(z, 4) * m.fft.ifft(z, 4, norm="ortho"),
    "real fft": lambda m, z: m.fft.rfft(m.fft.irfft(z) ** 2),
    "hermitian fft": lambda m, z: m.fft.ihfft(m.fft.hfft(z, 5) ** 2),
}


def test_complex_gradients_equal_pytorchs():
    torch = optional("torch")
    z = sample(3, 3, dtype=complex)
    for name, f in WITH_PYTORCH.items():

        def loss(z, module=np, f=f):
            result = f(module, z) * (1 + 2j)
            return (result.real**2 + result.imag).sum()

        tensor = torch.tensor(z, requires_grad=True)
        (expected,) = torch.autograd.grad(loss(tensor, torch), tensor)
        (found,) = flux.gradient(loss, z)
        assert_allclose(found, expected.resolve_conj().numpy(), rtol=1e-10, err_msg=name)


@pytest.mark.parametrize("f", [linalg.eigh, linalg.eig, linalg.svd, linalg.qr, linalg.slogdet])
def test_results_keep_numpys_named_tuples(f, staged):
    a = sample(2, 2)
    assert type(staged(f)(a)) is type(flux.pullback(f, a)[0]) is type(f(a))


def test_a_real_matrix_has_eigenvalues_of_numpys_dtype(staged):
    for a in (np.array([[1.0, 2], [3, 4]]), np.array([[1.0, -2], [3, 4]])):
        assert staged(linalg.eigvals)(a).dtype == linalg.eigvals(a).dtype
        assert flux.gradcheck(linalg.eig, a, order=2)


def test_many_eigenvalues_keep_numpys_order_and_their_own_gradients():
    a, direction = sample(2, 200, 200)
    w, back = flux.pullback(linalg.eigvals, a)
    assert_array_equal(w, linalg.eigvals(a))
    moved = linalg.eigvals(a + 1e-8 * direction)
    slopes = (moved[abs(moved - w[:, None]).argmin(1)] - w) / 1e-8
    weights = sample(200, dtype=complex)
    assert_allclose(np.vdot(back(weights)[0], direction), np.vdot(weights, slopes).real, rtol=1e-4)


@pytest.mark.parametrize("f", [linalg.cholesky, linalg.eigvalsh, lambda a: linalg.eigh(a)[1]])
def test_the_triangle_that_is_not_read_has_no_gradient(f):
    (g,) = flux.gradient(lambda a: np.sum(f(a) ** 3), lifted(sample(3, 3)))
    assert_array_equal(g != 0, np.tri(3, dtype=bool))


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_singular_determinant_has_right_derivatives(rank, dtype):
    a = sample(3, rank, dtype=dtype) @ sample(rank, 3, dtype=dtype, seed=1)
    assert flux.gradcheck(linalg.det, a, order=3 if dtype is float else 2)


def test_cofactors_are_accurate_whatever_the_scale_of_each_row():
    a = np.array([[[1e-9, 2e-9], [2e9, 4e9]], [[1, 2], [3, 4]], [[0, 0], [3, 4]]])
    (g,) = flux.gradient(lambda a: np.sum(linalg.det(a)), a)
    assert_allclose(g, a[:, ::-1, ::-1] * [[1, -1], [-1, 1]], rtol=1e-13)


def test_a_singular_matrix_whose_logarithm_is_not_used_adds_nothing():
    def loss(a):
        sign, log = linalg.slogdet(a)
        return np.sum(np.where(sign == 0, 0, log))

    (g,) = flux.gradient(loss, np.array([np.ones((2, 2)), 2 * np.eye(2)]))
    assert_array_equal(g, [np.zeros((2, 2)), np.eye(2) / 2])


def of_eigh(f, a):
    w, v = linalg.eigh((a + adjoint(a)) / 2)
    return v * f(w)[..., None, :] @ adjoint(v)


def of_eig(f, a):
    w, v = linalg.eig(a + 0j)
    return v * f(w) @ linalg.inv(v)


def of_svd(f, a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return u @ np.diag(f(s)) @ vh


def leading_pair(a):
    w, v = linalg.eigh(a)
    order = np.argsort(w)[::-1]
    return projector(v[:, order][:, :2] / np.sqrt(w[order][:2]))


def leading_share(a):
    w, v = linalg.eigh(a)
    return projector(v[:, -1:]) * (w / w.sum())[-1] + np.sum(w**2)


def space_and_values(a):
    w, v = linalg.eigh(a)
    return projector(v[:, :2]) * np.sum(np.log(w))


TURN = linalg.qr(sample(4, 4)).Q
REPEATED = TURN * [1, 1, 3, 3] @ TURN.T
DEFICIENT = TURN * [0, 0, 1, 3] @ TURN.T
INVARIANT = {
    "eigenvalues": (lambda a: np.sum(linalg.eigh(a)[0] ** 3), REPEATED),
    "eigenspace": (lambda a: projector(linalg.eigh(a)[1][:, :2]), REPEATED),
    "general eigenvalues": (lambda a: np.sum(linalg.eigvals(a) ** 3).real, np.eye(3)),
    "singular space": (lambda a: projector(linalg.svd(a).U[:, :2]), REPEATED),
    "leading vector": (lambda a: projector(linalg.svd(a[:, :3]).U[:, :1]), DEFICIENT),
    "polar factor": (polar, np.eye(3, 2)),
    "nuclear norm": (lambda a: linalg.norm(a, "nuc"), np.eye(3)),
    "pinv": (linalg.pinv, np.eye(3, 2)),
    "leading pair": (leading_pair, DEFICIENT),
    "leading pair, over the total": (leading_share, DEFICIENT),
    "eigenspace and eigenvalues": (space_and_values, REPEATED),
    "flat function": (lambda a: of_eigh(lambda w: np.maximum(w, 0.5), a), DEFICIENT),
    "thresholding": (lambda a: of_svd(lambda s: np.maximum(s - 0.1, 0), a[:, :3]), DEFICIENT),
    "function of distinct values": (lambda a: of_eigh(np.log, a), np.diag([1.0, 2, 3])),
}


@pytest.mark.parametrize("name", INVARIANT)
def test_repeated_values_leave_an_invariant_loss_its_gradient(name):
    assert flux.gradcheck(*INVARIANT[name])
    assert_directions_agree(*INVARIANT[name])


MATRIX_FUNCTIONS = {
    "log": (lambda a: of_eigh(np.log, a), 2 * np.eye(2)),
    "log where it is zero": (lambda a: of_eigh(np.log, a), np.eye(2)),
    "float32": (lambda a: of_eigh(np.log, a), np.eye(2, dtype=np.float32)),
    "complex": (lambda a: of_eigh(np.sin, a), np.zeros((2, 2), complex)),
    "nearly equal": (lambda a: of_eigh(np.exp, a), np.diag([1, 1 + 1e-13])),
    "eig": (lambda a: of_eig(np.log, a), np.eye(2)),
    "svd": (lambda a: of_svd(np.log, a), np.eye(2, 3)),
    "one vanishing value": (lambda a: of_svd(np.sin, a.T), np.diag([1.0, 0, 0])[:2]),
    "two calls": (lambda a: (v := linalg.eigh(a)[1]) * linalg.eigvalsh(a) @ v.T, np.zeros((2, 2))),
    "checkpoint": (flux.checkpoint(lambda a: of_eigh(np.log, a)), np.eye(2)),
    "hook": (lambda a: of_eigh(lambda w: flux.hook(np.copy, np.log(w)), a), np.eye(2)),
    "vmap": (
        lambda a: flux.vmap(lambda a: of_eigh(np.log, a))(a[None] * [[[1]], [[2]]])[0],
        np.eye(2),
    ),
}


@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
def test_a_matrix_function_at_repeated_values_raises(name, staged):
    f, a = MATRIX_FUNCTIONS[name]
    with pytest.raises(LostGradientError, match="matrix function"):
        staged(lambda a: flux.gradient(lambda a: np.sum(f(a)).real, a))(a)
    with pytest.raises(LostGradientError, match="matrix function"):
        staged(lambda a: flux.jvp(f, a, a))(a)


def test_a_step_refuses_a_matrix_function_only_when_values_repeat(compiled):
    def loss(model, shift):
        return of_eigh(np.log, model["a"] + shift)[0, 1]

    model = {"a": np.eye(2)}
    opt = flux.setup(flux.Descent(1.0), model)
    flux.train_step(loss, model, (np.diag([0.0, 1]),), opt, compile=compiled)
    assert_allclose(model["a"][0, 1], -np.log(2) / 2)
    with pytest.raises(LostGradientError, match="matrix function"):
        flux.train_step(loss, model, (np.eye(2) - model["a"],), opt, compile=compiled)


def test_the_classic_style_refuses_a_matrix_function():
    with pytest.raises(LostGradientError, match="matrix function"), flux.debug_nans():
        flux.back(of_eigh(np.log, flux.param(np.eye(2)))[0, 1])


@pytest.mark.parametrize("values", [linalg.eigvalsh, linalg.eigvals, linalg.svdvals])
def test_second_derivatives_at_repeated_values_are_right_or_raise(values, staged):
    a = np.diag([1.0, 1, 3])
    for loss in (np.sum, lambda w: np.max(w) ** 2, lambda w: np.sum(w) ** 2):
        assert flux.gradcheck(lambda a, loss=loss: loss(values(a).real), a, order=2)
    for at in (a, a - np.eye(3)):
        with pytest.raises(LostGradientError, match="second derivative"):
            staged(lambda a: flux.hessian(lambda a: np.sum(values(a).real ** 2), a))(at)


@pytest.mark.parametrize("values", [linalg.eigvals, lambda a: linalg.eig(a)[0]])
def test_a_defective_matrix_raises(values, staged):
    with pytest.raises(LostGradientError, match="defective"):
        staged(lambda a: flux.gradient(lambda a: np.sum(values(a).real ** 2), a))(np.tri(2))


def test_tied_singular_values_share_the_spectral_norms_gradient():
    assert_allclose(flux.gradient(lambda a: linalg.norm(a, 2), np.eye(2))[0], np.eye(2) / 2)


def test_a_single_null_vector_differentiates():
    assert flux.gradcheck(lambda a: linalg.svd(a).Vh[-1], sample(2, 3), order=2)


def test_a_deficient_rank_is_held_still():
    def solutions(left, right, b):
        return linalg.pinv(left @ right, 1e-10), linalg.lstsq(left @ right, b, 1e-10)[:2]

    assert flux.gradcheck(solutions, sample(4, 2), sample(2, 3, seed=1), sample(4), order=2)


NO_DERIVATIVE = {
    "extra vectors of a full SVD": (lambda a: linalg.svd(a).U[:, -1], sample(4, 2)),
    "complete QR": (lambda a: linalg.qr(a, "complete").Q[:, -1], sample(4, 2)),
    "matrix function": (lambda a: (e := linalg.eigh(a))[1] * np.exp(e[0]) @ e[1].T, REPEATED),
    "values repeat": (lambda a: linalg.eigh(a)[1][:, 0], REPEATED),
    "vanish": (lambda a: linalg.svd(a, full_matrices=False).U[:, 1], np.eye(3, 2) * [1, 0]),
    "phase": (lambda a: linalg.eigh(a)[1].imag, sample(2, 2, dtype=complex)),
    "full rank": (lambda a: linalg.qr(a).R, sample(3, 1) * [1, 3]),
    "rcond": (lambda a: linalg.pinv(a, 0.5), REPEATED),
}


@pytest.mark.parametrize("reason", NO_DERIVATIVE)
def test_a_gradient_that_reaches_what_has_no_derivative_raises(reason):
    f, a = NO_DERIVATIVE[reason]
    value, back = flux.pullback(f, a)
    assert not back(np.zeros_like(value))[0].any()
    with pytest.raises(LostGradientError, match=reason):
        back(np.ones_like(value))
    with pytest.raises(LostGradientError, match=reason):
        flux.jvp(f, a, a)
    assert_array_equal(flux.jvp(lambda a: (f(a), 2 * a)[1], a, a)[1], 2 * a)


def test_a_plan_refuses_such_a_gradient_on_any_call(staged):
    slope = staged(lambda a: flux.gradient(lambda a: linalg.eigh(a)[1][1, 0], a)[0])
    assert_allclose(abs(slope(np.diag([1.0, 3]))), [[0, 0], [0.5, 0]])
    with pytest.raises(LostGradientError, match="not unique"):
        slope(np.eye(2))


@pytest.mark.parametrize("f", [linalg.cholesky, linalg.inv, lambda a: linalg.solve(a, [1, 2])])
def test_a_bad_matrix_raises_even_if_the_result_is_dropped(f, staged):
    with pytest.raises(linalg.LinAlgError):
        staged(lambda a: (f(a), a + 1)[1])(np.ones((2, 2)))


def test_a_step_that_meets_a_bad_matrix_changes_nothing(compiled):
    def loss(model, shift):
        return np.sum(linalg.cholesky(model["kernel"] + shift) ** 3)

    model, twin = ({"kernel": 2 * np.eye(2)} for _ in range(2))
    opt, twin_opt = (flux.setup(flux.Adam(0.1), m) for m in (model, twin))
    good, bad = (np.eye(2),), (-9 * np.eye(2),)
    flux.train_step(loss, model, good, opt, compile=compiled)
    with pytest.raises(linalg.LinAlgError, match="positive definite"):
        flux.train_step(loss, model, bad, opt, compile=compiled)
    flux.train_step(loss, model, good, opt, compile=compiled)
    for _ in range(2):
        flux.train_step(loss, twin, good, twin_opt, compile=compiled)
    assert_array_equal(model["kernel"], twin["kernel"])


MISTAKES = [
    linalg.inv,
    linalg.det,
    linalg.eigh,
    lambda a: linalg.svd(a[0]),
    lambda a: linalg.qr(a.astype(np.float16)),
    lambda a: linalg.solve(a[:, :2], a[0]),
    lambda a: linalg.lstsq(a, a[0]),
    lambda a: linalg.matrix_power(a[:, :2], 0.5),
    lambda a: linalg.eigvalsh(a[:, :2], "X"),
    lambda a: linalg.multi_dot([a, a, a]),
    lambda a: linalg.norm(a, 3),
    lambda a: linalg.norm(a[0], "fro"),
    lambda a: linalg.norm(a[None], 2),
    lambda a: np.fft.fft(a, 0),
    lambda a: np.fft.fft(a, norm="unit"),
    lambda a: np.fft.rfft(a * 1j),
    lambda a: np.fft.fftn(a, (2,), (0, 1)),
]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_what_numpy_raises(mistake, staged):
    with pytest.raises((TypeError, ValueError)) as expected:
        mistake(sample(2, 3))
    with pytest.raises(expected.type):
        staged(lambda a: flux.pullback(mistake, a)[0])(sample(2, 3))


def test_the_other_operand_may_be_a_list_or_of_another_dtype():
    a, b = [[2, 1], [0, 3]], [1, 2]
    assert flux.gradcheck(lambda b: (linalg.solve(a, b), linalg.lstsq(a, b)), sample(2))
    assert flux.gradcheck(lambda a: (linalg.solve(a, b), linalg.lstsq(a, b)), sample(2, 2))
    assert flux.gradcheck(lambda x: linalg.multi_dot([b, x, np.multiply(a, 1j)]), sample(2, 2))


def test_special_functions_keep_their_slopes_at_the_edges():
    special = optional("scipy.special")
    assert flux.gradient(special.i1, 0.0) == (0.5,)
    assert flux.gradient(lambda y: special.xlogy(0, y), 0.0) == (0,)
    assert_allclose(flux.gradient(special.expit, 50.0), np.exp(-50), rtol=1e-14)
    assert_allclose(flux.gradient(special.log_ndtr, -1e6), 1e6 + 1e-6, rtol=1e-14)
    assert flux.gradcheck(special.log_ndtr, np.array([-40.0, 40.0]), order=2)
    assert flux.gradcheck(special.gammaln, np.array([-2.5, 7.0]), order=4)


def test_special_functions_take_complex_numbers_and_refuse_what_they_cannot_do():
    special, z = optional("scipy.special"), sample(2, dtype=complex)
    for f in (special.erf, special.gamma, special.log_ndtr, lambda z: special.jv(1, z)):
        assert flux.gradcheck(f, z)
    with pytest.raises(LostGradientError, match="complex"):
        flux.gradcheck(special.digamma, z)
    with pytest.raises(LostGradientError, match="order"):
        flux.gradient(special.iv, 1.0, 2.0)


def test_scipy_is_not_imported_and_may_be_imported_later():
    optional("scipy.special")
    script = """
import sys, numpy as np, flux
flux.gradient(np.linalg.det, np.eye(2))
assert "scipy" not in sys.modules
from scipy.special import expit
assert flux.gradient(expit, 0.0) == (0.25,)
"""
    assert run_python("-c", script).returncode == 0


def test_vmap_maps_least_squares_over_tall_matrices():
    a, b = sample(2, 4, 2), sample(2, 4, seed=1)
    for found, *expected in zip(
        flux.vmap(linalg.lstsq)(a, b), *map(linalg.lstsq, a, b), strict=True
    ):
        assert_allclose(found, expected)

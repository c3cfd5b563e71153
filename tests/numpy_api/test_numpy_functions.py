"""Every ufunc, function, operator and method, against NumPy and against finite differences."""

import operator
from contextlib import nullcontext

import numpy as np
import pytest
from support import optional
from support.directions import assert_directions_agree
from support.numpy_cases import W, X, Y, Z
from support.numpy_cases.everyday import ARITHMETIC, PLAIN_METHODS
from support.tables.numpy_functions import (
    CASES,
    FUNCTION_CASES,
    METHOD_CASES,
    UFUNC_CASES,
    UNSUPPORTED,
    WIDENING,
)

import flux
from flux.core.box import Box
from flux.errors import LostGradientError
from flux.numpy_api.surface import NumpySurface
from flux.numpy_api.table import FUNCTIONS, UFUNC_CALLS
from flux.ops.elementwise import UFUNCS
from flux.tree.walking import walk


def leaves(result):
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in leaves(part)]
    return [np.asarray(result)]


def assert_same(found, expected, name):
    for a, b in zip(leaves(found), leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        tolerance = 16 * np.finfo(b.dtype).eps if b.dtype.kind in "fc" else 0
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance / 16, err_msg=name)


def squares(result):
    if isinstance(result, tuple | list):
        return sum(map(squares, result))
    return np.sum(np.real(result * np.conjugate(result)))


def test_every_function_has_a_case():
    assert FUNCTION_CASES.keys() == FUNCTIONS.keys()
    assert UFUNC_CASES.keys() >= UFUNC_CALLS.keys() - {np.matmul}


def test_every_method_has_a_case():
    public = {name for name in vars(NumpySurface) if not name.startswith("_")}
    protocol = {*dir(Box), "released"} - {*dir(np.ndarray)}  # for the other packages of flux
    assert public - protocol == METHOD_CASES.keys() | PLAIN_METHODS.keys()


def test_every_operator_that_works_in_place_has_a_case():
    reflected = {name[3:-2] for name in vars(NumpySurface) if name.startswith("__r")}
    assert {name for name in reflected if hasattr(operator, f"__i{name}__")} == ARITHMETIC.keys()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_a_tracked_value_equals_numpys(name, dtype):
    x, y = X.astype(dtype), Y.astype(dtype)
    assert_same(flux.pullback(CASES[name], x, y)[0], CASES[name](x, y), name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.usefixtures("native")
def test_recorded_values_equal_numpys(dtype):
    x, y = X.astype(dtype), Y.astype(dtype)
    found = flux.compile(lambda x, y: {name: f(x, y) for name, f in CASES.items()})(x, y)
    for name, f in CASES.items():
        assert_same(found[name], f(x, y), name)


@pytest.mark.parametrize("name", CASES)
def test_float32_is_kept_by_values_and_gradients(name):
    x, y = X.astype(np.float32), Y.astype(np.float32)
    values = leaves(flux.pullback(CASES[name], x, y)[0])
    assert any(value.dtype in (np.float64, np.complex128) for value in values) == (name in WIDENING)
    narrow = flux.gradient(lambda x, y: squares(CASES[name](x, y)), x, y)
    wide = flux.gradient(lambda x, y: squares(CASES[name](x, y)), X, Y)
    assert [g.dtype for g in narrow] == [np.float32] * 2
    np.testing.assert_allclose(narrow, wide, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_derivatives_equal_finite_differences_to_second_order(name):
    # Squaring makes even a linear function's rule run on tracked gradients.
    assert flux.gradcheck(lambda x, y: squares(CASES[name](x, y)), X, Y, order=2)
    assert flux.gradcheck(lambda x, y: (CASES[name](x, y), x), X, Y)


@pytest.mark.parametrize("name", CASES)
def test_forward_mode_agrees_with_the_backward_pass(name):
    assert_directions_agree(CASES[name], X, Y)


# Their shapes, dtypes or Python results depend on the numbers.
UNMAPPABLE = {"numpy.where", "numpy.bincount", "numpy.real_if_close", "iteration"}
UNMAPPABLE |= {"method nonzero", "method item"}


@pytest.mark.parametrize("name", CASES)
def test_vmap_gives_each_examples_value_and_gradient_or_says_that_it_cannot(name):
    def of_one(x, y):
        return flux.withgradient(lambda x, y: squares(CASES[name](x, y)), x, y)

    x, y = 0.9 * X + 0.013, 0.95 * Y + 0.021
    with pytest.raises(TypeError, match="vmap") if name in UNMAPPABLE else nullcontext():
        values, grads = flux.vmap(of_one)(np.stack([X, x]), np.stack([Y, y]))
    if name not in UNMAPPABLE:
        value, expected = of_one(x, y)
        np.testing.assert_allclose(values[1], value, rtol=1e-12)
        np.testing.assert_allclose(np.array(grads)[:, 1], expected, rtol=1e-10, atol=1e-11)


@pytest.mark.usefixtures("native")
def test_recorded_gradients_equal_eager_ones():
    def gradients(x, y):
        return {
            name: flux.gradient(lambda x, y, f=f: squares(f(x, y)), x, y)
            for name, f in CASES.items()
        }

    found = flux.compile(gradients)(X, Y)
    for name, expected in gradients(X, Y).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-12, atol=1e-13, err_msg=name)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.float16, np.float32])
@pytest.mark.parametrize(
    "ufunc",
    [u for u, row in UFUNCS.items() if "dd->d" in u.types and row.differentiable],
    ids=str,
)
def test_a_narrow_constant_costs_the_gradient_no_precision(ufunc, dtype):
    narrow = np.array([3, 17, 100]).astype(dtype)

    def slope(c):
        return flux.gradient(lambda x: np.sum(ufunc(x, c) + ufunc(c, x)), X)

    np.testing.assert_allclose(slope(narrow), slope(narrow.astype(float)), rtol=1e-13)


def test_powers_are_flat_where_they_are_constant():
    exponents = np.array([0, 1, 2], np.uint8)
    assert flux.gradient(lambda x: np.sum(x**exponents), np.zeros(3))[0].tolist() == [0, 1, 0]
    assert flux.gradient(lambda y: 0.0**y, 2.0) == (0,)


def test_ties_share_the_gradient():
    assert flux.gradient(np.max, np.array([1.0, 3, 3]))[0].tolist() == [0, 0.5, 0.5]
    assert flux.gradient(np.minimum, 2.0, 2.0) == (0.5, 0.5)


COMPLEX = {
    **{
        ufunc.__name__: lambda m, z, w, u=ufunc: getattr(m, u.__name__)(*(z, w)[: u.nin])
        for ufunc, row in UFUNCS.items()
        if row.differentiable and any(types.startswith("D") for types in ufunc.types)
    },
    "power": lambda m, z, w: z**w + z**3 + (-2.0 + 0j) ** w,
    "conjugate": lambda m, z, w: z.conj() * w,
    "sign": lambda m, z, w: np.sign(z) if m is np else m.sgn(z),
    "maximum": lambda m, z, w: m.maximum(z.real, w.imag),
    "minimum": lambda m, z, w: m.minimum(z.imag, w.real),
    "fmax": lambda m, z, w: m.fmax(z.real, w.imag),
    "fmin": lambda m, z, w: m.fmin(z.imag, w.real),
    "matmul": lambda m, z, w: z @ w.T,
    "scans": lambda m, z, w: z.cumprod(1) * w.cumsum(0),
    "sinc": lambda m, z, w: np.sinc(z) if m is np else m.sin(m.pi * z) / (m.pi * z),
    "angle": lambda m, z, w: m.angle(z) + m.var(w, correction=1) * m.cov(z * w)[0, 1],
    "reductions": lambda m, z, w: z.prod() + w.mean() + z.sum() + m.linalg.norm(z * w),
    "indexing": lambda m, z, w: z[[0, 0], 1:] * w[:, :2],
    "mixed": lambda m, z, w: z.real * w,
}


def complex_loss(name, module):
    def loss(z, w):
        result = COMPLEX[name](module, z, w) * (1 + 2j)
        return (result.real**2 + result.imag).sum()

    return loss


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_derivatives_equal_finite_differences(name):
    assert flux.gradcheck(complex_loss(name, np), Z, W, order=2)
    assert_directions_agree(lambda z, w: COMPLEX[name](np, z, w), Z, W)


def test_complex_gradients_equal_pytorchs():
    torch = optional("torch")
    for name in COMPLEX:
        inputs = [torch.tensor(a, requires_grad=True) for a in (Z, W)]
        loss = complex_loss(name, torch)(*inputs)
        expected = torch.autograd.grad(loss, inputs, materialize_grads=True)
        for a, b in zip(flux.gradient(complex_loss(name, np), Z, W), expected, strict=True):
            np.testing.assert_allclose(a, b.resolve_conj().numpy(), rtol=1e-11, err_msg=name)


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_what_has_no_derivative_is_named_with_the_fix(name):
    with pytest.raises(LostGradientError, match="custom_gradient") as error:
        flux.pullback(UNSUPPORTED[name], X)
    assert name in str(error.value)


@pytest.mark.usefixtures("native")
def test_what_has_no_derivative_runs_on_numpy_when_recorded():
    found = flux.compile(lambda x: {name: f(+x) for name, f in UNSUPPORTED.items()})(X)
    for name, f in UNSUPPORTED.items():
        assert_same(found[name], f(X), name)


MISTAKES = [
    (ValueError, lambda x: x + x.T),
    (ValueError, lambda x: x @ x),
    (ValueError, lambda x: x.reshape(4, -1)),
    (ValueError, lambda x: x.transpose(0, 0)),
    (ValueError, lambda x: x.sum(2)),
    (ValueError, lambda x: x[:0].max()),
    (ValueError, lambda x: x.squeeze(0)),
    (ValueError, lambda x: np.concatenate([x, x.T])),
    (ValueError, lambda x: np.stack([x, x[0]])),
    (ValueError, lambda x: np.split(x, 2, 1)),
    (ValueError, lambda x: np.broadcast_to(x, (3,))),
    (ValueError, lambda x: bool(x)),
    (TypeError, lambda x: x & x),
    (TypeError, lambda x: x + "a"),
    (TypeError, lambda x: np.add(x, 1, dtype=int)),
    (TypeError, lambda x: len(x.sum())),
]


@pytest.mark.parametrize(("error", "mistake"), MISTAKES)
def test_a_mistake_raises_as_in_numpy(error, mistake, staged):
    for run in (staged(mistake), staged(lambda x: flux.pullback(mistake, x))):
        with pytest.raises(error):
            run(X)


def test_dot_takes_a_stack_on_its_right_as_numpy_did_before_it_deprecated_that(staged):
    stack = np.stack([Y.T, X.T])
    assert_same(
        staged(lambda x: flux.pullback(np.dot, x, stack)[0])(X),
        np.tensordot(X, stack, (1, 1)),
        "dot",
    )
    assert flux.gradcheck(lambda *xs: flux.pullback(np.dot, *xs)[0] ** 2, X, stack, order=2)


@pytest.mark.parametrize("order", "CF")
def test_a_ravel_of_any_result_is_a_view_as_in_numpy_or_raises(order):
    def written(case, x, y):
        found = []
        for result in (leaf for _, leaf, _ in walk(case(x, y))):
            if getattr(result, "ndim", 0) and result.size and result.dtype.kind in "fc":
                try:
                    result.ravel()[...] = 7
                    found.append(bool(np.all(result == 7)))
                except ValueError as error:
                    found.append(None if "order in memory" in str(error) else "read-only")
        return found

    def agree(x, y):
        ours = written(case, x, y)
        numpys = written(case, X.copy(order), Y.copy(order))
        pairs = zip(ours, numpys, strict=True)
        assert all(a in (b, None) for a, b in pairs if b != "read-only"), function
        outcomes.extend(ours)

    outcomes = []
    for function, case in FUNCTION_CASES.items():  # noqa: B007
        flux.pullback(agree, X.copy(order), Y.copy(order))
    assert outcomes.count(None) <= {"C": 0.1, "F": 0.4}[order] * len(outcomes)

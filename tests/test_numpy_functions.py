"""Every ufunc, function, operator and method, against NumPy and against finite differences."""

import operator

import numpy as np
import pytest
from support import optional

import flux
from flux.errors import LostGradientError
from flux.ops.elementwise import UFUNCS
from flux.ops.functions import FUNCTIONS
from flux.ops.surface import NumpySurface

X = np.array([[0.31, 0.72, 0.58], [0.87, 0.16, 0.44]])
Y = np.array([[0.65, 0.27, 0.93], [0.38, 0.79, 0.21]])
Z, W = X - 1j * Y[::-1], -Y + 1j * X[::-1]


def whole(x):
    return (x * 7).astype(np.int32)


def ufunc_case(ufunc):
    if not any(types.startswith("d") for types in ufunc.types):
        return lambda x, y: ufunc(*(whole(x), whole(y))[: ufunc.nin])
    if ufunc is np.arccosh:
        return lambda x, y: ufunc(x + 1)
    if ufunc.nin == 2:
        return lambda x, y: (ufunc(x, y), ufunc(x[:, :1], y[0]), ufunc(x, 0.6), ufunc(0.6, y))
    has_no_negatives = ufunc in (np.sqrt, np.log, np.log2, np.log10)
    return lambda x, y: ufunc(x if has_no_negatives else x - 0.5)


def reduction_case(f):
    return lambda x, y: (f(x), f(x, 0), f(x, axis=-1, keepdims=True), f(x[0, 0]))


REDUCTIONS = "sum prod mean var std max amax min amin any all argmax argmin".split()  # noqa: SIM905

FUNCTION_CASES = {
    **{getattr(np, name): reduction_case(getattr(np, name)) for name in REDUCTIONS},
    np.linalg.norm: lambda x, y: [
        np.linalg.norm(x),
        np.linalg.norm(x, "fro", keepdims=True),
        *(np.linalg.norm(x - y, order, axis=1) for order in (1, 2, 3, np.inf, -np.inf)),
    ],
    np.dot: lambda x, y: (np.dot(x, y.T), np.dot(x[0], y[1]), np.dot(x, np.stack([y.T, x.T]))),
    np.outer: lambda x, y: np.outer(x, y[0]),
    np.where: lambda x, y: (np.where(x > y, x, y[0]), np.where(x > y, 0, y), np.where(x > y)),
    np.clip: lambda x, y: (np.clip(x, 0.3, 0.6), np.clip(x, None, y), np.clip(x, y, None)),
    np.real: lambda x, y: (np.real(x), np.real(x * (y + 2j))),
    np.imag: lambda x, y: (np.imag(x), np.imag(x * (y + 2j))),
    np.reshape: lambda x, y: (np.reshape(x, (3, -1)), np.reshape(x, (3, 2), order="F")),
    np.ravel: lambda x, y: (np.ravel(x.T), np.ravel(x, "F"), np.ravel(x[0, 0])),
    np.transpose: lambda x, y: (np.transpose(x), np.transpose(x[None], (-1, 0, 1))),
    np.swapaxes: lambda x, y: np.swapaxes(x[None], 0, -1),
    np.matrix_transpose: lambda x, y: np.matrix_transpose(x[None]),
    np.moveaxis: lambda x, y: (np.moveaxis(x[None], 0, -1), np.moveaxis(x[None], (0, 2), (1, 0))),
    np.expand_dims: lambda x, y: np.expand_dims(x, (0, -1)),
    np.squeeze: lambda x, y: (np.squeeze(x[None, :1]), np.squeeze(x[None, :1], 1)),
    np.atleast_1d: lambda x, y: (np.atleast_1d(x), np.atleast_1d(x[0, 0])),
    np.atleast_2d: lambda x, y: (np.atleast_2d(x), np.atleast_2d(x[0])),
    np.broadcast_to: lambda x, y: np.broadcast_to(x[:, None], (2, 2, 4, 3)),
    np.flip: lambda x, y: (np.flip(x), np.flip(x, -1)),
    np.take: lambda x, y: (np.take(x, [5, 0, 5]), np.take(x, -1, axis=1), np.take(x, [], 0)),
    np.take_along_axis: lambda x, y: np.take_along_axis(x, np.argsort(y, 1), 1),
    np.concatenate: lambda x, y: (np.concatenate([x, y[:1], x]), np.concatenate([x, y], None)),
    np.stack: lambda x, y: (np.stack([x, y], -1), np.stack([x[0, 0], y[1, 1]])),
    np.hstack: lambda x, y: (np.hstack([x, y]), np.hstack([x[0], y[0, 0]])),
    np.vstack: lambda x, y: np.vstack([x, y[0]]),
    np.column_stack: lambda x, y: np.column_stack([x, y[:, 0]]),
    np.array_split: lambda x, y: np.array_split(x, 2, axis=1) + np.array_split(y, [1, 5], -1),
    np.split: lambda x, y: np.split(x, 3, axis=1),
    np.copy: lambda x, y: np.copy(x),
    np.astype: lambda x, y: (np.astype(x, x.dtype), np.astype(x * 7, int)),
    np.full_like: lambda x, y: (np.full_like(x, 2), np.full_like(x, y[0], shape=(4, 3))),
    np.zeros_like: lambda x, y: (np.zeros_like(x), np.zeros_like(x, int, shape=2)),
    np.ones_like: lambda x, y: np.ones_like(x),
    np.empty_like: lambda x, y: np.empty_like(x).shape,
    np.shape: lambda x, y: np.shape(x),
    np.ndim: lambda x, y: np.ndim(x),
    np.size: lambda x, y: (np.size(x), np.size(x, 1)),
    np.iscomplexobj: lambda x, y: (np.iscomplexobj(x), np.iscomplexobj(x * 1j)),
    np.isrealobj: lambda x, y: (np.isrealobj(x), np.isrealobj(x * 1j)),
    np.result_type: lambda x, y: np.result_type(x, 1.0) == x.dtype,
}


def operator_case(name, prepare):
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")

    def case(x, y):
        x, y = prepare(x), prepare(y)
        return plain(x, y), plain(x, 2), plain(2, y), in_place(x.copy(), y[0])

    return case


ARITHMETIC = {
    **{
        name: operator_case(name, operator.pos)
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
    },
    **{name: operator_case(name, whole) for name in ("and", "or", "xor", "lshift", "rshift")},
    "matmul": lambda x, y: [
        *(x @ y.T, x @ y[0], x[:, 0] @ y, x[0] @ y[1], x[:, None] @ y.T, x[0] @ y.T[None]),
        *(x[None] @ np.stack([x.T, y.T]), Y.astype(x.dtype) @ x.T, x[:, :0] @ y[:0]),
        operator.imatmul(x.copy(), y.T @ y),
    ],
}

METHOD_CASES = {
    **{
        name: lambda x, y, name=name: getattr(x, name)(axis=1, keepdims=True)
        for name in REDUCTIONS
        if hasattr(np.ndarray, name)
    },
    "T": lambda x, y: x.T,
    "mT": lambda x, y: x[None].mT,
    "real": lambda x, y: (x * 2j + y).real,
    "imag": lambda x, y: (x * 2j + y).imag,
    "conj": lambda x, y: (x * 2j + y).conj(),
    "conjugate": lambda x, y: x.conjugate(),
    "itemsize": lambda x, y: x.itemsize == x.dtype.itemsize,
    "nbytes": lambda x, y: x.nbytes // x.itemsize,
    "reshape": lambda x, y: (x.reshape(3, 2), x.reshape((-1,)), x.reshape(6, order="F")),
    "transpose": lambda x, y: (x.transpose(), x.transpose(1, 0), x.transpose((0, 1))),
    "ravel": lambda x, y: x.ravel(),
    "flatten": lambda x, y: (x.flatten(), x.flatten("F")),
    "squeeze": lambda x, y: x[:1].squeeze(),
    "swapaxes": lambda x, y: x.swapaxes(0, 1),
    "take": lambda x, y: x.take([2, 2], axis=1),
    "dot": lambda x, y: x.dot(y.T),
    "clip": lambda x, y: (x.clip(0.3, 0.6), x.clip(max=y)),
    "copy": lambda x, y: (x.copy(), x.copy("F")),
    "astype": lambda x, y: x.astype(x.dtype, copy=False),
    "fill": lambda x, y: [z := x.copy(), z.fill(y[0, 0])][0],
    "round": lambda x, y: x.round(1),
    "nonzero": lambda x, y: x.nonzero(),
    "argsort": lambda x, y: x.argsort(),
    "argpartition": lambda x, y: x.argpartition(1),
    "searchsorted": lambda x, y: x[:, 0].searchsorted(0.5),
    "item": lambda x, y: whole(x).item(1),
}

OTHER_CASES = {
    "signs": lambda x, y: (-x, +x, abs(x - y), ~(x > y)),
    "comparisons": lambda x, y: (x < y, x <= x, x > 0.5, x >= y[0], x == x, x != y, 0.5 < x),  # noqa: SIM300
    "divmod": lambda x, y: (divmod(x, y), divmod(2, y)),
    "powers": lambda x, y: (x**0.5, x**-1, x**0, (x - y) ** 3, np.power(x, 2)),
    "iteration": lambda x, y: (*x, len(x), x[0, 0] in x, 7 in x),
    "reduce": lambda x, y: [f.reduce(x) for f in (np.add, np.multiply, np.maximum, np.minimum)],
    "out": lambda x, y: (np.multiply(x, y, out=x.copy()), np.sum(x, out=None)),
    "dtype": lambda x, y: (np.add(x, 1, dtype=x.dtype), np.less(x, y, dtype=bool)),
    "several axes": lambda x, y: [f(np.stack([x, y]), (2, 0)) for f in (np.prod, np.max, np.mean)],
    "ddof": lambda x, y: (np.var(x, ddof=1), np.std(x, 1, ddof=np.int64(1))),
    "empty": lambda x, y: (np.sum(x[:0], 0), np.prod(x[:0]), np.all(x[:0]), np.max(x[:0], 1)),
    "integers": lambda x, y: [f(whole(x)) * 1 for f in (np.sum, np.prod, np.max, np.any)],
    "like": lambda x, y: (np.array([[x[0, 0]], [y[0, 1]]], like=x), np.eye(2, dtype=int, like=x)),
}

CASES = {
    **{f"ufunc {ufunc.__name__}": ufunc_case(ufunc) for ufunc in UFUNCS},
    **{f"function {f.__name__}": case for f, case in FUNCTION_CASES.items()},
    **{f"operator {name}": case for name, case in ARITHMETIC.items()},
    **{f"method {name}": case for name, case in METHOD_CASES.items()},
    **OTHER_CASES,
}

# These have no derivative here.
PLAIN_METHODS = {
    "cumsum": lambda x: x.cumsum(1),
    "cumprod": lambda x: x.cumprod(),
    "repeat": lambda x: x.repeat(2, 0),
    "trace": lambda x: x.trace(),
    "diagonal": lambda x: x.diagonal(),
    "tolist": lambda x: x.tolist(),
    "tobytes": lambda x: list(x.tobytes()),
    "view": lambda x: x.view(np.int64),
    "sort": lambda x: [z := x.copy(), z.sort()][0],
    "choose": lambda x: np.choose([0, 1, 0], x),
    "compress": lambda x: x.compress([True, False], 0),
}

UNSUPPORTED = {
    **PLAIN_METHODS,
    "np.einsum": lambda x: np.einsum("ij->j", x),
    "np.linalg.det": lambda x: np.linalg.det(x[:, :2]),
    "np.fft.fft": np.fft.fft,
    "float_power": lambda x: np.float_power(x, 2),
    "add.accumulate": np.add.accumulate,
    "multiply.outer": lambda x: np.multiply.outer(x, x),
    "initial=": lambda x: np.max(x, initial=0.8),
    "where=": lambda x: np.sum(x, where=X > Y),
    "add.reduce": lambda x: np.add.reduce(x, initial=1),
    "casting=": lambda x: np.add(x, x, casting="no"),
    "mode=": lambda x: np.take(x, [7], mode="wrap"),
    "ord='nuc'": lambda x: np.linalg.norm(x, "nuc"),
    "order='A'": lambda x: x.reshape(-1, order="A"),
    "order='K'": lambda x: x.flatten("K"),
    "astype": lambda x: x.astype(np.float32, casting="same_kind"),
    "positional": lambda x: x.sum(0, None, None, True),
}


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


def test_every_method_has_a_case():
    public = {name for name in vars(NumpySurface) if not name.startswith("_")}
    assert public - {"put"} == METHOD_CASES.keys() | PLAIN_METHODS.keys()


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
    assert all(value.dtype not in (np.float64, np.complex128) for value in values)
    narrow = flux.gradient(lambda x, y: squares(CASES[name](x, y)), x, y)
    wide = flux.gradient(lambda x, y: squares(CASES[name](x, y)), X, Y)
    assert [g.dtype for g in narrow] == [np.float32] * 2
    np.testing.assert_allclose(narrow, wide, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_derivatives_equal_finite_differences_to_second_order(name):
    # Squaring makes even a linear function's rule run on tracked gradients.
    assert flux.gradcheck(lambda x, y: squares(CASES[name](x, y)), X, Y, order=2)
    assert flux.gradcheck(lambda x, y: (CASES[name](x, y), x), X, Y)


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
    "ufunc", [u for u, row in UFUNCS.items() if u.nin == 2 and row.differentiable], ids=str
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
    "matmul": lambda m, z, w: z @ w.T,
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

"""Forward mode. Each primitive's rule is checked beside its backward rule, in the tables' tests."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.directions import assert_directions_agree, noise
from support.memory import peak_bytes

import flux
from flux import gradient, jvp, vmap
from flux.core.primitive import Parametrised
from flux.ops.elementwise import Elementwise
from flux.tracker import jacobians

X = noise(np.empty((3, 4)))
V = noise(X, 1)


def assigned(x):
    y = np.zeros_like(x)
    y[1:] = x[:-1]
    y[0] += 1
    return y


@flux.custom_gradient
def cube(x):
    return x**3, lambda g: 3 * g * x**2


LAPS = {
    "arithmetic": lambda x: np.tanh(x @ x.T / 64) + x[::-1] / 2,
    "sigmoids": flux.sigmoid,
    "views of a softmax": lambda x: flux.softmax(x).T[::-1],
    "copies of a sigmoid": lambda x: flux.sigmoid(x) if x[0, 0] < 0 else x[::1].copy(),
    "roots": lambda x: np.sqrt(abs(x)),
    "assignment": assigned,
    "no rule of its own": lambda x: cube(np.cumprod(np.cos(x), 1)),
    "factorisations": lambda x: np.linalg.qr(x).Q,
    "a gradient": lambda x: gradient(lambda x: np.sum(np.sin(x)), x)[0],
    "checkpoints": flux.checkpoint(np.sin),
}


@pytest.mark.parametrize("name", LAPS)
def test_memory_does_not_grow_with_the_length_of_the_function(name):
    def peak(laps):
        def f(x):
            for _ in range(laps):
                x = LAPS[name](x)
            return x

        return peak_bytes(jvp, f, x, x)

    x = noise(np.empty((64, 64)))
    x[0, 0] = -1
    peak(1)
    assert peak(30) < peak(6) + 3 * x.nbytes


def by_forward(f):
    return lambda x: jvp(f, x, np.ones_like(x))[1]


def by_backward(f):
    return lambda x: gradient(lambda x: np.sum(f(x)), x)[0]


def mapped(f):
    return lambda x: vmap(f)(x[None])[0]


@pytest.mark.parametrize(
    "order", list(itertools.permutations([by_forward, by_forward, by_backward, mapped], 3))[::2]
)
def test_transforms_nest_in_any_order(order, staged):
    def f(x):
        y = x.copy()
        y[1:] = np.exp(2 * x[1:])
        y[0] = flux.checkpoint(np.exp)(x[0]) ** 2
        return y

    for transform in order:
        f = transform(f)
    assert_allclose(staged(f)(X), 2 ** (3 - order.count(mapped)) * np.exp(2 * X))


def test_nested_passes_keep_their_tangents_apart():
    def slope(f, x):
        return jvp(f, x, 1.0)[1]

    assert slope(lambda x: x * slope(lambda y: x + y, 1.0), 1.0) == 1
    assert slope(lambda x: x * gradient(lambda y: x * y, 1.0)[0], 3.0) == 6


def test_a_direction_may_be_mapped_or_differentiated(staged):
    def along(v):
        return jvp(lambda x: np.sin(x).max(1), X, v)[1]

    assert_allclose(staged(vmap(along))(np.stack([V, X])), [along(V), along(X)])
    assert flux.gradcheck(along, V, order=2)
    assert_allclose(jvp(flux.compile(np.sin), X, V)[1], np.cos(X) * V)


NETWORKS = {
    "convolutions": lambda: (
        flux.Conv((3,), 4, 6, flux.relu, stride=2),
        flux.MaxPool((2,)),
        flux.ConvTranspose((2,), 6, 2),
        flux.MeanPool((2,)),
    ),
    "sequences": lambda: (flux.LSTM(4, 4), flux.MultiHeadAttention(4, nheads=2), flux.GRU(4, 3)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network(name):
    model = flux.f64(flux.Chain(*NETWORKS[name]()))
    assert_directions_agree(lambda m, x: m(x), model, noise(np.empty((2, 9, 4))))


def test_large_arrays_take_native_kernels_and_keep_their_logits(native):
    def f(x):
        p = flux.softmax(900 * flux.gelu(x))
        return flux.crossentropy(p, np.arange(128)), p

    x = noise(np.empty((128, 128)))
    v = noise(x, 1)
    assert_allclose(jvp(f, x, v)[1][0], np.vdot(gradient(f, x)[0], v))


@pytest.mark.parametrize("op", ["add", "mul", "max", "mean"])
def test_a_scatter(op):
    assert_directions_agree(lambda x: flux.scatter(op, x, np.array([1, 0, 1]), 2), X)


def flipped(x):
    for _ in range(40):
        x = x[::-1].copy()
    return x


SPECIAL = {
    "softmax": (lambda x: flux.crossentropy(flux.softmax(x[None]).copy()[0], 0), [-900, 900]),
    "sigmoid": (lambda x: flux.binarycrossentropy(flux.sigmoid(x)[::-1], [0, 1]), [-900, 900]),
    "many moves": (lambda x: flux.binarycrossentropy(flipped(flux.sigmoid(x)), [0, 1]), [900, 1]),
    "labels": (lambda x: flux.logitcrossentropy(x[None], [1]), [-np.inf, 1, 2]),
    "squared root": (lambda x: np.sum(np.sqrt(x) ** 2 + (r := np.sqrt(x)) * r), [0, 4]),
    "branch not taken": (lambda x: np.sum(np.where(x > 0, np.sqrt(x), 0)), [0, 4]),
    "zero times infinity": (lambda x: np.sum(0 * np.sqrt(x) + np.sqrt(flux.relu(x - 1))), [0, 5]),
    "norm": (np.linalg.norm, [0, 0]),
    "ties": (lambda x: x.max() + np.maximum(*x) + x.prod(), [0, 0]),
    "eigenspace": (lambda x: np.sum(np.linalg.eigh(x * x[:, None])[1][0, :2] ** 2), [1, 2, 3]),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_a_special_derivative_is_the_same_in_both_directions(name, staged):
    f, x = SPECIAL[name][0], np.array(SPECIAL[name][1], float)
    columns = staged(vmap(lambda v: jvp(f, x, v)[1]))(np.eye(len(x)))
    directly = staged(lambda x: jvp(f, x, np.ones(len(x)))[1])(x)
    (expected,) = gradient(f, x)
    assert np.isfinite(expected).all()
    assert_allclose([*columns, directly], [*expected, expected.sum()], atol=1e-12)


def test_a_squared_norm_keeps_its_curvature_at_zero():
    def f(x):
        return np.linalg.norm(x) ** 2 + np.sum(abs(x * 1j) ** 2)

    zeros, v = np.zeros(4), V[0]
    assert_allclose(flux.hvp(f, zeros, v), 4 * v)
    assert_allclose(jvp(lambda x: jvp(f, x, v)[1], zeros, v)[1], 4 * v @ v)


def test_a_loss_refuses_a_softmax_too_many():
    with pytest.raises(ValueError, match="softmax of a softmax"):
        jvp(lambda x: flux.crossentropy(flux.softmax(flux.softmax(x)), [0, 1, 2]), X, V)


class Rotate(Parametrised):
    def value(self, x):
        return np.roll(x, 1, -1)

    def infer(self, x):
        return x.shape, x.dtype

    def vjp(self, i, g, out, args):
        return np.roll(g, -1, -1)


def test_a_users_primitive_needs_no_forward_rule(staged):
    assert_array_equal(staged(lambda x, v: jvp(Rotate(), x, v)[1])(X, V), np.roll(V, 1, -1))


def test_a_users_elementwise_primitive_need_not_be_holomorphic():
    def _turned(z):
        return 1j * np.conj(z)

    turned = Elementwise(_turned, None, lambda g, out, z: np.conj(1j * g), like=np.exp)
    assert_allclose(jvp(turned, X + 1j, V + 2j)[1], _turned(V + 2j))


def test_a_back_that_gives_no_tangent_matters_only_if_the_result_needs_it():
    foreign = flux.custom_gradient(lambda x: (2 * x, lambda g: 2 * np.asarray(g)))
    assert_allclose(jvp(lambda x: (foreign(x) > 0) * x, X, V)[1], (X > 0) * V)
    with pytest.raises(flux.LostGradientError):
        jvp(foreign, X, V)


def test_a_hessian_is_that_of_the_gradient_as_a_hook_has_changed_it():
    def f(x):
        return np.sum(flux.hook(np.negative, x) ** 2)

    assert_array_equal(flux.hessian(f, X[0]), -2 * np.eye(4))
    assert_array_equal(flux.hvp(f, X, V), -2 * V)


def test_tangents_have_the_structure_of_the_result_and_memory_of_their_own():
    def f(tree):
        x = tree["x"]
        return {"same": x, "again": x + 1, "still": 2 * tree["y"], "n": x.argmax(), "c": 1.5}

    tree, v = {"x": X.astype(np.float32), "y": 2.0}, {"x": V.astype(np.float32), "y": None}
    y, t = jvp(f, tree, v)
    assert (t["still"], t["n"], t["c"]) == (0, None, 0) and y["n"] == X.argmax()
    for found in t["same"], t["again"]:
        assert_array_equal(found, v["x"], strict=True)
    assert not any(
        np.shares_memory(*pair)
        for pair in itertools.combinations([v["x"], t["same"], t["again"]], 2)
    )


def test_a_frozen_layer_stays_still():
    model = flux.f64(flux.Chain(flux.Dense(4, 4, np.tanh), flux.Dense(4, 1)))
    flux.freeze(model[0])
    (slope,) = gradient(loss := lambda m: np.sum(m(X) ** 2), model)
    flat = flux.destructure(slope)[0]
    assert_allclose(jvp(loss, model, slope)[1], flat @ flat)
    assert flux.hvp(loss, model, slope)[0].weight is None


@pytest.mark.parametrize(
    ("v", "error", "complaint"),
    [
        ([V[0], 1.0], flux.ShapeError, r"direction has shape \(4,\) but the argument has \(3, 4\)"),
        ([V], ValueError, r"lacks direction\[1\]"),
    ],
)
def test_a_direction_must_be_shaped_like_the_argument(v, error, complaint):
    with pytest.raises(error, match=complaint):
        jvp(lambda xs: xs[0] * xs[1], [X, 2.0], v)


def test_an_array_that_outlives_the_pass_is_its_value():
    kept = []
    jvp(lambda x: kept.append(np.sin(x)), X, V)
    assert_array_equal(np.asarray(kept[0] + 1), np.sin(X) + 1)


@pytest.mark.parametrize(("rows", "columns"), [(2, 300), (300, 2), (300, 130), (5, 4)])
def test_a_jacobian_calls_its_function_once_and_takes_the_fewer_passes(rows, columns, monkeypatch):
    def f(x):
        calls.append(1)
        return np.sin(matrix @ x)

    def counted(linear, like):
        passes.append(like.size)
        return over_basis(linear, like)

    calls, passes, over_basis = [], [], jacobians._stacked_over_basis
    monkeypatch.setattr(jacobians, "_stacked_over_basis", counted)
    matrix, x = noise(np.empty((rows, columns))), noise(np.empty(columns))
    assert_allclose(flux.jacobian(f, x), np.cos(matrix @ x)[:, None] * matrix)
    assert (calls, passes) == ([1], [min(rows, columns)])

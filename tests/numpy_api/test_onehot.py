"""One-hot arrays act as dense boolean ones, and store only indices."""

import copy
import pickle

import numpy as np
import pytest
from support.memory import warm_peak_bytes

import flux
from flux import OneHotArray, onecold, onehot, onehotbatch
from flux.errors import ShapeError

LABELS = np.array([[2, 0, 3], [1, 1, 0]])
Y, DENSE = OneHotArray(LABELS, 4), np.eye(4, dtype=bool)[LABELS]
W = np.arange(12, dtype=np.float32).reshape(4, 3)


def test_onehot_is_true_at_the_values_position():
    np.testing.assert_array_equal(np.asarray(onehot("b", "abc")), [False, True, False], strict=True)
    assert onehot(np.array(20), [10, 20]).indices == 1
    assert onehot((0, 1), [(1, 0), (0, 1)]).indices == 1
    assert onehot("?", "abc", default="c").indices == 2


@pytest.mark.parametrize(
    ("values", "labels", "indices"),
    [
        (LABELS, range(4), LABELS),
        (LABELS.tolist(), range(4), LABELS),
        (LABELS.astype(">u2"), range(4), LABELS),
        (LABELS.astype(float), np.arange(4), LABELS),
        (LABELS + 1, range(1, 5), LABELS),
        ("abba", "ab", [0, 1, 1, 0]),
        (np.array(["dog", "cat"]), ["cat", "dog"], [1, 0]),
        ([1, "a", None], [None, "a", 1], [2, 1, 0]),
        ([(0, 1), (1, 0)], [(1, 0), (0, 1)], [1, 0]),
        ([True, False], [False, True], [1, 0]),
        ([], "ab", []),
    ],
)
def test_onehotbatch_adds_a_last_axis_and_onecold_undoes_it(values, labels, indices):
    y = onehotbatch(values, labels)
    assert (y.shape, y.dtype) == ((*np.shape(indices), len(labels)), bool)
    np.testing.assert_array_equal(y.indices, indices)
    for form in (y, np.asarray(y), y * 0.5):
        assert onecold(form, labels).tolist() == (
            values.tolist() if isinstance(values, np.ndarray) else list(values)
        )


def test_unknown_values_take_the_default():
    assert onehotbatch(np.array([1, 9, -1]), range(3), default=2).indices.tolist() == [1, 2, 2]


def test_the_indices_are_a_copy():
    labels = np.zeros(2, np.int32)
    y = onehotbatch(labels, range(2))
    labels[:] = 1
    assert y.indices.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "'z'", lambda: onehotbatch("abz", "ab")),
        (ValueError, "1.5", lambda: onehotbatch(np.array([1.5]), range(3))),
        (ValueError, "default 'z'", lambda: onehot("a", "ab", default="z")),
        (ValueError, "'a' is listed twice", lambda: onehot("a", "aba")),
        (TypeError, r"range\(10\)", lambda: onehotbatch([1], np.int64(10))),
        (TypeError, "onehotbatch", lambda: OneHotArray([0.5], 2)),
        (ShapeError, "3 labels for a last axis of 4", lambda: onecold(Y, "abc")),
        (ShapeError, "not a number", lambda: onecold(1.0)),
        (TypeError, "dense copy", lambda: Y.fill(True)),
        (TypeError, "dense copy", lambda: Y[0].fill(True)),
        (ValueError, "read-only", lambda: Y[..., 0].fill(True)),
        (ValueError, "read-only", lambda: Y.T.fill(True)),
        (ValueError, "inner dimension", lambda: Y @ W.T),
    ],
)
def test_a_bad_value_is_named(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("bad", [10, -1, 2**32])
def test_a_label_out_of_range_is_named(bad, staged):
    encode = staged(lambda labels: onehotbatch(labels, range(10)))
    assert encode(np.array([9, 0])).indices.tolist() == [9, 0]
    with pytest.raises(IndexError, match=f"Label {bad} "):
        encode(np.array([0, bad]))


def test_onecold_takes_the_first_maximum_and_refuses_nan(staged):
    decode = staged(onecold)
    assert decode(np.array([[1, 3, 3], [-np.inf, -np.inf, -1]])).tolist() == [1, 2]
    assert decode(np.array([0.1, 0.7, 0.2]), ["odd", "even", "odd"]) == "even"
    with pytest.raises(ValueError, match="NaN"):
        decode(np.array([[1, 3, 3], [0, np.nan, 1]]))


COMPACT = [
    *(lambda y: y[1], lambda y: y[1, 2], lambda y: y[::-1, 1:], lambda y: y[:, :, :]),
    *(lambda y: y[[1, 1]], lambda y: y[LABELS > 0], lambda y: y[None, :, 0], lambda y: y[:0]),
    *(lambda y: y[1, ...], lambda y: y[..., 1, :], lambda y: y[...], lambda y: next(iter(y))),
    *(lambda y: y.reshape(-1, 4), lambda y: np.reshape(y, (3, 2, 4)), lambda y: y.take([2], 1)),
    *(lambda y: np.concatenate([y, y[:1]]), lambda y: np.stack([y, y], -2)),
    *(lambda y: np.split(y, 2)[1], lambda y: y.copy(), copy.deepcopy, flux.detach),
]

EXPANDED = [
    *(lambda y: y[..., 1], lambda y: y[0, 0, 2], lambda y: y[:, :, 1:], lambda y: y[..., None]),
    *(lambda y: y.T, lambda y: y.reshape(6, 2, 2), lambda y: y.flatten(), lambda y: y.take([2], 2)),
    *(lambda y: y.sum(0), lambda y: y.mean(), lambda y: y.argmax(-1), lambda y: y.argmax(0)),
    *(lambda y: y * np.float32(2), lambda y: 1 - y, lambda y: ~y, lambda y: y == y[::-1]),
    *(lambda y: np.concatenate([y, y], -1), lambda y: np.concatenate([y, DENSE]), np.zeros_like),
    *(lambda y: y.astype(np.float32), lambda y: np.where(y, W.T, 0), lambda y: np.cumsum(y, -1)),
]

PRODUCTS = [
    *(lambda y, w: y @ w, lambda y, w: y[0] @ w[:, 0], lambda y, w: y[0, 0] @ w),
    *(lambda y, w: w.T @ y[0, 0], lambda y, w: w @ y[1], lambda y, w: w[0] @ y[1]),
    *(lambda y, w: np.dot(y, w), lambda y, w: y @ np.stack([w, w]), lambda y, w: y[0].T @ w[1:]),
    *(lambda y, w: w @ y, lambda y, w: w[:, 0] @ y[0, 0]),
]


def test_work_along_the_leading_axes_stays_compact(staged):
    for f, found in zip(COMPACT, staged(lambda y: [g(y) for g in COMPACT])(Y), strict=True):
        assert isinstance(found, OneHotArray)
        np.testing.assert_array_equal(np.asarray(found), f(DENSE), strict=True)


def test_anything_else_sees_the_dense_array(staged):
    for f, found in zip(EXPANDED, staged(lambda y: [g(y) for g in EXPANDED])(Y), strict=True):
        np.testing.assert_array_equal(found, f(DENSE), strict=True)


def test_products_and_their_gradients_equal_dense_ones(staged):
    def run(y, w):
        return [(f(y, w), *flux.gradient(lambda w, f=f: np.sum(f(y, w) ** 2), w)) for f in PRODUCTS]

    for found, expected in zip(staged(run)(Y, W), run(DENSE, W), strict=True):
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_array_equal(a, b, strict=True)


def test_it_prints_and_pickles_as_its_indices():
    assert repr(pickle.loads(pickle.dumps(Y[0]))) == "OneHotArray([2, 0, 3], 4)"


def test_a_product_and_a_dense_layer_gather(staged):
    y, layer = OneHotArray(np.arange(2000), 50_000), flux.Dense(50_000, 2)

    def run(layer, y):
        return flux.gradient(lambda m: np.sum(y[::-1] @ m.weight + m(y)), layer)

    assert y.nbytes == 4 * 2000
    assert warm_peak_bytes(staged(run), layer, y) < y.size / 20


@pytest.mark.parametrize(
    "loss",
    [flux.crossentropy, flux.logitcrossentropy, lambda z, y: flux.crossentropy(flux.softmax(z), y)],
)
def test_cross_entropy_never_expands_it(loss, staged, monkeypatch):
    def run(scores, y):
        return loss(scores, y), *flux.gradient(lambda scores: loss(scores, y), scores)

    scores = np.random.default_rng(0).dirichlet(np.ones(Y.shape[-1]), Y.shape[:-1])
    expected = run(scores, DENSE)
    monkeypatch.setattr(OneHotArray, "unwrapped", lambda y: pytest.fail("it was expanded"))
    for a, b in zip(staged(run)(scores, Y), expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-12)


def test_onecold_of_one_output_is_refused_as_it_would_always_be_zero(staged):
    with pytest.raises(flux.ShapeError, match=r"two or more classes.*\(2, 1\).*y > 0\.5"):
        staged(flux.onecold)(np.array([[0.1], [0.9]]))
    assert flux.onecold(flux.onehotbatch(["a", "a"], ["a"]), ["a"]).tolist() == ["a", "a"]

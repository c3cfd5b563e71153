"""lengths= on its way through a model: each sequence gets what it would get alone."""

import functools
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.exporting import Exported

import flux
from flux import LSTM, BatchNorm, Chain, Dense, GlobalMeanPool, Padded, Parallel

NAMES = {name: getattr(flux, name) for name in flux.__all__} | {"add": np.add}
LENGTHS = np.array([13, 6, 7, 8, 9, 12])
CLEAN = np.random.default_rng(0).normal(size=(6, 13, 4)).astype(np.float32)
REAL = np.arange(13) < LENGTHS[:, None]
X = np.where(REAL[..., None], CLEAN, 50)

MIDDLES = [
    "Bidirectional(GRU(None, 3))",
    "MultiHeadAttention(None, nheads=2)",
    "TransformerBlock(None, nheads=2)",
    "Conv((3,), None, 2)",
    "Conv((4,), None, 2, padding='same', dilation=2)",
    "Conv((3,), None, 2, stride=2, padding=(1, 2))",
    "Conv((3,), None, 2, stride=2, padding='same')",
    "DepthwiseConv((7,), None, 4, stride=5, padding='same')",
    "Conv((2,), None, 2, stride=4, padding='same')",
    "ConvTranspose((3,), None, 2, stride=2, padding=1, outpad=1)",
    "ConvTranspose((4,), None, 2, stride=2, padding='same')",
    "WeightNorm(Conv((3,), None, 2, stride=2))",
    "MaxPool(2)",
    "MaxPool(3, stride=2, padding='same')",
    "MeanPool((3,), padding=1)",
    "MeanPool(3, stride=2, padding='same', count_include_pad=False)",
    "InstanceNorm(None)",
    "GroupNorm(None, 2)",
    "BatchNorm(None)",
    "GlobalMaxPool(keepdims=True)",
    "Chain(lambda x: x[..., None], Conv((3, 2), None, 2, stride=2), GroupNorm(None, 1), "
    "lambda x: x.sum(2))",
    "SkipConnection(Chain(Dense(None, 2), Bidirectional(RNN(None, 2))), add)",
    "Parallel(add, MaxPool(2), Conv((2,), None, 4, stride=2))",
    "Parallel(add, identity, Chain(GlobalMeanPool(keepdims=True), Conv((1,), None, 4)))",
    "Maxout(lambda: Conv((3,), None, 2, stride=3), 2)",
    "Chain(PairwiseFusion(add, InstanceNorm(None), GroupNorm(None, 2)), lambda ys: ys[1])",
    "checkpoint(Chain(MaxPool(2), Dense(None, 2)))",
    "Chain(LSTM(None, 2, return_state=True), lambda ys: ys[0])",
]


def model_around(middle):
    head = "Parallel(add, GlobalMeanPool(), GlobalMaxPool()), BatchNorm(None), Dense(None, 2)"
    return flux.build(eval(f"Chain({middle}, {head})", NAMES), X, lengths=LENGTHS)


def alone(model, x=X, lengths=LENGTHS):
    return np.concatenate([model(row[None, :n]) for row, n in zip(x, lengths, strict=True)])


@pytest.mark.parametrize("middle", MIDDLES)
def test_values_and_gradients_are_those_of_each_sequence_alone(middle):
    model = flux.f64(model_around(middle))
    flux.testmode(model)
    ours, back = flux.pullback(lambda model: model(X, lengths=LENGTHS), model)
    theirs, back_alone = flux.pullback(alone, model)
    assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    for a, b in zip(flux.params(back(ours)), flux.params(back_alone(ours)), strict=True):
        assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def test_compiled_it_is_the_same_at_any_size(native):
    model = model_around("Chain(Conv((3,), None, 4, stride=2, padding='same'), GroupNorm(4, 2))")
    compiled = flux.compile(model)
    for rows in slice(None), slice(1, 5):
        x, lengths = X[rows, : LENGTHS[rows].max()], LENGTHS[rows]
        assert_allclose(compiled(x, lengths=lengths), alone(model, x, lengths), atol=1e-5)


@pytest.mark.slow
def test_exported_it_is_the_same_at_another_length():
    model = model_around("Chain(Conv((3,), None, 4, stride=2, padding='same'), GroupNorm(4, 2))")
    exported = Exported(model, X, dynamic={"x": [1]}, lengths=LENGTHS)
    exported.check(X[1:5, :10], lengths=LENGTHS[1:5])


@pytest.mark.parametrize("pool", [GlobalMeanPool(), flux.GlobalMaxPool()])
def test_a_pool_ignores_even_nan_and_gives_zeros_for_an_empty_sequence(pool):
    x = np.array([[[-1], [np.nan]], [[np.nan], [np.inf]]], np.float32)
    y, back = flux.pullback(lambda x: pool(x, lengths=[1, 0]), x)
    assert_array_equal(y, np.float32([[-1], [0]]), strict=True)
    assert_array_equal(back(np.ones_like(y))[0][..., 0], [[1, 0], [0, 0]])
    with pytest.raises(flux.ShapeError, match=r"Pool\(\) needs lengths from 0 to 2 .* got 3"):
        pool(x, lengths=[3, 1])


def test_a_batch_norm_learns_from_the_real_steps_only():
    ours, theirs = BatchNorm(4), BatchNorm(4)
    flux.trainmode([ours, theirs])
    assert_allclose(ours(X, lengths=LENGTHS)[REAL], theirs(X[REAL]), atol=1e-5)
    assert_allclose(ours.mean.value, theirs.mean.value, atol=1e-6)
    assert_allclose(ours.variance.value, theirs.variance.value, atol=1e-6)


def test_tokens_and_bags():
    tokens = np.random.default_rng(0).integers(9, size=(6, 13))
    for model in (
        Chain(flux.Embedding(9, 3), GlobalMeanPool()),
        Chain(flux.EmbeddingBag(9, 3), Dense(3, 2)),
    ):
        assert_allclose(model(tokens, lengths=LENGTHS), alone(model, tokens), atol=1e-6)


def test_one_sequence_has_one_length():
    model = Chain(Dense(4, 2), flux.Bidirectional(LSTM(2, 2)))
    assert_allclose(model(X[1], lengths=6)[:6], model(X[1, :6]), atol=1e-6)


class Last(flux.Layer):
    def __call__(self, x, lengths):
        return x[np.arange(len(x)), lengths - 1]


class Halved(flux.Layer):
    def __call__(self, x):
        return x[:, ::2]

    def output_lengths(self, lengths):
        return (lengths + 1) // 2


def test_layers_and_functions_of_ones_own_take_part():
    ends = CLEAN[np.arange(6), LENGTHS - 1]
    scaled = functools.partial(lambda x, lengths, by: by * x / lengths[:, None], by=2)
    assert_allclose(Chain(Last(), scaled)(X, lengths=LENGTHS), 2 * ends / LENGTHS[:, None])
    for reduce in lambda y: y[:, 0], lambda y: y.sum(1):
        model = Chain(LSTM(4, 2), reduce)
        assert_allclose(model(X, lengths=LENGTHS), alone(model), atol=1e-5)
    model = Chain(Halved(), GlobalMeanPool())
    assert_allclose(model(X, lengths=LENGTHS), alone(model), atol=1e-6)
    assert_array_equal(model.output_lengths(LENGTHS), [7, 3, 4, 4, 5, 6])


def test_several_inputs_have_lengths_of_their_own():
    pool, short = GlobalMeanPool(), np.minimum(LENGTHS, 2)
    pair = Chain(Parallel(np.subtract, pool), BatchNorm(4, eps=0))
    wanted = alone(pool) - alone(pool, X, short)
    assert_allclose(pair(X, X, lengths=(LENGTHS, short)), wanted, atol=1e-6)
    assert_allclose(pair(X, X[:, :2], lengths=(LENGTHS, None)), wanted, atol=1e-6)
    mixed = Parallel(np.add, pool, np.negative)
    assert_allclose(mixed(X, wanted, lengths=LENGTHS), alone(pool) - wanted, atol=1e-6)
    with pytest.raises(flux.ShapeError, match=r"at model\[0\] has 2 inputs, and cannot tell"):
        pair(X, X, lengths=LENGTHS)


class End(flux.Layer):
    def __call__(self, y):
        return y[:, -1]


class Deaf(flux.Layer):
    def __init__(self):
        self.pool = GlobalMeanPool()

    def __call__(self, x):
        return self.pool(x)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Chain(Dense(4, 2), Chain(relu))", "No layer of this Chain takes lengths="),
        ("SkipConnection(Dense(4, 4), add)", "No layer of this SkipConnection takes lengths="),
        (
            "Chain(Upsample(scale=2), Dense(4, 4), Chain(LSTM(4, 2)))",
            "at model[2] needs lengths, but Upsample('nearest', scale=2) has changed the time axis "
            "from 13 steps to 26",
        ),
        ("Chain(AdaptiveMeanPool(2))", "AdaptiveMeanPool(2) at model[0] cannot ignore padding"),
        ("Chain(LSTM(4, 2), lambda y: y[:, -1])", "<lambda> at model[1] takes no lengths="),
        ("Chain(LSTM(4, 2), lambda y: y[:, -1:])", "reads the padding"),
        ("Chain(LSTM(4, 2), lambda y: y.mean(1))", "reads the padding"),
        ("Chain(LSTM(4, 2), End())", "End() at model[1] takes no lengths="),
        ("Chain(LSTM(4, 2), Chain(lambda y: y[:, -1], Dense(2, 1)))", "at model[1][0] takes no"),
        ("Parallel(np.add, lambda y: y[:, -1], GlobalMaxPool())", "reads the padding"),
        (
            "Chain(Bidirectional(GRU(4, 1)), lambda y: np.stack([y[:, -1, 0], y[:, 0, 1]], 1))",
            "reads the padding",
        ),
        ("Chain(Deaf())", "at model[0] takes no lengths=, so its GlobalMeanPool() would read"),
    ],
)
def test_what_cannot_be_right_is_loud(source, message):
    with pytest.raises((flux.ShapeError, TypeError), match=re.escape(message)):
        eval(source, NAMES | {"Deaf": Deaf, "End": End, "np": np})(X, lengths=LENGTHS)


@pytest.mark.parametrize("pool", [lambda y: y[:, 0], lambda y: y.sum(1)])
def test_a_function_that_the_padding_leaves_alone_is_let_through(pool):
    model = Chain(flux.LSTM(4, 2), Chain(pool, Dense(2, 1)))
    alone = model(X[1:2, : LENGTHS[1]])
    np.testing.assert_allclose(model(X, lengths=LENGTHS)[1:2], alone, atol=1e-6)


def test_padded_goes_through_fit_evaluate_predict_and_summary(capsys):
    def trained(x):
        flux.seed(0)
        model = Chain(Dense(None, 3), lambda x, lengths=None: x, GlobalMeanPool(), Dense(None, 1))
        data, options = Padded(x, LENGTHS), {"batch_size": 2, "compile": False}
        history = flux.fit(model, data, y, flux.mse, validation=0.34, **options)
        flux.fit(model, data, y, flux.mse, validation=(data, y), **options)
        return model, history

    y = LENGTHS[:, None] / 7
    (model, history), (_, clean_history) = trained(X), trained(CLEAN)
    assert history == clean_history
    data = Padded(X, LENGTHS)
    assert_allclose(flux.predict(model, data, 4, compile=False), alone(model), atol=1e-5)
    found = flux.evaluate(model, data, y, flux.mse, compile=False)["loss"]
    assert found == pytest.approx(flux.mse(alone(model), y), rel=1e-4)
    flux.summary(model, data)
    assert re.search(r"GlobalMeanPool\(\) +\(6, 3\)", capsys.readouterr().out)

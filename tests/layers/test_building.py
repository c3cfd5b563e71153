"""Input sizes that are None, and flux.build."""

import copy
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import optional

import flux
from flux import BatchNorm, Chain, Dense, Dropout

NAMES = {name: getattr(flux, name) for name in flux.__all__} | {"np": np}
X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype(np.float32)

SOURCES = [
    "Dense(?, 2, relu, bias=False)",
    "Bilinear(?, 2)",
    "Bilinear((4, ?), 2)",
    "Scale(?)",
    "Scale(5, ?, act=relu)",
    "Conv((3,), ?, 6, relu, padding='same', groups=2)",
    "DepthwiseConv((3,), ?, 8)",
    "ConvTranspose((3,), ?, 2, outpad=1, stride=2)",
    "LayerNorm(?)",
    "RMSNorm(?)",
    "BatchNorm(?, relu)",
    "InstanceNorm(?)",
    "GroupNorm(?, 2)",
    "RNNCell(?, 2)",
    "LSTMCell(?, 2)",
    "GRUCell(?, 2)",
    "GRUv3Cell(?, 2)",
    "RNN(?, 2, relu)",
    "LSTM(?, 2, return_state=True)",
    "GRU(?, 2, recurrent_bias=True)",
    "GRUv3(?, 2)",
    "Recurrence(LSTMCell(?, 2))",
    "Bidirectional(GRU(?, 2), LSTM(?, 3))",
    "MultiHeadAttention(?, nheads=2)",
    "MultiHeadAttention(?, 6, 3, nheads=2)",
    "FeedForward(?, 8)",
    "TransformerBlock(?, nheads=2)",
    "WeightNorm(Dense(?, 2))",
    "WeightNorm(WeightNorm(GRUCell(?, 2), which='input_weight'), which='gain')",
    "SkipConnection(Dense(?, 4), add)",
]


def made(source, size):
    flux.seed(0)
    return eval(source.replace("?", str(size)), NAMES | {"add": np.add})


def assert_same_arrays(a, b):
    ours, theirs = [], []
    flux.fmap(ours.append, a), flux.fmap(theirs.append, b)
    for x, y in zip(ours, theirs, strict=True):
        assert_array_equal(x, y, strict=True)


@pytest.mark.parametrize("source", SOURCES)
def test_a_built_layer_is_the_one_that_its_size_would_have_made(source):
    layer = made(source, None)
    assert repr(layer) == source.replace("?", "None")
    layer = pickle.loads(pickle.dumps(copy.deepcopy(layer)))
    with pytest.raises(flux.ShapeError, match=r"flux\.build\(model, x\)"):
        layer(X)
    assert flux.build(layer, X) is layer
    sized = made(source, 4)
    for ours, theirs in zip(flux.modules(layer), flux.modules(sized), strict=True):
        assert type(ours) is type(theirs)
        assert vars(ours).keys() - {"_mode"} == vars(theirs).keys()
    assert repr(layer) == repr(sized)
    assert_same_arrays((layer, layer(X)), (sized, sized(X)))


def test_several_inputs_give_several_sizes():
    y = X[..., :3]
    assert flux.build(flux.Bilinear(None, 2), (X, y)).weight.shape == (4, 3, 2)
    assert flux.build(Chain(flux.Bilinear(None, 2)), X, y)[0].weight.shape == (4, 3, 2)
    assert flux.build(flux.LayerNorm(None, None), X).features == (5, 4)
    attention = flux.build(flux.MultiHeadAttention(None, nheads=2), X, key=y)
    assert repr(attention) == "MultiHeadAttention((4, 3, 3), nheads=2)"
    both = flux.build(flux.Bidirectional(flux.LSTM(None, 2)), X)
    assert len(flux.params(both)) == 6
    named = Chain(lambda batch: batch["b"], Dense(None, 1))
    assert flux.build(named, {"a": X, "b": y})[1].weight.shape == (3, 1)


def test_a_batch_may_be_a_list_or_a_frame_but_no_shape_or_list_of_batches():
    model = Chain(lambda x: x[:, :2], Dense(None, 1))
    assert flux.build(Dense(None, 1), [[1, 2, 3], [4, 5, 6]]).weight.shape == (3, 1)
    with pytest.raises(TypeError, match=r"\(None, 4\) is a shape"):
        flux.build(model, (None, 4))
    with pytest.raises(TypeError, match="may be batches"):
        flux.fit(model, [(X, X), (X, X)], None, flux.mse)
    assert flux.build(model, optional("pandas").DataFrame(X[0]))[1].weight.shape == (2, 1)


def test_none_for_the_bias_of_a_given_kernel_is_no_size():
    for kind in flux.Conv, flux.ConvTranspose:
        assert kind(flux.ones32(3, 4, 4), None)(X).shape[-1] == 4


class Gate(flux.Layer):
    @flux.infers("size")
    def __init__(self, size, hidden=3):
        self.weight = flux.glorot_uniform(size, hidden)
        self.rest = [BatchNorm(hidden), Dense(None, size)]

    def __call__(self, x):
        return x * self.rest[1](self.rest[0](x @ self.weight))


class Positions(flux.Layer):
    @flux.infers("shape", lambda x: x.shape[1:])
    def __init__(self, shape):
        self.table = flux.zeros32(*shape)

    def __call__(self, x):
        return x + self.table


class Doubled(Dense):
    def __init__(self, inputs):
        super().__init__(inputs, 2)
        self.factor = 2

    def __call__(self, x):
        return self.factor * super().__call__(x)


def test_a_layer_of_ones_own_takes_part():
    model = flux.build(Chain(Gate(None), Positions(None), Doubled(None)), X)
    shapes = [(4, 3), (3,), (3,), (3, 4), (4,), (5, 4), (4, 2), (2,)]
    assert [p.shape for p in flux.params(model)] == shapes
    assert_array_equal(model[2](X), 2 * (X @ model[2].weight))
    with pytest.raises(TypeError, match="has no argument 'width'"):
        flux.infers("width")(Doubled.__init__)


def test_a_tied_layer_is_built_once_and_a_given_bias_stays_tied():
    shared, bias = Dense(None, 4), flux.zeros32(4)
    model = Chain(shared, Dense(None, 4, bias=bias), Dense(None, 4, bias=bias), shared)
    for twin in flux.f64(model), model:
        assert len(flux.params(flux.build(twin, X))) == 5
        assert twin[0] is twin[3]
    assert model[1].bias is bias


def test_layers_behind_transforms_are_reached():
    class Mapped(flux.Layer):
        def __init__(self):
            self.each, self.step = Dense(None, 3), flux.GRUCell(None, 2)

        def __call__(self, x):
            x = flux.vmap(self.each)(x)
            first = self.step(x[0])[1]
            return flux.scan(lambda h, row: self.step(row, h), first, x)[1]

    wrapped = flux.compile(Chain(Dense(None, 6), Dense(None, 7))), flux.checkpoint(Dense(None, 8))
    model = flux.build(Chain(*wrapped, Mapped()), X)
    shapes = [p.shape for p in flux.params(model) if p.ndim == 2]
    assert shapes == [(4, 6), (6, 7), (7, 8), (8, 3), (3, 6), (2, 6)]


class TwoHeads(flux.Layer):
    def __init__(self):
        self.head, self.extra = Dense(None, 2), Dense(None, 1)

    def __call__(self, x):
        return self.head(x) + self.extra(x) if flux.is_training(self) else self.head(x)


def test_a_layer_that_acts_only_in_training_is_reached():
    model = flux.build(Chain(BatchNorm(4), TwoHeads()), X)
    assert model[1].extra.weight.shape == (4, 1)
    assert not model[0].mean.value.any()
    assert not flux.is_training(model[1])


def test_a_layer_that_is_never_reached_is_named_and_can_be_built_alone():
    model = TwoHeads()
    model.spare = Dense(None, 9)
    with pytest.raises(ValueError, match=r"never reaches Dense\(None, 9\) at model\.spare"):
        flux.build(model, X)
    assert repr(model.head) == "Dense(None, 2)"
    flux.build(model.spare, X)
    assert len(flux.params(flux.build(model, X))) == 6


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("Dense(ones32(7, 1))", "Dense(7, 1) at model[2] needs inputs of shape (..., 7)"),
        ("GroupNorm(None, 2)", "got 3 channels and 2 groups"),
        ("LayerNorm(None, None, None, None)", "at model[2] needs inputs with at least 4 axes"),
        ("Chain(lambda x: (x, x), Dense(None, 1))", "at model[2][1] needs one array but got a tu"),
    ],
)
def test_a_failure_leaves_the_model_and_the_stream_as_they_were(last, message):
    model = made(f"Chain(Dense(None, 3), BatchNorm(None), {last})", None)
    before = repr(model)
    with pytest.raises(ValueError, match=re.escape(message)):
        flux.build(model, X)
    assert repr(model) == before
    assert_same_arrays(flux.build(model[0], X), made("Dense(4, 3)", None))


def test_building_moves_no_statistics_and_draws_only_the_weights():
    def model(size):
        flux.seed(0)
        noise = lambda x: x + flux.randn32(*x.shape)  # noqa: E731
        layers = Dense(size, 4), Dropout(0.5), Dropout(0.5, rng=1), noise, BatchNorm(size)
        flux.trainmode(chain := Chain(*layers, Dense(size, 2)))
        return chain

    built = flux.build(model(None), X)
    assert not built[4].mean.value.any()
    outputs = built(X)
    assert_array_equal(outputs, model(4)(X))


def test_dtype_freezing_and_mode_given_before_building_hold():
    source = (
        "Chain(WeightNorm(Dense(?, 4)), BatchNorm(?), LSTM(?, 4), TransformerBlock(?, nheads=2))"
    )
    model = flux.f16(made(source, None))
    flux.freeze(model[3])
    flux.trainmode(model[3])
    flux.build(model, X)
    dtypes = [[p.dtype for p in flux.params(layer)] for layer in model]
    assert dtypes == [[np.float16] * 3, [np.float32] * 2, [np.float16] * 3, []]
    assert model[3].attention.query.weight.dtype == np.float16
    assert flux.is_training(model[3].dropout)
    assert not flux.is_training(model[1])


@pytest.mark.parametrize(
    "use",
    [
        "model(X)",
        "flux.compile(model)(X)",
        "flux.params(model)",
        "flux.setup(flux.Adam(), model)",
        "flux.gradient(lambda m: m(X).sum(), model)",
        "flux.jvp(lambda m: m(X), model, model)",
        "flux.destructure(model)",
        "flux.save(folder / 'new.h5', model)",
        "flux.load(folder / 'old.h5', model)",
        "flux.state(model)",
        "flux.loadmodel(model, flux.state(built))",
        "flux.loadmodel(built, model)",
        "flux.summary(model)",
        "flux.summary(model, X.shape)",
        "flux.outputsize(model, X.shape)",
        "flux.predict(model, X)",
        "flux.evaluate(model, X, X, flux.mse)",
        "flux.train(lambda m, x: m(x).sum(), model, [X], flux.Adam())",
        "flux.lora(model, 2)",
        "model[1].weight",
    ],
)
def test_any_other_use_names_build(use, tmp_path):
    model, built = Chain(Dense(4, 4), Dense(None, 4)), Chain(Dense(4, 4), Dense(4, 4))
    flux.save(tmp_path / "old.h5", built)
    with pytest.raises((flux.ShapeError, AttributeError), match=r"Dense\(None, 4\) .*flux\.build"):
        eval(use, globals() | {"model": model, "built": built, "folder": tmp_path})


@pytest.mark.parametrize("as_loader", [False, True])
def test_fit_builds_and_trains_as_with_the_sizes_given(as_loader):
    def trained(size):
        model = made("Chain(Dense(?, 4), BatchNorm(?), Dropout(0.5), Dense(?, 4))", size)
        data = (flux.DataLoader((X, X), 2, shuffle=True, rng=3), None) if as_loader else (X, X)
        flux.fit(model, *data, flux.mse, epochs=2, compile=False)
        return model

    assert_same_arrays(trained(None), trained(4))


@pytest.mark.parametrize(
    "source",
    [
        "Dense(?, 3, 'relu')",
        "Conv(3, ?, 8)",
        "Conv((3, 3), ?, 8, padding='sam')",
        "ConvTranspose((3, 3), ?, 8, stride=0)",
        "BatchNorm(?, momentum=9)",
        "LayerNorm(?, relu)",
        "LSTM(?, -1)",
        "Bilinear(?, 2, 'relu')",
        "TransformerBlock(?, nheads=0)",
    ],
)
def test_a_bad_argument_is_refused_at_once_as_with_a_size(source):
    names, messages = {name: getattr(flux, name) for name in flux.__all__}, []
    for size in "None", "8":
        with pytest.raises((TypeError, ValueError)) as error:
            eval(source.replace("?", size), names)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_checking_the_arguments_calls_no_function_of_the_users():
    calls = []
    Dense(None, 3, calls.append, True, calls.append)
    flux.DepthwiseConv((3,), None, 6, init=calls.append)
    flux.TransformerBlock(None, nheads=1, norm=calls.append)
    assert calls == []
    with pytest.raises(TypeError, match=re.escape("but got (None, 'relu')")):
        Dense(None, "relu")


def test_fit_does_not_take_the_size_of_a_batch_for_that_of_the_features():
    x, model = flux.randn32(8), Dense(None, 1)
    with pytest.raises(flux.ShapeError, match=re.escape("Pass x[:, None]")):
        flux.fit(model, x, x[:, None], flux.mse, compile=False)
    flux.fit(Chain(lambda x: x[:, None], model), x, x[:, None], flux.mse, compile=False)
    assert model.weight.shape == (1, 1)

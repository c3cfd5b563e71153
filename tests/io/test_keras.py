"""Models that Keras 3 saves give Keras's outputs, or say how they differ."""

import shutil
import zipfile
from functools import partial

import h5py
import numpy as np
import pytest
from support import optional

import flux
from flux import BatchNorm, Chain, Conv, Dense, LayerNorm, Parallel, relu

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
FILES = ["model.keras", "model.weights.h5"]


@pytest.fixture(scope="module")
def keras():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "torch")
        return optional("keras")


@pytest.fixture
def saved(keras, tmp_path):
    """Saves the model of a function or a list of layers, and returns an input and its output."""

    def save(shape, body):
        keras.utils.clear_session()
        rng = np.random.default_rng(0)
        body = body(keras.layers)
        if isinstance(body, list):
            model = keras.Sequential([keras.Input(shape), *body])
        else:
            model = keras.Model(x := keras.Input(shape), body(x))
        for variable in model.weights:
            if variable.dtype == "float32":
                low = 0.5 if "variance" in variable.path else -0.5
                variable.assign(rng.uniform(low, low + 1, variable.shape))
        model.compile("adam", "mse", metrics=["mae"])
        model.optimizer.build(model.trainable_variables)
        model.save(tmp_path / FILES[0])
        model.save_weights(tmp_path / FILES[1])
        save.model = model
        x = rng.uniform(0, 3, (3, *shape)).astype(np.float32)
        return x, model(x, training=False).detach().numpy()

    return save


def last(y):
    return y[:, -1]


def both_ends(y):
    half = y.shape[-1] // 2
    return np.concatenate([y[:, -1, :half], y[:, 0, half:]], axis=-1)


def norm(channels, act=flux.identity, **options):
    return BatchNorm(channels, act, eps=1e-3, **options)


class Encoder(flux.Layer):
    def __init__(self):
        self.attention = flux.MultiHeadAttention(4, (6, 10), 4, nheads=2, bias=True)
        self.first = LayerNorm(4, eps=1e-3)
        self.mlp = Chain(Dense(4, 4, flux.gelu_erf), Dense(4, 4))
        self.second = LayerNorm(4, eps=1e-3)

    def __call__(self, x):
        x = self.first(x + self.attention(x))
        return self.second(x + self.mlp(x))


def encoder(k):
    def call(x):
        x = k.LayerNormalization()(x + k.MultiHeadAttention(2, 3, value_dim=5)(x, x))
        return k.LayerNormalization()(x + k.Dense(4)(k.Dense(4, "gelu")(x)))

    return call


def encoder_class(k):
    class Block(k.Layer):
        def build(self, _):  # in an order that is neither that of the calls nor of the alphabet
            self.second, self.first = k.LayerNormalization(), k.LayerNormalization()
            self.heads = k.MultiHeadAttention(2, 3, value_dim=5)
            self.fc1, self.fc2 = k.Dense(4, "gelu"), k.Dense(4)

        def call(self, x):
            x = self.first(x + self.heads(x, x))
            return self.second(x + self.fc2(self.fc1(x)))

    return [Block(), Block(), k.Dense(4)]


def residual(k):
    def call(x):
        shortcut = k.BatchNormalization()(k.Conv2D(4, 1)(x))
        x = k.ReLU()(k.BatchNormalization()(k.Conv2D(4, 3)(k.ZeroPadding2D()(x))))
        return k.BatchNormalization()(k.Conv2D(4, 3, padding="same")(x)) + shortcut

    return call


def flux_residual():
    main = Conv((3, 3), 2, 4, padding=1), norm(4, relu), Conv((3, 3), 4, 4, padding=1), norm(4)
    return Parallel(np.add, Chain(*main), Chain(Conv((1, 1), 2, 4), norm(4)))


def separable_block(k):
    def call(x):
        shortcut = k.Conv2D(4, 1)(x)
        return k.ReLU()(k.SeparableConv2D(4, 3, padding="same")(x) + shortcut)

    return call


def flux_separable():
    return Chain(flux.DepthwiseConv((3, 3), 2, 2, padding="same", bias=False), Conv((1, 1), 2, 4))


def skipping(k):
    return lambda x: k.ReLU()(k.Dense(4)(x) + x)


CASES = {
    "a separable convolution beside a plain one of its size": (
        (5, 5, 2),
        separable_block,
        lambda: Chain(Parallel(np.add, Conv((1, 1), 2, 4), flux_separable()), relu),
    ),
    "preparation": (
        (4, 4, 3),
        lambda k: [
            k.RandomFlip(),
            k.Rescaling(1 / 127.5, -1),
            k.Activation("tanh"),
            k.Normalization(mean=[1, 2, 3], variance=[1, 4, 9]),
            k.Conv2D(2, 1),
            k.UpSampling2D(interpolation="bilinear"),
            k.Permute((3, 1, 2)),
        ],
        lambda: Chain(
            lambda x: np.tanh(x / 127.5 - 1),
            flux.Standardise([1, 2, 3], [1, 2, 3]),
            Conv((1, 1), 3, 2),
            flux.Upsample("bilinear", scale=2, align_corners=False),
            lambda x: np.moveaxis(x, -1, 1),
        ),
    ),
    "a dozen dense layers of one size": (
        (4,),
        lambda k: [*(k.Dense(4, "tanh") for _ in range(12)), k.Dropout(0.5), k.Softmax()],
        lambda: Chain(*(Dense(4, 4, np.tanh) for _ in range(12)), flux.softmax),
    ),
    "statistics": (
        (4,),
        lambda k: [k.Normalization(), k.Dense(3)],
        lambda: Chain(flux.Standardise(), Dense(4, 3)),
    ),
    "no bias": ((4,), lambda k: [k.Dense(3, use_bias=False)], lambda: Dense(4, 3, bias=np.ones(3))),
    "convolutions and norms": (
        (12, 12, 2),
        lambda k: [
            k.Conv2D(4, 3, strides=2, padding="same"),
            k.BatchNormalization(),
            k.LeakyReLU(),
            k.Conv2D(4, (2, 3), padding="same", dilation_rate=2, groups=2, activation="relu"),
            k.MaxPooling2D(),
            k.GroupNormalization(2),
            k.AveragePooling2D(2, 1, "same"),
            k.BatchNormalization(scale=False, center=False),
            k.Flatten(),
            k.Dense(3),
        ],
        lambda: Chain(
            Conv((3, 3), 2, 4, stride=2, padding="same"),
            norm(4, partial(flux.leakyrelu, a=0.3)),
            Conv((2, 3), 4, 4, padding="same", dilation=2, groups=2, flip=True),
            flux.MaxPool((2, 2)),
            relu,
            flux.GroupNorm(4, 2, eps=1e-3),
            flux.MeanPool(2, stride=1, padding="same", count_include_pad=False),
            norm(4),
            flux.flatten,
            Dense(36, 3),
        ),
    ),
    "other convolutions": (
        (7, 2),
        lambda k: [
            k.Conv1D(2, 3, padding="causal"),
            k.DepthwiseConv1D(2, depth_multiplier=3),
            k.SeparableConv1D(2, 3, strides=2, depth_multiplier=2, activation="silu"),
            k.Conv1DTranspose(2, 3, 2, "same"),
            k.Conv1DTranspose(3, 2, 3),
            k.GlobalAveragePooling1D(),
        ],
        lambda: Chain(
            Conv((3,), 2, 2, padding=((2, 0),)),
            flux.DepthwiseConv((2,), 2, 6),
            flux.DepthwiseConv((3,), 6, 12, stride=2, bias=False),
            Conv((1,), 12, 2, flux.swish),
            flux.ConvTranspose((3,), 2, 2, stride=2, padding="same"),
            flux.ConvTranspose((2,), 2, 3, stride=3, outpad=1),
            flux.GlobalMeanPool(),
        ),
    ),
    "recurrent": (
        (5, 3),
        lambda k: [
            k.LSTM(3, return_sequences=True),
            k.GRU(3, return_sequences=True),
            k.GRU(3, return_sequences=True, reset_after=False),
            k.TimeDistributed(k.Dense(3)),
            k.SimpleRNN(3, "relu", return_sequences=True),
            k.RNN(k.LSTMCell(3)),
        ],
        lambda: Chain(
            flux.LSTM(3, 3),
            flux.GRU(3, 3, recurrent_bias=True),
            flux.GRUv3(3, 3),
            Dense(3, 3),
            flux.RNN(3, 3, relu),
            flux.Recurrence(flux.LSTMCell(3, 3)),
            last,
        ),
    ),
    "bidirectional": (
        (5,),
        lambda k: [
            k.Embedding(3, 4),
            k.Bidirectional(k.GRU(2, return_sequences=True)),
            k.Bidirectional(k.GRU(2, return_sequences=True)),
            k.Bidirectional(k.LSTM(2)),
        ],
        lambda: Chain(
            lambda x: x.astype(int),
            flux.Embedding(3, 4),
            *(flux.Bidirectional(flux.GRU(4, 2, recurrent_bias=True)) for _ in range(2)),
            flux.Bidirectional(flux.LSTM(4, 2)),
            both_ends,
        ),
    ),
    "attention": ((5, 4), encoder, Encoder),
    "a layer of the user's": (
        (5, 4),
        encoder_class,
        lambda: Chain(Encoder(), Encoder(), Dense(4, 4)),
    ),
    "names before order": (
        (4,),
        lambda k: [k.Dense(4, name="inner"), k.Dense(4), k.Dense(4, name="outer")],
        lambda: Backwards(),
    ),
    "bare arrays": ((4,), lambda k: [k.Dense(3), k.PReLU()], lambda: Chain(Dense(4, 3), PReLU())),
}


class Backwards(flux.Layer):
    def __init__(self):
        self.outer, self.middle, self.inner = (Dense(4, 4) for _ in range(3))

    def __call__(self, x):
        return self.outer(self.middle(self.inner(x)))


class PReLU(flux.Layer):
    def __init__(self):
        self.slope = flux.zeros32(3)

    def __call__(self, x):
        return flux.leakyrelu(x, self.slope)


def assert_gives(model, x, y):
    np.testing.assert_allclose(flux.predict(model, x, compile=False), y, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_outputs_are_those_of_keras(case, saved, tmp_path):
    shape, theirs, ours = CASES[case]
    x, y = saved(shape, theirs)
    for name in FILES:
        assert_gives(flux.load(tmp_path / name, ours(), layout="keras"), x, y)


def test_branches_are_told_apart_by_the_graph_or_else_not_guessed(saved, tmp_path):
    x, y = saved((5, 5, 2), residual)
    assert_gives(flux.load(tmp_path / FILES[0], flux_residual()), x, y)
    with pytest.raises(ValueError, match=r"could be Keras's .* load the model's \.keras file"):
        flux.load(tmp_path / FILES[1], flux_residual(), layout="keras")


@pytest.mark.parametrize("name", FILES)
def test_twin_branches_need_names(name, saved, tmp_path):
    x, y = saved((4,), lambda k: lambda x: -k.Dense(3)(x) + k.Dense(3)(x))
    with pytest.raises(ValueError, match="could be Keras's 'dense' or 'dense_1'"):
        flux.load(tmp_path / name, Parallel(np.subtract, Dense(4, 3), Dense(4, 3)), layout="keras")
    named = Parallel(np.subtract, dense_1=Dense(4, 3), dense=Dense(4, 3))
    assert_gives(flux.load(tmp_path / name, named, layout="keras"), x, y)


def test_nested_models_folders_and_shards(keras, saved, tmp_path):
    def body(k):
        late = keras.Sequential([k.Dense(4, "relu"), k.Dense(4)])
        inner = keras.Model(x := keras.Input((4,)), k.Dense(4, "elu")(x))
        return [inner, late, k.Activation("sigmoid")]

    def ours():
        return Chain(Chain(Dense(4, 4, flux.elu), Dense(4, 4)), relu, Dense(4, 4, flux.sigmoid))

    x, y = saved((4,), body)
    saved.model.save(tmp_path / "folder", zipped=False)
    for name in FILES[0], "folder":
        assert_gives(flux.load(tmp_path / name, ours(), layout="keras"), x, y)
    x, y = saved((4,), lambda k: [k.Dense(4, "elu"), k.Dense(4, "relu"), k.Dense(4, "sigmoid")])
    saved.model.save_weights(tmp_path / "s.weights.json", max_shard_size=1e-7)
    assert len(list(tmp_path.glob("s_*.weights.h5"))) > 1
    assert_gives(flux.load(tmp_path / "s.weights.json", ours(), layout="keras"), x, y)


DIFFERENCES = [
    (lambda k: [k.Rescaling(0.5), k.Dense(4)], Dense(4, 4), "starts with nothing, .* Rescaling"),
    (lambda k: [k.Rescaling(0.5), k.Dense(4)], Chain(lambda x: x / 4, Dense(4, 4)), "Rescaling"),
    (lambda k: [k.Normalization(mean=1, variance=2), k.Dense(4)], Dense(4, 4), "has no place"),
    (lambda k: [k.Dense(4), k.Permute((2, 1))], Dense(4, 4), "its layer 'permute'"),
    (lambda k: [k.Dense(4), k.UpSampling1D(3)], Chain(Dense(4, 4), flux.Upsample(scale=2)), "=3"),
    (lambda k: [k.Dense(4, "relu")], Chain(Dense(4, 4), lambda x: x**2), "where Keras has relu"),
    (skipping, Dense(4, 4, relu), "by relu, where Keras has a sum"),
    (skipping, flux.SkipConnection(Dense(4, 4), np.add), "by nothing, where Keras has relu"),
    (skipping, Chain(flux.SkipConnection(Dense(4, 4, relu), np.add), relu), "Keras has a sum"),
    (
        lambda k: [k.Bidirectional(k.LSTM(2))],
        Chain(flux.Bidirectional(flux.LSTM(4, 2)), last),
        r"backward half of y\[:, 0\]",
    ),
    (lambda k: [k.BatchNormalization()], BatchNorm(4), "eps=1e-05, but Keras's has eps=0.001"),
    (lambda k: [k.BatchNormalization(axis=1)], norm(4), r"axis=\[-1\], but .* axis=\[-2\]"),
    (lambda k: [k.GroupNormalization(2)], flux.GroupNorm(4, 4, eps=1e-3), "groups=4, but"),
    (lambda k: [k.LayerNormalization(center=False)], flux.RMSNorm(4, eps=1e-3), "rms_scaling"),
    (lambda k: [k.Dense(4, "gelu")], Dense(4, 4, flux.gelu), "by gelu, .* which is gelu_erf"),
    (lambda k: [k.Dense(4, "softmax")], Dense(4, 4), "by nothing, where Keras has softmax"),
    (lambda k: [k.Dense(4)], Chain(Dense(4, 4), relu), "by relu, where Keras has nothing"),
    (lambda k: [k.Dense(4), k.LeakyReLU()], Dense(4, 4, flux.leakyrelu), "with a=0.3"),
    (lambda k: [k.Dense(4)], Dense(4, 4, bias=False), "Make it with bias=True"),
    (lambda k: [k.Dense(4), k.MaxPool1D(2, 1)], Chain(Dense(4, 4), flux.MaxPool(2)), "stride"),
    (lambda k: [k.Conv1D(4, 3, strides=2)], Conv((3,), 4, 4), r"stride=\(1,\), but"),
    (lambda k: [k.Conv1D(4, 3, 2, "same")], Conv((3,), 4, 4, stride=2, padding=1), "'same'"),
    (lambda k: [k.Conv1D(4, 3, padding="causal")], Conv((3,), 4, 4, padding=1), r"\(2, 0\)"),
    (lambda k: [k.Conv1DTranspose(4, 2, 3)], flux.ConvTranspose((2,), 4, 4, stride=3), "outpad"),
    (lambda k: [k.Conv1DTranspose(4, 2)], Conv((2,), 4, 4), "like nothing"),
    (lambda k: [k.LSTM(2)], flux.LSTM(4, 2), "where Keras has taking the last step"),
    (lambda k: [k.LSTM(2, "relu")], Chain(flux.LSTM(4, 2), last), "activation='relu'"),
    (lambda k: [k.LSTM(2, go_backwards=True)], Chain(flux.LSTM(4, 2), last), "go_backwards"),
    (lambda k: [k.GRU(2)], Chain(flux.GRU(4, 2), last), "Make it with recurrent_bias=True"),
    (lambda k: [k.GRU(2, reset_after=False)], Chain(flux.GRU(4, 2), last), "GRUv3"),
    (lambda k: [k.SimpleRNN(2)], Chain(flux.RNN(4, 2, relu), last), "relu, where Keras has tanh"),
    (
        lambda k: [k.Bidirectional(k.LSTM(2), "sum")],
        Chain(flux.Bidirectional(flux.LSTM(4, 2)), last),
        "merge_mode='sum'",
    ),
    (
        lambda k: lambda x: k.MultiHeadAttention(2, 2)(x, x),
        flux.MultiHeadAttention(4, nheads=4, bias=True),
        "nheads=4, but Keras's has nheads=2",
    ),
]


@pytest.mark.parametrize(("theirs", "ours", "message"), DIFFERENCES)
def test_a_setting_that_differs_is_named_and_nothing_is_loaded(
    theirs, ours, message, saved, tmp_path
):
    saved((4, 4), theirs)
    before, _ = flux.destructure(ours)
    with pytest.raises(ValueError, match=message):
        flux.load(tmp_path / FILES[0], ours, layout="keras")
    np.testing.assert_array_equal(flux.destructure(ours)[0], before)


def test_a_new_head_needs_strict_false(saved, tmp_path):
    x, _ = saved((4,), lambda k: [k.Dense(5, "relu"), k.Dense(2)])
    model = Chain(Dense(4, 5, relu), Dense(5, 7))
    with pytest.raises(ValueError, match=r"(?s)Dense\(5, 7\) at model\[1\].*'dense_1'"):
        flux.load(tmp_path / FILES[0], model)
    with pytest.warns(UserWarning, match="not loaded"):
        flux.load(tmp_path / FILES[0], model, strict=False)
    assert_gives(model[0], x, saved.model.layers[0](x).detach().numpy())


def test_a_norm_with_one_parameter_needs_the_settings(saved, tmp_path):
    x, y = saved((4,), lambda k: [k.BatchNormalization(scale=False)])
    assert_gives(flux.load(tmp_path / FILES[0], norm(4, init_gain=flux.rand32)), x, y)
    with pytest.raises(ValueError, match="a scale or a center"):
        flux.load(tmp_path / FILES[1], norm(4), layout="keras")


def test_bfloat16_is_read_exactly(keras, tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, dtype="bfloat16")])
    model.save(tmp_path / FILES[0])
    loaded = flux.load(tmp_path / FILES[0], Dense(4, 3))
    np.testing.assert_array_equal(loaded.weight, model.weights[0].value.detach().float())


def test_other_files_are_named_for_what_they_are(saved, tmp_path):
    saved((4,), lambda k: [k.Dense(3)])
    model = Dense(4, 3)
    flux.save(tmp_path / "ours.h5", model)
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.create_group("model_weights")
    (tmp_path / "cut.keras").write_bytes((tmp_path / FILES[0]).read_bytes()[:-200])
    with zipfile.ZipFile(tmp_path / "other.keras", "w") as archive:
        archive.writestr("config.json", '{"layers": 1}')
        archive.write(tmp_path / FILES[1], "model.weights.h5")
    with h5py.File(shutil.copy(tmp_path / FILES[1], tmp_path / "linked.weights.h5"), "a") as file:
        file["layers/more"] = h5py.ExternalLink(FILES[1], "/layers/dense")
    complaints = {
        "ours.h5": "flux's own",
        "old.h5": "Keras 2",
        "cut.keras": "damaged",
        "other.keras": "does not describe a Keras 3 model",
        "linked.weights.h5": "never follows",
    }
    for name, complaint in complaints.items():
        with pytest.raises(ValueError, match=complaint):
            flux.load(tmp_path / name, model, layout="keras")
    with pytest.raises(FileNotFoundError):
        flux.load(tmp_path / "absent.keras", model)
    with pytest.raises(ValueError, match="pass layout='keras'"):
        flux.load(tmp_path / FILES[1], model)
    with pytest.raises(ValueError, match=r"Only flux\.load"):
        flux.state(model, layout="keras")

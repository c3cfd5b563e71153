"""Every layer, activation and loss: values, gradients and statistics."""

from functools import partial

import numpy as np
import pytest
from support.tables.layers import LAYERS, NAMES, WITHOUT_PARAMETERS
from support.tables.losses import DRAWS, LOSSES

import flux
from conformance.comparing import assert_agrees, leaves, normal, with_gradients

SEQUENCES, IMAGES = (2, 3, 4), (2, 6, 5, 4)
INPUT_SHAPES = {
    **dict.fromkeys(LAYERS + WITHOUT_PARAMETERS, SEQUENCES),
    "Dense(4, 3, tanh)": SEQUENCES,
    "Dropout(0.5, axis=-1)": SEQUENCES,
    "Chain(Dense(4, 5, relu), Dropout(0.5), Dense(5, 2), softmax)": SEQUENCES,
    "MultiHeadAttention(4, nheads=2, bias=True, dropout_prob=0.25)": SEQUENCES,
    "Rotary(2)": SEQUENCES,
    "FeedForward(4, 6, swish, gated=True)": SEQUENCES,
    "TransformerBlock(4, nheads=2, kv_heads=1, causal=True, window=2, rotary=Rotary(2))": SEQUENCES,
    "RNN(4, 3)": SEQUENCES,
    "LSTM(4, 3, return_state=True)": SEQUENCES,
    "GRU(4, 3, recurrent_bias=True)": SEQUENCES,
    "GRUv3(4, 3)": SEQUENCES,
    "Bidirectional(RNN(4, 3))": SEQUENCES,
    "Recurrence(RNNCell(4, 3))": SEQUENCES,
    **{f"{cell}Cell(4, 3)": (2, 4) for cell in ("RNN", "LSTM", "GRU", "GRUv3")},
    "Conv((2,), 4, 3, dilation=2, flip=True)": SEQUENCES,
    "Conv((3, 3), 4, 6, relu, padding='same')": IMAGES,
    "Conv((3, 2), 4, 6, stride=2, groups=2)": IMAGES,
    "Conv((2, 2, 2), 2, 3)": (2, 3, 4, 3, 2),
    "ConvTranspose((3, 3), 4, 2, stride=2, padding=1)": IMAGES,
    "DepthwiseConv((3, 3), 4, 8)": IMAGES,
    "MaxPool((2, 2))": IMAGES,
    "MaxPool((3, 3), stride=2, padding=1)": IMAGES,
    "MeanPool((2, 2), padding=1, count_include_pad=False)": IMAGES,
    "AdaptiveMaxPool((4, 2))": IMAGES,
    "AdaptiveMeanPool((4, 2))": IMAGES,
    "GlobalMaxPool()": IMAGES,
    "GlobalMeanPool()": IMAGES,
    "Upsample(scale=2)": IMAGES,
    "Upsample('bilinear', size=(7, 9))": IMAGES,
    "PixelShuffle(2)": IMAGES,
}

ACTIVATIONS = """
    celu elu gelu gelu_erf glu hardsigmoid hardswish hardtanh leakyrelu lisht logcosh logsigmoid
    logsoftmax logsumexp mish normalise relu relu6 rrelu selu sigmoid softmax softplus softshrink
    softsign swish tanhshrink trelu flatten
"""
PADS = "circular constant reflect repeat symmetric zeros"
FUNCTIONS = {
    **{name: getattr(flux, name) for name in ACTIVATIONS.split()},
    **{f"pad_{how}": partial(getattr(flux, f"pad_{how}"), pad=1) for how in PADS.split()},
    "grid_sample": lambda x: flux.grid_sample(x[..., None], x.reshape(2, 3, 2, 2) / 3),
    "causal attention": lambda x: flux.dot_product_attention(x, x, x, nheads=2, causal=True),
    "attention with lengths": lambda x: flux.dot_product_attention(x, x, x, lengths=[3, 1]),
    "label_smoothing": lambda x: flux.label_smoothing(flux.softmax(x), 0.1),
    "ctc_loss": lambda x: flux.ctc_loss(x, np.array([[0, 1], [2, 2]]), target_lengths=[2, 1]),
}


def assert_computes(device, staged, f, *args):
    found = assert_agrees(device, staged, with_gradients(f), *args)
    assert {flux.device_of(x) for _, x in leaves(found) if np.ndim(x)} == {device}


def test_every_layer_and_loss_has_a_case():
    kinds = {kind for kind in vars(flux).values() if isinstance(kind, type)}
    layers = {kind.__name__ for kind in kinds if issubclass(kind, flux.Layer)} - {"Layer"}
    assert layers == {source.partition("(")[0] for source in INPUT_SHAPES}
    modules = {name: getattr(getattr(flux, name), "__module__", "") for name in flux.__all__}
    losses = {name for name, module in modules.items() if module.startswith("flux.losses")}
    assert losses <= LOSSES.keys() | FUNCTIONS.keys()


@pytest.mark.parametrize("source", INPUT_SHAPES)
def test_a_layer(source, device, staged):
    layer, x = eval(source, NAMES), normal(*INPUT_SHAPES[source])
    if source.startswith("Embedding"):
        x = np.random.default_rng(0).integers(5, size=x.shape)
    assert_computes(device, staged, lambda layer, x: layer(x), layer, x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name, device, staged):
    assert_computes(device, staged, FUNCTIONS[name], 3 * normal(*SEQUENCES))


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss(name, device, staged):
    rng = np.random.default_rng(0)
    prediction, target = (DRAWS[k](rng, (3, 4)).astype(np.float32) for k in LOSSES[name][:2])
    assert_computes(device, staged, getattr(flux, name), prediction, target)


@pytest.mark.parametrize(
    ("name", "prediction", "target"),
    [
        ("crossentropy", [[0.9, 0.9]], [0]),
        ("logitcrossentropy", [[0.9, 0.9]], [[1, 1]]),
        ("binarycrossentropy", [0.5, 0.5], [0, 255]),
        ("hinge_loss", [0.5, 0.5], [0, 1]),
        ("accuracy", [0.5, 0.5], [1, 2]),
    ],
)
def test_numbers_outside_a_domain(name, prediction, target, move, staged):
    with pytest.raises(ValueError, match=f"^{name} needs"):
        staged(getattr(flux, name))(move(np.float32(prediction)), move(np.int32(target)))


def test_losses_know_of_the_logits(move, staged):
    z = move(np.float32([[-100, 100]]))
    assert float(staged(lambda z: flux.crossentropy(flux.softmax(z), [0]))(z)) == 200
    second_row = staged(lambda z: flux.crossentropy(flux.softmax(z)[1], 0))
    assert float(second_row(move(np.float32([[0, 0], [-100, 100]])))) == 200
    with pytest.raises(ValueError, match="Remove that sigmoid"):
        staged(lambda z: flux.logitbinarycrossentropy(flux.sigmoid(z)[:, 0], 1))(z)


@pytest.mark.parametrize("name", ["crossentropy", "logitcrossentropy", "focal_loss"])
@pytest.mark.parametrize("encode", [np.array, lambda y: flux.onehotbatch(y, range(4))])
def test_a_loss_of_labels(name, encode, device, staged):
    def loss(x, y):
        return getattr(flux, name)(x if name.startswith("logit") else flux.softmax(x), y)

    assert_computes(device, staged, loss, normal(3, 4), encode([3, 0, 3]))

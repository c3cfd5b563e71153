"""Every layer, activation and loss: values, gradients and statistics."""

import numpy as np
import pytest
from support.tables.layers import FUNCTIONS, INPUT_SHAPES, NAMES, PREPROCESSING, SEQUENCES
from support.tables.losses import DRAWS, LOSSES

import flux
from conformance.comparing import assert_agrees, leaves, normal, with_gradients


def assert_computes(device, staged, f, *args):
    found = assert_agrees(device, staged, with_gradients(f), *args)
    assert {flux.device_of(x) for _, x in leaves(found) if np.ndim(x)} == {device}


@pytest.mark.slow
def test_attention_in_blocks(device, staged):
    def attend(x):
        return flux.dot_product_attention(x, x, x, causal=True, lengths=[600, 100]).mean(axis=1)

    assert_computes(device, staged, attend, normal(2, 600, 4))


def test_every_layer_and_loss_has_a_case():
    kinds = {kind for kind in vars(flux).values() if isinstance(kind, type)}
    layers = {kind.__name__ for kind in kinds if issubclass(kind, flux.Layer)} - {"Layer"}
    assert layers == {source.partition("(")[0] for source in INPUT_SHAPES | PREPROCESSING}
    modules = {name: getattr(getattr(flux, name), "__module__", "") for name in flux.__all__}
    losses = {name for name, module in modules.items() if module.startswith("flux.losses")}
    assert losses <= LOSSES.keys() | FUNCTIONS.keys()


@pytest.mark.parametrize("source", [s for s in INPUT_SHAPES | PREPROCESSING if "Lookup" not in s])
def test_a_layer(source, device, staged):
    layer, x = eval(source, NAMES), normal(*(INPUT_SHAPES | PREPROCESSING)[source])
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

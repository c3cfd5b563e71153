"""Which losses several ranks may share. The trial itself needs no second process."""

import numpy as np
import pytest

import flux
from flux.core.randomness import stream_state
from flux.training.distributed.separability import is_mean_over_rows

X = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
Y = np.random.default_rng(1).normal(size=(16, 4)).astype(np.float32)
LABELS = Y.argmax(1)

MEANS = {
    "mse": lambda p, y, labels: flux.mse(p, y),
    "crossentropy": lambda p, y, labels: flux.crossentropy(flux.softmax(p), labels),
    "by hand": lambda p, y, labels: np.sum(np.abs(p - y)) / len(y) * 0.5 + 1,
    "two terms": lambda p, y, labels: np.stack([flux.mae(p, y), -np.mean(p**2)]).sum(),
    "row by row": lambda p, y, labels: sum(np.sqrt(np.sum(row**2)) for row in p) / len(p),
    "weighted rows": lambda p, y, labels: np.mean((p - y) ** 2 * (y > 0)),
    "weights": lambda p, y, labels: flux.mse(p, y, weights=labels) + np.mean(p**2),
    "ignored": lambda p, y, labels: 2 * flux.logitcrossentropy(p, labels, ignore_index=1),
    "a loop along each row": lambda p, y, labels: np.mean(
        flux.scan(lambda h, x: (np.tanh(h + x), None), y[:, 0], p.T)[0]
    ),
    "noisy": lambda p, y, labels: flux.mse(p + flux.randn32(*p.shape), y),
    "with a figure": lambda p, y, labels: (flux.mse(p, y), {"a": flux.accuracy(p, labels)}),
}
OTHERS = {
    "sum": lambda p, y, labels: np.sum((p - y) ** 2),
    "noisy sum": lambda p, y, labels: np.sum((p + 0.1 * flux.randn32(*p.shape) - y) ** 2),
    "root": lambda p, y, labels: np.sqrt(flux.mse(p, y)),
    "contrast": lambda p, y, labels: flux.logitcrossentropy(p @ y.T, np.arange(len(y))),
    "variance": lambda p, y, labels: np.mean(np.var(p, axis=0)),
    "class weights": lambda p, y, labels: np.average(p[:, 0] ** 2, weights=labels + 1.0),
    # These rows have nothing to mask, but later ones may.
    "count": lambda p, y, labels: np.sum((p - y) ** 2 * (y < 9)) / np.sum(y < 9),
    "count in Python": lambda p, y, labels: np.sum((p - y) ** 2) / int(np.sum(y < 9)),
    "selection": lambda p, y, labels: np.mean((p - y)[y < 9] ** 2),
    "count by NumPy": lambda p, y, labels: np.sum((p - y) ** 2) / np.count_nonzero(y),
    "count of a plain array": lambda p, y, labels: np.sum(p**2) / (np.asarray(y) < 9).sum(),
    "a figure": lambda p, y, labels: (flux.mse(p, y), {"ratio": np.sum(p * y) / np.sum(y * y)}),
    "weighted root": lambda p, y, labels: np.sqrt(flux.mse(p, y, weights=y < 9)),
    "weighted in a loop": lambda p, y, labels: flux.scan(
        lambda total, _: (total + flux.mse(total * p, y, weights=y < 9), None),
        np.float32(1),
        length=1,
    )[0],
    "count in a loop": lambda p, y, labels: np.mean(
        flux.scan(lambda h, x: (h + x * len(y) / np.sum(y[:, 0] < 9), None), y[:, 0], p.T)[0]
    ),
    "nanmean": lambda p, y, labels: np.nanmean((p - y) ** 2),
}


@pytest.mark.parametrize("rows", [2, 16])
@pytest.mark.parametrize("name", MEANS | OTHERS)
def test_a_loss_is_shared_only_if_it_is_a_mean_over_rows(name, rows):
    def loss(model, x, *targets):
        return (MEANS | OTHERS)[name](model(x), *targets)

    def read(part):
        return X[part], Y[part], LABELS[part]

    flux.seed(0)
    model = flux.Chain(flux.Dense(3, 4), flux.BatchNorm(4), flux.Dropout(0.5), flux.LayerNorm(4))
    before = flux.destructure(model, state=True)[0].tolist(), stream_state()
    opt = flux.setup(flux.Adam(), model)
    assert is_mean_over_rows(loss, model, opt, read, rows) == (name in MEANS)
    assert (flux.destructure(model, state=True)[0].tolist(), stream_state()) == before


def test_a_choice_of_more_rows_than_are_differentiated_is_seen():
    def hardest(model, x):
        return np.mean(np.sort(model(x)[:, 0] ** 2)[-12:])

    model = flux.Dense(3, 1)
    assert not is_mean_over_rows(hardest, model, flux.setup(flux.Adam(), model), X.__getitem__, 16)


@pytest.mark.parametrize(
    ("start", "write", "is_shared"),
    [
        (0, lambda old, x: old + 1, True),
        (0.0, lambda old, x: 0.9 * old + 0.1 * x.mean(), True),
        (0, lambda old, x: old + len(x), False),
        (0.0, lambda old, x: old + x.sum(), False),
        (0.0, lambda old, x: np.maximum(old, x.max()), False),
    ],
)
def test_so_must_be_what_it_writes_to_a_buffer_in_training(start, write, is_shared):
    def loss(model, x):
        if flux.is_training(model):
            model.seen.value = write(model.seen.value, x)
        return np.mean(model(x))

    model = flux.Dense(3, 1)
    model.seen = flux.Buffer(np.array(start))
    opt = flux.setup(flux.Adam(), model)
    assert is_mean_over_rows(loss, model, opt, X.__getitem__, len(X)) == is_shared
    assert model.seen.value == start


def test_checking_lengths_is_no_use_of_them():
    model = flux.Chain(flux.MultiHeadAttention(1, 4, 4, nheads=2), flux.GlobalMeanPool())
    lengths = np.arange(16) % 3 + 1

    def loss(model, x, lengths, y):
        return flux.mse(model(x[..., None], lengths=lengths), y)

    opt = flux.setup(flux.Adam(), model)
    assert is_mean_over_rows(loss, model, opt, lambda at: (X[at], lengths[at], Y[at]), 16)


@pytest.mark.parametrize("layer", [flux.LSTM, flux.GRU, flux.RNN])
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_recurrent_model_is_shared(layer, is_padded):
    model = flux.Chain(flux.Bidirectional(layer(1, 2)), flux.GlobalMeanPool())

    def loss(model, x, lengths, y):
        return flux.mse(model(x[..., None], lengths=lengths if is_padded else None), y)

    def read(part):
        return X[part], (LABELS % 3 + 1)[part], Y[part]

    assert is_mean_over_rows(loss, model, flux.setup(flux.Adam(), model), read, len(X))

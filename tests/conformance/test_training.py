"""Whole models: steps, loops, callbacks, failures, and files."""

import copy

import numpy as np
import pytest

import flux
from conformance.comparing import assert_close, normal
from flux import Chain, Conv, Dense, MaxPool, relu


def classify(model, x, labels):
    return flux.logitcrossentropy(model(x), labels)


def mlp():
    return Chain(flux.flatten, Dense(784, 32, relu), Dense(32, 10))


def lenet():
    features = Conv((5, 5), 1, 6, relu), MaxPool((2, 2)), Conv((5, 5), 6, 16, relu), MaxPool((2, 2))
    return Chain(
        *features, flux.flatten, Dense(256, 120, relu), Dense(120, 84, relu), Dense(84, 10)
    )


def small():
    return Chain(Dense(4, 5), flux.BatchNorm(5, relu), flux.Dropout(0.25), Dense(5, 3))


X, LABELS = normal(12, 4), np.arange(12) % 3


def test_linear_regression_with_param_and_back(device, move):
    w, b, x, y = normal(2, 5), normal(2), normal(5), normal(2, seed=1)
    W, B = flux.param(move(w)), flux.param(move(b))
    flux.back(np.sum((W @ move(x) + B - move(y)) ** 2))
    assert flux.device_of((W, W.grad, B.grad)) == device
    assert_close((W.grad, B.grad), (np.outer(2 * (w @ x + b - y), x), 2 * (w @ x + b - y)))


@pytest.mark.parametrize("make", [mlp, lenet])
def test_a_network_learns_digits_as_on_the_cpu(make, device, compiled):
    (x, labels), _ = flux.data.mnist_sample()
    x, y, start = x[:8], flux.onehotbatch(labels[:8], range(10)), make()

    def trained(device, compile):
        model, batch = flux.gpu((start, (x, y)), device)
        opt = flux.setup(flux.Momentum(0.03), model)
        return model, [flux.train_step(classify, model, batch, opt, compile) for _ in range(10)]

    model, losses = trained(device, compiled)
    assert flux.device_of(model) == device
    assert losses[-1] < 0.9 * losses[0]
    assert_close((model, losses), trained("cpu", False), looser=10)


@pytest.mark.slow
def test_weights_and_metrics_are_as_on_the_cpu(device):
    def trained(device, compile):
        flux.seed(0)
        model = flux.gpu(Dense(4, 3), device)
        options = {"sample_weight": np.arange(12), "class_weight": {1: 3}, "metrics": flux.F1()}
        history = flux.fit(model, X, LABELS, flux.logitcrossentropy, compile=compile, **options)
        return model, np.float32([*history["loss"], *history["f1"]])

    assert_close(trained(device, True), trained("cpu", False))


def test_fit_with_callbacks_then_evaluate_and_predict(device, compiled, tmp_path):
    start = small()

    def fitted(device, compile):
        flux.seed(2)
        model, folder = flux.gpu(start, device), tmp_path / f"{device}{compile}"
        folder.mkdir(exist_ok=True)
        callbacks = [
            flux.EarlyStopping(patience=1, min_dist=10),
            flux.ReduceLROnPlateau(patience=0, min_dist=10),
            flux.Checkpoint(folder / "best.h5", "val_loss"),
            flux.CSVLogger(folder / "log.csv"),
        ]
        options = {"metrics": [flux.accuracy], "batch_size": 6, "compile": compile}
        history = flux.fit(
            *(model, X, LABELS, flux.logitcrossentropy, flux.Momentum(0.1)),
            **{"epochs": 5, "validation": (X, LABELS), "callbacks": callbacks, **options},
        )
        assert flux.device_of(model) == device
        scores = flux.evaluate(model, X, LABELS, flux.logitcrossentropy, **options)
        predictions, saved = flux.predict(model, X, 6, compile), small()
        assert type(predictions) is np.ndarray
        flux.load(folder / "best.h5", saved)
        log = np.genfromtxt(folder / "log.csv", delimiter=",", names=True)
        figures = [history["loss"], history["val_accuracy"], log["val_loss"], [*scores.values()]]
        return model, saved, predictions, [np.float32(each) for each in figures]

    assert_close(fitted(device, compiled), fitted("cpu", False))


def test_train_takes_batches_from_the_host_a_moved_loader_or_the_device(device, move, compiled):
    start, data = small(), (X, flux.onehotbatch(LABELS, range(3)))

    def trained(model, loader, compile):
        flux.seed(3)
        flux.train(classify, model, loader, flux.Momentum(0.1), epochs=2, compile=compile)
        return model

    def loader(data):
        return flux.DataLoader(data, batch_size=6, shuffle=True)

    expected = trained(copy.deepcopy(start), loader(data), False)
    for batches in loader(data), move(loader(data)), loader(move(data)):
        assert_close(trained(move(start), batches, compiled), expected)


@pytest.mark.parametrize(
    ("x", "labels", "error", "message"),
    [
        (X[:6], LABELS[:6] + 1, IndexError, "Label 3 is out of range for 3 classes"),
        (X[:6] * np.float32([1, np.nan, 1, 1]), LABELS[:6], flux.NonFiniteError, "loss"),
    ],
    ids=["label", "nan"],
)
def test_a_failed_step_writes_nothing(x, labels, error, message, move, compiled):
    model, good = move((small(), (X[:6], LABELS[:6])))
    opt = flux.setup(flux.Momentum(0.1), model)
    for _ in range(3):  # so that a device which replays steps has begun to
        flux.train_step(classify, model, good, opt, compiled)
    before = flux.cpu((model, opt.slots))
    with pytest.raises(error, match=message):
        flux.train_step(classify, model, move((x, labels)), opt, compiled)
    assert_close((model, opt.slots), before, looser=0)
    assert opt.step == 3
    assert np.isfinite(flux.train_step(classify, model, good, opt, compiled))


def test_a_step_brings_nothing_back(move, transfers, compiled):
    model = move(small())
    opt = flux.setup(flux.Momentum(0.1), model)
    flux.train_step(classify, model, (X[:6], LABELS[:6]), opt, compiled)
    assert all(np.prod(shape) == 1 for shape in transfers["down"])


@pytest.mark.parametrize("towards_the_host", [False, True])
def test_training_resumes_from_a_file_on_another_device(towards_the_host, device, tmp_path):
    def stepped(model, opt):
        flux.seed(4)
        flux.train_step(classify, model, (X[:6], LABELS[:6]), opt)
        return model, opt.slots

    first, second = (device, "cpu") if towards_the_host else ("cpu", device)
    model, twin = flux.gpu(small(), first), flux.gpu(small(), second)
    opt, twin_opt = (flux.setup(flux.Momentum(0.1), each) for each in (model, twin))
    stepped(model, opt)
    flux.save(tmp_path / "model.h5", model, opt)
    flux.load(tmp_path / "model.h5", twin, twin_opt)
    assert flux.device_of((twin, twin_opt)) == second
    assert_close((twin, twin_opt.slots), flux.cpu((model, opt.slots)), looser=0)
    assert_close(stepped(twin, twin_opt), flux.cpu(stepped(model, opt)))


def test_destructure_gives_a_vector_on_the_device_and_differentiates(device, move, staged):
    def slope(model):
        flat, rebuild = flux.destructure(model)
        return flat, flux.gradient(lambda flat: np.sum(rebuild(flat)(X)), flat)

    model = Dense(4, 3, np.tanh)
    found = staged(slope)(move(model))
    assert flux.device_of(found) == device
    assert_close(found, slope(model))


def test_an_unbuilt_model_is_built_on_its_device_and_averaged_there(device, tmp_path):
    def averaged(device):
        flux.seed(0)
        model = flux.build(flux.gpu(Dense(None, 3), device), X)
        assert flux.device_of(model) == device
        opt, loss = flux.setup(flux.Descent(), model), flux.logitcrossentropy
        for _ in range(2):
            callbacks = [ema := flux.EMA(0.5), flux.Checkpoint(tmp_path / "run.h5")]
            flux.fit(model, X, LABELS, loss, opt, callbacks=callbacks)
            flux.load(tmp_path / "run.h5", model, opt)
        assert flux.device_of(ema.model) == device
        return flux.params(ema.model)

    assert_close(averaged(device), averaged("cpu"))

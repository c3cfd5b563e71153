"""``fit``, ``evaluate``, metrics and the plot of a history."""

import copy
import functools
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import optional

import flux
from flux import Adam, Chain, DataLoader, Dense, Descent, Dropout, accuracy, logitcrossentropy

X = np.cos(np.arange(30, dtype=np.float32) ** 2).reshape(10, 3)
LABELS = X.argmax(axis=1)
PAIRS = list(zip(X, LABELS, strict=True))


def mlp():
    flux.seed(0)
    return Chain(Dense(3, 3, np.tanh), Dropout(0.1), Dense(3, 3))


def fit(x=X, y=LABELS, loss=logitcrossentropy, **options):
    return flux.fit(mlp(), x, y, loss, compile=False, **options)


def brier(logits, labels):
    """Indexes a plain array and calls ``float``, which a step could not."""
    return float(np.mean((np.asarray(flux.softmax(logits)) - np.eye(3)[labels]) ** 2))


def test_fit_learns_and_evaluate_agrees_with_its_last_validation(compiled):
    model, data = mlp(), (X, LABELS, logitcrossentropy)
    options = {"metrics": [accuracy, brier], "batch_size": 5, "compile": compiled}
    history = flux.fit(model, *data, Adam(0.05), epochs=40, validation=(X, LABELS), **options)
    figures = flux.evaluate(model, *data, **options)
    assert list(history) == [*figures, *(f"val_{name}" for name in figures)]
    assert figures == {name: history[f"val_{name}"][-1] for name in ("loss", "accuracy", "brier")}
    assert figures["accuracy"] == 1 and history["brier"][-1] < history["brier"][0] / 5


def test_fit_is_train_on_a_shuffled_loader():
    def loss(model, x, y):
        return logitcrossentropy(model(x), y)

    data = DataLoader((X, LABELS), 4, shuffle=True)
    expected = flux.train(loss, mlp(), data, Adam(), epochs=2, compile=False)
    assert fit(epochs=2, batch_size=4) == expected != fit(epochs=2, batch_size=4, shuffle=False)
    assert fit(PAIRS, None, epochs=2, batch_size=4) == fit(data, None, epochs=2) == expected


def test_fit_goes_on_from_a_state_and_starts_afresh_by_default():
    assert fit(opt=fit().opt).opt.step == 2 and fit().opt.step == 1


@pytest.mark.parametrize(
    "validation",
    [
        (X[8:], LABELS[8:]),
        [X[8:], LABELS[8:]],
        PAIRS[8:],
        DataLoader(PAIRS[8:], 2),
        (PAIRS[8:], None),
    ],
)
def test_each_form_of_validation_equals_holding_out_the_end(validation):
    assert fit(X[:8], LABELS[:8], validation=validation) == fit(validation=0.2)


SORTED = np.array([0, 0, 0, 0, 1, 1, 1, 1, 2, 2])


def own_loss(prediction, target):
    return np.mean(prediction**2)


@pytest.mark.parametrize(
    ("x", "y", "loss"),
    [
        (X, SORTED, logitcrossentropy),
        (X, SORTED.tolist(), own_loss),
        (X, SORTED, lambda p, y: 2 * logitcrossentropy(p, y)),
        (X, SORTED, lambda p, y: -np.mean(flux.logsoftmax(p)[np.arange(len(y)), y])),
        (X, {"a": X, "b": SORTED[:, None] * 1.0}, own_loss),
        (X, flux.mapobs(int, SORTED), own_loss),
        (X, flux.onehotbatch(SORTED, range(3)), flux.mse),
        (X, np.eye(3)[SORTED] * 0.7 + 0.1, logitcrossentropy),
        (X, 2.0 * (SORTED > 1), flux.mse),
        (X, np.minimum(np.arange(10) % 2 + np.arange(10) // 9, 2), logitcrossentropy),
        (list(zip(X, SORTED, strict=True)), None, logitcrossentropy),
        (flux.mapobs(tuple, (X, SORTED)), None, logitcrossentropy),
    ],
)
def test_holding_out_a_class_that_training_lacks_is_refused(x, y, loss):
    with pytest.raises(ValueError, match=r"never see: 2.*Shuffle"):
        fit(x, y, loss, validation=0.2)


@pytest.mark.parametrize(
    ("y", "loss"),
    [
        (np.arange(500) // 10, flux.mse),
        (np.arange(500), own_loss),
        (np.linspace(0, 1, 500), own_loss),
        (np.r_[np.arange(499) % 5, 9], own_loss),
        (np.random.default_rng(0).zipf(1.5, 500) % 300, logitcrossentropy),
    ],
    ids=["a rising count", "distinct numbers", "fractions", "a rare count", "words"],
)
def test_holding_out_new_values_that_are_no_lost_classes_is_fine(y, loss):
    model = Chain(Dense(1, 300), (lambda z: z[:, 0]) if loss is flux.mse else flux.identity)
    options = {"validation": 0.2, "batch_size": 500, "compile": False}
    assert "val_loss" in flux.fit(model, flux.ones32(500, 1), y, loss, **options)


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [
        (lambda p, y: np.sqrt(flux.mse(p, y)), 1),
        (lambda p, y: np.mean((p - y) ** 2), 1),
        (lambda p, y: flux.poisson_loss(flux.softplus(p), y), 1),
        (lambda p, y: np.mean(np.abs(p - y) * [1, 2, 3]), 3),
    ],
)
def test_whole_numbers_without_a_score_for_each_are_no_classes(loss, outputs):
    t = np.arange(100, dtype=np.float32)[:, None]
    history = flux.fit(Dense(1, outputs), t / 100, t // 4, loss, validation=0.2, compile=False)
    assert np.isfinite(history["val_loss"])


def frame(names, values=X):
    return optional("pandas").DataFrame(values[:, : len(names)], columns=list(names))


def test_a_loop_of_ones_own_matches_and_remembers_columns(compiled):
    def losses(x):
        steps = (
            flux.train_step(loss, model, (a, b), opt, compiled) for a, b in DataLoader((x, X), 5)
        )
        return list(steps)

    def loss(model, x, y):
        return flux.mse(model(x), y)

    opt, x = flux.setup(Descent(0), model := Dense(3, 3)), frame("abc")
    assert losses(x) == pytest.approx(losses(x[list("cab")]))
    assert flux.predict(model, x[list("bca")], compile=False) == pytest.approx(model(X), abs=1e-6)


def test_further_training_keeps_known_columns_in_their_places():
    model, options = Dense(3, 3), {"opt": Descent(0), "compile": False}
    first = flux.fit(model, frame("abc"), X, flux.mse, **options)["loss"]
    renamed = frame("aBc")[list("Bca")]
    assert flux.fit(model, renamed, X, flux.mse, **options)["loss"] == pytest.approx(first)


def test_only_the_parts_of_a_model_that_read_its_input_refuse_other_columns():
    flux.fit(model := Chain(Dense(3, 2), Dense(2, 3)), frame("abc"), X, flux.mse, compile=False)
    for decoder in model[1], model[1:]:
        assert flux.predict(decoder, frame("yz"), compile=False).shape == (10, 3)
    for encoder in model[0], model[:1]:
        with pytest.raises(ValueError, match="trained on the columns"):
            flux.predict(encoder, frame("xyz"))


def test_only_as_a_metric_is_rmse_that_of_the_whole_set():
    def rmse(p, y):
        return np.sqrt(flux.mse(p, y))

    figures = flux.evaluate(halving(), LINE, LINE, rmse, metrics=rmse, batch_size=1, compile=False)
    assert figures == pytest.approx({"loss": np.mean(LINE / 2), "rmse": rmse(LINE / 2, LINE)})


def test_a_wrapper_of_a_mean_is_not_taken_for_one():
    rmse = functools.wraps(flux.mse)(lambda p, y: np.sqrt(flux.mse(p, y)))
    figures = flux.evaluate(halving(), LINE, LINE, flux.mae, metrics=rmse, batch_size=1)
    assert figures["mse"] == pytest.approx(rmse(LINE / 2, LINE))


def test_the_columns_of_frames_are_matched_by_name(tmp_path, caplog):
    x, y = (optional("pandas").DataFrame(X, columns=list(names)) for names in ("abc", "uvw"))
    other_x, other_y = x[list("cab")], y[list("wvu")]

    def loss(model, x, y):
        return flux.mse(model(np.asarray(x)), np.asarray(y))

    def validated(model, data, validation):
        return flux.train(loss, model, data, Descent(0), 1, validation, compile=False)["val_loss"][
            0
        ]

    model = Dense(3, 3)
    expected = pytest.approx(flux.mse(model(X), X))
    lazy = DataLoader((flux.mapobs(np.positive, other_x), other_y), 4)
    assert validated(model, [(x, y)], [(other_x, other_y)]) == expected
    assert validated(model, DataLoader((x, y), 4), lazy) == expected
    assert not caplog.messages
    options = {"validation": (x, other_y), "compile": False}
    history = flux.fit(model, other_x, other_y, flux.mse, Descent(0), **options)
    assert history["loss"][0] == expected == history["val_loss"][0] and caplog.messages
    assert flux.evaluate(model, other_x, other_y, flux.mse, compile=False)["loss"] == expected

    flux.save(tmp_path / "model.h5", model)
    flux.save(tmp_path / "model.safetensors", model)
    for twin in (
        flux.load(tmp_path / "model.safetensors", Dense(3, 3)),
        flux.loadmodel(Dense(3, 3), model),
        flux.loadmodel(Dense(3, 3), flux.state(model, "torch")),
        flux.loadmodel(Dense(3, 3), copy.deepcopy(flux.state(model))),
        flux.loadmodel(Chain(Dense(3, 3)), flux.state(Chain(model))),
        flux.load(tmp_path / "model.h5", Dense(3, 3)),
        Chain(flux.f64(model), flux.identity),
    ):
        assert flux.predict(twin, other_x, compile=False) == pytest.approx(model(X), abs=1e-6)
    renamed = x.rename(columns={"a": "z"})
    with pytest.raises(
        ValueError, match=r"\['a', 'b', 'c'\], but this frame has \['z', 'b', 'c'\]"
    ):
        flux.predict(model, renamed)
    for trained_on in renamed, X:
        flux.fit(model, trained_on, X, flux.mse, Descent(0), compile=False)
        assert flux.predict(model, renamed, compile=False) == pytest.approx(model(X), abs=1e-6)


def test_evaluate_gives_means_over_examples_in_test_mode():
    model = mlp()
    figures = flux.evaluate(
        model, X, LABELS, logitcrossentropy, metrics={"b": brier}, batch_size=4, compile=False
    )
    expected = {"loss": logitcrossentropy(model(X), LABELS), "b": brier(model(X), LABELS)}
    assert figures == pytest.approx(expected) and type(figures["loss"]) is float


LINE = np.arange(1, 5, dtype=np.float32)[:, None]


def halving():
    return Dense(np.full((1, 1), 0.5, np.float32), bias=False)


@pytest.mark.parametrize(
    "gap",
    [
        lambda y_true, y_pred: np.mean(y_true - y_pred),
        lambda y_pred, y_true: np.mean(y_true - y_pred),
        lambda *, y_true, y_score: np.mean(y_true - y_score),
        lambda y, y_hat: np.mean(y - y_hat),
        lambda labels, logits: np.mean(labels - logits),
        lambda y, logits: np.mean(y - logits),
        lambda expected, predicted: np.mean(expected - predicted),
        lambda references, predictions: np.mean(references - predictions),
        lambda yTrue, yPred: np.mean(yTrue - yPred),
        lambda y, target_logits: np.mean(target_logits - y),
        lambda y, t: np.mean(t - y),
        lambda labels, target: np.mean(target - labels),
        lambda student, teacher_pred: np.mean(teacher_pred - student),
        functools.partial(lambda k, y_true, y_pred: k * np.mean(y_true - y_pred), 1),
        functools.wraps(lambda y_true, y_pred: 0)(lambda p, t: np.mean(t - p)),
    ],
)
def test_a_loss_and_a_metric_get_their_arguments_by_name(gap):
    options = {"metrics": {"whole": gap, "mean": flux.batchwise(gap)}, "compile": False}
    figures = flux.evaluate(halving(), LINE, LINE, gap, **options)
    history = flux.fit(halving(), LINE, LINE, gap, **options)
    assert list(figures.values()) == [each for (each,) in history.values()] == [1.25] * 3


def test_the_metrics_of_scikit_learn_work_as_they_are(compiled):
    r2 = optional("sklearn.metrics").r2_score
    options = {"metrics": [r2], "batch_size": 3, "validation": (LINE, LINE), "compile": compiled}
    history = flux.fit(halving(), LINE, LINE, flux.mse, Descent(0), **options)
    assert history["r2_score"] == history["val_r2_score"] == pytest.approx([-0.5])


@pytest.mark.parametrize("batch_size", [1, 3, 10])
@pytest.mark.parametrize("target", [LABELS, flux.onehotbatch(LABELS, range(3))])
def test_a_metric_is_of_the_whole_epoch_at_any_batch_size(batch_size, target):
    def spread(logits, target):
        logits -= logits.mean()  # which the next metric must not see
        return np.std(logits[:, 0] + (target if target.ndim == 1 else target.indices))

    total = functools.partial(logitcrossentropy, agg=np.sum)
    metrics = {"spread": spread, "accuracy": accuracy, "top": lambda p, y: p.max(), "total": total}
    model, options = Dense(3, 3), {"metrics": metrics, "batch_size": batch_size, "compile": False}
    expected = {name: f(model(X), target) for name, f in metrics.items()}
    history = flux.fit(model, X, target, logitcrossentropy, Descent(0), epochs=2, **options)
    assert list(history) == ["loss", *metrics]
    assert {name: history[name][1] for name in metrics} == pytest.approx(expected)


@pytest.mark.parametrize("stop", [1, 3, 4])
def test_a_metric_of_the_whole_epoch_covers_the_steps_before_a_load(stop, tmp_path):
    def run(epochs, callback, resume=None):
        def loss(logits, y):
            return logitcrossentropy(logits, y["label"])

        def spread(logits, y):
            return np.std(logits[y["name"] != "b"])

        opt, seen = flux.setup(Adam(0.1), model := mlp()), []
        if resume:
            flux.load(resume, model, opt)
        watch = SimpleNamespace(on_epoch=lambda run: seen.append(run.history["spread"][-1]))
        y = {
            "label": flux.onehotbatch(LABELS, range(3)),
            "name": np.array(["a", "b", "cd"])[LABELS],
        }
        options = {"batch_size": 3, "metrics": spread, "callbacks": [callback, watch]}
        flux.fit(model, X, y, loss, opt, epochs=epochs, compile=False, **options)
        return seen

    path = tmp_path / "run.h5"
    straight = run(2, lambda r: r.step == stop and flux.save(path, r.model, r.opt))
    assert run(2 - stop // 4, id, path) == straight


def test_what_cannot_be_kept_for_a_metric_is_refused_and_means_keep_nothing(monkeypatch):
    def evaluate(metric, data):
        return flux.evaluate(
            np.negative, data, None, flux.mse, metrics={"m": metric}, compile=False
        )

    def gap(prediction, target):
        return np.mean(target - prediction)

    ragged = DataLoader([[1.0], [2.0, 2.0]], collate=lambda rows: (np.array(rows),) * 2)
    with pytest.raises(ValueError, match=r"shapes \[\(1,\), \(1,\)\] and .*flux.batchwise"):
        evaluate(gap, ragged)
    assert evaluate(flux.batchwise(gap), ragged)["m"] == evaluate(flux.mae, ragged)["m"] == 3
    monkeypatch.setattr("flux.training.metrics.scoring.MOST_KEPT", 20)
    with pytest.raises(ValueError, match=r"more than the limit .*flux.batchwise"):
        evaluate(gap, DataLoader((LINE, LINE)))
    assert (
        evaluate(functools.partial(flux.huber_loss, delta=9), DataLoader((LINE, LINE)))["m"] == 15
    )


def test_a_model_may_have_several_inputs_and_outputs_and_a_loss_its_own_entries():
    class Both(flux.Layer):
        def __init__(self):
            self.gain = np.ones(3, np.float32)

        def __call__(self, a, b):
            return {"sum": self.gain * (a + b)}

    def loss(prediction, target):
        return flux.mse(prediction["sum"], target["sum"]), {"one": 1}

    def gap(prediction, target):
        return abs(prediction["sum"] - target["sum"]).max()

    data = (X, 2 * X), {"sum": X + 2 * X}
    history = flux.fit(Both(), *data, loss, Descent(), metrics=gap, compile=False)
    assert history == {"loss": [0], "one": [1], "gap": [0]}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"loss": "mse"}, "such as flux.mse"),
        ({"metrics": ["accuracy"]}, "such as flux.accuracy"),
        ({"metrics": [lambda p, y: 0]}, "needs a name of its own"),
        (
            {"metrics": [accuracy, functools.partial(accuracy, threshold=0)]},
            "accuracy needs a name",
        ),
        ({"opt": flux.Lion}, r"Pass flux.Lion\(\)"),
        ({"opt": "adam"}, r"Pass flux.Adam\(\)"),
        ({"x": [(X, X)] * 5, "y": None}, "x is a list of pairs .* may be batches"),
        ({"validation": [(X, LABELS)] * 2}, "validation is a list of pairs .* may be batches"),
        ({"y": LABELS[1:]}, "the same number of rows"),
        ({"y": None}, r"must be a pair \(inputs, targets\)"),
        ({"x": X[:0], "y": LABELS[:0]}, "x has no observations"),
        ({"x": DataLoader(X)}, "y must be None"),
        ({"x": DataLoader(PAIRS), "y": None, "batch_size": 2}, "give batch_size and shuffle to it"),
        ({"x": DataLoader(PAIRS), "y": None, "validation": 0.2}, "cannot be split"),
        ({"validation": 20}, "between 0 and 1"),
        ({"validation": 0.01}, "validation has no observations"),
        ({"callbacks": [flux.EarlyStopping]}, r"Pass EarlyStopping\(...\)"),
    ],
)
def test_a_mistake_in_the_call_is_named(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        fit(**options)


SCORES = np.float32([[2, 1], [0, 3], [5, 4], [-1, 0]])
TRUTH = np.array([0, 1, 1, 1])


@pytest.mark.parametrize(
    ("prediction", "target", "threshold"),
    [
        (SCORES, TRUTH, None),
        (SCORES, flux.onehotbatch(TRUTH, range(2)), None),
        (SCORES, np.eye(2)[TRUTH] * 0.8 + 0.1, None),
        (SCORES.reshape(2, 2, 2), TRUTH.reshape(2, 2), None),
        ([0, 1, 0, 1], TRUTH, None),
        ([[0, 1], [0, 1]], TRUTH.reshape(2, 2), None),
        (SCORES.astype(int), flux.onehotbatch(TRUTH, range(2)), None),
        (np.array(list("abab")), list("abbb"), None),
        ([0.1, 0.9, 0.4, 0.6], TRUTH, None),
        ([[0.1], [0.9], [0.4], [0.6]], TRUTH, None),
        ([[-3], [0.2], [-0.1], [4]], 2 * TRUTH[:, None] - 1, 0),
        ([[0.1, 0.9], [0.4, 0.6]], TRUTH.reshape(2, 2), 0.5),
    ],
)
def test_accuracy_reads_each_form_of_prediction_and_target(prediction, target, threshold):
    assert f"{accuracy(prediction, target, threshold):.4f}" == "0.7500"


def test_accuracy_works_inside_a_step(compiled):
    def loss(model, x, y):
        return logitcrossentropy(model(x), y), {"accuracy": accuracy(model(x), y)}

    model = Dense(3, 3)
    expected = np.mean(model(X).argmax(axis=1) == LABELS)
    history = flux.train(loss, model, [(X, LABELS)], Descent(), compile=compiled)
    assert history["accuracy"] == [expected]


@pytest.mark.parametrize(
    ("prediction", "target", "complaint"),
    [
        (SCORES, TRUTH[:, None], r"of shape \(4,\), but got int64 of shape \(4, 1\)"),
        (SCORES, TRUTH + 1, "[Ll]abel 2"),
        (TRUTH, list("abbb"), "cannot compare labels"),
        (SCORES[:, :1], TRUTH, "For logits pass threshold=0"),
        (SCORES * np.nan, TRUTH, "NaN"),
        (SCORES[:0], TRUTH[:0], "needs examples"),
    ],
)
def test_accuracy_refuses_to_guess(prediction, target, complaint):
    with pytest.raises((TypeError, ValueError, IndexError, FloatingPointError), match=complaint):
        accuracy(prediction, target)


@pytest.mark.parametrize(
    ("prediction", "good", "bad", "complaint"),
    [
        ([[0.9, 0.8, 0.1]], [[1, 0, 0]], [[1, 0, 1]], "pass threshold=0.5"),
        ([[0.9, 0.8, 0.1]], [[1, 0, 0]], [[0, 0, 0]], "pass threshold=0.5"),
        ([[1, 0, 2]], [[1, 0, 2]], [[0, 1, 0]], "looks one-hot. Pass flux.onecold"),
    ],
)
def test_accuracy_refuses_a_target_with_two_readings(prediction, good, bad, complaint, staged):
    score, prediction = staged(accuracy), np.array(prediction)
    assert score(prediction, np.array(good)) == 1
    with pytest.raises(ValueError, match=complaint):
        score(prediction, np.array(bad))


def test_only_training_changes_buffers_even_after_trainmode(compiled):
    model = Chain(flux.BatchNorm(3, momentum=1), Dropout(0.5))
    flux.trainmode(model)
    flux.fit(model, X, X, flux.mse, validation=(X + 100, X), compile=compiled)
    flux.evaluate(model, X + 100, X, flux.mse, compile=compiled)
    first, second = (flux.predict(model, X + 100, compile=compiled) for _ in range(2))
    assert model[0].mean.value == pytest.approx(X.mean(axis=0), abs=1e-6)
    assert ((first == 0) != (second == 0)).any()


def test_a_numpy_scalar_leaves_the_gradients_float32(staged):
    def slopes(model, x):
        return flux.gradient(lambda model: np.sum(model(x) * np.sqrt(2)), model)[0]

    grads = staged(slopes)(Dense(3, 2), X)
    assert grads.weight.dtype == grads.bias.dtype == np.float32
    assert grads.bias == pytest.approx([10 * math.sqrt(2)] * 2)


def test_an_entry_that_an_epoch_lacks_is_nan_there():
    def loss(model, x):
        return np.sum(model(x)), {"second": 1} if opt.step == 1 else {}

    opt = flux.setup(Descent(), model := mlp())
    history = flux.train(loss, model, [X], opt, epochs=3, compile=False)
    assert history["second"] == pytest.approx([math.nan, 1, math.nan], nan_ok=True)


def test_the_plot_has_a_panel_for_each_entry_with_its_validation_curve():
    optional("matplotlib").use("agg")
    history = fit(epochs=3, validation=0.2, metrics=accuracy)
    figure = history.plot()
    optional("matplotlib.pyplot").close(figure)
    for axes, name in zip(figure.axes, ["loss", "accuracy"], strict=True):
        curves = {line.get_label(): list(line.get_ydata()) for line in axes.lines}
        assert curves == {"training": history[name], "validation": history[f"val_{name}"]}
        assert axes.get_ylabel() == name and list(axes.lines[0].get_xdata()) == [1, 2, 3]


def test_plot_says_what_it_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        fit().plot()
    with pytest.raises(ValueError, match="history is empty"):
        fit(epochs=0).plot()

"""The metrics, against scikit-learn's, alone and over the batches of an epoch."""

import functools

import numpy as np
import pytest
from support import optional

import flux
from flux import AUC, F1, R2, Precision, Recall, TopK
from flux.training.callbacks.plateau import Monitor

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(40, 4)).round(1) * 3  # with ties
ROWS, CHANCES = np.array(flux.softmax(LOGITS)), np.array(flux.sigmoid(LOGITS))
LABELS = np.sort(RNG.integers(0, 4, 40))  # so that most batches lack some classes
SEVERAL = (RNG.random((40, 4)) < 0.4).astype(int)
YES, W = SEVERAL[:, 0], RNG.random(40) * (np.arange(40) % 13 > 2)
NAMES = {Precision: "precision_score", Recall: "recall_score", F1: "f1_score"}
weighted_or_not = pytest.mark.parametrize("w", [None, W], ids=["plain", "weighted"])


@pytest.fixture
def sklearn():
    return optional("sklearn.metrics")


def no_loss(prediction, target, weights=None):
    return 0.0


def over_batches(metric, p, y, w, size, loss=no_loss):
    options = {"sample_weight": w, "batch_size": size, "compile": False}
    return flux.evaluate(flux.identity, p, y, loss, metrics={"m": metric}, **options)["m"]


def assert_gives(expected, metric, p, y, w=None):
    found = [metric(p, y, weights=w), *(over_batches(metric, p, y, w, size) for size in (3, 17))]
    assert found == pytest.approx([expected] * 3, rel=1e-9)


@weighted_or_not
@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
@pytest.mark.parametrize("metric", NAMES)
def test_averages_equal_scikit_learn(sklearn, metric, average, w):
    theirs = functools.partial(getattr(sklearn, NAMES[metric]), average=average, sample_weight=w)
    expected = theirs(LABELS, LOGITS.argmax(1))
    assert_gives(expected, metric(average), LOGITS, LABELS, w)
    assert_gives(expected, metric(average), LOGITS.argmax(1), LABELS, w)
    assert_gives(theirs(SEVERAL, LOGITS > 0), metric(average, threshold=0), LOGITS, SEVERAL, w)
    assert_gives(theirs(YES, LOGITS[:, 0] > 0), metric(average), CHANCES[:, 0], YES, w)


@pytest.mark.parametrize(
    ("p", "y", "threshold"),
    [
        (CHANCES[:, 0], YES, None),
        (CHANCES[:, :1], YES == 1, None),
        (CHANCES[:, 0], YES[:, None] * 1.0, 0.5),
        (LOGITS[:, :1], 2 * YES[:, None] - 1, 0),
        (LOGITS[:, :1] * [0, 1], YES, None),
        (LOGITS[:, :1] * [0, 1], np.eye(2)[YES], None),
        (LOGITS[:, :1] * [0, 1], flux.onehotbatch(YES, range(2)), None),
        (np.where(LOGITS[:, 0] > 0, 1, -1), 2 * YES - 1, None),
    ],
)
def test_two_classes_are_binary_by_default_in_any_form(sklearn, p, y, threshold):
    expected = sklearn.f1_score(YES, LOGITS[:, 0] > 0, sample_weight=W)
    assert_gives(expected, F1(threshold=threshold), p, y, W)
    right = sklearn.accuracy_score(YES, LOGITS[:, 0] > 0, sample_weight=W)
    if np.ndim(p) >= np.ndim(y):
        assert_gives(right, functools.partial(flux.accuracy, threshold=threshold), p, y, W)


def test_classes_that_never_occur_are_left_out_and_none_gives_each(sklearn):
    p, y = np.c_[LOGITS, np.full(40, -99)], np.minimum(LABELS, 2)
    options = {"y_true": y, "y_pred": p.argmax(1), "zero_division": 0}
    assert Recall()(p, y) == pytest.approx(sklearn.recall_score(**options, average="macro"))
    each = sklearn.precision_score(**options, average=None, labels=range(5))
    assert Precision(None)(p, y) == pytest.approx(each)
    assert np.isnan(AUC(None)(p, y)).tolist() == [False] * 3 + [True] * 2
    assert AUC()(p, y) == pytest.approx(np.nanmean(AUC(None)(p, y)))
    assert np.isnan(AUC()(CHANCES[:, 0], 0 * YES))


@weighted_or_not
@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_auc_equals_scikit_learn(sklearn, average, w):
    theirs = functools.partial(sklearn.roc_auc_score, average=average, sample_weight=w)
    assert_gives(theirs(YES, LOGITS[:, 0]), AUC(average), LOGITS[:, :1], YES, w)
    assert_gives(theirs(SEVERAL, LOGITS), AUC(average), LOGITS, SEVERAL, w)
    expected = theirs(LABELS, ROWS, multi_class="ovr")
    assert_gives(expected, AUC(average), ROWS, flux.onehotbatch(LABELS, range(4)), w)
    assert_gives(expected, AUC(average), LOGITS, LABELS, w)
    assert_gives(expected, AUC(average), LOGITS, np.eye(4)[LABELS], w)


@weighted_or_not
def test_top_k_and_r2_equal_scikit_learn(sklearn, w):
    for k in 1, 3:
        expected = sklearn.top_k_accuracy_score(LABELS, LOGITS, k=k, sample_weight=w)
        assert_gives(expected, TopK(k), LOGITS, LABELS, w)
    for p, y in (LOGITS, ROWS), (LOGITS[:, :1], LABELS), (1e5 + ROWS[:, 0], 1e5 + CHANCES[:, 0]):
        assert_gives(sklearn.r2_score(y, p, sample_weight=w), R2(), p, y, w)
    assert_gives(1, R2(), np.full(40, 0.1), np.full(40, 0.1), w)
    assert_gives(0, R2(), ROWS[:, 0], np.full(40, 0.1), w)


def test_scikit_learns_own_metrics_get_the_weights(sklearn):
    expected = sklearn.mean_absolute_error(ROWS, LOGITS, sample_weight=W)
    for metric in (
        sklearn.mean_absolute_error,
        flux.batchwise(sklearn.mean_absolute_error),
        flux.mae,
    ):
        assert over_batches(metric, LOGITS, ROWS, W, 3) == pytest.approx(expected)


@pytest.mark.parametrize("make", [F1, AUC, functools.partial(TopK, 2), None])
def test_ignored_positions_may_hold_nan_and_the_loss_says_which_they_are(make):
    metric = make() if make else flux.accuracy
    expected = metric(LOGITS[W > 0], LABELS[W > 0])
    p, y = np.where(W[:, None] > 0, LOGITS, np.nan), np.where(W > 0, LABELS, -100)
    p, y = p.reshape(20, 2, 4), y.reshape(20, 2)
    told = make(ignore_index=-100) if make else functools.partial(metric, ignore_index=-100)
    assert_gives(expected, told, p, y)
    assert_gives(expected, metric, p, y, y >= 0)
    loss = functools.partial(flux.logitcrossentropy, ignore_index=-100)
    assert over_batches(metric, p, y, None, 1, loss) == pytest.approx(expected)


def test_the_loss_shows_that_small_outputs_are_logits():
    logits, loss = CHANCES / 2, flux.logitbinarycrossentropy  # all say yes
    assert over_batches(Recall(), logits, SEVERAL, None, 7, loss) == 1
    found = over_batches(flux.accuracy, logits[:, 0], YES, None, 7, loss)
    assert found == pytest.approx(YES.mean())


def test_history_keys_are_in_lower_case_and_callbacks_want_them_high():
    metrics = [Precision(), Recall(), F1(), AUC(), TopK(2)]
    options = {"metrics": metrics, "validation": (LOGITS, LABELS), "compile": False}
    history = flux.fit(flux.Dense(4, 4), LOGITS, LABELS, flux.logitcrossentropy, **options)
    names = ["precision", "recall", "f1", "auc", "topk"]
    assert list(history)[1:6] == names
    for name in *names, "r2", "val_kind_f1":
        assert Monitor(name, None).beats(0.9, 0.8)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: F1()(LOGITS[:, 0], YES), "For logits pass threshold=0"),
        (lambda: F1(threshold=0)(flux.sigmoid(LOGITS), SEVERAL), "pass threshold=0.5"),
        (lambda: F1()(CHANCES, SEVERAL), "several or none.*threshold=0.5"),
        (lambda: F1()(SEVERAL, SEVERAL), "rows of 0 and 1"),
        (lambda: F1(threshold=0.5)(ROWS, LABELS), "a target for each output"),
        (lambda: F1("binary")(LOGITS, LABELS), "got 4 classes"),
        (lambda: F1("mean"), "for average"),
        (lambda: F1()(LABELS, ROWS), "The prediction comes first"),
        (lambda: F1()(LOGITS, LABELS - 1), "Label -1 is out of range"),
        (lambda: F1()(LOGITS * np.nan, LABELS), "NaN"),
        (lambda: F1()(LOGITS, LABELS, -W), "finite weights"),
        (lambda: AUC()(CHANCES[:, 0], LABELS), "labels of 0 and 1"),
        (lambda: TopK()(CHANCES[:, 0], YES), "a score for each class"),
        (lambda: R2()(LOGITS, LABELS), "of one shape"),
        (lambda: over_batches(F1, LOGITS, LABELS, None, 9), r"Pass flux.F1\(\)"),
        (lambda: over_batches(F1(None), LOGITS, LABELS, None, 9), "give it an average"),
        (lambda: flux.confusion_matrix(LOGITS, LABELS, "abc"), "3 classes for a prediction"),
    ],
)
def test_a_metric_refuses_to_guess(call, complaint):
    with pytest.raises((TypeError, ValueError, IndexError), match=complaint):
        call()


@weighted_or_not
def test_the_confusion_matrix_equals_scikit_learn(sklearn, w):
    expected = sklearn.confusion_matrix(LABELS, LOGITS.argmax(1), sample_weight=w)
    names = np.array(["ant", "bee", "cat", "dog"])
    for p, y in (LOGITS, LABELS), (ROWS, np.eye(4)[LABELS]), (names[ROWS.argmax(1)], names[LABELS]):
        matrix = flux.confusion_matrix(p, y, weights=w)
        assert matrix.dtype == expected.dtype and np.allclose(matrix, expected)
    assert matrix.classes == names.tolist() and np.isscalar(matrix.sum())


def test_the_confusion_matrix_is_plotted_with_its_names():
    optional("matplotlib").use("agg")
    matrix = flux.confusion_matrix([0.1, 0.9, 0.8], [0, 0, 1], ["no", "$y^$"])
    figure = (matrix / matrix.sum(1, keepdims=True)).plot()
    optional("matplotlib.pyplot").close(figure)
    axes = figure.axes[0]
    assert [text.get_text() for text in axes.texts] == ["0.5", "0.5", "0", "1"]
    for labels in axes.get_xticklabels(), axes.get_yticklabels():
        assert [label.get_text() for label in labels] == ["no", "$y^$"]
        assert not labels[1].get_parse_math()


@pytest.mark.parametrize("compile", [False, True])
def test_metrics_learn_the_label_that_a_lambda_ignores(compile):
    x, y = np.float32([[9, 0, 0], [0, 9, 0], [0, 0, 9], [0, 9, 0]]), np.array([0, 0, 2, 1])

    def figures(loss, metrics):
        model = flux.Dense(np.eye(3, dtype=np.float32))
        return flux.evaluate(model, x, y, loss, metrics=metrics, compile=compile)

    def reshaping(p, y):
        return flux.logitcrossentropy(p, y.reshape(-1), ignore_index=0)

    metrics = [flux.accuracy, flux.F1()]
    found = figures(lambda p, y: flux.logitcrossentropy(p, y, ignore_index=0), metrics)
    assert found == figures(functools.partial(flux.logitcrossentropy, ignore_index=0), metrics)
    assert found["accuracy"] == 1
    for metric in metrics:
        with pytest.raises(ValueError, match="cannot tell which"):
            figures(reshaping, metric)
    assert figures(reshaping, functools.partial(flux.accuracy, ignore_index=0))["accuracy"] == 1

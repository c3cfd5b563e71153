"""Weights in training: batches, windows and outputs must all add up to one large batch."""

import functools

import numpy as np
import pytest
from support import optional

import flux
from flux import AccumGrad, DataLoader, Descent, OptimiserChain, logitcrossentropy, mse

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 12, 3))
LABELS = np.array([0, 1, 2, 0, 0, 0, 1, 0, 0, 2, 0, 1])
W = np.array([0, 0, 0, 1, 5, 2, 0.1, 0, 3, 1, 1, 7])
PADDED = np.where(np.isin(np.arange(12), [1, 6, 7, 8]), -100, LABELS)
ignoring = functools.partial(logitcrossentropy, ignore_index=-100)


def dense(outputs=3):
    flux.seed(0)
    return flux.f64(flux.Dense(3, outputs))


def flat(model):
    return flux.destructure(model)[0]


def in_place(m, x, y, labels, w):
    total = np.mean(m(x) ** 2)
    total += ignoring(m(x), labels)
    total /= 2
    return total


def with_entries(m, x, y, labels, w):
    p = m(x)
    parts = {"class": ignoring(p, labels), "value": flux.detach(mse(p, y, weights=w))}
    entries = parts | {"right": flux.accuracy(p, labels, ignore_index=-100), "plain": mse(p, y)}
    return parts["class"], entries | {"f1": flux.F1(ignore_index=-100)(p, labels, w)}


ONE_DENOMINATOR = {
    "weights": lambda m, x, y, labels, w: mse(m(x), y, weights=w),
    "ignored": lambda m, x, y, labels, w: ignoring(m(x), labels),
    "by hand": lambda m, x, y, labels, w: 1 - flux.weighted_mean(np.cos(m(x)), w) / 3,
    "penalty": lambda m, x, y, labels, w: ignoring(m(x), labels) + 0.1 * np.sum(m.weight**2),
    "alike": lambda m, x, y, labels, w: mse(m(x), y, weights=w) + flux.mae(m(x), x, weights=w),
    "checkpoint": lambda m, x, y, labels, w: flux.checkpoint(ignoring)(m(x), labels),
    "entries": with_entries,
}
SEVERAL = {
    "two": lambda m, x, y, labels, w: 2 * ignoring(m(x), labels) + mse(m(x), y, weights=w),
    "stacked": lambda m, x, y, labels, w: np.mean(
        np.stack([mse(m(x), y), ignoring(m(x), labels), mse(m(x), y, weights=w)])
    ),
    "in place": in_place,
}
LOSSES = ONE_DENOMINATOR | SEVERAL


def batches(size):
    return DataLoader((X, Y, PADDED, W), size)


def trained(name, size, *rules, compile=False, epochs=2):
    rule, model = OptimiserChain(*rules, flux.Adam(0.1, eps=1)), dense()
    flux.train(LOSSES[name], model, batches(size), rule, epochs, compile=compile)
    return flat(model)


@pytest.mark.parametrize("name", LOSSES)
def test_the_figures_of_an_epoch_are_those_of_one_batch(name):
    result = LOSSES[name](dense(), X, Y, PADDED, W)
    expected = {"loss": result[0], **result[1]} if name == "entries" else {"loss": result}
    history = flux.train(
        LOSSES[name], dense(), batches(3), Descent(0), 1, batches(5), compile=False
    )
    for prefix in "", "val_":
        found = {key: history[prefix + key][0] for key in expected}
        assert found == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(("size", "windows"), [(3, [4]), (5, [9]), (3, [2, 2])], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_a_window_gives_the_step_of_one_batch(name, size, windows):
    accumulated = trained(name, size, *map(AccumGrad, windows))
    assert accumulated == pytest.approx(trained(name, 12), rel=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two", "entries"])
def test_so_does_a_compiled_one(name, native):
    assert trained(name, 3, AccumGrad(4), compile=True) == pytest.approx(trained(name, 12), 1e-11)


@pytest.mark.parametrize("name", LOSSES)
def test_train_step_weighs_a_window_or_says_that_it_cannot(name):
    opt = flux.setup(OptimiserChain(AccumGrad(4), flux.Adam(0.1, eps=1)), model := dense())

    def steps():
        return [flux.train_step(LOSSES[name], model, batch, opt, False) for batch in batches(3)]

    if name in SEVERAL:
        with pytest.raises(ValueError, match=r"different denominators.*Use flux.train"):
            steps()
        assert opt.step == 0
        return
    last = steps()[-1]
    figures = [last[0], *last[1].values()] if name == "entries" else [last]
    assert all(isinstance(figure, float) for figure in figures)
    assert flat(model) == pytest.approx(trained(name, 12, epochs=1), rel=1e-11)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_train_step_returns_plain_figures(compiled):
    expected = with_entries(model := dense(), X, Y, PADDED, W)
    opt = flux.setup(Descent(), model)
    loss, entries = flux.train_step(with_entries, model, (X, Y, PADDED, W), opt, compiled)
    assert loss == pytest.approx(expected[0]) and entries == pytest.approx(expected[1])


def test_a_window_in_which_nothing_counts_follows_its_penalty():
    def run(size, *rules):
        data, model = DataLoader((X, Y, 0 * LABELS - 100, W), size), dense()
        opt = flux.setup(OptimiserChain(*rules, Descent(1)), model)
        losses = [flux.train_step(LOSSES["penalty"], model, batch, opt, False) for batch in data]
        return np.append(flat(model), losses[0])

    assert run(4, AccumGrad(3)) == pytest.approx(run(12))


def test_looking_ahead_survives_a_generator_that_fills_one_array():
    def reused():
        memory = [np.empty_like(part[:3]) for part in (X, Y, PADDED, W)]
        for batch in batches(3):
            for place, part in zip(memory, batch, strict=True):
                place[...] = part
            yield memory

    rule = OptimiserChain(AccumGrad(4), flux.Adam(0.1, eps=1))
    flux.train(LOSSES["two"], model := dense(), reused(), rule, compile=False)
    assert flat(model) == pytest.approx(trained("two", 12, epochs=1), rel=1e-11)


@pytest.mark.parametrize("stop", [2, 4])
def test_a_run_resumes_inside_a_window_with_its_figures(stop, tmp_path):
    def loss(m, x, y, labels, w):
        p = m(x)
        metrics = {"auc": flux.AUC(ignore_index=-100), "f1": flux.F1(ignore_index=-100)}
        entries = {name: f(p, labels, w) for name, f in metrics.items()}
        return LOSSES["two"](m, x, y, labels, w), entries | {"r2": flux.R2()(p, y, w)}

    def run(callback=id, path=None):
        opt = flux.setup(OptimiserChain(AccumGrad(3), flux.Adam(0.1)), model := dense())
        seen = []
        watch = type("Watch", (), {"on_epoch": lambda _, run: seen.append(run._figures())})()
        if path:
            flux.load(path, model, opt)
        epochs = 1 if path and stop == 4 else 2
        flux.train(
            loss, model, list(batches(3)), opt, epochs, None, [callback, watch], compile=False
        )
        return seen, flat(model).tolist()

    path = tmp_path / "run.h5"
    assert run(lambda r: r.step == stop and flux.save(path, r.model, r.opt)) == run(path=path)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_weighted_loss_works_inside_other_transformations(compiled):
    def loss(m, x, y, labels, w):
        (inner,) = flux.gradient(lambda m: mse(m(x), y, weights=w), m)
        each = flux.vmap(lambda p, y: mse(p, y, weights=np.abs(y)))(m(x), y)
        return np.sum(inner.weight**2) + np.mean(each) + np.sqrt(ignoring(m(x), labels))

    value, (slopes,) = flux.withgradient(lambda m: loss(m, X, Y, PADDED, W), model := dense())
    expected = model.weight - slopes.weight
    found = flux.train_step(loss, model, (X, Y, PADDED, W), flux.setup(Descent(1), model), compiled)
    assert found == pytest.approx(value) and model.weight == pytest.approx(expected)


def evaluate(y=LABELS, loss=logitcrossentropy, model=None, x=X, **options):
    return flux.evaluate(model or dense(), x, y, loss, batch_size=5, compile=False, **options)


def fit(x=X, y=LABELS, loss=logitcrossentropy, model=None, **options):
    return flux.fit(model or dense(), x, y, loss, Descent(0), compile=False, **options)


def own_mean(logits, labels):
    return -np.mean(np.take_along_axis(flux.logsoftmax(logits), labels[..., None], -1))


@pytest.mark.parametrize(
    "loss",
    [
        logitcrossentropy,
        own_mean,
        lambda p, y, sample_weight: (
            np.sum(logitcrossentropy(p, y, agg=flux.identity) * sample_weight)
            / (np.sum(sample_weight) + 1e-12)
        ),
        lambda p, y: logitcrossentropy(p, y),
        lambda p, y: logitcrossentropy(p, y, agg=flux.identity),
        lambda y_true, y_pred, weights=None: logitcrossentropy(y_pred, y_true, weights=weights),
    ],
)
@pytest.mark.parametrize("shape", [(12,), (6, 2)], ids=["examples", "positions"])
def test_sample_weight_reaches_any_loss_and_the_metrics(loss, shape):
    x, y, w, p = X.reshape(*shape, 3), LABELS.reshape(shape), W.reshape(shape), dense()(X)
    expected = {
        "loss": logitcrossentropy(p, LABELS, weights=W),
        "accuracy": np.average(p.argmax(1) == LABELS, weights=W),
    }
    options = {"metrics": flux.accuracy, "sample_weight": w}
    assert evaluate(y, loss, x=x, **options) == pytest.approx(expected)
    history = fit(x, y, loss, batch_size=2, validation=(x, y, w), **options)
    assert [each for (each,) in history.values()] == pytest.approx([*expected.values()] * 2)


def test_a_loss_that_does_not_divide_by_its_weights_counts_by_rows():
    def loss(p, y, weights):
        return np.mean(logitcrossentropy(p, y, agg=flux.identity) * weights)

    expected = loss(dense()(X), LABELS, W)
    assert evaluate(loss=loss, sample_weight=W)["loss"] == pytest.approx(expected)


def test_a_compiled_fit_weighs_as_an_eager_one_does(native):
    def run(compile):
        options = {"sample_weight": W, "class_weight": "balanced", "metrics": flux.F1()}
        history = flux.fit(model := dense(), X, PADDED, ignoring, compile=compile, **options)
        return [*flat(model), *history["loss"], *history["f1"]]

    assert run(True) == pytest.approx(run(False), rel=1e-12)


def test_each_way_to_pass_weights_gives_the_same():
    def run(x, y, **options):
        history = flux.fit(model := dense(), x, y, own_mean, compile=False, **options)
        return [*flat(model), *history["loss"], *history["val_loss"]]

    first, rest = (X[:8], LABELS[:8], W[:8]), (X[8:], LABELS[8:], W[8:])
    expected = pytest.approx(run(X, LABELS, sample_weight=W, validation=1 / 3))
    pairs = list(zip(X, LABELS, strict=True))
    assert run(pairs, None, sample_weight=W.tolist(), validation=1 / 3) == expected
    assert run(*first[:2], sample_weight=W[:8], validation=list(rest)) == expected
    assert run(DataLoader(first, 8), None, validation=DataLoader(rest, 4)) == expected


@pytest.mark.parametrize("y", [LABELS, np.eye(3)[LABELS], flux.onehotbatch(LABELS, range(3))])
@pytest.mark.parametrize("loss", [logitcrossentropy, lambda p, y: logitcrossentropy(p, y)])
def test_class_weight_weighs_the_loss_alone(loss, y):
    p, balanced = dense()(X), 12 / (3 * np.bincount(LABELS))
    for given, by_class in ({0: 0.5, 2: 4}, np.array([0.5, 1, 4])), ("balanced", balanced):
        expected = logitcrossentropy(p, LABELS, weights=by_class[LABELS])
        figures = evaluate(y, loss, class_weight=given, metrics=flux.accuracy)
        assert figures == pytest.approx({"loss": expected, "accuracy": flux.accuracy(p, LABELS)})
    both = logitcrossentropy(p, LABELS, weights=W * np.array([1, 3, 1])[LABELS])
    assert evaluate(y, loss, class_weight={1: 3}, sample_weight=W)["loss"] == pytest.approx(both)


@pytest.mark.parametrize(
    ("loss", "no", "outputs"),
    [(flux.logitbinarycrossentropy, 0, 1), (flux.hinge_loss, -1, 1), (flux.hinge_loss, -1, 3)],
)
def test_class_weight_takes_binary_targets(loss, no, outputs):
    model, is_yes = dense(outputs), Y[:, :outputs] > 0.5
    y = np.where(is_yes, 1.0, no)
    for given, ratio in ({no: 1, 1: 5}, 5), ("balanced", np.sum(~is_yes) / np.sum(is_yes)):
        expected = loss(model(X), y, weights=np.where(is_yes, ratio, 1))
        assert evaluate(y, loss, model, class_weight=given)["loss"] == pytest.approx(expected)


def test_balanced_counts_the_training_part_and_no_padding():
    compute = optional("sklearn.utils.class_weight").compute_class_weight
    real = PADDED[:9][PADDED[:9] >= 0]
    given = dict(zip([0, 2], compute("balanced", classes=np.array([0, 2]), y=real), strict=True))
    options = {"loss": ignoring, "validation": (X[9:], PADDED[9:])}
    expected = fit(X[:9], PADDED[:9], class_weight=given, **options)
    lazy = DataLoader(flux.mapobs(tuple, (X[:9], PADDED[:9])), 4, shuffle=True)
    for x, y in (X[:9], PADDED[:9]), (lazy, None):
        history = fit(x, y, class_weight="balanced", **options)
        assert history == {name: pytest.approx(values) for name, values in expected.items()}


class TwoHeads(flux.Layer):
    def __init__(self, pack=lambda kind, price: {"price": price, "kind": kind}):
        self.kind, self.price, self.pack = dense(), dense(), pack

    def __call__(self, x):
        return self.pack(self.kind(x), self.price(-x))


HEADS = {"kind": ignoring, "price": mse}


@pytest.mark.parametrize("as_tuple", [False, True])
def test_each_output_has_its_loss_weights_and_metrics(as_tuple):
    def run(size, *rules):
        model = TwoHeads(lambda *parts: parts) if as_tuple else TwoHeads()
        history = flux.fit(
            model,
            X,
            (PADDED, Y) if as_tuple else {"kind": PADDED, "price": Y},
            HEADS,
            OptimiserChain(*rules, Descent(0.5)),
            batch_size=size,
            loss_weights={"price": 0.25},
            sample_weight={"price": W},
            class_weight={"kind": {2: 3}},
            metrics={"kind": [flux.accuracy, flux.F1()], "price": flux.R2()},
            compile=False,
        )
        return {name: figure for name, (figure,) in history.items()}, flat(model)

    kind, price = dense()(X), dense()(-X)
    parts = ignoring(kind, PADDED, weights=1 + 2 * (PADDED == 2)), mse(price, Y, weights=W)
    expected = {
        "loss": parts[0] + parts[1] / 4,
        "kind_loss": parts[0],
        "price_loss": parts[1],
        "kind_accuracy": flux.accuracy(kind[PADDED >= 0], PADDED[PADDED >= 0]),
        "kind_f1": flux.F1()(kind[PADDED >= 0], PADDED[PADDED >= 0]),
        "price_r2": flux.R2()(price, Y, W),
    }
    figures, weights = run(5, AccumGrad(3))
    assert figures == pytest.approx(expected) and list(figures) == list(expected)
    assert weights == pytest.approx(run(12)[1], rel=1e-11)


BOTH = {"model": TwoHeads(), "loss": HEADS, "y": {"kind": PADDED, "price": Y}}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"sample_weight": [1, 2, 3]}, "each of the 12 examples, but has 3.*class_weight="),
        ({"sample_weight": {0: 1.0}}, "but is 1.0.*class_weight="),
        ({"sample_weight": W - 1}, "finite weights of 0 or more"),
        ({"sample_weight": 0 * W}, "all zeros"),
        ({"sample_weight": np.ones((12, 3))}, r"of shape \(12,\), but got \(12, 3\)"),
        ({"x": DataLoader((X, LABELS)), "y": None, "sample_weight": W}, "let the loader give"),
        ({"sample_weight": W, "loss": lambda p, y: np.sqrt(np.mean(p**2))}, "not a mean over"),
        ({"class_weight": [1, 2, 3]}, r"dict\(enumerate"),
        ({"class_weight": {3: 1}}, "classes run from 0 to 2"),
        ({"class_weight": {"cat": 1}}, "numbers of classes"),
        ({"class_weight": {0: -1}}, "finite weights of 0 or more"),
        ({"class_weight": "balanced", "y": Y, "loss": mse}, "does not sum to 1"),
        ({"class_weight": {1: 2}, "y": Y[:, :1] * 9, "loss": mse, "model": dense(1)}, "regression"),
        ({"loss_weights": {"a": 1}}, "needs a dict of losses"),
        ({"loss": HEADS}, "the model returned one array"),
        (BOTH | {"y": {"kind": PADDED}}, r"y is a dict of \['kind'\]"),
        (BOTH | {"loss_weights": {"cost": 1}}, "no loss for 'cost'"),
        (BOTH | {"sample_weight": {"cost": W}}, "no loss for 'cost'"),
        (BOTH | {"metrics": {"cost": [flux.mae]}}, "no loss for 'cost'"),
        (BOTH | {"metrics": {"right": flux.accuracy}}, "no loss for 'right'"),
        ({"loss": lambda p, y: 1 - flux.F1()(p, y)}, "F1 has no value yet"),
        (BOTH | {"class_weight": "balanced"}, "a dict by the same names"),
    ],
)
def test_a_mistake_about_weights_is_named(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        fit(**options)


@pytest.mark.parametrize(("batch_size", "compiled"), [(1, False), (4, False), (4, True)])
@pytest.mark.parametrize("shape", [(12,), (12, 3)])
def test_a_lambda_that_ignores_labels_is_weighed_as_a_partial_is(batch_size, compiled, shape):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(*shape, 2)), rng.integers(-1, 3, shape)
    y[:4] = -1
    options = {"sample_weight": rng.random(12), "batch_size": batch_size, "shuffle": False}
    ignoring = functools.partial(logitcrossentropy, ignore_index=-1)

    def trained(loss, compiled):
        flux.seed(0)
        model, rule = flux.Dense(2, 3), OptimiserChain(AccumGrad(3), Descent(0.5))
        history = flux.fit(model, x, y, loss, rule, compile=compiled, **options)
        return [*history["loss"], *model.weight.ravel()]

    found = trained(lambda p, y: ignoring(p, y), compiled and len(shape) == 1)
    np.testing.assert_allclose(found, trained(ignoring, False), rtol=1e-5)


def test_padded_steps_with_targets_must_be_marked():
    x, y, lengths = flux.randn32(3, 5, 2), np.ones((3, 5), int), np.array([5, 2, 3])
    model, real = flux.GRU(2, 4), np.arange(5) < lengths[:, None]
    evaluate = functools.partial(flux.evaluate, model, flux.Padded(x, lengths), compile=False)
    with pytest.raises(ValueError, match="would count the padding"):
        evaluate(y, logitcrossentropy)
    wanted = pytest.approx(logitcrossentropy(model(x)[real], y[real]), rel=1e-5)
    assert evaluate(y, logitcrossentropy, sample_weight=real)["loss"] == wanted
    ignoring = functools.partial(logitcrossentropy, ignore_index=-1)
    assert evaluate(np.where(real, y, -1), ignoring)["loss"] == wanted


@pytest.mark.parametrize("steps", [4, 5])
def test_metrics_find_the_classes_where_the_loss_does(steps):
    rng = np.random.default_rng(0)
    scores, y = rng.normal(size=(9, 4, steps)), rng.integers(0, 4, (9, steps))
    loss = functools.partial(logitcrossentropy, axis=1)
    options = {"metrics": [flux.accuracy, flux.F1("micro")], "batch_size": 2, "compile": False}
    figures = flux.evaluate(flux.Chain(), scores, y, loss, **options)
    assert [figures["accuracy"], figures["f1"]] == pytest.approx(
        [np.mean(scores.argmax(1) == y)] * 2
    )

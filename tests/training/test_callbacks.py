"""The ready-made callbacks, the triggers, and resuming in the middle of an epoch."""

import csv
import json
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import flux
from flux import (
    Adam,
    BatchNorm,
    Chain,
    Checkpoint,
    CSVLogger,
    DataLoader,
    Dense,
    Dropout,
    EarlyStopping,
    ReduceLROnPlateau,
)

X = np.cos(np.arange(36, dtype=np.float32) ** 2).reshape(12, 3)


def network():
    return Chain(Dense(3, 3), BatchNorm(3), Dropout(0.1))


def loss(model, x, y):
    return flux.mse(model(x), y)


def flat(model):
    return flux.destructure(model, state=True)[0]


def scripted(scores, *callbacks, name="val_loss", rule=None, model=None):
    """Train for two steps an epoch, while the entry ``name`` goes through ``scores``."""
    seen = SimpleNamespace(model=model or network(), weights=[], rates=[])

    def report(run):
        run.history.setdefault(name, []).append(scores[run.epoch - 1])
        seen.weights.append(flat(run.model))
        seen.rates.append(run.opt.rules[0].lr)

    callbacks = [SimpleNamespace(on_epoch=report), *callbacks]
    data, rule = [(X, X)] * 2, rule or Adam(1.0)
    seen.history = flux.train(
        loss, seen.model, data, rule, len(scores), None, callbacks, False, False
    )
    return seen


@pytest.mark.parametrize(
    ("scores", "options", "last", "best"),
    [
        ([3, 2, 2, 4, 0], {}, 4, 2),
        ([3, 4, 2, 4, 1, 4, 4, 0], {}, 7, 5),
        ([3, 1, 2], {}, 3, 2),
        ([3, 2, 1], {}, 3, 3),
        ([3, 2.9, 2.8, 0], {"min_dist": 0.5}, 3, 1),
        ([3, math.nan, math.nan, 0], {}, 3, 1),
        ([1, 3, 2, 2, 9], {"mode": "max"}, 4, 2),
        ([1, 3, 2, 2, 9], {"monitor": "val_accuracy"}, 4, 2),
    ],
)
def test_early_stopping_ends_with_the_best_weights_and_statistics(scores, options, last, best):
    stopper = EarlyStopping(patience=2, **options)
    for _ in range(2):  # it starts afresh in each run
        seen = scripted(scores, stopper, name=options.get("monitor", "val_loss"))
        assert (len(seen.weights), stopper.best_epoch) == (last, best)
        assert_array_equal(flat(seen.model), seen.weights[best - 1])


def test_early_stopping_may_keep_the_last_weights():
    seen = scripted([1, 2, 3], EarlyStopping(patience=1, restore_best=False))
    assert_array_equal(flat(seen.model), seen.weights[1])


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.125]),
        ({"cooldown": 1}, [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]),
        ({"min_lr": 0.4}, [1, 1, 1, 0.5, 0.5, 0.4, 0.4, 0.4]),
    ],
)
def test_the_rate_falls_on_each_plateau(options, rates):
    assert scripted([1] * 8, ReduceLROnPlateau(factor=0.5, patience=2, **options)).rates == rates


def test_the_rate_stays_while_there_is_progress():
    assert scripted([5, 6, 4, 6, 3, 6], ReduceLROnPlateau(patience=2)).rates == [1] * 6


def test_a_checkpoint_keeps_the_best_even_over_a_later_worse_run(tmp_path):
    keeper = Checkpoint(tmp_path / "best.h5", "val_loss")
    seen = scripted([3, 1, 2], keeper)
    scripted([2], keeper, model=seen.model)
    assert_array_equal(flat(flux.load(tmp_path / "best.h5", network())), seen.weights[1])


@pytest.mark.parametrize("is_reset", [False, "to the same weights", "to others"])
def test_callbacks_start_afresh_for_each_fold(is_reset, tmp_path):
    callbacks = Checkpoint(tmp_path / "best.h5", "val_loss"), CSVLogger(tmp_path / "log.csv")
    model, start = network(), network()
    for scores in [3, 1, 2], [6, 5, 7]:
        start = network() if is_reset == "to others" else start
        seen = scripted(
            scores, *callbacks, model=flux.loadmodel(model, start) if is_reset else None
        )
        assert_array_equal(flat(flux.load(tmp_path / "best.h5", network())), seen.weights[1])
    assert [row[0] for row in rows(tmp_path / "log.csv")[1:]] == list("123123")


def test_a_checkpoint_keeps_the_best_when_training_goes_on_from_it_or_after_ctrl_c(tmp_path):
    def interrupt(run):
        raise KeyboardInterrupt

    keeper = Checkpoint(path := tmp_path / "best.h5", "val_loss")
    seen = scripted([3, 1, 2], keeper)
    scripted([2], keeper, model=flux.load(path, seen.model))
    with pytest.raises(KeyboardInterrupt):
        scripted([2], keeper, interrupt, model=seen.model)
    scripted([2], keeper, model=seen.model)
    assert_array_equal(flat(flux.load(path, network())), seen.weights[1])


def test_files_hold_what_a_later_callback_adds_in_that_epoch(tmp_path):
    def add(run):
        if run.epoch != 3:
            run.history.setdefault("f1", []).append(10 * run.epoch)

    keeper = Checkpoint(tmp_path / "{epoch}-{f1}.h5", "f1", mode="max")
    scripted([1] * 4, CSVLogger(tmp_path / "log.csv"), keeper, SimpleNamespace(on_epoch=add))
    assert [row[-1] for row in rows(tmp_path / "log.csv")] == ["f1", "10", "20", "", "40"]
    assert {path.stem for path in tmp_path.glob("*.h5")} == {"1-10", "2-20", "4-40"}


def test_the_log_has_an_entry_that_is_added_after_each_step(tmp_path):
    def add(run):
        run.history.setdefault("latest", []).append(run.step)

    scripted([1, 1], add, CSVLogger(tmp_path / "log.csv"))
    assert [row[2] for row in rows(tmp_path / "log.csv")] == ["latest", "2", "4"]


def test_a_checkpoint_is_not_affected_by_the_restoring_of_the_best_weights(tmp_path):
    seen = scripted([1, 2], EarlyStopping(patience=1), Checkpoint(tmp_path / "last.h5"))
    assert_array_equal(flat(flux.load(tmp_path / "last.h5", network())), seen.weights[1])


def test_checkpoints_are_named_by_epoch_step_and_figures(tmp_path):
    by_epoch = Checkpoint(tmp_path / "new" / "{epoch:02}-{val_loss:.1f}.h5")
    scripted([0.5, 0.25], by_epoch, Checkpoint(tmp_path / "new" / "{step}.h5", steps=3))
    names = {path.stem for path in (tmp_path / "new").iterdir()}
    assert names == {"01-0.5", "02-0.2", "2", "3", "4"}


def rows(path):
    return list(csv.reader(path.read_text().splitlines()))


def test_the_log_has_a_row_as_soon_as_each_epoch_ends(tmp_path):
    path, lengths = tmp_path / "log.csv", []
    path.write_text("stale\n")
    reader = SimpleNamespace(on_epoch=lambda run: lengths.append(len(rows(path))))
    first, second = scripted([7, 8], CSVLogger(path), reader).history["loss"]
    assert lengths == [2, 3]
    assert rows(path) == [
        ["epoch", "step", "loss", "val_loss"],
        ["1", "2", repr(first), "7"],
        ["2", "4", repr(second), "8"],
    ]


def test_an_appended_log_numbers_on_and_gains_columns(tmp_path):
    logger = CSVLogger(path := tmp_path / "log.csv")
    scripted([8], logger, model=scripted([7], logger).model)
    scripted([9], CSVLogger(path, append=True), name="a,b")
    expected = [["epoch", "val_loss", "a,b"], ["1", "7", ""], ["2", "8", ""], ["3", "", "9"]]
    assert [[row[0], *row[3:]] for row in rows(path)] == expected
    path.write_text("name,age\n")
    with pytest.raises(ValueError, match="not a training log"):
        scripted([1], CSVLogger(path, append=True))
    assert path.read_text() == "name,age\n"


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: scripted([1], EarlyStopping(), name="x"), r"no 'val_loss'.*\['loss', 'x'\]"),
        (lambda: scripted([1], ReduceLROnPlateau(), rule=Adam(lambda k: 0.1)), "schedule"),
        (lambda: scripted([1], Checkpoint("{f1}.h5")), "may name epoch, step, loss, val_loss"),
        (lambda: EarlyStopping("val_brier"), "mode='min' or mode='max'"),
        (lambda: EarlyStopping("d2_absolute_error_score"), "mode='min' or mode='max'"),
        (lambda: EarlyStopping(5), "monitor names an entry"),
        (lambda: EarlyStopping(patience=-1), "at least 0"),
        (lambda: ReduceLROnPlateau(factor=2), "between 0 and 1"),
        (lambda: Checkpoint("a.h5", "loss", steps=5), "would overwrite the best"),
        (lambda: Checkpoint("{loss}.h5", steps=5), "may name epoch, step in"),
        (lambda: flux.patience(bool, 0), "at least 1"),
        (lambda: flux.plateau(0.5, 2), "watches a function"),
    ],
)
def test_a_mistake_in_a_callback_is_named(call, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        call()


@pytest.mark.parametrize(
    ("make", "scores", "expected"),
    [
        (lambda: flux.patience(bool, 2), [1, 0, 1, 1, 1, 0], "...xx."),
        (lambda: flux.early_stopping(float, 2), [3, 4, 3, 4, 3.5, 2], "....x."),
        (lambda: flux.early_stopping(float, 2), [3, math.nan, math.nan, 2], "..x."),
        (lambda: flux.early_stopping(float, 2, min_dist=1), [3, 2.4, 1.8, 0], "..x."),
        (lambda: flux.early_stopping(float, 1, lambda a, b: b - a, 0), [1, 2, 1], "..x"),
        (lambda: flux.plateau(float, 2, min_dist=0.5), [1, 5, 5.4, 5.8, 9, 9], "...x.."),
    ],
)
def test_a_trigger_fires_after_enough_hits_in_a_row(make, scores, expected):
    trigger = make()
    assert "".join(".x"[trigger(score)] for score in scores) == expected


@pytest.mark.parametrize("stop", [1, 3, 5])
@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "rng": 7, "num_workers": 2},
        lambda: {"shuffle": True, "rng": np.random.Generator(np.random.MT19937(7))},
    ],
    ids=["in order", "shuffled", "prefetched", "another generator"],
)
def test_a_run_resumed_at_any_step_is_bit_identical(stop, options, compiled, tmp_path):
    def run(seed, epochs, callbacks=(), resume=None):
        flux.seed(seed)
        opt = flux.setup(Adam(0.1), model := network())
        if resume:
            flux.load(resume, model, opt)
        data, held_out = DataLoader((X, -X), 4, **options()), DataLoader((X, X), 4, shuffle=True)
        flux.train(loss, model, data, opt, epochs, held_out, callbacks, compile=compiled)
        return (
            flat(model).tobytes(),
            opt.step,
            json.dumps(opt.progress.cursor, default=np.ndarray.tolist),
        )

    path = tmp_path / "run.h5"
    straight = run(0, 3, lambda r: r.step == stop and flux.save(path, r.model, r.opt))
    assert run(1, 3 - stop // 3, resume=path) == straight


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "rng": 7}])
def test_noise_in_the_data_resumes_and_is_the_same_for_any_workers(options, tmp_path):
    def run(workers, epochs, callbacks=(), resume=None):
        flux.seed(1 if resume else 0)
        opt = flux.setup(Adam(0.1), model := network())
        if resume:
            flux.load(resume, model, opt)
        noisy = flux.mapobs(lambda row: row + flux.randn32(3), X)
        data = DataLoader((noisy, -X), 3, num_workers=workers, **options)
        flux.train(loss, model, data, opt, epochs, data, callbacks, compile=False)
        return flat(model).tobytes()

    path = tmp_path / "run.h5"
    straight = run(1, 3, lambda r: r.step == 5 and flux.save(path, r.model, r.opt))
    assert straight == run(0, 3) == run(3, 3) == run(1, 2, resume=path) == run(0, 2, resume=path)


class Jittered:
    def __init__(self):
        self.rng = np.random.RandomState(0)

    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        return X[i] + np.float32(self.rng.randn())


def jittered(draw):
    return flux.mapobs(lambda row: row + np.float32(draw()), X)


def enclosing(rng):
    return jittered(lambda: rng.normal())


@pytest.mark.parametrize("stop", [2, 3, 5])
@pytest.mark.parametrize(
    ("make", "workers", "repeats"),
    [
        (lambda: jittered(lambda: np.random.randn()), 0, True),  # noqa: NPY002
        (lambda: jittered(lambda: random.gauss()), 0, True),
        (lambda: enclosing(np.random.default_rng(0)), 0, True),
        (lambda: jittered(np.random.default_rng(0).normal), 0, True),
        (Jittered, 0, True),
        (Jittered, 1, False),
        (lambda: jittered(lambda: np.random.default_rng().normal()), 0, False),
    ],
)
def test_noise_from_other_generators_resumes_or_says_that_it_cannot(
    make, workers, repeats, stop, tmp_path, caplog
):
    def run(epochs, callbacks=(), resume=None):
        opt = flux.setup(Adam(0.1), model := network())
        if resume:
            flux.load(resume, model, opt)
        data = DataLoader((make(), -X), 4, shuffle=True, num_workers=workers)
        flux.train(loss, model, data, opt, epochs, data, callbacks, compile=False)
        return flat(model).tobytes()

    straight = run(3, Checkpoint(tmp_path / "{step}.h5", steps=1))
    assert run(3 - stop // 3, resume=tmp_path / f"{stop}.h5") == straight or not repeats
    assert ["cannot be repeated" in line for line in caplog.messages] == [True] * (not repeats)


@pytest.mark.parametrize("stop", [2, 3])
def test_a_list_of_batches_resumes_too_and_other_data_says_that_it_cannot(stop, tmp_path, caplog):
    def run(data, epochs, callbacks=(), resume=None):
        flux.seed(0)
        opt = flux.setup(Adam(0.1), model := network())
        if resume:
            flux.load(resume, model, opt)
        history = flux.train(loss, model, data, opt, epochs, None, callbacks, compile=False)
        return flat(model).tobytes(), history["loss"][-1], opt.progress.epochs

    path, batches = tmp_path / "run.h5", list(DataLoader((X, -X), 4))
    straight = run(batches, 2, lambda r: r.step == stop and flux.save(path, r.model, r.opt))
    assert run(batches, 2 - stop // 3, resume=path) == straight and not caplog.messages
    run(iter(batches), 1, resume=path)
    assert "a new epoch begins" in caplog.text


@pytest.mark.parametrize(("batch_size", "steps"), [(4, [2, 3]), (3, [4, 4])])
def test_only_the_first_call_resumes_and_only_on_a_loader_that_fits(
    batch_size, steps, tmp_path, caplog
):
    def train(batch_size, callbacks=()):
        before = opt.step
        flux.train(
            loss, model, DataLoader((X, X), batch_size), opt, 1, None, callbacks, None, False
        )
        return opt.step - before

    opt = flux.setup(Adam(), model := network())
    train(4, [Checkpoint(tmp_path / "run.h5"), lambda run: run.stop()])
    flux.load(tmp_path / "run.h5", model, opt)
    assert [train(batch_size), train(batch_size)] == steps
    assert ("another loader" in caplog.text) == (batch_size != 4)


def falling_then_rising(folder, epochs, resume=None, reverse=False):
    """Train with every callback, two steps an epoch. The fourth epoch is the best."""
    scores, rates = [5, 6, 6, 2, 3, 3, 3, 3, 3, 3, 0], {}

    def report(run):
        run.history.setdefault("val_loss", []).append(scores[run.opt.step // 2 - 1])

    def note_rate(run):
        rates[run.opt.step] = run.opt.rules[0].lr

    callbacks = [
        Checkpoint(folder / "epoch{epoch}.h5"),
        Checkpoint(folder / "best.h5", "val_loss"),
        CSVLogger(folder / "log.csv"),
        ReduceLROnPlateau(factor=0.5, patience=2, cooldown=1),
        EarlyStopping(patience=6),
        lambda run: flux.save(folder / f"step{run.opt.step}.h5", run.model, run.opt),
    ][:: -1 if reverse else 1]
    opt = flux.setup(Adam(0.1), model := Dense(np.eye(3, dtype=np.float32), bias=False))
    if resume:
        flux.load(folder / resume, model, opt)
    callbacks = [SimpleNamespace(on_epoch=report), note_rate, *callbacks]
    flux.train(loss, model, DataLoader((X, -X), 6), opt, epochs, None, callbacks, False, False)
    return rates, flat(model)


def step_in(path):
    opt = flux.setup(Adam(), model := Dense(3, 3, bias=False))
    flux.load(path, model, opt)
    return opt.step


@pytest.mark.parametrize(
    ("resume", "step", "logged", "reverse"),
    [
        ("epoch3.h5", 6, 3, False),
        ("epoch5.h5", 10, 5, True),
        ("epoch10.h5", 20, 10, False),
        ("step9.h5", 9, 4, False),
        ("step12.h5", 12, 5, True),
    ],
)
def test_resumed_callbacks_go_on_as_in_an_unbroken_run(resume, step, logged, reverse, tmp_path):
    straight, best = falling_then_rising(tmp_path, 11)
    assert list(straight.values())[::2] == [0.1] * 3 + [0.05] * 3 + [0.025] * 3 + [0.0125]
    log = rows(tmp_path / "log.csv")
    (tmp_path / "log.csv").write_text("".join(",".join(row) + "\n" for row in log[: 1 + logged]))
    resumed, weights = falling_then_rising(tmp_path, 11, resume, reverse)
    assert_array_equal(weights, best)
    assert resumed == {k: rate for k, rate in straight.items() if k > step}
    assert [step_in(tmp_path / f"epoch{k}.h5") for k in (1, 6, 10)] == [2, 12, 20]
    assert step_in(tmp_path / "best.h5") == 8
    assert rows(tmp_path / "log.csv") == log


def test_the_best_file_outlives_a_run_resumed_from_before_it(tmp_path):
    falling_then_rising(tmp_path, 4)
    falling_then_rising(tmp_path, 1, "step1.h5")
    assert step_in(tmp_path / "best.h5") == 8
    (tmp_path / "best.h5").unlink()
    falling_then_rising(tmp_path, 1, "epoch4.h5")
    assert step_in(tmp_path / "best.h5") == 10


@pytest.mark.parametrize("epochs", [0, 1])
def test_the_best_weights_come_back_though_they_came_before_the_load(epochs, tmp_path):
    falling_then_rising(tmp_path, 2)
    _, weights = falling_then_rising(tmp_path, epochs, "epoch2.h5")
    assert_array_equal(weights, flat(flux.load(tmp_path / "epoch1.h5", Dense(3, 3, bias=False))))


def test_a_run_that_was_saved_after_it_stopped_early_trains_on(tmp_path):
    seen = scripted([1, 2, 3], EarlyStopping(patience=1))
    flux.save(tmp_path / "run.h5", seen.model, opt := seen.history.opt)
    flux.load(tmp_path / "run.h5", seen.model, opt)
    assert len(scripted([0, 0], EarlyStopping(patience=1), rule=opt, model=seen.model).weights) == 2


def test_load_says_in_one_line_which_numbers_it_replaces(tmp_path, caplog):
    def opt(lr):
        return flux.setup(flux.OptimiserChain(flux.ClipGrad(2), Adam(lr)), model)

    flux.save(path := tmp_path / "run.h5", model := network(), opt(0.1))
    flux.load(path, model, opt(0.1))
    assert not caplog.messages
    flux.load(path, model, changed := opt(0.5))
    (line,) = caplog.messages
    assert "sets lr=0.1 where opt had 0.5. To change that, call flux.adjust(" in line
    assert changed.rules == opt(0.1).rules


def test_early_stopping_offers_the_best_weights_after_ctrl_c():
    stopper, weights, model = EarlyStopping(), [], network()

    def watch(run):
        weights.append(flat(run.model))
        if run.epoch == 3:
            raise KeyboardInterrupt

    with pytest.raises(ValueError, match="no epoch has improved"):
        stopper.restore(model)
    with pytest.raises(KeyboardInterrupt):
        scripted([2, 1, 3, 0], stopper, SimpleNamespace(on_epoch=watch))
    stopper.restore(model)
    assert_array_equal(flat(model), weights[1])


def test_a_log_may_be_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    scripted([1], CSVLogger("~/log.csv"))
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]

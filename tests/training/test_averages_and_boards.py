"""The callbacks EMA and TensorBoard."""

import copy
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import optional
from support.resuming import X, Y, everything

import flux
from flux import EMA, BatchNorm, Chain, Checkpoint, Dense


def fresh(rule=None):
    flux.seed(0)
    model = Chain(Dense(3, 4), BatchNorm(4), flux.Dropout(0.2), Dense(4, 2))
    return model, flux.setup(rule or flux.Adam(0.05), model)


def fit(model, opt, epochs, *callbacks):
    options = {"batch_size": 8, "validation": (X, Y), "compile": False}
    return flux.fit(model, X, Y, flux.mse, opt, epochs=epochs, callbacks=callbacks, **options)


class Crash(Exception):
    pass


def crash_at(step):
    def crash(run):
        if run.opt.step == step:
            raise Crash

    return crash


def test_the_average_follows_its_formula_over_several_calls_and_changes_nothing():
    (model, opt), ema, seen = fresh(), EMA(0.8), []
    for _ in range(2):
        fit(model, opt, 1, ema, lambda run: seen.append(flux.destructure(model)[0].copy()))
    wanted = seen[0]
    for weights in seen[1:]:
        wanted = 0.8 * wanted + 0.2 * weights
    assert_allclose(flux.destructure(ema.model)[0], wanted, atol=1e-6)
    assert_array_equal(ema.model[1].mean.value, model[1].mean.value)
    plain = fresh()
    fit(*plain, 2)
    assert everything(*plain) == everything(model, opt)


def test_the_averaged_model_is_current_within_an_epoch_and_new_for_a_new_model():
    ema = EMA(0)

    def check(run):
        ours, theirs = (flux.destructure(m, state=True)[0] for m in (ema.model, run.model))
        assert_allclose(ours, theirs, atol=1e-6)

    fit(*fresh(), 1, ema, check)
    ema = EMA(0.9)
    fit(*fresh(), 1, ema)
    first = copy.deepcopy(ema.model)
    fit(*fresh(), 1, ema)
    assert everything(ema.model) == everything(first)


def test_frozen_weights_are_kept_as_they_are_and_halves_are_averaged_in_float32():
    model = flux.f16(Chain(Dense(3, 2), Dense(np.ones((2, 2)))))
    flux.freeze(model[0])

    def jump(run):
        model[1].weight[...] = 1 if run.step == 1 else 1.25

    ema, data = EMA(0.999), [(X, Y)] * 21
    loss = lambda model, x, y: flux.mse(model(x), y)  # noqa: E731
    flux.train(loss, model, data, flux.Descent(0.0), callbacks=[jump, ema], compile=False)
    assert_array_equal(ema.model[0].weight, model[0].weight, strict=True)
    assert_array_equal(ema.model[1].weight, np.float16(1.25 - 0.25 * 0.999**20))


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize(("steps", "is_first"), [(None, True), (3, True), (3, False), (4, True)])
def test_a_resumed_average_is_the_unbroken_one(tmp_path, steps, is_first, accumulates):
    rule = flux.OptimiserChain(flux.AccumGrad(3), flux.Adam(0.05)) if accumulates else None
    whole = EMA(0.9), EMA(0.5)
    fit(*fresh(rule), 3, *whole)
    saving = [Checkpoint(tmp_path / "run.h5", steps=steps), EMA(0.9), EMA(0.5)]
    with pytest.raises(Crash):
        fit(*fresh(rule), 3, *(saving if is_first else saving[1:] + saving[:1]), crash_at(7))
    (model, opt), resumed = fresh(rule), (EMA(0.9), EMA(0.5))
    flux.load(tmp_path / "run.h5", model, opt)
    fit(model, opt, 2, *resumed)
    assert [everything(e.model) for e in resumed] == [everything(e.model) for e in whole]


def test_steps_that_only_accumulate_do_not_count():
    (model, opt), ema, seen = (
        fresh(flux.OptimiserChain(flux.AccumGrad(3), flux.Adam())),
        EMA(0.8),
        [],
    )
    fit(model, opt, 1, ema, lambda run: seen.append(flux.destructure(model)[0].copy()))
    wanted = 0.8 * seen[2] + 0.2 * flux.destructure(model)[0]
    assert_allclose(flux.destructure(ema.model)[0], wanted, atol=1e-6)


def test_mistakes_with_an_average():
    with pytest.raises(ValueError, match="0 <= decay <= 1"):
        EMA(99)
    with pytest.raises(ValueError, match="no model yet"):
        EMA().model  # noqa: B018


def shown(folder):
    """What TensorBoard's own reader finds."""
    reader = optional("tensorboard.backend.event_processing.event_accumulator")
    events = reader.EventAccumulator(str(folder)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


class Adding:
    def on_epoch(self, run):
        run.history.setdefault("twice", []).append(2 * run.history["loss"][-1])


def test_tensorboard_shows_the_history_and_goes_on_with_a_new_optimiser(tmp_path):
    optional("tensorboardX")
    (model, opt), board = fresh(), flux.TensorBoard(tmp_path / "logs", steps=2)
    first, second = fit(model, opt, 2, board, Adding()), fit(model, flux.Adam(), 1, board, Adding())
    wanted = {name: list(enumerate(np.float32(first[name] + second[name]), 1)) for name in first}
    assert shown(tmp_path / "logs") == wanted
    assert wanted.keys() == {"loss", "val_loss", "twice"}
    assert [step for step, _ in shown(tmp_path / "logs/steps")["batch_loss"]] == [*range(2, 13, 2)]


def test_tensorboard_shows_a_resumed_run_as_an_unbroken_one(tmp_path):
    optional("tensorboardX")
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    fit(*fresh(), 4, flux.TensorBoard(whole, steps=1))
    saving = Checkpoint(tmp_path / "{step}.h5", steps=3)
    with pytest.raises(Crash):
        fit(*fresh(), 4, saving, flux.TensorBoard(broken, steps=1), crash_at(14))
    model, opt = fresh()
    flux.load(tmp_path / "6.h5", model, opt)
    fit(model, opt, 3, flux.TensorBoard(broken, steps=1))
    assert shown(broken) == shown(whole)
    assert shown(broken / "steps") == shown(whole / "steps")


def test_tensorboard_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match=r"flux-nn\[tensorboard\]"):
        flux.TensorBoard(tmp_path)

"""``predict`` runs the Python of a model of built-in layers once for each shape."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flux
from flux.jit import plain_models, replaying
from flux.jit.plan_cache import cache_of


def assert_predicts(model, x):
    assert_allclose(flux.predict(model, x), flux.predict(model, x, compile=False), atol=1e-5)


@pytest.fixture
def calls(native, monkeypatch):
    """Counts the recorded calls of ``Dense``."""
    found, call = [], flux.Dense.__call__

    def counted(layer, x):
        found.extend([] if isinstance(x, np.ndarray) else [x.shape])
        return call(layer, x)

    monkeypatch.setattr(flux.Dense, "__call__", counted)
    monkeypatch.setattr(plain_models, "_is_patched", lambda kind: False)  # or it would be seen
    return found


def test_shapes_are_replayed_and_every_change_to_the_model_is_seen(calls):
    dense, norm = flux.Dense(3, 4), flux.BatchNorm(4)
    model = flux.Chain(dense, norm)
    for rows in 5, 5, 7, 5, 9, 7, 9:
        assert_predicts(model, flux.randn32(rows, 3))
    assert calls == [(5, 3), (7, 3), (5, 3), (9, 3)]  # the second five is a size that varies
    assert len(cache_of(model, "predict").plans) == 2
    changes = [
        lambda: dense.weight.fill(2),
        lambda: setattr(dense, "weight", flux.randn32(3, 4)),
        lambda: norm.mean.value.fill(3),
        lambda: setattr(norm.variance, "value", flux.rand32(4) + 1),
        lambda: setattr(norm, "eps", 0.5),
        lambda: setattr(dense, "act", flux.relu),
        lambda: flux.trainmode(norm),
    ]
    x = flux.randn32(7, 3)
    for change in changes:
        before = flux.predict(model, x)
        change()
        assert_predicts(model, x)
        assert not np.allclose(flux.predict(model, x), before)
    assert_array_equal(norm.mean.value, 3)


def test_a_call_that_reads_a_value_is_not_replayed(native):
    model, x = flux.Chain(flux.MultiHeadAttention(4, nheads=1)), flux.randn32(2, 3, 4)

    def call(lengths):
        return plain_models.call_model(
            cache_of(model, "test"), with_lengths, model, (x, np.array(lengths))
        )

    for lengths in [3, 1], [2, 2]:
        assert_allclose(call(lengths), model(x, lengths=lengths), atol=1e-5)
    with pytest.raises(flux.ShapeError, match="lengths from 0 to 3"):
        call([4, 1])


def with_lengths(model, inputs):
    return model(inputs[0], lengths=inputs[1])


def test_a_function_of_the_users_runs_on_every_call(calls):
    seen = []
    model = flux.Chain(flux.Dense(3, 4), lambda x: seen.append(1) or x)
    for _ in range(3):
        flux.predict(model, flux.randn32(5, 3))
    assert len(seen) == len(calls) == 3


@pytest.mark.parametrize("decorate", [lambda f: f, flux.checkpoint])
def test_a_function_that_wraps_an_activation_is_the_users(decorate, native):
    @functools.wraps(flux.relu)
    def act(x):
        return flux.relu(x) * scale

    model, x, scale = flux.Dense(flux.ones32(3, 4), act=decorate(act)), flux.ones32(5, 3), 1.0
    assert_array_equal(flux.predict(model, x), 3)
    scale = 2.0
    assert_array_equal(flux.predict(model, x), 6)
    assert not flux.RNNCell(3, 4, decorate(act))._is_pure()


def test_a_patched_method_runs_on_every_call(native, monkeypatch):
    model, x, call = flux.Dense(flux.ones32(3, 4)), flux.ones32(5, 3), flux.Dense.__call__
    assert_array_equal(flux.predict(model, x), 3)
    factors = iter([2.0, 3.0])
    with monkeypatch.context() as patch:
        patched = functools.wraps(call)(lambda layer, x: next(factors) * call(layer, x))
        patch.setattr(flux.Dense, "__call__", patched)
        assert_array_equal(flux.predict(model, x), 6)
        assert_array_equal(flux.predict(model, x), 9)
    assert_array_equal(flux.predict(model, x), 3)
    assert plain_models.PlainModel.of(model)


def test_no_class_of_the_librarys_looks_patched():
    kinds = [getattr(module, name) for module in (flux, flux.models) for name in module.__all__]
    layers = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, flux.Layer)]
    bases = {base for kind in layers for base in kind.__mro__ if base.__module__[:5] == "flux."}
    assert flux.models.BERT in bases and not [*filter(plain_models._is_patched, bases)]


def test_only_so_many_shapes_are_kept(calls, monkeypatch):
    monkeypatch.setattr(replaying, "_MOST_REPLAYS", 4)
    model = flux.Dense(3, 4)
    for rows in [*range(5, 15), 6]:
        assert_predicts(model, flux.randn32(rows, 3))
    assert len(calls) == 11

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flux
from flux import Chain, Dense

X = np.random.default_rng(0).normal(size=(6, 3, 4)).astype(np.float32)
Y = np.tanh(X[..., :2])


@pytest.fixture
def base():
    body = Chain(flux.BatchNorm(4), flux.TransformerBlock(4, nheads=2, hidden=5))
    return Chain(body=body, head=Dense(4, 2, np.tanh))


def trained(model, compile=False):
    options = {"epochs": 5, "batch_size": 6, "compile": compile}
    losses = flux.fit(model, X, Y, flux.mse, flux.Adam(0.02), **options)["loss"]
    assert losses[-1] < losses[0]
    return model


def adapted(model):
    return [name.removesuffix(".scale") for name in flux.adapters(model) if "scale" in name]


def test_an_adapter_adds_a_scaled_product_to_the_weight():
    dense = Dense(flux.randn32(4, 3), flux.randn32(3), np.tanh)
    tuned = flux.lora(dense, 2, alpha=6)
    assert_array_equal(tuned(X), dense(X))
    assert repr(tuned) == "LoRA(Dense(4, 3, tanh), rank=2)"
    a, b = flux.params(tuned)
    b += flux.randn32(2, 3)
    assert_allclose(tuned(X), np.tanh(X @ (dense.weight + 3 * a @ b) + dense.bias), atol=1e-5)
    assert flux.gradcheck(lambda m, x: m(x), flux.f64(tuned), X[0].astype(float), order=2)


def test_a_compiled_step_trains_the_adapters_as_an_eager_one_does(native):
    tuned = flux.lora(Dense(4, 2, np.tanh), 2, alpha=3)
    assert_allclose(trained(copy.deepcopy(tuned), True)(X), trained(tuned)(X), atol=1e-5)


def test_only_adapters_train_and_merging_keeps_the_result(base):
    before, tuned = copy.deepcopy(base), flux.lora(base, 2, where=["query", "head"])
    assert [p.shape for p in flux.params(tuned)] == [(4, 2), (2, 4), (4, 2), (2, 2)]
    assert tuned["head"].base.weight is base["head"].weight
    merged = flux.merge_lora(trained(tuned))
    assert repr(merged) == repr(base) and len(flux.params(merged)) == len(flux.params(before))
    assert_allclose(merged(X), tuned(X), atol=1e-5)
    assert_array_equal(pickle.loads(pickle.dumps(tuned))(X), tuned(X))
    trained(merged)
    assert_array_equal(base(X), before(X))
    assert len(flux.params(base)) == len(flux.params(before))


@pytest.mark.parametrize("file", ["adapters.h5", "adapters.safetensors"])
def test_adapters_and_thawed_layers_save_and_load_alone(file, base, tmp_path):
    tuned = flux.lora(copy.deepcopy(base), 2, alpha=8, where="attention")
    flux.thaw(tuned["body"][0])
    flux.save(tmp_path / file, flux.adapters(trained(tuned)))
    assert len(flux.adapters(tuned)) == 4 * 3 + 4

    fresh = flux.lora(base, 2, where="attention")  # with another alpha
    with pytest.raises(ValueError, match=r"body\.0\.gain.* has no place"):
        flux.load(tmp_path / file, flux.adapters(fresh))
    with pytest.raises(ValueError, match=r"body\.0\..* is frozen.*flux.thaw"):
        flux.load(tmp_path / file, fresh)
    with pytest.raises(ValueError, match=r"holds adapters.*flux.lora"):
        flux.load(tmp_path / file, base, strict=False)
    before = base(X)
    for part in flux.adapters, lambda model: model:
        fresh = flux.lora(base, 2, where="attention")
        flux.thaw(fresh["body"][0])
        flux.load(tmp_path / file, part(fresh))
        assert_array_equal(fresh(X), tuned(X))
    assert_array_equal(base(X), before)
    with pytest.raises(ValueError, match="has shape"):
        flux.load(tmp_path / file, flux.adapters(flux.lora(base, 3, where="attention")))


def test_training_a_thawed_layer_leaves_the_base_model_as_it_was(base):
    base["body"][1].attention.key.weight = base["body"][1].attention.query.weight
    before, tuned = copy.deepcopy(base), flux.lora(base, 2, where="query")
    flux.freeze(tuned)
    flux.thaw(tuned)
    attention = trained(tuned)["body"][1].attention
    assert attention.key.weight is attention.query.base.weight
    assert not np.array_equal(tuned["head"].weight, base["head"].weight)
    assert_array_equal(base(X), before(X))


@pytest.mark.parametrize("file", ["adapters.h5", "adapters.safetensors"])
@pytest.mark.parametrize("where", [None, "head"])
def test_a_layer_with_an_adapter_may_be_thawed_and_frozen_again(file, where, base, tmp_path):
    before, (tuned, fresh, unthawed) = base(X), (flux.lora(base, 2, where=where) for _ in "123")
    for model in tuned, fresh:
        flux.thaw([model["body"][1].attention, model["head"]] if where is None else model["head"])
    trained(tuned)
    flux.freeze([tuned, fresh])
    flux.save(tmp_path / file, flux.adapters(tuned))
    assert_array_equal(flux.load(tmp_path / file, fresh)(X), tuned(X))
    flux.load(tmp_path / file, flux.adapters(fresh))
    with pytest.raises(ValueError, match="nothing was loaded"):
        flux.load(tmp_path / file, unthawed)
    assert_array_equal(base(X), before)


@pytest.mark.parametrize("way", ["whole.h5", "whole.safetensors", "resume", "model", "state"])
def test_loading_a_whole_model_leaves_the_base_as_it_was(way, base, tmp_path):
    before, (tuned, fresh, sibling) = base(X), (flux.lora(base, 2) for _ in "123")
    flux.thaw(tuned["head"])
    trained(tuned)
    flux.freeze(tuned["head"].base)
    if way == "resume":
        flux.save(tmp_path / "run.h5", tuned, flux.setup(flux.Adam(), tuned))
        flux.load(tmp_path / "run.h5", fresh, opt := flux.setup(flux.Adam(), fresh))
    elif way.startswith("whole"):
        flux.save(tmp_path / way, tuned)
        flux.load(tmp_path / way, fresh)
    else:
        flux.loadmodel(fresh, tuned if way == "model" else flux.state(tuned))
    assert_array_equal(fresh(X), tuned(X))
    assert fresh["body"][1].attention.key.base.weight is base["body"][1].attention.key.weight
    if way == "resume":
        flux.train_step(lambda m, x: flux.mse(m(x), Y), fresh, X, opt, compile=False)
    assert_array_equal(base(X), before)
    assert_array_equal(sibling(X), before)


def test_a_base_and_its_tuned_models_load_together():
    def family():
        base = Chain(Dense(4, 4), Dense(4, 2))
        return [flux.lora(base, 2), base, flux.lora(base, 2)]

    saved, fresh = family(), family()
    flux.thaw(saved[0][1])
    trained(saved[0])
    flux.loadmodel(fresh, saved)
    for ours, theirs in zip(fresh, saved, strict=True):
        assert_array_equal(ours(X), theirs(X))
    assert fresh[0][0].base.weight is fresh[1][0].weight is fresh[2][0].base.weight


def test_training_resumes(base, tmp_path):
    def steps(model, opt, count):
        for _ in range(count):
            flux.train_step(lambda m, x: flux.mse(m(x), Y), model, X, opt, compile=False)

    first, second = flux.lora(base, 2), flux.lora(base, 2)
    opts = [flux.setup(flux.Adam(0.02), model) for model in (first, second)]
    steps(first, opts[0], 2)
    flux.save(tmp_path / "run.h5", first, opts[0])
    flux.load(tmp_path / "run.h5", second, opts[1])
    steps(first, opts[0], 2)
    steps(second, opts[1], 2)
    assert_array_equal(second(X), first(X))


def test_where_takes_names_or_a_function(base):
    assert len(adapted(flux.lora(base, 1))) == 7
    assert adapted(flux.lora(base, 1, where="feedforward.up")) == ["body.1.feedforward.up"]
    assert len(adapted(flux.lora(base, 1, where="body.1"))) == 6
    narrow = flux.lora(base, 1, where=lambda path, layer: layer.weight.shape[1] == 2)
    assert adapted(narrow) == ["head"]


def test_a_layer_that_is_used_twice_has_one_adapter():
    shared, normed = Dense(4, 4), flux.WeightNorm(Dense(4, 2))
    tuned = trained(flux.lora(Chain(shared, np.tanh, shared, normed), 2))
    merged = flux.merge_lora(tuned)
    assert len(flux.params(tuned)) == 2 and merged[0] is merged[2]
    assert_allclose(merged(X), tuned(X), atol=1e-5)


@pytest.mark.parametrize("convert", [flux.f16, flux.bf16])
def test_adapters_of_a_half_precision_model_are_float32(convert):
    base = convert(Chain(Dense(4, 5, np.tanh), Dense(5, 2)))
    tuned = trained(flux.lora(base, 2))
    assert {p.dtype for p in flux.params(tuned)} == {np.dtype(np.float32)}
    merged = flux.merge_lora(tuned)
    assert merged[0].weight.dtype == base[0].weight.dtype and tuned(X).dtype == base(X).dtype
    assert_allclose(merged(X), tuned(X), atol=0.03)


@pytest.mark.parametrize("convert", [flux.f16, flux.bf16])
def test_merging_keeps_changes_that_are_finer_than_half_precision(convert):
    base = convert(Dense(np.resize(np.float32([1.5, -1.25]), (200, 200))))
    tuned = flux.lora(base, 1)
    assert_array_equal(flux.merge_lora(tuned).weight, base.weight, strict=True)
    tuned.a.weight[...], tuned.b.weight[...] = 1, 3e-4
    merged = flux.merge_lora(tuned).weight
    change = merged.astype(float) - base.weight.astype(float)
    assert_allclose([change[:, ::2].mean(), change[:, 1::2].mean()], 3e-4, rtol=0.1)
    assert change.min() == 0 and change.max() <= 2**-7
    assert_array_equal(flux.merge_lora(tuned).weight, merged)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("lora(base, 0)", "positive integer for rank"),
        ("lora(base, 2, -1)", "alpha"),
        ("lora(base, 2, where=['query', 'q_proj'])", "'q_proj'.* like body.0.attention.query"),
        ("lora(base, 2, where=lambda path, layer: False)", "no Dense layer that where= chooses"),
        ("lora(base, 2, where=[base['head']])", "needs names"),
        ("lora(base, 2, where=base['head'])", "needs names.* got a Dense"),
        ("lora(base, r=2)", r"flux.lora\(model, rank"),
        ("lora(LayerNorm(4), 2)", "no Dense layer"),
        ("lora(Dense(None, 2), 2)", "flux.build"),
        ("lora([base, ones32(3)], 2)", r"model\[1\] is in no flux.Layer"),
        ("lora(lora(base, 2), 2)", "has an adapter already"),
        ("merge_lora(base)", "the one that flux.lora returns"),
        ("adapters(base)", "the one that flux.lora returns"),
        ("lora(base, 2)['head'].weight", "merge_lora"),
        ("state(lora(base, 2), layout='torch')", "merge_lora"),
    ],
)
def test_a_wrong_call_is_explained(call, message, base):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        eval(call, vars(flux) | {"base": base})

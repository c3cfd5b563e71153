"""The compiled steps of ``generate``, which record a model of the library's own layers once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import flux
from flux.jit.plain_models import PlainModel
from flux.jit.plan_cache import cache_of
from flux.models import GPT2, Llama
from flux.models.decoding import Decoder


def lively(*shape):
    return 0.5 * flux.randn32(*shape)


def llama(**options):
    return Llama(20, 8, 1, nheads=2, kv_heads=1, init=lively, **options)


def check_steps(model, count, gaps=None, capacity=64, between=lambda step: None):
    rng, batch = np.random.default_rng(0), 1 if gaps is None else len(gaps)
    ways = [Decoder(model, gaps, capacity, compile) for compile in (True, False)]
    for step in range(count):
        between(step)
        tokens = rng.integers(20, size=(batch, 1 if step else 3))
        assert_allclose(*(way.after(tokens) for way in ways), atol=2e-5)


def test_a_token_is_one_plan_that_copies_no_cache_and_runs_no_layer(builds, monkeypatch):
    model, calls, embed = llama(), [], Llama.embed
    monkeypatch.setattr(Llama, "embed", lambda *args: calls.append(1) or embed(*args))
    monkeypatch.setattr("flux.jit.plain_models._is_patched", lambda kind: False)
    check_steps(model, 12)
    assert len(builds) == 3  # a block of the prompt, its head, and a token
    assert len(calls) == 12 + 3  # all the eager steps, the prompt at two lengths, and a token
    (plan,) = cache_of(model, "token").plans.values()
    shapes = [step.kernel.shape for step in plan.executable._general().steps]
    assert not any(64 in shape for shape in shapes)


@pytest.mark.slow
def test_all_blocks_and_lengths_of_a_prompt_share_a_plan(builds):
    model = Llama(20, 8, 40, nheads=2)
    for length in 30, 30, 17, 45:
        tokens = np.arange(length)[None] % 20
        logits = Decoder(model, None, 64, compile=True).after(tokens)
        assert_allclose(logits, model(tokens)[:, -1], atol=2e-5)
    assert len(builds) == 2  # a block and the head


@pytest.mark.slow
def test_the_blocks_of_a_prompt_may_differ(native):
    model = Llama(20, 8, 3, nheads=2, window=[2, None, None], init=lively)
    model = flux.lora(model, 2, where=["blocks.1.attention.key", "blocks.2.feedforward"])
    for array in flux.params(model):
        array[...] = lively(*array.shape)
    for gaps in None, np.array([0, 1]):
        check_steps(model, 2, gaps)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda: llama(window=6), lambda: GPT2(20, 8, 1, nheads=2, init=lively)]
)
def test_padding_windows_and_a_growing_cache_need_few_plans(make, builds):
    check_steps(make(), 40, gaps=np.array([0, 2]), capacity=5)
    assert len(builds) <= 6


@pytest.mark.slow
def test_a_change_to_the_model_between_tokens_is_seen(native):
    model = flux.lora(llama(), 2, where="value")
    adapter = model.blocks[0].attention.value
    changes = {
        2: lambda: adapter.b.weight.fill(1),
        3: lambda: setattr(adapter.scale, "value", np.float32(3)),
        4: lambda: setattr(model.norm, "eps", 0.5),
        5: lambda: setattr(model.head, "weight", lively(8, 20)),
        6: lambda: setattr(model.head, "act", lambda x: x + next(noise) // 2),
    }
    noise = iter(range(100))
    assert PlainModel.of(model)
    check_steps(model, 9, between=lambda step: changes.get(step, lambda: None)())


@pytest.mark.slow
def test_a_method_that_is_patched_between_tokens_is_seen(native, monkeypatch):
    logits, steps = Llama.logits, []

    def between(step):
        steps.append(step)
        if step == 3:
            monkeypatch.setattr(Llama, "logits", lambda *args: logits(*args) + float(steps[-1]))

    check_steps(llama(), 6, between=between)


def test_a_model_that_may_have_effects_is_not_plain():
    class Own(Llama):
        pass

    dropping = GPT2(20, 8, 1, nheads=2, dropout_prob=0.5)
    assert PlainModel.of(dropping)
    with flux.testmode(dropping):
        assert PlainModel.of(dropping)
    flux.trainmode(dropping.dropout)
    for model in dropping, Own(20, 8, 1, nheads=2), llama(act=flux.rrelu), llama(act=lambda x: x):
        assert PlainModel.of(model) is None

import numpy as np
import pytest
from numpy.testing import assert_allclose

import flux
from flux.models import BERT, GPT2, Llama, generate, generation

PROMPTS = [[3, 1, 4, 1, 5], [9], [2, 6, 5]]


def lively(*shape):
    return 0.5 * flux.randn32(*shape)


@pytest.fixture
def model():
    return Llama(20, 8, 1, nheads=2, kv_heads=1, context=24, init=lively)


def without_a_cache(model, prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(model(text)[-1].argmax()))
    return text[len(prompt) :]


class Own(flux.models.LanguageModel):
    def __init__(self):
        self.embedding, self.norm = flux.Embedding(20, 8), flux.identity
        self.blocks = [flux.TransformerBlock(8, nheads=2, causal=True, rotary=flux.Rotary(4))]
        self.head, self.context = flux.Dense(8, 20), 30


@pytest.mark.parametrize(
    "make",
    [
        Own,
        lambda: Llama(20, 8, 2, nheads=2, kv_heads=1, window=[3, None], init=lively),
        lambda: GPT2(20, 8, 2, nheads=2, context=17, dropout_prob=0.5, tied=False, init=lively),
    ],
)
def test_each_prompt_of_a_batch_goes_on_as_it_would_alone(make, monkeypatch):
    monkeypatch.setattr(generation, "_MOST_RESERVED", 2)  # so that the cache has to grow
    model = make()
    wanted = [without_a_cache(model, prompt, 12) for prompt in PROMPTS]
    assert len(set(wanted[0])) > 2
    assert generate(model, PROMPTS, 12, compile=False) == wanted
    assert generate(model, PROMPTS[0], 12, compile=False) == wanted[0]


@pytest.mark.slow
def test_compiled_tokens_need_no_plan_for_each_length(model, builds):
    wanted = [without_a_cache(model, prompt, 18) for prompt in PROMPTS]
    assert generate(model, PROMPTS, 6) == [tokens[:6] for tokens in wanted]
    assert generate(model, PROMPTS, 7) == [tokens[:7] for tokens in wanted]
    before = len(builds)
    assert generate(model, PROMPTS, 18) == wanted
    assert before > 0 and len(builds) - before <= 1  # a size that repeats may get its own


def test_the_forms_of_a_prompt(model):
    wanted = without_a_cache(model, [3, 1], 4)
    for prompt in (3, 1), np.uint8([3, 1]), [np.int64(3), np.int64(1)]:
        assert generate(model, prompt, 4, compile=False) == wanted
    for batch in np.array([[3, 1]]), [np.array([3, 1])], ([3, 1],):
        assert generate(flux.compile(model), batch, 4, compile=False) == [wanted]
    assert generate(model, PROMPTS, 0) == [[], [], []]


def test_a_stop_token_ends_its_own_prompt_and_is_kept(model):
    whole = generate(model, PROMPTS, 10, compile=False)
    stop = whole[0][2]
    wanted = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in whole]
    assert len(set(map(len, wanted))) > 1
    for form in stop, [stop], {stop, 99}, np.array([stop]):
        assert generate(model, PROMPTS, 10, stop=form, compile=False) == wanted
    steps = list(generate(model, PROMPTS, 10, stop=stop, stream=True, compile=False))
    assert [list(column) for column in zip(*steps, strict=True)] == [
        tokens + [None] * (len(steps) - len(tokens)) for tokens in wanted
    ]
    assert list(generate(model, PROMPTS[0], 10, stop=stop, stream=True, compile=False)) == wanted[0]


def test_streams_are_lazy_and_apart(model):
    wanted, calls, norm = [without_a_cache(model, p, 5) for p in PROMPTS], [], model.norm
    model.norm = lambda x: calls.append(1) or norm(x)
    streams = [generate(model, prompt, 5, stream=True, compile=False) for prompt in PROMPTS]
    steps = zip(*streams, strict=True)
    first = next(steps)
    assert len(calls) == 3
    assert np.transpose([first, *steps]).tolist() == wanted


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": 99}, [1, 4, 2, 3, 0]),
        ({"top_p": 0.75}, [0, 4, 2, 3, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3, 0]),
    ],
)
def test_tokens_are_drawn_in_their_proportions(options, weights):
    model = Llama(5, 4, 1, nheads=1)
    logits = np.float32([*np.log([1, 4, 2, 3]), -np.inf]) + 100
    model.head = flux.Dense(np.zeros((4, 5), np.float32), logits)
    drawn = generate(model, [[0]] * 1500, 1, **{"temperature": 1} | options, compile=False)
    shares = np.bincount(np.ravel(drawn), minlength=5) / 1500
    assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.04)
    assert not shares[np.equal(weights, 0)].any()


def test_a_seed_repeats_the_draws(model):
    def drawn(seed, rng=None):
        flux.seed(seed)
        return generate(model, [1], 15, 2.0, rng=rng, compile=False)

    assert drawn(1) == drawn(1) != drawn(2)
    assert drawn(1, rng=5) == drawn(2, rng=5) != drawn(1, rng=6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("model, [1] * 20, 5, stream=True", "context of 24 tokens.* 20 and max_new_tokens=5"),
        ("model, [[1], []], 5", "at least one token"),
        ("model, [[1], [2, 3]], 5, mask=[[1], [1, 1]]", "mask is for padded prompts"),
        ("model, [], 5", "at least one token"),
        ("model, 'Hello', 5", r"tokenizer.encode\(text\).ids"),
        ("model, ['Hello'], 5", "integer tokens"),
        ("model, [1.5], 5", "integer tokens"),
        ("model, 1, 5", "integer tokens"),
        ("model, [[[1]]], 5", "integer tokens"),
        ("model, [20], 5, compile=False", "Token 20 is out of range"),
        ("model, [1], -1", "max_new_tokens"),
        ("model, [1], 5, temperature=-1", "temperature"),
        ("model, [1], 5, top_k=0", "top_k"),
        ("model, [1], 5, top_p=90", "top_p"),
        ("model, [1], 5, stop='.'", "token_to_id"),
        ("BERT(20, 12, 1), [1], 5", "needs a flux.models.LanguageModel.* BERT"),
        ("GPT2(20, 12, 1, classes=2), [1], 5", "has classes"),
    ],
)
def test_a_wrong_call_is_explained(call, message, model):
    names = {"generate": generate, "model": model, "BERT": BERT, "GPT2": GPT2}
    with pytest.raises((TypeError, ValueError), match=message):
        eval(f"generate({call})", names)


def test_nan_is_not_taken_for_a_token(model):
    model.head.weight[0, 7] = np.nan
    with pytest.raises(flux.NonFiniteError, match="logits are not finite"):
        generate(model, [1], 3, compile=False)


def test_a_mask_takes_the_padding_off_the_prompts(model):
    padded, mask = np.array([[0, 0, 3, 1], [4, 1, 5, 0]]), [[0, 0, 1, 1], [1, 1, 1, 0]]
    wanted = generate(model, [[3, 1], [4, 1, 5]], 5, compile=False)
    assert generate(model, padded, 5, compile=False) != wanted
    assert generate(model, padded, 5, mask=mask, compile=False) == wanted
    assert generate(model, padded[0], 5, mask=mask[0], compile=False) == wanted[0]
    with pytest.raises(flux.ShapeError, match=r"mask of shape \(2, 4\)"):
        generate(model, padded, 5, mask=mask[0])

"""The families as ordinary models, built from sizes."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flux
from flux.models import BERT, GPT2, Llama, ResNet, ViT

TOKENS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
IMAGES = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)
TEXT = {
    "Llama": lambda **options: Llama(10, 8, 2, nheads=2, kv_heads=1, context=8, **options),
    "GPT2": lambda **options: GPT2(10, 8, 2, nheads=2, context=8, **options),
    "BERT": lambda **options: BERT(10, 8, 2, nheads=2, context=8, **options),
}
FAMILIES = TEXT | {
    "ViT": lambda **options: ViT(8, 1, image=8, patch=4, nheads=2, **options),
    "ResNet": lambda **options: ResNet((1, 1), (8, 16), bottleneck=2, stem=4, **options),
}


def lively(*shape):
    return 0.5 * flux.randn32(*shape)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_classifier_learns_and_comes_back_from_a_file(name, tmp_path):
    model, x, y = FAMILIES[name](classes=2), TOKENS if name in TEXT else IMAGES, np.array([0, 1])
    options = {"epochs": 12, "batch_size": 2, "compile": False}
    losses = flux.fit(model, x, y, flux.logitcrossentropy, flux.Adam(0.03), **options)["loss"]
    assert losses[-1] < losses[0] / 2
    flux.save(tmp_path / "model.h5", model)
    for twin in (
        flux.load(tmp_path / "model.h5", FAMILIES[name](classes=2)),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_array_equal(twin(x), model(x))
    assert repr(model).startswith(name)
    assert_allclose(flux.bf16(model)(x), model(x), atol=0.1, strict=True)


@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize("name", TEXT)
def test_padding_on_either_side_changes_nothing(name, classes):
    model = TEXT[name](classes=classes, init=lively)
    tokens = [[7, 7, 3, 1, 4], [3, 1, 4, 8, 8], [0, 3, 1, 4, 0]]
    mask = np.array([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0], [0, 1, 1, 1, 0]])
    alone = model([3, 1, 4])
    for form in mask, mask == 1, mask.tolist(), mask.astype(np.float32):
        for row, real in zip(model(tokens, form), mask == 1, strict=True):
            assert_allclose(row if classes else row[real], alone, atol=1e-5)
    assert_allclose(flux.vmap(model)(np.array(tokens), mask), model(tokens, mask), atol=1e-5)


@pytest.mark.parametrize("name", TEXT)
def test_a_model_in_a_chain_is_told_of_the_padding(name):
    model, lengths = TEXT[name](init=lively), np.array([5, 2])
    mask = np.arange(5) < lengths[:, None]
    wanted = np.array([model(row[real]).mean(0) for row, real in zip(TOKENS, mask, strict=True)])
    pooled = flux.Chain(model, flux.GlobalMeanPool())
    found = flux.predict(pooled, flux.Padded(TOKENS, lengths), compile=False)
    assert_allclose(found, wanted, atol=1e-5)
    assert_array_equal(flux.Chain(model)(TOKENS, mask), model(TOKENS, mask))
    assert_array_equal(model.features(TOKENS, lengths=lengths), model.features(TOKENS, mask))
    with pytest.raises(TypeError, match="a mask or lengths, but got both"):
        model(TOKENS, mask, lengths=lengths)
    with pytest.raises(TypeError, match="as two arguments"):
        model.features((TOKENS, mask))


def test_an_error_names_a_whole_model_briefly():
    with pytest.raises(flux.ShapeError, match=r"^ViT at model\[0\] needs one array"):
        flux.Chain(FAMILIES["ViT"]())(IMAGES, IMAGES[0])


@pytest.mark.parametrize("name", ["Llama", "GPT2"])
def test_a_text_in_pieces_gives_the_logits_of_the_whole(name):
    model, mask = TEXT[name](init=lively), np.array([[1] * 5, [0, 1, 1, 1, 1]])
    cache, cuts = model.new_cache(), [(0, 2), (2, 3), (3, 5)]
    pieces = [model(TOKENS[:, start:stop], mask[:, :stop], cache) for start, stop in cuts]
    assert_allclose(np.concatenate(pieces, 1), model(TOKENS, mask), atol=1e-5)
    with pytest.raises(flux.ShapeError, match=r"shape \(2, 6\), with the 5 tokens in its cache"):
        model(TOKENS[:, :1], mask[:, :1], cache)
    with pytest.raises(flux.ShapeError, match="context of 8 tokens but got 10"):
        model(TOKENS, cache=cache)


def test_the_papers_sizes():
    def count(family, *sizes, **options):
        model = family(*sizes, **options, init=lambda *shape: np.broadcast_to(np.float32(0), shape))
        return sum(p.size for p in flux.params(model))

    assert count(GPT2, 50257, 768, 12) == 124_439_808
    assert count(ViT, 768, 12) == 86_567_656
    assert count(ResNet) == 11_689_512
    assert count(ResNet, (3, 4, 6, 3), (256, 512, 1024, 2048), bottleneck=4) == 25_557_032


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("BERT", ([1] * 9,), "context of 8 tokens but got 9"),
        ("BERT", ("Hello",), r"tokenizer.encode\(text\).ids"),
        ("BERT", ({"input_ids": TOKENS},), "to fit and predict as a tuple"),
        ("BERT", ([[1, 2], [3]],), "rows of one length"),
        ("BERT", (TOKENS, None, [0, 1]), r"segments of shape \(2, 5\)"),
        ("GPT2", ([],), r"tokens of shape \(..., time\)"),
        ("GPT2", (TOKENS, [1, 1, 1, 1, 0]), r"mask of shape \(2, 5\)"),
        ("GPT2", ([1, 2], [0, -np.inf]), "1 or True for each real token"),
        ("Llama", (TOKENS, None, flux.KVCache()), "new_cache"),
        ("Llama", (TOKENS, None, [flux.KVCache()] * 2), "new_cache"),
        ("ViT", (IMAGES[:, :4],), r"images of shape \(batch, 8, 8, 3\)"),
        ("ViT", (IMAGES[0],), "Add the batch axis"),
        ("ResNet", (np.moveaxis(IMAGES, -1, 1),), "Channels are the last axis"),
        ("ResNet", (np.zeros((1, 8, 8, 3), np.uint8),), "x / 255"),
    ],
)
def test_a_wrong_input_is_explained(name, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FAMILIES[name]()(*arguments)

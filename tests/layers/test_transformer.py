import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import flux
from flux import KVCache, MultiHeadAttention, Rotary, TransformerBlock, dot_product_attention


def normal(*shape):
    return flux.randn32(*shape).astype(np.float64)


def test_a_group_of_heads_shares_its_keys_and_values():
    q, k, v, bias = normal(2, 3, 12), normal(2, 5, 4), normal(2, 5, 6), normal(2, 6, 3, 5)
    repeated = [np.repeat(x.reshape(2, 5, 2, -1), 3, axis=2).reshape(2, 5, -1) for x in (k, v)]
    options = {"nheads": 6, "bias": bias, "causal": True, "return_weights": True}
    found = dot_product_attention(q, k, v, kv_heads=2, **options)
    for ours, wanted in zip(found, dot_product_attention(q, *repeated, **options), strict=True):
        assert_allclose(ours, wanted, strict=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", [1, 3, 6, 9])
@pytest.mark.parametrize("window", [1, 3, 9])
def test_a_window_is_a_band_that_ends_with_the_keys(window, queries, causal):
    q, k = normal(queries, 4), normal(6, 4)
    distances = np.arange(6 - queries, 6)[:, None] - np.arange(6)
    band = (abs(distances) < window) & (distances >= 0 if causal else True)
    wanted = dot_product_attention(q, k, k, mask=band)
    if abs(6 - queries) >= window:
        k[~band.any(0)] = np.nan
    assert_allclose(dot_product_attention(q, k, k, window=window, causal=causal), wanted)


def test_rotary_turns_pairs_so_that_only_distances_count():
    x, positions = normal(2, 3, 8), np.array([[0, 1, 2], [7, 5, 90]])
    pairs = x.reshape(2, 3, 2, 2, 2)
    angles = positions[..., None, None] * np.array([1, 0.1])
    turned = (pairs[..., 0, :] + 1j * pairs[..., 1, :]) * np.exp(1j * angles)
    wanted = np.stack([turned.real, turned.imag], -2).reshape(x.shape)
    assert_allclose(Rotary(4, 100)(x, positions), wanted)
    assert_allclose(Rotary(4, 100)(x[0]), wanted[0])
    assert_allclose(Rotary(4, 100, stretch=2)(x, 2 * positions), wanted)
    attention = flux.f64(MultiHeadAttention(8, nheads=2, rotary=Rotary(4)))
    assert_allclose(attention(x, positions=np.arange(40, 43)), attention(x))
    assert_allclose(attention(x[:, 1:], x), attention(x)[:, 1:])


def test_float16_keeps_far_positions():
    x, far = flux.randn32(1, 8).astype(np.float16), np.array([30001])
    found = flux.f16(Rotary(8))(x, far)
    assert found.dtype == np.float16
    assert_allclose(found, Rotary(8)(x.astype(float), far), atol=5e-3)


def decoder():
    options = {"nheads": 2, "kv_heads": 1, "rotary": Rotary(2), "gated": True, "hidden": 3}
    return flux.f64(TransformerBlock(4, causal=True, window=3, **options))


def in_pieces(block, x, capacity=0):
    cache = KVCache(capacity)
    return np.concatenate([block(part, cache=cache) for part in np.split(x, [2, 3, 4], 1)], 1)


@pytest.mark.parametrize("capacity", [0, 3, 20])
def test_a_cache_gives_the_values_and_gradients_of_one_pass(capacity):
    block, x = decoder(), normal(2, 7, 4)
    assert_allclose(in_pieces(block, x, capacity), block(x))
    found = flux.gradient(lambda b, x: np.sum(in_pieces(b, x, capacity) ** 2), block, x)
    wanted = flux.gradient(lambda b, x: np.sum(b(x) ** 2), block, x)
    for a, b in zip(flux.params(found), flux.params(wanted), strict=True):
        assert_allclose(a, b, atol=1e-10)


def test_a_cache_keeps_a_key_that_was_hidden_at_first():
    attention, x, cache = flux.f64(MultiHeadAttention(4, nheads=2)), normal(3, 4), KVCache()
    attention(x[:2], mask=np.array([[True, False]]), cache=cache)
    assert_allclose(attention(x[2:], cache=cache), attention(x)[2:])
    with pytest.raises(flux.ShapeError, match="new cache for each layer and each batch"):
        attention(normal(2, 1, 4), cache=cache)
    assert cache.length == 3


def test_a_block_differentiates_twice_and_maps():
    block, x = decoder(), normal(2, 4, 4)
    assert flux.gradcheck(block, x[0, :2], order=2)
    assert_allclose(flux.vmap(block)(x), block(x))


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_block_is_its_formula(norm_first):
    block, x = TransformerBlock(4, nheads=2, act=np.tanh, norm_first=norm_first), normal(2, 3, 4)
    block, lengths = flux.fmap(lambda p: normal(*p.shape), block), np.array([3, 2])
    up, down, y = block.feedforward.up, block.feedforward.down, x
    for norm, f in [
        (block.attention_norm, lambda x: block.attention(x, lengths=lengths)),
        (block.feedforward_norm, lambda x: down(np.tanh(x @ up.weight + up.bias))),
    ]:
        y = y + f(norm(y)) if norm_first else norm(y + f(y))
    assert_allclose(block(x, lengths=lengths), y)


@pytest.mark.parametrize(
    "source",
    [
        "Rotary(4, base=500.0, stretch=8.0, ramp=(16, 64))",
        "MultiHeadAttention(8, nheads=4, kv_heads=2, window=3, rotary=Rotary(2))",
    ],
)
def test_a_layer_prints_as_it_was_made(source):
    assert repr(eval(source, vars(flux).copy())) == source


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("Rotary(3)", "an even number of features"),
        ("Rotary(4, ramp=(9, 2))", "the shorter first"),
        ("Rotary(4)(ones32(2, 6))", "a multiple of 4"),
        ("Rotary(4)(ones32(3, 2, 4), [0, 1, 2])", "positions of shape (2,) or (3, 2)"),
        ("MultiHeadAttention(8, nheads=4, kv_heads=3)", "a divisor of nheads=4 for kv_heads"),
        ("MultiHeadAttention(8, nheads=4, rotary=Rotary(8))", "needs Rotary(2), for one head"),
        ("MultiHeadAttention(8, window=0)", "a positive integer for window"),
        ("dot_product_attention(*ones32(3, 2, 4), nheads=2, kv_heads=1)", "features in a head"),
        (
            "dot_product_attention(ones32(1, 1, 4), *ones32(2, 1, 5, 4), window=2, lengths=[3])",
            "a mask in place of",
        ),
        ("TransformerBlock(8, norm=RMSNorm(8))", "a class or a function for norm"),
        ("TransformerBlock(8)(ones32(2, 4))", "LayerNorm(8) at model.attention_norm needs"),
    ],
)
def test_a_wrong_call_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        eval(call, vars(flux).copy())

"""Long sequences, whose attention takes a block of queries at a time."""

import itertools
from functools import partial

import numpy as np
import pytest
from support.memory import peak_bytes
from support.sequence_layers import assert_close

import flux
from flux.functional import attention


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention, "_LONG", 3)
    monkeypatch.setattr(attention, "_BLOCK", 3)
    monkeypatch.setattr(attention, "_PARTS", 2)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def in_blocks(*args, **options):
    return flux.dot_product_attention(*args, nheads=4, **options)


def whole(*args, **options):
    return in_blocks(*args, return_weights=True, **options)[0]


def result_and_gradients(attend, options, *inputs):
    def loss(query, key, value, bias=None):
        output = attend(query, key, value, bias=bias, **options)
        return np.sum((output + 1) ** 3), output

    (_, output), grads = flux.withgradient(loss, *inputs)
    return output, grads


def inputs_of(queries, keys, kv_heads=4):
    shapes = (2, queries, 8), (2, keys, 2 * kv_heads), (keys, 3 * kv_heads)
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (6, 8), (8, 4), (13, 16)])
def test_blocks_give_the_results_and_gradients_of_the_whole(queries, keys, small_blocks):
    rng = np.random.default_rng(queries)
    hidings = [{}, {"lengths": [keys, keys if queries != keys else 2]}]
    for shape in (queries, keys), (2, 1, 1, keys), (2, 4, queries, 1):
        hidings.append({"mask": rng.random(shape) < 0.5})
    for hiding, causal, window in itertools.product(hidings, [False, True], [None, 2]):
        options = {"causal": causal, "window": window, "kv_heads": int(rng.choice([1, 2, 4]))}
        inputs = inputs_of(queries, keys, options["kv_heads"])
        if rng.random() < 0.5:
            bias = rng.normal(size=(1, 4, rng.choice([1, queries]), keys))
            inputs.append(np.where(bias > 1, -np.inf, bias))
        ways = (result_and_gradients(f, options | hiding, *inputs) for f in (in_blocks, whole))
        assert_close(*ways)


def test_nan_in_what_is_hidden_reaches_nothing(small_blocks):
    real = np.arange(7) >= np.array([[0], [4]])
    options = {"mask": real[:, None, None], "causal": True}
    clean = [normal(2, 7, 8, seed=seed) for seed in range(3)]
    dirty = [np.where(real[..., None], x, np.nan) for x in clean]
    expected = result_and_gradients(whole, options, *clean)
    assert_close(result_and_gradients(in_blocks, options, *dirty), expected)


def test_blocks_work_under_vmap_and_to_any_order(small_blocks):
    def derivatives(attend):
        def loss(x):
            return np.sum(attend(x, x, x, causal=True) ** 3)

        x, v = normal(7, 8), normal(7, 8, seed=1)
        each = flux.vmap(lambda x: flux.gradient(loss, x)[0])(np.stack([x, v]))
        curved = flux.gradient(lambda x: np.sum(flux.gradient(loss, x)[0] * v), x)
        return each, curved, flux.jvp(loss, x, v)

    assert_close(derivatives(in_blocks), derivatives(whole))


def test_each_block_has_its_own_dropout_and_the_gradient_the_same(small_blocks):
    dropout, zeros = flux.Dropout(0.5), np.zeros((40, 1))
    flux.trainmode(dropout)

    def weights(value):
        output = flux.dot_product_attention(zeros[:9], zeros, value, fdrop=dropout)
        return np.sum(output), output

    (_, kept), (grad,) = flux.withgradient(weights, np.eye(40))
    assert set(np.unique(kept)) == {0, 2 / 40}
    assert len(np.unique(kept, axis=0)) == 9
    assert_close(grad[:, 0], kept.sum(axis=0))


def test_any_other_fdrop_is_given_all_the_weights(small_blocks):
    shapes = []
    in_blocks(*inputs_of(7, 7), fdrop=lambda weights: shapes.append(weights.shape) or weights)
    assert shapes == [(2, 4, 7, 7)]


@pytest.mark.slow
@pytest.mark.parametrize(("dropout", "window"), [(0, None), (0.2, None), (0, 2)])
def test_compiled_blocks_are_right_and_lengths_share_plans(dropout, window, small_blocks, native):
    options = {"causal": True, "kv_heads": 2, "window": window}
    if dropout:
        options["fdrop"] = flux.Dropout(dropout)
        flux.trainmode(options["fdrop"])
    f = partial(result_and_gradients, in_blocks, options)
    compiled = flux.compile(f)
    for length in [13] if dropout else range(12 if window else 7, 30):
        inputs = inputs_of(length, length, kv_heads=2)
        flux.seed(length)
        expected = f(*inputs)
        flux.seed(length)
        assert_close(compiled(*inputs), expected)
    assert len(compiled._cache.plans) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("staged", [lambda f: f, flux.compile], ids=["eager", "compiled"])
def test_memory_grows_with_the_length(staged):
    layer = flux.MultiHeadAttention(16, nheads=4, kv_heads=2, window=700, dropout_prob=0.1)

    def peak(length):
        def loss(layer, x):
            hiding = {"mask": x[:, None, :, :1] > -2, "lengths": [length - 5]}
            return np.sum(layer(x, causal=True, **hiding) ** 2)

        step = staged(lambda *args: flux.gradient(loss, *args))
        return peak_bytes(step, layer, flux.randn32(1, length, 16))

    short, long = peak(1024), peak(4096)
    assert long < 5 * short
    assert long < 4 * 4096**2 * 4 / 3  # a third of the weights alone

"""Checks of the optimisations that begin at large sizes, made to apply at any size."""

from contextlib import contextmanager

import numpy as np
import pytest

import flux
from flux import Chain, Conv, Dense, relu
from flux.backends.cpu import band_chunks, bands
from flux.backends.cpu.products import packing
from flux.compiler.passes import recomputing
from flux.functional import fusing
from flux.jit import eager_loops


@contextmanager
def at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recomputing, "_LARGE", 0)
        patch.setattr(bands, "_LARGE_BYTES", 0)
        patch.setattr(bands, "_FEWEST_CHUNKS", 2)
        patch.setattr(band_chunks, "_FEWEST_ROWS", 1)
        patch.setattr(packing, "_FEWEST_REPEATS", 1)
        yield


@contextmanager
def native_from(elements):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusing, "LARGE", elements)
        patch.setattr(eager_loops, "_MANY_CALLS", elements)
        patch.setattr(eager_loops._caches, "functions", {})
        yield


def transformer():
    attention = flux.MultiHeadAttention(8, nheads=2)
    mix = Chain(flux.LayerNorm(8), Causal(attention))
    mlp = Chain(flux.RMSNorm(8), Dense(8, 20, flux.gelu), Dense(20, 8))
    return Chain(*(flux.SkipConnection(part, np.add) for part in (mix, mlp)))


class Causal(flux.Layer):
    def __init__(self, attention):
        self.attention = attention

    def __call__(self, x):
        return self.attention(x, causal=True)


MODELS = {
    "convolutions": lambda: (
        Chain(
            Conv((3, 3), 3, 6, padding="same"),
            flux.BatchNorm(6, relu),
            flux.MaxPool(2),
            Conv((3, 2), 6, 18, np.tanh, stride=2, padding=1),
            flux.DepthwiseConv((2, 2), 18, 18),
            flux.ConvTranspose((3, 3), 18, 4, stride=2, groups=2),
            flux.MeanPool(2, stride=1),
        ),
        (4, 10, 13, 3),
    ),
    "transformer": lambda: (transformer(), (6, 5, 8)),
    "recurrences": lambda: (Chain(flux.LSTM(3, 5), flux.GRU(5, 4)), (4, 6, 3)),
}


def results(model, x):
    def loss(model, x):
        y = model(x)
        return np.sum(y * np.cos(np.arange(y.size)).reshape(y.shape)), y

    (_, y), (d_model, d_x) = flux.withgradient(loss, model, x)
    return [y, d_x, *flux.params(d_model)]


def case(name):
    """Return a model in float64, an input, and what NumPy alone makes of them."""
    flux.seed(0)
    model, shape = MODELS[name]()
    rng = np.random.default_rng(0)
    model = flux.fmap(lambda p: p + rng.normal(0, 0.1, p.shape), flux.f64(model))
    x = rng.normal(size=shape)
    with native_from(np.inf):
        return model, x, results(model, x)


def assert_close(found, wanted):
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, 1e-9, 1e-11, strict=True)


def check_compiled(name):
    model, x, wanted = case(name)
    with at_any_size():
        assert_close(flux.compile(results)(model, x), wanted)

"""flux, through its public API, as a user would write it."""

from collections.abc import Callable
from typing import Any, SupportsFloat, assert_never

import models
import numpy as np
from workloads import LEARNING_RATE, WEIGHT_SEED, Workload

import flux
from contenders import Trainer

Module = Callable[[Any], Any]

ACTIVATIONS = {"identity": flux.identity, "relu": flux.relu, "tanh": np.tanh, "gelu": flux.gelu}


class Ode(flux.Layer):
    def __init__(self, field: Module, steps: int) -> None:
        self.field = field
        self.steps = steps

    def __call__(self, x: np.ndarray) -> np.ndarray:
        for _ in range(self.steps):
            x = models.runge_kutta(self.field, x, 1 / self.steps)
        return x


class Residual(flux.Layer):
    def __init__(self, body: Module, shortcut: Module, act: Module) -> None:
        self.body = body
        self.shortcut = shortcut
        self.act = act

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.act(self.body(x) + self.shortcut(x))


class CausalAttention(flux.Layer):
    def __init__(self, attention: flux.MultiHeadAttention) -> None:
        self.attention = attention

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.attention(x, causal=True)


def filled(layer: Module, *arrays: np.ndarray | None) -> Module:
    given = [array for array in arrays if array is not None]
    for parameter, array in zip(flux.params(layer), given, strict=True):
        parameter[...] = array
    return layer


def build(spec: models.Model, rng: np.random.Generator) -> Module:
    match spec:
        case models.Dense(inputs, outputs, act):
            return filled(flux.Dense(inputs, outputs, ACTIVATIONS[act]), *spec.draw(rng))
        case models.Conv(size, inputs, outputs, act, stride, padding, groups, bias):
            kind = flux.ConvTranspose if spec.transposed else flux.Conv
            options = {"stride": stride, "padding": padding, "groups": groups, "bias": bias}
            layer = kind((size, size), inputs, outputs, ACTIVATIONS[act], **options)
            return filled(layer, *spec.draw(rng))
        case models.MaxPool(size, stride, padding):
            return flux.MaxPool((size, size), stride=stride, padding=padding)
        case models.GlobalMeanPool():
            return flux.GlobalMeanPool()
        case models.Flatten():
            return flux.flatten
        case models.BatchNorm(channels, act):
            return flux.BatchNorm(channels, ACTIVATIONS[act])
        case models.LayerNorm(features):
            return flux.LayerNorm(features)
        case models.Embedding():
            return flux.Embedding(spec.draw(rng))
        case models.LSTM(width):
            return flux.Chain(*(filled(flux.LSTM(width, width), *own) for own in spec.draw(rng)))
        case models.CausalAttention(width, heads):
            attention = flux.MultiHeadAttention(width, nheads=heads)
            return CausalAttention(filled(attention, *spec.draw(rng)))
        case models.Residual(body, shortcut, act):
            return Residual(build(body, rng), build(shortcut, rng), ACTIVATIONS[act])
        case models.Chain(layers):
            return flux.Chain(*(build(layer, rng) for layer in layers))
        case models.Ode(field, steps):
            return Ode(build(field, rng), steps)
    assert_never(spec)


def loss(model: Module, x: np.ndarray, labels: np.ndarray) -> Any:
    return flux.logitcrossentropy(model(x), labels)


def prepare(workload: Workload, *, compiled: bool) -> Trainer:
    model = build(workload.model, np.random.default_rng(WEIGHT_SEED))
    opt = flux.setup(flux.Adam(LEARNING_RATE), model)

    def step(x: np.ndarray, labels: np.ndarray) -> SupportsFloat:
        return flux.train_step(loss, model, (x, labels), opt, compile=compiled)

    return Trainer(step, workload.batches())

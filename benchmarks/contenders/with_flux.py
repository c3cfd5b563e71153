"""flux, through its public API, as a user would write it."""

from collections.abc import Callable
from functools import partial
from typing import Any, assert_never

import models
import numpy as np
from workloads import LEARNING_RATE, WEIGHT_SEED, Batch

import flux
from contenders import Entry, Job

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


class ScannedOde(Ode):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        def lap(x: np.ndarray, _: None) -> tuple[np.ndarray, None]:
            return models.runge_kutta(self.field, x, 1 / self.steps), None

        return flux.scan(lap, x, length=self.steps)[0]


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
        case models.Attention(width, heads, causal):
            attention = filled(flux.MultiHeadAttention(width, nheads=heads), *spec.draw(rng))
            return CausalAttention(attention) if causal else attention
        case models.Residual(body, shortcut, act):
            return Residual(build(body, rng), build(shortcut, rng), ACTIVATIONS[act])
        case models.Chain(layers):
            return flux.Chain(*(build(layer, rng) for layer in layers))
        case models.Ode(field, steps, scan):
            return (ScannedOde if scan else Ode)(build(field, rng), steps)
    assert_never(spec)


def loss(model: Module, x: np.ndarray, labels: np.ndarray) -> Any:
    return flux.logitcrossentropy(model(x), labels)


def placed(tree: Any, entry: Entry) -> Any:
    return tree if entry.device == "cpu" else flux.gpu(tree, entry.device)


def built(spec: models.Model, entry: Entry) -> Module:
    return placed(build(spec, np.random.default_rng(WEIGHT_SEED)), entry)


def job(step: Callable[..., Any], batches: list[Batch], entry: Entry) -> Job:
    def arrays(result: Any) -> list[Any]:
        return [flux.cpu(part) for part in (result if isinstance(result, list) else [result])]

    if entry.device == "cpu":
        return Job(step, batches, arrays)
    from cupy.cuda.runtime import deviceSynchronize

    def finished_step(*batch: Any) -> Any:
        result = step(*batch)
        deviceSynchronize()
        return result

    return Job(finished_step, placed(batches, entry), arrays)


def compiled(f: Callable[..., Any], entry: Entry) -> Callable[..., Any]:
    return flux.compile(f) if entry.compiled else f


def train(spec: models.Model, batches: list[Batch], entry: Entry) -> Job:
    model = built(spec, entry)
    opt = flux.setup(flux.Adam(LEARNING_RATE), model)

    def step(x: np.ndarray, labels: np.ndarray) -> Any:
        return flux.train_step(loss, model, (x, labels), opt, compile=entry.compiled)

    def own_step(model: Module, x: np.ndarray, labels: np.ndarray) -> Any:
        value, (grads,) = flux.withgradient(lambda model: loss(model, x, labels), model)
        flux.update(opt, model, grads)
        return value

    return job(
        partial(compiled(own_step, entry), model) if entry.own_loop else step, batches, entry
    )


def predict(spec: models.Model, batches: list[Batch], entry: Entry) -> Job:
    return job(partial(flux.predict, built(spec, entry), compile=entry.compiled), batches, entry)


def pull_back(spec: models.Model, batches: list[Batch], entry: Entry) -> Job:
    def step(layer: Module, x: np.ndarray, seed: np.ndarray) -> list[np.ndarray]:
        y, back = flux.pullback(lambda layer, x: layer(x), layer, x)
        grads, dx = back(seed)
        return [y, dx, grads.weight, grads.bias]

    return job(partial(compiled(step, entry), built(spec, entry)), batches, entry)


def dihedral(_: None, batches: list[Batch], entry: Entry) -> Job:
    angle = partial(models.dihedral, np)
    each = compiled(flux.vmap(lambda p: flux.withgradient(angle, p)), entry)

    def step(points: np.ndarray) -> list[np.ndarray]:
        values, (grads,) = each(points)
        return [values, grads]

    return job(step, batches, entry)

"""flux, through its public API, as a user would write it."""

from collections.abc import Callable
from typing import Any, SupportsFloat, assert_never

import models
import numpy as np
from workloads import LEARNING_RATE, WEIGHT_SEED, Workload

import flux
from contenders import Trainer

Module = Callable[[Any], Any]

ACTIVATIONS = {"identity": flux.identity, "relu": flux.relu, "tanh": np.tanh}


class Ode(flux.Layer):
    def __init__(self, field: Module, steps: int) -> None:
        self.field = field
        self.steps = steps

    def __call__(self, x: np.ndarray) -> np.ndarray:
        for _ in range(self.steps):
            x = models.runge_kutta(self.field, x, 1 / self.steps)
        return x


def build(spec: models.Model, rng: np.random.Generator) -> Module:
    match spec:
        case models.Dense(inputs, outputs, act):
            layer = flux.Dense(inputs, outputs, ACTIVATIONS[act])
            layer.weight[...], layer.bias[...] = spec.draw(rng)
            return layer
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

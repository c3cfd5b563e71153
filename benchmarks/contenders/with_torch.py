"""PyTorch with fused Adam, eagerly or under ``torch.compile``."""

from typing import assert_never

import models
import numpy as np
import torch
from torch import Tensor, nn
from workloads import LEARNING_RATE, WEIGHT_SEED, Workload

from contenders import Trainer

ACTIVATIONS = {"identity": lambda x: x, "relu": torch.relu_, "tanh": torch.tanh_}
NARROW = 64


class Dense(nn.Module):
    """Keeps its weight in the layout measured to be faster: (in, out) if narrow, else (out, in)."""

    def __init__(self, spec: models.Dense, rng: np.random.Generator) -> None:
        super().__init__()
        weight, bias = map(torch.tensor, spec.draw(rng))
        self.narrow = min(weight.shape) < NARROW
        self.weight = nn.Parameter(weight if self.narrow else weight.T.contiguous())
        self.bias = nn.Parameter(bias)
        self.act = ACTIVATIONS[spec.act]

    def forward(self, x: Tensor) -> Tensor:
        if self.narrow and x.ndim == 2:
            return self.act(torch.addmm(self.bias, x, self.weight))
        weight = self.weight.T if self.narrow else self.weight
        return self.act(nn.functional.linear(x, weight, self.bias))


class Ode(nn.Module):
    def __init__(self, field: nn.Module, steps: int) -> None:
        super().__init__()
        self.field = field
        self.steps = steps

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(self.steps):
            x = models.runge_kutta(self.field, x, 1 / self.steps)
        return x


def build(spec: models.Model, rng: np.random.Generator) -> nn.Module:
    match spec:
        case models.Dense():
            return Dense(spec, rng)
        case models.Chain(layers):
            return nn.Sequential(*(build(layer, rng) for layer in layers))
        case models.Ode(field, steps):
            return Ode(build(field, rng), steps)
    assert_never(spec)


def prepare(workload: Workload, *, compiled: bool) -> Trainer:
    torch.set_flush_denormal(True)  # as XLA does by default
    model = build(workload.model, np.random.default_rng(WEIGHT_SEED))
    opt = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)

    def loss(x: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(x), labels)

    forward = torch.compile(loss, fullgraph=True, dynamic=False) if compiled else loss

    def step(x: Tensor, labels: Tensor) -> float:
        opt.zero_grad()
        value = forward(x, labels)
        value.backward()
        opt.step()
        return value.item()

    batches = [(torch.from_numpy(x), torch.from_numpy(labels)) for x, labels in workload.batches()]
    return Trainer(step, batches)

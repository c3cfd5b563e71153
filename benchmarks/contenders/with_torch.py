"""PyTorch with fused Adam, eagerly or under ``torch.compile``."""

from collections.abc import Callable
from functools import partial
from typing import assert_never

import models
import numpy as np
import torch
from torch import Tensor, nn
from workloads import LEARNING_RATE, WEIGHT_SEED, Workload

from contenders import Trainer

ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "gelu": partial(nn.functional.gelu, approximate="tanh"),
}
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


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class LSTM(nn.Module):
    """Takes time first. The second biases stay zero, or Adam would move the sum twice as far."""

    def __init__(self, spec: models.LSTM, rng: np.random.Generator) -> None:
        super().__init__()
        self.stack = nn.LSTM(spec.width, spec.width, spec.depth)
        for (*own, second_bias), arrays in zip(self.stack.all_weights, spec.draw(rng), strict=True):
            for parameter, array in zip(own, arrays, strict=True):
                fill(parameter, array.T)
            second_bias.requires_grad_(False).zero_()

    def forward(self, x: Tensor) -> Tensor:
        return self.stack(x)[0]


class CausalAttention(nn.Module):
    """Projects queries, keys and values in one product."""

    def __init__(self, spec: models.CausalAttention, rng: np.random.Generator) -> None:
        super().__init__()
        *inward, outward = spec.draw(rng)
        self.inward = nn.Parameter(torch.tensor(np.hstack(inward).T.copy()))
        self.outward = nn.Parameter(torch.tensor(outward.T.copy()))
        self.heads = spec.heads

    def forward(self, x: Tensor) -> Tensor:
        parts = nn.functional.linear(x, self.inward).chunk(3, -1)
        heads = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return nn.functional.linear(mixed.transpose(1, 2).flatten(2), self.outward)


class Residual(nn.Module):
    def __init__(self, spec: models.Residual, rng: np.random.Generator) -> None:
        super().__init__()
        self.body = build(spec.body, rng)
        self.shortcut = build(spec.shortcut, rng)
        self.act = ACTIVATIONS[spec.act]

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.body(x) + self.shortcut(x))


class Ode(nn.Module):
    def __init__(self, field: nn.Module, steps: int) -> None:
        super().__init__()
        self.field = field
        self.steps = steps

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(self.steps):
            x = models.runge_kutta(self.field, x, 1 / self.steps)
        return x


def fill(parameter: Tensor, array: np.ndarray) -> None:
    parameter.detach().copy_(torch.from_numpy(array))


def convolution(spec: models.Conv, rng: np.random.Generator) -> nn.Module:
    kind = nn.ConvTranspose2d if spec.transposed else nn.Conv2d
    sizes = spec.inputs, spec.outputs, spec.size, spec.stride, spec.padding
    layer = kind(*sizes, groups=spec.groups, bias=spec.bias)
    weight, bias = spec.draw(rng)
    fill(layer.weight, weight.transpose(3, 2, 0, 1))
    if bias is not None:
        fill(layer.bias, bias)
    return layer.to(memory_format=torch.channels_last)


def activated(layer: nn.Module, act: models.Activation) -> nn.Module:
    return layer if act == "identity" else nn.Sequential(layer, Function(ACTIVATIONS[act]))


def build(spec: models.Model, rng: np.random.Generator) -> nn.Module:
    match spec:
        case models.Dense():
            return Dense(spec, rng)
        case models.Conv(act=act):
            return activated(convolution(spec, rng), act)
        case models.MaxPool(size, stride, padding):
            return nn.MaxPool2d(size, stride, padding)
        case models.GlobalMeanPool():
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case models.Flatten():
            return Function(lambda x: x.permute(0, 2, 3, 1).flatten(1))  # no copy: channels last
        case models.BatchNorm(channels, act):
            return activated(nn.BatchNorm2d(channels), act)
        case models.LayerNorm(features):
            return nn.LayerNorm(features)
        case models.Embedding():
            return nn.Embedding.from_pretrained(torch.tensor(spec.draw(rng)), freeze=False)
        case models.LSTM():
            return LSTM(spec, rng)
        case models.CausalAttention():
            return CausalAttention(spec, rng)
        case models.Residual():
            return Residual(spec, rng)
        case models.Chain(layers):
            return nn.Sequential(*(build(layer, rng) for layer in layers))
        case models.Ode(field, steps):
            return Ode(build(field, rng), steps)
    assert_never(spec)


def tensor(array: np.ndarray) -> Tensor:
    """Images get PyTorch's order of axes, and stay channels last in memory."""
    shared = torch.from_numpy(array)
    return shared.permute(0, 3, 1, 2) if array.ndim == 4 else shared


def prepare(workload: Workload, *, compiled: bool) -> Trainer:
    torch.set_flush_denormal(True)  # as XLA does by default
    model = build(workload.model, np.random.default_rng(WEIGHT_SEED))
    opt = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    recurrent = models.is_recurrent(workload.model)

    def loss(x: Tensor, labels: Tensor) -> Tensor:
        logits = model(x)
        return nn.functional.cross_entropy(
            logits.flatten(0, 1) if x.ndim < logits.ndim else logits, labels
        )

    # torch.compile leaves nn.LSTM to its own fused kernel, which breaks the graph.
    forward = torch.compile(loss, fullgraph=not recurrent, dynamic=False) if compiled else loss

    def step(x: Tensor, labels: Tensor) -> float:
        opt.zero_grad()
        value = forward(x, labels)
        value.backward()
        opt.step()
        return value.item()

    batches = workload.batches(time_major=recurrent)
    return Trainer(step, [(tensor(x), tensor(labels.ravel())) for x, labels in batches])

"""PyTorch with fused Adam, eagerly or under ``torch.compile``."""

import itertools
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, assert_never

import models
import numpy as np
import torch
from torch import Tensor, nn
from workloads import LEARNING_RATE, WEIGHT_SEED, Batch, time_first

from contenders import Entry, Job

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


class Attention(nn.Module):
    """Projects queries, keys and values in one product."""

    def __init__(self, spec: models.Attention, rng: np.random.Generator) -> None:
        super().__init__()
        *inward, outward = spec.draw(rng)
        self.inward = nn.Parameter(torch.tensor(np.hstack(inward).T.copy()))
        self.outward = nn.Parameter(torch.tensor(outward.T.copy()))
        self.heads, self.causal = spec.heads, spec.causal

    def forward(self, x: Tensor) -> Tensor:
        parts = nn.functional.linear(x, self.inward).chunk(3, -1)
        heads = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=self.causal)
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
    return layer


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
        case models.Attention():
            return Attention(spec, rng)
        case models.Residual():
            return Residual(spec, rng)
        case models.Chain(layers):
            return nn.Sequential(*(build(layer, rng) for layer in layers))
        case models.Ode(field, steps):
            return Ode(build(field, rng), steps)
    assert_never(spec)


def fold_norms(module: nn.Module) -> None:
    """Merges each BatchNorm, in test mode, into the convolution before it."""
    for chain in [each for each in module.modules() if isinstance(each, nn.Sequential)]:
        for i, (conv, after) in enumerate(itertools.pairwise(list(chain))):
            norm, *rest = after if isinstance(after, nn.Sequential) and after else [after]
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                chain[i], chain[i + 1] = (
                    nn.utils.fuse_conv_bn_eval(conv, norm),
                    nn.Sequential(*rest),
                )


def layout(entry: Entry) -> torch.memory_format:
    return torch.channels_last if entry.channels_last else torch.contiguous_format


def built(spec: models.Model, entry: Entry) -> nn.Module:
    torch.set_flush_denormal(True)  # as XLA does by default
    if entry.device == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
    model = build(spec, np.random.default_rng(WEIGHT_SEED))
    return model.to(entry.device, memory_format=layout(entry))


def placed(batches: list[Batch], entry: Entry) -> list[tuple[Tensor, ...]]:
    """Images get PyTorch's order of axes. An array that recurs is moved once."""

    def tensor(array: np.ndarray) -> Tensor:
        moved = torch.from_numpy(array).to(entry.device)
        if array.ndim < 4:
            return moved
        return moved.permute(0, 3, 1, 2).contiguous(memory_format=layout(entry))

    distinct = {id(array): array for batch in batches for array in batch}
    tensors = {key: tensor(array) for key, array in distinct.items()}
    return [tuple(tensors[id(array)] for array in batch) for batch in batches]


def compiled(f: Callable[..., Tensor], entry: Entry, *, whole: bool = True) -> Callable[..., Any]:
    mode = "reduce-overhead" if entry.device == "cuda" else None  # CUDA graphs
    return torch.compile(f, fullgraph=whole, dynamic=False, mode=mode) if entry.compiled else f


def finished(tensors: list[Tensor]) -> list[Tensor]:
    if tensors[0].is_cuda:
        torch.cuda.synchronize()
    return tensors


def on_host(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().cpu() for tensor in tensors]


def train(spec: models.Model, batches: list[Batch], entry: Entry) -> Job:
    model = built(spec, entry)
    opt = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    recurrent = models.is_recurrent(spec)

    def loss(x: Tensor, labels: Tensor) -> Tensor:
        logits = model(x)
        rows = logits if logits.ndim == 2 else logits.flatten(0, 1)
        return nn.functional.cross_entropy(rows, labels)

    # torch.compile leaves nn.LSTM to its own fused kernel, which breaks the graph.
    forward = compiled(loss, entry, whole=not recurrent)
    replays_graphs = entry.compiled and entry.device == "cuda"

    def step(x: Tensor, labels: Tensor) -> float:
        if replays_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        opt.zero_grad()
        value = forward(x, labels)
        value.backward()
        opt.step()
        return value.item()  # on a GPU, this waits for all that came before it

    batches = time_first(batches) if recurrent else batches
    return Job(step, placed([(x, labels.ravel()) for x, labels in batches], entry))


def predict(spec: models.Model, batches: list[Batch], entry: Entry) -> Job:
    model = built(spec, entry).eval()
    fold_norms(model)
    if entry.compiled:
        import_module("torch._inductor.config").freezing = True  # packs the weights once
    forward = compiled(model.to(memory_format=layout(entry)), entry)
    step = torch.inference_mode()(lambda x: finished([forward(x)]))
    return Job(step, placed(batches, entry), on_host)


def pull_back(spec: models.Model, batches: list[Batch], entry: Entry) -> Job:
    layer = built(spec, entry)

    def step(x: Tensor, seed: Tensor) -> list[Tensor]:
        y = layer(x.requires_grad_())
        return finished([y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), seed)])

    return Job(step, placed(batches, entry), on_host)

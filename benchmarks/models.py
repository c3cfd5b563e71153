"""Models described without a framework, so that every contender builds the same one.

Arrays are batch first and channels last, and weights are drawn in flux's layouts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Shape = tuple[int, ...]
Activation = Literal["identity", "relu", "tanh", "gelu"]


class Part:
    """By default a part keeps the shape of its input, and has no matrix product."""

    def output(self, shape: Shape) -> Shape:
        return shape

    def products(self, shape: Shape) -> Iterator[int]:
        """The multiply-adds of the forward pass's matrix products, in order."""
        yield from ()


@dataclass(frozen=True)
class Dense(Part):
    inputs: int
    outputs: int
    act: Activation = "identity"

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A weight of shape (inputs, outputs), and a bias."""
        fans = self.inputs + self.outputs
        return glorot(rng, fans, self.inputs, self.outputs), glorot(rng, fans, self.outputs)

    def output(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.outputs)

    def products(self, shape: Shape) -> Iterator[int]:
        yield math.prod(shape) * self.outputs


@dataclass(frozen=True)
class Conv(Part):
    size: int
    inputs: int
    outputs: int
    act: Activation = "identity"
    stride: int = 1
    padding: int = 0
    groups: int = 1
    bias: bool = True
    transposed: bool = False

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        """A weight of shape (size, size, inputs / groups, outputs), or its adjoint's; a bias."""
        first, last = (self.inputs, self.outputs)[:: -1 if self.transposed else 1]
        fans = self.size**2 * (first + last) // self.groups
        weight = glorot(rng, fans, self.size, self.size, first // self.groups, last)
        return weight, glorot(rng, fans, self.outputs) if self.bias else None

    def output(self, shape: Shape) -> Shape:
        if self.transposed:
            space = ((n - 1) * self.stride + self.size - 2 * self.padding for n in shape[1:3])
            return (shape[0], *space, self.outputs)
        return (shape[0], *windows(self, shape), self.outputs)

    def products(self, shape: Shape) -> Iterator[int]:
        places = math.prod((shape if self.transposed else self.output(shape))[:-1])
        yield places * self.size**2 * self.inputs * self.outputs // self.groups


@dataclass(frozen=True)
class MaxPool(Part):
    size: int = 2
    stride: int = 2
    padding: int = 0

    def output(self, shape: Shape) -> Shape:
        return (shape[0], *windows(self, shape), shape[-1])


@dataclass(frozen=True)
class GlobalMeanPool(Part):
    def output(self, shape: Shape) -> Shape:
        return shape[0], shape[-1]


@dataclass(frozen=True)
class Flatten(Part):
    def output(self, shape: Shape) -> Shape:
        return shape[0], math.prod(shape[1:])


@dataclass(frozen=True)
class BatchNorm(Part):
    channels: int
    act: Activation = "identity"


@dataclass(frozen=True)
class LayerNorm(Part):
    features: int


@dataclass(frozen=True)
class Embedding(Part):
    tokens: int
    features: int

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((self.tokens, self.features), np.float32)

    def output(self, shape: Shape) -> Shape:
        return (*shape, self.features)

    def products(self, shape: Shape) -> Iterator[int]:
        yield 0  # but it comes first, so the product after it needs the gradient of its input


@dataclass(frozen=True)
class LSTM(Part):
    """A stack of LSTM layers, all of one width."""

    width: int
    depth: int

    def draw(self, rng: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each layer's input weight, recurrent weight and bias."""
        shapes = (self.width, 4 * self.width), (self.width, 4 * self.width), (4 * self.width,)
        return [tuple(glorot(rng, 5 * self.width, *s) for s in shapes) for _ in range(self.depth)]

    def products(self, shape: Shape) -> Iterator[int]:
        yield self.depth * math.prod(shape) * 8 * self.width


@dataclass(frozen=True)
class Attention(Part):
    width: int
    heads: int
    causal: bool = True

    def draw(self, rng: np.random.Generator) -> list[np.ndarray]:
        """The weights for queries, keys, values and the output. There are no biases."""
        return [glorot(rng, 2 * self.width, self.width, self.width) for _ in range(4)]

    def products(self, shape: Shape) -> Iterator[int]:
        yield math.prod(shape) * (4 * self.width + 2 * shape[1])


@dataclass(frozen=True)
class Chain(Part):
    layers: tuple[Model, ...]

    def output(self, shape: Shape) -> Shape:
        for layer in self.layers:
            shape = layer.output(shape)
        return shape

    def products(self, shape: Shape) -> Iterator[int]:
        for layer in self.layers:
            yield from layer.products(shape)
            shape = layer.output(shape)


@dataclass(frozen=True)
class Residual(Part):
    """``act(body(x) + shortcut(x))``."""

    body: Model
    shortcut: Model = Chain(())
    act: Activation = "identity"

    def output(self, shape: Shape) -> Shape:
        return self.body.output(shape)

    def products(self, shape: Shape) -> Iterator[int]:
        yield from self.body.products(shape)
        yield from self.shortcut.products(shape)


@dataclass(frozen=True)
class Ode(Part):
    """Integrates dx/dt = field(x) over one unit of time, in equal Runge-Kutta steps."""

    field: Model
    steps: int
    scan: bool = False  # flux's loop is `flux.scan`, and not Python's

    def products(self, shape: Shape) -> Iterator[int]:
        for _ in range(4 * self.steps):
            yield from self.field.products(shape)


Model = (
    Dense
    | Conv
    | MaxPool
    | GlobalMeanPool
    | Flatten
    | BatchNorm
    | LayerNorm
    | Embedding
    | LSTM
    | Attention
    | Chain
    | Residual
    | Ode
)


def chain(*layers: Model) -> Chain:
    return Chain(layers)


def is_recurrent(model: Model) -> bool:
    return isinstance(model, Chain) and any(isinstance(layer, LSTM) for layer in model.layers)


def glorot(rng: np.random.Generator, fans: int, *shape: int) -> np.ndarray:
    limit = np.sqrt(6 / fans)
    return rng.uniform(-limit, limit, shape).astype(np.float32)


def windows(spec: Conv | MaxPool, shape: Shape) -> Shape:
    return tuple((n + 2 * spec.padding - spec.size) // spec.stride + 1 for n in shape[1:3])


def runge_kutta(field: Callable[[Any], Any], x: Any, dt: float) -> Any:
    """One classic fourth-order step, in operators that every framework's arrays have."""
    k1 = field(x)
    k2 = field(x + dt / 2 * k1)
    k3 = field(x + dt / 2 * k2)
    k4 = field(x + dt * k3)
    return x + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def dihedral(xp: Any, p: Any) -> Any:
    """The angle between the planes of four points, in the NumPy-like namespace ``xp``."""
    a, b, c = p[1] - p[0], p[2] - p[1], p[3] - p[2]
    u, v = xp.cross(a, b), xp.cross(b, c)
    return xp.arctan2(xp.cross(u, v) @ b, (u @ v) * xp.linalg.norm(b))

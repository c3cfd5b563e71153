"""Random numbers from a counter, so that eager and compiled code see the same ones."""

import math
from typing import Any

import numpy as np

from flux.core.box import create
from flux.core.primitive import DType, Typed
from flux.core.randomness import account_for, draws, generator
from flux.ops.elementwise import Pointwise
from flux.ops.shapes import Iota
from flux.tree.leaves import Array, Shape


class Uniform(Pointwise):
    """A number in [0, 1) from a key and a counter, by SplitMix64, the same on every path."""

    differentiable = False
    code = "uniform({0}, {1})"

    def value(self, key: Array, counter: Array) -> Array:
        bits = counter.astype(np.uint64, order="C").reshape(-1)
        bits *= 0x9E3779B97F4A7C15
        bits += key
        for distance, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            bits ^= bits >> distance
            bits *= factor
        return ((bits >> 40).astype(np.float32) / 2**24).reshape(counter.shape)

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return np.dtype(np.uint64), np.dtype(np.uint64), np.dtype(np.float32)


_uniform = Uniform()


def uniform(shape: Shape, like: Array, rng: Any = None) -> Array:
    """Draw float32 numbers in [0, 1), computed wherever ``like`` is."""
    rng = generator(rng)
    key = rng.integers(2**64, dtype=np.uint64)
    account_for(rng)
    counter = create(like, Iota(shape))
    stride = math.prod(shape)
    for size, box, *_ in draws.get():
        counter = counter + box(np.arange(size) * stride)
        stride *= size
    return _uniform(key, counter)

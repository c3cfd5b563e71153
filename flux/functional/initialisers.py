"""Initial weights, in float32. Called without a shape, each returns itself with its options set."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flux.ops.random import generator
from flux.tree.leaves import Array

Initialiser = Callable[..., Array]


def glorot_uniform(*shape: int, gain: float = 1, rng: Any = None) -> Array:
    """Draw uniformly within ``gain * sqrt(6 / (fan_in + fan_out))`` of zero."""
    if not shape:
        return functools.partial(
            glorot_uniform, gain=gain, rng=None if rng is None else generator(rng)
        )
    bound = gain * math.sqrt(6 / max(sum(_fans(shape)), 1))
    return generator(rng).uniform(-bound, bound, shape).astype(np.float32)


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return how many inputs and outputs meet at a weight of shape ``(*kernel, in, out)``."""
    if len(shape) == 1:
        return 1, shape[0]
    taps = math.prod(shape[:-2])
    return taps * shape[-2], taps * shape[-1]

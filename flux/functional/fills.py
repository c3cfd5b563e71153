"""Plain float32 arrays, which also serve as initialisers."""

from typing import Any

import numpy as np

from flux.ops.random import generator
from flux.tree.leaves import Array


def zeros32(*shape: int) -> Array:
    """Return zeros."""
    return np.zeros(shape, np.float32)


def ones32(*shape: int) -> Array:
    """Return ones."""
    return np.ones(shape, np.float32)


def rand32(*shape: int, rng: Any = None) -> Array:
    """Draw uniformly from [0, 1)."""
    return generator(rng).random(shape, np.float32)


def randn32(*shape: int, rng: Any = None) -> Array:
    """Draw from the standard normal distribution."""
    return generator(rng).standard_normal(shape, np.float32)

"""Dropout, and its variant for self-normalising networks."""

from numbers import Real
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from flux.core.foreign import is_sparse
from flux.core.randomness import generator
from flux.functional.activations.common import as_floats
from flux.layers.common import Builtin
from flux.numpy_api.sparse import as_sparse
from flux.ops.random import uniform
from flux.tree.leaves import Array, briefly
from flux.tree.modes import is_training

_FLOOR = -1.7580993408473766
"""The limit of ``selu`` at minus infinity."""


class Dropout(Builtin):
    """In training, zeroes each element with probability ``p`` and scales the rest by 1 / (1 - p).

    The mask varies along ``axis``, an integer or a tuple, and is shared along the other axes; by
    default it varies along all. ``rng``, a seed or a NumPy generator, gives the layer draws of its
    own; without it, ``flux.seed`` decides.
    """

    def __init__(self, p: float, axis: Any = None, rng: Any = None) -> None:
        self.p = _probability("Dropout", p)
        self.axis = axis
        self.rng = None if rng is None else generator(rng)

    @property
    def is_elementwise(self) -> bool:
        """Whether attention may call it on a block of its weights at a time."""
        return type(self) is Dropout and self.axis is None

    def __call__(self, x: Array) -> Array:
        if self.p == 0 or not is_training(self):
            return x
        if is_sparse(x) and self.axis is None:  # a zero stays one whether it is dropped or not
            return (x := as_sparse(x)).with_values(self(x.values))
        x = as_floats(x)
        axes = range(x.ndim) if self.axis is None else normalize_axis_tuple(self.axis, x.ndim)
        shape = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
        survives = uniform(shape, like=x, rng=self.rng) >= self.p
        return np.where(survives, x * (1 / (1 - self.p) if self.p < 1 else 1), 0)


class AlphaDropout(Builtin):
    """In training, sets each element to ``selu``'s lower limit with probability ``p``.

    A gain and an offset follow, so that an input of mean 0 and variance 1 keeps both. ``rng``, a
    seed or a NumPy generator, gives the layer draws of its own; without it, ``flux.seed`` decides.
    """

    def __init__(self, p: float, *, rng: Any = None) -> None:
        self.p = _probability("AlphaDropout", p)
        self.rng = None if rng is None else generator(rng)

    def __call__(self, x: Array) -> Array:
        if self.p == 0 or not is_training(self):
            return x
        x, p = as_floats(x), self.p
        survives = uniform(x.shape, like=x, rng=self.rng) >= p
        gain = ((1 - p) * (1 + p * _FLOOR**2)) ** -0.5 if p < 1 else 0.0
        return np.where(survives, x, _FLOOR) * gain - gain * _FLOOR * p


def _probability(layer: str, p: Any) -> float:
    if not ((isinstance(p, Real) or getattr(p, "shape", None) == ()) and 0 <= p <= 1):
        raise ValueError(f"{layer}'s p is a probability, from 0 to 1, but is {briefly(p)}.")
    return float(p)

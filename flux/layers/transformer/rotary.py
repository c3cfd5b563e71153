"""Rotary positions."""

import functools
import math

import numpy as np

from flux.core.operands import as_array
from flux.core.primitive import DType, Linear, Operands, Parametrised, Primitive, Typed
from flux.core.trace import pure
from flux.functional.activations.common import as_floats
from flux.functional.arguments import positive
from flux.layers.common import Builtin, as_setting
from flux.ops.elementwise import cast
from flux.ops.shapes import counted
from flux.tree.leaves import Array, Shape


class Rotary(Builtin):
    """Turns pairs of features by angles that grow with the position, in heads of ``size`` features.

    Features ``i`` and ``i + size / 2`` turn by ``position * base ** (-2 * i / size)``, so the
    product of a query and a key depends on their distance alone. It has no parameters.

    ``stretch`` slows all turns by that factor, for a longer context. With ``ramp=(short, long)``,
    as in Llama 3, it spares the wavelengths below ``short``, and acts in full above ``long``.
    """

    def __init__(
        self,
        size: int,
        /,
        base: float = 10000.0,
        *,
        stretch: float = 1.0,
        ramp: tuple[float, float] | None = None,
    ) -> None:
        self._require_sizes(size=size)
        if size % 2:
            raise ValueError(self._needs("an even number of features in a head", size))
        if ramp is not None and not (np.shape(ramp) == (2,) and 0 < ramp[0] < ramp[1]):
            raise ValueError(self._needs("two wavelengths for ramp, the shorter first,", ramp))
        self.size = int(size)
        self.base = positive("Rotary", "base", base)
        self.stretch = positive("Rotary", "stretch", stretch)
        self.ramp = as_setting(ramp)

    def __call__(self, x: Array, positions: Array = None) -> Array:
        """Turn ``x``, of shape ``(..., time, features)``. By default positions count from 0."""
        x = as_floats(x)
        if x.ndim < 2 or x.shape[-1] % self.size:
            raise self._misfit(f"inputs of shape (..., time, a multiple of {self.size})", x.shape)
        positions = counted(x, x.shape[-2]) if positions is None else as_array(positions)
        if positions.shape not in (x.shape[-2:-1], x.shape[:-1]):
            wanted = f"positions of shape {x.shape[-2:-1]} or {x.shape[:-1]}"
            raise self._misfit(wanted, positions.shape)
        dtype = np.float64 if x.dtype == np.float64 else np.float32  # halves cannot count far
        angles = _Angles(self.size, self.base, self.stretch, self.ramp)(cast(positions, dtype))
        return _turned(x, np.cos(angles), np.sin(angles))


class _Angles(Linear, Parametrised):
    """Positions times frequencies. As a primitive, it is one node that all of a model shares."""

    size: int
    base: float
    stretch: float
    ramp: tuple[float, float] | None

    def value(self, positions: Array) -> Array:
        return positions[..., None, None] * _frequencies(self, positions.dtype)

    decompose = value

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return (*args[0].shape, 1, self.size // 2), args[0].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return np.sum(g * _frequencies(self, g.dtype), axis=(-2, -1))

    def over_batch(self, size: int) -> Primitive:
        return self


@functools.cache
def _frequencies(angles: _Angles, dtype: DType) -> Array:
    frequencies = angles.base ** -(np.arange(0, angles.size, 2) / angles.size)
    spared: Array = 0
    if (ramp := angles.ramp) is not None:
        spared = np.interp(frequencies, [2 * math.pi / ramp[1], 2 * math.pi / ramp[0]], [0, 1])
    return (frequencies * (spared + (1 - spared) / angles.stretch)).astype(dtype)


@pure
def _turned(x: Array, cos: Array, sin: Array) -> Array:
    half = cos.shape[-1]
    heads = x.reshape(*x.shape[:-1], x.shape[-1] // (2 * half), 2 * half)
    a, b = heads[..., :half], heads[..., half:]
    turned = np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
    return cast(turned, x.dtype).reshape(x.shape)

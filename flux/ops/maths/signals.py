"""The convolution of two signals, and the Fourier transform."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from flux.core.box import create
from flux.core.primitive import Bilinear, DType, Linear, Operands, Stackable, Typed
from flux.core.sized import Sized
from flux.core.spans import span
from flux.ops.linalg.factorisations import real_dtype
from flux.ops.shapes import Iota, Slice, Unslice, along
from flux.tree.leaves import Array, Shape

Norm = Literal["backward", "ortho", "forward"] | None


class Convolve(Bilinear, Stackable):
    """The ``"full"`` or ``"valid"`` convolution along the last axes of two equal stacks."""

    mode: Any

    def value(self, a: Array, v: Array) -> Array:
        out = np.empty(*self.infer(a, v))
        for lane in np.ndindex(a.shape[:-1]):
            out[lane] = np.convolve(a[lane], v[lane], self.mode)
        return out

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        (*stack, n), m = args[0].shape, args[1].shape[-1]
        return (*stack, n + m - 1 if self.mode == "full" else abs(n - m) + 1), args[0].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        other = args[1 - i]
        is_longer = args[i].shape[-1] > other.shape[-1]
        mode = "full" if self.mode == "valid" and is_longer else "valid"
        return Convolve(mode)(g, other[..., ::-1])


class Transform(Linear, Stackable, Sized):
    """NumPy's ``function`` of ``n`` points, along an ``axis`` that counts from the end."""

    function: Callable[..., Array]
    n: int
    axis: int
    norm: Norm
    sized = ("n",)

    def value(self, x: Array) -> Array:
        return self.function(x, self.n, self.axis, self.norm)

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        shape = list(args[0].shape)
        shape[self.axis] = self.n // 2 + 1 if self.function is np.fft.rfft else self.n
        return tuple(shape), self.function(np.zeros(2, args[0].dtype)).dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        if self.function is np.fft.irfft:
            # Each frequency stands for its negative too, unless it is its own.
            counts = np.where(2 * create(g, Iota((self.n // 2 + 1,))) % self.n, 2, 1)
            counts = counts.astype(real_dtype(g.dtype)).reshape(-1, *[1] * ~self.axis)
            share = np.fft.ihfft(g, self.n, self.axis, self.norm) * counts
        else:  # the matrix is symmetric, and rfft is the first rows of fft
            function = np.fft.fft if self.function is np.fft.rfft else self.function
            share = function(g, self.n, self.axis, self.norm)
        return _resized(share, args[0].shape, g.ndim + self.axis)


def _resized(x: Array, shape: Shape, axis: int) -> Array:
    """Crop ``x``, or pad it with zeros, along the one axis in which it differs from ``shape``."""
    if x.shape == shape:
        return x
    common = along(shape, axis, span(0, min(shape[axis], x.shape[axis])))
    return Slice(common)(x) if x.shape[axis] > shape[axis] else Unslice(shape, (common,))(x)

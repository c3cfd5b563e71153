"""``np.fft``, ``np.convolve`` and ``np.correlate``.

As in NumPy, a transform over several axes is one along each in turn.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from flux.core.operands import as_array
from flux.core.sizes import is_fixed
from flux.numpy_api.reductions_and_products import Axis
from flux.numpy_api.table import Unsupported, implements
from flux.ops.elementwise import cast, conjugate
from flux.ops.linalg.factorisations import LAST_TWO
from flux.ops.maths.signals import Convolve, Norm, Transform
from flux.tree.leaves import Array

Sizes = Sequence[Any] | None

_OPPOSITE: dict[Norm, Norm] = {
    None: "forward",
    "backward": "forward",
    "ortho": "ortho",
    "forward": "backward",
}


def _transform(function: Any, a: Array, n: int | None, axis: int, norm: Norm) -> Array:
    axis = normalize_axis_index(axis, a.ndim) - a.ndim
    if n is None:
        n = 2 * (a.shape[axis] - 1) if function in (np.fft.irfft, np.fft.hfft) else a.shape[axis]
    if n < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    if norm not in _OPPOSITE:
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    if function is np.fft.hfft:
        return _transform(np.fft.irfft, conjugate(a), n, axis, _OPPOSITE[norm])
    if function is np.fft.ihfft:
        return conjugate(_transform(np.fft.rfft, a, n, axis, _OPPOSITE[norm]))
    return Transform(function, operator.index(n) if is_fixed(n) else n, axis, norm)(a)


def _enter_one_axis(function: Any) -> None:
    @implements(function)
    def version(a: Array, n: int | None = None, axis: int = -1, norm: Norm = None) -> Array:
        return _transform(function, a, n, axis, norm)


def _enter_many_axes(function: Any, default: Sizes, last: Any, others: Any) -> None:
    @implements(function)
    def version(a: Array, s: Sizes = None, axes: Sizes = default, norm: Norm = None) -> Array:
        if axes is None:
            axes = range(-(a.ndim if s is None else len(s)), 0)
        sizes = [None] * len(axes) if s is None else s
        if len(sizes) != len(axes):
            raise ValueError("Shape and axes have different lengths.")
        if last is not others and len(axes) == 0:
            raise IndexError("A real transform needs at least one axis.")
        steps = [
            (last if i == len(axes) - 1 else others, a.shape[axis] if n == -1 else n, axis)
            for i, (n, axis) in enumerate(zip(sizes, axes, strict=True))
        ]
        shape = a.shape
        for step, n, axis in steps if last is np.fft.irfft else reversed(steps):
            size = shape[axis] if n is None and step is others else n
            a = _transform(step, a, size, axis, norm)
        return a


for _function in (np.fft.fft, np.fft.ifft, np.fft.rfft, np.fft.irfft, np.fft.hfft, np.fft.ihfft):
    _enter_one_axis(_function)

for _of_two, _of_all, *_steps in (
    (np.fft.fft2, np.fft.fftn, np.fft.fft, np.fft.fft),
    (np.fft.ifft2, np.fft.ifftn, np.fft.ifft, np.fft.ifft),
    (np.fft.rfft2, np.fft.rfftn, np.fft.rfft, np.fft.fft),
    (np.fft.irfft2, np.fft.irfftn, np.fft.irfft, np.fft.ifft),
):
    _enter_many_axes(_of_two, LAST_TWO, *_steps)
    _enter_many_axes(_of_all, None, *_steps)


def _shifted(x: Array, axes: Axis, direction: int) -> Array:
    axes = range(x.ndim) if axes is None else np.ravel(axes).tolist()
    return np.roll(x, [direction * (x.shape[axis] // 2) for axis in axes], tuple(axes))


implements(np.fft.fftshift)(lambda x, axes=None: _shifted(x, axes, 1))
implements(np.fft.ifftshift)(lambda x, axes=None: _shifted(x, axes, -1))


def _convolved(a: Array, v: Array, mode: str, leans_right: bool = False) -> Array:
    if mode not in ("full", "same", "valid"):
        raise Unsupported(f"with mode={mode!r}")
    if a.ndim != 1 or v.ndim != 1 or 0 in (a.size, v.size):
        raise ValueError(f"Expected two vectors with entries, not shapes {a.shape} and {v.shape}")
    dtype = np.promote_types(a.dtype, v.dtype)
    found = Convolve("valid" if mode == "valid" else "full")(cast(a, dtype), cast(v, dtype))
    if mode != "same":
        return found
    shorter, longer = sorted((a.size, v.size))
    start = (shorter - 1 + leans_right) // 2
    return found[start : start + longer]


@implements(np.convolve)
def convolve(a: Array, v: Array, mode: str = "full") -> Array:
    return _convolved(np.atleast_1d(as_array(a)), np.atleast_1d(as_array(v)), mode)


@implements(np.correlate)
def correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    a, v = as_array(a), as_array(v)
    mirrored = np.flip(conjugate(v))
    return _convolved(a, mirrored, mode, leans_right=v.size > a.size)

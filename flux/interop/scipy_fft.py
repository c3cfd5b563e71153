"""A back end of ``scipy.fft`` for our arrays, in terms of ``np.fft``."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from flux.core.box import Box
from flux.tree.leaves import Array

__ua_domain__ = "numpy.scipy.fft"

_SHIFTS = {
    "dct": {1: (0, 0, -1), 2: (0, 0.5, 0), 3: (0.5, 0, 0), 4: (0.5, 0.5, 0)},
    "dst": {1: (1, 1, 1), 2: (1, 0.5, 0), 3: (0.5, 1, 0), 4: (0.5, 0.5, 0)},
}
"""For each type, ``(a, b, c)`` in the angle ``pi * (k + a) * (j + b) / (n + c)``."""
_OPPOSITE_NORMS = {"backward": "forward", "forward": "backward"}

_signature = functools.cache(inspect.signature)


def install(fft: ModuleType) -> None:
    fft.register_backend(sys.modules[__name__])


def __ua_function__(method: Callable[..., Array], args: Any, kwargs: Any) -> Any:
    name = method.__name__
    if not isinstance(args[0] if args else kwargs.get("x"), Box) or name.endswith("fht"):
        return NotImplemented
    call = _signature(method).bind(*args, **kwargs)
    call.apply_defaults()
    x, given = call.arguments["x"], call.arguments
    x = x.astype(np.float32) if x.dtype.itemsize < 4 and x.dtype.kind in "fV" else x
    if hasattr(np.fft, name) and "n" in given:
        return getattr(np.fft, name)(x, given["n"], given["axis"], given["norm"])
    if (kind := name.removeprefix("i")) in _SHIFTS:
        return _trigonometric(name, x, given["n"], given["axis"], given)
    if hasattr(np.fft, name):
        return getattr(np.fft, name)(x, *_sizes_and_axes(x, given), given["norm"])
    if kind in ("hfft2", "hfftn"):
        norm = given["norm"] or "backward"
        settings: Any = *_sizes_and_axes(x, given), _OPPOSITE_NORMS.get(norm, norm)
        if name.startswith("i"):
            return np.conj(np.fft.rfftn(x, *settings))
        return np.fft.irfftn(np.conj(x), *settings)
    if kind in ("dctn", "dstn"):
        sizes, axes = _sizes_and_axes(x, given)
        for n, axis in zip(sizes or [x.shape[axis] for axis in axes], axes, strict=True):
            x = _trigonometric(name[:-1], x, n, axis, given)
        return x
    return NotImplemented


def _sizes_and_axes(x: Array, given: dict[str, Any]) -> tuple[list[int] | None, list[int]]:
    sizes, axes = (None if given[k] is None else np.ravel(given[k]).tolist() for k in ("s", "axes"))
    axes = [*range(-len(sizes or x.shape), 0)] if axes is None else axes
    if sizes is None:
        return None, axes
    return [x.shape[axis] if n == -1 else n for n, axis in zip(sizes, axes, strict=True)], axes


def _trigonometric(name: str, x: Array, n: int | None, axis: int, given: dict[str, Any]) -> Array:
    """A cosine or sine transform is one part of a Fourier transform of twice the length."""
    if x.dtype.kind == "c":
        real, imag = (_trigonometric(name, part, n, axis, given) for part in (x.real, x.imag))
        return real + 1j * imag
    kind, norm, is_inverse = given["type"], given["norm"] or "backward", name.startswith("i")
    x, n = np.moveaxis(x, axis, -1), x.shape[axis] if n is None else n
    if kind not in range(1, 5) or norm not in ("backward", "ortho", "forward"):
        raise ValueError(f"{name} has types 1 to 4 and three norms, not {kind!r} and {norm!r}.")
    a, b, c = _SHIFTS[name[-3:]][{2: 3, 3: 2}.get(kind, kind) if is_inverse else kind]
    if min(n, period := n + c) < 1:
        raise ValueError(f"invalid number of data points ({n}) for {name} of type {kind}")
    is_orthogonal = norm == "ortho" if given["orthogonalize"] is None else given["orthogonalize"]
    j, dtype = np.arange(n), np.complex64 if x.dtype == np.float32 else np.complex128
    before = np.where((j + b) % period, 1, 0.5**0.5 if is_orthogonal else 0.5)
    after = np.where((j + a) % period, 2, 2**0.5 if is_orthogonal else 2)
    after = after / (2 * period) ** (0.5 if norm == "ortho" else (norm == "forward") != is_inverse)
    before = (before * np.exp(-1j * np.pi * a * j / period)).astype(dtype)
    after = (after * np.exp(-1j * np.pi * (j + a) * b / period)).astype(dtype)
    y = np.fft.fft(x[..., :n] * before[: x.shape[-1]], 2 * period)[..., :n] * after
    return np.moveaxis(y.real if name.endswith("dct") else -y.imag, -1, axis)

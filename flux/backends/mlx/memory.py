"""Strided, writable memory, out of MLX's arrays, which are values."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from flux.backends.copy_on_write import is_dense
from flux.backends.device import Resident, out_of_memory
from flux.core.primitive import DType
from flux.dtypes import is_bfloat16
from flux.errors import DeviceError
from flux.ops.shapes import Layout
from flux.tree.leaves import Array

Value = Any
"""An ``mx.array``."""

_WHOLE = (f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
TYPES: dict[DType, Any] = {np.dtype(n): getattr(mx, n) for n in ("float16", "float32", *_WHOLE)}
TYPES[np.dtype(bool)] = mx.bool_

_SIGNS = ("malloc]", "Insufficient Memory")
"""In the message of an error, that memory ran out."""


@dataclass(eq=False, slots=True)
class Cell:
    """What an array and its views share. A write replaces the value."""

    value: Value


def mlx_type(dtype: DType) -> Any:
    if is_bfloat16(dtype):
        return mx.bfloat16
    if dtype not in TYPES:
        raise DeviceError(
            f"mlx lacks {dtype}, as Metal does. Convert with flux.f32 or .astype(np.float32). "
            "NumPy also makes float64 of a float32 array beside an np.float64, such as "
            "np.sqrt(2), and of the mean or quotient of integers: use float(...) or dtype=."
            if dtype == np.float64
            else f"mlx lacks {dtype}. Keep such arrays on the host, with flux.cpu."
        )
    return TYPES[dtype]


def to_mlx(array: Array) -> Value:
    """The two libraries pass bfloat16 to each other only as its bits."""
    if is_bfloat16(array.dtype):
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array, mlx_type(array.dtype))


def to_numpy(value: Value, dtype: DType) -> Array:
    value = value.view(mx.uint16) if is_bfloat16(dtype) else value
    mx.eval(value)
    return np.array(value, order="C").view(dtype)


@contextmanager
def reporting_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        mx.clear_cache()
        raise out_of_memory("mlx", error) from None


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(map(str(error).__contains__, _SIGNS))


def refuse_if_huge(nbytes: int) -> None:
    """MLX's CPU build crashes when it gets no memory. A Mac's GPU shares the machine's."""
    if not hasattr(os, "sysconf"):
        return
    most = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if nbytes > most:
        raise out_of_memory("mlx", f"{nbytes:,} bytes in one piece, where the machine has {most:,}")


def read(resident: Resident) -> Value:
    return viewed(resident.memory.value, resident.layout)


def viewed(whole: Value, layout: Layout) -> Value:
    shape, strides, _ = layout
    if 0 in shape:
        return mx.zeros(shape, whole.dtype)
    span = layout.span()
    if len(span) == whole.size and is_dense(layout):
        return whole if whole.shape == shape else whole.reshape(shape)
    part = whole.reshape(-1)[span.start : span.stop]
    forwards = mx.as_strided(part, shape, tuple(map(abs, strides)))
    if min(strides, default=0) >= 0:
        return forwards
    return forwards[tuple(slice(None, None, -1 if step < 0 else 1) for step in strides)]


def written(whole: Value, layout: Layout, new: Value) -> Value:
    """Return ``whole`` with ``new`` in the places of ``layout``."""
    if new.size == whole.size and is_dense(layout):
        return new
    flat, values = whole.reshape(-1), new.reshape(-1)
    if is_dense(layout):
        flat[layout.offset : layout.offset + new.size] = values
        return flat
    # Scatter positions and not values, since Metal cannot scatter eight bytes.
    sources = mx.full(flat.shape, -1, mx.int32)
    sources[viewed(mx.arange(flat.size), layout).reshape(-1)] = mx.arange(new.size)
    return mx.where(sources < 0, flat, values[mx.maximum(sources, 0)])

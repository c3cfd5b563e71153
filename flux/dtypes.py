"""What flux needs to know of a dtype, where NumPy does not know that bfloat16 is a float."""

import functools
from typing import Any

import numpy as np

SINGLE = np.dtype(np.float32)


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # which takes longer than all of flux

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


@functools.cache
def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return (dtype.type.__module__, dtype.type.__name__) == ("ml_dtypes", "bfloat16")


@functools.cache
def is_half(dtype: np.dtype[Any]) -> bool:
    """Tell whether ``dtype`` is float16 or bfloat16."""
    return dtype.type is np.float16 or is_bfloat16(dtype)


@functools.cache
def kind_of(dtype: np.dtype[Any]) -> str:
    """Return ``dtype.kind``, except that bfloat16 has "f", and not the "V" of raw bytes."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def is_inexact(x: Any) -> bool:
    """Tell whether ``x`` is a float or complex scalar, Python's or NumPy's."""
    is_numpys = isinstance(x, np.generic) and kind_of(x.dtype) in "fc"
    return is_numpys or isinstance(x, float | complex)


@functools.cache
def wide_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype of sums and gradients, whose small terms would vanish in half precision."""
    return SINGLE if is_half(dtype) else dtype


@functools.cache
def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype of a product with such weights: bfloat16 only stores them, as in NumPy."""
    return SINGLE if is_bfloat16(dtype) else dtype

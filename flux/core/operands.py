"""Turning what a user passes into an operand, and refusing what would lose its meaning."""

from typing import Any

import numpy as np

from flux.core.box import Box
from flux.core.foreign import is_sparse
from flux.core.frames import Table, frame_rows, is_frame
from flux.core.services import services
from flux.core.sizes import Size
from flux.dtypes import kind_of
from flux.tree.layer import Layer
from flux.tree.leaves import Array

NUMBERS = (float, int, bool, complex, Size)
"""Matched by exact type, since ``np.float64`` is a ``float`` but promotes like an array."""


def is_cuda_array(x: Any) -> bool:
    """Tell whether ``x`` is a CuPy array, or any other library's on CUDA."""
    return not isinstance(x, Box | type) and hasattr(x, "__cuda_array_interface__")


def unlabelled(x: Any) -> Any:
    """Return an operand of arithmetic, unless NumPy would let its type decide the result's."""
    if type(x) is np.ndarray or not hasattr(type(x), "__array_ufunc__") or type(x) is np.memmap:
        return x
    if isinstance(as_array(x), Box):  # for a mask or a unit, that raises with better advice
        return x
    raise TypeError(
        f"A {type(x).__name__} has arithmetic of its own, which may align labels, skip missing "
        "values or give * another meaning, and would lose it here. Pass its numbers: np.asarray(x)."
    )


def as_operand(x: Any) -> Array:
    """Return ``x`` as a box, a Python number or a clean NumPy array."""
    return x if isinstance(x, Box) or type(x) in NUMBERS else as_array(x)


def as_array(x: Any) -> Array:
    """Return ``x`` as a box or a NumPy array of numbers in the machine's byte order."""
    if isinstance(x, Box):
        return x
    if type(x) is not np.ndarray:
        if hasattr(x, "_mask") and isinstance(x, np.ma.MaskedArray):
            raise TypeError("A masked array would lose its mask here. Use .filled(value).")
        kind = x if isinstance(x, np.ndarray) else type(x)  # a frame's columns are attributes too
        if hasattr(kind, "unit") or hasattr(kind, "units"):
            raise TypeError(
                f"A {type(x).__name__} would lose its unit here. Pass its numbers in the unit that "
                "you mean, as with .to_value(unit) or .m_as(unit)."
            )
        if isinstance(x, Layer):
            raise TypeError(
                f"Expected numbers but got a {type(x).__name__}. A loss for train takes the model "
                "first: lambda model, x, y: flux.mse(model(x), y)."
            )
        if type(x) is tuple and any(getattr(part, "ndim", 0) > 1 for part in x):
            # Such as outputs with their state, which NumPy would stack if their shapes agreed.
            raise TypeError("Expected one array but got a 'tuple' of them. Pick one, or np.stack.")
        if is_sparse(x):
            raise TypeError(
                "This needs a dense array but got a sparse matrix. Multiply that by an array with "
                "@, or pass it through Dense, first. Or else make it dense with .toarray()."
            )
        if isinstance(x, dict):
            raise TypeError(
                f"Expected one array but got a dict of {list(x)}. Pick from it first, as "
                "flux.Chain(lambda x: x[name], layer) does."
            )
        if is_cuda_array(x):
            return services.adopt_cuda_array(x)
        x = frame_rows(x) if is_frame(x) else x
        if isinstance(x, Table) and x.names:
            raise x.refusal()
        x = np.asarray(x)
    dtype = x.dtype
    if kind_of(dtype) not in "fiubc":
        raise TypeError(
            f"Expected numbers but got an array of dtype {dtype}. Convert it first, "
            "with np.asarray(x, dtype=np.float32)."
        )
    return x if dtype.isnative else x.astype(dtype.newbyteorder("="))

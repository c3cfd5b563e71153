"""Our arrays' namespace in the array API standard: NumPy's, except that it converts none."""

from types import ModuleType
from typing import Any

import numpy as np

from flux.core.box import Box
from flux.ops.maths.scipy_special import special
from flux.tree.leaves import Array


class _Namespace(ModuleType):
    special = special  # where SciPy looks for versions of its own functions

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.startswith("__array"):
            raise AttributeError(name)
        return getattr(np, name)

    @staticmethod
    def asarray(x: Any, /, dtype: Any = None, *, device: Any = None, copy: Any = None) -> Array:
        parts = x if isinstance(x, list | tuple) else [x]
        like: Array = next((part for part in parts if isinstance(part, Box)), None)
        if like is None:
            return np.asarray(x, dtype, copy=copy)
        if like is x:
            return x.astype(x.dtype if dtype is None else dtype, copy=bool(copy))
        return np.array(x, dtype, like=like)

    @staticmethod
    def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
        return x.astype(dtype, copy=copy)


namespace = _Namespace("flux")

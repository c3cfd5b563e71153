"""SciPy's choice of a namespace, which refuses arrays of two kinds. Ours mix with NumPy's."""

import functools
from typing import Any

from flux.core.box import Box
from flux.numpy_api.array_api import namespace


def install(compat: Any) -> None:
    choose = compat.array_namespace

    @functools.wraps(choose)
    def array_namespace(*arrays: Any, **options: Any) -> Any:
        return namespace if any(isinstance(x, Box) for x in arrays) else choose(*arrays, **options)

    compat.array_namespace = array_namespace

"""Reaching SciPy, which flux imports only for a call that needs it, and knowing its matrices."""

import importlib
import sys
from typing import Any

import numpy as np


def scipy_module(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(f"scipy.{name}")
    except ImportError as error:
        raise ImportError(f"{purpose} needs SciPy: pip install scipy") from error


def is_sparse(x: Any) -> bool:
    """Tell whether ``x`` is a sparse matrix, of SciPy's or of flux's."""
    return type(x) is not np.ndarray and hasattr(type(x), "tocsr")


def is_scipy_sparse(x: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)

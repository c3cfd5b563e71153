"""Reaching SciPy, which flux imports only for a call that needs it."""

import importlib
import sys
from typing import Any


def scipy_module(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(f"scipy.{name}")
    except ImportError as error:
        raise ImportError(f"{purpose} needs SciPy: pip install scipy") from error


def is_scipy_sparse(x: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)

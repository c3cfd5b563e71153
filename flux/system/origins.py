"""Where a function was written. Its ``__module__`` does not tell, as ``wraps`` copies that."""

from typing import Any


def module_of(f: Any) -> str:
    """Name the module whose code a call of ``f`` runs, looking through flux's own decorators."""
    if isinstance(f, type):
        return f.__module__
    name = str(f.__globals__.get("__name__") if hasattr(f, "__globals__") else type(f).__module__)
    is_wrapper = name.startswith("flux.") and hasattr(f, "__wrapped__")
    return module_of(f.__wrapped__) if is_wrapper else name


def is_ours(f: Any) -> bool:
    return module_of(f).startswith("flux.")

"""The less everyday parts of NumPy and SciPy. They load when first called for, not with flux."""

import functools
import importlib


@functools.cache
def load() -> None:
    """Import every module here, each of which enters its functions in the tables."""
    import pkgutil

    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")

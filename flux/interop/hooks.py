"""Which file serves which library."""

import importlib
from functools import partial
from types import ModuleType

from flux.system.imports import when_imported

_FILES = {
    "scipy._lib.array_api_compat": "scipy_array_api",
    "scipy._external.array_api_compat": "scipy_array_api",
    "einops._backends": "einops",
    "scipy.fft": "scipy_fft",
    "scipy.sparse": "scipy_sparse",
    "scipy.sparse.linalg": "scipy_operators",
}


def install_hooks() -> None:
    when_imported({library: partial(_install, file) for library, file in _FILES.items()})


def _install(file: str, library: ModuleType) -> None:
    importlib.import_module(f"{__package__}.{file}").install(library)

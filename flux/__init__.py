"""Flux.jl for Python: plain NumPy differentiates, and training steps compile to native code.

What this module, ``flux.data``, ``flux.linalg`` and ``flux.models`` export is the public API.
All else may change.
"""

import importlib as _importlib
import typing as _typing

from flux.core.services import services as _services
from flux.devices.placement import adopt_cuda_array as _adopt_cuda_array
from flux.exports import *  # noqa: F403
from flux.habits import SPELLINGS as _SPELLINGS
from flux.interop.hooks import install_hooks as _install_hooks
from flux.system.imports import imports_in as _imports_in

__version__ = "0.2.0"


def _native_call(f: _typing.Any, settings: _typing.Any, *call: _typing.Any) -> _typing.Any:
    from flux.jit.eager_kernels import Formula, Native  # not with flux, which must load quickly

    return Native(Formula(f, settings), *call)


def _run_loop(scan: _typing.Any, args: _typing.Any) -> _typing.Any:
    from flux.jit.eager_loops import run_loop

    return run_loop(scan, args)


_services.adopt_cuda_array = _adopt_cuda_array
_services.native_call = _native_call
_services.run_loop = _run_loop
_install_hooks()

if _typing.TYPE_CHECKING:
    from flux.lazy_exports import *  # noqa: F403
else:

    def _exported_by(module: str) -> dict[str, object]:
        names = vars(_importlib.import_module(f"flux.{module}"))
        return {name: value for name, value in names.items() if not name.startswith("_")}

    def _load_the_rest() -> None:
        exported = _exported_by("exports") | _exported_by("lazy_exports")
        for name, value in (exported | {"__all__": sorted(exported)}).items():
            globals().setdefault(name, value)  # a name that a test has patched stays patched

    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):  # tools probe modules for private names
            if load := _imports_in("flux.lazy_exports").get(name):
                return globals().setdefault(name, load())
            _load_the_rest()
        if name not in globals():
            advice = f". {_SPELLINGS[name]}" if name in _SPELLINGS else ""
            raise AttributeError(f"module 'flux' has no attribute {name!r}{advice}")
        return globals()[name]

    def __dir__() -> list[str]:
        _load_the_rest()
        return sorted(globals())

"""From C source to the addresses of loaded functions. Each is built once, then cached."""

import ctypes
import functools
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from flux.devices.cache import Cache, digest
from flux.devices.cores import thread_count
from flux.devices.cpu.toolchain import BuildError, Toolchain
from flux.devices.source import ceil_div, template

_loaded: dict[tuple[Toolchain, "Function"], int] = {}
_building = threading.Lock()


def _forget_builders() -> None:
    """A forked child has only one thread, so nobody would release a lock that another held."""
    global _building
    _building = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_builders)


class Function(NamedTuple):
    """C that defines a function named ``KERNEL``."""

    source: str
    flags: tuple[str, ...] | None = None
    """Given for a whole file, which is built alone. The rest share files, after the prelude."""


def load(toolchain: Toolchain, functions: Iterable[Function]) -> dict[Function, int]:
    wanted = dict.fromkeys(functions)
    with _building:
        if missing := [function for function in wanted if (toolchain, function) not in _loaded]:
            for function, address in _find_or_build(toolchain, missing).items():
                _loaded[toolchain, function] = address
    return {function: _loaded[toolchain, function] for function in wanted}


def _find_or_build(toolchain: Toolchain, functions: list[Function]) -> dict[Function, int]:
    setting = digest(repr((toolchain, template("prelude.h", __file__))).encode())
    keys = {function: digest(repr((setting, function)).encode()) for function in functions}
    cache = Cache()
    found = {f: _address(cache.find(key), key) for f, key in keys.items()}
    addresses = {function: address for function, address in found.items() if address}
    if units := _units([function for function in functions if function not in addresses]):
        with cache.workshop() as folder, ThreadPoolExecutor(thread_count()) as builders:
            named = [{keys[function]: function for function in unit} for unit in units]
            build = functools.partial(_build, toolchain, Path(folder))
            for unit, library in zip(named, builders.map(build, named), strict=True):
                for key, function in unit.items():
                    addresses[function] = _address(library, key, must=True)
                cache.add(library, unit)
    return addresses


def _units(functions: list[Function]) -> list[list[Function]]:
    """Share functions among files: few, as each costs a compiler's start, but one for each core."""
    shared = sorted((f for f in functions if f.flags is None), key=lambda f: len(f.source))
    count = min(thread_count(), ceil_div(len(shared), 4))
    return [shared[i::count] for i in range(count)] + [
        [f] for f in functions if f.flags is not None
    ]


def _build(toolchain: Toolchain, folder: Path, unit: dict[str, Function]) -> Path:
    name, first = next(iter(unit.items()))
    parts = [f"#define KERNEL k_{key}\n{f.source}\n#undef KERNEL\n" for key, f in unit.items()]
    source, library = folder / f"{name}.c", folder / f"{name}.so"
    source.write_text(
        ("" if first.flags is not None else template("prelude.h", __file__)) + "".join(parts)
    )
    toolchain.build(source, library, ("-lm",) if first.flags is None else first.flags)
    return library


def _address(library: Path | None, key: str, must: bool = False) -> int:
    if library is None:
        return 0
    try:
        return ctypes.cast(ctypes.CDLL(str(library))[f"k_{key}"], ctypes.c_void_p).value or 0
    except (OSError, AttributeError) as error:
        if must:
            raise BuildError(str(error)) from error
        return 0

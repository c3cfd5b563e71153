"""From C source to loaded functions. Each is built once, then cached.

A library stays loaded only while a plan holds one of its functions, since a process may have only
some 65,000 mappings of memory.
"""

import _ctypes
import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from flux.backends.cpu.toolchain import BuildError, Toolchain
from flux.backends.kernel_cache import find_or_build
from flux.compiler.codegen.source import named, template

_loaded: weakref.WeakValueDictionary[tuple[Toolchain, "Function"], "Symbol"] = (
    weakref.WeakValueDictionary()
)
_lasting: set["Symbol"] = set()
"""The few whole files. The runtime is one, and its threads never end."""
_recent: deque[dict["Function", "Symbol"]] = deque(maxlen=4)
"""So that a plan which is made and dropped in a loop is not built anew if there is no cache."""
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


class Symbol:
    """A loaded function. Its ``address`` may be called only while this object is held."""

    def __init__(self, library: Path, name: str) -> None:
        try:
            opened = ctypes.CDLL(str(library))
            # The loader counts openings. At exit, a daemon thread may still be in a kernel.
            weakref.finalize(self, _ctypes.dlclose, opened._handle).atexit = False
            self.address = ctypes.addressof(ctypes.c_char.in_dll(opened, name))
        except (OSError, ValueError) as error:
            raise BuildError(str(error)) from error


def load(toolchain: Toolchain, functions: Iterable[Function]) -> dict[Function, Symbol]:
    wanted = dict.fromkeys(functions)
    with _building:
        symbols = {f: symbol for f in wanted if (symbol := _loaded.get((toolchain, f)))}
        if missing := [function for function in wanted if function not in symbols]:
            for function, symbol in _find_or_build(toolchain, missing).items():
                symbols[function] = _loaded[toolchain, function] = symbol
                if function.flags is not None:
                    _lasting.add(symbol)
            _recent.append(symbols)
    return symbols


def prelude() -> str:
    return template("c/prelude.h", __file__) + template("../halves.h", __file__)


def _find_or_build(toolchain: Toolchain, functions: list[Function]) -> dict[Function, Symbol]:
    def build(batch: dict[str, Function], library: Path) -> None:
        source, flags = library.with_suffix(".c"), next(iter(batch.values())).flags
        parts = (named("KERNEL", name, function.source) for name, function in batch.items())
        source.write_text((prelude() if flags is None else "") + "".join(parts))
        toolchain.build(source, library, ("-lm",) if flags is None else flags)

    setting = toolchain, prelude()
    return find_or_build(functions, setting, build, Symbol, lambda f: f.flags is not None)

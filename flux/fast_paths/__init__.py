"""C for the commonest case of the functions that every step calls, built when flux is installed.

The Python function is the definition. Its fast path gives the same result, or declines before it
has changed anything, and then the Python runs. So flux means the same with none built.
"""

import functools
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def _load() -> ModuleType | None:
    """In an editable install, the C may have changed since it was built."""
    with suppress(ImportError):
        module = import_module("flux.fast_paths._built")
        files = sorted(Path(__file__).with_name("c").glob("*.[ch]"))
        if zlib.crc32(b"".join(map(Path.read_bytes, files))) == module.CHECKSUM:
            return module
    return None


built = _load()


def fast_path(f: F) -> F:
    """Try first the C function that ``c/`` declares as the twin of ``f``."""
    return f if built is None else functools.update_wrapper(built.FastPath(f), f)  # type: ignore[return-value]

"""Building functions into libraries, and keeping those on disk.

A library is named by the hash of its bytes, which is checked before it is loaded. For each
function, a small ``.key`` file names the library that holds it. Every file appears by a rename,
so processes may fill the cache at once. A cache that cannot be read or written is only slow.
"""

import functools
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from flux.compiler.codegen.source import ceil_div
from flux.system.atomic import rename
from flux.system.cores import thread_count
from flux.system.folders import cache_root

Source = TypeVar("Source")
Loaded = TypeVar("Loaded")

MOST_BYTES = 256 * 2**20
_BLOCK = 4096  # what even a tiny file takes up
_ABANDONED_SECONDS = 24 * 3600
_FEWEST_FUNCTIONS = 4
"""That are worth a library, and so a start of the compiler, of their own."""

_allowances: dict[Path, int] = {}
"""Bytes that this process may add to a folder before it trims again, which reads every entry."""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def find_or_build(
    sources: Iterable[Source],
    setting: object,
    build: Callable[[dict[str, Source], Path], None],
    load: Callable[[Path, str], Loaded],
    is_alone: Callable[[Source], bool] = lambda source: False,
) -> dict[Source, Loaded]:
    """Load a function for each source, and on all cores build those that the cache lacks.

    ``setting`` is all else that the code depends on. ``build`` writes a library in which each
    source has the name given for it, and ``load`` takes one by name, or raises ``OSError``.
    """
    context, cache = _digest(repr(setting).encode()), Cache()
    by_name = {"k_" + _digest(repr((context, source)).encode()): source for source in sources}
    loaded = {}
    for name, source in by_name.items():
        if library := cache.find(name):
            with suppress(OSError):  # another process may have trimmed the cache
                loaded[source] = load(library, name)
    missing = [name for name, source in by_name.items() if source not in loaded]
    if not missing:
        return loaded
    missing.sort(key=lambda name: (-len(repr(by_name[name])), name))  # the longest must not wait
    alone = [name for name in missing if is_alone(by_name[name])]
    shared = [name for name in missing if name not in alone]
    count = min(thread_count(), ceil_div(len(shared), _FEWEST_FUNCTIONS))
    batches = [[name] for name in alone] + [shared[i::count] for i in range(count)]
    with cache.workshop() as folder, ThreadPoolExecutor(thread_count()) as builders:

        def built(names: list[str]) -> Path:
            library = Path(folder, f"{names[0]}.so")
            build({name: by_name[name] for name in names}, library)
            return library

        for names, library in zip(batches, builders.map(built, batches), strict=True):
            loaded |= {by_name[name]: load(library, name) for name in names}
            cache.add(library, names)
    return loaded


class Cache:
    def __init__(self) -> None:
        self.folder = _private_folder()
        self._verified: dict[str, Path | None] = {}

    def find(self, key: str) -> Path | None:
        """Return the intact library that holds the function ``key``, if there is one."""
        if self.folder is None:
            return None
        entry = self.folder / f"{key}.key"
        try:
            name = entry.read_text()
            if name not in self._verified:
                library = self.folder / f"{name}.so"
                self._verified[name] = library if _digest(library.read_bytes()) == name else None
                _mark_used(library)
        except (OSError, ValueError):
            return None
        _mark_used(entry)
        return self._verified[name]

    def workshop(self) -> tempfile.TemporaryDirectory[str]:
        """Return a folder to build in: in the cache if it can be, as /tmp may forbid code."""
        # On Windows, a file cannot be deleted while a virus scanner reads it.
        temporary = functools.partial(tempfile.TemporaryDirectory, ignore_cleanup_errors=True)
        try:
            return temporary(prefix="build-", dir=self.folder)
        except OSError:
            return temporary(prefix="flux-")

    def add(self, library: Path, keys: Collection[str]) -> None:
        """Move a library in from its workshop. That lies elsewhere if the cache is read-only."""
        if self.folder is None or not library.is_relative_to(self.folder):
            return
        with suppress(OSError):
            code = library.read_bytes()
            name = _digest(code)
            rename(library, self.folder / f"{name}.so")
            for key in keys:
                entry = library.with_name(f"{key}.key")
                entry.write_text(name)
                rename(entry, self.folder / entry.name)
            _spend(self.folder, len(code) + _BLOCK * len(keys))


def _private_folder() -> Path | None:
    """Return the cache's folder, unless someone else could plant code in it."""
    try:
        folder = (cache_root() / "kernels").resolve()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    if not hasattr(os, "getuid"):  # on Windows, the mode above has made a private access list
        return folder
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None


def _mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def _spend(folder: Path, nbytes: int) -> None:
    _allowances[folder] = _allowances.get(folder, 0) - nbytes
    if _allowances[folder] < 0:
        _allowances[folder] = MOST_BYTES // 16
        trim(folder, MOST_BYTES - _allowances[folder])


def trim(folder: Path, most_bytes: int) -> None:
    """Delete the least recently used files, and the workshops of builds that were killed."""
    files = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # another process may be trimming too
            status = path.stat()
            if path.suffix in (".key", ".so"):
                files.append((status.st_mtime, max(status.st_size, _BLOCK), path))
            elif path.match("build-*") and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(path, ignore_errors=True)
    kept = 0
    for _, size, path in sorted(files, reverse=True):
        kept += size
        if kept > most_bytes:
            with suppress(OSError):  # it is gone already, or on Windows someone has it open
                path.unlink()

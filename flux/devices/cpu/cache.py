"""Built libraries on disk.

A library is named by the hash of its bytes, which is checked before it is loaded. For each
function, a small ``.key`` file names the library that holds it. Every file appears by a rename,
so processes may fill the cache at once. A cache that cannot be read or written is only slow.
"""

import functools
import hashlib
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from flux.folders import cache_root

MOST_BYTES = 256 * 2**20
_BLOCK = 4096  # what even a tiny file takes up


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class Cache:
    def __init__(self) -> None:
        self.folder = _private_folder()
        self._verified: dict[str, Path | None] = {}

    def find(self, key: str) -> Path | None:
        """Return the intact library that holds the function ``key``, if there is one."""
        if self.folder is None:
            return None
        try:
            name = (self.folder / f"{key}.key").read_text()
            if name not in self._verified:
                library = self.folder / f"{name}.so"
                self._verified[name] = library if digest(library.read_bytes()) == name else None
                with suppress(OSError):
                    library.touch()  # the least recently used go first
        except (OSError, ValueError):
            return None
        return self._verified[name]

    def workshop(self) -> tempfile.TemporaryDirectory[str]:
        """Return a folder to build in: in the cache if it can be, as /tmp may forbid code."""
        try:
            return tempfile.TemporaryDirectory(prefix="build-", dir=self.folder)
        except OSError:
            return tempfile.TemporaryDirectory(prefix="flux-")

    def add(self, library: Path, keys: Iterable[str]) -> None:
        if self.folder is None:
            return
        with suppress(OSError):
            _trim_once(self.folder)
            name = digest(library.read_bytes())
            library.replace(self.folder / f"{name}.so")
            for key in keys:
                entry = library.with_name(f"{key}.key")
                entry.write_text(name)
                entry.replace(self.folder / entry.name)


def _private_folder() -> Path | None:
    """Return the cache's folder, unless someone else could plant code in it."""
    try:
        folder = cache_root() / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None


def trim(folder: Path) -> None:
    """Delete the oldest files until the cache is within its bound."""
    files = [(entry.stat(), entry.path) for entry in os.scandir(folder) if entry.is_file()]
    kept = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        kept += max(status.st_size, _BLOCK)
        if kept > MOST_BYTES:
            Path(path).unlink(missing_ok=True)


_trim_once = functools.cache(trim)

"""Finding a C compiler, and learning from it what this processor offers."""

import functools
import importlib.util
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from flux.system.notices import notify

_HAS_PTHREADS = os.name == "posix"
"""The runtime needs them."""

_FLAGS = (
    *("-O2", "-fPIC", "-shared", "-pipe", "-w", "-fopenmp-simd", "-fno-strict-aliasing"),
    # Results must be NumPy's: no fused or reordered arithmetic, and integers that wrap.
    *("-ffp-contract=off", "-fwrapv", "-fno-math-errno", "-fno-trapping-math"),
)
_KEEP_SELECTS = ["-fno-tree-pre", "-fno-thread-jumps"]
"""Or GCC turns a select into branches, which it then cannot vectorise."""


class Target(NamedTuple):
    """The vector unit that kernels are shaped for."""

    vector_bytes: int = 16
    registers: int = 16
    has_pairs: bool = False
    """Whether it multiplies pairs of bfloat16 as quickly as single numbers of float32."""


class Toolchain(NamedTuple):
    command: tuple[str, ...]
    identity: str
    """The compiler's predefined macros, which name its version and the processor's features."""
    target: Target

    @property
    def is_sanitising(self) -> bool:
        return any(flag.startswith("-fsanitize=") for flag in self.command)

    def build(self, source: Path, library: Path, flags: tuple[str, ...]) -> None:
        result = _run([*self.command, str(source), "-o", str(library), *flags])
        if result.returncode:
            raise BuildError(f"{self.command[0]} said: {result.stderr.strip()[:600]}")


class BuildError(OSError):
    """The compiler is there, but could not make a library that loads."""


@functools.cache
def find_toolchain() -> Toolchain | None:
    """Return the first compiler that works. With none, say once how to get the speed."""
    chosen = os.environ.get("FLUX_CC")
    if chosen == "none":
        return None
    for compiler in [shlex.split(chosen)] if chosen else _candidates():
        if toolchain := _probe(compiler):
            return toolchain
    if chosen:
        raise RuntimeError(
            f"FLUX_CC names {chosen!r}, which does not run as a C compiler with these FLUX_CFLAGS. "
            "Name gcc or clang, unset it, or set it to 'none' to run on NumPy."
        )
    notify(why_no_compiler())
    return None


def why_no_compiler() -> str:
    if not _HAS_PTHREADS:
        return "on Windows, steps on the CPU run on NumPy. For native speed, use WSL or a GPU"
    return (
        "no C compiler was found, so steps run on NumPy. For native speed, install gcc or "
        "clang, or run: pip install ziglang"
    )


def _candidates() -> Iterator[list[str]]:
    if not _HAS_PTHREADS:
        return
    if os.environ.get("CC"):
        yield shlex.split(os.environ["CC"])
    yield from (["cc"], ["gcc"], ["clang"])
    if importlib.util.find_spec("ziglang"):
        yield [sys.executable, "-m", "ziglang", "cc", "-g0"]


def _probe(compiler: list[str]) -> Toolchain | None:
    extra = shlex.split(os.environ.get("FLUX_CFLAGS", ""))
    is_aimed = any(flag.startswith(("-march=", "-mcpu=")) for flag in extra)
    for native in [[]] if is_aimed else (["-march=native"], ["-mcpu=native"], []):
        try:
            probe = _run([*compiler, *native, *extra, "-dM", "-E", "-x", "c", os.devnull])
        except OSError:
            return None
        if probe.returncode == 0 and "__GNUC__" in probe.stdout:
            target = _target(probe.stdout)
            tuning = ["-mprefer-vector-width=512"] if target.vector_bytes == 64 else []
            # GCC 12 can misalign an array below the stack pointer, and then crash storing to it.
            tuning += ["-mno-red-zone"] if " __x86_64__ " in probe.stdout else []
            tuning += [] if " __clang__ " in probe.stdout else _KEEP_SELECTS
            macros = "".join(sorted(probe.stdout.splitlines()))
            return Toolchain((*compiler, *_FLAGS, *native, *tuning, *extra), macros, target)
    return None


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, errors="replace", check=False)


def _target(macros: str) -> Target:
    # Only AMD has SSE4A. Intel's AVX512_BF16 issues too few instructions a cycle to gain.
    has_pairs = " __AVX512BF16__ " in macros and " __SSE4A__ " in macros
    known = {
        "__AVX512F__": Target(64, 32, has_pairs),
        "__AVX__": Target(32, 16),
        "__aarch64__": Target(16, 32),
    }
    return next((target for name, target in known.items() if f" {name} " in macros), Target())

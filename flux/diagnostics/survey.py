"""What this machine offers: each device and the C compiler, or why it is missing and the fix."""

import itertools
import logging
import os
import platform
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

import flux
from flux import fast_paths
from flux.backends.cpu.toolchain import find_toolchain, why_no_compiler
from flux.devices.choosing import KINDS, chosen_device, trace_of
from flux.errors import DeviceError
from flux.system.cores import thread_count
from flux.system.folders import cache_root


def survey() -> list[str]:
    with _without_notices():
        rows = [("cpu", describe("cpu")), ("compiler", _compiler()), ("speed-ups", _fast_paths())]
        rows += *_gpus(), ("gpu()", _choice())
    rows.append(("cache", str(cache_root())))
    title = f"flux {flux.__version__}, Python {platform.python_version()}, NumPy {np.__version__}"
    return [title, *(f"{name:<10}{text}" for name, text in rows)]


def describe(name: str) -> str:
    if name == "cpu":
        return f"{platform.machine()} {platform.system()}, {thread_count()} threads"
    device = trace_of(name).device
    notes = ["has no float64"] * device.lacks(np.dtype(np.float64))
    notes += ["not a GPU, so used only if named"] * (not device.is_gpu)
    return "; ".join([device.description, *notes])


def _compiler() -> str:
    try:
        toolchain = find_toolchain()
    except RuntimeError as error:
        return f"missing: {error}"
    if toolchain is not None:
        words = itertools.takewhile(lambda word: word != "-O2", toolchain.command)
        return f"{shlex.join(words)}, with vectors of {8 * toolchain.target.vector_bytes} bits"
    if os.environ.get("FLUX_CC") == "none":
        return "off, by FLUX_CC=none, so steps on the CPU run on NumPy"
    return f"missing: {why_no_compiler()}"


def _fast_paths() -> str:
    if fast_paths.built:
        return "built"
    return "missing: for quicker small steps, install flux again with gcc or clang and Python.h"


def _gpus() -> Iterator[tuple[str, str]]:
    for name in KINDS:
        try:
            yield name, describe(name)
        except DeviceError as error:
            yield name, f"missing: {error}"
            continue
        if name == "cuda":
            with suppress(DeviceError):  # which follows the last of them
                yield from ((f"cuda:{i}", describe(f"cuda:{i}")) for i in itertools.count(1))


def _choice() -> str:
    try:
        name = chosen_device(None)
    except (DeviceError, ValueError) as error:
        return f"fails: {error}"
    return f"picks {name}" + (", by FLUX_DEVICE" if os.environ.get("FLUX_DEVICE") else "")


@contextmanager
def _without_notices() -> Iterator[None]:
    """They would only repeat the table, and send its reader here."""
    logger = logging.getLogger("flux")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled

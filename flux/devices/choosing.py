"""Finding a device by its name, or the best one present."""

import copyreg
import functools
import importlib
import importlib.util
import os
import re
from typing import NamedTuple

import numpy as np

from flux.backends.backend import opened
from flux.backends.device import Device
from flux.core.box import Box
from flux.core.primitive import DType
from flux.devices.arrays import DeviceTrace
from flux.dtypes import kind_of
from flux.errors import DeviceError
from flux.system.notices import notify
from flux.system.ranks import local_rank
from flux.tree.leaves import Tree
from flux.tree.walking import walk


class Kind(NamedTuple):
    library: str
    class_name: str
    install: str


KINDS = {
    "cuda": Kind("cupy", "CudaDevice", "pip install 'flux-nn[cuda12]', or [cuda13] from Turing on"),
    "mlx": Kind("mlx", "MlxDevice", "pip install 'flux-nn[mlx]'"),
    "opencl": Kind("pyopencl", "OpenClDevice", "pip install 'flux-nn[opencl]'"),
}
"""Best first."""


def chosen_device(device: str | None, tree: Tree = ()) -> str:
    """Return the one named, else that of ``$FLUX_DEVICE``, else the best for ``tree``."""
    name = os.environ.get("FLUX_DEVICE") or None if device is None else device
    if not isinstance(name, str | None):
        raise TypeError(
            f"gpu takes one tree and then a device's name, but got a {type(name).__name__}. "
            "Move several things as a tuple: flux.gpu((x, y))."
        )
    if name == "cpu":
        return name
    try:
        if name is not None:
            return own_trace(name).name
        arrays = (leaf for _, leaf, _ in walk(tree) if isinstance(leaf, np.ndarray | Box))
        return best_device_for({x.dtype for x in arrays if kind_of(x.dtype) in "fc"})
    except (DeviceError, ValueError) as error:
        if device is None:
            error.args = (f"{error} (The name is from FLUX_DEVICE.)",)
        raise


def trace_of(name: str) -> DeviceTrace:
    """Open the device of this name, once, or raise with the reason and the fix."""
    name = "cuda" if name == "cuda:0" else name
    if name not in opened:
        opened.setdefault(name, DeviceTrace(make_device(name)))
    return opened[name]  # type: ignore[no-any-return]


def make_device(name: str) -> Device:
    if name not in KINDS and not re.fullmatch(r"cuda:[1-9][0-9]*", name):
        names = ", ".join(map(repr, sorted([*KINDS, "cuda:1"])))
        raise ValueError(f"There is no device {name!r}. Name {names} or 'cpu'.")
    family, _, ordinal = name.partition(":")
    kind = KINDS[family]
    if not is_installed(family):
        raise DeviceError(f"{name} needs {kind.library}, which is not installed: {kind.install}")
    try:
        make = getattr(importlib.import_module(f"flux.backends.{family}.device"), kind.class_name)
        return make(int(ordinal or 0)) if family == "cuda" else make()  # type: ignore[no-any-return]
    except ImportError as error:
        raise DeviceError(f"{name} could not be loaded ({error}): {kind.install}") from error


def own_name(name: str) -> str:
    """Under ``mpiexec``, the ranks of a machine take its CUDA GPUs in turn."""
    if name != "cuda" or not local_rank():
        return name
    try:
        ordinal = local_rank() % importlib.import_module("cupy").cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError, ZeroDivisionError):  # opening it will say what is wrong
        return name
    return f"cuda:{ordinal}" if ordinal else name


def own_trace(name: str) -> DeviceTrace:
    return trace_of(own_name(name))


# A trace is pickled as its name, so that its arrays come back on the reader's own device.
copyreg.pickle(DeviceTrace, lambda trace: (own_trace, (trace.name,)))


def is_installed(family: str) -> bool:
    try:
        return importlib.util.find_spec(KINDS[family].library) is not None
    except ValueError:  # it is loaded, but from no file
        return True


def best_device_for(dtypes: set[DType]) -> str:
    """Pass over a GPU that lacks one of ``dtypes``, as a Mac's does float64."""
    best = best_device()
    if best == "cpu" or not any(map(trace_of(best).device.lacks, dtypes)):
        return best
    return best_device(frozenset(dtypes))


@functools.cache
def best_device(dtypes: frozenset[DType] = frozenset()) -> str:
    reasons = []
    for name in map(own_name, filter(is_installed, KINDS)):
        try:
            device = opened[name].device if name in opened else make_device(name)
        except DeviceError as error:
            reasons.append(str(error).splitlines()[0].partition(". ")[0].rstrip("."))
            continue
        lacking = " and ".join(sorted(dtype.name for dtype in dtypes if device.lacks(dtype)))
        if device.is_gpu and not lacking:
            opened.setdefault(name, DeviceTrace(device))
            return name
        reasons.append(f"{name} has no {lacking if device.is_gpu else 'GPU'}")
    why = "; ".join(reasons) or "no GPU back end is installed"
    notify(f"using the CPU ({why}). To learn more, run: python -m flux")
    return "cpu"

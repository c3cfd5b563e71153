"""Calls of NumPy inside a loop, which the runtime makes as it would call a kernel."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from flux.compiler.program import LibraryCall, Ref
from flux.core.sizes import present
from flux.tree.leaves import Array

_KERNEL = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_size_t), ctypes.c_int64, ctypes.c_void_p
)


def callback_for(call: LibraryCall) -> Any:
    """Return a kernel that makes ``call``. Its address may be called only while it is held."""

    def kernel(addresses: Any, task: int, scratch: int) -> bool:
        try:
            *args, result = (view_at(addresses[i], ref) for i, ref in enumerate(call.refs))
            args = [x.item() if weak else x for x, weak in zip(args, call.weak, strict=True)]
            with np.errstate(all="ignore"):
                result[...] = call.function(*args)
        except Exception:  # it cannot pass through C. Running the graph on NumPy raises it again
            return True
        return False

    return _KERNEL(kernel)


def view_at(address: int, ref: Ref) -> Array:
    """Return NumPy's view of a ref whose first element is at ``address``."""
    shape, strides, _ = present(ref.layout)
    interface = {"version": 3, "typestr": ref.dtype.str, "shape": shape, "data": (address, False)}
    interface["strides"] = tuple(stride * ref.dtype.itemsize for stride in strides)
    # Its last ``base`` is what stands for that memory, as for any other view.
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=ref.storage)).view(
        ref.dtype
    )

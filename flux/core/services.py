"""The three things that low packages need of high ones. ``flux/__init__.py`` provides them."""

from collections.abc import Callable
from typing import Any

from flux.tree.leaves import Array


class Services:
    adopt_cuda_array: Callable[[Any], Array]
    """Return another library's array on CUDA as a device array."""

    native_call: Callable[[Callable[..., Array], tuple[Any, ...], tuple[int, ...], Any], Any]
    """Return one primitive that runs a function, and its derivative, as native kernels.

    It is given the function, its arguments with ``...`` for each array, which of those arrays are
    tracked, and the call's place in the program. The first two are its ``formula``.
    """

    run_loop: Callable[[Any, Any], Any]
    """Return the results of a loop on plain operands, or ``None`` if NumPy should find them."""


services = Services()

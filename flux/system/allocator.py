"""Keeping the memory that one eager step frees, for the next to use."""

import ctypes
import functools

_LARGEST_BLOCK = 2**25 - 2**16
"""That glibc will learn from."""


@functools.cache
def keep_freed_memory() -> None:
    """Spare each step its page faults, which take a third of an eager LSTM's time.

    glibc gives free memory back to the system once it exceeds twice the largest block that was ever
    freed. So free a large one, untouched. Unlike ``mallopt``, that yields to the user's settings.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(_LARGEST_BLOCK))))

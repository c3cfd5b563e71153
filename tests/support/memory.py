"""The most memory that NumPy and Python hold during a call."""

import tracemalloc


def peak_bytes(f, *args):
    tracemalloc.start()
    try:
        f(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def warm_peak_bytes(f, *args):
    f(*args)  # building a plan allocates too
    return peak_bytes(f, *args)

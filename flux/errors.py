"""flux's own errors. ``flux`` exports those that a program may want to catch by name."""

import operator


class ShapeError(ValueError):
    """An array's shape does not fit the layer or loss that received it."""


class LostGradientError(TypeError):
    """A value whose gradient is being taken was about to become a plain array or number."""


class NonFiniteError(FloatingPointError):
    """A loss or gradient holds NaN or infinity. The step that met it changed nothing."""


class DeviceError(RuntimeError):
    """A device is missing, is out of memory, or lacks a dtype or a function."""


class ExportError(RuntimeError):
    """A model does something that a file for another runtime cannot hold."""


class SolverError(RuntimeError):
    """A solver diverged, or did not reach its tolerance in the steps that it may take."""


class NeedsOneValue(TypeError):
    """Python asked for a value that differs between the examples of a ``vmap``."""


def require_count(what: str, count: int, least: int = 1) -> int:
    """Return ``count`` as an ``int``, or raise if it is no whole number or is too small."""
    if operator.index(count) < least:
        raise ValueError(f"{what} must be at least {least} but is {count}.")
    return int(count)

"""The table of NumPy functions that have a version written in primitives."""

import functools
import importlib
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])


class Unsupported(Exception):
    """Raised by a version of a NumPy function that does not cover the arguments given."""


class Version(NamedTuple):
    call: Callable[..., Any]
    positions: float
    keywords: frozenset[str] | None
    """``None`` if it takes all that NumPy's does."""
    keeps_order: bool
    """Whether its result is known to have the order in memory that NumPy's has."""

    def accepts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        has_keywords = self.keywords is None or kwargs.keys() <= self.keywords
        return has_keywords and len(args) <= self.positions

    def objection(self, kwargs: dict[str, Any]) -> str:
        """Say what is wrong with a call that it does not accept."""
        extra = kwargs.keys() - (self.keywords or kwargs)
        return f"with {min(extra)}=" if extra else "with so many positional arguments"


FUNCTIONS: dict[Any, Version] = {}

UFUNC_CALLS: dict[Any, Callable[..., Any]] = {}
"""Ufuncs that are more than one elementwise row. SciPy's go by name, so it is never imported."""

UFUNC_METHODS: dict[str, Version] = {}
"""``reduce``, ``outer`` and their kin, by name. Each takes the ufunc as its first argument."""


def implements(
    *originals: Any, table: dict[Any, Version] = FUNCTIONS, keeps_order: bool = False
) -> Callable[[F], F]:
    """Enter the decorated function as the version of each NumPy function in ``originals``."""

    def enter(f: F) -> F:
        code = inspect.unwrap(f).__code__
        positions = math.inf if code.co_flags & inspect.CO_VARARGS else code.co_argcount
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        keywords = None if code.co_flags & inspect.CO_VARKEYWORDS else frozenset(names)
        table.update(dict.fromkeys(originals, Version(f, positions, keywords, keeps_order)))
        return f

    return enter


implements_in_order = functools.partial(implements, keeps_order=True)


def as_in_numpy(*originals: Any, keeps_order: bool = False) -> None:
    """Let NumPy's own Python serve these. It must convert no operand, and call only our hooks."""
    for original in originals:
        FUNCTIONS[original] = Version(original.__wrapped__, math.inf, None, keeps_order)


def in_numpy(*names: str) -> list[Any]:
    """Return the functions of these names that the installed NumPy is new enough to have."""
    return [getattr(np, name) for name in names if hasattr(np, name)]


@functools.cache
def load_rarer() -> None:
    """Import the less everyday parts of NumPy, each of which enters its functions in the tables."""
    import pkgutil

    for folder in "arrays", "linalg", "maths":
        package = importlib.import_module(f"{__package__}.{folder}")
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")

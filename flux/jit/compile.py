"""``compile``: the same function, run as native code."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from operator import attrgetter
from types import FunctionType, MethodType
from typing import Any, Self

from flux.compiler.builder import RecordedArray
from flux.compiler.recording import Recording
from flux.core import effects
from flux.core.budget import Budgeted, keeper_among
from flux.core.trace import is_exporting
from flux.jit.arguments import Mirror
from flux.jit.plan_cache import PlanCache, cache_of
from flux.system.interrupts import uninterrupted
from flux.tracker.gradients import Function, call_clearly
from flux.tree.flattening import map_leaves
from flux.tree.layer import Layer, Wrapped, is_being_differentiated
from flux.tree.transaction import Deferred
from flux.tree.unreachable_layers import names_in


def compile(f: Function) -> Function:
    """Return ``f`` as a function that runs its array work as native code, with the same meaning.

    The Python of ``f`` runs on every call, on arrays that only record, so branches, random draws
    and changing numbers act as they always do. ``f`` may call ``gradient`` and ``update``. The
    arrays in its arguments are what gets compiled: pass the model, and do not close over it.
    """
    if not callable(f):
        raise TypeError(f"compile takes a function or a layer, not a {type(f).__name__}.")
    if isinstance(f, Layer):
        return Compiled(f)
    return CompiledFunction(f)


class CompiledFunction:
    def __init__(self, f: Function) -> None:
        update_wrapper(self, f, updated=())
        self._function, self._cache = f, PlanCache()
        self._name = getattr(f, "__qualname__", type(f).__name__)
        self._globals = [*dict.fromkeys(names_in(f.__code__))] if type(f) is FunctionType else []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._cache.charge_to(self._optimiser([*args, *kwargs.values()]), self._name)
        return uninterrupted(call_compiled, self._cache, self._function, args, kwargs)

    def _optimiser(self, found: list[Any]) -> Budgeted | None:
        """Find an optimiser's state, or a model with one, among its arguments and its variables."""
        if type(f := self._function) is FunctionType:
            found += map(f.__globals__.get, self._globals)
            for cell in f.__closure__ or ():
                with suppress(ValueError):  # a variable that has yet to be assigned
                    found.append(cell.cell_contents)
        elif isinstance(f, partial):
            found += *f.args, *f.keywords.values()
        elif isinstance(f, MethodType):
            found.append(f.__self__)
        return keeper_among(found)

    def __get__(self, instance: Any, owner: type | None = None) -> Function:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """As a decorator's result, it has taken the name by which pickle would find ``f``."""
        name = getattr(self, "__qualname__", "")
        with suppress(AttributeError, KeyError):
            if attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return compile, (self._function,)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"compile({self._function!r})"


class Compiled(Wrapped):
    _name = "compile"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_being_differentiated(self):
            return self.layer(*args, **kwargs)
        cache = cache_of(self, "call", self.layer)
        return uninterrupted(call_compiled, cache, self.layer, args, kwargs)


def call_compiled(cache: PlanCache, f: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if effects.recording.get() is not None or not cache.compiles or is_exporting():
        return f(*args, **kwargs)
    return record_and_run(cache.recording(), f, args, kwargs)


def record_and_run(recording: Recording, f: Function, args: Any, kwargs: Any) -> Any:
    mirror = None
    try:
        with Deferred() as transaction, recording:
            mirror = Mirror(recording, call := (f, kwargs or None, *args))
            if not mirror.is_differentiated:
                twin, named, *given = mirror.arguments
                with recording.guarding(f, call):
                    result = call_clearly(partial(twin, **named) if named else twin, *given)
                transaction.is_abandoned = True
                recording.flush(goes_on=False)
                transaction.is_abandoned = False
    finally:
        if mirror is not None:
            recording.commit(mirror.carry_changes_back)
    # Inside a gradient there is nothing to gain: every intermediate would have to be kept.
    return f(*args, **kwargs) if mirror.is_differentiated else mirror.restore(result)


def call_borrowing(cache: PlanCache | None, f: Callable[[Recording | None], Any]) -> Any:
    """Compile a function of the library's own, which borrows what it needs from its recording.

    That spares the copy of its arguments. Where it is not given one, it runs as plain code.
    """
    if cache is None or effects.recording.get() is not None or not cache.compiles:
        return f(None)
    with cache.recording(is_read_only=True) as recording:
        result = f(recording)
        recording.flush(goes_on=False)
    return _plain(result) if type(result) is RecordedArray else map_leaves(_plain, result)


def _plain(leaf: Any) -> Any:
    return leaf.inner[()] if type(leaf) is RecordedArray else leaf

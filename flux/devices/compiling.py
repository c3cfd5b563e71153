"""``compile``: the same function, run as native code."""

import functools
from typing import Any

from flux.compiler.recording import RecordedArray, Recording, current_recording
from flux.devices.plans import Site
from flux.ops.capture import is_lendable
from flux.ops.onehot import OneHotArray
from flux.ops.primitive import is_differentiated
from flux.tracker.gradients import Function, call_clearly
from flux.tree.buffer import Transaction
from flux.tree.containers import CONTAINERS
from flux.tree.leaves import Tree
from flux.tree.walking import Copier, Owner, map_leaves


def compile(f: Function) -> Function:
    """Return ``f`` as a function that runs its array work as native code, with the same meaning.

    The Python of ``f`` runs on every call, on arrays that only record, so branches, random draws
    and changing numbers act as they always do. ``f`` may call ``gradient`` and ``update``. The
    arrays in its arguments are what gets compiled: pass the model, and do not close over it.
    """
    site = functools.cache(lambda: Site(f))

    @functools.wraps(f, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return call_compiled(site(), f, args, kwargs)

    return compiled


def call_compiled(site: Site, f: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if current_recording() is not None or not site.compiles:
        return f(*args, **kwargs)
    return record_and_run(site, Recording(site.table, site.flush), f, args, kwargs)


def record_and_run(site: Site, recording: Recording, f: Function, args: Any, kwargs: Any) -> Any:
    mirror = _Mirror(recording)
    try:
        with Transaction(), recording:
            f_copy, args_copy, kwargs_copy = mirror.reflect((f, args, kwargs))
            if not mirror.is_differentiated:
                result = call_clearly(functools.partial(f_copy, **kwargs_copy), *args_copy)
                if recording.checks or recording.unresolved():
                    site.run(recording, (), tuple)
    finally:
        if not recording.is_rehearsal:
            mirror.carry_changes_back()
    # Inside a gradient there is nothing to gain: every intermediate would have to be kept.
    return f(*args, **kwargs) if mirror.is_differentiated else mirror.restore(result)


def recorded(recording: Recording, argument: Tree) -> Tree:
    """Return ``argument`` with a recorded array for each of its arrays."""
    if is_lendable(argument):
        return recording.borrow(argument)
    if isinstance(argument, OneHotArray) and is_lendable(argument.indices):
        return argument._map_arrays(recording.borrow)
    if CONTAINERS[type(argument)] is None:
        return argument
    return map_leaves(functools.partial(recorded, recording), argument)


class _Mirror:
    """A copy of a call's arguments that holds recorded arrays, and the way back from it."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.is_differentiated = False
        self.arguments = recording.sources
        self.originals: dict[int, Any] = {}
        self.containers: list[tuple[Any, Any, dict[Any, Any]]] = []

    def reflect(self, tree: Tree) -> Tree:
        def replace(leaf: Any, owner: Owner) -> Any:
            self.is_differentiated |= is_differentiated(leaf)
            return recorded(self.recording, leaf)

        copier = Copier(replace)
        copy = copier.copy(tree)
        for original, twin in copier.pairs():
            container = CONTAINERS[type(twin)]
            assert container is not None
            self.originals[id(twin)] = original
            self.containers.append((original, twin, container.children(twin)))
        return copy

    def carry_changes_back(self) -> None:
        """Repeat on the caller's lists, dicts and layers whatever was done to their copies."""
        for original, twin, before in self.containers:
            container = CONTAINERS[type(twin)]
            assert container is not None
            now = container.children(twin)
            is_same = now.keys() == before.keys() and all(now[k] is before[k] for k in now)
            if container.refill is not None and not is_same:
                container.refill(original, self.restore(now))

    def restore(self, tree: Tree) -> Tree:
        """Return ``tree`` with plain arrays, and with the caller's own objects for their copies."""

        def replace(leaf: Any, owner: Owner) -> Any:
            if isinstance(leaf, OneHotArray) and isinstance(leaf.indices, RecordedArray):
                return leaf._map_arrays(lambda indices: replace(indices, owner))
            if not (isinstance(leaf, RecordedArray) and leaf._trace is self.recording):
                return leaf
            if leaf._value is None:  # the call failed before it could be computed
                return leaf
            # NumPy's arithmetic gives scalars, but a 0-d parameter must stay an array.
            is_scalar = not leaf.shape and owner is None and id(leaf._value) not in self.arguments
            return leaf._value[()] if is_scalar else leaf._value

        copier = Copier(replace)
        copier.copies.update(self.originals)
        return copier.copy(tree)

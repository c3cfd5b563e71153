"""Sparing a model its Python, if that is all the library's own and has no effects.

For one token, one sentence or one image, it would take a third as long as the kernels or more.
"""

from collections.abc import Callable
from itertools import chain
from types import FunctionType
from typing import Any, ClassVar, Self

import numpy as np

from flux.compiler.builder import RecordedArray
from flux.compiler.graph import Node
from flux.compiler.recording import Recording
from flux.core.box import Box
from flux.core.capture import is_lendable
from flux.core.trace import is_exporting
from flux.jit.compile import call_borrowing, call_compiled
from flux.jit.plan_cache import PlanCache
from flux.jit.replaying import replayed
from flux.system.origins import is_ours
from flux.tree.buffer import Buffer
from flux.tree.flattening import Flattened
from flux.tree.layer import Layer
from flux.tree.leaves import SETTINGS, Array, Tree
from flux.tree.modes import is_training
from flux.tree.transaction import Trial, value_seen
from flux.tree.unreachable_layers import is_inert

_MOST_OUTLINES = 64
_NEVER_CALLED = {"__dict__", "__weakref__", "__repr__"}  # by a model; Python itself provides them


class PlainModel:
    """A model whose graph depends on nothing but its settings and the types of its arrays."""

    def __init__(self, flat: Flattened, state: list[Any], outline: "_Outline") -> None:
        self._flat, self._state, self._outline = flat, state, outline

    @classmethod
    def of(cls, model: Tree) -> Self | None:
        """A tree of inputs can be plain too."""
        flat = Flattened(model)
        state = [leaf for leaf in flat.leaves if type(leaf) not in SETTINGS]
        outline = None if _may_train(flat) else _Outline.of(flat, _arrays_in(state))
        return None if outline is None else cls(flat, state, outline)

    def is_intact(self) -> bool:
        """Tell whether the model still holds what it did. Its arrays may have other values."""
        flat = self._flat
        return flat.is_intact(flat.leaves + flat.inner) and self._outline.is_current()

    def record_once(
        self, recording: Recording, f: Callable[..., list[Array]], *args: Any
    ) -> list[Array]:
        """Return ``f(model, *args)``, for a ``pure`` function. So it sees sizes that vary."""
        nodes = self._held_by(recording)
        given = [arg.node if isinstance(arg, Box) else arg for arg in args]

        def outputs() -> list[Node]:
            return recording.nodes_of(f(self._copy(recording, nodes), *args))

        key = f, self._outline, *nodes, *given
        return list(map(recording.box, recording.memoised(key, outputs)))

    def record_by_shape(self, recording: Recording, f: Callable[..., Tree], x: Self) -> Tree:
        """Return ``f(model, x)``, which runs on plain integers, once for each shape of ``x``."""
        nodes, leaves = self._held_by(recording), list(map(recording.lend, x._flat.leaves))
        given = [(box.node, box.shape) for box in leaves if type(box) is RecordedArray]

        def result() -> Tree:
            with Trial():  # whose drafts of the buffers must not outlive it
                return f(self._copy(recording, nodes), x._flat.rebuilt(leaves))

        return replayed(recording, (f, self._outline, x._outline, *nodes, *given), result)

    def _held_by(self, recording: Recording) -> list[Node]:
        return list(map(recording.hold, _arrays_in(self._state)))

    def _copy(self, recording: Recording, nodes: list[Node]) -> Tree:
        pairs = zip(self._state, map(recording.box, nodes), strict=True)
        swaps = {id(x): Buffer(box) if type(x) is Buffer else box for x, box in pairs}
        return self._flat.rebuilt(self._flat.swapped(swaps))


def call_model(cache: PlanCache, f: Callable[..., Tree], model: Tree, x: Tree) -> Tree:
    """Compile ``f(model, x)``: a function of the library's own, whose effects are not wanted."""
    if is_exporting() or not (inputs := PlainModel.of(x)) or not (plain := PlainModel.of(model)):
        return call_compiled(cache, f, (model, x), {})

    def call(recording: Recording | None) -> Tree:
        return f(model, x) if recording is None else plain.record_by_shape(recording, f, inputs)

    return call_borrowing(cache, call)


class _Outline:
    """All of a plain tree but its arrays. Equal ones are one object, which is quick to hash."""

    _latest: ClassVar[tuple[Self, ...]] = ()

    def __init__(self, parts: list[Any], classes: set[type]) -> None:
        self._parts = parts
        self._members = list(map(vars, classes))  # views, which follow the classes
        self._members_then = list(map(dict, self._members))

    def is_current(self) -> bool:
        """Tell whether the classes of its layers still have the methods that they had."""
        return self._members == self._members_then

    @classmethod
    def of(cls, flat: Flattened, arrays: list[Any]) -> Self | None:
        settings = [leaf for leaf in flat.leaves if type(leaf) in SETTINGS]
        parts = [*map(type, chain(flat.inner, flat.leaves, arrays)), *flat.layout, *settings]
        parts += [x.dtype for x in arrays if isinstance(x, np.ndarray)]
        for known in cls._latest:
            if known._parts == parts and known.is_current():
                return known
        if not (_is_own(flat) and all(map(is_lendable, arrays))):
            return None
        classes = {base for kind in _kinds(flat) for base in kind.__mro__ if is_ours(base)}
        if any(map(_is_patched, classes)):
            return None
        cls._latest = (outline := cls(parts, classes)), *cls._latest[: _MOST_OUTLINES - 1]
        return outline


def _kinds(flat: Flattened) -> set[type]:
    return {type(flat.inner[place]) for _, place, _, _ in flat.layout} - {tuple, list, dict}


def _is_own(flat: Flattened) -> bool:
    """Tell whether all of its layers and functions are the library's, and draw no numbers."""
    functions = {leaf for leaf in flat.leaves if type(leaf) is FunctionType}
    return all(issubclass(k, Layer) and is_ours(k) for k in _kinds(flat)) and all(
        is_inert(f) and "rng" not in f.__code__.co_varnames for f in functions
    )


def _is_patched(kind: type) -> bool:
    """Tell whether one of the library's classes has been given a method of the user's."""
    members = (member for name, member in vars(kind).items() if name not in _NEVER_CALLED)
    inner = (getattr(member, "fget", getattr(member, "__func__", member)) for member in members)
    return not all(is_ours(f) for f in inner if callable(f) or hasattr(f, "__get__"))


def _may_train(flat: Flattened) -> bool:
    has_flags = len(flat.inner) > len(flat.layout)
    return has_flags and any(isinstance(x, Layer) and is_training(x) for x in flat.inner)


def _arrays_in(state: list[Any]) -> list[Array]:
    return [value_seen(x) if type(x) is Buffer else x for x in state]

"""Sparing a model its Python, if that is all the library's own and has no effects.

For one token, one sentence or one image, it would take a third as long as the kernels or more.
"""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, Self

from flux.compiler.builder import RecordedArray
from flux.compiler.graph import Node
from flux.compiler.recording import Recording
from flux.core.box import Box
from flux.core.capture import is_lendable
from flux.core.trace import is_exporting
from flux.jit.compile import call_borrowing, call_compiled
from flux.jit.plan_cache import PlanCache
from flux.jit.replaying import replayed
from flux.tree.buffer import Buffer
from flux.tree.flattening import Flattened
from flux.tree.layer import Layer
from flux.tree.leaves import SETTINGS, Array, Tree
from flux.tree.modes import is_training
from flux.tree.transaction import Trial, value_seen
from flux.tree.unreachable_layers import is_inert


class PlainModel:
    """A model whose graph depends on nothing but its settings and the types of its arrays."""

    def __init__(self, flat: Flattened) -> None:
        self._flat = flat
        self._state = [leaf for leaf in flat.leaves if type(leaf) not in SETTINGS]
        self._outline = _outline_of(flat)

    @classmethod
    def of(cls, model: Tree) -> Self | None:
        flat = Flattened(model)
        return cls(flat) if _is_plain(flat) else None

    def is_intact(self) -> bool:
        """Tell whether the model still holds what it did. Its arrays may have other values."""
        return self._flat.is_intact(self._flat.leaves + self._flat.inner)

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

    def record_by_shape(self, recording: Recording, f: Callable[..., Tree], x: Flattened) -> Tree:
        """Return ``f(model, x)``, which runs on plain integers, once for each shape of ``x``."""
        nodes, leaves = self._held_by(recording), list(map(recording.lend, x.leaves))
        given = [(box.node, box.shape) for box in leaves if type(box) is RecordedArray]

        def result() -> Tree:
            with Trial():  # whose drafts of the buffers must not outlive it
                return f(self._copy(recording, nodes), x.rebuilt(leaves))

        return replayed(recording, (f, self._outline, _outline_of(x), *nodes, *given), result)

    def _held_by(self, recording: Recording) -> list[Node]:
        return [recording.hold(value_seen(x) if type(x) is Buffer else x) for x in self._state]

    def _copy(self, recording: Recording, nodes: list[Node]) -> Tree:
        pairs = zip(self._state, map(recording.box, nodes), strict=True)
        swaps = {id(x): Buffer(box) if type(x) is Buffer else box for x, box in pairs}
        return self._flat.rebuilt(self._flat.swapped(swaps))


def call_model(cache: PlanCache, f: Callable[..., Tree], model: Tree, x: Tree) -> Tree:
    """Compile ``f(model, x)``: a function of the library's own, whose effects are not wanted."""
    inputs = Flattened(x)
    plain = PlainModel.of(model) if _is_plain(inputs) and not is_exporting() else None
    if plain is None:
        return call_compiled(cache, f, (model, x), {})

    def call(recording: Recording | None) -> Tree:
        return f(model, x) if recording is None else plain.record_by_shape(recording, f, inputs)

    return call_borrowing(cache, call)


def _outline_of(flat: Flattened) -> Hashable:
    settings = [leaf for leaf in flat.leaves if type(leaf) in SETTINGS]
    return *flat.layout, *map(type, flat.inner), *map(type, flat.leaves), *settings


def _is_plain(flat: Flattened) -> bool:
    for _, place, _, _ in flat.layout:
        if isinstance(node := flat.inner[place], Layer):
            if not type(node).__module__.startswith("flux.") or is_training(node):
                return False
        elif type(node) not in (tuple, list, dict):
            return False
    functions = {leaf for leaf in flat.leaves if type(leaf) is FunctionType}
    state = (leaf for leaf in flat.leaves if type(leaf) not in SETTINGS)
    return all(is_inert(f) and "rng" not in f.__code__.co_varnames for f in functions) and all(
        is_lendable(value_seen(leaf) if type(leaf) is Buffer else leaf) for leaf in state
    )

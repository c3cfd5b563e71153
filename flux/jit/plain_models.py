"""Recording a model's Python only once, if it is all the library's own and has no effects.

For one token of a language model, that Python would take half as long as the kernels.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, Self

from flux.compiler.graph import Node
from flux.compiler.recording import Recording
from flux.core.box import Box
from flux.core.capture import is_lendable
from flux.tree.buffer import Buffer
from flux.tree.flattening import Flattened
from flux.tree.layer import Layer
from flux.tree.leaves import SETTINGS, Array, Tree
from flux.tree.modes import is_training
from flux.tree.transaction import value_seen
from flux.tree.unreachable_layers import is_inert


class PlainModel:
    """A model whose graph depends on nothing but its settings and the types of its arrays."""

    def __init__(self, flat: Flattened) -> None:
        self._flat = flat
        self._arrays = [leaf for leaf in flat.leaves if is_lendable(leaf)]
        self._buffers = [leaf for leaf in flat.leaves if type(leaf) is Buffer]
        parts = [(type(flat.inner[place]), keys, places) for _, place, keys, places in flat.layout]
        settings = [leaf if type(leaf) in SETTINGS else ... for leaf in flat.leaves]
        self._outline = repr((parts, settings))  # which is quick to hash, and tells 1 from 1.0

    @classmethod
    def of(cls, model: Layer) -> Self | None:
        flat = Flattened(model)
        containers = (flat.inner[place] for _, place, _, _ in flat.layout)
        is_plain = all(map(_is_plain_part, containers)) and all(map(_is_plain_leaf, flat.leaves))
        return cls(flat) if is_plain else None

    def is_intact(self) -> bool:
        """Tell whether the model still holds what it did. Its arrays may have other values."""
        return self._flat.is_intact(self._flat.leaves + self._flat.inner)

    def record(
        self, recording: Recording, f: Callable[..., list[Array]], *args: Any
    ) -> list[Array]:
        """Return ``f(model, *args)``, for a function as ``pure`` wants it.

        ``args`` are recorded arrays, sizes and settings.
        """
        values = list(map(value_seen, self._buffers))
        arrays = list(map(recording.hold, self._arrays + values))
        given = [arg.node if isinstance(arg, Box) else arg for arg in args]

        def outputs() -> list[Node]:
            boxes = map(recording.box, arrays)
            swaps: dict[int, Tree] = {id(x): next(boxes) for x in self._arrays}
            swaps |= {id(buffer): Buffer(next(boxes)) for buffer in self._buffers}
            return recording.nodes_of(f(self._flat.rebuilt(self._flat.swapped(swaps)), *args))

        key = f, self._outline, *arrays, *given
        return list(map(recording.box, recording.memoised(key, outputs)))


def _is_plain_part(node: Any) -> bool:
    if not isinstance(node, Layer):
        return type(node) in (tuple, list, dict)
    return type(node).__module__.startswith("flux.") and not is_training(node)


def _is_plain_leaf(leaf: Any) -> bool:
    if type(leaf) is FunctionType:
        return is_inert(leaf) and "rng" not in leaf.__code__.co_varnames
    return type(leaf) in SETTINGS or type(leaf) is Buffer or is_lendable(leaf)

"""The mark of a layer that still waits for its input size, and the refusal to use it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from flux.errors import ShapeError
from flux.tree.leaves import Tree
from flux.tree.walking import walk

IS_UNBUILT = (
    "has no input size yet, and so no weights. Call flux.build(model, x) with a batch first; "
    "flux.fit does so itself."
)


class Unbuilt:
    """The leaf that marks such a layer. The copies that transforms make of the layer share it."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        """The class whose constructor was put off."""


builder: ContextVar[Callable[[Any, Any, Any], None] | None] = ContextVar("builder", default=None)
"""During ``flux.build``, what an unbuilt layer gives itself and its call's arguments to."""


def unbuilt_layers(model: Tree) -> dict[str, Any]:
    """Return the unbuilt layers by path, each before those that it wraps."""
    return {path: node for path, node, _ in walk(model) if is_unbuilt(node)}


def is_unbuilt(node: Any) -> bool:
    return type(getattr(node, "__dict__", {}).get("_unbuilt")) is Unbuilt


def refuse_unbuilt(model: Tree) -> None:
    if builder.get() is None:
        for path, layer in unbuilt_layers(model).items():
            raise ShapeError(f"{layer!r} {'' if layer is model else f'at {path} '}{IS_UNBUILT}")

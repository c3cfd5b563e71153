"""The error of a layer that was given the wrong shape."""

from typing import Any

from flux.errors import ShapeError
from flux.tree.leaves import Tree, describe
from flux.tree.parameters import path_to


class LayerShapeError(ShapeError):
    """A layer's complaint, which learns where the layer sits as it passes through the model."""

    def __init__(self, complaint: str, layer: Any = None) -> None:
        super().__init__(complaint if layer is None else f"{_named(layer)} {complaint}")
        self.complaint = complaint
        self.layer = layer

    def locate(self, model: Tree) -> None:
        if self.layer is not model and (path := path_to(self.layer, model)):
            self.args = (f"{_named(self.layer)} at {path} {self.complaint}",)


def _named(layer: Any) -> str:
    """A whole model prints as pages, which would bury the complaint."""
    return type(layer).__name__ if "\n" in (spelt := describe(layer)) else spelt

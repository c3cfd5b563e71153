"""A layer called in another way, such as compiled, that stays part of its model."""

from flux.tree.layer import Layer


class Wrapped(Layer):
    """Holds ``layer`` so that paths, and so saved files, are as without the wrapper."""

    _name: str

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    def __repr__(self) -> str:
        return f"{self._name}({self.layer!r})"

    def _label(self, attribute: str) -> str:
        return "" if attribute == "layer" else super()._label(attribute)

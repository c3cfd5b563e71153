"""Layers that hold other layers."""

import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from flux.tree.layer import Layer, describe
from flux.tree.parameters import LayerShapeError


class Chain(Layer):
    """Calls its layers one after another. A plain function counts as a layer.

    It can be indexed and iterated, and a slice of it is a ``Chain`` of the same layers.
    Several arguments reach the first layer as one tuple.
    """

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for i, layer in enumerate(layers):
            if isinstance(layer, type) and issubclass(layer, Layer):
                raise TypeError(f"Entry {i} of the Chain is a class. Pass {layer.__name__}(...).")
            if not callable(layer):
                hint = " Unpack it: Chain(*layers)." if isinstance(layer, list | tuple) else ""
                raise TypeError(
                    f"Entry {i} of the Chain is a {type(layer).__name__}, not a layer or a "
                    f"function.{hint}"
                )
        self.layers = layers

    def __call__(self, x: Any, *more: Any) -> Any:
        x = (x, *more) if more else x
        try:
            for layer in self.layers:
                x = layer(x)
        except LayerShapeError as error:
            error.locate(self)
            raise
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Chain(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        entries = [describe(layer) for layer in self.layers]
        one_line = f"{type(self).__name__}({', '.join(entries)})"
        if len(one_line) <= 88 and "\n" not in one_line:
            return one_line
        lines = textwrap.indent("".join(f"{entry},\n" for entry in entries), "    ")
        return f"{type(self).__name__}(\n{lines})"

    def _label(self, attribute: str) -> str:
        return "" if attribute == "layers" else super()._label(attribute)

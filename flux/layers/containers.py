"""``Chain``, and what it shares with the other layers that hold a row of layers."""

import textwrap
from collections.abc import Callable, Iterator
from typing import Any, Never, Self

from flux.errors import LostGradientError
from flux.layers.common import Builtin
from flux.layers.padded import Travelling, lengths_after, require_taker
from flux.system.origins import is_ours
from flux.tree.layer import Layer
from flux.tree.leaves import describe
from flux.tree.shape_errors import LayerShapeError

Function = Callable[..., Any]


class Holder(Builtin):
    """Holds ``layers`` in a tuple, or in a dict if they have names."""

    layers: Any

    def __init__(self, /, *layers: Function, **named: Function) -> None:
        name = type(self).__name__
        if layers and named:
            raise TypeError(f"{name} needs a name for each of its layers, or for none.")
        if not (layers or named or isinstance(self, Chain)):
            raise TypeError(f"{name} needs at least one layer but got none.")
        for key, layer in named.items() or enumerate(layers):
            checked_function(self, f"entry {key!r}", layer)
        self.layers = named or layers

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            is_named = isinstance(self.layers, dict)
            part = dict(list(self.layers.items())[key]) if is_named else self.layers[key]
            return self._holding(part)
        if not isinstance(key, str):
            return tuple(self)[key]
        names = list(self.layers) if isinstance(self.layers, dict) else []
        if key not in names:
            raise KeyError(f"{type(self).__name__} has no entry {key!r}. Its names are {names}.")
        return self.layers[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers.values() if isinstance(self.layers, dict) else self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        return spelled(self, self._entries())

    def _holding(self, layers: Any) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), layers=layers)
        return twin

    def _parts(self) -> list[Function]:
        """Return the layers that ``lengths`` may go to."""
        return list(self)

    def _entries(self) -> list[str]:
        if isinstance(self.layers, dict):
            return [f"{name}={describe(layer)}" for name, layer in self.layers.items()]
        return list(map(describe, self.layers))

    def _label(self, attribute: str) -> str:
        return "" if attribute == "layers" else super()._label(attribute)


class Chain(Holder):
    """Calls its layers one after another. A plain function counts as a layer.

    It can be indexed and iterated, and a slice of it is a ``Chain`` of the same layers. Entries
    may have names: ``Chain(body=..., head=...)["head"]``. Several arguments reach the first layer
    as one tuple. ``lengths`` goes to each layer that has a parameter of that name.
    """

    def __call__(self, x: Any, *more: Any, lengths: Any = None, **unknown: Never) -> Any:
        if unknown:
            raise self._unexpected(unknown)
        x, travelling = (x, *more) if more else x, None
        if lengths is not None:
            require_taker(self, lengths)
            travelling = Travelling(x, lengths)
        try:
            for layer in self.layers if type(self.layers) is tuple else self:
                x = layer(x) if travelling is None else travelling.through(layer, x)
        except LayerShapeError as error:
            error.locate(self)
            raise
        except (AttributeError, TypeError, ValueError) as error:
            if not (isinstance(x, tuple) and _is_about_a_tuple(error, layer)):
                raise
            refusal = LayerShapeError(
                f"needs one array but got a tuple of {len(x)}. A Chain passes several inputs, or "
                "outputs with their state, on as one tuple. Pick one first: lambda ys: ys[0].",
                layer,
            )
            refusal.locate(self)
            raise refusal from error
        return x

    def output_lengths(self, lengths: Any) -> Any:
        """Return the lengths of the output's sequences, given those of the input's."""
        for layer in self:
            lengths = lengths_after(layer, lengths)
        return lengths

    def _holding(self, layers: Any) -> Any:
        return Chain(**layers) if isinstance(layers, dict) else Chain(*layers)


def _is_about_a_tuple(error: Exception, layer: Function) -> bool:
    """Tell a layer that took a tuple for an array from one that takes tuples and has a fault."""
    if any(sign in str(error) for sign in ("inhomogeneous", "'tuple'")):
        return True
    # Stacking tracked arrays fails in other words, which in a user's code may have other causes.
    is_lost = isinstance(error.__cause__ or error, LostGradientError)
    return is_lost and is_ours(layer) and not isinstance(layer, Holder)


def checked_function(layer: Layer, role: str, f: Any) -> Function:
    name = type(layer).__name__
    needs = f"{name} needs a layer or a function for {role}"
    if isinstance(f, type) and issubclass(f, Layer):
        raise TypeError(f"{needs} but got a class. Pass {f.__name__}(...).")
    if not callable(f):
        hint = f" Unpack it: {name}(*layers)." if isinstance(f, list | tuple) else ""
        raise TypeError(f"{needs} but got a {type(f).__name__}.{hint}")
    return f  # type: ignore[no-any-return]


class Composite(Builtin):
    """Prints its parts, any of which may have been replaced."""

    def __repr__(self) -> str:
        parts = {name: x for name, x in vars(self).items() if name[0] != "_" and x is not None}
        return spelled(self, [f"{name}={describe(x)}" for name, x in parts.items()])


def spelled(layer: Layer, entries: list[str]) -> str:
    one_line = f"{type(layer).__name__}({', '.join(entries)})"
    if len(one_line) <= 88 and "\n" not in one_line:
        return one_line
    lines = textwrap.indent("".join(f"{entry},\n" for entry in entries), "    ")
    return f"{type(layer).__name__}(\n{lines})"

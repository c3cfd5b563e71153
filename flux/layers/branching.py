"""Layers that send their input along several paths, and join what comes back."""

import functools
import itertools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from flux.layers.common import Builtin
from flux.layers.containers import Function, Holder, checked_function, spelled
from flux.layers.padded import called, is_one_each, lengths_after, require_taker, takes_lengths
from flux.tree.layer import Layer
from flux.tree.leaves import describe
from flux.tree.shape_errors import LayerShapeError

_BINARY = (operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul)
_OF_ONE_SEQUENCE = (sum, np.sum, np.mean, np.max, np.concatenate, np.stack, np.hstack, np.vstack)


class SkipConnection(Builtin):
    """``connection(layer(x), x)``. With ``np.add`` it is a residual block."""

    def __init__(self, layer: Function, connection: Function) -> None:
        self.layer = checked_function(self, "its layer", layer)
        self.connection = _checked_connection(self, connection)

    def __call__(self, x: Any, *, lengths: Any = None) -> Any:
        require_taker(self, lengths)
        with _locating(self):
            return _join(self, self.connection, called(self.layer, x, lengths), x)

    def _parts(self) -> list[Function]:
        return [self.layer]

    def __repr__(self) -> str:
        return spelled(self, [describe(self.layer), describe(self.connection)])


class _Connected(Holder):
    """Branches whose outputs a ``connection`` joins."""

    def __init__(self, connection: Function, /, *layers: Function, **named: Function) -> None:
        self.connection = _checked_connection(self, connection)
        super().__init__(*layers, **named)

    def _entries(self) -> list[str]:
        return [describe(self.connection), *super()._entries()]

    def _one_each(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return an input for each layer. A single input serves them all."""
        if len(inputs) not in (1, len(self)):
            raise self._misfit(
                f"one input, or one for each of its {len(self)} layers,", len(inputs)
            )
        return inputs * (len(self) // len(inputs))

    def _lengths_for(self, layers: list[Function], inputs: int, lengths: Any) -> tuple[Any, ...]:
        """Return the lengths for each of ``layers``, which between them have so many inputs."""
        if is_one_each(lengths):
            if len(lengths) != len(layers):
                raise self._misfit(f"lengths for each of {len(layers)} inputs", len(lengths))
            return lengths  # type: ignore[no-any-return]
        if lengths is not None and inputs > 1 and sum(map(takes_lengths, layers)) > 1:
            raise LayerShapeError(
                f"has {inputs} inputs, and cannot tell which the lengths belong to. Pass a tuple "
                "with an entry for each, and None for one that is not padded.",
                self,
            )
        return (lengths,) * len(layers)


class Parallel(_Connected):
    """``connection(layers[0](x), layers[1](x), ...)``. The layers may be given by name.

    Several inputs, or a tuple of them, go one to each layer, or all through a lone layer. A
    connection that is a binary ufunc or operator, such as ``np.add``, folds any number of outputs.
    With several inputs, ``lengths`` may be a tuple with an entry for each.
    """

    def __call__(self, x: Any, *more: Any, lengths: Any = None) -> Any:
        require_taker(self, lengths)
        inputs = _unpacked(x, more)
        with _locating(self):
            is_lone = len(self) == 1 and inputs
            layers = [self[0]] * len(inputs) if is_lone else list(self)
            each = self._lengths_for(layers, len(inputs), lengths)
            outputs = list(map(called, layers, inputs if is_lone else self._one_each(inputs), each))
            return _join(self, self.connection, *outputs)

    def output_lengths(self, lengths: Any) -> Any:
        """Return the longest that any layer gives, or for a tuple of lengths, what each gives."""
        if is_one_each(lengths):
            return tuple(map(lengths_after, itertools.cycle(self), lengths))
        return _longest(self, lengths)


class PairwiseFusion(_Connected):
    """Returns every ``y[i] = layers[i](connection(y[i - 1], x[i]))``, from ``layers[0](x[0])`` on.

    It takes one input for each layer, or a tuple of them, or one that serves them all. The
    layers may be given by name.
    """

    def __call__(self, x: Any, *more: Any, lengths: Any = None) -> tuple[Any, ...]:
        require_taker(self, lengths)
        outputs: list[Any] = []
        with _locating(self):
            inputs, each = (
                self._one_each(_unpacked(x, more)),
                self._lengths_for([*self], 1, lengths),
            )
            for layer, given, own in zip(self, inputs, each, strict=True):
                fused = _join(self, self.connection, outputs[-1], given) if outputs else given
                outputs.append(called(layer, fused, own))
        return tuple(outputs)


class Maxout(Holder):
    """The elementwise maximum of its layers' outputs.

    ``Maxout(make, count)`` calls ``make()`` that many times, for layers with separate weights.
    """

    def __init__(self, *layers: Any) -> None:
        if len(layers) == 2 and isinstance(layers[1], int | np.integer):
            make, count = layers
            self._require_sizes(count=count)
            if isinstance(make, Layer) or not callable(make):
                raise TypeError(
                    f"{type(self).__name__}(make, count) needs a function that makes a new layer, "
                    f"as in lambda: Dense(4, 2), but got {describe(make)}."
                )
            layers = tuple(make() for _ in range(count))
        super().__init__(*layers)

    def __call__(self, x: Any, *, lengths: Any = None) -> Any:
        require_taker(self, lengths)
        with _locating(self):
            outputs = [called(layer, x, lengths) for layer in self]
            if len(set(shapes := [np.shape(y) for y in outputs])) > 1:  # they might broadcast
                raise self._misfit("outputs of one shape", " and ".join(map(str, shapes)))
            return _join(self, np.maximum, *outputs)

    def output_lengths(self, lengths: Any) -> Any:
        """Return the longest that any layer gives."""
        return _longest(self, lengths)


def _longest(branches: Holder, lengths: Any) -> Any:
    found = [lengths_after(layer, lengths) for layer in branches]
    return functools.reduce(np.maximum, {id(each): each for each in found}.values())


def _unpacked(x: Any, more: tuple[Any, ...]) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) and not more else (x, *more)


def _join(layer: Layer, connection: Function, *outputs: Any) -> Any:
    # A ufunc would take a third output for its out=, and overwrite it.
    is_binary = connection.nin == 2 if isinstance(connection, np.ufunc) else connection in _BINARY
    try:
        return functools.reduce(connection, outputs) if is_binary else connection(*outputs)
    except ValueError as error:
        if type(error) is not ValueError or error.__cause__:  # it already says what is wrong
            raise
        shapes = " and ".join(str(getattr(y, "shape", type(y).__name__)) for y in outputs)
        raise LayerShapeError(
            f"needs shapes that {describe(connection)} can join but got {shapes}: {error}", layer
        ) from error


@contextmanager
def _locating(layer: Layer) -> Iterator[None]:
    try:
        yield
    except LayerShapeError as error:
        error.locate(layer)
        raise


def _checked_connection(layer: Layer, connection: Any) -> Function:
    is_unary = isinstance(connection, np.ufunc) and connection.nin == 1
    if is_unary or any(connection is f for f in _OF_ONE_SEQUENCE):
        raise TypeError(
            f"{type(layer).__name__} needs a connection that takes each array as an argument, but "
            f"{describe(connection)} takes just one. Use np.add to sum them, or wrap it, as in "
            "lambda *ys: np.concatenate(ys, axis=-1)."
        )
    return checked_function(layer, "its connection", connection)

"""Padded sequences in a model: which layers are given ``lengths=``, and what becomes of them."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from flux.layers.inferring import own_class
from flux.system.origins import is_ours
from flux.tree.containers import FLAGS
from flux.tree.layer import Layer, Wrapped
from flux.tree.leaves import describe, is_array
from flux.tree.shape_errors import LayerShapeError
from flux.tree.transaction import Trial
from flux.tree.walking import layers_of

Function = Callable[..., Any]

_entered = ContextVar("entered", default=False)
"""Whether the lengths are in an inner container that has no use for them, which is no mistake."""


class Padded(NamedTuple):
    """Sequences that are padded to one length, and the number of real steps in each.

    It is a data set. ``fit``, ``evaluate``, ``predict``, ``build`` and ``summary`` call the model
    on a batch of it as ``model(x, lengths=lengths)``.
    """

    x: Any
    lengths: Any


def call_with(model: Any, inputs: Any, /, **keywords: Any) -> Any:
    """Call ``model`` on the inputs of a batch, of which a tuple or a list holds several."""
    if isinstance(inputs, Padded):
        return call_with(model, inputs.x, lengths=inputs.lengths, **keywords)
    return model(*(inputs if isinstance(inputs, tuple | list) else [inputs]), **keywords)


def takes_lengths(f: Function) -> bool:
    """Tell whether ``f`` has that parameter. A container has a use for it only if a part has."""
    if isinstance(f, Wrapped):
        return takes_lengths(f.layer)
    if isinstance(f, functools.partial):
        return "lengths" not in f.keywords and takes_lengths(f.func)
    if not isinstance(f, Layer):
        return _names_lengths(f if inspect.isroutine(f := inspect.unwrap(f)) else type(f).__call__)
    kind = own_class(f)
    if _is_container(f):
        return any(map(_is_concerned, kind._parts(f)))
    return _names_lengths(kind.__call__)


def _is_container(f: Function) -> bool:
    """Tell whether ``f`` is one of flux's, with flux's own call."""
    kind = type(f)
    return hasattr(kind, "_parts") and is_ours(kind.__call__)


def require_taker(container: Any, lengths: Any) -> None:
    if lengths is None or _entered.get():
        return
    if not any(map(_is_concerned, container._parts())):
        raise TypeError(
            f"No layer of this {type(container).__name__} takes lengths=, so they would have no "
            "effect. Leave them out, or give a layer of your own a parameter of that name."
        )


def called(f: Function, x: Any, lengths: Any) -> Any:
    """Return ``f(x)``, passing ``lengths`` if there are any and ``f`` takes them."""
    if lengths is None:
        return f(x)
    if takes_lengths(f):
        return f(x, lengths=lengths)
    if steps_of(x, lengths) is None:
        return f(x)
    if _is_container(f) and not is_one_each(lengths):  # a function in it may read the padding
        token = _entered.set(True)
        try:
            return f(x, lengths=lengths)
        finally:
            _entered.reset(token)
    if (inner := _taker_within(f)) is not None:
        raise LayerShapeError(
            f"takes no lengths=, so its {describe(inner)} would read the padding. Give its "
            "__call__ a parameter lengths=None, and pass that on.",
            f,
        )
    y = f(x)
    if _drops_time(x, y) and _reads_padding(f, x.shape[-1]):
        raise LayerShapeError(
            "takes no lengths=, so it reads the padding of a short sequence. For the last step, "
            "write lambda y, lengths: y[np.arange(len(y)), lengths - 1], and for the mean, "
            "flux.GlobalMeanPool().",
            f,
        )
    return y


def lengths_after(f: Function, lengths: Any) -> Any:
    """Return the lengths of what ``f`` outputs, by its ``output_lengths`` if it has one."""
    if isinstance(f, Wrapped):
        return lengths_after(f.layer, lengths)
    change = getattr(f, "output_lengths", None)
    return lengths if change is None or lengths is None else change(lengths)


def is_one_each(lengths: Any) -> bool:
    """Tell a tuple with lengths for each input from one with a number for each sequence."""
    return isinstance(lengths, tuple) and any(part is None or np.ndim(part) for part in lengths)


def steps_of(x: Any, lengths: Any) -> int | None:
    """Return the length of the time axis, if ``x`` is one array with features after that."""
    time = 1 if is_one_each(lengths) else np.ndim(lengths)
    return x.shape[time] if is_array(x) and x.ndim > time + 1 else None


class Travelling:
    """Lengths on their way along a chain, which stay true only while the time axis is as known."""

    def __init__(self, x: Any, lengths: Any) -> None:
        self._lengths = lengths
        self._steps = x.shape[1] if is_array(x) and x.ndim == 2 and np.ndim(lengths) else None
        self._culprit: Function | None = None

    def through(self, layer: Function, x: Any) -> Any:
        steps = steps_of(x, self._lengths)
        self._steps = steps if self._steps is None else self._steps
        if steps not in (None, self._steps) and takes_lengths(layer):
            raise LayerShapeError(
                f"needs lengths, but {describe(self._culprit)} has changed the time axis from "
                f"{self._steps} steps to {steps}, so they no longer hold. Give such a layer a "
                "method output_lengths(lengths), or call the two parts of the model apart.",
                layer,
            )
        y = called(layer, x, self._lengths)
        self._lengths = lengths_after(layer, self._lengths)
        if self._steps is not None:
            self._steps = int(np.max(lengths_after(layer, np.array([self._steps]))))
        if steps in (None, self._steps) or steps_of(y, self._lengths) != steps:
            self._culprit = layer
        return y


def _drops_time(x: Any, y: Any) -> bool:
    return is_array(y) and x.ndim == 3 and y.shape[:-1] in (x.shape[:1], (x.shape[0], 1))


_padding_readers: WeakKeyDictionary[Function, bool] = WeakKeyDictionary()


def _reads_padding(f: Function, features: int) -> bool:
    """Recognise ``y[:, -1]``, ``y.mean(1)`` and the like, by a trial with and without padding."""
    if not isinstance(f, FunctionType | functools.partial | Layer):
        return False
    if isinstance(f, Layer) and (vars(f).keys() - FLAGS):  # it may hold tracked arrays
        return False
    key = type(f) if isinstance(f, Layer) else f  # a gradient copies layers
    if key not in _padding_readers:
        padded = np.tile(np.array([[1], [8], [3], [0], [0]], np.float32), (1, 1, features))
        _padding_readers[key] = False
        with suppress(Exception), Trial():  # it may be written for one shape alone
            once, again, longer = f(padded[:, :3]), f(padded[:, :3]), f(padded)
            is_comparable = once.shape == longer.shape and np.array_equal(once, again)
            _padding_readers[key] = is_comparable and not np.allclose(once, longer)
    return _padding_readers[key]


def _is_concerned(f: Function) -> bool:
    return takes_lengths(f) or _taker_within(f) is not None


def _taker_within(f: Function) -> Layer | None:
    parts = layers_of(f)[1:] if isinstance(f, Layer) else ()
    return next((part for part in parts if _is_leaf_taker(part)), None)


def _is_leaf_taker(layer: Layer) -> bool:
    holds_others = isinstance(layer, Wrapped) or hasattr(type(layer), "_parts")
    return not holds_others and takes_lengths(layer)


def _names_lengths(f: Any) -> bool:
    code = getattr(inspect.unwrap(f), "__code__", None)
    count = 0 if code is None else code.co_argcount + code.co_kwonlyargcount
    return code is not None and "lengths" in code.co_varnames[:count]

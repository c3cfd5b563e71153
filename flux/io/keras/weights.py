"""Which of Keras's layers each of flux's can take, and how its arrays are laid out there."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flux.io.keras.saved import Saved
from flux.io.keys import Key, array_in, holds_array, places
from flux.io.matching import Stored
from flux.layers.convolutional import Conv, ConvTranspose
from flux.layers.embedding import Embedding, EmbeddingBag
from flux.layers.linear import Dense
from flux.layers.norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from flux.layers.preprocessing.standardise import Standardise
from flux.layers.recurrent.cells import GRUCell, GRUv3Cell, LSTMCell, RNNCell
from flux.layers.transformer.attention import MultiHeadAttention
from flux.tree.leaves import Array, Shape

Arrays = dict[Key, Stored]
"""By their keys within the layer. A bias that Keras's layer lacks has no shape."""

_ABSENT = Stored.of(None)
_LEAST_STD = 1e-7  # Keras's epsilon()
_PROJECTIONS = ("query", "key", "value", "output")


class Conversion(NamedTuple):
    layers: Any
    kinds: str
    """A pattern for Keras's classes."""
    convert: Callable[[Any, Saved], Arrays]


def converted(layer: Any, saved: Saved) -> Arrays | None:
    """Return the arrays of ``saved`` as ``layer`` holds them, if it is of that kind and size."""
    if holds_array(layer):
        array = saved.arrays["0"]
        return {(): array} if array.shape == array_in(layer).shape else None  # type: ignore[union-attr]
    conversion = _conversion_of(layer)
    if conversion is None or (saved.kind and not re.fullmatch(conversion.kinds, saved.kind)):
        return None
    if ("query_dense/0" in saved.arrays) != isinstance(layer, MultiHeadAttention):
        return None
    arrays = conversion.convert(layer, saved)
    if isinstance(layer, Standardise):  # which takes any size
        return arrays or None
    pairs = [(_shape_at(layer, key), array.shape) for key, array in arrays.items()]
    shared = [ours == theirs for ours, theirs in pairs if ours and theirs]
    return arrays if shared and all(shared) else None


def is_converted(node: Any) -> bool:
    """Tell whether ``node`` is a layer with weights that Keras has too."""
    return _conversion_of(node) is not None and any(holds_array(p.content) for p in places(node))


def _conversion_of(layer: Any) -> Conversion | None:
    return next((each for each in _CONVERSIONS if isinstance(layer, each.layers)), None)


def _shape_at(layer: Any, key: Key) -> Shape | None:
    for name in key:
        layer = getattr(layer, name, None)
    return getattr(layer, "value", layer).shape if holds_array(layer) else None


def _named(saved: Saved, *names: str, optional: str = "bias") -> Arrays:
    """Name the arrays in order. If they are one too few, the ``optional`` one is missing."""
    if len(saved.arrays) == len(names):
        return dict(zip([(name,) for name in names], saved.arrays.values(), strict=True))
    if optional in names:
        rest = _named(saved, *(name for name in names if name != optional))
        return rest and rest | {(optional,): _ABSENT}
    return {}


def _mapped(array: Stored, f: Callable[[Array], Array], shape: Shape | None = None) -> Stored:
    if array is _ABSENT:
        return array
    return Stored(shape or array.shape, array.dtype, lambda: f(array.read()))


def _reshaped(array: Stored, *shape: int) -> Stored:
    return _mapped(array, lambda values: values.reshape(shape), shape)


def _conv(layer: Conv, saved: Saved) -> Arrays:
    arrays = _named(saved, "weight", "bias")
    shape = arrays["weight",].shape if arrays else None
    if not shape or len(shape) < 3:
        return {}
    is_unnamed_depthwise = not saved.kind and layer.groups == layer.channels[0] == shape[-2]
    if saved.kind.startswith("depthwise") or is_unnamed_depthwise:
        arrays["weight",] = _reshaped(arrays["weight",], *shape[:-2], 1, shape[-2] * shape[-1])
    if layer.flip:
        axes = tuple(range(len(shape) - 2))
        arrays["weight",] = _mapped(arrays["weight",], lambda w: np.flip(w, axes))
    return arrays


def _norm(layer: Any, saved: Saved) -> Arrays:
    """Keras may leave out the gain or the bias, and only its settings say which."""
    statistics = ("mean", "variance") if isinstance(layer, BatchNorm) else ()
    affine = ["gain", "bias"]
    if len(saved.arrays) == len(statistics):
        affine = []
    elif len(saved.arrays) == len(statistics) + 1:
        has_gain = saved.config.get("scale", layer.bias is None or None)
        if has_gain is None:
            raise ValueError(
                f"The stored {saved} has a scale or a center but not both, and a file of weights "
                "does not say which. Load the model's .keras file."
            )
        affine = ["gain" if has_gain or saved.config.get("rms_scaling") else "bias"]
    arrays = _named(saved, *affine, *statistics, optional="")
    if arrays and layer.gain is not None:
        arrays.setdefault(("gain",), Stored.of(np.ones(layer.gain.shape, np.float32)))
    return arrays and {("bias",): _ABSENT} | arrays


def _cell(layer: Any, saved: Saved) -> Arrays:
    return _named(saved, "input_weight", "recurrent_weight", "bias")


def _gru(layer: Any, saved: Saved) -> Arrays:
    """Keras has the update gate before the reset gate, and both biases in one array."""
    arrays = {key: _mapped(array, _swap_gates) for key, array in _cell(layer, saved).items()}
    biases = arrays.get(("bias",), _ABSENT)
    if biases.shape and len(biases.shape) == 2:
        arrays["bias",] = _mapped(biases, lambda both: both[0], biases.shape[1:])
        arrays["recurrent_bias",] = _mapped(biases, lambda both: both[1], biases.shape[1:])
    return arrays and {("recurrent_bias",): _ABSENT} | arrays


def _swap_gates(array: Array) -> Array:
    update, reset, candidate = np.split(array, 3, axis=-1)
    return np.concatenate([reset, update, candidate], axis=-1)


def _attention(layer: MultiHeadAttention, saved: Saved) -> Arrays:
    """Keras keeps the heads on an axis of their own."""
    left, arrays = dict(saved.arrays), {}
    for part in _PROJECTIONS:
        weight, bias = (left.pop(f"{part}_dense/{i}", _ABSENT) for i in "01")
        shape, inputs = weight.shape or (), 2 if part == "output" else 1
        rows, columns = math.prod(shape[:inputs]), math.prod(shape[inputs:])
        arrays[part, "weight"] = _reshaped(weight, rows, columns)
        arrays[part, "bias"] = _reshaped(bias, columns)
    return arrays | {(name,): array for name, array in left.items()}


def _statistics(layer: Standardise, saved: Saved) -> Arrays:
    if saved.kind != "normalization" or layer.columns or layer.mark_missing:
        return {}
    mean, variance = (array.read() for array in saved.arrays.values())
    std = np.maximum(np.sqrt(variance), _LEAST_STD)
    return {("learned",): Stored.of(Standardise(mean, std).learned.value)}


_CONVERSIONS = [
    Conversion(Standardise, "normalization", _statistics),
    Conversion(Dense, "dense", lambda _, saved: _named(saved, "weight", "bias")),
    Conversion(Embedding | EmbeddingBag, "embedding", lambda _, saved: _named(saved, "weight")),
    Conversion(ConvTranspose, r"conv\ddtranspose", _conv),
    Conversion(Conv, r"(depthwise)?conv\dd", _conv),
    Conversion(BatchNorm, "batchnormalization", _norm),
    Conversion(LayerNorm, "layernormalization", _norm),
    Conversion(RMSNorm, "(rms|layer)normalization", _norm),
    Conversion(GroupNorm | InstanceNorm, "groupnormalization", _norm),
    Conversion(RNNCell, "simplernn", _cell),
    Conversion(LSTMCell, "lstm", _cell),
    Conversion(GRUCell | GRUv3Cell, "gru", _gru),
    Conversion(MultiHeadAttention, "multiheadattention", _attention),
]

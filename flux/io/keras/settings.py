"""Comparing the settings of a Keras layer with those of flux's, where they change the outputs."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from flux.functional.geometry import Geometry
from flux.io.keras.files import Config
from flux.io.keras.graph import Node
from flux.io.keras.saved import Saved
from flux.layers.convolutional import Conv, ConvTranspose
from flux.layers.norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from flux.layers.preprocessing.standardise import Standardise
from flux.layers.recurrent.cells import Cell, GRUCell, GRUv3Cell, RNNCell
from flux.layers.transformer.attention import MultiHeadAttention
from flux.ops.convolution import Margins

Setting = tuple[str, Any, Any]
"""Its name, and its values in the model and in the file."""

_FIXED = {"data_format": "channels_last", "go_backwards": False, "merge_mode": "concat"}
_FIXED |= {"recurrent_activation": "sigmoid", "stateful": False, "invert": False}
"""Keras's settings that flux's layers lack, with the value that they act on."""


def differences(layer: Any, saved: Saved) -> Iterator[str]:
    for name, ours, theirs in _settings(layer, saved):
        if ours != theirs and (theirs is not None or name == "window"):
            yield f"has {name}={ours!r}, but Keras's has {name}={theirs!r}"


def _settings(layer: Any, saved: Saved) -> Iterator[Setting]:
    config = saved.config
    yield from ((name, value, config.get(name)) for name, value in _FIXED.items())
    if isinstance(layer, Conv) and config:
        yield from _of_conv(layer, saved)
    elif isinstance(layer, BatchNorm | GroupNorm | InstanceNorm | LayerNorm | RMSNorm) and config:
        yield from _of_norm(layer, config)
    elif isinstance(layer, Cell) and not isinstance(layer, RNNCell):
        yield "activation", "tanh", config.get("activation")
    elif isinstance(layer, Standardise) and config.get("axis"):
        yield from _of_axes(1, config)
    elif isinstance(layer, MultiHeadAttention):
        yield from _of_attention(layer, saved)
    if isinstance(layer, GRUCell | GRUv3Cell):
        bias = saved.arrays.get("2")
        resets_after = len(bias.shape or ()) == 2 if bias else config.get("reset_after")
        name = "reset_after (true in GRU, and false in GRUv3)"
        yield name, isinstance(layer, GRUCell), resets_after


def _of_norm(layer: Any, config: Config) -> Iterator[Setting]:
    yield "eps", layer.eps, config.get("epsilon")
    yield from _of_axes(len(layer.features) if hasattr(layer, "features") else 1, config)
    if isinstance(layer, GroupNorm | InstanceNorm):
        theirs = layer.channels if config["groups"] == -1 else config["groups"]
        yield "groups", getattr(layer, "groups", layer.channels), theirs
    if isinstance(layer, LayerNorm | RMSNorm):
        is_rms = config.get("rms_scaling", "center" not in config)
        yield "rms_scaling", isinstance(layer, RMSNorm), is_rms


def _of_axes(count: int, config: Config) -> Iterator[Setting]:
    """flux's layers act on the last ``count`` axes."""
    rank = len(config.get("input_shape") or ())
    axes = np.ravel(config.get("axis", -1)).tolist()
    if rank or max(axes) < 0:
        yield "axis", [*range(-count, 0)], sorted(a - rank if a >= 0 else a for a in axes)


def _of_attention(layer: MultiHeadAttention, saved: Saved) -> Iterator[Setting]:
    yield "nheads", layer.nheads, (saved.arrays["query_dense/0"].shape or ())[1]
    if saved.config:
        yield "window", layer.window, saved.config.get("sliding_window")
    if shape := saved.config.get("shapes_dict", {}).get("query_shape"):
        axes = [axis % len(shape) for axis in np.ravel(saved.config["attention_axes"]).tolist()]
        yield "attention_axes", [len(shape) - 2], axes


def _of_conv(layer: Conv, saved: Saved) -> Iterator[Setting]:
    config, size = saved.config, layer.weight.shape[:-2]
    is_transposed = isinstance(layer, ConvTranspose)
    space = () if is_transposed else space_of(config)
    ours = Geometry.of("Conv", size, layer.stride, layer.padding, layer.dilation, space)
    padding = "valid" if config["padding"] == "causal" else config["padding"]
    theirs = Geometry.of("Conv", size, config["strides"], padding, config["dilation_rate"], space)
    yield "stride", ours.stride, theirs.stride
    yield "dilation", ours.dilation, theirs.dilation
    yield "groups", layer.groups, config.get("groups") if "filters" in config else None
    if config["padding"] == "causal":
        theirs = theirs._replace(margins=((theirs.spans[0] - 1, 0),))
    if isinstance(layer, ConvTranspose):
        yield "padding less outpad", _cropped(layer), _cropped_in_keras(config, theirs)
    elif not (theirs.margins == ours.margins and _is_alike_at_any_size(layer, config, ours)):
        is_same = config["padding"] == "same"
        wanted = "same" if is_same else with_zero_padding(theirs.margins, saved.node)
        yield "padding", layer.padding if is_same else ours.margins, wanted


def _is_alike_at_any_size(layer: Conv, config: Config, geometry: Geometry) -> bool:
    """With a stride, the margins of "same" depend on the input, whose size may be unknown."""
    agrees = (layer.padding == "same") == (config["padding"] == "same")
    return agrees or bool(space_of(config)) or max(geometry.stride) == 1


def space_of(config: Config) -> tuple[int, ...]:
    """Return the spatial sizes of a layer's input, if all are known."""
    space = tuple(config.get("input_shape") or ())[1:-1]
    return () if None in space else space


def with_zero_padding(margins: Margins, node: Node | None) -> Margins:
    """Add those of a ``ZeroPadding`` layer just before, which is Keras's way to state them."""
    for source in node.sources if node else ():
        if source.kind.startswith("zeropadding"):
            total = np.add(margins, np.reshape(source.config["padding"], (-1, 2)))
            return tuple(map(tuple, total.tolist()))
    return margins


def _cropped(layer: ConvTranspose) -> Margins:
    """Return how many cells are cut from each end of the full result."""
    settings = layer.weight.shape[:-2], layer.stride, layer.padding, layer.dilation
    margins = Geometry.of_transposed("ConvTranspose", *settings).margins
    outpads = np.broadcast_to(layer.outpad, len(margins)).tolist()
    return tuple((low, high - more) for (low, high), more in zip(margins, outpads, strict=True))


def _cropped_in_keras(config: Config, geometry: Geometry) -> Margins:
    def ends(span: int, step: int, outpad: int | None) -> tuple[int, int]:
        if config["padding"] == "valid":
            return 0, -(max(step - span, 0) if outpad is None else outpad)
        total = span - step if outpad is None else span - span % 2 - outpad
        return max(total // 2, 0), total - max(total // 2, 0)

    outpads = config.get("output_padding") or [None] * len(geometry.size)
    return tuple(map(ends, geometry.spans, geometry.stride, outpads))

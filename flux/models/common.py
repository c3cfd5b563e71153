"""What the families share: their first weights, and the checks of tokens, masks and images."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flux.core.box import create
from flux.core.operands import as_array
from flux.errors import ShapeError
from flux.functional.arguments import checked_lengths
from flux.functional.initialisers import randn32
from flux.ops.checks import Require
from flux.ops.shapes import Iota, counted
from flux.tree.layer import Layer
from flux.tree.leaves import Array, Shape, is_array

_ONES_AND_ZEROS = Require(
    ValueError, "A mask must hold 1 or True for each real token, and 0 or False for padding."
)


def small_normal(*shape: int) -> Array:
    """Draw as the papers on transformers do."""
    return 0.02 * randn32(*shape)


class Tokens:
    """A batch of token ``ids``, of which the ``mask`` marks the real ones, and their ``positions``.

    Only real tokens are counted, so padding on either side changes nothing. The mask also covers
    the ``earlier`` tokens, which a cache holds.
    """

    def __init__(self, model: Layer, ids: Array, mask: Array, context: int, earlier: int = 0):
        name = type(model).__name__
        self.ids = ids = _as_ids(name, ids)
        total = earlier + ids.shape[-1]
        if total > context:
            raise ShapeError(
                f"This {name} has a context of {context} tokens but got {total}. Shorten the text."
            )
        self.positions = create(ids, Iota(ids.shape[-1:])) + earlier  # in a plan, once for all
        self.mask = self.visible = None
        if mask is None:
            return
        mask = checked_mask(name, mask, (*ids.shape[:-1], total), earlier)
        self.mask, self.visible = mask, mask[..., None, None, :]
        before = np.cumsum(mask, axis=-1)[..., earlier:] - 1
        self.positions = np.where(mask[..., earlier:], before, self.positions)


def checked_mask(caller: str, mask: Array, shape: Shape, earlier: int = 0) -> Array:
    mask = as_array(mask)
    if mask.shape != shape:
        cached = f", with the {earlier} tokens in its cache," if earlier else ""
        raise ShapeError(f"{caller} needs a mask of shape {shape}{cached} but got {mask.shape}.")
    if mask.dtype == bool:
        return mask
    _ONES_AND_ZEROS((mask == 0) | (mask == 1))
    return mask != 0


def is_packed(tokens: Any, *others: Any) -> bool:
    """Tell whether ``tokens`` holds all the inputs, as a ``Chain`` passes them on."""
    is_several = isinstance(tokens, tuple) and any(map(is_array, tokens))
    return is_several and all(other is None for other in others)


def mask_from(model: Layer, ids: Array, mask: Array, lengths: Array) -> Array:
    """Return the ``mask``, or one that keeps the first ``lengths`` tokens of each row."""
    if lengths is None:
        return mask
    name = type(model).__name__
    if mask is not None:
        raise TypeError(f"{name} needs a mask or lengths, but got both.")
    ids = _as_ids(name, ids)
    lengths = checked_lengths(name, lengths, ids.shape[:-1], ids.shape[-1])
    return counted(ids, ids.shape[-1]) < lengths[..., None]


def _as_ids(name: str, ids: Array) -> Array:
    if is_packed(ids) or isinstance(ids, Mapping):  # NumPy would stack a tuple
        raise TypeError(
            f"{name} needs one array of tokens but got a {type(ids).__name__}. Pass the tokens and "
            "the mask as two arguments, or to fit and predict as a tuple."
        )
    if isinstance(ids, list | tuple) and len({np.shape(row) for row in ids}) > 1:
        raise ShapeError(
            f"{name} needs rows of one length. Pad them, and pass a mask of the real tokens."
        )
    is_text = isinstance(ids, str) or (isinstance(ids, list) and any(type(x) is str for x in ids))
    if is_text or hasattr(ids, "ids"):
        raise TypeError(f"{name} needs integer tokens, such as tokenizer.encode(text).ids.")
    ids = as_array(ids)
    if not (ids.ndim and ids.shape[-1]):
        raise ShapeError(f"{name} needs tokens of shape (..., time) but got {ids.shape}.")
    return ids


def at_edge(x: Array, mask: Array, last: bool) -> Array:
    """Return the features of each row's first real token, or of its ``last``."""
    if mask is None:
        return x[..., -1 if last else 0, :]
    mask = as_array(mask)[..., -x.shape[-2] :] != 0
    index = x.shape[-2] - 1 - np.argmax(mask[..., ::-1], -1) if last else np.argmax(mask, -1)
    is_edge = np.arange(x.shape[-2]) == index[..., None]
    return np.sum(np.where(is_edge[..., None], x, 0), axis=-2)


def checked_images(model: Layer, x: Array, channels: int, size: tuple[int, ...] = ()) -> Array:
    name, x = type(model).__name__, as_array(x)
    if x.ndim != 4 or x.shape[-1] != channels or size not in ((), x.shape[1:3]):
        hint = " Add the batch axis, with x[None]." if x.ndim == 3 else ""
        if x.ndim == 4 and x.shape[1] == channels != x.shape[-1]:
            hint = " Channels are the last axis, so use np.moveaxis(x, 1, -1)."
        height, width = size or ("height", "width")
        wanted = f"(batch, {height}, {width}, {channels})"
        raise ShapeError(f"{name} needs images of shape {wanted} but got {x.shape}.{hint}")
    if x.dtype.kind in "iu":
        raise TypeError(
            f"{name} needs images of floats, scaled as in its training, but got {x.dtype}. Pass "
            "(x / 255 - mean) / std."
        )
    return x

"""What the families share: their first weights, and the checks of tokens, masks and images."""

import numpy as np

from flux.core.box import create
from flux.core.operands import as_array
from flux.errors import ShapeError
from flux.functional.initialisers import randn32
from flux.ops.checks import Require
from flux.ops.shapes import Iota
from flux.tree.layer import Layer
from flux.tree.leaves import Array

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
        mask, wanted = as_array(mask), (*ids.shape[:-1], total)
        if mask.shape != wanted:
            cached = f", with the {earlier} tokens in its cache," if earlier else ""
            raise ShapeError(f"{name} needs a mask of shape {wanted}{cached} but got {mask.shape}.")
        if mask.dtype != bool:
            _ONES_AND_ZEROS((mask == 0) | (mask == 1))
            mask = mask != 0
        self.mask, self.visible = mask, mask[..., None, None, :]
        counted = np.cumsum(mask, axis=-1)[..., earlier:] - 1
        self.positions = np.where(mask[..., earlier:], counted, self.positions)


def _as_ids(name: str, ids: Array) -> Array:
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

"""Finding each ``Dense`` that reads a flattened image, whose features PyTorch orders otherwise."""

from collections.abc import Iterator
from itertools import pairwise
from types import FunctionType
from typing import Any

import numpy as np

from flux.functional.resampling import flatten
from flux.io.arrays import library_of
from flux.io.keys import Key, Place, places
from flux.layers import norms, pools
from flux.layers.containers import Chain
from flux.layers.convolutional import Conv
from flux.layers.dropout import AlphaDropout, Dropout
from flux.layers.linear import Dense
from flux.system.origins import is_ours
from flux.tree.layer import Layer
from flux.tree.leaves import Tree
from flux.tree.unreachable_layers import names_in
from flux.tree.walking import walk

_DROPOUTS = (Dropout, AlphaDropout)
_CHANNELWISE: tuple[type, ...] = (norms.BatchNorm, norms.InstanceNorm, norms.GroupNorm)
_CHANNELWISE += (pools.MaxPool, pools.MeanPool, pools.AdaptiveMaxPool, pools.AdaptiveMeanPool)
_FLATTENING = {"flatten", "ravel", "reshape"}
_REORDERING = {"moveaxis", "rollaxis", "swapaxes", "transpose", "permute_dims", "T", "mT"}
_REORDERING |= {"einsum", "rearrange", "concatenate", "concat", "hstack"}


def flattened_channels(model: Tree) -> dict[Key, int]:
    """Return the channels that a chain's ``flatten`` hands to each such layer.

    Where other code seems to flatten the image as it is, the channels are not certain: raise.
    """
    found = dict(pair for chain in places(model, _is_chain) for pair in _in_chain(chain))
    weighted = (p for p in places(model, _is_weighted) if _is_weighted(p.content))
    for (_, _, conv), (key, path, dense) in pairwise(weighted):
        if key in found or not _reads_pixels(conv, dense):
            continue
        names: set[str] = set()
        for node in _between(model, conv, dense):
            _add_names(node, names)
        if names & _FLATTENING and not names & _REORDERING:
            raise ValueError(
                f"{dense!r} at {path} reads an image that is flattened with its channels last, but "
                "PyTorch's weights are for channels first. Flatten it with "
                "flux.flatten(np.moveaxis(x, -1, 1))."
            )
    return found


def _in_chain(chain: Place) -> Iterator[tuple[Key, int]]:
    conv, is_flat = None, False
    steps = places(chain.content, lambda node: callable(node) and not _is_chain(node))
    for key, _, step in steps if _is_chain(chain.content) else ():
        if conv and is_flat and _reads_pixels(conv, step):
            yield chain.key + key, conv.channels[1]
        if isinstance(step, Conv):
            conv, is_flat = step, False
        elif step is flatten:
            is_flat = True
        elif not _keeps_order(step, is_flat):
            conv = None


def _is_chain(node: Any) -> bool:
    return isinstance(node, Chain) and type(node).__call__ is Chain.__call__


def _is_weighted(node: Any) -> bool:
    return isinstance(node, Conv | Dense)


def _reads_pixels(conv: Any, dense: Any) -> bool:
    if not (isinstance(conv, Conv) and isinstance(dense, Dense)):
        return False
    channels, features = conv.channels[1], len(dense.weight)
    return 1 < channels < features and features % channels == 0


def _keeps_order(step: Any, is_flat: bool) -> bool:
    if not isinstance(step, Layer):
        return isinstance(step, np.ufunc) or is_ours(step)
    kinds = _DROPOUTS if is_flat else _DROPOUTS + _CHANNELWISE
    return library_of(step) == "flux" and isinstance(step, kinds)


def _between(node: Any, first: Layer, last: Layer) -> Iterator[Any]:
    """Yield every part of ``node``, but for a chain's steps before ``first`` or after ``last``."""
    yield node
    if not _is_chain(node):
        yield from (inner for _, inner, _ in walk(node))
        return
    held = [[id(inner) for _, inner, _ in walk(step)] for step in node]
    start = next((i for i, ids in enumerate(held) if id(first) in ids), 0)
    stop = next((i for i, ids in enumerate(held) if id(last) in ids), len(held))
    for step in tuple(node)[start : stop + 1]:
        yield from _between(step, first, last)


def _add_names(node: Any, names: set[str]) -> None:
    """Add the names in a function or a layer of the user's, and in the functions that it calls."""
    if isinstance(node, Layer):
        for method in (method for kind in type(node).__mro__ for method in vars(kind).values()):
            _add_names(getattr(method, "__func__", method), names)
    elif isinstance(node, FunctionType) and not is_ours(node):
        new = set(names_in(node.__code__)) - names
        names |= new
        for name in new & node.__globals__.keys():
            _add_names(node.__globals__[name], names)
    elif callable(node):
        names.add(getattr(node, "__name__", ""))

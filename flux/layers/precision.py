"""Copies of a model, or of any tree of arrays, in another float dtype."""

from typing import Any

import numpy as np

from flux.dtypes import bfloat16
from flux.layers.norms import BatchNorm, GroupNorm, InstanceNorm
from flux.tree.buffer import Buffer
from flux.tree.flattening import map_owned
from flux.tree.leaves import Array, Tree, is_parameter
from flux.tree.parameters import refuse_overlaps
from flux.tree.unreachable_layers import refuse_hidden_layers
from flux.tree.walking import Owner


def f16(tree: Tree) -> Tree:
    """Return a copy in float16. Batch, instance and group norms stay in float32, for their sums."""
    return converted_to(tree, np.float16)


def bf16(tree: Tree) -> Tree:
    """Return a copy whose weights are stored as ``ml_dtypes.bfloat16``, in half the bytes.

    Its layers still compute in float32, and return that. Norms are treated as in ``f16``.
    """
    return converted_to(tree, bfloat16())


def f32(tree: Tree) -> Tree:
    """Return a copy with every float array in float32, and every complex one in complex64."""
    return converted_to(tree, np.float32)


def f64(tree: Tree) -> Tree:
    """Return a copy with every float array in float64, and every complex one in complex128."""
    return converted_to(tree, np.float64)


def converted_to(tree: Tree, dtype: Any, copy: bool = True) -> Tree:
    refuse_overlaps(tree)
    refuse_hidden_layers(tree)
    copies: dict[int, Any] = {}

    def converted(array: Array, owner: Owner) -> Array:
        if not is_parameter(array):
            return array.copy()
        is_norm = isinstance(owner, BatchNorm | InstanceNorm | GroupNorm)
        least = np.complex64 if array.dtype.kind == "c" else np.float32 if is_norm else dtype
        return array.astype(np.promote_types(dtype, least), copy=copy)

    def replace(leaf: Any, owner: Owner) -> Any:
        if id(leaf) not in copies and isinstance(leaf, Buffer):
            copies[id(leaf)] = leaf.map_arrays(lambda array: converted(array, owner))
        elif id(leaf) not in copies and is_parameter(leaf):
            copies[id(leaf)] = converted(leaf, owner)
        return copies.get(id(leaf), leaf)

    return map_owned(replace, tree)

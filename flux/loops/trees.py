"""The arrays of a loop's trees, each under its path, since a carry must keep its structure."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.operands import NUMBERS, is_cuda_array
from flux.dtypes import is_inexact
from flux.numpy_api.one_hot import OneHotArray
from flux.tree.containers import CONTAINERS, LAYER
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Tree, is_array
from flux.tree.walking import walk


def leaves_of(tree: Tree, root: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    _mapped(found.setdefault, tree, root)
    return found


def with_leaves(tree: Tree, root: str, leaves: dict[str, Any]) -> Tree:
    return _mapped(lambda path, _: leaves[path], tree, root)


def _mapped(f: Callable[[str, Any], Any], node: Tree, path: str) -> Tree:
    """An array met twice, as in ``(zeros, zeros)``, is two, unless it is tied in a layer."""
    container = CONTAINERS[type(node)]
    if container is LAYER:
        new: dict[int, Any] = {}
        for inner, leaf, _ in walk(node, path):
            if is_array(leaf) and id(leaf) not in new:
                new[id(leaf)] = f(inner, leaf)
        return map_leaves(lambda leaf: new.get(id(leaf), leaf), node)
    if container is not None and (children := container.children(node)):
        parts = {
            key: _mapped(f, x, path + container.label(node, key)) for key, x in children.items()
        }
        return container.rebuild(node, parts)
    if isinstance(node, OneHotArray):
        return node.map_arrays(lambda indices: f(f"{path}.indices", indices))
    is_value = (
        type(node) in NUMBERS or isinstance(node, np.integer | np.bool_ | range) or is_inexact(node)
    )
    is_foreign = hasattr(type(node), "__array__") or is_cuda_array(node)
    return f(path, node) if is_value or is_array(node) or is_foreign else node

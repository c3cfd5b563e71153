"""The keys under which a model's contents are stored. Saved files depend on them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from flux.devices.placement import moved
from flux.ops.one_hot import OneHotArray
from flux.ops.primitive import fetched
from flux.tree.buffer import Buffer
from flux.tree.containers import CONTAINERS
from flux.tree.leaves import Array, Tree, device_name, is_array

Key = tuple[str, ...]
"""Attribute names, positions and dict keys, from the root. A chain's ``layers`` is left out."""


class Place(NamedTuple):
    key: Key
    path: str
    """As errors spell it: ``model[0].weight``."""
    content: Any


def places(tree: Tree, stop: Callable[[Any], bool] = lambda node: False) -> Iterator[Place]:
    """Yield every leaf, and every node at which to ``stop``. A tied one comes once for each key."""
    ancestors: set[int] = set()

    def visit(key: Key, path: str, node: Any) -> Iterator[Place]:
        container = CONTAINERS[type(node)]
        if container is None or stop(node):
            yield Place(key, path, node)
            return
        ancestors.add(id(node))
        for name, child in container.children(node).items():
            if id(child) not in ancestors:
                label = container.label(node, name)
                yield from visit((*key, str(name)) if label else key, path + label, child)
        ancestors.remove(id(node))

    return visit((), "model", tree)


def array_places(tree: Tree) -> dict[Key, Place]:
    """Find the arrays and buffers, and each bias that is switched off."""
    found: dict[Key, Place] = {}
    for place in places(tree):
        if isinstance(place.content, Buffer) and not holds_numbers(place.content):
            raise TypeError(f"{place.path} is a Buffer of something other than numbers to store.")
        if not (holds_numbers(place.content) or is_absent_bias(place)):
            continue
        if (other := found.setdefault(place.key, place)) is not place:
            raise ValueError(f"{other.path} and {place.path} would be stored under one name.")
    return found


def holds_numbers(leaf: Any) -> bool:
    leaf = leaf.value if isinstance(leaf, Buffer) else leaf
    return is_array(leaf) and leaf.dtype.kind in "fiubc"


def is_absent_bias(place: Place) -> bool:
    return place.content is None and place.key[-1:] == ("bias",)


def array_in(content: Any) -> Array | None:
    """Return what a place holds, or a one-hot array's indices. Only a device's is copied."""
    content = content.value if isinstance(content, Buffer) else content
    content = content.indices if isinstance(content, OneHotArray) else content
    return None if content is None else np.asarray(fetched(content))


def store_in(content: Any, value: Array) -> None:
    held = content.value if isinstance(content, Buffer) else content
    if isinstance(held, OneHotArray) or isinstance(content, Buffer):
        value = value if device_name(held) == "cpu" else moved(value, held.device)
    if isinstance(held, OneHotArray):
        held._value = value  # its indices are checked wherever they are used
    elif isinstance(content, Buffer):
        content.value = value
    else:
        content[...] = value


def dotted(key: Key) -> str:
    return ".".join(key)

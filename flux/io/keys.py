"""The keys under which a model's contents are stored. Saved files depend on them."""

from array import ArrayType
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from flux.core.box import fetched
from flux.core.foreign import is_scipy_sparse
from flux.devices.placement import moved, moved_sparse
from flux.io.arrays import from_foreign, is_foreign, is_tensor, library_of
from flux.numpy_api.one_hot import OneHotArray
from flux.numpy_api.sparse import MovedSparse
from flux.tree.buffer import Buffer
from flux.tree.containers import CONTAINERS, DICT, LIST, METHOD, RECORD, Container
from flux.tree.leaves import Array, Tree, device_name, is_array
from flux.tree.unbuilt import is_unbuilt, refuse_unbuilt
from flux.tree.walking import walk

Key = tuple[str, ...]
"""Attribute names, positions and dict keys, from the root. A chain's ``layers`` is left out."""


class Place(NamedTuple):
    key: Key
    path: str
    """As errors spell it: ``model[0].weight``."""
    content: Any


_T = TypeVar("_T")
_SETTINGS = {str, bytes, int, float, bool, type(None)}


def _attributes(node: Any) -> dict[str, Any]:
    """Return those of any object, also in slots, but for settings and collections of them."""

    def is_setting(held: Any) -> bool:
        entries = held.values() if isinstance(held, dict) else held
        return set(map(type, entries if type(held) in (list, tuple, dict) else [held])) <= _SETTINGS

    state: Any = object.__getstate__(node)
    parts = filter(None, state if isinstance(state, tuple) else [state])
    return {name: held for part in parts for name, held in part.items() if not is_setting(held)}


_MODULE = RECORD._replace(children=lambda module: module.state_dict(keep_vars=True))
_METHOD = METHOD._replace(children=lambda method: {"__self__": method.__self__})
_OBJECT = RECORD._replace(children=_attributes)


def _container_of(node: Any) -> Container | None:
    """Return how to look inside ``node``. Saving looks further than training does."""
    if holds_array(node):  # one sparse format is a dict
        return None if is_scipy_sparse(node) else CONTAINERS[type(node)]
    if container := _METHOD if isinstance(node, MethodType) else CONTAINERS[type(node)]:
        return container
    if isinstance(node, deque | Mapping):
        return LIST if isinstance(node, deque) else DICT
    if hasattr(type(node), "named_parameters") and hasattr(type(node), "state_dict"):
        return _MODULE
    if isinstance(node, type | ModuleType) or library_of(node) in ("flux", "logging"):
        return None
    return _OBJECT if _attributes(node) else None


def folded(
    tree: Tree,
    at_leaf: Callable[[Place], _T],
    at_branch: Callable[[Any, list[tuple[Any, str, _T]]], _T],
    stop: Callable[[Any], bool] = lambda node: False,
) -> _T:
    """Combine results from the leaves up. A branch gets each child's name, label and result."""
    if stop is not is_unbuilt:
        refuse_unbuilt(tree)
    ancestors: set[int] = set()
    met: set[int] = set()  # objects within objects may be a dense web, so each is entered once

    def visit(key: Key, path: str, node: Any, is_in_object: bool) -> _T:
        container = _container_of(node)
        is_object = container is _OBJECT
        if container is None or stop(node) or (is_object and is_in_object and id(node) in met):
            return at_leaf(Place(key, path, node))
        ancestors.add(id(node))
        met.add(id(node))
        results = []
        for name, child in container.children(node).items():
            if id(child) not in ancestors:
                label = container.label(node, name)
                inner = (*key, str(name)) if label else key
                results.append(
                    (name, label, visit(inner, path + label, child, is_in_object or is_object))
                )
        ancestors.remove(id(node))
        return at_branch(node, results)

    return visit((), "model", tree, False)


def places(tree: Tree, stop: Callable[[Any], bool] = lambda node: False) -> list[Place]:
    """List every leaf, and every node at which to ``stop``. A tied one comes once for each key."""
    return folded(
        tree, lambda leaf: [leaf], lambda _, parts: [p for *_, ps in parts for p in ps], stop
    )


def refuse_sealed_arrays(tree: Tree) -> None:
    """Raise for a compiled object, such as a decision tree, that shows arrays only to pickle."""
    for _, path, leaf in places(tree):
        is_known = holds_array(leaf) or library_of(leaf) in ("flux", "numpy", "builtins")
        state = None
        with suppress(Exception):  # such as an open file's
            state = None if is_known or hasattr(leaf, "__dict__") else leaf.__getstate__()
        if any(is_array(node) for _, node, _ in walk(state)):
            raise TypeError(
                f"{path} is a {type(leaf).__name__} with arrays that flux cannot reach, so nothing "
                "was saved. Keep it outside the model, or in a function that the model calls, and "
                "save it with its own library."
            )


def array_places(tree: Tree) -> dict[Key, Place]:
    """Find the arrays and buffers, and each bias that is switched off."""
    found: dict[Key, Place] = {}
    for place in places(tree):
        if not (holds_array(place.content) or is_absent_bias(place)):
            continue
        if (other := found.setdefault(place.key, place)) is not place:
            raise ValueError(f"{other.path} and {place.path} would be stored under one name.")
    return found


def holds_array(leaf: Any) -> bool:
    is_own = isinstance(leaf, Buffer | MovedSparse) or is_array(leaf)
    return is_own or is_scipy_sparse(leaf) or is_foreign(leaf)


def is_absent_bias(place: Place) -> bool:
    return place.content is None and place.key[-1:] == ("bias",)


def array_in(content: Any) -> Array | None:
    """Return what a place holds, or a one-hot array's indices. Only a device's is copied."""
    content = content.value if isinstance(content, Buffer) else content
    content = content.indices if isinstance(content, OneHotArray) else content
    content = content.host if isinstance(content, MovedSparse) else content
    if content is None or is_scipy_sparse(content) or isinstance(content, np.ma.MaskedArray):
        return content
    return from_foreign(content) if is_foreign(content) else np.asarray(fetched(content))


def array_at(place: Place) -> Array:
    """As ``array_in``, with an error that names the place."""
    try:
        return array_in(place.content)
    except (TypeError, ValueError, RuntimeError) as error:
        if not is_foreign(place.content):
            raise
        raise TypeError(
            f"{place.path} is an array of {library_of(place.content)}'s that NumPy cannot read "
            f"({error}). Make it a NumPy array."
        ) from None


def unmasked(place: Place) -> Array:
    """Return the array at ``place`` for a file, which has nowhere to put a mask."""
    array = array_at(place)
    if isinstance(array, np.ma.MaskedArray) and array.mask.any():
        raise TypeError(f"{place.path} has a mask. Keep its .data and its .mask as two arrays.")
    return array.data if isinstance(array, np.ma.MaskedArray) else array


def is_writable(content: Any) -> bool:
    if isinstance(content, np.ndarray):
        return content.flags.writeable
    return is_tensor(content) or isinstance(content, ArrayType) or not is_foreign(content)


def store_in(content: Any, value: Array) -> None:
    held = content.value if isinstance(content, Buffer) else content
    if isinstance(held, OneHotArray) or isinstance(content, Buffer):
        value = value if device_name(held) == "cpu" else moved(value, held.device)
    if isinstance(held, OneHotArray):
        held.inner = value  # its indices are checked wherever they are used
    elif isinstance(content, Buffer):
        content.value = value
    elif is_scipy_sparse(content):  # whose pattern may change too
        content.__dict__ = vars(type(content)(value))
    elif isinstance(content, MovedSparse):
        content.__dict__ = vars(moved_sparse(type(content.host)(value), content.device))
    elif is_tensor(content):
        content.detach().copy_(content.new_tensor(np.array(value, order="C")))
    else:
        (np.asarray(content) if is_foreign(content) else content)[...] = value


def dotted(key: Key) -> str:
    return ".".join(key)

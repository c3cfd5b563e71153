"""Taking a tree apart into its leaves, and putting copies of it together from other leaves."""

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from operator import is_
from typing import Any

import numpy as np

from flux.fast_paths import fast_path
from flux.tree.containers import CONTAINERS, FLAGS, LAYER, RECORD, Children, Container, LayerBase
from flux.tree.leaves import Scope, StandIn, Tree
from flux.tree.readonly_containers import guarded
from flux.tree.walking import Owner

Entry = tuple[Container, int, tuple[Any, ...], tuple[int, ...]]
"""A container's kind and place, and the keys and places of its children."""

held: ContextVar[list[tuple[Any, Any]] | None] = ContextVar("held", default=None)
"""While ``np.array([a, b])`` is allowed: the boxes that it has taken, each with its node then."""


class Flattened:
    """A tree's ``leaves``, in order, and its ``layout``. A repeated container is entered once.

    Its ``inner`` nodes are the containers and the layers' flags. Each node has a place: a leaf's
    is its position, and an inner one's counts back from the end.
    """

    __slots__ = ("_in_layers", "has_frozen", "inner", "layout", "leaves", "owners", "tree")

    @fast_path
    def __init__(self, tree: Tree) -> None:
        self.tree, self.has_frozen = tree, False
        self.leaves: list[Any] = []
        self.owners: list[Owner] = []
        self.inner: list[Any] = []
        self.layout: list[Entry] = []  # children before their parents
        self._in_layers: list[int] = []  # the places of the lists and dicts that layers hold
        if container := CONTAINERS[type(tree)]:
            self._enter(tree, container, None, {})
            self.inner.reverse()
        else:
            self.leaves, self.owners = [tree], [None]
        if held.get() and any(map(_hides_boxes, self.leaves)):
            raise TypeError("flux's functions cannot see into an array of objects.")

    def _enter(self, node: Any, container: Container, owner: Owner, seen: dict[int, int]) -> int:
        place = seen[id(node)] = ~len(self.inner)
        self.inner.append(node)
        if container is LAYER:
            owner = node
            self.has_frozen |= node._frozen
        elif not isinstance(owner, LayerBase):
            owner = node if container is RECORD else owner
        elif container.refill is not None:
            self._in_layers.append(place)
        children, places = contents(container, node), []
        for key, child in children.items():
            if container is LAYER and key in FLAGS:
                places.append(~len(self.inner))
                self.inner.append(child)
            elif kind := CONTAINERS[type(child)]:
                places.append(seen.get(id(child)) or self._enter(child, kind, owner, seen))
            else:
                places.append(len(self.leaves))
                self.leaves.append(child)
                self.owners.append(owner)
        self.layout.append((container, place, tuple(children), tuple(places)))
        return place

    @fast_path
    def swapped(self, swaps: Mapping[int, Any]) -> list[Any]:
        """Return the leaves, with ``swaps[id(leaf)]`` for each that has one."""
        return [swaps.get(id(leaf), leaf) for leaf in self.leaves]

    def rebuilt(self, leaves: Iterable[Any], scope: Scope | None = None) -> Tree:
        """Return a copy with other ``leaves``. Its layers join ``scope``, if one is given."""
        return self.parts(list(leaves), scope, True)[-1]

    @fast_path
    def parts(self, leaves: list[Any], scope: Scope | None, shares: bool) -> list[Any]:
        """Return all nodes of such a copy, at their places.

        If it ``shares``, a container that is no layer stays the same object unless something in it
        differs, so that a list which a layer appends to is still the user's own.
        """
        old, new = self.leaves + self.inner, leaves + self.inner
        for container, place, _, _ in self.layout:
            if container is LAYER:  # it comes before its children, as one may lead back to it
                new[place] = object.__new__(type(old[place]))
        for container, place, keys, places in self.layout:
            children, differs = {}, not shares and container.refill is not None
            for i, at in enumerate(places):
                children[keys[i]] = new[at]
                differs = differs or new[at] is not old[at]
            if container is LAYER:
                if scope is not None:
                    children["_scope"] = scope
                object.__setattr__(new[place], "__dict__", children)
            elif differs:
                new[place] = self._refilled(container, place, children, scope)
        return new

    def _refilled(
        self, container: Container, place: int, new: Children, scope: Scope | None
    ) -> Any:
        node = container.rebuild(self.inner[place], new)
        return guarded(node, scope) if scope is not None and place in self._in_layers else node

    @fast_path
    def is_intact(self, parts: list[Any]) -> bool:
        """Tell whether a copy with no scope still holds what it was made of."""
        return all(
            are_same(contents(container, parts[place]), children_at(parts, keys, places))
            for container, place, keys, places in self.layout
            if container.refill is not None
        )


def _hides_boxes(leaf: Any) -> bool:
    holds_objects = isinstance(leaf, np.ndarray) and leaf.dtype == object
    return holds_objects and any(isinstance(x, StandIn) for x in leaf.flat)


def contents(container: Container, node: Any) -> Children:
    """Return a container's children, and with a layer's its flags."""
    return node.__dict__.copy() if container is LAYER else container.children(node)


def children_at(nodes: list[Any], keys: Iterable[Any], places: Iterable[int]) -> Children:
    return {key: nodes[at] for key, at in zip(keys, places, strict=True)}


def are_same(now: Children, before: Children) -> bool:
    return list(now) == list(before) and all(map(is_, now.values(), before.values()))


def map_owned(f: Callable[[Any, Owner], Any], tree: Tree, scope: Scope | None = None) -> Tree:
    """Copy ``tree`` with ``f(leaf, owner)`` for each leaf."""
    flat = Flattened(tree)
    return flat.rebuilt(map(f, flat.leaves, flat.owners), scope)


def map_leaves(f: Callable[[Any], Any], tree: Tree) -> Tree:
    if CONTAINERS[type(tree)] is None and not held.get():
        return f(tree)
    flat = Flattened(tree)
    return flat.rebuilt(map(f, flat.leaves))

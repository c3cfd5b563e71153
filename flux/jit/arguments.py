"""The arguments of a compiled call: in as recorded arrays, and back out as the caller's own."""

import functools
from collections.abc import Callable
from operator import is_
from typing import Any

import numpy as np

from flux.compiler.builder import RecordedArray
from flux.compiler.recording import Recording
from flux.core.box import is_differentiated
from flux.core.capture import is_lendable
from flux.fast_paths import fast_path
from flux.indexing.in_place import seen_through
from flux.indexing.views import is_scalar, lineage
from flux.indexing.write_log import settled
from flux.numpy_api.one_hot import OneHotArray
from flux.tree.containers import CONTAINERS, FLAGS, LAYER, RECORD, Children, Container
from flux.tree.flattening import Flattened, are_same, children_at
from flux.tree.leaves import SETTINGS, Array, Tree
from flux.tree.transaction import enlist, has_failed


class Mirror:
    """A copy of a call's ``arguments`` that holds recorded arrays, and the way back from it."""

    is_differentiated = False

    def __init__(self, recording: Recording, arguments: tuple[Tree, ...]) -> None:
        self.recording, self._sources = recording, recording.sources
        self._flat = flat = Flattened(arguments)
        leaves, others = _lent(flat.leaves, recording.lend)
        twins: dict[int, Any] = {}
        for i in others:
            leaves[i] = twins.setdefault(id(leaves[i]), self._reflected(leaves[i]))
        self._others = others
        self._copies = flat.parts(leaves, None, True)
        self.arguments = self._copies[-1]
        self._met: list[Any] = []  # kept alive, so that their ids stay their own

    @functools.cached_property
    def _restored(self) -> dict[int, Any]:
        """What each copy stands for, by its id, and then each other node that has been met."""
        leaves, copies = self._flat.leaves, self._copies
        containers = zip(map(id, copies[len(leaves) :]), self._flat.inner, strict=True)
        return dict(containers) | {id(copies[i]): leaves[i] for i in self._others}

    def _reflected(self, leaf: Any) -> Any:
        enlist(leaf)
        self.is_differentiated |= is_differentiated(leaf)
        if isinstance(leaf, OneHotArray) and is_lendable(leaf.indices):
            return leaf.map_arrays(self.recording.borrow)
        return self.recording.lend(leaf)

    def carry_changes_back(self) -> None:
        """Repeat on the caller's lists, dicts and layers whatever was done to their copies."""
        if self._flat.is_intact(self._copies):
            return
        nodes = self._flat.leaves + self._flat.inner
        for container, place, keys, places in self._flat.layout:
            before = children_at(nodes, keys, places)
            self._carry_back(container, nodes[place], self._copies[place], before)

    def _carry_back(self, container: Container, original: Any, twin: Any, before: Children) -> None:
        now = {key: self.restore(child) for key, child in container.children(twin).items()}
        before = {key: x for key, x in before.items() if container is not LAYER or key not in FLAGS}
        for key in [
            key for key, child in now.items() if has_failed(child) and twin is not original
        ]:
            if key in before:  # eager code would have raised before it stored this
                now[key] = before[key]
            else:
                del now[key]
        if container.refill is not None and not are_same(now, before):
            container.refill(original, now)
        if container is LAYER:  # its mode and its frozen mark
            vars(original).update({key: vars(twin)[key] for key in FLAGS & vars(twin).keys()})

    def restore(self, node: Tree, in_model: bool = False) -> Tree:
        """Return ``node`` with plain arrays, and with the caller's own objects for their copies."""
        if type(node) is RecordedArray and node.trace_ is self.recording:
            value = node.inner
            if self._sources.get(id(value)) is node and id(node) not in self._restored:
                return value
            if value is not None and node.links is None and id(value) not in self._sources:
                return value if in_model or value.shape else value[()]  # such as a loss
        restored = self._restored
        if (key := id(node)) not in restored:
            self._met.append(node)
            restored[key] = node  # ends a cycle
            container = CONTAINERS[type(node)]
            if container is None:
                restored[key] = self._plain(node, in_model)
            else:
                restored[key] = self._refilled(container, node, in_model)
        return restored[key]

    def _refilled(self, container: Container, node: Tree, in_model: bool) -> Tree:
        if type(node) is tuple:
            items = tuple([self.restore(child, in_model) for child in node])
            return node if all(map(is_, items, node)) else items
        in_model = in_model or container is LAYER or container is RECORD
        before = container.children(node)
        now = {key: self.restore(child, in_model) for key, child in before.items()}
        if are_same(now, before):
            return node
        return (container.refill or container.rebuild)(node, now)

    def _plain(self, leaf: Any, in_model: bool) -> Any:
        if isinstance(leaf, OneHotArray) and isinstance(leaf.indices, RecordedArray):
            return leaf.map_arrays(lambda indices: self.restore(indices, in_model=True))
        is_ours = isinstance(settled(leaf), RecordedArray) and leaf.trace_ is self.recording
        if not is_ours or leaf.inner is None:
            return leaf
        if leaf.links and (found := lineage(leaf))[1] and not has_failed(found[0]):
            # It shares its owner's memory after the call, as it did inside.
            return seen_through(self.restore(found[0], in_model=True), found[1])
        # NumPy's arithmetic gives scalars, but a 0-d parameter must stay an array.
        return leaf.inner[()] if is_scalar(leaf) and not in_model else leaf.inner


@fast_path
def _lent(leaves: list[Any], lend: Callable[[Array], Array]) -> tuple[list[Any], list[int]]:
    """Lend NumPy's arrays. Also list the positions of the leaves that need a closer look."""
    kinds = list(map(type, leaves))
    others = [i for i, kind in enumerate(kinds) if kind is not np.ndarray and kind not in SETTINGS]
    return [lend(leaf) if type(leaf) is np.ndarray else leaf for leaf in leaves], others

"""Finding a model's parameters, and mapping over its arrays, with ties kept."""

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import combinations
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from flux.dtypes import kind_of
from flux.fast_paths import fast_path
from flux.tree.buffer import Buffer, Facts
from flux.tree.flattening import Flattened
from flux.tree.leaves import (
    ARRAY_TYPES,
    SETTINGS,
    Array,
    OnDevice,
    Tree,
    is_array,
    is_parameter,
)
from flux.tree.unbuilt import Unbuilt, refuse_unbuilt
from flux.tree.walking import blank_prefixes, walk


class Parameters:
    """The distinct float ``arrays`` of a ``model``, in order, each ``trained`` or ``frozen``."""

    def __init__(self, model: Tree) -> None:
        self.model, self.flat = model, Flattened(model)
        found, self.others, self.stateful = _sorted_leaves(self.flat.leaves)
        if self.stateful and Unbuilt in map(type, self.stateful):
            refuse_unbuilt(model)
        self.arrays = self.trained = [*found.values()]
        self.positions: Sequence[int] = range(len(found))
        """Of the trained among all."""
        self.frozen: list[Array] = []
        if self.flat.has_frozen:
            self._part_the_frozen(found)

    def _part_the_frozen(self, found: dict[int, Array]) -> None:
        is_frozen: dict[int, bool] = {}
        for leaf, owner in zip(self.flat.leaves, self.flat.owners, strict=True):
            here = getattr(owner, "_frozen", False)
            if id(leaf) in found and is_frozen.setdefault(id(leaf), here) != here:
                places = " and ".join(path for path, node, _ in walk(self.model) if node is leaf)
                raise ValueError(
                    f"{places} are one tied array, but only some of its layers are frozen. "
                    "Freeze or thaw all of them."
                )
        self.positions = [i for i, key in enumerate(found) if not is_frozen[key]]
        self.trained = [self.arrays[i] for i in self.positions]
        self.frozen = [array for key, array in found.items() if is_frozen[key]]

    def path(self, array: Array) -> str | None:
        return path_to(array, self.model)


@fast_path
def _sorted_leaves(leaves: list[Any]) -> tuple[dict[int, Array], list[int], list[Any]]:
    """Return the parameters by id, the positions of the others, and those that may hold a state."""
    found, others, stateful = {}, [], []
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, ARRAY_TYPES) and kind_of(leaf.dtype) in "fc":
            found[id(leaf)] = leaf
        else:
            others.append(i)
            if type(leaf) not in SETTINGS:  # such as a buffer, or a random generator
                stateful.append(leaf)
    return found, others, stateful


def params(model: Tree) -> list[Array]:
    """List the trainable arrays of ``model``, a tied one once, depth first in attribute order."""
    return Parameters(model).trained


def path_to(part: Any, model: Tree) -> str | None:
    return next((path for path, node, _ in walk(model) if node is part), None)


def fmap(f: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Copy ``tree`` with ``f`` applied to each of its arrays, those in buffers included.

    A tied array is mapped once and stays tied. With ``others`` of the same structure, ``f``
    also receives their entries, and an array whose entry is ``None`` is left as it is. So
    ``fmap(lambda p, g: p - 0.1 * g, model, grads)`` is a step of gradient descent.
    """
    refuse_overlaps(tree)
    flat = Flattened(tree)
    partners = [counterparts(flat, other) for other in others]
    mapped: dict[int, Any] = {}

    def replace(leaf: Any) -> Any:
        if not (is_array(leaf) or isinstance(leaf, Buffer)):
            return leaf
        if isinstance(leaf, Facts):
            return mapped.setdefault(id(leaf), leaf.map_arrays(f))
        extras = [partner[id(leaf)] for partner in partners]
        if any(extra is None for extra in extras):
            return leaf
        if id(leaf) not in mapped:
            result = f(*(a.value if isinstance(a, Buffer) else a for a in (leaf, *extras)))
            # Arithmetic turns a 0-d array into a scalar, which would pass for a setting.
            if (is_array(result) or isinstance(result, np.generic)) and not result.shape:
                result = result if type(result) is np.ndarray else np.copy(result)
            mapped[id(leaf)] = Buffer(result) if isinstance(leaf, Buffer) else result
        return mapped[id(leaf)]

    return flat.rebuilt(map(replace, flat.leaves))


def counterparts(flat: Flattened, other: Tree) -> dict[int, Any]:
    """Map the id of each array and buffer in a tree to what ``other`` holds in its place."""
    theirs = Flattened(other)
    found: dict[int, Any] = {}
    if theirs.layout == flat.layout:
        for i, leaf in enumerate(flat.leaves):
            if found.setdefault(id(leaf), theirs.leaves[i]) is not theirs.leaves[i]:
                break  # its ties differ
        else:
            return found
    entries, found = {path: node for path, node, _ in walk(other)}, {}
    blanks = blank_prefixes(entries)
    for path, leaf, _ in walk(flat.tree):
        if not (is_array(leaf) or isinstance(leaf, Buffer)):
            continue
        if path not in entries and not path.startswith(blanks):
            raise ValueError(f"The trees differ in structure: the second has nothing at {path}.")
        entry, earlier = entries.get(path), found.get(id(leaf))
        if earlier is None:
            found[id(leaf)] = entry
        elif entry is not None and entry is not earlier:
            raise ValueError(
                f"{path_to(leaf, flat.tree)} and {path} are one tied array, but the second tree "
                "has two. Use flux.fmap to change gradients: it keeps ties."
            )
    return found


@fast_path
def refuse_overlaps(model: Tree, arrays: list[Array] | None = None) -> None:
    """Raise if two parameters are views of the same memory: a copy would silently untie them."""
    if arrays is None:
        arrays = list(_float_arrays(model).values())
    if not [
        x
        for x in arrays
        if (x.base is not None if isinstance(x, np.ndarray) else isinstance(x, OnDevice))
    ]:
        return
    _refuse_overlaps_on_devices(model, arrays)
    plain = [array for array in arrays if isinstance(array, np.ndarray)]
    reaching: list[Array] = []
    for array in sorted(plain, key=byte_bounds):
        reaching = [a for a in reaching if byte_bounds(a)[1] > byte_bounds(array)[0]]
        for earlier in reaching:
            if np.shares_memory(earlier, array):
                raise _overlap(model, earlier, array)
        reaching.append(array)


def _refuse_overlaps_on_devices(model: Tree, arrays: list[Array]) -> None:
    families: dict[object, list[OnDevice]] = {}
    for array in arrays:
        if isinstance(array, OnDevice):
            families.setdefault(array.owner(), []).append(array)
    for family in families.values():
        for earlier, array in combinations(family, 2):
            if earlier.shares_memory(array):
                raise _overlap(model, earlier, array)


def _overlap(model: Tree, earlier: Array, array: Array) -> ValueError:
    return ValueError(
        f"{path_to(earlier, model)} and {path_to(array, model)} are views of the same "
        "memory. To tie them, keep the same array in both places and transpose or "
        "slice it in __call__. To train them apart, .copy() one."
    )


class OverlapWatch:
    """``refuse_overlaps`` for a model that is met one layer at a time, as by ``deepcopy``."""

    def __init__(self) -> None:
        self._parts: list[Tree] = []
        self._arrays: dict[int, Array] = {}

    def add(self, part: Tree) -> None:
        arrays = _float_arrays(part)
        if not arrays.keys() <= self._arrays.keys():
            self._parts.append(part)
            self._arrays |= arrays
            refuse_overlaps(self._parts, list(self._arrays.values()))


class _State(dict[str, Any]):
    """A layer's state. A pickler keeps it until it is done, and with it the watch of all layers."""

    watch: OverlapWatch

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


_pickling: ContextVar[Callable[[], OverlapWatch | None]] = ContextVar(
    "pickling", default=lambda: None
)


def watched_state(layer: Tree, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return a state to pickle, unless that would untie ``layer`` from one pickled with it."""
    state = _State(attributes)
    state.watch = _pickling.get()() or OverlapWatch()
    _pickling.set(lambda: None)  # a traceback would keep a watch that has failed
    state.watch.add(layer)
    _pickling.set(weakref.ref(state.watch))
    return state


def _float_arrays(model: Tree) -> dict[int, Array]:
    return {id(leaf): leaf for leaf in Flattened(model).leaves if is_parameter(leaf)}

"""A model's arrays as plain data, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flux.io import torch_layout
from flux.io.matching import Loading, Stored
from flux.io.places import (
    Place,
    array_in,
    array_places,
    dotted,
    holds_numbers,
    is_absent_bias,
    places,
)
from flux.tree.containers import CONTAINERS
from flux.tree.leaves import Tree


def state(model: Tree, layout: str = "flux") -> Any:
    """Return the parameters and buffers of ``model`` as nested dicts and lists.

    The arrays are the model's own, so ``copy.deepcopy`` the result to keep it while training.
    Those of a model on a GPU are copies on the host. With ``layout="torch"`` the result is instead
    flat, with copies in the names and layouts of PyTorch's ``state_dict``.
    """
    if is_torch(layout):
        entries = named(model, layout).items()
        return {name: np.array(array_in(place.content), order="C") for name, place in entries}
    return _plain(model, set())


def loadmodel(model: Tree, source: Any, strict: bool = True, layout: str | None = None) -> Tree:
    """Copy arrays from ``source`` into ``model``, and return ``model``.

    ``source`` is what ``state`` returned, another model, or a dict with dotted names. With
    ``layout="torch"`` it is PyTorch's ``state_dict``. Anything that does not match raises before
    the model is changed; ``strict=False`` loads what matches, and warns of the rest.
    """
    if layout is None and any(_library_of(p.content) == "torch" for p in places(source)):
        raise ValueError("These are PyTorch's tensors. Load them with layout='torch', or 'flux'.")
    stored = {
        dotted(place.key): Stored.of(_as_numpy(place.content))
        for place in places(source)
        if holds_numbers(place.content) or is_absent_bias(place) or _is_foreign(place.content)
    }
    loading = Loading("The source", strict)
    stage_named(loading, model, stored, layout or "flux")
    loading.commit()
    return model


def is_torch(layout: str | None) -> bool:
    if layout not in ("flux", "torch", None):
        raise ValueError(f"layout must be 'flux' or 'torch' but is {layout!r}.")
    return layout == "torch"


def named(model: Tree, layout: str) -> dict[str, Place]:
    """Return the model's arrays by dotted name."""
    if is_torch(layout):
        return torch_layout.exported(model)
    found: dict[str, Place] = {}
    for key, place in array_places(model).items():
        if (other := found.setdefault(dotted(key), place)) is not place:
            raise ValueError(f"{other.path} and {place.path} have the same dotted name.")
    return found


def stage_named(loading: Loading, model: Tree, stored: Mapping[str, Stored], layout: str) -> None:
    wanted = named(model, layout)
    if is_torch(layout):
        wanted = {n: place for n, place in wanted.items() if not n.endswith(torch_layout.COUNTER)}
        stored = {n: entry for n, entry in stored.items() if not n.endswith(torch_layout.COUNTER)}
    readers = loading.match(wanted, stored)
    loading.settle(readers)
    if not is_torch(layout):
        return loading.write_all(wanted, readers)
    for place, value in torch_layout.absorbed(model, {n: read() for n, read in readers.items()}):
        loading.write(place, value)
    return None


def _plain(node: Any, ancestors: set[int]) -> Any:
    """Return the arrays under ``node``, or ``None`` if there are none."""
    container = CONTAINERS[type(node)]
    if container is None or id(node) in ancestors:
        return array_in(node) if holds_numbers(node) else None
    entries: dict[Any, Any] = {}
    for name, child in container.children(node).items():
        entry = _plain(child, ancestors | {id(node)})
        is_switched_off = name == "bias" and child is None
        if not container.label(node, name):  # a chain's layers stand for the chain
            entries |= dict(enumerate(entry)) if isinstance(entry, list) else entry or {}
        elif entry is not None or is_switched_off or isinstance(node, list | tuple):
            entries[name] = entry
    if all(entry is None for entry in entries.values()) and "bias" not in entries:
        return None
    is_sequence = list(entries) == list(range(len(entries))) and not isinstance(node, dict)
    return list(entries.values()) if is_sequence else entries


def _is_foreign(leaf: Any) -> bool:
    """Tell whether ``leaf`` is another library's array, such as a tensor or an HDF5 data set."""
    return hasattr(leaf, "__array__") and _library_of(leaf) not in ("numpy", "flux")


def _library_of(leaf: Any) -> str:
    return type(leaf).__module__.partition(".")[0]


def _as_numpy(leaf: Any) -> Any:
    if not _is_foreign(leaf):
        return array_in(leaf)
    if hasattr(leaf, "detach"):  # a tensor, perhaps on a GPU or of a dtype that NumPy lacks
        leaf = leaf.detach().cpu()
        leaf = leaf.float() if str(leaf.dtype).endswith("bfloat16") else leaf
    return np.asarray(leaf)

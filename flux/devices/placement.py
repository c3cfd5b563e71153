"""``gpu`` and ``cpu``: copies of arrays and models on a device. The CPU is the only one so far."""

import copy
import functools
import os
from typing import Any

import numpy as np

from flux.notices import notify
from flux.tree.hidden import refuse_hidden_layers
from flux.tree.leaves import StandIn, Tree
from flux.tree.parameters import refuse_overlaps
from flux.tree.walking import map_leaves


def gpu(tree: Tree, device: str | None = None) -> Tree:
    """Return a copy of ``tree`` on ``device``, with dtypes and ties kept.

    It takes arrays, one-hot arrays, models, optimiser state and loaders. With no ``device`` it
    uses ``$FLUX_DEVICE``, else the best GPU present, else the CPU, with one line that says why.
    """
    name = device or os.environ.get("FLUX_DEVICE") or _best_device()
    if name != "cpu":
        source = "" if device else " (from FLUX_DEVICE)"
        raise ValueError(
            f"The device {name!r}{source} is not available: this version of flux runs on the "
            "CPU only. Use 'cpu', or name no device."
        )
    return cpu(tree)


def cpu(tree: Tree) -> Tree:
    """Return a copy of ``tree`` in the host's memory, with dtypes and ties kept."""
    refuse_overlaps(tree)
    refuse_hidden_layers(tree)
    moved: dict[int, tuple[Any, Any]] = {}  # each original stays alive, so that its id is its own

    def move(leaf: Any) -> Any:
        if id(leaf) not in moved:
            if hasattr(leaf, "_map_arrays"):
                moved[id(leaf)] = leaf, leaf._map_arrays(move)
            elif isinstance(leaf, np.ndarray | StandIn):
                moved[id(leaf)] = leaf, copy.deepcopy(leaf)
            else:
                return leaf
        return moved[id(leaf)][1]

    return map_leaves(move, tree)


def device_of(tree: Tree) -> str:
    """Return the name of the device that holds an array or a model."""
    return "cpu"


@functools.cache
def _best_device() -> str:
    notify("using the CPU, as this version has no GPU back end.")
    return "cpu"

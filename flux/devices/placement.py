"""``gpu`` and ``cpu``: copies of arrays and models on a device."""

import copy
from typing import Any

import numpy as np

from flux.backends.backend import opened
from flux.core.box import Box, concrete, is_differentiated
from flux.core.foreign import is_sparse
from flux.core.operands import as_array, is_cuda_array
from flux.dtypes import kind_of
from flux.errors import DeviceError
from flux.indexing.views import is_scalar, writable
from flux.numpy_api.one_hot import OneHotArray
from flux.numpy_api.sparse import MovedSparse
from flux.tracker.classic import is_param, param
from flux.tracker.custom_gradient import custom_gradient
from flux.tree.buffer import Buffer, Facts
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Array, OnDevice, Tree, device_name, is_array
from flux.tree.parameters import refuse_overlaps
from flux.tree.unreachable_layers import refuse_hidden_layers
from flux.tree.walking import walk


def gpu(tree: Tree, device: str | None = None) -> Tree:
    """Return a copy of ``tree`` on ``device``, with dtypes and ties kept.

    It takes arrays, one-hot arrays, sparse matrices, models, optimiser state and loaders. A
    device is ``"cuda"``, ``"cuda:1"``, ``"opencl"``, ``"mlx"`` or ``"cpu"``. With none it
    uses ``$FLUX_DEVICE``, else the best GPU present that has the arrays' dtypes, else the CPU, with
    one line that says why. Under ``mpiexec``, ``"cuda"`` is this rank's own GPU.
    """
    from flux.devices.choosing import chosen_device  # not with flux, which must load quickly

    return _moved_tree(tree, chosen_device(device, tree))


def cpu(tree: Tree) -> Tree:
    """Return a copy of ``tree`` in the host's memory, with dtypes and ties kept."""
    return _moved_tree(tree, "cpu")


def device_of(tree: Tree) -> str:
    """Return the name of the device that holds an array, a model, a loader or an optimiser."""
    paths: dict[str, str] = {}
    for path, leaf, _ in walk(tree):
        for name in _devices_of(leaf):
            paths.setdefault(name, path)
    if len(paths) > 1:
        found = " and ".join(f"{path} is on {name}" for name, path in paths.items())
        raise DeviceError(
            f"There is no one device: {found}. Move it all with flux.gpu or flux.cpu."
        )
    return next(iter(paths), "cpu")


def _devices_of(leaf: Any) -> list[str]:
    if isinstance(leaf, Buffer):
        return [] if isinstance(leaf, Facts) else _devices_of(leaf.value)
    if isinstance(leaf, np.ndarray | Box) or is_cuda_array(leaf):
        return [device_name(as_array(leaf) if is_cuda_array(leaf) else leaf)]
    return leaf.held_on() if hasattr(type(leaf), "held_on") else []  # a loader, or an optimiser


def _moved_tree(tree: Tree, name: str) -> Tree:
    refuse_overlaps(tree)
    refuse_hidden_layers(tree)
    copies: dict[int, tuple[Any, Any]] = {}  # each original stays alive, so that its id is its own

    def move(leaf: Any) -> Any:
        if id(leaf) not in copies:
            if hasattr(type(leaf), "bound_for"):  # a loader moves batch by batch
                copies[id(leaf)] = leaf, leaf.bound_for(name, delivered)
            elif is_sparse(leaf):
                copies[id(leaf)] = leaf, moved_sparse(leaf, name)
            elif hasattr(leaf, "map_arrays"):
                copies[id(leaf)] = leaf, leaf.map_arrays(move)
            elif isinstance(leaf, np.ndarray | Box) or is_cuda_array(leaf):
                copies[id(leaf)] = leaf, moved(leaf, name)
            else:
                return leaf
        return copies[id(leaf)][1]

    return map_leaves(move, tree)


def moved(x: Array, name: str) -> Array:
    """Return a copy of one array on the device of this name."""
    x = as_array(x) if is_cuda_array(x) else x
    if is_param(x):
        twin = param(moved(x.inner, name))
        twin.grad = None if x.grad is None else moved(x.grad, name)
        return twin
    if device_name(x) == name or kind_of(x.dtype) not in "fiubc":  # text stays on the host
        return copy.deepcopy(x)
    if is_differentiated(x):
        return _transferred(x, name, device_name(x))
    plain = concrete(x)
    host = plain.fetched() if isinstance(plain, OnDevice) else as_array(plain)
    if name == "cpu":
        return host[()] if isinstance(x, Box) and is_scalar(x) else host
    from flux.devices.choosing import trace_of

    return trace_of(name).upload(host)


def moved_sparse(matrix: Any, name: str) -> Any:
    """Return a copy of a SciPy matrix, or of one that was moved, on the device of this name."""
    host = (matrix.host if isinstance(matrix, MovedSparse) else matrix).copy()
    return host if name == "cpu" else MovedSparse(host, lambda x: moved(x, name))


@custom_gradient
def _transferred(x: Array, name: str, home: str) -> tuple[Array, Any]:
    return moved(x, name), lambda g: (moved(g, home), None, None)


def delivered(tree: Tree, name: str) -> Tree:
    """Return a batch or a result on the device of this name, copying only what is elsewhere."""

    def deliver(leaf: Any) -> Any:
        if isinstance(leaf, OneHotArray) and leaf.device != name:
            return leaf.map_arrays(deliver)
        if is_sparse(leaf) and device_name(leaf) != name:
            return moved_sparse(leaf, name)
        return moved(leaf, name) if is_array(leaf) and leaf.device != name else leaf

    return map_leaves(deliver, tree) if opened else tree


def adopt_cuda_array(foreign: Any) -> Array:
    """Return a CuPy array, or another library's on CUDA, as a view of ours."""
    from flux.devices.choosing import trace_of

    place = getattr(foreign, "device", None)
    trace = trace_of(f"cuda:{getattr(place, 'id', None) or getattr(place, 'index', None) or 0}")
    array = trace.array(trace.device.adopt(foreign))
    array.node.is_exported = True
    return writable(array)

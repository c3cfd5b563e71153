"""The inputs and outputs of a file: their names, and which of their axes are free."""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from flux.core.box import fetched
from flux.core.foreign import is_sparse
from flux.core.frames import Table, frame_rows, is_frame
from flux.core.operands import as_array
from flux.data.columns import columns_of, matched
from flux.dtypes import kind_of
from flux.errors import ExportError
from flux.layers.padded import Padded
from flux.numpy_api.one_hot import OneHotArray
from flux.numpy_api.sparse import SparseArray, as_sparse
from flux.tree.containers import CONTAINERS, LAYER
from flux.tree.leaves import Array, Tree, describe, is_array

BATCH = "batch"


class Axis(NamedTuple):
    input: int
    axis: int


class Free(NamedTuple):
    """Axes of the inputs that have one length, which is not fixed."""

    name: str
    axes: tuple[Axis, ...]
    is_tentative: bool = False
    """Whether they were only guessed to belong together, from their lengths in the example."""
    may_be_fixed: bool = False
    """Whether ``dynamic=`` may not have meant them, as with the features of a second input."""
    shortest: int | None = None
    """The length from which on one file can follow the model, if it cannot from 1."""
    longest: int | None = None
    """The length up to which the model could be checked, if its cost cut that short."""


class Inputs:
    """The arrays in an example call. Its other arguments are settings, and stay as they are."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(args) == 1 and isinstance(args[0], Padded):
            args, kwargs = (args[0].x,), {"lengths": args[0].lengths, **kwargs}
        args = matched(args, columns_of(model))
        self._positional = [*zip(_names_for(model, len(args)), args, strict=True)]
        self._named = kwargs
        self.names: list[str] = []
        self.arrays: list[Array] = []
        self._entries: dict[Axis, str] = {}
        """The axes that count the entries of sparse matrices, with a name for each matrix."""
        self._mapped(self._note)
        if not self.arrays:
            raise TypeError(
                "export_onnx needs an example of the model's inputs, as in "
                "export_onnx('model.onnx', model, x[:2])."
            )

    def call(self, model: Any, arrays: Iterable[Array]) -> Tree:
        """Call ``model`` with ``arrays`` in the places of the example's."""
        given = iter(arrays)
        args, kwargs = self._mapped(lambda *_: next(given))
        return model(*args, **kwargs)

    def _mapped(self, f: Callable[..., Array]) -> tuple[list[Any], dict[str, Any]]:
        args = [_map_arrays(f, x, name) for name, x in self._positional]
        return args, {name: _map_arrays(f, x, name) for name, x in self._named.items()}

    def _note(self, name: str, leaf: Any, entries: str = "") -> Array:
        if entries:
            self._entries[Axis(len(self.arrays), 0)] = entries
        self.names.append(unused(name, self.names))
        self.arrays.append(_as_input(name, leaf))
        return leaf

    def length_of(self, axis: Axis) -> int:
        return self.arrays[axis.input].shape[axis.axis]  # type: ignore[no-any-return]

    def describe(self, free: Free) -> str:
        return " and ".join(f"axis {axis} of {self.names[i]!r}" for i, axis in free.axes)

    def free_axes(self, dynamic: Any) -> list[Free]:
        """Return the batch and the axes in ``dynamic``, gathered by name."""
        by_input = isinstance(dynamic, Mapping) and any(isinstance(key, str) for key in dynamic)
        names: dict[Axis, str | None] = {}
        certain: set[str | None] = set(self._entries.values())
        firsts = [Axis(i, 0) for i, x in enumerate(self.arrays) if x.ndim]
        if firsts := [axis for axis in firsts if axis not in self._entries]:
            length = self.length_of(firsts[0])
            names = {axis: BATCH for axis in firsts if self.length_of(axis) == length}
        names |= self._entries
        for key, given in dynamic.items() if by_input else [(None, dynamic)]:
            for axis, name in _named_axes(given):
                names |= dict.fromkeys(self._axes_at(key, axis), name)
                certain |= {name} if by_input and isinstance(given, Mapping) else set()
        groups: dict[tuple[str, int], list[Axis]] = {}
        for place, name in names.items():
            if name is not None:
                groups.setdefault((name, self.length_of(place)), []).append(place)
        found: list[Free] = []
        for (name, _), axes in groups.items():
            is_repeat = any(free.name == name for free in found)
            if is_repeat and name in certain and name != BATCH:
                raise ValueError(f"The axes that dynamic= calls {name!r} have unequal lengths.")
            found.append(Free(name, tuple(axes), name not in certain, is_repeat and not by_input))
        return found

    def _axes_at(self, key: str | None, axis: int) -> list[Axis]:
        if key is not None and key not in self.names:
            raise ValueError(f"dynamic= names the input {key!r}, but the inputs are {self.names}.")
        chosen = [(i, x) for i, x in enumerate(self.arrays) if key in (None, self.names[i])]
        axes = [Axis(i, axis % x.ndim) for i, x in chosen if -x.ndim <= axis < x.ndim]
        if not axes:
            shapes = ", ".join(f"{self.names[i]!r} has shape {x.shape}" for i, x in chosen)
            raise ValueError(f"dynamic= asks for axis {axis}, but {shapes}.")
        return axes


def named_outputs(result: Tree, taken: list[str]) -> dict[str, Array]:
    outputs: dict[str, Array] = {}

    def note(name: str, x: Any) -> None:
        name = unused(f"{name}_output" if name in taken else name, [*taken, *outputs])
        outputs[name] = x

    _map_arrays(note, result, "output", is_output=True)
    if not outputs:
        raise ExportError(f"The model must return arrays, but it returned {describe(result)}.")
    return outputs


def unused(name: str, taken: Iterable[str]) -> str:
    taken, found, count = set(taken), name, 1
    while found in taken:
        found = f"{name}_{(count := count + 1)}"
    return found


def _map_arrays(
    f: Any, node: Tree, name: str, is_output: bool = False, is_top: bool = True
) -> Tree:
    """Replace each array with ``f(its name, it)``. The outermost keys are names by themselves."""
    if isinstance(node, OneHotArray) and not is_output:
        return node.map_arrays(lambda indices: f(name, indices))
    if is_sparse(node) and not is_output:
        matrix, parts = as_sparse(node), ("values", "rows", "columns")
        given = {
            part: f(f"{name}_{part}", getattr(matrix, part), f"{name}_entries") for part in parts
        }
        return SparseArray(**given, extent=matrix.extent)
    if is_frame(node) and node.ndim == 2 and isinstance(frame_rows(node), Table):
        node = {str(column): cells for column, cells in node.items()}  # their types differ
    if is_array(node) or hasattr(type(node), "__array__"):
        return f(name, node)
    if isinstance(node, Number) if is_output else _is_plain_list(node):
        return f(name, node)
    container = CONTAINERS[type(node)]
    if container is None or container is LAYER:
        return node
    children = container.children(node)
    keys = getattr(node, "_fields", children)
    for (place, child), key in zip([*children.items()], [*keys], strict=True):
        own = key if is_top and isinstance(key, str) and key else f"{name}_{key}"
        children = children | {place: _map_arrays(f, child, own, is_output, is_top=False)}
    return node if is_output else container.rebuild(node, children)


def _as_input(name: str, leaf: Any) -> Array:
    """Return real numbers on the host, or text as objects."""
    cells = frame_rows(leaf) if is_frame(leaf) else leaf
    if isinstance(cells, list | np.ndarray) and np.asarray(cells).dtype.kind in "OSUT":
        cells = np.asarray(cells, object)
        if any(isinstance(cell, str | bytes) for cell in cells.flat) or is_frame(leaf):
            return cells
    array = np.asarray(fetched(as_array(cells)))
    if kind_of(array.dtype) not in "biuf":
        raise ExportError(f"A file takes real numbers or text, but {name!r} holds {array.dtype}.")
    return array


def _is_plain_list(x: Any) -> bool:
    return type(x) is list and bool(x) and all(np.isscalar(n) or _is_plain_list(n) for n in x)


def _names_for(model: Any, count: int) -> list[str]:
    """Name positional arguments after the model's own parameters."""
    try:
        parameters = list(inspect.signature(model).parameters.values())
    except ValueError:  # a function in C may have none
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = range(len(names), count)
    return [*names[:count], *(f"x_{i}" if count > 1 else "x" for i in rest)]


def _named_axes(axes: Any) -> list[tuple[int, str | None]]:
    """Read an axis, several, or a dict of names. The name ``None`` fixes an axis."""
    try:
        if isinstance(axes, Mapping):
            pairs = [(operator.index(axis), name) for axis, name in axes.items()]
        else:
            listed = [] if axes is None else axes if isinstance(axes, Iterable) else [axes]
            pairs = [(a, f"axis_{a}" if a else BATCH) for a in map(operator.index, listed)]
        if axes is not True and all(
            name is None or (name and type(name) is str) for _, name in pairs
        ):
            return pairs
    except TypeError:
        pass
    raise TypeError(
        "dynamic= takes axes, as in 1, (1, 2) or {1: 'time'}, or those for each input, as in "
        f"{{'x': 1}}, but got {axes!r}."
    )

"""The user's state, which may be any tree, as the one real array that a method steps."""

import math
from typing import Any

import numpy as np

from flux.core.box import Box
from flux.core.operands import as_array, unlabelled
from flux.core.primitive import DType
from flux.dtypes import is_half, kind_of
from flux.errors import ShapeError
from flux.loops.trees import leaves_of, with_leaves
from flux.ops.elementwise import cast
from flux.ops.shapes import broadcast, reshape
from flux.solvers.equations import as_entries_of
from flux.tree.leaves import Array, Tree, briefly, is_array


class Packing:
    """A single real array stays as it is. Any other state becomes a vector."""

    def __init__(self, y0: Tree, widest: DType) -> None:
        """Integers become the ``widest`` floats."""
        self.tree = as_one_array(y0) if isinstance(y0, list) and _are_numbers(y0) else y0
        leaves = {path: as_one_array(x) for path, x in leaves_of(self.tree, "y").items()}
        if not any(x.size for x in leaves.values()) or any(
            kind_of(x.dtype) not in "biufc" for x in leaves.values()
        ):
            raise TypeError(f"y0 must be numbers, or a tree of arrays, but is {briefly(y0)}.")
        self.leaves = {path: cast(x, _working(x.dtype, widest)) for path, x in leaves.items()}
        self.dtype = np.finfo(np.result_type(*(x.dtype for x in self.leaves.values()))).dtype
        self.is_plain = [x.dtype.kind for x in self.leaves.values()] == ["f"]
        self.first = self._joined(self.leaves)

    def tree_of(self, packed: Array) -> Tree:
        """Unpack a state, or a stack of them."""
        if self.is_plain:
            return with_leaves(self.tree, "y", dict.fromkeys(self.leaves, packed))
        leaves, start = {}, 0
        for path, like in self.leaves.items():
            size = math.prod(like.shape)
            x, start = packed[..., start : start + size], start + size
            if like.dtype.kind == "c":
                x, start = x + 1j * packed[..., start : start + size], start + size
            leaves[path] = reshape(cast(x, like.dtype), (*packed.shape[:-1], *like.shape))
        return with_leaves(self.tree, "y", leaves)

    def slope(self, returned: Tree) -> Array:
        """Pack what ``f`` has returned."""
        returned = as_entries_of(self.tree, returned)
        if [*self.leaves] == ["y"] and isinstance(returned, list | tuple):
            returned = as_one_array(returned)
        found = {path: as_one_array(x) for path, x in leaves_of(returned, "y").items()}
        if found.keys() != self.leaves.keys():
            raise TypeError(
                f"The f of odeint must return the slope of each array in the state, which has "
                f"{', '.join(self.leaves)}, but returned {', '.join(found) or briefly(returned)}."
            )
        for path, like in self.leaves.items():
            x = found[path]
            if x.shape and x.shape != like.shape:
                raise ShapeError(
                    f"The f of odeint must return a slope of the state's shape, but {path} has "
                    f"{like.shape} and its slope {x.shape}. It is called as f(t, y, *args)."
                )
            if not x.shape and math.prod(like.shape) > 1 and isinstance(x, Box):
                raise ShapeError(
                    f"The f of odeint returned one number for {path}, whose shape is {like.shape}. "
                    "It is called as f(t, y, *args), with the time first."
                )
            if x.dtype.kind == "c" != like.dtype.kind:
                raise TypeError(
                    f"The slope of {path} is complex, but it starts real. Pass y0 as complex."
                )
            found[path] = broadcast(cast(x, like.dtype), like.shape)
        return self._joined(found)

    def tolerance(self, atol: Any) -> Array:
        """Pack a number for each entry of the state."""
        given = {"y": atol} if [*self.leaves] == ["y"] else leaves_of(atol, "y")
        try:
            each = {k: np.broadcast_to(given[k], x.shape) for k, x in self.leaves.items()}
        except (KeyError, ValueError):
            raise ShapeError("atol must be one number, or have the shape of y0.") from None
        return self._joined(
            {k: x * (1 + 1j) if self.leaves[k].dtype.kind == "c" else x for k, x in each.items()}
        )

    def _joined(self, leaves: dict[str, Array]) -> Array:
        if self.is_plain:
            return cast(next(iter(leaves.values())), self.dtype)
        parts = []
        for x in (reshape(leaves[path], (like.size,)) for path, like in self.leaves.items()):
            parts += [x.real, x.imag] if x.dtype.kind == "c" else [x]
        return np.concatenate([cast(x, self.dtype) for x in parts])


def as_one_array(x: Any) -> Array:
    """As ``np.asarray``, for lists that hold tracked arrays too."""
    if isinstance(x, list | tuple) and any(isinstance(a, Box) for a in leaves_of(x, "").values()):
        return np.stack([as_one_array(a) if isinstance(a, list | tuple) else a for a in x])
    return x if isinstance(x, Box) else as_array(unlabelled(x))


def _are_numbers(items: list[Any]) -> bool:
    return all(np.isscalar(x) or (is_array(x) and not x.shape) for x in items)


def _working(dtype: DType, widest: DType) -> DType:
    if is_half(dtype):  # whose rounding is far above any tolerance
        return np.dtype(np.float32)
    return dtype if dtype.kind in "fc" and dtype != np.float64 else widest

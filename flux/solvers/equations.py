"""A system of equations as a solver sees it: a recorded function of one real vector."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from flux.core.box import Box, create
from flux.core.operands import as_array
from flux.core.primitive import Operands
from flux.dtypes import kind_of, wide_dtype
from flux.errors import ShapeError
from flux.loops.body import Body
from flux.loops.tracing import BodyTrace
from flux.loops.trees import leaves_of, with_leaves
from flux.loops.while_loop import called_for_all_laps
from flux.numpy_api.objects import objects_allowed, stacked
from flux.ops.elementwise import cast, stop_gradient
from flux.ops.shapes import Iota, reshape
from flux.tree.leaves import Array, Tree

Map = Callable[[Array], Array]
"""From one vector to another of the same length and dtype."""


class Unknowns:
    """Lays a tree of arrays end to end. A complex array takes the room of two real ones."""

    def __init__(self, tree: Tree, name: str, result: str) -> None:
        """``name`` and ``result`` say what the tree, and the user's function of it, are called."""
        if type(tree) is list and tree and all(isinstance(x, int | float | complex) for x in tree):
            tree = np.array(tree)
        self._tree, self._name, self._result = tree, name, result
        arrays = {path: as_array(x) for path, x in leaves_of(tree, name).items()}
        if not any(x.size for x in arrays.values()):
            raise TypeError(f"{name} must be a number, an array or a tree of them, with entries.")
        self._shapes = {path: x.shape for path, x in arrays.items()}
        self._dtypes = {path: _inexact(x.dtype) for path, x in arrays.items()}
        self._dtype = np.finfo(np.result_type(*self._dtypes.values())).dtype
        self.start = self._joined(arrays)

    def vector(self, tree: Tree) -> Array:
        """Join what the user's function returned, which must be shaped like the unknowns."""
        tree = as_entries_of(self._tree, tree)
        found = {path: as_array(x) for path, x in leaves_of(tree, self._name).items()}
        if [*self._shapes] == [self._name] and isinstance(tree, list | tuple) and found:
            found = {self._name: np.stack([*found.values()])}  # one for each equation, as in SciPy
        if (shapes := {path: x.shape for path, x in found.items()}) != self._shapes:
            raise ShapeError(
                f"{self._result} must be shaped like {self._name}, that is {self._shapes}, but is "
                f"shaped {shapes}."
            )
        if any(x.dtype.kind == "c" != self._dtypes[path].kind for path, x in found.items()):
            raise TypeError(f"{self._result} is complex, so pass a complex {self._name}.")
        return self._joined(found)

    def _joined(self, arrays: dict[str, Array]) -> Array:
        parts = []
        for path, dtype in self._dtypes.items():
            x = reshape(arrays[path], (arrays[path].size,))
            parts += [np.real(x), np.imag(x)] if dtype.kind == "c" else [x]
        return np.concatenate([cast(x, self._dtype) for x in parts])

    def tree(self, vector: Array) -> Tree:
        sizes = (
            math.prod(self._shapes[p]) * (1 + (d.kind == "c")) for p, d in self._dtypes.items()
        )
        edges, arrays = [0, *accumulate(sizes)], {}
        for (path, dtype), start, stop in zip(self._dtypes.items(), edges, edges[1:], strict=False):
            x, half = vector[start:stop], (stop - start) // 2
            x = x[:half] + 1j * x[half:] if dtype.kind == "c" else x
            arrays[path] = x.astype(dtype).reshape(self._shapes[path])
            arrays[path] = arrays[path] if self._shapes[path] else arrays[path][()]
        return with_leaves(self._tree, self._name, arrays)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the one real array, or else of the vector."""
        is_one = [*self._shapes] == [self._name] and self._dtypes[self._name].kind == "f"
        return self._shapes[self._name] if is_one else (self.start.size,)


def as_entries_of(given: Tree, returned: Tree) -> Tree:
    """A vector may answer a tuple of numbers, as in SciPy."""
    is_vector = isinstance(given, list | tuple) and getattr(returned, "shape", ()) == (len(given),)
    return [*returned] if is_vector else returned


def _inexact(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return wide_dtype(dtype) if kind_of(dtype) in "fc" else np.dtype(np.float64)


def called(f: Callable[..., Tree], *args: Tree) -> Tree:
    """Call the user's equations, which may build their arrays with ``np.array([a, b])``."""
    with objects_allowed():
        result = called_for_all_laps(f, *args)
    return with_leaves(result, "", {path: stacked(x) for path, x in leaves_of(result, "").items()})


def recorded(f: Map, like: Array) -> tuple[Body, list[Array]]:
    """Call ``f`` once. Return what it did, and the arrays from outside that it used."""
    with BodyTrace() as trace:
        body, (_, *constants) = trace.finish([f(trace.carry(like))])
    return body, constants


def replayed(body: Body, constants: Operands) -> Map:
    return lambda x: body.replay([x, *constants], x)[0]


def held_still(arrays: Operands) -> list[Array]:
    """A search is not differentiated."""
    return [stop_gradient(x) if isinstance(x, Box) and x.dtype.kind != "b" else x for x in arrays]


def peak(x: Array) -> Array:
    return np.max(np.abs(x))


def length(x: Array) -> Array:
    """The Euclidean norm, with no overflow on the way."""
    scale = np.maximum(peak(x), np.finfo(x.dtype).tiny)
    return scale * np.sqrt(np.sum(np.square(x / scale)))


def epsilon(x: Array) -> float:
    return float(np.finfo(x.dtype).eps)


def signs_like(x: Array) -> Array:
    """Return a direction that is special to no problem, and the same on every call."""
    return np.random.default_rng(0).choice(np.array([-1, 1], x.dtype), x.shape)


def scattered(like: Array, phase: int = 0) -> Array:
    """Return numbers between -1 and 1, which are the same on every call."""
    places = cast(create(like, Iota(like.shape)), np.result_type(like.dtype, np.float32))
    return cast(np.sin(places * 2.4 + (1 + phase)), like.dtype)

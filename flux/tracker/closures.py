"""What a user's function can reach besides its arguments."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

from flux.dtypes import kind_of
from flux.system.origins import is_ours
from flux.tree.containers import CONTAINERS, METHOD
from flux.tree.flattening import map_leaves
from flux.tree.layer import Layer
from flux.tree.leaves import Array, is_array
from flux.tree.unreachable_layers import names_in
from flux.tree.walking import walk

_INERT = NoneType, str, int, slice, type, ModuleType, BuiltinFunctionType
_INERT_IN_NUMPY = np.integer, np.bool_, np.dtype, np.ufunc


class Memory:
    """The cells of ``f`` and of the functions that it holds, and what else it can read."""

    def __init__(self, f: Any) -> None:
        self.f = f
        self.cells: list[Any] = []
        self.held: list[Any] = []  # leaves that ``replaced`` can reach
        self.fixed: list[Any] = []  # and those that it cannot: defaults and globals
        self.names: set[str] = set()  # of the globals and attributes that its code mentions
        self._seen: set[int] = set()
        self._read(f, self.held)

    def holds_more_than(self, replaceable: set[int], constant: set[int]) -> bool:
        """Tell whether it may hold floats, beside the objects with these ids."""
        rest = [leaf for leaf in self.held if id(leaf) not in replaceable] + self.fixed
        return any(id(leaf) not in constant for leaf in rest)

    @contextmanager
    def replaced(self, swaps: dict[int, Array]) -> Iterator[Any]:
        """Give ``f``, for the length of a block, other arrays for the objects with these ids."""

        def swap(leaf: Any) -> Any:
            return swaps.get(id(leaf), leaf)

        with ExitStack() as undo:
            for cell in self.cells:
                old = cell.cell_contents
                if any(id(node) in swaps for _, node, _ in walk(old)):
                    undo.callback(setattr, cell, "cell_contents", old)
                    cell.cell_contents = map_leaves(swap, old)
            yield map_leaves(swap, self.f)

    def _read(self, tree: Any, leaves: list[Any]) -> None:
        pending, entered = [tree], {}
        while pending:
            container = CONTAINERS[type(node := pending.pop())]
            if type(node) is FunctionType:
                self._read_function(node)
            elif container in (None, METHOD) and not _is_inert(node):
                leaves.append(node)
            if container is not None and id(node) not in entered:
                entered[id(node)] = node
                pending += reversed(container.children(node).values())
                pending += [type(node).__call__] if isinstance(node, Layer) else ()

    def _read_function(self, f: FunctionType) -> None:
        if id(f) in self._seen:
            return
        self._seen.add(id(f))
        for cell in f.__closure__ or ():
            with suppress(ValueError):  # a variable that was never assigned
                self._read(cell.cell_contents, self.held)
                self.cells.append(cell)
        if f.__defaults__ or f.__kwdefaults__:
            self._read((f.__defaults__, f.__kwdefaults__), self.fixed)
        if not is_ours(f):
            self.names |= (names := set(names_in(f.__code__)))
            for found in map(f.__globals__.get, sorted(names)):
                is_foreign = type(found) is FunctionType and found.__globals__ is not f.__globals__
                if not (found is None or is_foreign):
                    self._read(found, self.fixed)  # but not on into other libraries


def _is_inert(leaf: Any) -> bool:
    if is_array(leaf):
        return kind_of(leaf.dtype) not in "fcO"
    return isinstance(leaf, _INERT + _INERT_IN_NUMPY)

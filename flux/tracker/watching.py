"""The arguments of a gradient: a copy of each that is tracked, and its tree of gradients."""

from numbers import Number
from typing import Any

import numpy as np

from flux.core.box import is_traced
from flux.core.capture import Loan
from flux.core.effects import recording
from flux.core.operands import as_array, is_cuda_array, unlabelled
from flux.dtypes import is_inexact, kind_of
from flux.fast_paths import fast_path
from flux.indexing.views import is_scalar, writable
from flux.tracker.tape import BaseTape
from flux.tree.buffer import Buffer
from flux.tree.layer import Layer
from flux.tree.leaves import Array, Tree
from flux.tree.parameters import Parameters
from flux.tree.transaction import enlist
from flux.tree.unreachable_layers import hidden_layer, is_inert, refuse_hidden_layers
from flux.tree.walking import Owner


class Watched:
    """One argument of a gradient, and its copy with tracked arrays for parameters and numbers.

    With no ``loan`` its arrays are copied, for a backward pass that may come much later.
    """

    def __init__(self, tape: BaseTape, tree: Tree, loan: Loan | None, numbers: bool = True) -> None:
        self.parameters = parameters = Parameters(tree)
        flat, trained = parameters.flat, parameters.trained
        for leaf in parameters.stateful:
            enlist(leaf)  # a layer may draw from a generator of its own
        values = list(map(_copied, trained)) if loan is None else loan.borrow_all(trained)
        self.boxes, self._tape = tape.watch_all(values), tape
        self.sources, swaps = [], {}
        for i, array in enumerate(trained):
            box = swaps[id(array)] = self.boxes[i]
            self.sources.append(box.node)
            if not (array.shape or (is_traced(array) and is_scalar(array))):
                writable(box)
        if loan is not None and parameters.frozen:
            swaps |= {id(array): loan.lend(array) for array in parameters.frozen}
        leaves = flat.swapped(swaps)
        self._numbers: list[int] = []
        self._blanks: list[int] = []
        if numbers:
            self._watch_numbers(tape, leaves)
        self.copy = flat.rebuilt(leaves, tape)

    @fast_path
    def _watch_numbers(self, tape: BaseTape, leaves: list[Any]) -> None:
        """Sort out the leaves that are not parameters: variables, and what has no gradient."""
        flat = self.parameters.flat
        for i in self.parameters.others:
            leaf, owner = leaves[i], flat.owners[i]
            if owner is not None and is_inert(leaf):
                continue
            if _is_variable(leaf, owner):
                value = as_array(leaf).copy() if is_cuda_array(leaf) else np.asarray(leaf + 0.0)[()]
                leaves[i] = tape.watch_all([value])[0]
                self.boxes.append(leaves[i])
                self.sources.append(leaves[i].node)
                self._numbers.append(i)
            elif hidden_layer(leaf, owner) is not None:
                refuse_hidden_layers(flat.tree)
            elif owner is None or _is_numeric(leaf):
                self._blanks.append(i)

    def refuse_writes(self) -> None:
        """Raise if a parameter was assigned into, since that changed only its tracked copy."""
        if not self._tape.are_sources(self.boxes, self.sources):
            raise TypeError(
                "A parameter was assigned into inside a gradient, where it is a copy, so the "
                "change would be lost. Keep state in a flux.Buffer and assign to its .value, or "
                "write into a .copy()."
            )

    @fast_path
    def gradient(self, grads: list[Array]) -> Tree:
        """Return the tree as it was, with one of ``grads`` in the place of each source."""
        parameters, swaps, count = self.parameters, {}, len(self.parameters.trained)
        for i, x in enumerate(parameters.trained):
            swaps[id(x)] = grads[i] if x.shape or is_scalar(self.boxes[i]) else writable(grads[i])
        for array in parameters.frozen:
            swaps[id(array)] = None
        leaves = parameters.flat.swapped(swaps)
        for i in self._blanks:
            leaves[i] = None
        for k, i in enumerate(self._numbers, count):
            leaves[i] = grads[k] if is_cuda_array(leaves[i]) else grads[k][()]
        nodes = parameters.flat.parts(leaves, None, False)
        if (stage := recording.get()) is not None:  # so that ``update`` need walk neither tree
            stage.gradients[id(nodes[-1])] = parameters, grads[:count], nodes
        return nodes[-1]


def _copied(array: Array) -> Array:
    return array if is_traced(array) else as_array(unlabelled(array)).copy(order="K")


def _is_variable(leaf: Any, owner: Owner) -> bool:
    """Tell whether to differentiate a number, or a float array of another library's on CUDA.

    A layer's numbers, and a dataclass's ints, are settings.
    """
    if is_inexact(leaf):
        return not isinstance(owner, Layer)
    if owner is not None:
        return False
    return type(leaf) is int or (is_cuda_array(leaf) and kind_of(as_array(leaf).dtype) in "fc")


def _is_numeric(leaf: Any) -> bool:
    """Tell whether ``leaf`` could be taken for a gradient, if it were left in a gradient's tree."""
    is_number = isinstance(leaf, Number | Buffer) and not isinstance(leaf, bool)
    return is_number or hasattr(type(leaf), "dtype") or hasattr(type(leaf), "__array__")

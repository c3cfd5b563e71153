"""The parts of a batch, and its rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from flux.core.capture import Loan
from flux.core.foreign import is_sparse
from flux.numpy_api.one_hot import OneHotArray
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Tree, is_array
from flux.tree.walking import walk


def unpacked(batch: Any) -> tuple[Any, ...]:
    return tuple(batch) if isinstance(batch, (tuple, list)) else (batch,)


def lent(loan: Loan, batch: Tree) -> Tree:
    def lend(leaf: Any) -> Any:  # not recursive, as that cycle would keep the batch alive
        return leaf.map_arrays(loan.lend) if isinstance(leaf, OneHotArray) else loan.lend(leaf)

    return [loan.lend(x) if type(x) is np.ndarray else map_leaves(lend, x) for x in batch]


def count_examples(batch: Any) -> int:
    if type(batch) is tuple and batch and type(first := batch[0]) is np.ndarray and first.ndim:
        return len(first) or 1  # which spares every step a walk
    return next((max(np.shape(x)[0], 1) for _, x, _ in walk(batch) if has_rows(x)), 1)


def has_rows(x: Any) -> bool:
    return (is_array(x) or hasattr(x, "__array__") or is_sparse(x)) and np.ndim(x) > 0


class Output(NamedTuple):
    """One of a model's outputs, by its name among those of a dict of losses, or else all."""

    name: Any = None
    names: tuple[Any, ...] = ()

    def key(self, figure: str) -> str:
        """Return the name of one of its figures in a history."""
        return f"{self.name}_{figure}" if self.names else figure

    def of(self, prediction: Tree, target: Tree, weights: Tree = None) -> tuple[Tree, Tree, Tree]:
        """Pick its own. Weights may be those of every output, or be missing from a dict."""
        if not self.names:
            return prediction, target, weights
        if isinstance(weights, Mapping):
            self.require_known("the weights", weights)
            weights = weights.get(self.name)
        elif isinstance(weights, tuple):
            weights = self._part("the weights are", weights)
        return self._part("the model returned", prediction), self._part("y is", target), weights

    def require_known(self, what: str, named: Mapping[Any, Any]) -> None:
        if unknown := [name for name in named if name not in self.names]:
            raise ValueError(
                f"There is no loss for {unknown[0]!r}, which is among {what}. The losses are for "
                f"{list(self.names)}."
            )

    def _part(self, subject: str, parts: Tree) -> Tree:
        parts = parts._asdict() if hasattr(parts, "_asdict") else parts
        if isinstance(parts, Mapping):
            if self.name in parts:
                return parts[self.name]
            found = f"a dict of {list(parts)}"
        elif isinstance(parts, tuple | list):
            if len(parts) == len(self.names):
                return parts[self.names.index(self.name)]
            found = f"{len(parts)} parts"
        else:
            found = "one array"
        raise ValueError(
            f"The losses are for {list(self.names)}, but {subject} {found}. That must be a dict "
            "with those names, or a tuple in their order."
        )

"""The figures that training reports."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from flux.ops.primitive import fetched
from flux.training.plotting import plot_curves
from flux.tree.leaves import Tree, is_array
from flux.tree.walking import walk


class History(dict[str, list[float]]):
    """For ``"loss"``, ``"val_loss"`` and the loss's own entries: each epoch's mean by example."""

    opt: Any = None
    """The optimiser's state, to go on from."""

    def plot(self) -> Any:
        """Draw each entry by epoch, beside its validation curve, and return the matplotlib figure.

        Call ``.savefig(path)`` on that, or ``matplotlib.pyplot.show()``.
        """
        return plot_curves(self)


class Unscored(NamedTuple):
    """Returned beside a loss, to have its entries computed after the step, on plain arrays."""

    prediction: Tree
    score: Callable[[Tree, Any], Mapping[str, Any]]
    """Takes the prediction and the batch."""


class Means:
    """Running means of what a loss returns, weighted by the size of each batch."""

    def __init__(self, sums: Mapping[str, tuple[float, int]] | None = None) -> None:
        self.sums = dict(sums or {})
        """Each entry's total and its number of examples. Checkpoints hold this as JSON."""

    def add(self, result: Any, batch: Any) -> float:
        """Count one batch's result, and return its loss."""
        figures, weight = _figures(result, batch), _size(batch)
        for name, figure in figures.items():
            total, count = self.sums.get(name, (0.0, 0))
            self.sums[name] = total + figure * weight, count + weight
        return figures["loss"]

    def merge(self, sums: Mapping[str, tuple[float, int]]) -> None:
        """Count what another has counted."""
        for name, (their_total, their_count) in sums.items():
            total, count = self.sums.get(name, (0.0, 0))
            self.sums[name] = total + their_total, count + their_count

    @classmethod
    def joined(cls, parts: Iterable[Mapping[str, tuple[float, int]]]) -> "Means":
        means = cls()
        for sums in parts:
            means.merge(sums)
        return means

    def values(self, prefix: str = "") -> dict[str, float]:
        return {prefix + name: total / count for name, (total, count) in self.sums.items()}


def _figures(result: Any, batch: Any) -> dict[str, float]:
    loss, *extras = result if isinstance(result, tuple) else (result,)
    figures = {"loss": np.asarray(fetched(loss)).item()}
    for extra in extras:
        if isinstance(extra, Unscored):
            extra = extra.score(extra.prediction, batch)
        for name, figure in extra.items() if isinstance(extra, Mapping) else ():
            if name == "loss":
                raise ValueError("The loss's own entries cannot include 'loss'. Rename that one.")
            figures[name] = _number(name, figure)
    return figures


def _number(name: str, figure: Any) -> float:
    try:
        figure = fetched(figure)
        return float(np.mean(figure) if np.ndim(figure) else figure)
    except (TypeError, ValueError):
        raise TypeError(
            f"train averages the entries that the loss returns, but {name!r} is a "
            f"{type(figure).__name__}. Return a number or an array, or call flux.train_step."
        ) from None


def _size(batch: Any) -> int:
    arrays = (x for _, x, _ in walk(batch) if is_array(x) or hasattr(x, "__array__"))
    return next((max(len(x), 1) for x in arrays if np.ndim(x)), 1)

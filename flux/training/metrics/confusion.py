"""The table of which classes are taken for which."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from flux.errors import ShapeError
from flux.training.metrics.examples import Examples, decisions, numbered
from flux.tree.leaves import Array

_MOST_COUNTS_SHOWN, _MOST_NAMES_SHOWN = 25, 60


class ConfusionMatrix(np.ndarray[Any, Any]):
    """An array with a row for each true class, and a column for each predicted one."""

    classes: list[Any] | None = None
    """Their names."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Keep the names through arithmetic, but not in totals."""
        if array.shape != self.shape:
            return np.asarray(array)[()]
        result = np.asarray(array).view(ConfusionMatrix)
        result.classes = self.classes
        return result

    def plot(self, classes: Iterable[Any] | None = None) -> Any:
        """Draw it with the names of the ``classes``, and return the matplotlib figure."""
        try:
            from matplotlib import pyplot
        except ImportError:
            raise ImportError("plot needs a package: pip install matplotlib") from None

        counts, size = np.asarray(self), len(self)
        names = list((self.classes or range(size)) if classes is None else classes)
        if counts.shape != (len(names),) * 2:
            raise ShapeError(f"plot got {len(names)} names for a matrix of shape {counts.shape}.")
        side = min(3 + 0.4 * size, 14)
        figure, axes = pyplot.subplots(figsize=(side + 1, side), layout="constrained")
        figure.colorbar(axes.imshow(counts, cmap="Blues", vmin=0), shrink=0.8)
        axes.set(xlabel="predicted", ylabel="true")
        if size <= _MOST_NAMES_SHOWN:
            labels = list(map(str, names))
            slant = {"rotation": 45, "ha": "right"} if max(map(len, labels)) > 3 else {}
            axes.set_xticks(range(size), labels, parse_math=False, rotation_mode="anchor", **slant)
            axes.set_yticks(range(size), labels, parse_math=False)
        for (row, column), count in np.ndenumerate(counts) if size <= _MOST_COUNTS_SHOWN else ():
            text = f"{count:.0f}" if count % 1 == 0 or count >= 100 else f"{count:.3g}"
            colour = "white" if count > counts.max() / 2 else "black"
            axes.text(column, row, text, ha="center", va="center", color=colour, size="small")
        return figure


def confusion_matrix(
    prediction: Array,
    target: Array,
    classes: Iterable[Any] | int | None = None,
    *,
    threshold: float | None = None,
    weights: Array = None,
    ignore_index: int | None = None,
) -> ConfusionMatrix:
    """Count the examples of each true class, in rows, by their predicted class, in columns.

    The arguments are read as in ``accuracy``. ``classes`` is their names or their number. The
    result is an array whose ``.plot()`` returns a matplotlib figure.
    """
    name = "confusion_matrix"
    found, size = decisions(name, prediction, target, weights, ignore_index, threshold)
    names = None
    if classes is not None:
        names = list(range(classes) if isinstance(classes, int | np.integer) else classes)
    if size is None and found.truth.dtype.kind in "OSU":
        names = names or np.union1d(found.outputs, found.truth).tolist()
        found = Examples(
            _positions(found.outputs, names), _positions(found.truth, names), found.weights
        )
    if names is not None and size not in (None, len(names)):
        raise ShapeError(f"{name} got {len(names)} classes for a prediction that has {size}.")
    (p, y, w), size = numbered(name, found, size if names is None else len(names))
    counts = np.bincount((y * size + p).ravel(), w.ravel(), size * size).reshape(size, size)
    matrix = (counts.astype(np.int64) if weights is None else counts).view(ConfusionMatrix)
    matrix.classes = names
    return matrix


def _positions(labels: Array, names: list[Any]) -> Array:
    if labels.dtype.kind not in "OSU":
        return labels
    places = {name: i for i, name in enumerate(names)}
    if unknown := set(labels.tolist()) - places.keys():
        raise ValueError(f"confusion_matrix got the label {unknown.pop()!r}, which is no class.")
    return np.array([places[label] for label in labels.tolist()], np.int64)

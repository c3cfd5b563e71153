"""Precision, recall, F1 and top-k accuracy, in memory that grows with the classes alone."""

from abc import abstractmethod
from typing import Any

import numpy as np

from flux.errors import ShapeError, require_count
from flux.functional.arguments import number
from flux.habits import knows_habits
from flux.training.metrics.examples import as_labels, decisions, examples, numbered
from flux.training.metrics.tallies import Tallied, Tally, ratio
from flux.tree.leaves import Array


def checked_average(name: str, average: Any, *allowed: str) -> str | None:
    if average is not None and average not in allowed:
        raise ValueError(f"{name} needs None or one of {allowed} for average but got {average!r}.")
    return average  # type: ignore[no-any-return]


def averaged(figures: Array, supports: Array, average: str | None) -> float:
    shares = supports if average == "weighted" and supports.any() else np.ones_like(figures)
    return float(ratio(np.sum(figures * shares), np.sum(shares)))


class _OfHits(Tallied):
    """A ratio of each class's hits to its predictions, to its examples, or to both."""

    @knows_habits
    def __init__(
        self,
        average: str | None = "auto",
        *,
        threshold: float | None = None,
        ignore_index: int | None = None,
    ) -> None:
        allowed = "auto", "binary", "macro", "micro", "weighted"
        self.average = checked_average(self.name, average, *allowed)
        self.threshold = None if threshold is None else number(self.name, "threshold", threshold)
        super().__init__(ignore_index)

    @abstractmethod
    def _of(self, hits: Array, predicted: Array, actual: Array) -> Array: ...

    def tally(self, prediction: Array, target: Array, weights: Array) -> Tally:
        settings = self.ignore_index, self.threshold
        found, classes = decisions(self.name, prediction, target, weights, *settings)
        p, y, w = found
        if y.ndim == 2:
            return {"outputs": np.stack([np.sum(w * yes, 0) for yes in (p & y, p, y)])}
        (p, y, w), classes = numbered(self.name, found, classes)
        counted = (y, w * (p == y)), (p, w), (y, w)
        return {"classes": np.stack([np.bincount(*pair, classes) for pair in counted], dtype=float)}

    def figure(self, tally: Tally) -> Any:
        ((kind, counts),) = tally.items()
        is_binary = kind == "classes" and counts.shape[1] == 2
        if self.average == "binary" and not is_binary:
            raise ValueError(
                f"{self.name} has average='binary' but got {counts.shape[1]} {kind}. Pass 'macro', "
                "'micro' or 'weighted'."
            )
        if self.average is None:
            return self._of(*counts)
        if self.average == "micro":
            return float(self._of(*counts.sum(1)))
        if is_binary and self.average in ("auto", "binary"):
            return float(self._of(*counts[:, 1]))
        counts = counts[:, counts.any(0)] if kind == "classes" else counts
        return averaged(self._of(*counts), counts[2], self.average)


class Precision(_OfHits):
    """The share of the predictions of a class that are right.

    ``average`` is ``"binary"`` for class 1 alone, ``"macro"``, ``"micro"`` or ``"weighted"`` as in
    scikit-learn, or ``None`` for an array by class. By default it is binary for two classes, and
    else macro. Predictions, targets and ``threshold`` are read as in ``accuracy``.
    """

    def _of(self, hits: Array, predicted: Array, actual: Array) -> Array:
        return ratio(hits, predicted)


class Recall(_OfHits):
    """The share of the examples of a class that are found. The options are as in ``Precision``."""

    def _of(self, hits: Array, predicted: Array, actual: Array) -> Array:
        return ratio(hits, actual)


class F1(_OfHits):
    """The harmonic mean of precision and recall. The options are as in ``Precision``."""

    def _of(self, hits: Array, predicted: Array, actual: Array) -> Array:
        return ratio(2 * hits, predicted + actual)


class TopK(Tallied):
    """The share of examples whose class is among the ``k`` with the highest scores.

    Of classes with equal scores the later ranks higher, as in scikit-learn.
    """

    def __init__(self, k: int = 5, *, ignore_index: int | None = None) -> None:
        self.k = require_count("k", k)
        super().__init__(ignore_index)

    def tally(self, prediction: Array, target: Array, weights: Array) -> Tally:
        scores, y, w = examples(self.name, prediction, target, weights, self.ignore_index)
        if scores.ndim != 2:
            raise ShapeError(
                f"TopK needs a score for each class, but got a prediction of shape "
                f"{np.shape(prediction)}. For labels or a single output, use flux.accuracy."
            )
        y = as_labels(self.name, y, scores.shape[1])[:, None]
        own, is_later = np.take_along_axis(scores, y, 1), np.arange(scores.shape[1]) > y
        ahead = np.sum(np.where(is_later, scores >= own, scores > own), 1)
        return {"hits": np.array([np.sum(w[ahead < self.k]), np.sum(w)])}

    def figure(self, tally: Tally) -> float:
        return float(ratio(*tally["hits"]))

"""The area under the ROC curve, from every score and not from a grid of thresholds."""

import math
from typing import Any

import numpy as np

from flux.functional.activations.common import logsoftmax
from flux.habits import knows_habits
from flux.losses.domains import is_chance
from flux.numpy_api.one_hot import OneHotArray
from flux.training.metrics.classes import averaged, checked_average
from flux.training.metrics.examples import as_labels, examples, is_yes
from flux.training.metrics.tallies import Tallied, Tally, joined
from flux.tree.leaves import Array


class AUC(Tallied):
    """The chance that a positive example scores above a negative one, with ties counting half.

    Each of several classes or outputs is set against the rest, and ``average`` is ``"macro"``,
    ``"micro"``, ``"weighted"`` or ``None`` for an array. One with no positive or no negative
    example is left out, and if all are, the figure is NaN. Scores of classes that are not all in
    [0, 1] are logits, and go through a softmax, unless they are ``per_output``: a choice each.
    It keeps the scores, targets and weights of an epoch.
    """

    @knows_habits
    def __init__(
        self,
        average: str | None = "macro",
        *,
        per_output: bool | None = None,
        ignore_index: int | None = None,
    ) -> None:
        self.average = checked_average("AUC", average, "macro", "micro", "weighted")
        self.per_output = per_output
        super().__init__(ignore_index)

    def tally(self, prediction: Array, target: Array, weights: Array) -> Tally:
        # Only the whole epoch can show whether rows of 0 and 1 are one-hot.
        is_one_hot = isinstance(target, OneHotArray) or self.ignore_index in (0, 1)
        per_output = not is_one_hot if self.per_output is None else self.per_output
        scores, y, w = examples("AUC", prediction, target, weights, self.ignore_index, per_output)
        y = is_yes("AUC", y) if y.ndim == scores.ndim else as_labels("AUC", y, scores.shape[1])
        return {"rows": [[scores, y, w]]}

    def figure(self, tally: Tally) -> Any:
        scores, y, w = joined(tally["rows"])
        if scores.ndim == 1:
            return _area(scores, y, w)
        classes = np.arange(scores.shape[1])
        y = y if y.ndim == 2 else y[:, None] == classes
        w = np.broadcast_to(w if w.ndim == 2 else w[:, None], y.shape)
        is_one_choice = not self.per_output and np.all(np.sum(y, 1) == 1)
        if is_one_choice and not is_chance(scores).all():
            scores = logsoftmax(scores.astype(np.float64))
        if self.average == "micro":
            return _area(scores.ravel(), y.ravel(), w.ravel())
        areas = np.array([_area(scores[:, i], y[:, i], w[:, i]) for i in classes])
        if self.average is None:
            return areas
        known = ~np.isnan(areas)
        supports = np.sum(w * y, 0)[known]
        return averaged(areas[known], supports, self.average) if known.any() else math.nan


def _area(scores: Array, is_positive: Array, weights: Array) -> float:
    _, ranks = np.unique(scores, return_inverse=True)
    yes, no = (np.bincount(ranks, weights * side) for side in (is_positive, ~is_positive))
    pairs = yes.sum() * no.sum()
    return float(np.sum(yes * (np.cumsum(no) - no / 2)) / pairs) if pairs else math.nan

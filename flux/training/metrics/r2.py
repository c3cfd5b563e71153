"""The coefficient of determination, in memory that grows with the outputs alone."""

import math

import numpy as np

from flux.errors import ShapeError
from flux.losses.weights import aligned, checked_weights
from flux.training.metrics.examples import on_host
from flux.training.metrics.tallies import Tallied, Tally, ratio
from flux.tree.leaves import Array


class R2(Tallied):
    """One less the squared error over the target's variance, averaged over the last axis.

    A target that never varies scores 1 if it is met exactly, and else 0.
    """

    def __init__(self) -> None:
        super().__init__()

    def tally(self, prediction: Array, target: Array, weights: Array) -> Tally:
        p, y = (on_host(x).astype(np.float64) for x in (prediction, target))
        if p.shape == (*y.shape, 1) or y.shape == (*p.shape, 1):
            p, y = (x if x.ndim > min(p.ndim, y.ndim) else x[..., None] for x in (p, y))
        if p.shape != y.shape or not y.ndim:
            raise ShapeError(
                f"R2 needs a prediction and a target of one shape, but got {p.shape} and {y.shape}."
            )
        w = np.ones(len(y)) if weights is None else on_host(weights)
        w = checked_weights("R2", w, y.shape, np.float64)
        w = np.broadcast_to(aligned(w, y.ndim), y.shape)
        p, y, w = (x.reshape(-1, y.shape[-1] if y.ndim > 1 else 1) for x in (p, y, w))
        # From one of its own values, a constant target deviates by exactly 0.
        origin = np.where(w.any(0), np.where(w > 0, y, -np.inf).max(0, initial=-np.inf), 0)
        p, y = (np.where(w > 0, x, origin) for x in (p, y))
        total = w.sum(0)
        mean = ratio(np.sum(w * (y - origin), 0), total)
        deviations = np.sum(w * (y - origin - mean) ** 2, 0)
        moments = np.stack([total, origin + mean, deviations])
        return {"moments": moments, "errors": np.sum(w * (p - y) ** 2, 0)}

    def figure(self, tally: Tally) -> float:
        (total, _, deviations), errors = tally["moments"], tally["errors"]
        figures = np.where(deviations == 0, 1 - np.sign(errors), 1 - ratio(errors, deviations))
        return float(np.mean(figures[total > 0])) if total.any() else math.nan

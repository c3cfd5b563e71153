"""Metrics that sum each batch up in a tally, from which the figure of them all follows exactly."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from flux.errors import ShapeError
from flux.losses.denominators import weighing
from flux.losses.weights import checked_label
from flux.tree.leaves import Array

Chunk = list[Array]
"""Some rows of each of several arrays."""
Tally = dict[str, Any]
"""Plain data, which checkpoints hold and ranks send. Its keys say how two are ``merged``."""


class Tallied(ABC):
    """A function of ``(prediction, target)`` that holds settings and no state."""

    def __init__(self, ignore_index: int | None = None) -> None:
        self.ignore_index = ignore_index
        if ignore_index is not None:
            self.ignore_index = checked_label(self.name, ignore_index)

    @property
    def name(self) -> str:
        """That of its class."""
        return type(self).__name__

    def __call__(self, prediction: Array, target: Array, weights: Array = None) -> Any:
        """Return the figure. As an entry of a loss in ``train``, it is that of the whole epoch."""
        deferred = Deferred(self, prediction, target, weights)
        return deferred.figure() if weighing.get() is None else deferred

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"{self.name}({', '.join(settings)})"

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy with these in the place of any settings that were left out."""
        twin = copy.copy(self)
        vars(twin).update({n: x for n, x in defaults.items() if vars(self).get(n, 0) is None})
        return twin

    @abstractmethod
    def tally(self, prediction: Array, target: Array, weights: Array) -> Tally:
        """Sum up one batch."""

    @abstractmethod
    def figure(self, tally: Tally) -> Any:
        """Return the figure of the batches whose tallies were merged into this one."""


@dataclass
class Deferred:
    """A metric that a loss has called, to be computed after the step, on plain arrays."""

    metric: Tallied
    prediction: Array
    target: Array
    weights: Array

    def tally(self) -> Tally:
        return self.metric.tally(self.prediction, self.target, self.weights)

    def figure(self) -> Any:
        return self.metric.figure(self.tally())

    def __float__(self, *_: Any) -> float:
        raise TypeError(
            f"Inside a loss, {self.metric.name} has no value yet and no gradient. Return it as it "
            "is, in a dict beside the loss."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __float__


def merged(earlier: Tally, later: Tally) -> Tally:
    """Return the tally of both. ``"rows"`` are kept, ``"moments"`` pooled, and all else added."""
    both = earlier | later
    for key in earlier.keys() & later.keys():
        merge = {"rows": _kept, "moments": _pooled}.get(key, _added)
        both[key] = merge(earlier[key], later[key])
    return both


def join_latest(chunks: list[Chunk]) -> list[Chunk]:
    """Keep ``chunks`` few and large, as a checkpoint stores each apart."""
    while len(chunks) > 1 and bytes_in(chunks[-2]) <= 2 * bytes_in(chunks[-1]):
        chunks[-2:] = [joined(chunks[-2:])]
    return chunks


def joined(chunks: list[Chunk]) -> Chunk:
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]


def bytes_in(chunk: Chunk) -> int:
    return sum(array.nbytes for array in chunk)


def ratio(numerator: Array, denominator: Array) -> Array:
    """Divide, with 0 where nothing was counted."""
    return numerator / np.where(denominator > 0, denominator, 1)


def _kept(a: list[Chunk], b: list[Chunk]) -> list[Chunk]:
    _require_same_outputs(a[0][0].shape[1:], b[0][0].shape[1:])
    return join_latest([*a, *b])


def _added(a: Array, b: Array) -> Array:
    """Add counts by class, on the last axis. A batch may lack the highest labels."""
    narrow, wide = sorted((a, b), key=lambda counts: counts.shape[-1])
    total = wide.copy()
    total[..., : narrow.shape[-1]] += narrow
    return total


def _pooled(a: Array, b: Array) -> Array:
    """Combine weights, means and squared deviations with no cancellation, as Chan et al. do."""
    _require_same_outputs(a.shape[1:], b.shape[1:])
    gap, share = b[1] - a[1], ratio(b[0], a[0] + b[0])
    return np.stack([a[0] + b[0], a[1] + gap * share, a[2] + b[2] + gap**2 * a[0] * share])


def _require_same_outputs(then: tuple[int, ...], now: tuple[int, ...]) -> None:
    if then != now:
        raise ShapeError(
            f"A metric got outputs of shape {then} in one batch and {now} in another. If the last "
            "axis holds positions, and not classes or quantities, give it np.ravel of each array."
        )

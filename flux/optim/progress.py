"""The record that ``train`` keeps in an optimiser's state, so that checkpoints carry it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from flux.core.budget import PlanBudget
from flux.data.loader import Cursor


@dataclass
class Progress:
    """How far training has come. The fields are plain data and arrays, and a file format."""

    epochs: int = 0
    """How many have ended, over all calls."""
    cursor: Cursor | None = None
    """The place in the latest epoch, if the data is a loader."""
    place: list[int | None] | None = None
    """For other data, that epoch's finished batches, and their total if they can be repeated."""
    sums: dict[str, Sequence[float]] | None = None
    """The totals and denominators of each figure, until the epoch ends."""
    kept: list[Any] | None = None
    """Its predictions and targets, for the metrics that need them all."""
    tallies: dict[str, Any] | None = None
    """What its other metrics have counted."""
    rates: list[float] | None = None
    """The denominators per example of the loss, over the open window of ``AccumGrad``."""
    noise: list[Any] | None = None
    """The states of the generators that reading the data may draw from, other than flux's."""
    best: dict[str, float | None] = field(default_factory=dict)
    """The score of each ``Checkpoint`` that monitors."""
    patience: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What each callback keeps for a resumed run, such as how long it has waited."""
    budgets: dict[str, PlanBudget] = field(default_factory=dict)
    """What decides, for each function, whether its next call is compiled."""
    is_loaded: bool = False
    """Whether it comes from ``load``, so that the next ``train`` takes it up."""

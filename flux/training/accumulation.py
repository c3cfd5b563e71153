"""How much a batch counts, where the gradients of several are added up by ranks or ``AccumGrad``.

Gradients are weighed by their numbers of rows. A weighted mean should count by its denominator, so
before the backward pass it is scaled by its denominator per row, over that of the whole.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from flux.core.box import fetched
from flux.losses.denominators import Weighed, weighed_call
from flux.optim.states import OptimiserState, window_sizes
from flux.tracker.gradients import Function, loss_in
from flux.training.batches import count_examples, has_rows
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Array, Tree
from flux.tree.modes import evaluating
from flux.tree.transaction import Trial

_LEAST_WEIGHT = 1e-18
"""Of a batch in which nothing counts, so that a window of those still has a mean."""


class NeedsWindow(ValueError):
    """No one weight for the batch suits every term of its loss."""


class Denominators(NamedTuple):
    """Those of the terms of one loss, on some rows."""

    values: list[float]
    has_rest: bool
    """Whether it adds something else, which may count by rows."""


class Balance:
    """Weighs the terms of the loss of ``batch``, which may be a rank's part of so many ``rows``.

    ``AccumGrad`` cannot know what is to come, so it gives the whole gradient one ``weight``. For
    terms that need several, a loop that ``can_look_ahead`` notes in ``opt.progress`` the window's
    rates: each term's denominator per row.
    """

    weight = 1.0
    """How much more than its rows the gradient counts in a window."""

    def __init__(
        self,
        job: tuple[Function, Tree, tuple[Any, ...], OptimiserState],
        can_look_ahead: bool = False,
        rows: int | None = None,
        gather: Callable[[Denominators], list[Denominators]] = lambda own: [own],
    ) -> None:
        self._loss, self._model, self._batch, self._opt = job
        self._can_look_ahead, self._gather = can_look_ahead, gather
        self._own_rows = count_examples(self._batch)
        self._rows = rows or self._own_rows

    def objective(self, loss: Array, weighed: Weighed) -> Array:
        """Return what to differentiate in the place of ``loss``."""
        terms = weighed.terms["loss"]
        own = [float(fetched(term.denominator)) for term in terms]
        has_rest = weighed.has_rest and (self._can_look_ahead or self._rest_varies())
        rates = self.rates(self._gather(Denominators(own, has_rest)))
        for term, denominator, rate in zip(terms, own, rates, strict=False):
            if rate and (factor := denominator / self._own_rows / rate) != 1:
                loss = loss + (factor - 1) * term.part
        return loss

    def rates(self, parts: list[Denominators]) -> Sequence[float]:
        """Take in the denominators of all ranks, and return those per row of the whole."""
        if self._can_look_ahead and self._opt.progress.rates is not None:
            return self._opt.progress.rates
        columns = zip_longest(*(part.values for part in parts), fillvalue=0.0)
        rates = [sum(column) / self._rows for column in columns]
        if self._opt.windows:
            is_mixed = len(rates) > 1 if self._can_look_ahead else max(rates) > min(rates)
            if is_mixed or any(part.has_rest for part in parts):
                raise NeedsWindow(
                    "This loss adds up means with different denominators, so AccumGrad must see "
                    "all the batches of a window before it can weigh one. Use flux.train or "
                    "flux.fit, with the same AccumGrad for all parts of the model, or give every "
                    "mean the same weights."
                )
            self.weight = max(rates[0], _LEAST_WEIGHT)
        return rates

    def _rest_varies(self) -> bool:
        """Tell a mean over rows from a penalty on the model, which any weight suits."""
        if self._opt.windows and not is_window_open(self._opt):
            with suppress(Exception), evaluating(), Trial():  # not every batch can be cut
                (first, error), (last, other_error) = map(self._rest, (slice(1), slice(-1, None)))
                return abs(first - last) > error + other_error
        return False

    def _rest(self, rows: slice) -> tuple[float, float]:
        """Return what the loss of some rows has beside its terms, and its rounding error."""
        part = map_leaves(lambda x: x[rows] if has_rows(x) else x, self._batch)
        result, terms, _ = weighed_call(self._loss, self._model, *part)
        loss, *parts = map(fetched, [loss_in(result), *(term.part for term in terms["loss"])])
        return float(loss - sum(parts)), 16 * float(np.spacing(abs(loss) + sum(map(abs, parts))))


def has_one_window(opt: OptimiserState) -> bool:
    """Tell whether all parts of the model accumulate over the same batches."""
    return bool(opt.windows) and len({tuple(window_sizes(rule)) for rule in opt.rules}) == 1


def batches_left(opt: OptimiserState) -> int:
    """Count those that such a window has yet to take. That of a frozen part stays empty."""
    sizes = window_sizes(opt.rules[0])
    taken = (
        sum(window.batches * math.prod(sizes[:i]) for i, window in enumerate(own))
        for own in opt.windows.values()
    )
    return math.prod(sizes) - max(taken)


def is_window_open(opt: OptimiserState) -> bool:
    return any(window.batches for own in opt.windows.values() for window in own)


def examples_to_weigh(
    loss: Function, model: Tree, batch: tuple[Any, ...], opt: OptimiserState, count: int
) -> int:
    """Return ``count``, or 0 if the loss is a sum, which has weighed its batch already."""
    is_uneven = any(window.unit not in (0, count) for own in opt.windows.values() for window in own)
    if is_uneven:
        with suppress(Exception), evaluating(), Trial():  # not every batch can be repeated
            twice = map_leaves(lambda x: np.concatenate([x, x]) if has_rows(x) else x, batch)
            once, doubled = (fetched(loss_in(loss(model, *each))) for each in (batch, twice))
            return 0 if abs(doubled) > 1.5 * abs(once) else count
    return count

"""The figures that training reports."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import starmap, zip_longest
from typing import Any, NamedTuple

import numpy as np

from flux.core.box import fetched
from flux.losses.denominators import Term, Weighed
from flux.system.interrupts import allow_interrupts
from flux.training.batches import count_examples
from flux.training.metrics.scoring import Metrics, append_chunk
from flux.training.metrics.tallies import Chunk, Deferred, Tallied, Tally, merged
from flux.tree.leaves import Tree

_MOST_COLUMNS, _MOST_MARKERS = 3, 30


class History(dict[str, list[float]]):
    """For ``"loss"``, ``"val_loss"`` and the loss's own entries: a figure for each epoch."""

    opt: Any = None
    """The optimiser's state, to go on from."""

    def plot(self) -> Any:
        """Draw each entry by epoch, beside its validation curve, and return the matplotlib figure.

        Call ``.savefig(path)`` on that, or ``matplotlib.pyplot.show()``.
        """
        if not self:
            raise ValueError("This history is empty: train for at least one epoch before plotting.")
        try:
            from matplotlib import pyplot, ticker
        except ImportError:
            raise ImportError("History.plot needs a package: pip install matplotlib") from None

        names = list(dict.fromkeys(name.removeprefix("val_") for name in self))
        columns = min(len(names), _MOST_COLUMNS)
        rows = -(-len(names) // columns)
        figure = pyplot.figure(figsize=(4.5 * columns, 3.4 * rows), layout="constrained")
        for place, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, columns, place, xlabel="epoch", ylabel=name)
            for key, label, style in (
                (name, "training", "C0-"),
                (f"val_{name}", "validation", "C1--"),
            ):
                if values := self.get(key):
                    marker = "o" if len(values) <= _MOST_MARKERS else ""
                    axes.plot(range(1, len(values) + 1), values, style + marker, label=label, ms=4)
            axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            axes.legend()
        return figure


class Unscored(NamedTuple):
    """Returned beside a loss, to have its entries computed after the step, on plain arrays."""

    prediction: Tree
    metrics: Metrics


class Means:
    """Running means of what a loss returns, which equal those of all the batches as one."""

    def __init__(
        self,
        sums: Mapping[str, Sequence[float]] | None = None,
        kept: Any = None,
        tallies: Mapping[str, Tally] | None = None,
    ) -> None:
        self.sums = dict(sums or {})
        """Each entry as a sum of fractions: a total and its number of examples, and then the total
        and the denominator of each weighted mean in it. Checkpoints hold this as JSON."""
        self.kept: list[Chunk] = kept or []
        """For the entries that are not means, which count no examples until ``settle``."""
        self.tallies = dict(tallies or {})
        """Likewise, for those that need not keep their predictions."""
        self._score: Callable[[list[Chunk]], Mapping[str, Any]] | None = None
        self._tallied: dict[str, Tallied] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Means, (self.sums, self.kept, self.tallies)  # other ranks have their own metrics

    def add(self, result: Any, batch: Any) -> float:
        """Count one batch's result, and return its loss."""
        (loss, *extras), terms = _opened(result)
        figures, waiting = {"loss": np.asarray(fetched(loss)).item()}, []
        for extra in extras:
            if isinstance(extra, Unscored):
                waiting = extra.metrics.whole
                scored, chunk, self._score = extra.metrics.of_batch(extra.prediction, *batch[1:])
                (_, extra), own_terms = _opened(scored)
                terms = terms | own_terms
                append_chunk(self.kept, chunk)
            for name, figure in extra.items() if isinstance(extra, Mapping) else ():
                if name == "loss":
                    raise ValueError(
                        "The loss's own entries cannot include 'loss'. Rename that one."
                    )
                figures[name] = figure if type(figure) is Deferred else _number(name, figure)
        examples = count_examples(batch)
        for name, figure in figures.items():
            if type(figure) is Deferred:
                self._tallied[name] = figure.metric
                self._tally(name, figure.tally())
                self._count(name, (0.0, 0))
            elif name in terms:
                self._count(name, _fractions(name, figure, terms[name], examples))
            else:
                self._count(name, (0.0, 0) if name in waiting else (figure * examples, examples))
        return figures["loss"]  # type: ignore[no-any-return]

    def merge(self, *others: "Means") -> "Means":
        """Count what ``others`` have counted."""
        for other in others:
            for name, sums in other.sums.items():
                self._count(name, sums)
            for chunk in other.kept:
                append_chunk(self.kept, chunk)
            for name, tally in other.tallies.items():
                self._tally(name, tally)
            self._score = other._score or self._score
            self._tallied |= other._tallied
        return self

    def settle(self) -> "Means":
        """Compute the entries that need all batches, of which there are no more."""
        known = [name for name in self.tallies if name in self._tallied]
        figures = {name: self._tallied[name].figure(self.tallies[name]) for name in known}
        if self.kept and self._score is not None:
            figures |= self._score(self.kept)
        self.sums |= {name: (_number(name, figure), 1) for name, figure in figures.items()}
        self.drop_unsettled()
        return self

    def drop_unsettled(self) -> None:
        self.kept.clear()
        self.tallies.clear()

    def values(self, prefix: str = "") -> dict[str, float]:
        return {
            prefix + name: sum(total / count for total, count in _pairs(sums) if count)
            for name, sums in self.sums.items()
            if sums[1]
        }

    def rates(self) -> list[float]:
        """Return the denominator per example of each weighted mean in the loss."""
        (_, examples), *terms = _pairs(self.sums["loss"])
        return [denominator / examples for _, denominator in terms]

    def _count(self, name: str, sums: Sequence[float]) -> None:
        pairs = zip_longest(self.sums.get(name, ()), sums, fillvalue=0)
        self.sums[name] = tuple(starmap(operator.add, pairs))

    def _tally(self, name: str, tally: Tally) -> None:
        self.tallies[name] = merged(self.tallies.get(name, {}), tally)


def _opened(result: Any) -> tuple[tuple[Any, ...], dict[str, list[Term]]]:
    result, terms = result[:2] if type(result) is Weighed else (result, {})
    return result if isinstance(result, tuple) else (result,), terms


def _fractions(name: str, figure: float, terms: list[Term], examples: int) -> list[float]:
    parts = [(_number(name, part), _number(name, weight)) for part, weight in terms]
    rest = figure - sum(part for part, _ in parts) if math.isfinite(figure) else figure
    return [
        rest * examples,
        examples,
        *(x for part, weight in parts for x in (part * weight, weight)),
    ]


def _pairs(sums: Sequence[float]) -> Iterator[tuple[float, float]]:
    return zip(sums[::2], sums[1::2], strict=True)


allow_interrupts(Means.add, Means.settle, presses=2)  # a metric may hang


def _number(name: str, figure: Any) -> float:
    try:
        figure = fetched(figure)
        return float(np.mean(figure, dtype=float) if np.ndim(figure) else figure)
    except (TypeError, ValueError):
        raise TypeError(
            f"train averages the entries that the loss returns, but {name!r} is a "
            f"{type(figure).__name__}. Return a number or an array, or call flux.train_step."
        ) from None

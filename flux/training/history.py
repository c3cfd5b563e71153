"""The figures that training reports."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from flux.core.box import fetched
from flux.system.interrupts import allow_interrupts
from flux.training.accumulation import count_examples
from flux.training.metrics.scoring import Chunk, Metrics, append_chunk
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
    """Running means of what a loss returns, weighted by the size of each batch."""

    def __init__(
        self, sums: Mapping[str, tuple[float, int]] | None = None, kept: Any = None
    ) -> None:
        self.sums = dict(sums or {})
        """Each entry's total and its number of examples. Checkpoints hold this as JSON."""
        self.kept: list[Chunk] = kept or []
        """For the entries that are not means, which count no examples until ``settle``."""
        self._score: Callable[[list[Chunk]], Mapping[str, Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Means, (self.sums, self.kept)  # other ranks have their own metrics

    def add(self, result: Any, batch: Any) -> float:
        """Count one batch's result, and return its loss."""
        loss, *extras = result if isinstance(result, tuple) else (result,)
        figures, waiting = {"loss": np.asarray(fetched(loss)).item()}, []
        for extra in extras:
            if isinstance(extra, Unscored):
                waiting = extra.metrics.whole
                extra, chunk, self._score = extra.metrics.of_batch(extra.prediction, batch[1])
                append_chunk(self.kept, chunk)
            for name, figure in extra.items() if isinstance(extra, Mapping) else ():
                if name == "loss":
                    raise ValueError(
                        "The loss's own entries cannot include 'loss'. Rename that one."
                    )
                figures[name] = _number(name, figure)
        examples = count_examples(batch)
        for name, figure in figures.items():
            weight = 0 if name in waiting else examples
            self._count(name, figure * weight, weight)
        return figures["loss"]  # type: ignore[no-any-return]

    def merge(self, *others: "Means") -> "Means":
        """Count what ``others`` have counted."""
        for other in others:
            for name, (total, count) in other.sums.items():
                self._count(name, total, count)
            for chunk in other.kept:
                append_chunk(self.kept, chunk)
            self._score = other._score or self._score
        return self

    def settle(self) -> "Means":
        """Compute the entries that need all batches, of which there are no more."""
        if self.kept and self._score is not None:
            self.sums |= {name: (_number(name, x), 1) for name, x in self._score(self.kept).items()}
        self.kept.clear()
        return self

    def values(self, prefix: str = "") -> dict[str, float]:
        return {prefix + name: total / count for name, (total, count) in self.sums.items() if count}

    def _count(self, name: str, total: float, count: int) -> None:
        earlier_total, earlier_count = self.sums.get(name, (0.0, 0))
        self.sums[name] = earlier_total + total, earlier_count + count


allow_interrupts(Means.add, Means.settle, presses=2)  # a metric may hang


def _number(name: str, figure: Any) -> float:
    try:
        figure = fetched(figure)
        return float(np.mean(figure) if np.ndim(figure) else figure)
    except (TypeError, ValueError):
        raise TypeError(
            f"train averages the entries that the loss returns, but {name!r} is a "
            f"{type(figure).__name__}. Return a number or an array, or call flux.train_step."
        ) from None

"""Learning curves. matplotlib is imported on first use, not with flux."""

from collections.abc import Mapping, Sequence
from typing import Any

_MOST_COLUMNS = 3
_MOST_MARKERS = 30


def plot_curves(history: Mapping[str, Sequence[float]]) -> Any:
    if not history:
        raise ValueError("This history is empty: train for at least one epoch before plotting.")
    try:
        from matplotlib import pyplot, ticker
    except ImportError:
        raise ImportError("History.plot needs a package: pip install matplotlib") from None

    names = list(dict.fromkeys(name.removeprefix("val_") for name in history))
    columns = min(len(names), _MOST_COLUMNS)
    rows = -(-len(names) // columns)
    figure = pyplot.figure(figsize=(4.5 * columns, 3.4 * rows), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="epoch", ylabel=name)
        for key, label, style in (name, "training", "C0-"), (f"val_{name}", "validation", "C1--"):
            if values := history.get(key):
                marker = "o" if len(values) <= _MOST_MARKERS else ""
                axes.plot(range(1, len(values) + 1), values, style + marker, label=label, ms=4)
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return figure

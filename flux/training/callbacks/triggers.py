"""Functions that turn true when a condition has held for long enough, for loops of one's own."""

import math
import operator
from collections.abc import Callable
from typing import Any

from flux.errors import require_count
from flux.tree.leaves import briefly

Trigger = Callable[..., bool]
Distance = Callable[[Any, Any], Any]


def runs_out(counts: dict[str, Any], is_hit: Any, wait: int) -> bool:
    """Count a hit, or else start again, and tell whether ``wait`` have come in a row.

    The count is an entry of ``counts``, which a checkpoint can carry.
    """
    counts["waited"] = counts.get("waited", 0) + 1 if is_hit else 0
    return bool(is_hit and counts["waited"] >= wait)


def patience(predicate: Callable[..., Any], wait: int) -> Trigger:
    """Return a function that is true once ``predicate`` has been true ``wait`` times in a row.

    It passes its arguments on to ``predicate``.
    """
    _require_function(predicate)
    require_count("The number of calls to wait", wait)
    counts: dict[str, Any] = {}
    return lambda *args, **kwargs: runs_out(counts, predicate(*args, **kwargs), wait)


def early_stopping(
    f: Callable[..., Any],
    delay: int,
    distance: Distance = operator.sub,
    init_score: float = math.inf,
    min_dist: float = 0,
) -> Trigger:
    """Return a function that is true once ``f`` has missed its best score ``delay`` times in a row.

    A miss is ``distance(best, score) < min_dist``, or NaN. So by default lower is better, and an
    equal score is no miss.
    """
    _require_function(f)
    best = init_score

    def misses(*args: Any, **kwargs: Any) -> bool:
        nonlocal best
        score = f(*args, **kwargs)
        gain = distance(best, score)
        best = score if gain >= 0 else best
        return not gain >= min_dist

    return patience(misses, delay)


def plateau(
    f: Callable[..., Any],
    width: int,
    distance: Distance = operator.sub,
    init_score: float = math.inf,
    min_dist: float = 1e-6,
) -> Trigger:
    """Return a function that is true once ``f`` has stood still ``width`` times in a row.

    It stands still when ``abs(distance(previous, score)) < min_dist``.
    """
    _require_function(f)
    score = init_score

    def is_flat(*args: Any, **kwargs: Any) -> bool:
        nonlocal score
        previous, score = score, f(*args, **kwargs)
        return bool(abs(distance(previous, score)) < min_dist)

    return patience(is_flat, width)


def _require_function(f: Any) -> None:
    if not callable(f):
        raise TypeError(
            f"A trigger watches a function, such as lambda: loss, but got {briefly(f)}."
        )

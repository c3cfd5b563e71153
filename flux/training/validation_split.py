"""Validating on the end of the data, as ``fit(validation=0.2)`` does."""

from typing import Any

import numpy as np

from flux.core.box import fetched
from flux.core.randomness import drawing_from
from flux.data.loader import DataLoader
from flux.data.observations import count_observations, observation, select, sources, strata_of
from flux.data.splits import splitobs
from flux.dtypes import kind_of
from flux.layers.padded import call_with
from flux.numpy_api.one_hot import OneHotArray
from flux.tracker.gradients import call_clearly
from flux.tree.leaves import Array, Tree, is_array
from flux.tree.modes import evaluating
from flux.tree.transaction import Trial

_MOST_PAIRS = 1000
"""How many observations of a part are read for their targets, where that reads the inputs too."""


def held_out(model: Any, data: Any, share: Any) -> tuple[Tree, ...]:
    """Split ``data``, unless its end holds classes that the rest lacks, as when it is sorted."""
    if isinstance(data, DataLoader):
        raise TypeError("A loader cannot be split. Split its data with flux.splitobs.")
    if not 0 < share < 1:
        raise ValueError(f"validation, as a share, must lie between 0 and 1 but is {share}.")
    parts = splitobs(data, 1 - float(share))
    if strata_of(data) is not None:  # each class has given its share
        return parts
    with drawing_from(0):  # reading may draw
        first, last = map(_targets, parts)
        for path in filter(last.__contains__, first):
            trained, held = first[path], last[path]
            unseen = held[~np.isin(held, trained)]
            if len(unseen) and _are_lost_classes(trained, held, _widths(model, data, path)):
                raise ValueError(
                    f"validation={share} holds out the end of the data, with classes that training "
                    f"would never see: {', '.join(map(str, np.unique(unseen)[:10]))}. Shuffle the "
                    "data first, or split it with flux.splitobs((x, y), at, shuffle=True, "
                    "stratified=y) and pass the second part as validation."
                )
    return parts


def _targets(data: Tree) -> dict[str, Array]:
    """Return, by its path, each array of the targets that may hold labels."""
    count = count_observations(data)
    if not (count and isinstance(pair := observation(data, 0), tuple) and len(pair) in (2, 3)):
        return {}
    if isinstance(data, tuple):
        targets = data[1]
    elif _labels([pair[1]]) is None:
        return {}
    else:
        rows = range(0, count, 1 if isinstance(data, list) else count // _MOST_PAIRS + 1)
        targets = [data[i][1] for i in rows]
    return {path: y for path, source in sources(targets) if (y := _labels(source)) is not None}


def _labels(source: Any) -> Array | None:
    """Return a label for each observation, if they may be that, and as text if they surely are."""
    if _as_labels(select(source, slice(0, 2))) is None:  # before all is read
        return None
    return _as_labels(select(source, slice(0, count_observations(source))))


def _as_labels(y: Any) -> Array | None:
    if not is_array(y) or y.ndim > 2:
        return None
    if isinstance(y, OneHotArray):
        return np.asarray(fetched(y.indices)).astype(str) if y.ndim == 2 else None
    y = np.asarray(fetched(y))
    if y.size != len(y):
        are_chances = (
            kind_of(y.dtype) in "biuf" and y.min() >= 0 and np.allclose(y.sum(1), 1, atol=0.01)
        )
        return y.argmax(1).astype(str) if are_chances and (y.max(1) > 0.5).all() else None
    if y.dtype.kind in "OSU":
        return y.astype(str).ravel()
    return y.ravel() if kind_of(y.dtype) in "biuf" and np.all(y % 1 == 0) else None


def _widths(model: Any, data: Tree, path: str) -> list[int]:
    """Return how many numbers the model gives an example: in the output at ``path``, or in each."""
    inputs = select(data, slice(0, 2))[0]
    with evaluating(), Trial():
        outputs = dict(sources(call_clearly(lambda model: call_with(model, inputs), model)))
    chosen = [outputs[path]] if path in outputs else outputs.values()
    return [y.shape[-1] for y in chosen if is_array(y) and y.ndim > 1]


def _are_lost_classes(trained: Array, held: Array, widths: list[int]) -> bool:
    """Tell whether the labels that only ``held`` has are classes, and more than chance explains.

    Whatever the loss, whole numbers are classes if the model has a score for each.
    """
    seen, counts = np.unique(trained, return_counts=True)
    labels = np.union1d(seen, held)
    is_sure = labels.dtype.kind == "U" or len(labels) in (2, *widths) or labels[-1] + 1 in widths
    if not (is_sure or 0 <= labels[0] < labels[-1] <= max(widths, default=0)):
        return False
    # Labels that occur once tell how often a new one comes (Good and Turing), as words do.
    by_chance = 3 * len(held) * np.sum(counts == 1) / len(trained)
    if by_chance or not is_sure:  # perhaps counts
        by_chance += min(4, len(held) / 2)
    return bool(np.sum(~np.isin(held, seen)) > by_chance)

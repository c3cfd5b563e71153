"""Dividing a data set into parts."""

import operator
from collections.abc import Iterator, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from flux.core.randomness import generator
from flux.data.observations import as_dataset, count_observations, strata_of
from flux.data.views import subset
from flux.errors import ShapeError
from flux.numpy_api.one_hot import OneHotArray
from flux.tree.leaves import Array, Tree


def splitobs(
    data: Any,
    at: float | Sequence[float],
    shuffle: bool = False,
    stratified: Any = None,
    rng: Any = None,
) -> tuple[Tree, ...]:
    """Split ``data`` into a part for each entry of ``at``, and a last part with the rest.

    ``at`` is a fraction, a count, or a tuple of either. ``stratified`` gives a label for each
    observation, and each part then has each label in proportion. Arrays in memory give arrays;
    what lies on disk or is computed gives views, which read nothing yet. A folder of images is
    stratified by its own labels.
    """
    data = as_dataset(data)
    count = count_observations(data)
    sizes = _sizes(at, count)
    classes = _classes(strata_of(data) if stratified is None else stratified, count)
    order = _order(count, shuffle, rng)
    if classes is None:
        parts = np.repeat(np.arange(len(sizes)), sizes)
    else:
        parts = _in_proportion(classes[order], sizes)
    return tuple(subset(data, order[parts == part]) for part in range(len(sizes)))


def kfolds(
    data: Any, k: int = 5, shuffle: bool = False, stratified: Any = None, rng: Any = None
) -> Iterator[tuple[Tree, Tree]]:
    """Yield ``k`` pairs of training and validation data, in which each observation validates once.

    The early folds take what does not divide evenly. The other arguments are as in ``splitobs``.
    """
    data = as_dataset(data)
    count = count_observations(data)
    if not 2 <= operator.index(k) <= count:
        raise ValueError(f"k must be from 2 to the number of observations, {count}, but is {k}.")
    classes = _classes(strata_of(data) if stratified is None else stratified, count)
    order = _order(count, shuffle, rng)
    dealt = np.arange(count) % k
    if classes is None:
        folds = np.sort(dealt)
    else:  # deal out one class after another, like cards
        folds = np.empty_like(dealt)
        folds[np.argsort(classes[order], kind="stable")] = dealt

    def part(rows: Array) -> Tree:
        return subset(data, rows, copy=True)  # scaling one fold in place must not change the next

    return ((part(order[folds != i]), part(order[folds == i])) for i in range(k))


def _order(count: int, shuffle: bool, rng: Any) -> Array:
    return generator(rng).permutation(count) if shuffle else np.arange(count)


def _sizes(at: Any, count: int) -> list[int]:
    entries = list(at) if np.ndim(at) else [at]
    are_counts = all(isinstance(entry, Integral) for entry in entries)
    is_valid = entries and all(isinstance(entry, Real) and float(entry) >= 0 for entry in entries)
    if not is_valid or sum(entries) > (count if are_counts else 1 + 1e-9):
        raise ValueError(
            f"at must be fractions that add up to at most 1, or counts that add up to at most "
            f"{count}, but is {at!r}."
        )
    sizes: list[int] = []
    for entry in entries:
        sizes.append(min(int(entry) if are_counts else round(entry * count), count - sum(sizes)))
    return [*sizes, count - sum(sizes)]


def _classes(labels: Any, count: int) -> Array | None:
    """Number the distinct labels from 0. A label may be a whole row, as when it is one-hot."""
    if labels is None:
        return None
    labels = np.asarray(labels.indices if isinstance(labels, OneHotArray) else labels)
    if labels.shape[:1] != (count,):
        raise ShapeError(
            f"stratified must hold a label for each of the {count} observations, "
            f"but has shape {labels.shape}."
        )
    return np.unique(labels, return_inverse=True, axis=0 if labels.ndim > 1 else None)[1].ravel()


def _in_proportion(classes: Array, sizes: list[int]) -> Array:
    """Return each observation's part. Seats go to classes by largest remainder, part by part."""
    left, shares = np.bincount(classes), []
    for size in sizes:
        share, remainder = np.divmod(left * size, max(left.sum(), 1))
        share[np.argsort(-remainder, kind="stable")[: size - share.sum()]] += 1
        shares.append(share)
        left = left - share
    by_class = np.tile(np.arange(len(sizes)), len(left)).repeat(np.transpose(shares).ravel())
    parts = np.empty_like(classes)
    parts[np.argsort(classes, kind="stable")] = by_class
    return parts

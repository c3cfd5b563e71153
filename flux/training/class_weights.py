"""``class_weight=``: from a weight for each class to one for each example."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from flux.core.operands import as_array
from flux.devices.placement import delivered
from flux.losses.domains import SLACK, is_distribution, require
from flux.losses.weights import aligned, checked_weights, ignoring, masked
from flux.numpy_api.one_hot import OneHotArray
from flux.ops.elementwise import cast
from flux.tracker.gradients import gradient
from flux.training.metrics.scoring import Reading
from flux.tree.leaves import Array, Shape, is_array


class ClassWeights:
    """Those of one output, whose loss has this ``reading`` of it."""

    def __init__(self, given: Any, reading: Reading) -> None:
        self._reading = reading
        self.is_to_be_counted = isinstance(given, str) and given == "balanced"
        if not (self.is_to_be_counted or isinstance(given, Mapping)):
            raise TypeError(
                f"class_weight must be 'balanced' or a dict from label to weight, but is "
                f"{given!r}. For a list of them, pass dict(enumerate(weights))."
            )
        self._by_label: dict[int, float] = {}
        for label, weight in {} if self.is_to_be_counted else given.items():
            if not (isinstance(label, Real | np.bool_) and label % 1 == 0):
                raise TypeError(f"class_weight needs the numbers of classes but got {label!r}.")
            if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
                raise ValueError(
                    f"class_weight needs finite weights of 0 or more, but has {weight!r} for the "
                    f"label {label}."
                )
            self._by_label[int(label)] = float(weight)  # type: ignore[arg-type]

    def count(self, prediction: Array, batches: Iterable[tuple[Array, Array]]) -> None:
        """Make all classes weigh the same, over ``batches`` of targets and their weights."""
        shape = _shape_of(prediction)
        counts = np.zeros(self._classes(shape))

        def total(batch: tuple[Array, Array], table: Array) -> Array:
            return np.sum(self._looked_up(table, shape, *batch))

        for batch in batches:  # the slope of the total weight along that of a class is its count
            counts += gradient(partial(total, delivered(batch, "cpu")), np.ones_like(counts))[0]
        mean = counts.sum() / max(np.count_nonzero(counts), 1)
        self._by_label = {label: mean / count for label, count in enumerate(counts) if count}

    def of(self, prediction: Array, target: Array, weights: Array | None) -> Array:
        """Return the weight of each example's class, times its own ``weights``."""
        shape = _shape_of(prediction)
        table = np.ones(self._classes(shape), np.promote_types(prediction.dtype, np.float32))
        for label, weight in self._by_label.items():
            if not (0 <= label < len(table) or (label == -1 and self._is_binary(shape))):
                raise ValueError(
                    f"class_weight has the label {label}, but the model's classes run from 0 to "
                    f"{len(table) - 1}."
                )
            table[max(label, 0)] = weight
        return self._looked_up(table, shape, target, weights)

    def _is_binary(self, shape: Shape) -> bool:
        return self._reading.threshold is not None or len(shape) < 2 or shape[-1] == 1

    def _classes(self, shape: Shape) -> int:
        return 2 if self._is_binary(shape) else shape[self._reading.axis]

    def _looked_up(self, table: Array, shape: Shape, target: Array, weights: Array) -> Array:
        y, axis, is_binary = as_array(target), self._reading.axis, self._is_binary(shape)
        if isinstance(y, OneHotArray) and not is_binary:
            y = y.indices
        has_rows = not is_binary and y.ndim == len(shape) and y.shape[axis] == len(table)
        y = np.moveaxis(y, axis, -1) if has_rows else y
        positions = y.shape[:-1] if has_rows else y.shape
        weights = checked_weights("sample_weight", weights, positions, table.dtype)
        if has_rows:
            y = cast(masked(weights, y, 0), table.dtype)
            require(
                is_distribution(y, -1),
                "class_weight needs labels, or one-hot rows, but a row of the target does not sum "
                "to 1. Pass sample_weight, or a binary loss if each output is a choice of its own.",
            )
            found = np.sum(y * table, -1)
        else:
            weights = ignoring("class_weight", weights, y, self._reading.ignore_index, table.dtype)
            y = masked(weights, y, 0)
            found = _of_choices(table, y) if is_binary else _of_labels(table, y)
        return found if weights is None else found * aligned(weights, found.ndim)


def _of_labels(table: Array, y: Array) -> Array:
    """A label of no class is for the loss to ignore or refuse."""
    labels = np.clip(cast(y, np.int64), 0, len(table) - 1)
    return np.where(labels == y, np.take(table, labels), 1)


def _of_choices(table: Array, y: Array) -> Array:
    y = cast(y, table.dtype)
    require(
        ~(y > 1 + SLACK),
        "class_weight needs targets of 0 and 1 for an output that is a yes or no, but got larger "
        "ones. To weigh the examples of a regression, pass sample_weight.",
    )
    yes = np.clip(y, 0, 1)
    return np.where(y < -1, 1, (1 - yes) * table[0] + yes * table[1])  # padding is no class


def _shape_of(prediction: Any) -> Shape:
    if not is_array(prediction):
        raise TypeError(
            f"class_weight needs one array of scores, but the model returned a "
            f"{type(prediction).__name__}. Pass a dict of losses, and class_weight by output."
        )
    return prediction.shape  # type: ignore[no-any-return]

"""Scaling inputs by the mean and the spread of the training data."""

from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from flux.core.frames import Table, is_frame
from flux.core.operands import as_array
from flux.dtypes import SINGLE, kind_of, wide_dtype
from flux.errors import ShapeError
from flux.functional.arguments import read
from flux.layers.preprocessing.adapting import Adaptive, Layout
from flux.ops.elementwise import cast
from flux.tree.leaves import Array


class _Statistics(NamedTuple):
    mean: Array
    std: Array
    gaps: Array
    """The positions of the features that had missing values."""


class Standardise(Adaptive[_Statistics]):
    """``(x - mean) / std``, for each feature or channel, which is the last axis.

    ``adapt`` measures the two, or they may be given. A missing value, NaN, counts as the mean. With
    ``mark_missing``, the output gains a feature for each that had gaps in the data, which is 1 in a
    gap and 0 elsewhere. ``columns`` picks from a frame or a dict, by a name or a list of names.
    """

    def __init__(
        self, mean: Any = None, std: Any = None, *, columns: Any = None, mark_missing: bool = False
    ) -> None:
        super().__init__(columns)
        self.mark_missing = bool(mark_missing)
        if mean is None and std is None:
            return
        if mean is None or std is None or columns is not None or mark_missing:
            raise TypeError(
                "Standardise takes both a mean and a std and nothing else, or it learns them: "
                "Standardise(columns=...).adapt(x)."
            )
        mean, std = np.broadcast_arrays(read(mean), read(std))
        if mean.ndim > 1 or not (np.isfinite([mean, std]).all() and (std > 0).all()):
            wanted = "a finite mean and a positive std, each a number or a vector,"
            raise ValueError(self._needs(wanted, (mean.tolist(), std.tolist())))
        self._keep(Layout([], None), {"mean": mean.tolist(), "std": std.tolist(), "gaps": []})

    @property
    def mean(self) -> Array:
        """The mean of each feature, in float64."""
        return self._known()[1].mean.copy()

    @property
    def std(self) -> Array:
        """The standard deviation of each feature, or 1 for one that never varied."""
        return self._known()[1].std.copy()

    def __call__(self, x: Any) -> Array:
        layout, (mean, std, gaps) = self._known()
        is_whole_array = layout.columns == layout.frame and not _has_names(x)
        x = as_array(x) if is_whole_array else _joined(self._parts(x, layout), layout)
        if mean.ndim and x.shape[-1:] != mean.shape:
            raise self._misfit(f"inputs of shape (..., {len(mean)})", x.shape)
        if x.dtype.kind in "iu" and x.dtype.itemsize > 2:  # float32 would round a timestamp
            whole = np.rint(mean)
            x, mean = cast(x, np.int64) - whole.astype(np.int64), mean - whole
        dtype = x.dtype if kind_of(x.dtype) == "f" else SINGLE
        x = cast(x, wide := wide_dtype(dtype))
        is_missing = np.isnan(x)
        y = np.where(is_missing, 0, (x - mean.astype(wide)) / std.astype(wide))
        if self.mark_missing and mean.ndim and len(gaps):
            y = np.concatenate([y, cast(is_missing[..., gaps], wide)], axis=-1)
        return cast(y, dtype)

    def _ready(self, facts: dict[str, Any]) -> _Statistics:
        mean, std = (np.array(facts[name], np.float64) for name in ("mean", "std"))
        return _Statistics(mean, std, np.array(facts["gaps"], np.int64))

    def _learn(self, batches: Iterator[list[Array]], layout: Layout) -> dict[str, Any]:
        moments = None
        for parts in batches:
            x = read(_joined(parts, layout))
            shape = x.shape[1:][-1:]
            moments = moments or _Moments(shape)
            if shape != moments.shape:
                raise ShapeError(f"Standardise met {moments.shape} features, and then {shape}.")
            rows = x.reshape(-1, *shape or (1,))
            if x.dtype.kind == "c" or np.isinf(rows).any():
                place = int(np.isinf(rows).any(axis=0).argmax())
                where = f"column {layout.names[place]!r}" if layout.names else f"feature {place}"
                raise ValueError(
                    f"Standardise needs finite, real numbers, but {where} holds others. "
                    "Write NaN for a missing value."
                )
            moments.add(rows)
        assert moments is not None
        if self.mark_missing and not moments.shape:
            raise ShapeError("mark_missing adds features, so it needs inputs of shape (..., 1).")
        return moments.facts()


class _Moments:
    """Merges those of each batch (Chan, Golub and LeVeque), which a large mean cannot swamp."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.rows = shape, 0
        self.count, self.mean, self.squares = np.zeros((3, *(shape or (1,))))
        self.low, self.high = self.mean + np.inf, self.mean - np.inf

    def add(self, rows: Array) -> None:
        x = np.array(rows.T, np.float64, order="C")  # so that each sum runs along memory
        self.low = np.fmin(self.low, np.fmin.reduce(x, axis=1, initial=np.inf))
        self.high = np.fmax(self.high, np.fmax.reduce(x, axis=1, initial=-np.inf))
        count = np.count_nonzero(x == x, axis=1)
        mean = np.nansum(x, axis=1) / np.maximum(count, 1)
        shift, share = mean - self.mean, count / np.maximum(self.count + count, 1)
        self.squares += np.nansum((x - mean[:, None]) ** 2, axis=1) + shift**2 * self.count * share
        self.mean += shift * share
        self.count += count
        self.rows += len(rows)

    def facts(self) -> dict[str, Any]:
        varies = self.low < self.high  # a constant's variance is rounding error, not quite 0
        std = np.where(varies, np.sqrt(self.squares / np.maximum(self.count, 1)), 1)
        return {
            "mean": np.where(self.low == self.high, self.low, self.mean)
            .reshape(self.shape)
            .tolist(),
            "std": std.reshape(self.shape).tolist(),
            "gaps": np.flatnonzero(self.count < self.rows).tolist(),
        }


def _has_names(x: Any) -> bool:
    return is_frame(x) or isinstance(x, dict) or hasattr(type(x), "names")


def _joined(parts: list[Array], layout: Layout) -> Array:
    numbers = list(map(_as_numbers, parts, layout.names or [""]))
    return np.stack(numbers, axis=-1) if isinstance(layout.columns, list) else numbers[0]


def _as_numbers(x: Array, name: str) -> Array:
    """Also take Python's own numbers, with ``None`` for a gap, as in a row that came as JSON."""
    if x.dtype.hasobject and all(isinstance(n, Real | None) for n in x.flat):
        return np.asarray(x, np.float64)
    if name and kind_of(x.dtype) not in "fiubc":
        raise Table.of(np.asarray(x), [name], [x.dtype]).refusal()
    return as_array(x)

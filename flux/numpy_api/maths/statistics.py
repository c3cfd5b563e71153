"""Weighted means, covariances, ranges and counts; medians, quantiles and percentiles."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from flux.core.box import Box, fetched, widest_float
from flux.core.operands import as_array
from flux.dtypes import kind_of
from flux.numpy_api.arrays.sorting import as_lanes
from flux.numpy_api.reductions_and_products import Axis, axes_of, inexact
from flux.numpy_api.table import Unsupported, implements
from flux.ops.checks import INDEX, Require
from flux.ops.elementwise import cast, copy
from flux.ops.gathering import ScatterAdd
from flux.ops.maths.sorting import ArgSort
from flux.ops.reductions import Sum
from flux.ops.shapes import broadcast, move_axes, reshape
from flux.tree.leaves import Array, Shape

_some_weight = Require(ZeroDivisionError, "Weights sum to zero, can't be normalized")
_not_negative = Require(ValueError, "fweights and aweights cannot be negative")
_whole = Require(TypeError, "fweights must be integer")


@implements(np.ptp)
def ptp(a: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    """Ties for the greatest, or for the least, share the gradient equally."""
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.average)
def average(
    a: Array, axis: Axis = None, weights: Array = None, returned: bool = False, **options: Any
) -> Any:
    a = as_array(a)
    if weights is None:
        mean = np.mean(a, axis, **options)
        total = mean.dtype.type(a.size / max(mean.size, 1))
    else:
        weights = _spread(as_array(weights), a, axis)
        dtype = np.result_type(a.dtype, weights.dtype, *["f8"] * (a.dtype.kind in "biu"))
        total = np.sum(weights, axis, dtype, **options)
        _some_weight(total != 0)
        mean = np.sum(cast(a, dtype) * weights, axis, **options) / total
    return (mean, broadcast(total, mean.shape).copy()) if returned else mean


def _spread(weights: Array, a: Array, axis: Axis) -> Array:
    """Give weights that cover only ``axis`` the other axes of ``a``."""
    if weights.shape == a.shape:
        return weights
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    axes = normalize_axis_tuple(axis, a.ndim)
    if weights.shape != tuple(a.shape[axis] for axis in axes):
        raise ValueError(f"Weights of shape {weights.shape} do not fit axes {axes} of {a.shape}.")
    padded = reshape(weights, weights.shape + (1,) * (a.ndim - len(axes)))
    return np.moveaxis(padded, range(len(axes)), axes)


@implements(np.cov)
def cov(
    m: Array,
    y: Array = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Array = None,
    aweights: Array = None,
    *,
    dtype: Any = None,
) -> Array:
    if ddof is not None and ddof != int(ddof):
        raise ValueError("ddof must be integer")
    lost = int(not bias if ddof is None else ddof)
    rows = np.concatenate([_variables(as_array(x), rowvar) for x in (m, y) if x is not None])
    rows = cast(rows, np.promote_types(rows.dtype, np.float64) if dtype is None else dtype)
    count = rows.shape[1]
    if fweights is None and aweights is None:
        weighted = centred = rows - np.mean(rows, 1, keepdims=True)
        freedom = max(count - lost, 0)
    else:
        repeats, trust = _weights(fweights, count), _weights(aweights, count)
        _whole(repeats == np.rint(repeats))
        weights = repeats * trust
        centred = rows - cast(average(rows, 1, weights, keepdims=True), rows.dtype)
        weighted, total = centred * weights, np.sum(weights)
        freedom = np.maximum(total - lost * np.sum(weights * trust) / total, 0)
    return np.squeeze(np.dot(centred, np.conjugate(weighted).T) / freedom)


def _variables(x: Array, rowvar: bool) -> Array:
    """Return a matrix with a row for each variable."""
    if x.ndim > 2:
        raise ValueError(f"cov takes at most 2 dimensions, but got shape {x.shape}")
    if x.ndim < 2:
        return reshape(x, (1, x.size))
    if len(x) == 0 or (len(x) == 1 and not rowvar):  # NumPy's versions read these differently
        raise Unsupported(f"of shape {x.shape}")
    return x if rowvar else x.T


def _weights(given: Array, count: int) -> Array:
    weights = np.ones(count) if given is None else cast(as_array(given), np.float64)
    if weights.shape != (count,):
        raise RuntimeError(f"{count} observations cannot take weights of shape {weights.shape}")
    _not_negative(~(weights < 0))
    return weights


@implements(np.corrcoef)
def corrcoef(x: Array, y: Array = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    c = cov(x, y, rowvar, dtype=dtype)
    if c.ndim == 0:
        return c / c
    spread = np.sqrt(np.real(np.ravel(c)[:: len(c) + 1]))
    r = c / spread[:, None] / spread
    return r if r.dtype.kind == "c" else np.where(abs(r) > 1, np.sign(r), r)[()]


@implements(np.bincount)
def bincount(x: Array, weights: Array = None, minlength: int = 0) -> Array:
    """Differentiates in ``weights``."""
    if weights is None:
        raise Unsupported("without weights")
    length = len(np.bincount(fetched(x), minlength=minlength))
    x, weights = as_array(x), as_array(weights)
    if x.shape != weights.shape:
        raise ValueError("The weights and list don't have the same length.")
    if weights.dtype.kind == "c":
        raise TypeError("bincount takes real weights")
    return ScatterAdd((length,))(cast(weights, np.float64), cast(x, INDEX))


Rank = Callable[[Array, Array], Array]
"""From a count and a fraction, the place among the sorted entries. It may lie between two."""


def _plotting_position(offset: float, gain: float) -> Rank:
    return lambda n, q: n * q + (offset + q * gain) - 1


_PICKING: dict[str, Rank] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
}
_RANKS: dict[str, Rank] = {
    **_PICKING,
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": lambda n, q: (np.ceil(n * q - 1) + np.floor(n * q)) / 2,
    "interpolated_inverted_cdf": _plotting_position(0, 0),
    "hazen": _plotting_position(1 / 2, 0),
    "weibull": _plotting_position(0, 1),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 1 / 4),
}


class Sample:
    """The lanes of an array along some axes, from which to read entries by rank."""

    def __init__(self, a: Array, axis: Axis, keepdims: bool, skips_nan: bool) -> None:
        if a.size == 0 or a.dtype.kind == "c":
            raise Unsupported("of an empty or complex array")
        axes = axes_of(a, axis)
        self.lanes = as_lanes(a, axes)
        self.order = ArgSort(-1)(self.lanes)  # NaN comes last
        self.shape = Sum(axes).kept(a.shape) if keepdims else self.lanes.shape[:-1]
        self.spoils = kind_of(a.dtype) == "f" and not skips_nan
        self.count: Array = np.full((1,) * self.lanes.ndim, self.lanes.shape[-1])
        if skips_nan:  # a lane of nothing else keeps one NaN, which is its result
            self.count = np.maximum(np.sum(~np.isnan(self.lanes), -1, keepdims=True), 1)

    def __getitem__(self, ranks: Array) -> Array:
        places = np.take_along_axis(self.order, cast(ranks, INDEX), -1)
        return np.take_along_axis(self.lanes, places, -1)

    def result(self, found: Array, front: Shape) -> Array:
        """Arrange what was ``found`` for each lane, with its last axis in ``front``."""
        if self.spoils:
            found = np.where(~np.isnan(self[self.count - 1]), found, np.nan)
        return copy(reshape(move_axes(found, (found.ndim - 1,), 0), front + self.shape))


def _enter_median(original: Any, skips_nan: bool) -> None:
    @implements(original)
    def median(
        a: Array, axis: Axis = None, overwrite_input: bool = False, keepdims: bool = False
    ) -> Array:
        """Equal entries are ranked in their order, and the middle one or two get the gradient."""
        sample = Sample(cast(a, inexact(a.dtype)), axis, keepdims, skips_nan)
        low, high = sample[(sample.count - 1) // 2], sample[sample.count // 2]
        return sample.result(np.where(sample.count % 2 == 1, low, low / 2 + high / 2), ())


def _enter_quantile(original: Any, whole: int, skips_nan: bool) -> None:
    in_range = Require(ValueError, f"{original.__name__} needs q in the range [0, {whole}]")

    @implements(original)
    def quantile(
        a: Array,
        q: Array,
        axis: Axis = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        weights: Array = None,
    ) -> Array:
        """Equal entries are ranked in their order. On an entry, the slope in ``q`` is that above.

        Neither ``weights`` nor the method ``closest_observation`` is covered.
        """
        if weights is not None or method not in _RANKS:
            raise Unsupported(f"with method={method!r}" if weights is None else "with weights=")
        a = as_array(a)
        sample = Sample(a, axis, keepdims, skips_nan)
        # The result's dtype depends on NumPy's version, so ask it.
        stand_in = np.zeros(q.shape, q.dtype) if isinstance(q, Box) else q
        dtype = original(np.zeros(1, a.dtype), stand_in, method=method).dtype
        q = as_array(q)
        in_range((q >= 0) & (q <= whole))
        fractions = reshape(q / whole, (q.size,))
        found = _at_fractions(sample, fractions, method, dtype)
        return sample.result(found, q.shape)


def _at_fractions(sample: Sample, q: Array, method: str, dtype: Any) -> Array:
    if q.dtype == np.float64 and isinstance(sample.count, Box):  # so the ranks are on its device
        q = cast(q, widest_float(sample.count))
    count = cast(sample.count, q.dtype if q.dtype.itemsize > 2 else np.float32)
    rank = _RANKS[method](count, q)
    rank = np.where(rank >= 0, np.where(rank < count - 1, rank, count - 1), 0)
    if method in _PICKING:
        return cast(sample[rank], dtype)
    below = np.floor(rank)
    low, high = cast(sample[below], dtype), cast(sample[np.minimum(below + 1, count - 1)], dtype)
    # From the nearer end, so that the result is exact at both.
    is_low = rank - below < 0.5
    step = cast(rank - np.where(is_low, below, below + 1), dtype)
    return np.where(is_low, low, high) + (high - low) * step


_enter_median(np.median, skips_nan=False)
_enter_median(np.nanmedian, skips_nan=True)
_enter_quantile(np.quantile, 1, skips_nan=False)
_enter_quantile(np.nanquantile, 1, skips_nan=True)
_enter_quantile(np.percentile, 100, skips_nan=False)
_enter_quantile(np.nanpercentile, 100, skips_nan=True)

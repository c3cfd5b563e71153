"""Pooling layers, on inputs of shape ``(N, *space, C)``.

A window or size is a tuple with an entry for each spatial axis, or one integer for all of them.
With ``lengths``, the first of those axes is time, and the padding along it is ignored.
"""

from collections.abc import Callable
from typing import Any, Never

import numpy as np

from flux.core.operands import as_array
from flux.functional.activations.common import as_floats
from flux.functional.geometry import Geometry, per_axis
from flux.functional.lengths import (
    before_windows,
    count_windows,
    lowest,
    max_within,
    mean_within,
    real_steps,
)
from flux.functional.pooling import (
    Pool,
    adaptive_pool,
    first_max,
    global_pool,
    maxpool,
    meanpool,
    pool_geometry,
)
from flux.layers.common import Builtin, as_setting
from flux.numpy_api.reductions_and_products import mean_
from flux.tree.leaves import Array
from flux.tree.shape_errors import LayerShapeError


class _Pool(Builtin):
    def __init__(
        self, window: Any, /, *misplaced: Never, padding: Any = 0, stride: Any = None
    ) -> None:
        if misplaced:
            name = type(self).__name__
            raise TypeError(
                f"{name} takes just the window by position. Pass {name}({window}, "
                f"stride={misplaced[0]}), or a tuple for a window with a size for each axis."
            )
        self.window, self.padding, self.stride = as_setting((window, padding, stride))
        if np.ndim(window):  # otherwise the input decides how many axes there are
            pool_geometry(type(self).__name__, window, padding, stride, len(window))
        else:
            per_axis(type(self).__name__, "window", window, 1)

    def output_lengths(self, lengths: Array) -> Array:
        """Return the length of the output that each sequence would give alone."""
        return count_windows(lengths, self._geometry(), self.padding)

    def _geometry(self) -> Geometry:
        """Return that of the time axis, at least, with no input to count the axes of."""
        sizes = [len(x) for x in (self.window, self.stride, self.padding) if isinstance(x, tuple)]
        name, rank = type(self).__name__, next(iter(sizes), 1)
        return pool_geometry(name, self.window, self.padding, self.stride, rank)

    def _filled(self, x: Array, lengths: Array, fill: Any) -> Array:
        geometry = self._geometry()
        if isinstance(self.padding, tuple) and len(geometry.size) != x.ndim - 2:
            raise self._misfit("a window with a size for each axis, to use lengths,", self.window)
        return self._blaming(before_windows, x, lengths, geometry, self.padding, fill)


class MaxPool(_Pool):
    """The maximum of each window, ignoring padding. ``stride`` defaults to ``window``."""

    def __call__(self, x: Array, *, lengths: Array = None) -> Array:
        settings = self.window, self.padding, self.stride
        if lengths is None:
            return self._blaming(maxpool, x, *settings)
        x = as_array(x)
        y = self._blaming(maxpool, self._filled(x, lengths, lowest(x)), *settings)
        return np.where(real_steps(y, self.output_lengths(lengths)), y, 0)


class MeanPool(_Pool):
    """The mean of each window. Padding counts as zeros, unless ``count_include_pad`` is false."""

    def __init__(
        self,
        window: Any,
        /,
        *misplaced: Never,
        padding: Any = 0,
        stride: Any = None,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(window, *misplaced, padding=padding, stride=stride)
        self.count_include_pad = count_include_pad

    def __call__(self, x: Array, *, lengths: Array = None) -> Array:
        settings = self.window, self.padding, self.stride
        if lengths is None:
            return self._blaming(meanpool, x, *settings, self.count_include_pad)
        x = as_floats(x)
        y = self._blaming(meanpool, self._filled(x, lengths, 0), *settings)
        if self.count_include_pad:
            return y
        share = meanpool(self._filled(np.ones_like(x[..., :1]), lengths, 0), *settings)
        return y / np.where(share > 0, share, 1)


class _AdaptivePool(Builtin):
    def __init__(self, size: Any, /) -> None:
        per_axis(type(self).__name__, "size", size, np.size(size))
        self.size = as_setting(size)

    def _pooled(self, pool: Pool, x: Array, lengths: Array | None) -> Array:
        if lengths is not None:
            raise LayerShapeError(
                "cannot ignore padding, as its windows depend on the length. With lengths, use "
                "flux.GlobalMeanPool or flux.GlobalMaxPool.",
                self,
            )
        return self._blaming(adaptive_pool, pool, x, self.size)


class AdaptiveMaxPool(_AdaptivePool):
    """Max pooling to a given spatial ``size``, whatever the input's, with PyTorch's windows."""

    def __call__(self, x: Array, *, lengths: None = None) -> Array:
        return self._pooled(first_max, as_array(x), lengths)


class AdaptiveMeanPool(_AdaptivePool):
    """Mean pooling to a given spatial ``size``, whatever the input's, with PyTorch's windows."""

    def __call__(self, x: Array, *, lengths: None = None) -> Array:
        return self._pooled(mean_, as_floats(x), lengths)


class _GlobalPool(Builtin):
    def __init__(self, *, keepdims: bool = False) -> None:
        self.keepdims = keepdims

    def output_lengths(self, lengths: Array) -> Array:
        """Return ones if the time axis is kept, and else the lengths as they were."""
        return np.minimum(lengths, 1) if self.keepdims else lengths

    def _within(self, pool: Callable[..., Array], x: Array, lengths: Array) -> Array:
        real = self._blaming(real_steps, x, lengths)
        return self._blaming(global_pool, lambda x, axes: pool(x, real, axes), x, self.keepdims)


class GlobalMaxPool(_GlobalPool):
    """The maximum over all spatial axes, which are dropped unless ``keepdims`` is set."""

    def __call__(self, x: Array, *, lengths: Array = None) -> Array:
        """With ``lengths``, take only each sequence's real steps. An empty one gives zeros."""
        if lengths is not None:
            return self._within(max_within, as_array(x), lengths)
        return self._blaming(global_pool, first_max, as_array(x), self.keepdims)


class GlobalMeanPool(_GlobalPool):
    """The mean over all spatial axes, which are dropped unless ``keepdims`` is set."""

    def __call__(self, x: Array, *, lengths: Array = None) -> Array:
        """With ``lengths``, take only each sequence's real steps. An empty one gives zeros."""
        if lengths is not None:
            return self._within(mean_within, as_floats(x), lengths)
        return self._blaming(global_pool, mean_, as_floats(x), self.keepdims)

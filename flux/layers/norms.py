"""Layers that centre and scale their input. Channels are the last axis."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from flux.core.trace import pure
from flux.errors import ShapeError
from flux.functional.activations.common import Activation, as_floats, identity
from flux.functional.initialisers import Initialiser, ones32, zeros32
from flux.functional.lengths import moments_within, real_steps
from flux.functional.norms import (
    by_groups,
    by_mean_square,
    by_statistics,
    moments,
    normalise,
    rescaled,
    scaled,
    standardised,
    widened,
)
from flux.layers.common import Builtin, cast_like
from flux.layers.inferring import infers
from flux.ops.elementwise import cast
from flux.tree.buffer import Buffer
from flux.tree.leaves import Array, Shape
from flux.tree.modes import is_training
from flux.tree.shape_errors import LayerShapeError


class _Norm(Builtin):
    """``act(normalised(x) * gain + bias)``, in the gain's dtype or, with no gain, the input's."""

    gain: Array | None
    bias: Array | None

    def __init__(self, act: Activation, affine: bool, eps: float) -> None:
        self.act = self._checked_act(act)
        self.affine = bool(affine)
        self.eps = self._checked_number("eps", eps, highest=math.inf)

    def _checked_number(self, name: str, number: Any, highest: float) -> float:
        if not (isinstance(number, Real) and 0 <= float(number) <= highest):
            span = "of at least 0" if highest == math.inf else f"from 0 to {highest}"
            raise ValueError(self._needs(f"a number {span} for {name}", number))
        return float(number)


def _applied(x: Array, gain: Array, bias: Array, normalised: Callable[[Array], Array]) -> Array:
    x = as_floats(x) if gain is None else cast_like(gain, x)
    y = normalised(widened(x))
    return cast(y if gain is None and bias is None else rescaled(y, gain, bias), x.dtype)


@pure
def _over_features(
    x: Array, gain: Array, bias: Array, features: Shape, eps: float, centres: bool
) -> Array:
    def normalised(x: Array) -> Array:
        if x.shape[-len(features) :] != features:
            wanted = ", ".join(map(str, features))
            raise ShapeError(f"needs inputs of shape (..., {wanted}) but got {x.shape}.")
        return (normalise if centres else by_mean_square)(x, tuple(range(-len(features), 0)), eps)

    return _applied(x, gain, bias, normalised)


class _FeatureNorm(_Norm):
    """Normalises each example over its last axes, which have the shape ``features``."""

    _centres: bool

    def __init__(self, shape: Shape, act: Activation, affine: bool, bias: bool, eps: float) -> None:
        self.features = self._checked_shape(shape)
        self.gain = ones32(*shape) if affine else None
        self.bias = zeros32(*shape) if affine and bias else None
        super().__init__(act, affine, eps)

    def __call__(self, x: Array) -> Array:
        try:
            y = _over_features(x, self.gain, self.bias, self.features, self.eps, self._centres)
        except ShapeError as error:
            raise LayerShapeError(str(error), self) from None
        return self.act(y)

    def __repr__(self) -> str:
        return self._spelled(*self.features, bias=self.gain is None or self.bias is not None)


class LayerNorm(_FeatureNorm):
    """``act((x - mean) / sqrt(variance + eps) * gain + bias)``, over the last axes of ``x``.

    Those axes, ``gain`` and ``bias`` have the given ``shape``. ``affine=False`` leaves out both
    parameters, and ``bias=False`` the bias. It acts the same in training and in testing.
    """

    _centres = True

    @infers("shape")
    def __init__(
        self,
        *shape: Any,
        act: Activation = identity,
        affine: bool = True,
        bias: bool = True,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(shape, act, affine, bias, eps)


class RMSNorm(_FeatureNorm):
    """``act(x / sqrt(mean(x ** 2) + eps) * gain)``, over the last axes of ``x``.

    Those axes and ``gain`` have the given ``shape``. ``affine=False`` leaves out the gain.
    """

    _centres = False

    @infers("shape")
    def __init__(
        self, *shape: Any, act: Activation = identity, affine: bool = True, eps: float = 1e-5
    ) -> None:
        super().__init__(shape, act, affine, False, eps)


class _ChannelNorm(_Norm):
    """Takes a batch, and has one bias and one gain for each channel."""

    _needs_space = False

    def __init__(
        self,
        channels: int,
        act: Activation,
        init_bias: Initialiser,
        init_gain: Initialiser,
        affine: bool,
        eps: float,
    ) -> None:
        self._require_sizes(channels=channels)
        self.channels = int(channels)
        self.bias = self.gain = None
        if affine:
            self.gain = self._drawn(init_gain, channels)
            self.bias = cast(self._drawn(init_bias, channels), self.gain.dtype)
        super().__init__(act, affine, eps)

    def __call__(self, x: Array, *, lengths: Array = None) -> Array:
        """With ``lengths``, the padding along the second axis is left out of the statistics."""

        def normalised(x: Array) -> Array:
            self._check(x.shape)
            if lengths is None or x.ndim == 2:  # such as after a global pool
                return self._normalised(x)
            real = self._blaming(real_steps, x, lengths)
            return self._normalised_within(np.where(real, x, 0), real)

        return self.act(_applied(x, self.gain, self.bias, normalised))

    def _normalised(self, x: Array) -> Array:
        raise NotImplementedError

    def _normalised_within(self, x: Array, real: Array) -> Array:
        raise NotImplementedError

    def _check(self, given: Shape) -> None:
        if len(given) >= 2 + self._needs_space and given[-1] == self.channels:
            return
        hint = ""
        if given[-1:] == (self.channels,):
            hint = "It needs an axis between those two." if given[1:] else "Add the batch axis."
        elif given[1:2] == (self.channels,):
            hint = "Channels are the last axis, so use np.moveaxis(x, 1, -1)."
        raise self._misfit(f"inputs of shape (batch, ..., {self.channels})", given, hint)


class GroupNorm(_ChannelNorm):
    """Normalises each example over each of ``groups`` runs of adjacent channels, and over space.

    Then comes ``act(y * gain + bias)``, with one of each for every channel unless
    ``affine=False``. It acts the same in training and in testing.
    """

    @infers("channels")
    def __init__(
        self,
        channels: Any,
        groups: int,
        /,
        act: Activation = identity,
        *,
        init_bias: Initialiser = zeros32,
        init_gain: Initialiser = ones32,
        affine: bool = True,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(channels, act, init_bias, init_gain, affine, eps)
        self._require_sizes(groups=groups)
        if channels % groups:
            raise ValueError(
                f"{type(self).__name__}(channels, groups) needs channels to be a multiple of "
                f"groups but got {channels} channels and {groups} groups."
            )
        self.groups = int(groups)

    def _normalised_within(self, x: Array, real: Array) -> Array:
        grouped = x.reshape(*x.shape[:-1], self.groups, self.channels // self.groups)
        mean, variance = moments_within(grouped, real[..., None], (*range(1, x.ndim - 1), x.ndim))
        return scaled(grouped - mean, variance, self.eps).reshape(x.shape)

    def _normalised(self, x: Array) -> Array:
        return by_groups(x, self.groups, self.eps)


class _TrackingNorm(_ChannelNorm):
    """Normalises each channel by its own statistics, and can keep running ones for testing."""

    mean: Buffer | None
    variance: Buffer | None

    def _track(self, track_stats: bool, momentum: float) -> None:
        self.track_stats = bool(track_stats)
        self.momentum = self._checked_number("momentum", momentum, highest=1)
        self.mean = Buffer(zeros32(self.channels)) if track_stats else None
        self.variance = Buffer(ones32(self.channels)) if track_stats else None

    def _axes(self, given: Shape) -> Shape:
        """Return the axes that statistics are taken over, which must hold several values."""
        raise NotImplementedError

    def _normalised(self, x: Array) -> Array:
        if self.mean is None or self.variance is None:
            return normalise(x, self._axes(x.shape), self.eps)
        if not is_training(self):
            mean, variance = cast(self.mean.value, x.dtype), cast(self.variance.value, x.dtype)
            return by_statistics(x, mean, variance, self.eps)
        axes = self._axes(x.shape)
        count = math.prod(x.shape[axis] for axis in axes)
        mean, variance = moments(x, axes)
        self._blend(self.mean, mean)
        self._blend(self.variance, variance * (count / (count - 1)))
        return standardised(x, mean, variance, axes, self.eps)

    def _normalised_within(self, x: Array, real: Array) -> Array:
        if self.mean is not None and not is_training(self):
            return self._normalised(x)
        axes = self._axes(x.shape)
        mean, variance = moments_within(x, real, axes)
        if self.mean is not None and self.variance is not None:
            count = np.sum(cast(real, x.dtype), axes, keepdims=True) * math.prod(x.shape[2:-1])
            self._blend(self.mean, mean)
            self._blend(self.variance, variance * (count / np.maximum(count - 1, 1)))
        return scaled(x - mean, variance, self.eps)

    def _blend(self, running: Buffer, measured: Array) -> None:
        if measured.size:
            old, new = running.value, np.mean(measured.reshape(-1, self.channels), axis=0)
            wide = widened(old)
            # A plain number times the old array would be a launch outside a compiled step's plan.
            blend = np.full_like(new, 1 - self.momentum, wide.dtype) * wide + self.momentum * new
            # One bad batch, whose update the user may skip, must not spoil every later prediction.
            running.value = cast(np.where(np.isfinite(blend), blend, wide), old.dtype)


class BatchNorm(_TrackingNorm):
    """``act((x - mean) / sqrt(variance + eps) * gain + bias)``, for each channel of a batch.

    Training uses the batch's statistics, and moves the buffers ``mean`` and ``variance`` towards
    them by the fraction ``momentum``; the running variance is the unbiased one. Testing uses the
    buffers. With ``track_stats=False`` there are none, and both modes use the batch's.
    """

    @infers("channels")
    def __init__(
        self,
        channels: Any,
        /,
        act: Activation = identity,
        *,
        init_bias: Initialiser = zeros32,
        init_gain: Initialiser = ones32,
        affine: bool = True,
        track_stats: bool = True,
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        super().__init__(channels, act, init_bias, init_gain, affine, eps)
        self._track(track_stats, momentum)

    def _axes(self, given: Shape) -> Shape:
        if math.prod(given[:-1]) < 2:
            wanted = "more than one value per channel for a batch's statistics"
            hint = "If this is a short last batch, pass drop_last=True to the DataLoader."
            raise self._misfit(wanted, given, hint)
        return tuple(range(len(given) - 1))


class InstanceNorm(_TrackingNorm):
    """Normalises each channel of each example over the axes between batch and channels.

    The options are ``BatchNorm``'s, but by default there are no parameters and no buffers. If
    statistics are tracked, they follow the average over the batch and are used in testing.
    """

    _needs_space = True

    @infers("channels")
    def __init__(
        self,
        channels: Any,
        /,
        act: Activation = identity,
        *,
        init_bias: Initialiser = zeros32,
        init_gain: Initialiser = ones32,
        affine: bool = False,
        track_stats: bool = False,
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        super().__init__(channels, act, init_bias, init_gain, affine, eps)
        self._track(track_stats, momentum)

    def _axes(self, given: Shape) -> Shape:
        if math.prod(given[1:-1]) < 2:
            raise self._misfit("more than one value per channel in each example", given)
        return tuple(range(1, len(given) - 1))

"""Convolutional layers, on inputs of shape ``(N, *space, C)``."""

import functools
import inspect
from typing import Any, cast

import numpy as np

from flux.dtypes import kind_of
from flux.functional.activations.common import Activation, as_floats, identity
from flux.functional.convolution import checked_kernel, conv, conv_transpose, require_groups
from flux.functional.geometry import Geometry, per_axis
from flux.functional.initialisers import Initialiser, glorot_uniform
from flux.functional.lengths import before_windows, count_spread, count_windows, real_steps
from flux.functional.norms import rescaled
from flux.habits import unknown_keyword
from flux.layers.common import Builtin, as_setting, cast_like
from flux.layers.inferring import F, infers
from flux.tree.layer import Layer
from flux.tree.leaves import Array, Shape, is_array


def _infers_inputs(init: F) -> F:
    """After a weight, the second argument is the bias, where ``None`` stands for no size."""
    inferring = infers("inputs")(init)

    @functools.wraps(inferring)
    def constructor(layer: Layer, /, *args: Any, **options: Any) -> None:
        # Options that are only passed on would be checked no sooner than the layer is built.
        known = {name for f in (Conv.__init__, init) for name in inspect.signature(f).parameters}
        if unknown := options.keys() - known:
            raise unknown_keyword(f"{type(layer).__name__}()", sorted(unknown))
        (init if args and _is_weight(args[0]) else inferring)(layer, *args, **options)

    return cast(F, constructor)


def _is_weight(kernel: Any) -> bool:
    return is_array(kernel) and kind_of(kernel.dtype) in "fc"


class Conv(Builtin):
    """``act(conv(x, weight) + bias)``: a cross-correlation, as in PyTorch and Keras.

    ``Conv(kernel, in, out, act)`` draws a ``weight`` of shape ``(*kernel, in // groups, out)``;
    the length of ``kernel`` is the number of spatial axes. ``Conv(weight, bias, act=act)`` keeps
    the arrays that it is given. ``padding`` is an integer, an integer or a ``(low, high)`` pair
    for each axis, or ``"same"``. ``flip=True`` reverses the kernel, as Flux.jl does.
    """

    _is_transposed = False

    @_infers_inputs
    def __init__(
        self,
        kernel: Any,
        inputs: Any = None,
        outputs: Any = None,
        /,
        act: Activation = identity,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        flip: bool = False,
        bias: bool | Array = True,
        init: Initialiser = glorot_uniform,
    ) -> None:
        name = type(self).__name__
        if _is_weight(kernel):
            self.weight = as_floats(checked_kernel(name, kernel, groups))
            bias, act = bias if inputs is None else inputs, act if outputs is None else outputs
        else:
            size = self._checked_size(kernel)
            self._require_sizes(inputs=inputs, outputs=outputs)
            require_groups(name, groups, inputs, outputs)
            grouped, whole = (outputs, inputs) if self._is_transposed else (inputs, outputs)
            self.weight = self._drawn(init, *size, grouped // groups, whole)
        self.groups = groups
        self.bias = self._bias_for(bias, self.weight.dtype, self.channels[1])
        self.act = self._checked_act(act)
        settings = as_setting((stride, padding, dilation, flip))
        self.stride, self.padding, self.dilation, self.flip = settings
        self._geometry()  # fails early

    def __call__(self, x: Array, *, lengths: Array = None) -> Array:
        """With ``lengths``, the first spatial axis is time, and its padding counts as zeros."""
        x = cast_like(self.weight, x)
        y = self._convolved(x if lengths is None else self._blaming(self._cleared, x, lengths))
        return self.act(y if self.bias is None else rescaled(y, None, self.bias))

    def output_lengths(self, lengths: Array) -> Array:
        """Return the length of the output that each sequence would give alone."""
        return count_windows(lengths, self._geometry(), self.padding)

    def __repr__(self) -> str:
        if self.groups is None:  # in a gradient
            return Layer.__repr__(self)
        groups = 1 if isinstance(self, DepthwiseConv) else self.groups  # it takes no groups=
        return self._spelled(self.weight.shape[:-2], *self.channels, groups=groups)

    def _checked_size(self, kernel: Any) -> Shape:
        if np.ndim(kernel) != 1 or not len(kernel):
            wanted = "its kernel as a tuple with a size for each spatial axis"
            example = "such as (3, 3) for images or (3,) for sequences"
            raise TypeError(self._needs(f"{wanted}, {example},", kernel))
        return per_axis(type(self).__name__, "kernel", kernel, len(kernel))

    def _convolved(self, x: Array) -> Array:
        settings = self.stride, self.padding, self.dilation, self.groups, self.flip
        return self._blaming(conv, x, self.weight, *settings)

    def _geometry(self) -> Geometry:
        size = self.weight.shape[:-2]
        return Geometry.of(type(self).__name__, size, self.stride, self.padding, self.dilation)

    def _cleared(self, x: Array, lengths: Array) -> Array:
        return before_windows(x, lengths, self._geometry(), self.padding, 0)

    @property
    def channels(self) -> tuple[int, int]:
        """The numbers of input and output channels."""
        grouped, whole = self.weight.shape[-2] * self.groups, self.weight.shape[-1]
        return (whole, grouped) if self._is_transposed else (grouped, whole)


class DepthwiseConv(Conv):
    """A ``Conv`` that filters each input channel alone. ``out`` is a multiple of ``in``."""

    @_infers_inputs
    def __init__(
        self, kernel: Any, inputs: Any, outputs: int, /, act: Activation = identity, **options: Any
    ) -> None:
        self._require_sizes(inputs=inputs, outputs=outputs)
        if "groups" in options:
            raise TypeError("DepthwiseConv has a group for each input. To choose groups, use Conv.")
        if outputs % inputs:
            raise ValueError(self._needs(f"a multiple of its {inputs} inputs as outputs", outputs))
        super().__init__(kernel, inputs, outputs, act, groups=inputs, **options)


class ConvTranspose(Conv):
    """The adjoint of a ``Conv``; it upsamples. Its ``weight`` is ``(*kernel, out // groups, in)``.

    It takes ``Conv``'s arguments. An axis of length n becomes one of length ``(n - 1) * stride +
    dilation * (kernel - 1) + 1 - low - high + outpad``, or with ``padding="same"``, of
    ``n * stride + outpad``.
    """

    _is_transposed = True

    @_infers_inputs
    def __init__(
        self, kernel: Any, inputs: Any = None, /, *args: Any, outpad: Any = 0, **options: Any
    ) -> None:
        super().__init__(kernel, inputs, *args, **options)
        per_axis("ConvTranspose", "outpad", outpad, self.weight.ndim - 2, least=0)
        self.outpad = as_setting(outpad)

    def output_lengths(self, lengths: Array) -> Array:
        """Return the length of the output that each sequence would give alone."""
        return count_spread(lengths, self._geometry(), self.padding, np.ravel(self.outpad)[0])

    def _cleared(self, x: Array, lengths: Array) -> Array:
        return np.where(real_steps(x, lengths), x, 0)

    def _convolved(self, x: Array) -> Array:
        settings = self.stride, self.padding, self.outpad, self.dilation, self.groups
        return self._blaming(conv_transpose, x, self.weight, *settings, self.flip)

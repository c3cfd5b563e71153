"""``Dense`` and its relatives: a diagonal map, and one that is linear in each of two inputs."""

from typing import Any, Never

import numpy as np

from flux.core.foreign import is_sparse
from flux.core.operands import as_array
from flux.core.trace import pure
from flux.dtypes import is_half, working_dtype
from flux.errors import ShapeError
from flux.functional.activations.common import Activation, as_floats, identity
from flux.functional.fusing import fused
from flux.functional.initialisers import Initialiser, glorot_uniform, ones32
from flux.layers.common import Builtin, cast_like
from flux.layers.inferring import infers, last_axis
from flux.numpy_api.one_hot import OneHotArray
from flux.numpy_api.sparse import as_sparse
from flux.ops.elementwise import cast
from flux.ops.products import affine, is_long_product, weighted
from flux.tracker.tape import TrackedArray
from flux.tree.leaves import Array, Shape, describe
from flux.tree.shape_errors import LayerShapeError


class Dense(Builtin):
    """``act(x @ weight + bias)``, on the last axis of ``x``.

    ``Dense(in, out, act)`` draws a ``weight`` of shape ``(in, out)`` from ``init``, and
    ``Dense(weight, bias, act)`` keeps the arrays that it is given, so they can be tied.
    ``bias`` is true for zeros, false for none, or an array. Inputs are cast to the weight's dtype,
    or for bfloat16 to float32.
    """

    _sized_by = "weight"

    @infers("inputs")
    def __init__(
        self,
        inputs: int | Array,
        outputs: int | Array = None,
        /,
        act: Activation = identity,
        bias: bool | Array = True,
        init: Initialiser = glorot_uniform,
    ) -> None:
        if np.ndim(inputs):
            self.weight, bias = as_floats(inputs), bias if outputs is None else outputs
        elif all(isinstance(size, int | np.integer) and size >= 0 for size in (inputs, outputs)):
            self.weight = self._drawn(init, inputs, outputs)
        else:
            wanted = "its input and output sizes, as in Dense(784, 32) or Dense(None, 32),"
            raise TypeError(self._needs(wanted, (inputs, outputs)))
        if self.weight.ndim != 2:
            raise ShapeError(f"Dense needs a weight of shape (in, out), not {self.weight.shape}.")
        self.bias = self._bias_for(bias, self.weight.dtype, self.weight.shape[1])
        self.act = self._checked_act(act)

    def __call__(self, x: Array, **unknown: Never) -> Array:
        if unknown:
            raise self._unexpected(unknown)
        weight = self.weight
        is_eager = type(weight) is TrackedArray or type(x) is TrackedArray
        f = _fused_affine if is_eager and is_long_product(x, weight.shape[-1]) else _affine
        f = _sparse_affine if is_sparse(x) else f
        try:
            y = f(weight, x, self.bias)
        except ShapeError as error:
            raise LayerShapeError(str(error), self) from None
        return self.act(y)


@pure
def _affine(weight: Array, x: Array, bias: Array | None) -> Array:
    x, dtype = as_array(x), working_dtype(weight.dtype)
    if x.shape[-1:] != weight.shape[:1]:
        raise ShapeError(_complaint(weight.shape[0], x.shape))
    if x.dtype != dtype and x.dtype.kind != "c" and not isinstance(x, OneHotArray):
        x = cast(x, dtype)
    if bias is None or is_half(weight.dtype):
        return weighted(x, weight) if bias is None else weighted(x, weight) + bias
    is_uniform = x.dtype == dtype == bias.dtype and bias.shape == weight.shape[1:]
    return affine(x, weight, bias) if is_uniform and x.ndim == 2 else x @ weight + bias


_fused_affine = fused(_affine)


def _sparse_affine(weight: Array, x: Any, bias: Array | None) -> Array:
    if (x := as_sparse(x)).shape[-1:] != weight.shape[:1]:
        raise ShapeError(_complaint(weight.shape[0], x.shape))
    y = x.with_values(cast(x.values, working_dtype(weight.dtype))) @ weight
    return y if bias is None else y + bias


def _complaint(features: int, given: tuple[int, ...]) -> str:
    hint = ""
    if len(given) > 2 and np.prod(given[1:]) == features:
        hint = " Put flux.flatten before it."
    elif len(given) == 2 and given[0] == features:
        hint = " The batch is the first axis, so transpose it."
    elif len(given) == 1 and features == 1:
        hint = " Add an axis of features, with x[:, None]."
    return f"needs inputs of shape (..., {features}) but got {given}.{hint}"


class Scale(Builtin):
    """Elementwise gain and offset: ``act(x * gain + bias)``.

    Both have the given ``shape``, and broadcast against the last axes of ``x``. ``bias`` is true
    for zeros, false for none, or an array.
    """

    _sized_by = "gain"

    @infers("shape")
    def __init__(
        self,
        *shape: Any,
        act: Activation = identity,
        bias: bool | Array = True,
        init: Initialiser = ones32,
    ) -> None:
        self.gain = self._drawn(init, *self._checked_shape(shape))
        self.bias = self._bias_for(bias, self.gain.dtype, *shape)
        self.act = self._checked_act(act)

    def __call__(self, x: Array) -> Array:
        x = cast_like(self.gain, x)
        sizes = zip(reversed(x.shape), reversed(self.gain.shape), strict=False)
        if any(given != wanted and 1 not in (given, wanted) for given, wanted in sizes):
            raise self._misfit(f"inputs that broadcast with {self.gain.shape}", x.shape)
        return self.act(x * self.gain if self.bias is None else x * self.gain + self.bias)


class Bilinear(Builtin):
    """``act(sum(x[i] * y[j] * weight[i, j] for all i and j) + bias)``, on the last axes.

    ``Bilinear((in1, in2), out)`` has a ``weight`` of shape ``(in1, in2, out)``, and one number
    stands for two equal sizes. Call it with ``x, y``, with that pair as a tuple, or with ``x``
    alone, which then serves as both.
    """

    _sized_by = "weight"

    @infers("inputs", lambda x, y=None: tuple(map(last_axis, _pair(x, y))))
    def __init__(
        self,
        inputs: int | tuple[int | None, int | None] | None,
        outputs: int,
        /,
        act: Activation = identity,
        bias: bool | Array = True,
        init: Initialiser = glorot_uniform,
    ) -> None:
        sizes: Any = inputs if isinstance(inputs, tuple) else (inputs, inputs)
        if len(sizes) != 2 or isinstance(act, int):
            raise TypeError(
                f"{type(self).__name__} needs its sizes as ((in1, in2), out) or (in, out) but got "
                f"({inputs}, {outputs}, {describe(act)})."
            )
        self._require_sizes(in1=sizes[0], in2=sizes[1], out=outputs)
        self.weight = self._drawn(init, *sizes, outputs)
        self.bias = self._bias_for(bias, self.weight.dtype, outputs)
        self.act = self._checked_act(act)

    def __call__(self, x: Array, y: Array = None) -> Array:
        """Combine ``x`` with ``y``, or by default with itself."""
        x, y = _pair(x, y)
        x, y = cast_like(self.weight, x), cast_like(self.weight, y)
        in1, in2, out = self.weight.shape
        batch = x.shape[:-1]
        if (x.shape, y.shape) != ((*batch, in1), (*batch, in2)):
            wanted = f"inputs of shapes (..., {in1}) and (..., {in2}), with the same leading axes,"
            raise self._misfit(wanted, f"{x.shape} and {y.shape}")
        maps = weighted(x, self.weight.reshape(in1, in2 * out)).reshape(*batch, in2, out)
        z = np.sum(y[..., None] * maps, axis=-2)
        return self.act(z if self.bias is None else z + self.bias)

    def _shown(self, shape: Shape) -> tuple[Any, ...]:
        return shape[1:] if shape[0] == shape[1] else (shape[:2], shape[2])


def _pair(x: Any, y: Array | None) -> tuple[Array, Array]:
    if y is not None:
        return x, y
    return x if isinstance(x, tuple) and len(x) == 2 else (x, x)

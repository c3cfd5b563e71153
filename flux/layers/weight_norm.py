"""Training the length of a weight apart from its direction."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from flux.dtypes import working_dtype
from flux.functional.norms import widened
from flux.layers.common import Builtin
from flux.layers.inferring import infers, is_built
from flux.layers.padded import lengths_after
from flux.numpy_api.reductions_and_products import Axis, squared_modulus
from flux.ops.elementwise import cast
from flux.tree.layer import Layer
from flux.tree.leaves import Array, is_parameter
from flux.tree.shape_errors import LayerShapeError
from flux.tree.walking import layers_of


class WeightNorm(Builtin):
    """Calls ``layer`` with ``gain * v / norm(v)`` in place of its parameter ``v``, named ``which``.

    The norm sums over ``axis``, an integer or a tuple. By default that is every axis but the
    last, which gives each output of a ``Dense`` or ``Conv`` one gain. ``gain`` starts as the
    norm, so wrapping a layer does not change what it computes.
    """

    @infers("layer")
    def __init__(self, layer: Layer, /, which: str = "weight", *, axis: Axis = None) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(self._needs("a layer, such as a Dense,", layer))
        names = [name for name, value in vars(layer).items() if is_parameter(value)]
        if which not in names:
            wanted = f"the name of a parameter of {layer!r}, which has {names or 'none'}"
            raise ValueError(f"WeightNorm needs {wanted}, but got {which=}.")
        v = getattr(layer, which)
        if not np.any(v):
            raise ValueError(
                f"WeightNorm needs a direction, but the {which} of {layer!r} is all zeros."
            )
        try:
            axes = None if axis is None else normalize_axis_tuple(axis, v.ndim)
        except (TypeError, ValueError):
            wanted = f"axes of a {which} of shape {v.shape}"
            raise ValueError(f"WeightNorm needs {wanted} but got {axis=}.") from None
        self.layer = layer
        self.which = which
        self.axis = axis if axes is None or np.ndim(axis) == 0 else axes
        self.gain = cast(self._norm(widened(v)), v.dtype)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        v = getattr(self.layer, self.which)
        weight = cast(v * (self.gain / self._norm(widened(v))), working_dtype(v.dtype))
        twin = object.__new__(type(self.layer))  # copy.copy would drop the layer's mode
        vars(twin).update(vars(self.layer), **{self.which: weight})
        try:
            return twin(*args, **kwargs)
        except LayerShapeError as error:
            if error.layer is twin:
                error.layer = self.layer
            error.locate(self)
            raise

    def output_lengths(self, lengths: Any) -> Any:
        """Return the lengths of what its layer outputs."""
        return lengths_after(self.layer, lengths)

    def _parts(self) -> list[Layer]:
        return [self.layer] if is_built(self) else layers_of(self)[1:2]

    def _norm(self, v: Array) -> Array:
        axis = tuple(range(v.ndim - 1)) if self.axis is None else self.axis
        squares = np.sum(squared_modulus(v), axis, keepdims=True)
        return np.sqrt(squares + float(np.finfo(v.dtype).eps))

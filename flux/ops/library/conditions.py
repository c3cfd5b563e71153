"""Refusing bad numbers as NumPy does, without asking for them."""

import numpy as np

from flux.ops.elementwise import Pointwise
from flux.ops.primitive import DType, Parametrised, Typed
from flux.tree.leaves import Array


class Require(Pointwise, Parametrised):
    """Raises ``error`` unless all of its booleans are true."""

    error: type[Exception]
    message: str
    differentiable = False
    is_check = True

    def value(self, holds: Array) -> Array:
        if not np.all(holds):
            raise self.error(self.message)
        return holds

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return np.dtype(bool), np.dtype(bool)

    def expression(self, dtypes: tuple[DType, ...]) -> str:
        return "1"

    def failure(self) -> str:
        return "!{0}"

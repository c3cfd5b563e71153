"""``np.linalg.norm``."""

import math
from typing import Any

import numpy as np

from flux.ops.elementwise import cast
from flux.ops.functions import Unsupported, implements
from flux.ops.numpy_math import Axis, axes_of, inexact, max_, min_, squared_modulus, sum_
from flux.tree.leaves import Array


@implements(np.linalg.norm)
def norm(x: Array, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Array:
    x, axes = cast(x, inexact(x.dtype)), axes_of(x, axis)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return np.sqrt(sum_(squared_modulus(x), axes, keepdims=keepdims))
    if len(axes) != 1 or isinstance(ord, str) or ord == 0:
        raise Unsupported(f"with ord={ord!r} over {len(axes)} axes")
    if math.isinf(ord):
        return (max_ if ord > 0 else min_)(abs(x), axes, keepdims=keepdims)
    return sum_(abs(x) ** float(ord), axes, keepdims=keepdims) ** (1 / float(ord))

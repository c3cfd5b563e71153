"""Products of vectors and tensors."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from flux.core.operands import as_array
from flux.indexing.views import writable
from flux.numpy_api.reductions_and_products import narrow_matmul
from flux.numpy_api.shapes import at_least, flat, stack
from flux.numpy_api.table import as_in_numpy, implements
from flux.ops.elementwise import cast, conjugate
from flux.ops.shapes import move_axes, reshape
from flux.tree.leaves import Array


@implements(np.tensordot)
def tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    a, b = as_array(a), as_array(b)
    of_a, of_b = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    of_a, of_b = normalize_axis_tuple(of_a, a.ndim), normalize_axis_tuple(of_b, b.ndim)
    shared = [a.shape[axis] for axis in of_a]
    if shared != [b.shape[axis] for axis in of_b]:
        raise ValueError(f"tensordot: axes {of_a} of {a.shape} and {of_b} of {b.shape} differ")
    free = a.ndim - len(shared)
    a, b = move_axes(a, of_a, free), move_axes(b, of_b, 0)
    rows, columns = a.shape[:free], b.shape[len(shared) :]
    a = reshape(a, (math.prod(rows), math.prod(shared)))
    b = reshape(b, (math.prod(shared), math.prod(columns)))
    return writable(reshape(narrow_matmul(a, b), rows + columns))


@implements(np.inner)
def inner(a: Array, b: Array) -> Array:
    a, b = as_array(a), as_array(b)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return narrow_matmul(a, b) if b.ndim == 1 else tensordot(a, b, (-1, -1))


@implements(np.vdot)
def vdot(a: Array, b: Array) -> Array:
    return narrow_matmul(conjugate(flat(a)), flat(b))


@implements(np.kron)
def kron(a: Array, b: Array) -> Array:
    a, b = as_array(a), as_array(b)
    a, b = at_least(b.ndim, a), at_least(a.ndim, b)
    coarse = reshape(a, tuple(n for size in a.shape for n in (size, 1)))
    fine = reshape(b, tuple(n for size in b.shape for n in (1, size)))
    return reshape(coarse * fine, tuple(map(operator.mul, a.shape, b.shape)))


@implements(np.cross)
def cross(
    a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = list(np.moveaxis(as_array(a), axisa, 0)), list(np.moveaxis(as_array(b), axisb, 0))
    if not {len(u), len(v)} <= {2, 3}:
        raise ValueError(f"np.cross needs 2 or 3 components, not {len(u)} and {len(v)}")

    def term(i: int, j: int) -> Array:
        return u[i] * v[j] if i < len(u) and j < len(v) else 0

    if len(u) == len(v) == 2:
        return writable(term(0, 1) - term(1, 0))
    components = [term(i, j) - term(j, i) for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.moveaxis(stack(components, -1), -1, axisc)


@implements(np.vander)
def vander(x: Array, N: int | None = None, increasing: bool = False) -> Array:
    if x.ndim != 1:
        raise ValueError(f"np.vander needs a vector, not an array of shape {x.shape}")
    count = len(x) if N is None else N
    if count < 0:
        raise ValueError("negative dimensions are not allowed")
    x = cast(x, np.promote_types(x.dtype, int))
    powers = [np.ones_like(x)]
    while len(powers) < count:
        powers.append(powers[-1] * x)
    return stack(powers if increasing else powers[::-1], 1)[:, :count]


# The products in np.linalg are those above, but stricter, and act on the last two axes.
as_in_numpy(np.linalg.matmul, np.linalg.tensordot, np.linalg.vecdot)
as_in_numpy(np.linalg.matrix_transpose, np.linalg.diagonal, np.linalg.trace)


@implements(np.linalg.outer)
def strict_outer(x1: Array, x2: Array) -> Array:
    if not np.ndim(x1) == np.ndim(x2) == 1:
        raise ValueError("np.linalg.outer needs two vectors")
    return np.outer(x1, x2)


@implements(np.linalg.cross)
def strict_cross(x1: Array, x2: Array, *, axis: int = -1) -> Array:
    if not np.shape(x1)[axis] == np.shape(x2)[axis] == 3:
        raise ValueError("np.linalg.cross needs vectors of 3 components")
    return np.cross(x1, x2, axis=axis)

"""The exponential and the square root of a matrix. SciPy gives the values."""

from collections.abc import Callable

import numpy as np

from flux.core.foreign import scipy_module
from flux.core.primitive import DType, Operands, Stackable, Tangents, Typed
from flux.ops.elementwise import stop_gradient
from flux.ops.linalg.factorisations import largest
from flux.tree.leaves import Array, Shape


class Expm(Stackable):
    def value(self, a: Array) -> Array:
        return scipy_module("linalg", "flux.linalg.expm").expm(a) if a.size else a

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return self._change(args[0].mT, g)

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array:
        return self._change(args[0], tangents[0])

    def _change(self, a: Array, direction: Array) -> Array:
        """The derivative is a corner of the exponential of a matrix of twice the size."""
        if not (n := a.shape[-1]):
            return direction
        size = stop_gradient(largest(direction))  # which must not set the number of squarings
        size = np.where(size == 0, 1, size)
        rows = [a, direction / size], [np.zeros_like(a), a]
        return size * self(np.concatenate([np.concatenate(x, -1) for x in rows], -2))[..., :n, n:]


class Sqrtm(Stackable):
    """The principal root. It is complex, with an imaginary part of exactly zero if it is real."""

    def value(self, a: Array) -> Array:
        return _of_each(scipy_module("linalg", "flux.linalg.sqrtm").sqrtm, a)

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape, np.promote_types(args[0].dtype, np.complex64)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return Sylvester()(out.mT, g)

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array:
        return Sylvester()(out, tangents[0].astype(out.dtype))


class Sylvester(Stackable):
    """``x`` for which ``a @ x + x @ a`` is ``c``: two complex stacks of one shape."""

    def value(self, a: Array, c: Array) -> Array:
        return _of_each(_sylvester, a, c)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        share = self(args[0].mT, g)
        return share if i == 1 else -(share @ out.mT + out.mT @ share)


def _sylvester(a: Array, c: Array) -> Array:
    linalg = scipy_module("linalg", "flux.linalg.sqrtm")
    triangle, basis = linalg.schur(a, "complex")
    (solve,) = linalg.get_lapack_funcs(["trsyl"], [triangle])
    x, scale, is_perturbed = solve(triangle, triangle, basis.conj().T @ c @ basis)
    if is_perturbed and c.any():
        raise np.linalg.LinAlgError(
            "The square root of a singular matrix has no derivative. Add a small multiple of the "
            "identity to it."
        )
    return basis @ (x / scale) @ basis.conj().T


def _of_each(f: Callable[..., Array], *stacks: Array) -> Array:
    result = np.empty(stacks[0].shape, np.promote_types(stacks[0].dtype, np.complex64))
    for index in np.ndindex(result.shape[:-2]) if result.size else ():
        result[index] = f(*(stack[index] for stack in stacks))
    return result

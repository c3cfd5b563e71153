"""The exponential and the square root of a matrix. On the host, SciPy gives the values."""

from collections.abc import Callable

import numpy as np

from flux.core.foreign import scipy_module
from flux.core.primitive import DType, Operands, Stackable, Tangents, Typed
from flux.ops.checks import Require
from flux.ops.elementwise import stop_gradient
from flux.ops.linalg.factorisations import largest
from flux.ops.shapes import counted
from flux.tree.leaves import Array, Shape

_MOST_SQUARINGS = 24
_require_modest = Require(
    OverflowError,
    f"Off the CPU, expm takes a finite matrix whose 1-norm is at most {2**_MOST_SQUARINGS}. Move "
    "this one with flux.cpu.",
)


class Expm(Stackable):
    def value(self, a: Array) -> Array:
        return scipy_module("linalg", "flux.linalg.expm").expm(a) if a.size else a

    def by_products(self, a: Array) -> Array:
        """Taylor's series of the matrix over a power of two, and then as many squarings.

        Beside the ones of the diagonal, a slow mode would round away. So each is kept apart from
        the rest of its entry, until that has decayed.
        """
        norm = largest(np.sum(np.abs(a), -2, keepdims=True))
        _require_modest(norm <= 2**_MOST_SQUARINGS)
        squarings = np.ceil(np.log2(np.maximum(norm, 1)))
        places = counted(a, a.shape[-1])
        is_diagonal = places[:, None] == places
        a, rest, ones = a / np.exp2(squarings), np.zeros_like(a), np.ones_like(a[..., :1])
        for k in range(18 if np.finfo(a.dtype).bits == 64 else 10, 0, -1):
            rest = (a + a @ rest) / k
        for k in range(_MOST_SQUARINGS):
            spent = np.where(np.real(np.linalg.diagonal(rest))[..., None] < -0.5, ones, 0)
            rest, ones = np.where(is_diagonal, rest + spent, rest), ones - spent
            rest = np.where(k < squarings, rest @ rest + (ones + ones.mT) * rest, rest)
        return np.where(is_diagonal, rest + ones, rest)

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

"""Solutions, inverses and determinants: of square systems, and by least squares."""

from collections.abc import Sequence

import numpy as np

from flux.core.primitive import DType, Operands, Parametrised, Stackable, Typed, broadcast_shapes
from flux.core.sizes import most
from flux.ops.elementwise import aligned, conjugate, stop_gradient, times
from flux.ops.linalg.factorisations import EPS, Refusal, adjoint, largest
from flux.ops.shapes import on_diagonal
from flux.tree.leaves import Array, Shape


class Solve(Parametrised):
    """``x`` for which ``a @ x`` is ``b``: two stacks of matrices, of one dtype, that broadcast."""

    value = staticmethod(np.linalg.solve)
    is_check = True

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        a, b = args
        return broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], a.dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        share = self(args[0].mT, g)
        return share if i == 1 else -share @ out.mT

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        return self(*aligned(args, mapped))


class Inverse(Stackable):
    value = staticmethod(np.linalg.inv)
    is_check = True

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return -out.mT @ g @ out.mT


_TRUNCATION = Refusal(
    "np.linalg.pinv or lstsq where rcond cuts off singular values that are not negligible",
    "Truncate the factors of np.linalg.svd yourself",
)


def cutoff(rcond: float | None, shape: Shape) -> float:
    """``None`` is the default of ``lstsq``, which as a setting would differ for each size."""
    return EPS * most(*shape[-2:]) if rcond is None else rcond


def _refuse_truncation(a: Array, rcond: float | None, g: Array) -> None:
    """The rules below hold the rank still, and take what was cut off to be zero."""
    s = np.linalg.svdvals(stop_gradient(a))[..., None, :]
    is_kept = s > cutoff(rcond, a.shape) * s[..., :1]
    least_kept = np.min(np.where(is_kept, s, np.inf), -1, keepdims=True)
    _TRUNCATION.unless_negligible(np.where(is_kept | (largest(g) == 0), 0, s), least_kept)


class Pseudoinverse(Stackable):
    rcond: float | None
    hermitian: bool = False
    may_refuse = True

    def value(self, a: Array) -> Array:
        return np.linalg.pinv(a, cutoff(self.rcond, a.shape), self.hermitian)

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        *stack, rows, columns = args[0].shape
        return (*stack, columns, rows), args[0].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        (a,) = args
        if 0 in a.shape:
            return None
        if a.shape[-2] < a.shape[-1]:
            return self._pull_back_tall(a.mT, out.mT, g.mT).mT
        return self._pull_back_tall(a, out, g)

    def _pull_back_tall(self, a: Array, p: Array, g: Array) -> Array:
        _refuse_truncation(a, self.rcond, g)
        # Bracketed so that no product is square in the long side.
        left, right = g.mT @ (p @ adjoint(p)), adjoint(p) @ (p @ g.mT)
        outside = left - a @ (p @ left) + right - right @ (p @ a)
        return conjugate(outside) - p.mT @ (g @ p.mT)


class LeastSquares(Parametrised):
    """The shortest ``x`` that brings ``a @ x`` nearest to ``b``, for two matrices of one dtype."""

    rcond: float | None
    may_refuse = True

    def value(self, a: Array, b: Array) -> Array:
        return np.linalg.lstsq(a, b, self.rcond)[0]

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        a, b = args
        return (a.shape[1], b.shape[1]), a.dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        a, b = args
        if 0 in a.shape + b.shape:
            return None
        p = Pseudoinverse(self.rcond)(a)
        g_b = p.mT @ g
        if i == 1:
            return g_b
        _refuse_truncation(a, self.rcond, g)
        residual = conjugate(b - a @ out) @ (adjoint(g_b) @ p.mT)
        null_space = (p.mT @ conjugate(out)) @ adjoint(g - a.mT @ g_b)
        return residual + null_space - g_b @ out.mT


_FAR_FROM_SINGULAR = 1e-4
"""A matrix with rows of unit length and at least this determinant is safe to invert."""


class Determinant(Stackable):
    value = staticmethod(np.linalg.det)

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape[:-2], args[0].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return times(g[..., None, None], Cofactors()(args[0]))


class Cofactors(Stackable):
    """The slope of the determinant. It is ``det(a) * inv(a).T``, but exists for every matrix."""

    def value(self, a: Array) -> Array:
        wide = a.astype(np.promote_types(a.dtype, np.float64))
        lengths = np.hypot.reduce(np.abs(wide), axis=-1, initial=0)
        rows = wide / np.where(lengths == 0, 1, lengths)[..., None]
        singular = np.abs(np.linalg.det(rows)) < _FAR_FROM_SINGULAR
        result, regular = np.empty_like(a), wide[~singular]
        result[~singular] = np.linalg.det(regular)[:, None, None] * np.linalg.inv(regular).mT
        if singular.any():
            u, s, vh = np.linalg.svd(rows[singular])
            logs = _log_of_others(lengths[singular])[:, :, None] + _log_of_others(s)[:, None]
            phase = np.linalg.det(u @ vh)[:, None, None]
            result[singular] = phase * np.conjugate((u * np.exp(logs)) @ vh)
        return result

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        # A cofactor is linear in each row but its own, so each row of g takes its turn in a.
        is_swapped = on_diagonal(g, g.shape[-1])[:, :, None]
        swapped = np.where(is_swapped, g[..., None, :, :], args[0][..., None, :, :])
        return np.sum(np.where(is_swapped, 0, self(swapped)), -3)


def _log_of_others(factors: Array) -> Array:
    """For each factor in a row, return the logarithm of the product of the others."""
    with np.errstate(divide="ignore"):
        logs = np.log(factors)
    return np.where(np.eye(logs.shape[-1], dtype=bool), 0, logs[:, None]).sum(-1)


class SignAndLog(Stackable):
    """The two results of ``slogdet``, along a last axis."""

    def value(self, a: Array) -> Array:
        return np.stack(np.linalg.slogdet(a), -1)

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return (*args[0].shape[:-2], 2), args[0].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        (a,), sign, weight = args, out[..., :1, None], g[..., 1:, None]
        if a.dtype.kind == "c":
            weight = np.real(weight) + 1j * np.imag(g[..., :1, None] * sign)
        inverse = np.linalg.inv(np.where(sign == 0, on_diagonal(a, a.shape[-1]), a))
        return times(weight, np.where(sign == 0, np.nan, inverse.mT))

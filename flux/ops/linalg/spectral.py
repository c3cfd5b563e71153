"""What the backward pass knows of eigenvalues and singular values, whose rules load on demand."""

import numpy as np

from flux.core.primitive import Primitive
from flux.core.spans import Span
from flux.ops.shapes import on_diagonal
from flux.tree.leaves import Array, Shape


class Spectral(Primitive):
    """Gives the values of each matrix of a stack, perhaps packed together with their vectors."""

    may_refuse = True

    def values_at(self, shape: Shape) -> Span | None:
        """Return where the values lie along the result's last axis, or ``None`` if it is theirs."""
        return None

    def may_repeat(self, shape: Shape, out: Array) -> Array:
        """Mark the values that are anywhere near another one, or near zero."""
        span = self.values_at(shape)
        values = out if span is None else out[..., span.start : span.stop]
        others = np.where(on_diagonal(values, values.shape[-1]), 0, values[..., None, :])
        near = max(64 * float(np.finfo(out.dtype).eps), 1e-10)
        scale = np.max(np.abs(values), -1, keepdims=True)[..., None]
        return np.abs(values[..., None] - others) <= near * scale

    def refuse_matrix_function(self, shape: Shape, out: Array, probe: Array, pull: Array) -> None:
        """Raise if ``pull`` parts some equal values, while ``probe`` turns their vectors.

        They are gradients of the values and of ``out``, for a matrix of this ``shape``.
        """
        raise NotImplementedError

"""Primitives that raise on bad numbers. A kernel sets a flag instead, which stops the plan."""

import numpy as np

from flux.core.primitive import DType, Parametrised, Typed
from flux.core.sized import Sized
from flux.dtypes import kind_of
from flux.errors import NonFiniteError
from flux.ops.elementwise import Pointwise, all_finite
from flux.tree.leaves import Array

INDEX = np.dtype(np.int64)


class _Check(Pointwise, Parametrised):
    differentiable = False
    is_check = True


class CheckIndex(_Check, Sized):
    """Integers as positions in ``range(size)``. Indices may count from the end; labels not."""

    size: int
    labels: bool = False
    sized = ("size",)

    def value(self, index: Array) -> Array:
        index = np.asarray(index)
        if index.dtype == INDEX and index.size and index.view(np.uint64).max() < self.size:
            return index.copy()  # unsigned, one pass rules out both ends
        lowest, highest = (index.min(), index.max()) if index.size else (0, -1)
        if lowest < self.start or highest >= self.size:
            raise IndexError(self._complaint(lowest if lowest < self.start else highest))
        index = index.astype(INDEX)
        return index if lowest >= 0 else np.where(index < 0, index + self.size, index)

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return args[0].dtype if args[0].dtype == np.uint64 else INDEX, INDEX

    def expression(self, dtypes: tuple[DType, ...]) -> str | None:
        # A bad index becomes 0, so that the rest of the kernel stays within its arrays.
        code = f"{self.failure()} ? 0 : {{0}} < 0 ? {{0}} + {self.size} : {{0}}"
        return code if dtypes[0] == INDEX else None

    def failure(self) -> str:
        return f"(({{0}} < {self.start}) | ({{0}} >= {self.size}))"

    @property
    def start(self) -> int:
        return 0 if self.labels else -self.size

    def _complaint(self, culprit: int) -> str:
        if self.labels:
            return (
                f"Label {culprit} is out of range for {self.size} classes. "
                f"Labels must run from 0 to {self.size - 1}."
            )
        return f"index {culprit} is out of bounds for an axis of size {self.size}"


class Require(_Check):
    """Raises ``error`` unless all its booleans are true. Unlike ``if``, it asks for no value.

    A subclass may take more operands, to show in its message.
    """

    error: type[Exception]
    message: str
    code = "1"

    def value(self, holds: Array) -> Array:
        if not np.all(holds):
            raise self.error(self.message)
        return holds

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return np.dtype(bool), np.dtype(bool)

    def failure(self) -> str:
        return "!{0}"


_not_nan = Require(ValueError, "onecold got NaN, which has no maximum. Check the model's inputs.")


def check_comparable(scores: Array) -> None:
    _not_nan(scores == scores)


class NonFinite(NonFiniteError):
    """Raised by ``CheckFinite``, for a caller who can say what ``subject`` stands for."""

    def __init__(self, subject: int | None) -> None:
        super().__init__(subject)
        self.subject = subject


class CheckFinite(_Check):
    subject: int | None

    def value(self, x: Array) -> Array:
        if not all_finite(x):
            raise NonFinite(self.subject)
        return np.True_

    def signature(self, *args: Typed) -> tuple[DType, ...]:
        return args[0].dtype, np.dtype(bool)

    def expression(self, dtypes: tuple[DType, ...]) -> str | None:
        return "1" if kind_of(dtypes[0]) == "f" else None

    def failure(self) -> str:
        return "!(fabs({0}) < INFINITY)"

"""Leave for a compiled step to round the operands of its products to bfloat16."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

Precision = Literal["f32", "bf16"]
T = TypeVar("T")

allows_coarse: ContextVar[bool] = ContextVar("allows_coarse", default=False)


def in_precision(precision: Precision, f: Callable[..., T]) -> Callable[..., T]:
    """Return a version of ``f`` whose plans have this precision."""
    if precision == "f32":
        return f
    if precision != "bf16":
        raise ValueError(
            f"precision must be 'f32' or 'bf16', not {precision!r}. To store the weights in "
            "another dtype, convert the model with flux.bf16, flux.f16 or flux.f64."
        )

    def coarsely(*args: Any) -> T:
        token = allows_coarse.set(True)
        try:
            return f(*args)
        finally:
            allows_coarse.reset(token)

    return coarsely

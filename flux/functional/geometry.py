"""The window, stride, dilation and padding of a convolution or a pool, checked and spelt out."""

from typing import Any, NamedTuple

import numpy as np

from flux.errors import ShapeError
from flux.functional.arguments import is_count
from flux.functional.padding import margins_for, padded
from flux.ops.convolution import Margins
from flux.ops.windows import Windows
from flux.tree.leaves import Array, Shape

_AXIS_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}


class Geometry(NamedTuple):
    size: Shape
    stride: Shape
    dilation: Shape
    margins: Margins

    @staticmethod
    def of(
        name: str, size: Shape, stride: Any, padding: Any, dilation: Any = 1, space: Shape = ()
    ) -> "Geometry":
        """``"same"`` pads just enough for ``ceil(n / stride)`` windows on each ``n`` of ``space``.

        Without ``space``, it pads as for a length that the stride divides.
        """
        rank = len(size)
        plain = Geometry(
            per_axis(name, "window", size, rank),
            per_axis(name, "stride", stride, rank),
            per_axis(name, "dilation", dilation, rank),
            ((0, 0),) * rank,
        )
        if not isinstance(padding, str):
            return plain._replace(margins=margins_for(name, padding, rank))
        if padding not in ("same", "valid"):
            raise ValueError(f"{name} knows padding 'same' and 'valid', not {padding!r}.")
        if padding == "valid":
            return plain
        axes = zip(space or plain.stride, plain.spans, plain.stride, strict=True)
        totals = (max(span - (n % step or step), 0) for n, span, step in axes)
        return plain._replace(margins=tuple((total // 2, total - total // 2) for total in totals))

    @staticmethod
    def of_transposed(
        name: str, size: Shape, stride: Any, padding: Any, dilation: Any
    ) -> "Geometry":
        """``"same"`` makes each axis ``stride`` times as long. A margin below zero adds cells."""
        plain = Geometry.of(name, size, stride, padding, dilation)
        if not (isinstance(padding, str) and padding == "same"):
            return plain
        axes = zip(plain.margins, plain.spans, plain.stride, strict=True)
        margins = tuple((low, span - step - low) for (low, _), span, step in axes)
        return plain._replace(margins=margins)

    @property
    def spans(self) -> Shape:
        """How far a window reaches along each axis."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def windows(self, name: str, x: Array, fill: Any = 0) -> Array:
        """Return the windows of ``x``, in shape ``(N, *positions, *size, C)``."""
        self.require_room(name, x)
        windows = Windows(self.size, self.stride, self.dilation)
        return windows(padded(x, ((0, 0), *self.margins, (0, 0)), fill))

    def require_room(self, name: str, x: Array) -> None:
        axes = zip(self.spans, self.margins, strict=True)
        least = tuple(max(span - low - high, 1) for span, (low, high) in axes)
        if any(length < need for length, need in zip(x.shape[1:-1], least, strict=True)):
            raise ShapeError(
                f"{name} needs spatial sizes of at least {least} for its window but got inputs "
                f"of shape {x.shape}. Add padding, or use fewer strides and pools before it."
            )


def per_axis(name: str, what: str, value: Any, rank: int, least: int = 1) -> Shape:
    if type(value) is int and value >= least:  # the usual case, which every step meets
        return (value,) * rank
    values = (value,) * rank if np.ndim(value) == 0 else tuple(value)
    if len(values) != rank or not all(is_count(n) and n >= least for n in values):
        raise ValueError(
            f"{name} needs for its {what} an integer of at least {least}, or one for each of "
            f"{rank} spatial axes, but got {value!r}."
        )
    return tuple(map(int, values))


def require_batch(
    name: str, x: Array, rank: int | None = None, channels: int | None = None
) -> None:
    """Raise unless ``x`` has the shape ``(N, *space, channels)``, with ``rank`` axes of space."""
    shape = x.shape
    has_rank = len(shape) > 2 if rank is None else len(shape) == rank + 2
    if has_rank and channels in (None, shape[-1]):
        return
    space = "*space" if rank is None else _AXIS_NAMES.get(rank, f"{rank} spatial axes")
    hint = ""
    if has_rank and shape[1] == channels:
        hint = " Channels come last: use np.moveaxis(x, 1, -1)."
    elif rank is not None and len(shape) == rank + 1:
        hint = " Add the missing axis, with x[None] for the batch or x[..., None] for one channel."
    wanted = f"(batch, {space}, {channels or 'channels'})"
    raise ShapeError(f"{name} needs inputs of shape {wanted} but got {shape}.{hint}")

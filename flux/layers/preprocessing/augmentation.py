"""Layers that change each image of a batch at random, in training only."""

import math
from typing import Any

import numpy as np

from flux.core.box import create
from flux.core.operands import as_array
from flux.core.randomness import generator
from flux.core.trace import is_exporting
from flux.dtypes import kind_of
from flux.functional.arguments import is_count, number
from flux.functional.padding import pad_constant
from flux.layers.common import Builtin, as_setting
from flux.ops.elementwise import cast
from flux.ops.gathering import gather
from flux.ops.random import uniform
from flux.ops.shapes import Iota
from flux.tree.leaves import Array
from flux.tree.modes import is_training

_MOST_CHANNELS = 4
"""Of a lone image. With more, its three axes are likelier a batch that lacks its channels."""


class _Augmentation(Builtin):
    def __init__(self, rng: Any) -> None:
        self.rng = None if rng is None else generator(rng)

    def __call__(self, x: Array) -> Array:
        x = as_array(x)
        if x.ndim == 3 and x.shape[-1] <= _MOST_CHANNELS:
            return self(x[None])[0]
        if x.ndim != 4:
            hint = "Grey images need an axis for their one channel: x[..., None]."
            raise self._misfit("images of shape (batch, height, width, channels)", x.shape, hint)
        return self._changed(x) if is_training(self) else self._unchanged(x)

    def _changed(self, x: Array) -> Array:
        raise NotImplementedError

    def _unchanged(self, x: Array) -> Array:
        return x

    def _draw(self, x: Array, low: float = 0, high: float = 1) -> Array:
        """Return a number for each image, of shape ``(batch, 1, 1)``."""
        return low + (high - low) * uniform((x.shape[0], 1, 1), like=x, rng=self.rng)

    def _draw_below(self, x: Array, count: Any) -> Array:
        return cast(np.minimum(self._draw(x) * count, count - 1), np.int64)

    def _range(self, name: str, given: Any, least: float, most: float) -> tuple[float, float]:
        if np.shape(given) != (2,) or not given[0] <= given[1]:
            raise ValueError(self._needs(f"a pair (lowest, highest) for {name}", given))
        low, high = (number(type(self).__name__, name, end, least, most) for end in given)
        return low, high


class RandomFlip(_Augmentation):
    """In training, mirrors each image with probability ``p``.

    ``direction`` is ``"horizontal"``, which swaps left and right, ``"vertical"``, or ``"both"``,
    which draws for each of the two. ``rng`` is as for ``Dropout``.
    """

    def __init__(self, direction: str = "horizontal", *, p: float = 0.5, rng: Any = None) -> None:
        if direction not in ("horizontal", "vertical", "both"):
            wanted = "'horizontal', 'vertical' or 'both', and any probability as p=,"
            raise ValueError(self._needs(wanted, direction))
        self.direction, self.p = direction, number("RandomFlip", "p", p, 0, 1)
        super().__init__(rng)

    def _changed(self, x: Array) -> Array:
        if self.direction != "vertical":
            x = np.where(self._draw(x)[..., None] < self.p, x[:, :, ::-1], x)
        if self.direction != "horizontal":
            x = np.where(self._draw(x)[..., None] < self.p, x[:, ::-1], x)
        return x


class RandomCrop(_Augmentation):
    """In training, cuts a window of ``size`` from a random place in each image, else the middle.

    ``size`` is a side or ``(height, width)``. The window may reach ``padding`` pixels past each
    edge, where it holds ``fill``. So ``RandomCrop(32, padding=4)`` shifts images of 32 by 32 in
    training, and otherwise leaves them alone. ``rng`` is as for ``Dropout``.
    """

    def __init__(self, size: Any, *, padding: int = 0, fill: float = 0, rng: Any = None) -> None:
        self.size, self.padding = as_setting(size), as_setting(padding)
        if np.shape(size) not in ((), (2,)):
            raise ValueError(self._needs("a side or (height, width) for size", size))
        for side in self._sides:
            self._require_sizes(size=side)
        if not is_count(padding):
            raise ValueError(self._needs("a number of pixels for padding", padding))
        self.fill = number("RandomCrop", "fill", fill)
        super().__init__(rng)

    @property
    def _sides(self) -> tuple[int, int]:
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)

    def _changed(self, x: Array) -> Array:
        top, left = (self._draw_below(x, spare + 1) - self.padding for spare in self._spare(x))
        return self._window(x, top, left)

    def _unchanged(self, x: Array) -> Array:
        height, width = self._sides
        top, left = (spare // 2 - self.padding for spare in self._spare(x))
        if self.padding and is_exporting():  # one way for images of every size
            x = pad_constant(x, self.padding, self.fill, axis=(1, 2))
            top, left = top + self.padding, left + self.padding
        if top < 0 or left < 0:
            return self._window(x, top, left)
        return x[:, top : top + height, left : left + width]

    def _spare(self, x: Array) -> list[int]:
        """Return how far the window can move, down and across."""
        least = [side - 2 * self.padding for side in self._sides]
        if x.shape[1] < least[0] or x.shape[2] < least[1]:
            wanted = f"images of at least {least[0]} by {least[1]} pixels, with channels last,"
            raise self._misfit(wanted, x.shape)
        return [x.shape[1] - least[0], x.shape[2] - least[1]]

    def _window(self, x: Array, top: Any, left: Any) -> Array:
        rows, columns = _positions(x, *self._sides)
        return _pixels(x, top + rows, left + columns, self.fill)


class RandomRotation(_Augmentation):
    """In training, turns each image about its middle, by up to ``degrees`` either way.

    ``degrees`` may also be ``(lowest, highest)``, counted anticlockwise. Pixels are interpolated
    linearly, and the corners that open up hold ``fill``. ``rng`` is as for ``Dropout``.
    """

    def __init__(self, degrees: Any, *, fill: float = 0, rng: Any = None) -> None:
        if not np.ndim(degrees):
            number("RandomRotation", "degrees", degrees, 0, 360)
        self.degrees = as_setting(degrees)
        if 0 < max(map(abs, self._angles())) < math.radians(1):
            raise ValueError(
                f"RandomRotation takes degrees, but {degrees} looks like a share of a turn, as in "
                f"Keras. Multiply it by 360."
            )
        self.fill = number("RandomRotation", "fill", fill)
        super().__init__(rng)

    def _angles(self) -> tuple[float, float]:
        span = self.degrees if isinstance(self.degrees, tuple) else (-self.degrees, self.degrees)
        low, high = self._range("degrees", span, -360, 360)
        return math.radians(low), math.radians(high)

    def _unchanged(self, x: Array) -> Array:
        return x if kind_of(x.dtype) in "fc" else cast(x, np.float32)  # as in training

    def _changed(self, x: Array) -> Array:
        x, angle = self._unchanged(x), self._draw(x, *self._angles())
        cos, sin = np.cos(angle), np.sin(angle)
        rows, columns = (cast(at, np.float32) for at in _positions(x, *x.shape[1:3]))
        middle_row, middle_column = (x.shape[1] - 1) / 2, (x.shape[2] - 1) / 2
        down, across = rows - middle_row, columns - middle_column
        rows = middle_row + cos * down + sin * across
        columns = middle_column + cos * across - sin * down
        return sum(
            _pixels(x, row, column, self.fill) * cast(share * other, x.dtype)[..., None]
            for row, share in _neighbours(rows)
            for column, other in _neighbours(columns)
        )


class RandomErasing(_Augmentation):
    """In training, covers a rectangle of each image with ``fill``, with probability ``p``.

    Its share of the image is drawn from the range ``area``, and its height over its width from
    ``ratio``. A side that would not fit is cut to the image's. ``rng`` is as for ``Dropout``.
    """

    def __init__(
        self,
        p: float = 0.5,
        *,
        area: tuple[float, float] = (0.02, 0.33),
        ratio: tuple[float, float] = (0.3, 3.3),
        fill: float = 0,
        rng: Any = None,
    ) -> None:
        self.p = number("RandomErasing", "p", p, 0, 1)
        self.area = self._range("area", area, 0, 1)
        self.ratio = self._range("ratio", ratio, 1e-6, 1e6)
        self.fill = number("RandomErasing", "fill", fill)
        super().__init__(rng)

    def _changed(self, x: Array) -> Array:
        is_erased = self._draw(x) < self.p
        side = np.sqrt(self._draw(x, *self.area) * (x.shape[1] * x.shape[2]))
        stretch = np.exp(self._draw(x, *map(math.log, self.ratio)) / 2)
        spans = zip(_positions(x, *x.shape[1:3]), (side * stretch, side / stretch), strict=True)
        for axis, (at, wanted) in enumerate(spans, 1):
            length = np.minimum(np.rint(wanted), x.shape[axis])
            start = self._draw_below(x, x.shape[axis] - length + 1)
            is_erased = is_erased & (at >= start) & (at < start + cast(length, np.int64))
        return np.where(is_erased[..., None], x.dtype.type(self.fill), x)


def _positions(x: Array, height: int, width: int) -> tuple[Array, Array]:
    """Return the numbers of rows and of columns, to broadcast, and computed wherever ``x`` is."""
    return create(x, Iota((1, height, 1))), create(x, Iota((1, 1, width)))


def _pixels(x: Array, rows: Array, columns: Array, fill: float) -> Array:
    """Return each image's pixels at these positions, and ``fill`` for those outside it."""
    count, height, width, _ = x.shape
    row, column = np.clip(rows, 0, height - 1), np.clip(columns, 0, width - 1)
    nearest = gather(x, create(x, Iota((count, 1, 1))), row, column)
    is_inside = (row == rows) & (column == columns)
    return np.where(is_inside[..., None], nearest, x.dtype.type(fill))


def _neighbours(at: Array) -> list[tuple[Array, Array]]:
    """Return the whole positions on either side of ``at``, each with its share."""
    below = np.floor(at)
    return [(cast(below, np.int64), below + 1 - at), (cast(below, np.int64) + 1, at - below)]

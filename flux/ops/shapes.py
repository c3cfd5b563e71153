"""Primitives that move elements without changing them."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from flux.core.box import create
from flux.core.primitive import (
    NOTHING,
    DType,
    Linear,
    Operands,
    Parametrised,
    Primitive,
    SelfAdjoint,
    Stackable,
    Typed,
    broadcast_shapes,
    repeated,
)
from flux.core.sized import Sized
from flux.core.sizes import is_fixed, is_same
from flux.core.spans import SPANS, Span, count, span, span_from
from flux.core.trace import is_exporting
from flux.fast_paths import fast_path
from flux.tree.leaves import Array, Shape

Index = tuple[int | Span | None, ...]
"""A basic index, hashable and resolved: an entry for every axis, and ``None`` for a new one."""


_SMALL = 4096
"""Up to this many elements, filling an array is quicker than ``np.broadcast_to``."""


class Layout(NamedTuple):
    """Where an array's elements lie in its memory, counted in elements."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def dense(shape: Shape) -> "Layout":
        return Layout(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def is_dense(self) -> bool:
        steps = zip(self.shape, self.strides, Layout.dense(self.shape).strides, strict=True)
        return all(size == 1 or step == dense for size, step, dense in steps)

    def span(self) -> range:
        """Return the offsets from the lowest element to the highest."""
        if 0 in self.shape:
            return range(self.offset, self.offset)
        ends = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low, high = sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)
        return range(self.offset + low, self.offset + high + 1)


class Shaped(Sized):
    """A primitive whose result has this ``shape``, and the dtype of its first operand."""

    shape: Shape

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return self.shape, args[0].dtype


class View(Linear):
    """A primitive whose result is its operand's memory, read in another order."""

    __slots__ = ()

    def layout(self, source: Layout) -> Layout | None:
        """Return the result's layout, or ``None`` if strides cannot express it."""
        raise NotImplementedError

    def write_back(self, source: Array, new: Array) -> Array:
        """Return what ``source`` becomes when this view of it is set to ``new``."""
        raise NotImplementedError

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        layout = self.layout(Layout.dense(args[0].shape))
        assert layout is not None
        return layout.shape, args[0].dtype


class Reshape(View, Sized):
    shape: Shape

    def value(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return reshape(g, args[0].shape)

    def write_back(self, source: Array, new: Array) -> Array:
        return reshape(new, source.shape)

    def layout(self, source: Layout) -> Layout | None:
        if 0 in self.shape:
            return Layout.dense(self.shape)
        if not is_fixed(self.shape) and is_same(source.strides, Layout.dense(source.shape).strides):
            return Layout.dense(self.shape)._replace(offset=source.offset)  # with no conditions
        # Peel the new axes, innermost first, off runs of evenly spaced elements.
        runs = [run for run in zip(source.shape, source.strides, strict=True) if run[0] > 1]
        strides, length, step = [], 1, 0
        for size in reversed(self.shape):
            while length % size:
                outer_length, outer_step = runs.pop()
                if length == 1:
                    step = outer_step
                elif outer_step != length * step:
                    return None
                length *= outer_length
            strides.append(step)
            length, step = length // size, step * size
        return Layout(self.shape, tuple(reversed(strides)), source.offset)

    def over_batch(self, size: int) -> Primitive:
        return Reshape((size, *self.shape))


class Transpose(View, Parametrised):
    axes: Shape

    def value(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return self.write_back(args[0], g)

    def write_back(self, source: Array, new: Array) -> Array:
        return self.inverse(new)

    @property
    def inverse(self) -> "Transpose":
        return Transpose(tuple(map(self.axes.index, range(len(self.axes)))))

    def layout(self, source: Layout) -> Layout:
        shape = tuple(source.shape[axis] for axis in self.axes)
        return Layout(shape, tuple(source.strides[axis] for axis in self.axes), source.offset)

    def over_batch(self, size: int) -> Primitive:
        return Transpose((0, *(axis + 1 for axis in self.axes)))


class Broadcast(View, Sized):
    shape: Shape
    as_view: bool = False
    """Whether even a small result must have NumPy's strides, since the user's code holds it."""

    def value(self, x: Array) -> Array:
        if self.as_view or math.prod(self.shape) > _SMALL or len(x.shape) > len(self.shape):
            return np.broadcast_to(x, self.shape)
        filled = np.empty(self.shape, x.dtype)
        filled[...] = x
        return filled

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return g

    def write_back(self, source: Array, new: Array) -> Array:
        raise ValueError("assignment destination is read-only: .copy() a broadcast array first")

    def layout(self, source: Layout) -> Layout:
        if broadcast_shapes(source.shape, self.shape) != self.shape:
            raise ValueError(f"could not broadcast shape {source.shape} into shape {self.shape}")
        kept = (step * (size > 1) for size, step in zip(source.shape, source.strides, strict=True))
        added = (0,) * (len(self.shape) - len(source.shape))
        return Layout(self.shape, (*added, *kept), source.offset)

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        return Broadcast((size, *self.shape))(padded_examples(args[0], len(self.shape)))


class Patch(NamedTuple):
    """A gradient that is zero outside one slice. Many are merged into one array at the end."""

    place: Index
    values: Array


class Slice(View, Sized):
    index: Index
    sized = ("index",)

    def value(self, x: Array) -> Array:
        return x[numpy_key(self.index)]

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Patch:
        return Patch(self.index, g)

    def write_back(self, source: Array, new: Array) -> Array:
        return SetSlice(self.index)(source, new)

    def then(self, second: "Slice") -> "Slice | None":
        """Return the one slice that does this and then ``second``, unless either adds an axis."""
        if None in self.index or None in second.index:
            return None
        picks: Any = iter(numpy_key(second.index))
        return Slice(tuple(i[next(picks)] if isinstance(i, SPANS) else i for i in self.index))

    def layout(self, source: Layout) -> Layout:
        shape, strides, offset = [], [], source.offset
        steps = iter(source.strides)
        for entry in self.index:
            step = 0 if entry is None else next(steps)
            entry = range(1) if entry is None else entry
            if not isinstance(entry, SPANS):
                offset += entry * step
                continue
            shape.append(count(entry))
            strides.append(entry.step * step)
            offset += entry.start * step if entry else 0
        return Layout(tuple(shape), tuple(strides), offset)

    def over_batch(self, size: int) -> Primitive:
        return Slice((span(0, size), *self.index))


class Piece(NamedTuple):
    """One pass of an assembly: an operand, or else zeros, stored or added at a slice."""

    place: Index
    operand: int | None
    adds: bool = False


class Assembly(Linear):
    """A primitive that fills a new array slice by slice."""

    __slots__ = ()

    def pieces(self, shape: Shape) -> Iterator[Piece]:
        raise NotImplementedError

    @property
    def is_mosaic(self) -> bool:
        """Whether no two pieces overlap, so that they may be stored in any order."""
        return False


class Unslice(Assembly, Shaped):
    """Zeros, with each operand added at its slice: the adjoint of slicing."""

    places: tuple[Index, ...]
    sized = "shape", "places"

    def value(self, *patches: Array) -> Array:
        total = np.empty(self.shape, patches[0].dtype)
        for piece in self.pieces(self.shape):
            patch = 0 if piece.operand is None else patches[piece.operand]
            if piece.adds:
                total[numpy_key(piece.place)] += patch
            else:
                total[numpy_key(piece.place)] = patch
        return total

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return Slice(self.places[i])(g)

    def pieces(self, shape: Shape) -> Iterator[Piece]:
        gaps = _gaps(shape, self.places)
        yield from (Piece(gap, None) for gap in (gaps if self.is_mosaic else [whole(shape)]))
        for operand, place in enumerate(self.places):
            yield Piece(place, operand, adds=gaps is None)

    @property
    def is_mosaic(self) -> bool:
        return _gaps(self.shape, self.places) not in (None, _ANYWHERE)

    def over_batch(self, size: int) -> Primitive:
        return Unslice((size, *self.shape), tuple((span(0, size), *place) for place in self.places))


_ANYWHERE: Any = "anywhere"
"""Stands for margins whose size varies, and which may be empty in one call and not the next."""


@functools.lru_cache(maxsize=256)
def _gaps(shape: Shape, places: tuple[Index, ...]) -> Any:
    """Return the margins that ``places`` leave, if between them they fill one box just once."""
    boxes = [
        [i if isinstance(i, SPANS) else span_from(i, 1) for i in p if i is not None] for p in places
    ]
    cuts = [_distinct(spans) for spans in zip(*boxes, strict=True)]
    cells = {tuple(cut[entry] for cut, entry in zip(cuts, box, strict=True)) for box in boxes}
    tiles = [[*dict.fromkeys(cut.values())] for cut in cuts]
    if not len(cells) == len(boxes) == math.prod(map(len, tiles)):
        return None
    inside: list[Span] = []
    gaps: list[Index] = []
    is_unsteady = False
    for axis, (size, spans) in enumerate(zip(shape, tiles, strict=True)):
        if not (covered := _union(spans)):
            return None
        margins = [span(0, covered.start), span(covered.stop, size)]
        steady = [m for m in margins if is_fixed(count(m))]
        is_unsteady |= len(steady) < len(margins)
        gaps += [(*inside, margin, *whole(shape[axis + 1 :])) for margin in steady if margin]
        inside.append(covered)
    return _ANYWHERE if is_unsteady else tuple(gaps)


def _distinct(spans: Iterable[Span]) -> dict[Span, Span]:
    """Map each to the first that has the same entries, made to ascend, and sort them."""
    rising = {s: s[::-1] if s.step < 0 else s for s in spans}
    found: dict[Span, Span] = {}
    last: Any = None
    for given, own in sorted(rising.items(), key=lambda pair: pair[1].start):
        found[given] = last = last if own == last else own
    return found


def _union(spans: list[Span]) -> Span | None:
    """Return the unbroken range that sorted ``spans`` cover once: end to end, or by turns."""
    whole = span_from(spans[0].start, sum(map(count, spans)))
    is_solid = all(s.step == 1 or count(s) == 1 for s in spans)
    if is_solid and all(a.start + count(a) == b.start for a, b in pairwise(spans)):
        return whole
    return whole if all(s == whole[i :: len(spans)] for i, s in enumerate(spans)) else None


class SetSlice(Assembly, Sized):
    """A copy of the first operand, with the second, of the same dtype, stored at a slice."""

    index: Index
    sized = ("index",)

    def value(self, x: Array, values: Array) -> Array:
        result = np.array(x)
        result[numpy_key(self.index)] = values
        return result

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        region, dtype = Slice(self.index).infer(args[0])
        Broadcast(region).infer(args[1])
        return args[0].shape, dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return self(g, np.zeros((), g.dtype)) if i == 0 else Slice(self.index)(g)

    def pieces(self, shape: Shape) -> Iterator[Piece]:
        yield Piece(whole(shape), 0)
        yield Piece(self.index, 1)

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array:
        x, values = args
        ndim = sum(entry is None or isinstance(entry, SPANS) for entry in self.index)
        values = padded_examples(values, ndim) if mapped[1] else values
        return SetSlice((span(0, size), *self.index))(x if mapped[0] else repeated(x, size), values)


class Concatenate(Assembly, Sized):
    """Operands of one dtype, joined along ``axis``, where they begin and end at ``edges``."""

    axis: int
    edges: Shape
    sized = ("edges",)
    is_mosaic = True

    def value(self, *arrays: Array) -> Array:
        return np.concatenate(arrays, self.axis)

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        before, after = args[0].shape[: self.axis], args[0].shape[self.axis + 1 :]
        return (*before, self.edges[-1], *after), args[0].dtype

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return Slice(along(g.shape, self.axis, span(self.edges[i], self.edges[i + 1])))(g)

    def pieces(self, shape: Shape) -> Iterator[Piece]:
        for operand, (start, stop) in enumerate(pairwise(self.edges)):
            yield Piece(along(shape, self.axis, span(start, stop)), operand)

    def over_batch(self, size: int) -> Primitive:
        return Concatenate(self.axis + 1, self.edges)


class Overwrite(SetSlice):
    """The same, which a plan may do in the memory of its first operand, if that is an input.

    So it is only for an array of the library's own, whose old values there nothing reads.
    """


class Iota(Sized):
    """Each element's position in row-major order."""

    shape: Shape
    differentiable = False

    def value(self) -> Array:
        return np.arange(math.prod(self.shape), dtype=np.int64).reshape(self.shape)

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return self.shape, np.dtype(np.int64)


def counted(like: Array, count: int, start: int = 0) -> Array:
    """Count from ``start``. ``np.arange`` would pin sizes that vary, so those go by ``like``."""
    if is_fixed((count, start)) and not is_exporting():
        return np.arange(start, start + count)
    return create(like, Iota((count,))) + start


def cells_of(like: Array, rows: int, columns: int) -> tuple[Array, Array]:
    """Return each cell's row and column, to compare. ``np.tri`` would pin a size that varies."""
    return create(like, Iota((rows, 1))), create(like, Iota((columns,)))


def on_diagonal(like: Array, size: int) -> Array:
    row, column = cells_of(like, size, size)
    return row == column


class Pattern(Stackable):
    """Its operand, uncopied and with no gradient, for ``Arrange`` to read the strides of."""

    differentiable = False

    def value(self, x: Array) -> Array:
        return x

    decompose = value


class Arrange(SelfAdjoint, Stackable):
    """The first operand, in the memory order of the second. A plan has no need of it."""

    def value(self, x: Array, pattern: Array) -> Array:
        if x.flags.c_contiguous and pattern.flags.c_contiguous:
            return x
        result = np.empty_like(pattern, x.dtype)
        result[...] = x
        return result

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array:
        return g

    def reads(self, i: int) -> int:
        return NOTHING

    def decompose(self, x: Array, pattern: Array) -> Array:
        return x


_pattern, _arrange = Pattern(), Arrange()


def laid_out_like(x: Array, like: Array) -> Array:
    """Give ``x`` the memory order of ``like``, which decides if a later reshape is a view."""
    return _arrange(x, _pattern(like)) if len(x.shape) > 1 and x.shape == like.shape else x


def whole(shape: Shape) -> Index:
    return tuple(map(range, shape) if is_fixed(shape) else (span_from(0, n) for n in shape))


def along(shape: Shape, axis: int, entry: int | Span) -> Index:
    return (*whole(shape[:axis]), entry, *whole(shape[axis + 1 :]))


@fast_path
def numpy_key(index: Index) -> tuple[int | slice | None, ...]:
    return tuple(_as_slice(entry) if isinstance(entry, SPANS) else entry for entry in index)


def _as_slice(entry: Span) -> slice:
    stop = entry.stop if entry.stop >= 0 else None
    return slice(entry.start, stop, entry.step) if entry else slice(0)


def are_equal(a: Shape, b: Shape) -> bool:
    """Tuples compare their entries before their lengths, which would tie unrelated sizes."""
    return len(a) == len(b) and a == b


def reshape(x: Array, shape: Shape) -> Array:
    return x if are_equal(x.shape, shape) else Reshape(shape)(x)


def broadcast(x: Array, shape: Shape) -> Array:
    return x if are_equal(x.shape, shape) else Broadcast(shape)(x)


def padded_examples(x: Array, ndim: int) -> Array:
    """Give each example in ``x`` ``ndim`` axes, so broadcasting keeps the examples in front."""
    return reshape(x, (x.shape[0], *(1,) * (ndim + 1 - x.ndim), *x.shape[1:]))


def move_axes(x: Array, sources: Shape, start: int) -> Array:
    """Move the axes ``sources``, in that order, to lie side by side from ``start``."""
    rest = [axis for axis in range(x.ndim) if axis not in sources]
    order = (*rest[:start], *sources, *rest[start:])
    return x if order == tuple(range(x.ndim)) else Transpose(order)(x)


def from_end(axis: int, x: Array) -> int:
    """Count ``axis`` from the last, so that a new first axis does not move it."""
    return normalize_axis_index(axis, x.ndim) - len(x.shape)

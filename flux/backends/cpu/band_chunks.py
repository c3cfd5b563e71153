"""Cutting a kernel into equal chunks along its outermost axis."""

import math
from collections.abc import Container
from typing import NamedTuple

from flux.backends.cpu.folds import in_parts, parts_of_fold, rounds_of
from flux.backends.cpu.products.blocking import parts_of
from flux.backends.cpu.source import VECTOR
from flux.compiler.kernels import Kernel, Summing
from flux.compiler.matrix_operands import Axis, Matrix, Run
from flux.compiler.program import Launch, Storage

_FEWEST_ROWS = 32
"""Of a product in one chunk, which must pay for reading all of the right operand."""


class Span(NamedTuple):
    """The bytes of a storage that the first chunk touches, and the step to the next."""

    start: int
    stop: int
    stride: int | None
    """``None`` if the kernels differ."""
    shared: int
    """The bytes that every chunk touches."""

    @property
    def is_confined(self) -> bool:
        """Whether no two chunks touch the same bytes."""
        return self.stride is not None and self.stop - self.start <= self.stride

    def joined(self, other: "Span") -> "Span":
        stride = self.stride if self.stride == other.stride else None
        shared = max(self.shared, other.shared)
        return Span(min(self.start, other.start), max(self.stop, other.stop), stride, shared)


class Chunk(NamedTuple):
    launch: Launch
    strides: tuple[int, ...]
    """For each ref, the bytes from one chunk to the next."""


def finest_cut(launch: Launch) -> int:
    """Return the greatest number of chunks that it can be cut into. Any divisor will do too."""
    kernel = launch.kernel
    counts_rows = any(operand.dtype is None and operand.strides[0] for operand in kernel.operands)
    if counts_rows or kernel.scatters or kernel.summing is Summing.COARSE:
        return 1
    if kernel.fold and 0 in kernel.folded_axes():  # a chunk must be whole parts
        parts, is_even = parts_of_fold(kernel), kernel.shape[1:] or kernel.shape[0] % VECTOR == 0
        return math.gcd(kernel.shape[0], parts) if is_even and rounds_of(kernel) % parts == 0 else 1
    if kernel.product is None:
        return kernel.shape[0] if parts_of_fold(kernel) == 1 else 1
    a, b = product = kernel.product
    if parts_of(product.stacks, product.rows, kernel.shape[-1], product.depth) > 1:
        return 1  # a chunk sums its inner axis whole, which would round differently
    cut = (a.stack, b.stack) if product.stacks > 1 else (a.rows,)
    return math.gcd(kernel.shape[0], *(axis[0].size for axis in cut))


def most_chunks(launch: Launch) -> float:
    product = launch.kernel.product
    return product.rows // _FEWEST_ROWS if product and product.stacks == 1 else math.inf


def spans_of(
    launches: list[Launch],
    count: int,
    known: dict[Storage, Span],
    among: Container[Storage] | None = None,
) -> dict[Storage, Span]:
    """Return the span of each storage, were there ``count`` chunks, joined with those ``known``."""
    found = dict(known)
    for launch in launches:
        kernel, strides = _cut(launch.kernel, count)
        layouts = kernel.layouts()
        for i, ref, stride in zip(kernel.in_memory(), launch.refs, strides, strict=True):
            if among is not None and ref.storage not in among:
                continue
            covered, size = layouts[i]._replace(offset=0).span(), ref.dtype.itemsize
            first = ref.layout.offset  # which may vary, and a range would pin it
            start, stop = (first + covered.start) * size, (first + covered.stop) * size
            if i in kernel.tables:
                start, stop, stride = 0, ref.storage.nbytes, 0
            span = Span(start, stop, stride, 0 if stride else stop - start)
            found[ref.storage] = span.joined(found.get(ref.storage, span))
    return found


def chunk_of(launch: Launch, count: int) -> tuple[Chunk, Launch | None]:
    """Return the first chunk, and for a fold across chunks, the launch that joins their results."""
    first, *join = in_parts(launch)
    kernel, strides = _cut(first.kernel, count)
    if not join:
        return Chunk(first._replace(kernel=kernel), strides), None
    assert kernel.target is not None and kernel.fold is not None and kernel.fold.parts is not None
    kernel = kernel._replace(fold=kernel.fold._replace(parts=kernel.fold.parts // count))
    position, share = (
        kernel.in_memory().index(first.kernel.target or 0),
        first.target.storage.nbytes // count,
    )
    strides = (*strides[:position], share, *strides[position + 1 :])
    return Chunk(first._replace(kernel=kernel), strides), join[0]


def _cut(kernel: Kernel, count: int) -> tuple[Kernel, tuple[int, ...]]:
    rows = kernel.shape[0] // count
    steps = [rows * operand.strides[0] for operand in kernel.operands]
    product = kernel.product
    if product is not None:
        a, b = product
        if product.stacks > 1:
            (left, steps[0]), (right, steps[1]) = _share(a.stack, count), _share(b.stack, count)
            a, b = Matrix(left, *a[1:]), Matrix(right, *b[1:])
        else:
            left, steps[0] = _share(a.rows, count)
            a = a._replace(rows=left)
        product = product._replace(a=a, b=b)
    pairs = zip(steps, kernel.operands, strict=True)
    strides = tuple(step * o.dtype.itemsize for step, o in pairs if o.dtype is not None)
    return kernel._replace(shape=(rows, *kernel.shape[1:]), product=product), strides


def _share(axis: Axis, count: int) -> tuple[Axis, int]:
    (size, stride), *inner = axis
    return (Run(size // count, stride), *inner), size // count * stride

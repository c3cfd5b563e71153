"""A kernel as every device sees it: a loop over a shape, strided operands, and statements.

In their C, ``aN`` is operand N's pointer and ``oN`` its offset at the present element. A failed
check sets ``bad``. The device supplies these, and the loops.
"""

import functools
import math
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from flux.compiler.graph import Node
from flux.compiler.matrix_operands import Matrix, length
from flux.compiler.statements import Kind, Statement
from flux.core.primitive import DType, Primitive
from flux.core.sizes import is_fixed, is_same
from flux.dtypes import is_half, kind_of
from flux.ops.elementwise import Pointwise
from flux.ops.gathering import Gather, ScatterAdd
from flux.ops.products import MatMul
from flux.ops.reductions import Reduce
from flux.ops.shapes import Assembly, Iota, Layout
from flux.tree.leaves import Shape


class _Types(dict[DType, str]):
    """Halves are spelt as their bits. They cannot be listed, as bfloat16 is slow to import."""

    def __contains__(self, dtype: Any) -> bool:
        return super().__contains__(dtype) or is_half(dtype)

    def __missing__(self, dtype: DType) -> str:
        if not is_half(dtype):
            raise KeyError(dtype)
        return "u16"


C_TYPES = _Types(
    {
        np.dtype(bool): "u8",
        **{np.dtype(f"f{size}"): f"f{8 * size}" for size in (4, 8)},
        **{
            np.dtype(f"{kind}{size}"): f"{kind}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)
        },
    }
)
"""How an element is spelt in memory. Each device's prelude defines these names."""


SHORT_SUM = 256
"""Terms, beyond which a float32 sum would lose digits, and so accumulates in float64."""
FOLD_LANES = 16
"""On the CPU, a fold of the last axis deals its terms out to so many totals."""


def has_kernel(node: Node) -> bool:
    """Tell whether a kernel can compute ``node``. The rest are calls of a library."""
    return _has_kernel(node.primitive, *[(n.shape, n.dtype, n.weak) for n in (node, *node.args)])


@functools.lru_cache(maxsize=4096)
def _has_kernel(primitive: Primitive, *types: tuple[Shape, DType, bool]) -> bool:
    if any(dtype not in C_TYPES or 0 in shape for shape, dtype, _ in types):
        return False
    result, *args = (SimpleNamespace(shape=s, dtype=d, weak=w) for s, d, w in types)
    if isinstance(primitive, Pointwise):
        dtypes = primitive.signature(*args)
        # NumPy checks that a Python integer fits the array's dtype, which C would not.
        narrows = (
            arg.weak and dtype.kind in "iu" and dtype != np.int64
            for arg, dtype in zip(args, dtypes, strict=False)
        )
        is_typed = all(dtype in C_TYPES for dtype in dtypes) and not any(narrows)
        has_halves = any(map(is_half, (*dtypes, *(arg.dtype for arg in args))))
        is_typed &= primitive.takes_halves or not has_halves
        return is_typed and primitive.expression(dtypes) is not None
    if isinstance(primitive, MatMul):
        return kind_of(result.dtype) == "f" and not is_half(args[0].dtype)
    if is_half(result.dtype):  # which a kernel can move, but not add up
        pieces = primitive.pieces(result.shape) if isinstance(primitive, Assembly) else None
        return isinstance(primitive, Gather) if pieces is None else not any(p.adds for p in pieces)
    return isinstance(primitive, Reduce | Gather | ScatterAdd | Assembly | Iota)


def value_type(dtype: DType) -> str:
    """Spell a value in a register, where a byte-wide truth value would only slow the loop."""
    return "i32" if dtype.kind == "b" else C_TYPES[dtype]


def literal(number: float) -> str:
    if math.isinf(number):
        return "INFINITY" if number > 0 else "-INFINITY"
    # OpenCL has no long long. Elsewhere, a constant too large for a long becomes one.
    return f"({int(number) + 1}L - 1)" if number < 0 else f"{int(number)}UL"


def distinct_elements(layout: Layout) -> int:
    """Count an array's elements, but not the repeats that broadcasting makes."""
    return math.prod(size for size, step in zip(layout.shape, layout.strides, strict=True) if step)


class Operand(NamedTuple):
    dtype: DType | None
    """``None`` for a counter, which has an offset but no memory."""
    strides: Shape


class Fold(NamedTuple):
    """Combines ``value`` over the axes on which the kernel's ``target`` has no stride."""

    value: str
    combine: str
    start: str
    accumulator: str
    drifts: bool = False
    """Whether it is a float sum with no spare digits, whose rounding errors pile up if long."""
    parts: int | None = None
    """If it is cut, into how many. The target then has a dense set of results for each."""

    def add(self, total: str, value: str) -> list[str]:
        """Return C that folds ``value`` into ``total``, and calls them ``next`` and ``so_far``."""
        return [
            f"const {self.accumulator} so_far = {total}, next = {value};",
            f"{total} = {self.combine.format('so_far', 'next')};",
        ]

    def joining(self, parts: Layout, dtype: DType, target: Operand) -> "Kernel":
        """Return the kernel that folds partial results, its first operand, into ``target``."""
        load = Statement(Kind.LOAD, "share", "a0[o0]", C_TYPES[dtype], operand=0)
        operands, fold = (Operand(dtype, parts.strides), target), self._replace(value="share")
        kernel = Kernel(parts.shape, operands, (), (load,), 1, fold, stores=frozenset({1}))
        return (
            kernel.with_merged_axes() if is_fixed(parts.shape) else kernel
        )  # there may be one part


class Product(NamedTuple):
    """Operands 0 and 1 are multiplied as matrices, into the value named ``product``.

    The kernel's last axis is the columns. Its others count through the stack and the rows.
    """

    a: Matrix
    b: Matrix

    @property
    def stacks(self) -> int:
        return length(self.a.stack)

    @property
    def rows(self) -> int:
        return length(self.a.rows)

    @property
    def depth(self) -> int:
        return length(self.b.rows)

    @property
    def columns(self) -> int:
        return length(self.b.columns)

    @property
    def is_even(self) -> bool:
        """Whether the rows and the columns of both operands are each one run."""
        return all(len(matrix.rows) == len(matrix.columns) == 1 for matrix in self)


class Summing(Enum):
    """How a product takes its terms. Each way rounds differently."""

    IN_ORDER = auto()
    DEALT = auto()
    """To the lanes of a vector."""
    COARSE = auto()
    """In pairs, with both operands rounded to bfloat16."""


class Kernel(NamedTuple):
    shape: Shape
    operands: tuple[Operand, ...]
    setup: tuple[Statement, ...]
    """What is the same for every element, to run once."""
    body: tuple[Statement, ...]
    target: int | None = None
    """The operand that a fold or a scatter adds into: several elements may meet there."""
    fold: Fold | None = None
    product: Product | None = None
    stores: frozenset[int] = frozenset()
    """The operands that it writes, the target included."""
    tables: frozenset[int] = frozenset()
    """The operands that it addresses by an index, and so not by their strides alone."""
    is_unrolled: bool = False
    """Whether its one axis counts examples, each of which has many elements of an operand."""
    summing: Summing = Summing.IN_ORDER

    @property
    def has_checks(self) -> bool:
        return any(statement.kind is Kind.CHECK for statement in self.body)

    @property
    def scatters(self) -> bool:
        return self.target is not None and self.fold is None

    def folded_axes(self) -> list[int]:
        """Return the axes along which elements meet in the target."""
        strides = () if self.target is None else self.operands[self.target].strides
        return [axis for axis, step in enumerate(strides) if step == 0]

    def kept_shape(self) -> Shape:
        folded = self.folded_axes()
        return tuple(1 if axis in folded else size for axis, size in enumerate(self.shape))

    def in_memory(self) -> list[int]:
        """Return the operand that each ref of a launch stands for. A counter has no ref."""
        return [i for i, operand in enumerate(self.operands) if operand.dtype is not None]

    def accesses(self, operand: int) -> int:
        """Return how many statements of the body read or write an operand."""
        return sum(statement.operand == operand for statement in self.body)

    def layouts(self) -> list[Layout]:
        """Return how each operand is read, from its first element."""
        layouts = [Layout(self.shape, operand.strides) for operand in self.operands]
        for i, matrix in enumerate(self.product or ()):
            sizes, strides = zip(*(run for axis in matrix for run in axis), strict=True)
            layouts[i] = Layout(sizes, strides)
        return layouts

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def traffic(self) -> int:
        """Return the bytes that it reads and writes, with each element counted once."""
        total = 0
        for i, (operand, layout) in enumerate(zip(self.operands, self.layouts(), strict=True)):
            if i in self.tables:
                elements = math.prod(self.shape) * self.accesses(i)
            else:  # the span is less if windows overlap
                elements = min(distinct_elements(layout), len(layout.span()))
            total += 0 if operand.dtype is None else elements * operand.dtype.itemsize
        return total

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def with_merged_axes(self) -> "Kernel":
        """Return the same kernel over as few axes as its strides allow, and at least one."""
        axes: list[tuple[int, list[int]]] = []
        for axis, size in enumerate(self.shape):
            strides = [operand.strides[axis] for operand in self.operands]
            if self.product and axis == len(self.shape) - 1:
                axes = [*(axes or [(1, [0] * len(strides))]), (size, strides)]
            elif size == 1:
                continue
            elif axes and self._merges(axis, axes[-1][1], strides):
                axes[-1] = axes[-1][0] * size, strides
            else:
                axes.append((size, strides))
        axes = axes or [(1, [0] * len(self.operands))]
        operands = tuple(
            Operand(operand.dtype, tuple(strides[i] for _, strides in axes))
            for i, operand in enumerate(self.operands)
        )
        return self._replace(shape=tuple(size for size, _ in axes), operands=operands)

    def _merges(self, axis: int, outer: list[int], inner: list[int]) -> bool:
        size = self.shape[axis]
        ends_fold = (
            self.fold and axis in self.folded_axes() and math.prod(self.shape[axis + 1 :]) == 1
        )
        if ends_fold and not is_same(size % FOLD_LANES, 0):
            return False  # it would change which terms meet in a total
        return is_same(tuple(outer), tuple(size * stride for stride in inner))

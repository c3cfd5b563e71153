"""Writing the statements of one kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flux.compiler.graph import Node, Number, name_of
from flux.compiler.kernels import (
    C_TYPES,
    SHORT_SUM,
    Fold,
    Kernel,
    Operand,
    Product,
    literal,
    value_type,
)
from flux.compiler.matrix_operands import Matrix
from flux.compiler.passes.fusion import row_axes
from flux.compiler.program import Launch, Ref
from flux.compiler.statements import Formula, Kind, Statement
from flux.core.primitive import DType
from flux.core.sizes import exceeds, is_fixed
from flux.ops.elementwise import Pointwise
from flux.ops.gathering import Gather
from flux.ops.reductions import Reduce, Sum
from flux.ops.shapes import Broadcast, Iota, Layout, Reshape
from flux.tree.leaves import Shape


class Value(NamedTuple):
    name: str
    dtype: DType
    varies: bool


class Element(NamedTuple):
    """The place in an operand that a statement reads or writes."""

    operand: int
    offset: str
    indices: tuple[str, ...] = ()
    """The names of the values in its offset."""

    def __str__(self) -> str:
        return f"a{self.operand}[{self.offset}]"

    def moved(self, indices: Sequence[Value], strides: Sequence[int]) -> "Element":
        names = tuple(index.name for index in indices)
        jumps = "".join(f" + {name} * {step}" for name, step in zip(names, strides, strict=True))
        return Element(self.operand, self.offset + jumps, names)


class Applied(NamedTuple):
    """A primitive's C expression, and the names of its operands."""

    expression: str
    args: tuple[str, ...]


class KernelWriter:
    """Builds a kernel over ``shape``. ``locate`` tells where a node from outside is stored."""

    def __init__(self, shape: Shape, locate: Callable[[Node], Ref], inline: set[Node]) -> None:
        self.shape = shape
        self.locate = locate
        self.inline = inline
        self.values: dict[Node, Value] = {}
        self.operands: dict[Ref | Layout | int, int] = {}
        self.layouts: list[Operand] = []
        self.refs: list[Ref] = []
        self.setup: list[Statement] = []
        self.body: list[Statement] = []
        self.names: list[str] = []
        self.target: int | None = None
        self.fold: Fold | None = None
        self.product: Product | None = None
        self.stores: set[int] = set()
        self.tables: set[int] = set()

    def finish(self, node: Node | None = None, purpose: str = "") -> Launch:
        assert 0 not in self.shape, "a kernel always visits at least one element"
        operands, setup, body = tuple(self.layouts), tuple(self.setup), tuple(self.body)
        stores, tables = frozenset(self.stores), frozenset(self.tables)
        kernel = Kernel(
            self.shape, operands, setup, body, self.target, self.fold, self.product, stores, tables
        ).with_merged_axes()
        name = ", ".join([*self.names, purpose] if purpose else self.names) or "copy"
        return Launch(f"{name} over {self.shape}", kernel, tuple(self.refs), node)

    def value(self, node: Node) -> Value:
        if node not in self.values:
            if node in self.inline and not isinstance(node.primitive, Number):
                self.compute(node)
            else:
                self.values[node] = self.load(self.locate(node))
        return self.values[node]

    def compute(self, node: Node) -> None:
        primitive = node.primitive
        if isinstance(primitive, Pointwise):
            args = [self.value(arg) for arg in node.args]
            value = self.apply(primitive, primitive.signature(*node.args), args)
        elif isinstance(primitive, Gather):
            element = self._indexed(node, self.locate(node.args[0]))
            value = self._define(Kind.LOAD, element, node.dtype, varies=True)
        elif isinstance(primitive, Iota):
            layout = Broadcast(self.shape).layout(Layout.dense(node.shape))
            counter = self._operand(layout, None, layout.strides)
            value = self._define(Kind.COUNT, Element(counter, f"o{counter}"), node.dtype, True)
        else:  # an inline scalar, spread over a shape
            value = self.value(node.args[0])
        self.values[node] = value
        if node not in self.inline:
            self.names.append(name_of(node))

    def multiply(self, node: Node, a: tuple[Ref, Matrix], b: tuple[Ref, Matrix]) -> None:
        """Make this the epilogue of the product that gives ``node``. It must be the first call."""
        for i, (ref, _) in enumerate((a, b)):
            self._operand(i, ref, (0,) * len(self.shape))
        self.product = Product(a[1], b[1])
        self.values[node] = Value("product", node.dtype, varies=True)
        self.names.append("matmul")

    def load(self, ref: Ref) -> Value:
        ref = ref.spread(self.shape)
        i, varies = self._operand(ref, ref, ref.layout.strides), any(ref.layout.strides)
        return self._define(Kind.LOAD, Element(i, f"o{i}" if varies else "0"), ref.dtype, varies)

    def store(self, ref: Ref, value: Value | None, adds: bool = False) -> None:
        ref = ref.spread(self.shape)
        i = self._operand(ref, ref, ref.layout.strides)
        self._write(Kind.ADD if adds else Kind.STORE, Element(i, f"o{i}"), value)

    def reduce(self, node: Node, reduction: Reduce, into: Ref) -> None:
        value = self.value(node.args[0])
        kept = Reshape(reduction.kept(self.shape)).layout(into.layout)
        assert kept is not None
        into = into.seen_as(kept).spread(self.shape)
        self.target = self._operand(into, into, into.layout.strides)
        self.stores.add(self.target)
        terms = math.prod(self.shape[axis] for axis in reduction.axes)
        is_single_sum = isinstance(reduction, Sum) and node.dtype == np.float32
        widens = is_single_sum and exceeds(terms, SHORT_SUM)
        is_any = isinstance(reduction, Sum) and node.dtype.kind == "b"
        combine = "{0} | {1}" if is_any else reduction.combine.code
        assert combine is not None
        if not is_fixed(widens):  # rounding each float64 sum gives just what float32 would
            combine = f"{widens} ? {combine} : (f32)({combine})"
        accumulator = value_type(node.dtype) if widens is False else "f64"
        drifts = isinstance(reduction, Sum) and node.dtype == np.float64
        start = literal(reduction.start(node.dtype))
        self.fold = Fold(value.name, combine, start, accumulator, drifts)
        self.names.append(name_of(node))

    def scatter(self, node: Node, into: Ref) -> None:
        value = self.value(node.args[0])
        element = self._indexed(node, into)
        self.target = element.operand
        self._write(Kind.OR if node.dtype.kind == "b" else Kind.ADD, element, value)
        self.names.append(name_of(node))

    def apply(self, primitive: Pointwise, signature: tuple[DType, ...], args: list[Value]) -> Value:
        *dtypes, result = signature
        args = [self._cast(arg, dtype) for arg, dtype in zip(args, dtypes, strict=True)]
        if primitive.is_check:
            failure = Applied(primitive.failure(), tuple(arg.name for arg in args))
            self.body.append(_statement(Kind.CHECK, "bad", failure, result))
        expression = primitive.expression(signature)
        assert expression is not None
        expression = f"({expression}) != 0" if result.kind == "b" else expression
        return self._evaluate(expression, args, result)

    def _cast(self, value: Value, dtype: DType) -> Value:
        if dtype == value.dtype:
            return value
        expression = "({0} != 0)" if dtype.kind == "b" else f"(({C_TYPES[dtype]}){{0}})"
        return self._evaluate(expression, [value], dtype)

    def _indexed(self, node: Node, table: Ref) -> Element:
        """Return the element of ``table`` that a gather or scatter meets."""
        trailing = row_axes(node)
        indices: Sequence[Value] = [
            self.load(_padded(self.locate(index), trailing)) if trailing else self.value(index)
            for index in node.args[1:]
        ]
        shape, strides, offset = table.layout
        rows = table.seen_as(Layout(shape[len(indices) :], strides[len(indices) :], offset))
        rows = rows.spread(self.shape)
        i = self._operand(rows, rows, rows.layout.strides)
        self.tables.add(i)
        return Element(i, f"o{i}").moved(indices, strides[: len(indices)])

    def _operand(self, key: Ref | Layout | int, ref: Ref | None, strides: Shape) -> int:
        if key not in self.operands:
            self.operands[key] = len(self.layouts)
            self.layouts.append(Operand(None if ref is None else ref.dtype, strides))
            self.refs += [] if ref is None else [ref]
        return self.operands[key]

    def _write(self, kind: Kind, element: Element, value: Value | None) -> None:
        """With no value, write zero."""
        code, reads = (value.name, (*element.indices, value.name)) if value else ("0", ())
        self.body.append(Statement(kind, str(element), code, reads=reads, operand=element.operand))
        self.stores.add(element.operand)

    def _evaluate(self, expression: str, args: Sequence[Value], dtype: DType) -> Value:
        applied = Applied(expression, tuple([arg.name for arg in args]))
        return self._define(Kind.COMPUTE, applied, dtype, any(arg.varies for arg in args))

    def _define(self, kind: Kind, source: Element | Applied, dtype: DType, varies: bool) -> Value:
        name = f"v{len(self.setup) + len(self.body)}"
        (self.body if varies else self.setup).append(_statement(kind, name, source, dtype))
        return Value(name, dtype, varies)


@functools.lru_cache(maxsize=16384)  # the rounds of a long loop repeat the same statements
def _statement(kind: Kind, result: str, source: Element | Applied, dtype: DType) -> Statement:
    c_type = "" if kind is Kind.CHECK else value_type(dtype)
    if isinstance(source, Applied):
        formula, code = Formula.of(source.expression), source.expression.format(*source.args)
        reads = tuple(source.args[i] for i in formula.operands)
        return Statement(kind, result, code, c_type, reads, calls=formula.calls)
    if kind is not Kind.LOAD:
        return Statement(kind, result, source.offset, c_type, source.indices)
    code = f"{source} != 0" if dtype.kind == "b" else str(source)  # any byte but 0 is true
    return Statement(kind, result, code, c_type, source.indices, source.operand)


def _padded(ref: Ref, axes: int) -> Ref:
    shape, strides, offset = ref.layout
    return ref.seen_as(Layout(shape + (1,) * axes, strides + (0,) * axes, offset))

"""Building a graph by calling NumPy's functions on arrays that only record."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, TypeVar
from weakref import ref

import numpy as np

from flux.compiler.graph import DeviceInput, Graph, Input, Node, Number, RuleSlot, Table, Writes
from flux.compiler.interpreter import value_of
from flux.compiler.varying import Sizes
from flux.core.box import Box, concrete, fetched
from flux.core.capture import copied
from flux.core.operands import as_array, unlabelled
from flux.core.primitive import DType, Operands, Primitive
from flux.core.sized import Sized
from flux.core.sizes import Size, is_fixed, present, shape_evaluator
from flux.core.trace import Trace
from flux.dtypes import kind_of
from flux.errors import DeviceError
from flux.fast_paths import fast_path
from flux.numpy_api.surface import NumpySurface
from flux.ops.shapes import Layout
from flux.tree.leaves import Array, OnDevice, Scope, Shape, device_name

T = TypeVar("T")


class RecordedArray(NumpySurface):
    """An array inside a compiled function. Its ``inner`` is ``None`` until a plan has run.

    Python may ask for its numbers at any time, and after the call it acts as a plain array.
    """

    __slots__ = ()
    node: Node
    trace_: "GraphBuilder"

    dtype = property(attrgetter("node.dtype"))

    @property
    @fast_path
    def shape(self) -> Shape:
        node = self.node
        if not node.varies or self.trace_.is_symbolic:
            return node.shape
        return shape_evaluator(node.shape)() if self.inner is None else self.inner.shape

    @property
    @fast_path
    def device(self) -> str:
        if self.inner is None and self.trace_.device is not None:
            return self.trace_.device.name  # type: ignore[no-any-return]
        return device_name(self.inner)

    def lacks(self, dtype: Any) -> bool:
        if self.inner is None and self.trace_.device is not None:
            return self.trace_.device.device.lacks(np.dtype(dtype))  # type: ignore[no-any-return]
        return super().lacks(dtype)

    def unwrapped(self) -> Array:
        if self.trace_.open:
            value = self.trace_.value_of(self.node)
            if isinstance(value, OnDevice):
                return value.read_only()
            view = np.asarray(value).view()
            view.flags.writeable = False  # a write to it would not reach the graph
            return view
        if self.inner is None:
            raise RuntimeError("This array has no value: the compiled call that made it failed.")
        return self.inner

    def __hash__(self) -> int:  # type: ignore[override]
        """Hash as NumPy would: a scalar by its value, and an array not at all."""
        return hash(fetched(self.released("a key"))[()])

    def has_failed(self) -> bool:
        return self.inner is None

    def differentiated(self) -> bool:
        return bool(self.node.live & self.trace_.differentiating)

    def scope(self) -> Scope | None:
        flowing = self.node.live & self.trace_.differentiating
        return self.trace_.tapes[flowing.bit_length() - 1] if flowing else None

    @fast_path
    def snapshot(self) -> Box:
        return self.trace_.box(self.node) if self.trace_.open else super().snapshot()


class GraphBuilder(Trace):
    """A trace that adds a node for each primitive, and computes nothing.

    Every array and number is an input, so the graph depends on shapes and control flow alone.
    Nodes are interned in ``table``, so a graph that is built again is the very same objects.
    """

    is_lazy = property(attrgetter("open"))
    device: Any = None
    """The trace of the device arrays among its inputs, if any."""
    differentiating = 0
    """The bits, in ``Node.live``, of the gradients in progress."""
    examples = 0
    is_symbolic = False
    """Whether its arrays show a ``Size`` where one varies. They do while it makes what it keeps."""
    sizes: Sizes | None = None

    def __init__(self, table: Table) -> None:
        self.level, self.open = -1, True
        self.table = table
        self.arrays: list[Array] = []
        self.numbers: list[float] = []
        self.nodes: list[Node] = []  # in the order of the program, with repeats
        self.checks: list[Node] = []
        self.rules: list[Primitive] = []
        self.tapes: list[Scope] = []  # one for each bit of Node.live
        self.boxes: list[ref[Any]] = []
        self.held: dict[int, Node] = {}  # the inputs that are not copies, by the id of each array

    def fork(self) -> "GraphBuilder":
        """Return a builder for passes, whose constants follow this one's inputs."""
        fork = GraphBuilder(self.table)
        fork.is_symbolic = True
        fork.arrays, fork.numbers, fork.device = [*self.arrays], [*self.numbers], self.device
        return fork

    def close(self) -> None:
        if self.sizes is not None:
            self.sizes.give_back()
        super().close()
        # Its boxes point back to it, so its arrays would live until the collector found the cycle,
        # or for as long as any box did.
        self.__dict__ = {}

    def variables(self) -> Sizes:
        if self.sizes is None:
            self.sizes = Sizes.borrowed_from(self.table)
        return self.sizes

    def varying(self, size: int) -> Any:
        """Return a ``Size`` for the one integer that is known to change, from the first call on."""
        return self.variables().variable("known to vary", size)

    def graph(self, outputs: tuple[Node, ...], writes: Writes = ()) -> Graph:
        """Return what these and the checks depend on, in the order of the program."""
        return Graph.of(self.nodes, outputs, tuple(self.checks), writes, self.examples)

    @fast_path
    def apply(self, primitive: Primitive, args: Operands) -> Array:
        if not self.open:
            return super().apply(primitive, args)
        parts: list[Any] = [primitive]
        for arg in args:
            if not isinstance(arg, Box):
                is_number = type(arg) is float or (type(arg) is int and abs(arg) < 2**63)
                is_number = is_number or type(arg) is Size
                parts.append(self.add_number(arg) if is_number else self._captured(arg, args))
            elif arg.trace_ is self:
                parts.append(arg.node)
            elif arg.trace_.level > self.level:
                return arg.trace_.apply(primitive, args)
            else:  # a device array, or another thread's
                parts.append(self._captured(arg.concrete(), args))
        if primitive.per_call:
            if not any(node.live & self.differentiating for node in parts[1:]):
                return self.box(parts[1])
            parts[0] = RuleSlot(len(self.rules))
            self.rules.append(primitive)
        key = tuple(parts)
        node = self.table.get(key) or self._new_node(key)
        self.nodes.append(node)
        if primitive.is_check:
            self.checks.append(node)
        return self.box(node)

    def _new_node(self, key: tuple[Any, ...]) -> Node:
        if isinstance(key[0], Sized) and not self.is_symbolic:
            key = self.variables().primitive((len(self.nodes), len(self.arrays)), key), *key[1:]
        return self.table.get(key) or self.table.setdefault(key, Node.of(*key))  # type: ignore[no-any-return]

    def create(self, like: Box, primitive: Primitive, args: Operands) -> Array:
        box = self.apply(primitive, args)
        if self.open and like.differentiated() and kind_of(box.dtype) in "fc":
            live = like.node.live & self.differentiating  # so that it may take tracked values
            key = "tracked", box.node, live
            if key not in self.table:
                self.table[key] = replace(box.node, live=live)
            box.node = self.nodes[-1] = self.table[key]
        return box

    @fast_path
    def call_pure(self, f: Callable[..., Array], args: Operands) -> Array:
        if not self.open:
            return f(*args)
        parts: list[Hashable] = [f]
        for arg in args:
            if type(arg) is RecordedArray and arg.trace_ is self:
                parts.append(arg.node)
            elif _is_setting(arg):
                parts.append(arg)
            else:
                return f(*args)
        try:
            return self.box(self.memoised(parts, _node_of, f, args))
        except Exception:
            if self.is_symbolic or not (self.sizes and self.sizes.bound):
                raise
        return f(*args)  # on plain integers, for its message to show them

    def call_staged(self, f: Callable[..., Operands], args: Operands) -> Operands:
        """``f`` may hold sizes as plain integers, which only a real call lets vary."""
        own = [x for x in args if isinstance(x, Box)]
        if not self.open or Size in map(type, args) or any(x.trace_ is not self for x in own):
            return f(*args)
        nodes = [
            self.add_number(x) if type(x) in (int, float) else self.nodes_of([x])[0] for x in args
        ]
        if any(node.varies for node in nodes):
            return f(*map(self.box, nodes))
        found = self.memoised((f, *nodes), lambda: self.nodes_of(f(*map(self.box, nodes))))
        return [*map(self.box, found)]

    def memoised(self, parts: Iterable[Hashable], f: Callable[..., T], *args: Any) -> T:
        """Call ``f``, which returns nodes, or add again what it recorded for the same ``parts``."""
        key = len(self.arrays), len(self.numbers), *parts
        if (known := self.table.get(key)) is None:
            logs: list[list[Any]] = [self.nodes, self.checks, self.arrays, self.numbers]
            starts = list(map(len, logs))
            was_symbolic, self.is_symbolic = self.is_symbolic, True
            try:
                result = f(*args)
            finally:
                self.is_symbolic = was_symbolic
            self.table[key] = result, *(log[n:] for log, n in zip(logs, starts, strict=True))
            return result
        result, nodes, checks, arrays, numbers = known
        self.nodes += nodes
        self.checks += checks
        self.arrays += arrays
        self.numbers += numbers
        return result

    @fast_path
    def box(self, node: Node) -> RecordedArray:
        box = RecordedArray(None, node, self)
        self.boxes.append(ref(box))
        return box

    def adopt(self, box: Box) -> None:
        if self.open:
            box.inner = None
            self.boxes.append(ref(box))

    def note_examples(self, count: int) -> None:
        place = "examples", len(self.nodes)
        found = None if self.is_symbolic else self.variables().at(place, [count], None)
        self.examples = count if found is None else found[0]

    def maker_of(self, box: Box) -> Primitive | None:
        primitive = super().maker_of(box)
        return primitive if self.is_symbolic else present(primitive)

    def value_of(self, node: Node) -> Any:
        """Compute a value that Python has asked for, eagerly, and leave the graph whole."""
        return value_of(node, {}, self.arrays, self.numbers)

    @fast_path
    def nodes_of(self, arrays: Sequence[Array]) -> list[Node]:
        """Return the node of each array. One that it does not know is copied to a new input."""
        return [
            x.node
            if type(x) is RecordedArray and x.trace_ is self
            else self.held.get(id(x)) or self._captured(concrete(x), ())
            for x in arrays
        ]

    @fast_path
    def add_input(self, array: Array) -> Node:
        ordinal = len(self.arrays)
        self.arrays.append(array)
        if isinstance(array, OnDevice):
            return self._device_input(ordinal)
        key = ordinal, array.shape, array.strides, array.dtype, array.flags.aligned
        return self.table.get(key) or self.input_node(ordinal)

    def input_node(self, ordinal: int) -> Node:
        array = self.arrays[ordinal]
        if isinstance(array, OnDevice):
            return self._device_input(ordinal)
        shape, strides, dtype, size = array.shape, array.strides, array.dtype, array.itemsize
        is_dense, key = (flags := array.flags).c_contiguous, (ordinal, shape, strides, dtype, True)
        if not (dtype.isnative and flags.aligned) or math.gcd(size, *strides) < size:
            self.arrays[ordinal] = as_array(array).copy()  # kernels cannot read it as it is
            return self.input_node(ordinal)
        steps = tuple([step // size for step in strides])
        return self._sized_input(Input, ordinal, shape, steps, is_dense, dtype, key)

    def _sized_input(
        self,
        kind: Any,
        ordinal: int,
        shape: Shape,
        strides: Shape,
        is_dense: bool,
        dtype: DType,
        key: Any,
    ) -> Node:
        """Return the node that is kept under ``key``, or else one for any size that varies."""
        sizes = None
        if shape and not self.is_symbolic:
            place = kind, ordinal, len(self.nodes), len(shape), dtype, is_dense
            if sizes := self.variables().at(place, shape if is_dense else shape + strides, key):
                key = place, self.device, *sizes
        if (node := self.table.get(key)) is not None:
            return node  # type: ignore[no-any-return]
        if sizes:
            shape, strides = tuple(sizes[: len(shape)]), tuple(sizes[len(shape) :])
            strides = Layout.dense(shape).strides if is_dense else strides
        return self.table.setdefault(key, Node(kind(ordinal, strides), (), shape, dtype))  # type: ignore[no-any-return]

    def add_number(self, number: float) -> Node:
        self.numbers.append(number)
        return self.number_node(len(self.numbers) - 1)

    def number_node(self, ordinal: int) -> Node:
        number = self.numbers[ordinal]
        key = ordinal, type(number) if is_fixed(number) else number
        return self.table.get(key) or self.table.setdefault(  # type: ignore[no-any-return]
            key, Node(Number(ordinal), (), (), np.dtype(type(present(number))), weak=True)
        )

    def _device_input(self, ordinal: int) -> Node:
        array = self.arrays[ordinal]
        if array.trace_ is not self.device:
            if self.device is not None:
                raise DeviceError(
                    f"Arrays on {self.device.name} and on {array.device} cannot meet. Move one "
                    f"with flux.gpu(x, {self.device.name!r}), or both with flux.cpu."
                )
            self.device = array.trace_
        layout, dtype = array.inner.layout, array.inner.dtype
        key = ordinal, layout.shape, layout.strides, dtype, self.device
        return self.table.get(key) or self._sized_input(
            DeviceInput, ordinal, layout.shape, layout.strides, layout.is_dense(), dtype, key
        )

    def _captured(self, x: Any, args: Operands) -> Node:
        if type(x) in (int, complex):  # too wide to pass as a number, so give it its dtype now
            x = np.asarray(x, np.result_type(x, *(a.dtype for a in args if hasattr(a, "dtype"))))
        return self.add_input(copied(unlabelled(x)))


def _node_of(f: Callable[..., Array], args: Operands) -> Node:
    return f(*args).node  # type: ignore[no-any-return]


def _is_setting(x: Any) -> bool:
    """Tell whether ``x`` can be part of a key, where it must equal only what means the same."""
    if type(x) is tuple:
        return all(type(axis) is int for axis in x)
    if type(x) is float:
        return x % 1 > 0  # so not NaN, -0.0, or 1.0 for an axis
    return x is None or type(x) in (int, bool, str, type) or isinstance(x, np.dtype)

"""A graph as a function of MLX arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from flux.backends.device import Device, Resident
from flux.backends.mlx.memory import (
    Cell,
    Value,
    is_out_of_memory,
    mlx_type,
    read,
    refuse_if_huge,
    reporting_memory,
    to_mlx,
    written,
)
from flux.backends.mlx.operations import can_fail, failure, operand_types, operation
from flux.compiler.graph import Graph, Input, Node
from flux.core.primitive import DType
from flux.ops.elementwise import Pointwise
from flux.ops.shapes import Broadcast, Layout, View

RUNS_BEFORE_COMPILING = 8
"""Only a plan that is used again and again repays ``mx.compile``, and only on a GPU: MLX's CPU
build starts a C++ compiler for each kernel that it fuses."""

_MOST_FUSED = 24
"""Arrays for one kernel. Metal passes 31 buffers, three of which may describe the loop."""


class Executable:
    def __init__(self, device: Device, graph: Graph) -> None:
        self._device, self._graph, self._runs = device, graph, 0
        self._inputs = {
            n: n.primitive.ordinal for n in graph.nodes if isinstance(n.primitive, Input)
        }
        steps = [node for node in graph.nodes if not node.weak and node not in self._inputs]
        made = (node for node in steps if not isinstance(node.primitive, View))
        sizes = (math.prod(node.shape) * node.dtype.itemsize for node in (*made, *graph.outputs))
        refuse_if_huge(max(sizes, default=0))
        self._steps = [(node, operation(node), operand_types(node)) for node in steps]
        self._writes = [write for bundle in graph.writes for write in bundle]
        self._results = [*graph.outputs, *(write.value for write in self._writes)]
        uses = [
            pair for node, _, dtypes in self._steps for pair in zip(node.args, dtypes, strict=True)
        ]
        uses += [(node, node.dtype) for node in self._results]
        self._numbers: list[Any] = list(dict.fromkeys(pair for pair in uses if pair[0].weak))
        for _, dtype in uses:
            mlx_type(dtype)
        self._compiled: Callable[..., list[Value]] | None = None
        self._unfused: set[Node] = set()

    def run(self, arrays: Sequence[Any], numbers: Sequence[float]) -> list[Any] | None:
        self._runs += 1
        if self._runs == RUNS_BEFORE_COMPILING and self._device.is_gpu and len(self._steps) > 1:
            self._unfused = _fusion_breaks([node for node, *_ in self._steps], set(self._results))
            self._compiled = mx.compile(self._computed)
        with reporting_memory():
            given = [self._value(arrays[ordinal]) for ordinal in self._inputs.values()]
            given += [_number(numbers[n.primitive.ordinal], dtype) for n, dtype in self._numbers]
            if self._compiled is not None:
                try:
                    return self._run(self._compiled, given, arrays)
                except (RuntimeError, IndexError) as error:  # how MLX's compiler fails
                    if is_out_of_memory(error):
                        raise
                    self._compiled = None
            return self._run(self._computed, given, arrays)

    def _run(
        self, function: Callable[..., list[Value]], given: list[Value], arrays: Sequence[Any]
    ) -> list[Any] | None:
        """Nothing is written until all has been computed."""
        has_failed, *results = function(*given)
        count = len(self._graph.outputs)
        cells: dict[Cell, Value] = {}
        for write, value in zip(self._writes, results[count:], strict=True):
            target = arrays[self._inputs[write.target]]
            whole = cells.get(target.memory, target.memory.value)
            cells[target.memory] = written(whole, target.layout, value)
        mx.eval(has_failed, results[:count], list(cells.values()))
        if has_failed.item():
            return None
        for cell, value in cells.items():
            cell.value = value
        return [
            Resident(self._device, Cell(value), node.dtype, Layout.dense(node.shape))
            for node, value in zip(self._graph.outputs, results, strict=False)
        ]

    def _value(self, array: Any) -> Value:
        return read(array) if type(array) is Resident else self._device.upload(array).memory.value

    def _computed(self, *given: Value) -> list[Value]:
        """Return whether a check failed, then the outputs and the values to write."""
        values = dict(zip(self._inputs, given, strict=False))
        numbers = dict(zip(self._numbers, given[len(values) :], strict=True))

        def operand(node: Node, dtype: DType) -> Value:
            return numbers[node, dtype] if node.weak else values[node].astype(mlx_type(dtype))

        has_failed = mx.array(False)
        for node, compute, dtypes in self._steps:
            args = list(map(operand, node.args, dtypes))
            if can_fail(node):
                has_failed = has_failed | mx.any(failure(node.primitive, *args))
            values[node] = compute(*args).astype(mlx_type(node.dtype))
            if node in self._unfused:
                values[node] = mx.contiguous(values[node])  # which copies nothing
        return [has_failed, *(operand(node, node.dtype) for node in self._results)]


def _fusion_breaks(steps: list[Node], results: set[Node]) -> set[Node]:
    """Find values to store, so that MLX, which counts loosely, fuses no more than Metal passes.

    It may cut a tree of elementwise operations anywhere, so a value counts once for each use.
    """
    breaks: set[Node] = set()
    arrays: dict[Node, int] = {}
    for node in steps:
        if isinstance(node.primitive, Pointwise | Broadcast):
            counts = [(arrays.get(arg, 1), arg) for arg in node.args]
            arrays[node] = sum(count for count, _ in counts) + (node in results)
            for count, arg in sorted(counts, key=lambda pair: -pair[0]):
                if arrays[node] > _MOST_FUSED:
                    breaks.add(arg)
                    arrays[node] -= count - 1
                    arrays[arg] = 1
    return breaks


def _number(number: float, dtype: DType) -> Value:
    with np.errstate(over="ignore"):
        return to_mlx(np.array(number, dtype))

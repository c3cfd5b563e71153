"""A device that runs our kernels. Each kind subclasses it, and fills in its ``Driver``."""

import math

import numpy as np

from flux.backends.device import Resident
from flux.backends.gpu.driver import Driver
from flux.backends.gpu.extra_ops import is_extra_op
from flux.backends.gpu.plan import Plan
from flux.backends.gpu.schedule import lacks_float64, schedule
from flux.backends.gpu.source import Call
from flux.compiler.codegen.loops import body_graph
from flux.compiler.graph import Graph, Input, Node
from flux.compiler.kernels import C_TYPES, has_kernel
from flux.compiler.laps import listing
from flux.compiler.passes.halves import in_single
from flux.core.joint import Result
from flux.core.primitive import DType
from flux.errors import DeviceError
from flux.loops.primitive import Scan
from flux.ops.shapes import Layout, View
from flux.tree.leaves import Array

_SMALL_TRANSFER = 2**20
"""Elements, up to which it is quicker to fetch a view with its gaps than to close them first."""


class GpuDevice(Driver):
    takes_sizes = True

    def runs(self, node: Node) -> bool:
        if isinstance(node.primitive, View):
            return True
        if isinstance(node.primitive, Scan | Result):
            return self._repeats(node if isinstance(node.primitive, Scan) else node.args[0])
        if any(0 in each.shape for each in (node, *node.args)):
            return False
        if steps := in_single(node):
            return all(map(self.runs, steps))
        return has_kernel(node) or is_extra_op(node) or self.library_function(node) is not None

    def _repeats(self, loop: Node) -> bool:
        """Tell whether every step of a loop runs as it is. If not, its laps are written out."""
        graph, inputs = body_graph(loop)
        nodes = [*loop.args, *graph.nodes]
        if any(0 in n.shape or (self.lacks(n.dtype) and not n.weak) for n in nodes):
            return False
        return all(node in inputs or self.runs(node) for node in graph.nodes)

    def lacks(self, dtype: DType) -> bool:
        if dtype == np.float64:
            return not self.hardware.has_float64
        return dtype not in C_TYPES

    def upload(self, array: Array) -> Resident:
        if self.lacks(array.dtype):
            if array.dtype == np.float64:
                raise lacks_float64(self.name, "an array")
            raise DeviceError(
                f"The {self.name} device has no {array.dtype}. Convert the array with .astype, "
                "or keep it on the host, where flux.cpu brings the others."
            )
        with self.at_work:
            memory = self.store(np.asarray(array, order="C"))
        return Resident(self, memory, array.dtype, Layout.dense(array.shape))

    def download(self, resident: Resident) -> Array:
        (shape, strides, offset), dtype = resident.layout, resident.dtype
        is_dense = strides == Layout.dense(shape).strides
        covered = range(offset, offset + math.prod(shape)) if is_dense else resident.layout.span()
        if len(covered) > max(2 * math.prod(shape), _SMALL_TRANSFER):
            return self.download(self._compacted(resident))
        memory = np.empty(shape if is_dense or not covered else len(covered), dtype)
        if covered:
            with self.at_work:
                self.fetch((resident.memory, covered.start * dtype.itemsize), memory)
        if is_dense or not covered:
            return memory
        steps = [step * dtype.itemsize for step in strides]
        first = (offset - covered.start) * dtype.itemsize
        return np.ndarray(shape, dtype, memory, first, steps).copy()

    def build(self, graph: Graph) -> Plan:
        return Plan(self, graph)

    def describe(self, graph: Graph) -> list[tuple[str, str | None]]:
        tasks, _ = schedule(graph, self)
        return listing(tasks, lambda task: task.routine.source if isinstance(task, Call) else None)

    def _compacted(self, resident: Resident) -> Resident:
        node = Node(Input(0, resident.layout.strides), (), resident.shape, resident.dtype)
        outputs = self.build(Graph([node], (node,), (), ())).run([resident], [])
        assert outputs is not None
        return outputs[0]  # type: ignore[no-any-return]

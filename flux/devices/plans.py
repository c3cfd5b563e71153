"""Plans that take and return device arrays, around those of the device's own back end."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from flux.backends.backend import Backend
from flux.backends.device import Device, Resident
from flux.backends.host_prologue import hoist, left_to_host
from flux.compiler.graph import Graph, Input, Node, written_ordinals
from flux.compiler.interpreter import evaluate, interpret
from flux.core.sizes import present
from flux.errors import DeviceError
from flux.indexing.views import writable
from flux.loops.conditional import While
from flux.tree.leaves import Array, OnDevice

Wrap = Callable[[Resident], Array]
"""Makes a device array of a result."""


class DeviceBackend(Backend):
    def __init__(self, device: Device, wrap: Wrap) -> None:
        self.device, self.wrap, self.own = device, wrap, device.backend()
        self.takes_sizes = device.takes_sizes

    def build(self, graph: Graph) -> "DevicePlan | StepByStep":
        loops = {
            n for n in graph.nodes if isinstance(n.primitive, While) and not self.device.runs(n)
        }
        if loops and loops - left_to_host(graph, self.device):
            return StepByStep(self, graph)
        return DevicePlan(self, graph)


class StepByStep:
    """Runs a graph eagerly, for a device that can neither repeat a loop nor know its length."""

    def __init__(self, backend: DeviceBackend, graph: Graph) -> None:
        self._backend, self._graph = backend, graph

    def run(self, arrays: Sequence[Array], numbers: Sequence[float]) -> list[Array]:
        graph, values = self._graph, dict[Node, Any]()
        for node in graph.nodes:
            if isinstance(node.primitive, While):
                values[node] = present(node.primitive).unrolled(*map(values.get, node.args))
            else:
                evaluate([node], values, arrays, numbers)
        outputs = [self._owned(values[node]) for node in graph.outputs]
        staged = [
            (values[w.target], self._owned(values[w.value])) for ws in graph.writes for w in ws
        ]
        for target, value in staged:
            target[...] = value
        return outputs

    def time_steps(self, arrays: Sequence[Array], numbers: Sequence[float]) -> list[Any]:
        raise DeviceError(
            f"On {self._backend.device.name} this while_loop runs an operation at a time, so it "
            "has no plan to time. Profile the same call on flux.cpu of its arguments."
        )

    def _owned(self, x: Array) -> Array:
        if not isinstance(x, OnDevice):
            x = self._backend.wrap(self._backend.device.upload(np.asarray(x)))
        return writable(np.copy(x))


class DevicePlan:
    def __init__(self, backend: DeviceBackend, graph: Graph) -> None:
        self._name, self._wrap, self._graph = backend.device.name, backend.wrap, graph
        self._prologue, rest = hoist(graph, backend.device)
        self.executable: Any = backend.own.build(rest)
        self._written = list(written_ordinals(graph.writes))

    def run(self, arrays: Sequence[Array], numbers: Sequence[float]) -> list[Array]:
        outputs = self.executable.run(*self._operands(arrays, numbers))
        if outputs is None:
            raise self._failed_check(arrays, numbers)
        return [writable(self._wrap(output)) for output in outputs]

    def time_steps(self, arrays: Sequence[Array], numbers: Sequence[float]) -> list[Any]:
        if not hasattr(self.executable, "time_steps"):
            raise DeviceError(
                f"{self._name} runs its library's kernels, which flux cannot time. Profile "
                "the same call on flux.cpu of its arguments, or use that library's profiler."
            )
        return list(self.executable.time_steps(*self._operands(arrays, numbers)))

    def _operands(self, arrays: Sequence[Array], numbers: Sequence[float]) -> tuple[Any, Any]:
        for i in self._written:
            arrays[i].claimed()
        residents = [a.resident() if isinstance(a, OnDevice) else a for a in arrays]
        if self._prologue is None:
            return residents, numbers
        with suppress(ArithmeticError, LookupError, ValueError):  # a check, to be reported in order
            return self._prologue.extend(residents, numbers)
        raise self._failed_check(arrays, numbers)

    def _failed_check(self, arrays: Sequence[Array], numbers: Sequence[float]) -> DeviceError:
        """A kernel knows only that some check failed. NumPy will raise which, and on what value."""
        inputs = (node.primitive for node in self._graph.nodes)
        used = {primitive.ordinal for primitive in inputs if isinstance(primitive, Input)}
        on_host = [
            array.fetched() if i in used and isinstance(array, OnDevice) else array
            for i, array in enumerate(arrays)
        ]
        interpret(self._graph._replace(writes=()), on_host, numbers)
        return DeviceError(
            f"On {self._name} a value was not finite or an index was out of range, though "
            "not on the CPU, which rounds differently. Nothing was written. Look for a result "
            "that is on the edge of overflowing."
        )

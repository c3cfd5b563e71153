"""``explain``: what ``compile`` makes of a function."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from flux.compiler.graph import Graph, Writes, interpret
from flux.compiler.recording import Recording
from flux.devices.backend import Runnable, describe
from flux.devices.compiling import record_and_run
from flux.devices.plans import Plan, Site
from flux.ops.primitive import is_differentiated
from flux.ops.random import generator
from flux.tracker.gradients import Function
from flux.tree.buffer import Transaction
from flux.tree.leaves import Array
from flux.tree.walking import walk


@dataclass(frozen=True)
class ExplainedKernel:
    name: str
    """The operations that it fuses, and the shape that it loops over."""
    source: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """The steps of a compiled call, in order. Print it for a listing."""

    kernels: tuple[ExplainedKernel, ...]
    library_calls: tuple[str, ...]
    """Operations with no kernel, which NumPy or the device's library computes between kernels."""
    _listing: tuple[str, ...]

    def __repr__(self) -> str:
        head = f"{_counted(self.kernels, 'kernel')}, {_counted(self.library_calls, 'library call')}"
        return "\n".join([head, *(f"{i:4}  {line}" for i, line in enumerate(self._listing))])


def _counted(items: tuple[Any, ...], noun: str) -> str:
    return f"{len(items)} {noun}{'' if len(items) == 1 else 's'}"


def explain(f: Function, *args: Any, **kwargs: Any) -> Explanation:
    """Return the plan that ``compile(f)(*args)`` would run: ``.kernels``, with their ``.source``.

    The Python of ``f`` runs once, but arrays, buffers, optimiser state and the random state of
    flux and of the arguments are left as they were.
    """
    given = [node for _, node, _ in walk((f, args, kwargs))]
    if any(map(is_differentiated, given)):
        raise TypeError(
            "With tracked arguments a compiled function runs eagerly, so there is no plan to "
            "explain. Pass flux.detach(x), or explain the function that calls flux.gradient."
        )
    site = _Rehearsal(f)
    recording = Recording(site.table, site.flush)
    recording.is_rehearsal = True
    held = (node for node in given if isinstance(node, np.random.Generator))
    random_states = [(rng, rng.bit_generator.state) for rng in (generator(), *held)]
    try:
        with Transaction() as writes:
            record_and_run(site, recording, f, args, kwargs)
            writes.undo()
    finally:
        for rng, state in random_states:
            rng.bit_generator.state = state
    steps, library = site.steps, "NumPy" if recording.device is None else recording.device.name
    return Explanation(
        tuple(ExplainedKernel(name, source) for name, source in steps if source),
        tuple(name for name, source in steps if not source),
        tuple(name if source else f"{library}: {name}" for name, source in steps),
    )


class _Rehearsal(Site):
    """Notes the steps of each graph, and computes it with its writes going to copies."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.steps: list[tuple[str, str | None]] = []
        self._described: dict[int, list[tuple[str, str | None]]] = {}

    def build(self, graph: Graph) -> None:
        self._described[id(graph)] = describe(graph)

    def build_on(self, device: Any, graph: Graph) -> Runnable | None:
        self._described[id(graph)] = device.describe(graph)
        return super().build_on(device, graph)

    def flush(self, recording: Recording, writes: Writes) -> None:
        targets: list[Any] = [write.target.primitive for bundle in writes for write in bundle]
        for target in targets:
            recording.arrays[target.ordinal] = recording.arrays[target.ordinal].copy()
        super().flush(recording, writes)

    def execute(self, plan: Plan, arrays: list[Array], numbers: list[float]) -> list[Array]:
        self.steps += self._described[id(plan.graph)]
        if plan.executable is None:
            return interpret(plan.graph, arrays, numbers)
        return super().execute(plan, arrays, numbers)

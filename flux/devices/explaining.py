"""``explain``: what ``compile`` makes of a function."""

from dataclasses import dataclass
from typing import Any

from flux.compiler.graph import Graph, interpret
from flux.compiler.recording import Recording
from flux.devices.backend import describe
from flux.devices.compiling import record_and_run
from flux.devices.plans import Plan, Site
from flux.ops.random import generator
from flux.tracker.gradients import Function
from flux.tree.buffer import Transaction
from flux.tree.leaves import Array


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
    """Operations with no kernel, which NumPy computes between kernels."""
    _listing: tuple[str, ...]

    def __repr__(self) -> str:
        head = f"{len(self.kernels)} kernels, {len(self.library_calls)} library calls"
        return "\n".join([head, *(f"{i:4}  {line}" for i, line in enumerate(self._listing))])


def explain(f: Function, *args: Any, **kwargs: Any) -> Explanation:
    """Return the plan that ``compile(f)(*args)`` would run: ``.kernels``, with their ``.source``.

    The Python of ``f`` runs once, but arrays, buffers and optimiser state are left as they were.
    """
    site = _Rehearsal(f)
    recording = Recording(site.table, site.flush)
    recording.is_rehearsal = True
    random_state = generator().bit_generator.state
    try:
        with Transaction() as writes:
            record_and_run(site, recording, f, args, kwargs)
            writes.undo()
    finally:
        generator().bit_generator.state = random_state
    steps = [step for graph in site.graphs for step in describe(graph)]
    return Explanation(
        tuple(ExplainedKernel(name, source) for name, source in steps if source),
        tuple(name for name, source in steps if not source),
        tuple(name if source else f"NumPy: {name}" for name, source in steps),
    )


class _Rehearsal(Site):
    """Notes each graph, and computes it on NumPy without its writes."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.graphs: list[Graph] = []

    def build(self, graph: Graph) -> None:
        return None

    def execute(self, plan: Plan, arrays: list[Array], numbers: list[float]) -> list[Array]:
        self.graphs.append(plan.graph)
        return interpret(plan.graph._replace(writes=()), arrays, numbers)

"""``explain``: what ``compile`` makes of a function."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flux.backends.backend import Runnable, describe
from flux.compiler.graph import Graph
from flux.compiler.interpreter import interpret
from flux.inspection.dry_run import dry_run
from flux.jit.plan_cache import Plan, PlanCache
from flux.tracker.gradients import Function
from flux.tree.leaves import Array


@dataclass(frozen=True)
class ExplainedKernel:
    """One generated kernel of a plan."""

    name: str
    """The operations that it fuses, and the shape that it loops over."""
    source: str
    """Its code, in the device's dialect of C."""


@dataclass(frozen=True, repr=False)
class Explanation:
    """The steps of a compiled call, in order. Print it for a listing."""

    kernels: tuple[ExplainedKernel, ...]
    """The generated kernels, in the order in which they run."""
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
    dry_run(cache := _Describer(), f, args, kwargs)
    steps = cache.steps
    return Explanation(
        tuple(ExplainedKernel(name, source) for name, source in steps if source),
        tuple(name for name, source in steps if source is None),
        tuple(f"{cache.library}: {name}" if source is None else name for name, source in steps),
    )


class _Describer(PlanCache):
    """Notes the steps of each graph. On the CPU it builds nothing."""

    library = "NumPy"

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[str, str | None]] = []

    def build(self, graph: Graph, device: Any) -> Runnable | None:
        self.steps += describe(graph) if device is None else device.describe(graph)
        self.library = self.library if device is None else device.name
        return super().build(graph, device) if device else _Interpreted(graph)

    def execute(self, plan: Plan, arrays: list[Array], numbers: list[float]) -> list[Array]:
        self.plans.clear()  # so that a plan which runs twice is listed twice
        return plan.run(arrays, numbers)


class _Interpreted(NamedTuple):
    graph: Graph

    def run(self, arrays: Sequence[Array], numbers: Sequence[float]) -> list[Array]:
        return interpret(self.graph, arrays, numbers)

"""The plans of one function: made on first sight of a graph, and then looked up by it."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from flux.backends.backend import Backend, Runnable, native_backend, opened
from flux.compiler.builder import GraphBuilder
from flux.compiler.graph import Graph, Node, Table, Writes
from flux.compiler.interpreter import interpret
from flux.compiler.passes.specialise import variables_of
from flux.compiler.recording import Recording
from flux.compiler.varying import kept_for
from flux.core.budget import Budgeted, PlanBudget, keeper_among
from flux.core.sizes import evaluator, is_fixed
from flux.jit.any_size import AnySize
from flux.jit.precision import allows_coarse
from flux.system.allocator import keep_freed_memory
from flux.system.garbage import without_collections
from flux.tracker.debug_nans import debugging
from flux.tree.leaves import Array

if TYPE_CHECKING:
    from flux.jit.sketches import Sketch

MOST_PLANS = 512
"""Plans that one cache keeps. A call needs one for each different stretch between two cuts."""
MOST_NODES = 2**20
"""In its table, unless only a few calls made them. Each takes about a kilobyte, with its plan."""
MANY_CALLS = 64
"""That add nodes, before a table is taken to grow without end."""
_MOST_FUNCTIONS = 256


class Plan(NamedTuple):
    graph: Graph
    executable: Runnable | None
    arrays: list[Array]
    numbers: list[float]
    """With ``arrays``: the constants that planning added, which follow each run's own inputs."""
    repeats: list[tuple[int, int]]
    """Equal results are one output. For each later one, its position and that of the first."""
    sizes: tuple[list[int], Callable[[], tuple[float, ...]]] | None
    """The positions of the numbers that are sizes, and what gives their values."""
    sketch: "Sketch | None"

    def inputs(self, arrays: Sequence[Array], numbers: Sequence[float]) -> tuple[Any, Any]:
        numbers = [*numbers, *self.numbers]
        if self.sizes is not None:
            for position, value in zip(self.sizes[0], self.sizes[1](), strict=True):
                numbers[position] = value
        return [*arrays, *self.arrays], numbers

    def run(self, arrays: Sequence[Array], numbers: Sequence[float]) -> list[Array]:
        inputs = self.inputs(arrays, numbers)
        results = self.executable.run(*inputs) if self.executable else None
        if results is None:  # a kernel knows only that a check failed; NumPy will say which
            results = interpret(self.graph, *inputs)
        for position, first in self.repeats:
            results.insert(position, results[first].copy())
        return results


class PlanCache:
    def __init__(self, *, backends: dict[Any, Backend | None] | None = None) -> None:
        """Caches that are given the same ``backends`` share their memory for temporaries."""
        self.table: Table = {}
        self.plans: dict[Hashable, Plan] = {}
        self.budget: PlanBudget | None = None
        """For a user's function, which can run eagerly instead."""
        self.repeats = 1
        """Runs of a plan that make one call, as of a block's in a model."""
        self._backends = {} if backends is None else backends
        self._growths = self._nodes_seen = 0  # the calls that have added nodes, and those nodes

    def charge_to(self, keeper: Budgeted | None, purpose: str) -> None:
        """Take the budget that a checkpoint will hold, and that ``load`` may have replaced."""
        self.budget = keeper.budget(purpose) if keeper else self.budget or PlanBudget()

    @property
    def compiles(self) -> bool:
        """Whether the next call should be recorded, and not just run eagerly."""
        if debugging() is not None or not (opened or self.has_compiler):
            return False
        if self.budget is None or self.budget.allows_plans():
            return True
        if self.plans and not self.budget.known:
            self._forget()
        return False

    @property
    def has_compiler(self) -> bool:
        return (backend := self._backend(None)) is not None and backend.works

    def recording(self, is_read_only: bool = False) -> Recording:
        return Recording(self._table_with_room(), self.run, is_read_only)

    def builder(self) -> GraphBuilder:
        return GraphBuilder(self._table_with_room())

    def _table_with_room(self) -> Table:
        if len(self.table) > self._nodes_seen:
            self._growths, self._nodes_seen = self._growths + 1, len(self.table)
        is_bloated = self._growths >= MANY_CALLS and len(self.table) > MOST_NODES
        if len(self.plans) >= MOST_PLANS or is_bloated:
            self._forget()
        return self.table

    def _forget(self) -> None:
        self.table, self.plans = {}, {}
        self._growths = self._nodes_seen = 0

    def run(self, builder: GraphBuilder, outputs: tuple[Node, ...], writes: Writes) -> list[Array]:
        arrays, numbers = builder.arrays, builder.numbers
        setting = len(arrays), len(numbers), builder.device, builder.examples, allows_coarse.get()
        key = outputs, writes, tuple(builder.checks), setting
        if (plan := self.plans.get(key)) is None:
            graph = builder.graph(outputs, writes)._replace(allows_coarse=allows_coarse.get())
            plan = self.add(key, builder, graph, len(arrays), len(numbers))
        if self.budget is not None and (sketch := plan.sketch) is not None:
            self.budget.note(sketch.structure, sketch.operations, sketch.work()[0])
        return self.execute(plan, arrays, numbers)

    def execute(self, plan: Plan, arrays: list[Array], numbers: list[float]) -> list[Array]:
        return plan.run(arrays, numbers)

    def add(
        self, key: Hashable, builder: GraphBuilder, graph: Graph, arrays: int, numbers: int = 0
    ) -> Plan:
        """Make and keep a plan, which will be given the first so many of the builder's inputs."""
        # Not with flux, which must load quickly.
        from flux.compiler.passes.simplify import simplify
        from flux.jit.sketches import sketch_of

        with without_collections():
            sketch = None if self.budget is None else sketch_of(graph)
            passes = builder.fork()
            graph = simplify(graph, passes)
            graph = graph if passes.device is None else passes.device.adapted(graph, passes)
            firsts: dict[Node, int] = {}
            places = [(i, firsts.setdefault(node, i)) for i, node in enumerate(graph.outputs)]
            graph = graph._replace(outputs=tuple(firsts))
            constants = passes.arrays[arrays:], passes.numbers[numbers:]
            repeats = [(i, first) for i, first in places if i != first]
            sizes = {i: n for i, n in enumerate(passes.numbers) if not is_fixed(n)}
            late = ([*sizes], evaluator(sizes.values())) if sizes else None
            runnable = self._runnable(graph, passes.device)
            plan = Plan(graph, runnable, *constants, repeats, late, sketch)
        if len(self.plans) < MOST_PLANS:
            self.plans[key] = plan
        return plan

    def _runnable(self, graph: Graph, device: Any) -> Runnable | None:
        if not (variables := variables_of(graph)) or (backend := self._backend(device)) is None:
            return self.build(graph, device)
        build = without_collections()(lambda special: self.build(special, device))
        return AnySize(graph, variables, build, backend.takes_sizes, self.repeats)

    def build(self, graph: Graph, device: Any) -> Runnable | None:
        """``device`` is the trace of a GPU's arrays, or ``None`` for the CPU."""
        backend = self._backend(device)
        return backend.build(graph) if backend else None

    def _backend(self, device: Any) -> Backend | None:
        if device not in self._backends:  # a function that runs on a GPU looks for no C compiler
            self._backends[device] = native_backend() if device is None else device.backend()
        return self._backends[device]


class SiteCaches:
    """The plans that eager code runs, for each function and each site that it is called from."""

    def __init__(self, most_sites: int) -> None:
        self.functions: dict[Hashable, dict[Hashable, PlanCache]] = {}
        self._most_sites, self._make = most_sites, partial(PlanCache, backends={})

    def at(self, function: Hashable, site: Hashable) -> PlanCache | None:
        """Return ``None`` if there is no compiler."""
        if len(self.functions) > _MOST_FUNCTIONS:
            self.functions = {}
        sites = self.functions.setdefault(function, {})
        if not (cache := kept_for(site, sites, self._most_sites, self._make)).has_compiler:
            return None
        keep_freed_memory()
        return cache


_caches: dict[tuple[int, str], PlanCache] = {}


def cache_of(owner: Any, purpose: str, model: Any = None) -> PlanCache:
    """Return a cache that lives as long as ``owner``, without becoming part of it."""
    key = id(owner), purpose
    if (cache := _caches.get(key)) is None:
        cache = PlanCache()
        with suppress(TypeError):  # a tuple, say, cannot tell us when it dies
            weakref.finalize(owner, _caches.pop, key, None)
            _caches[key] = cache
    cache.charge_to(keeper_among((owner, model)), purpose)
    return cache

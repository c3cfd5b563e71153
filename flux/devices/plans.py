"""The plans of one compiled function: made on first sight of a graph, then looked up by it."""

import logging
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from flux.compiler.graph import Graph, Node, Table, Writes, interpret
from flux.compiler.lowering import lower
from flux.compiler.recording import RecordedArray, Recording
from flux.compiler.rewriting import simplify
from flux.devices.cpu.executable import Arena, Executable
from flux.devices.cpu.toolchain import BuildError, find_toolchain
from flux.tree.leaves import Array

MOST_MISSES = 32
"""Calls that may need a new plan, before a function is taken to change without end."""

_log = logging.getLogger("flux")


class Plan(NamedTuple):
    graph: Graph
    executable: Executable | None
    arrays: list[Array]
    numbers: list[float]
    """With ``arrays``: the constants that planning added, which follow each run's own inputs."""


class Site:
    """One function that is recorded again and again."""

    builds_work = True

    def __init__(self, function: Any) -> None:
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.table: Table = {}
        self.plans: dict[Hashable, Plan] = {}
        self.arena = Arena()
        self.misses = 0
        self._last_miss: Recording | None = None
        self._is_retired = find_toolchain() is None

    @property
    def compiles(self) -> bool:
        """Whether the next call should be recorded, and not just run on NumPy."""
        if self.misses >= MOST_MISSES and not self._is_retired:
            _log.warning(
                "flux: %s has needed %d different plans, so it now runs eagerly. For compiled "
                "speed, keep its shapes and control flow from changing, by padding for one.",
                self.name,
                self.misses,
            )
            self._is_retired, self.table, self.plans = True, {}, {}
        return Site.builds_work and not self._is_retired

    def run(
        self, recording: Recording, label: Hashable, finish: Callable[[], Writes]
    ) -> list[RecordedArray]:
        """Compute every recorded array that Python still holds, and return them.

        ``finish`` records the rest of the work and returns its writes. It is called only to make
        a new plan, so ``label`` must stand for everything that it depends on.
        """
        boxes = recording.unresolved()
        outputs = tuple(dict.fromkeys([box._node for box in boxes]))
        arrays, numbers = recording.arrays, recording.numbers
        key = label, outputs, tuple(recording.checks), len(arrays), len(numbers)
        plan = self.plans.get(key)
        if plan is None:
            plan = self.plans[key] = self._plan(recording, outputs, finish)
        values = dict(
            zip(
                outputs,
                self.execute(plan, arrays + plan.arrays, numbers + plan.numbers),
                strict=False,
            )
        )
        taken = set()
        for box in boxes:  # equal nodes are one output, but their arrays must stay apart
            value = values[box._node]
            box._value = value.copy() if box._node in taken else value
            taken.add(box._node)
        return boxes

    def flush(self, recording: Recording, writes: Writes) -> None:
        """Run what has been recorded so far, and let the recording go on."""
        recording.restart(self.run(recording, writes, lambda: writes))

    def execute(self, plan: Plan, arrays: list[Array], numbers: list[float]) -> list[Array]:
        outputs = plan.executable.run(arrays, numbers) if plan.executable else None
        # A kernel knows only that some check failed. NumPy will say which, and on what value.
        return interpret(plan.graph, arrays, numbers) if outputs is None else outputs

    def build(self, graph: Graph) -> Executable | None:
        toolchain = find_toolchain()
        assert toolchain is not None
        try:
            return Executable(lower(graph), toolchain, self.arena)
        except (BuildError, OSError) as error:
            _log.warning(
                "flux could not build its kernels, so steps run on NumPy. Set FLUX_CC to a "
                "working C compiler, or FLUX_CACHE to a folder that it can write to. (%s)",
                error,
            )
            Site.builds_work = False
            return None

    def _plan(
        self, recording: Recording, outputs: tuple[Node, ...], finish: Callable[[], Writes]
    ) -> Plan:
        self.misses += recording is not self._last_miss
        self._last_miss = recording
        arrays, numbers = len(recording.arrays), len(recording.numbers)
        graph = simplify(recording, outputs, finish())
        constants = recording.arrays[arrays:], recording.numbers[numbers:]
        del recording.arrays[arrays:], recording.numbers[numbers:]
        return Plan(graph, self.build(graph), *constants)


_sites: dict[tuple[int, str], Site] = {}


def site_of(owner: Any, purpose: str, function: Any) -> Site:
    """Return a site that lives as long as ``owner``, without becoming part of it."""
    key = id(owner), purpose
    site = _sites.get(key)
    if site is None:
        site = Site(function)
        with suppress(TypeError):  # a tuple, say, cannot tell us when it dies
            weakref.finalize(owner, _sites.pop, key, None)
            _sites[key] = site
    return site

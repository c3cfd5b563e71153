"""Running a graph whose sizes vary: from one plan for all, or from one for the usual sizes."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from flux.backends.backend import Runnable
from flux.compiler.graph import Graph
from flux.compiler.passes.specialise import specialise
from flux.core.sizes import Variable
from flux.tree.leaves import Array

_LEAD = 32
"""Runs that some sizes must have more than all others together, to be worth a plan. That
doubles with each such plan, or batches sorted by length would build one for every length."""
_MOST_PLANS = 64

Build = Callable[[Graph], Runnable | None]


class AnySize:
    """Constant sizes make somewhat faster kernels, which give the same bits.

    So where nearly all calls have the same sizes, as before a short last batch, those get kernels
    of their own. A back end that ``takes_sizes`` runs the rest from one plan.
    """

    def __init__(
        self, graph: Graph, variables: list[Variable], build: Build, takes_sizes: bool, repeats: int
    ) -> None:
        self._variables, self._repeats = variables, repeats
        self._general = functools.cache(lambda: build(graph)) if takes_sizes else None
        self._special = functools.lru_cache(_MOST_PLANS)(
            lambda _: build(specialise(graph, attrgetter("value")))
        )
        self._earned: set[tuple[int, ...]] = set()
        self._usual: tuple[int, ...] = ()
        self._lead = 0

    def run(self, arrays: Sequence[Array], numbers: Sequence[Any]) -> list[Array] | None:
        values = self._values()
        if self._lead == 0:  # the majority vote of Boyer and Moore
            self._usual = values
        is_usual = values == self._usual
        needed = _LEAD * self._repeats << len(self._earned)
        self._lead = min(self._lead + 1, 2 * needed) if is_usual else self._lead - 1
        if is_usual and self._lead > needed:
            self._earned.add(values)
        is_special = self._general is None or values in self._earned
        plan = self._special(values) if is_special else self._general()  # type: ignore[misc]
        return None if plan is None else plan.run(arrays, numbers)

    def time_steps(self, arrays: Sequence[Array], numbers: Sequence[Any]) -> Any:
        return self._special(self._values()).time_steps(arrays, numbers)  # type: ignore[union-attr]

    def _values(self) -> tuple[int, ...]:
        return tuple([variable.value for variable in self._variables])

"""Whether a function's next call is worth compiling, if its operations keep changing.

Planning a new graph takes tens of times as long as running it eagerly. So each new plan adds to
a debt, which every call pays a little of, and the function runs eagerly while that is too high.

Eager and compiled results differ in rounding. The choice therefore looks at no clock and no cache,
but only at the calls so far, and all that it knows is plain data that a checkpoint holds.
"""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

PRICE = 400
"""Of planning a whole call, where an eager call earns 1. That keeps waste to under a tenth."""
SAVING = 10
"""What a compiled call earns, as it saves half the time or more."""
MOST_DEBT = 6 * PRICE
LASTING = 100
"""A structure that comes back after so many calls is there to stay, and its price is returned."""
MOST_KNOWN, MANY_KNOWN = 512, 32


@dataclass
class PlanBudget:
    debt: int = 0
    calls: int = 0
    known: dict[int, int | None] = field(default_factory=dict)
    """The structures that were paid for, each with its call, or ``None`` once it has lasted."""
    bought: int = 0
    """The operations that the latest call has had planned, less those whose price came back."""
    work: int = 0
    """The time that it would have taken eagerly, in small operations."""

    def allows_plans(self) -> bool:
        """Settle the latest call, and tell whether to compile the next."""
        if self.work:
            self._earn(SAVING - PRICE * self.bought // self.work)
            self.bought = self.work = 0
            if self.debt >= MOST_DEBT and self._knows_little_that_lasts():
                self.known = {}
        if self.debt < MOST_DEBT:
            return True
        self._earn(1)
        return False

    def note(self, structure: int, operations: int, work: int) -> None:
        """Count the run of a plan. A call has one for each stretch."""
        self.work += work
        if structure not in self.known:
            if len(self.known) >= MOST_KNOWN:
                self.known = {}
            self.known[structure] = self.calls
            self.bought += operations
        elif (call := self.known.get(structure)) is not None and self.calls - call >= LASTING:
            self.known[structure] = None
            self.bought -= operations

    def _earn(self, amount: int) -> None:
        self.calls += 1
        self.debt = max(self.debt - amount, 0)

    def _knows_little_that_lasts(self) -> bool:
        calls = [*self.known.values()]
        return len(calls) >= MANY_KNOWN and 16 * calls.count(None) < len(calls)


class Budgeted:
    """Keeps the budgets of the functions that train with it, so that they resume with it too."""

    def budget(self, purpose: str) -> PlanBudget:
        raise NotImplementedError

    def keep_budgets_of(self, model: Any) -> None:
        """Keep those of the functions that are given only ``model``, such as ``predict``, too."""
        with suppress(TypeError):  # a list or a dict cannot tell us when it dies
            alarm = weakref.ref(model, partial(_keepers.pop, id(model)))
            _keepers[id(model)] = weakref.ref(self), alarm


_keepers: dict[int, tuple[weakref.ref[Budgeted], weakref.ref[Any]]] = {}


def keeper_among(things: Sequence[Any]) -> Budgeted | None:
    """Return the first that is an optimiser's state, or else the latest one for any model."""
    for x in things:
        if isinstance(x, Budgeted):
            return x
    for x in things:
        if (entry := _keepers.get(id(x))) and (keeper := entry[0]()):
            return keeper
    return None

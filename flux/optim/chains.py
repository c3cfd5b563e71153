"""Rules made of other rules."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from flux.ops.elementwise import cast
from flux.ops.primitive import widest_float
from flux.optim.rules import Entry, Rule, Slots, require_rule, zeros
from flux.tree.leaves import Array

Results = list[tuple[Slots, Array]]


@dataclass(frozen=True)
class AccumGrad(Rule):
    """Passes on the mean of every ``n`` gradients. In between, the rules after it are skipped."""

    n: int

    def init(self, x: Array) -> Slots:
        return zeros(x)

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        total, is_due = slots[0] + g, t % self.n == 0
        return (np.where(is_due, 0, total),), np.where(is_due, total / self.n, 0)


@dataclass(frozen=True, init=False, repr=False)
class OptimiserChain(Rule):
    """Applies ``rules`` from left to right: each one's step is the next one's gradient."""

    rules: tuple[Rule, ...]

    def __init__(self, *rules: Rule) -> None:
        for rule in rules:
            require_rule("OptimiserChain", rule)
            if isinstance(rule, MixedPrecision):
                raise ValueError("MixedPrecision must go around an OptimiserChain, not inside it.")
        nested = (rule.rules if isinstance(rule, OptimiserChain) else (rule,) for rule in rules)
        object.__setattr__(self, "rules", sum(nested, ()))

    def __repr__(self) -> str:
        return f"OptimiserChain({', '.join(map(repr, self.rules))})"

    def init(self, x: Array) -> Slots:
        return tuple(slot for rule in self.rules for slot in rule.init(x))

    def apply_all(self, entries: list[Entry]) -> Results:
        if not self.rules:
            return [((), entry.g) for entry in entries]
        first, rest = self.rules[0], OptimiserChain(*self.rules[1:])
        count = len(first.init(np.zeros(())))
        early = first.apply_all([entry._replace(slots=entry.slots[:count]) for entry in entries])
        passed = [
            entry._replace(slots=entry.slots[count:], g=step)
            for entry, (_, step) in zip(entries, early, strict=True)
        ]
        late = (
            _every(first.n, rest, passed)
            if isinstance(first, AccumGrad)
            else rest.apply_all(passed)
        )
        return [(own + later, step) for (own, _), (later, step) in zip(early, late, strict=True)]


def _every(n: int, rule: Rule, entries: list[Entry]) -> Results:
    """Let ``rule`` act on every ``n``-th update alone, as if there were no others."""
    trials = [
        Entry(tuple(s.copy() for s in e.slots), e.x, e.g, (e.t + n - 1) // n) for e in entries
    ]
    results = []
    for entry, (slots, step) in zip(entries, rule.apply_all(trials), strict=True):
        is_due = entry.t % n == 0
        kept = (np.where(is_due, new, old) for new, old in zip(slots, entry.slots, strict=True))
        results.append((tuple(kept), np.where(is_due, step, 0)))
    return results


@dataclass(frozen=True)
class MixedPrecision(Rule):
    """Lets ``rule`` train a copy in ``dtype``, so that steps too small for a parameter add up."""

    rule: Rule
    dtype: Any = np.float32

    def __post_init__(self) -> None:
        require_rule("MixedPrecision", self.rule)
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if self.dtype.kind != "f":
            raise ValueError(f"MixedPrecision needs a float dtype but got {self.dtype}.")

    def init(self, x: Array) -> Slots:
        wide = np.broadcast_to(np.zeros((), np.promote_types(x.dtype, self.dtype)), x.shape)
        return *zeros(wide), *self.rule.init(wide)

    def apply_all(self, entries: list[Entry]) -> Results:
        inner = []
        for slots, x, g, t in entries:
            # A parameter that was changed from outside no longer rounds from its copy, and wins.
            master: Array = np.where(
                cast(slots[0], x.dtype) == x, slots[0], cast(x, slots[0].dtype)
            )
            inner.append(Entry(slots[1:], master, cast(g, master.dtype), t))
        results = []
        for entry, wide, (kept, step) in zip(
            entries, inner, self.rule.apply_all(inner), strict=True
        ):
            master = wide.x - step
            exact = np.promote_types(master.dtype, widest_float(entry.x))
            rounded = cast(cast(master, entry.x.dtype), exact)
            results.append(((master, *kept), entry.x - rounded))
        return results

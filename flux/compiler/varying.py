"""Noticing which sizes change from call to call, and standing a ``Size`` in for each.

The user's code runs on plain integers. A **site** is a place in the program where they enter the
graph: an input's shape, or a setting such as a slice's bounds. An integer is a constant until its
site is seen with another. From then on it is a variable, or a formula in the earlier variables.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from flux.compiler.graph import Node, Table
from flux.core.sized import Sized
from flux.core.sizes import Size, Variable, replaced, shape_evaluator, sizes_in
from flux.core.spans import span_from
from flux.fast_paths import fast_path

T = TypeVar("T")


class _Site:
    def __init__(self, values: Sequence[int], key: Hashable) -> None:
        self.values = values
        """As they were last time."""
        self.fixed = list(range(len(values)))
        self.varying: list[int] = []
        self.erratic: set[int] = set()
        """The positions at which a formula has proved to be a coincidence."""
        self.key = key
        """Under which the table may hold its node from when all were constants."""


class _Choice(NamedTuple):
    """What may stand for one integer, given the variables that were bound before it."""

    size: Size
    variable: Variable | None
    """``None`` for a formula."""
    admits: Callable[[int], bool]
    after: dict[Any, list["_Choice"]]
    """The choices that follow it, by site and position."""


class Binding(NamedTuple):
    """The variables of a recording as they were at some moment."""

    bound: dict[Variable, int]
    after: dict[Any, list[_Choice]]
    values: dict[Variable, int]

    def fixed(self, x: Any) -> Any:
        """Return ``x`` with the value that each size in it had then."""
        return replaced(x, lambda size: size.at(self.values.__getitem__))


class Sizes:
    """The variables of one recording, which hold its values. So no other may use them meanwhile."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._sites: dict[Hashable, _Site] = table.setdefault(_Site, {})
        self._first: dict[Any, list[_Choice]] = {}
        self._general: dict[Hashable, Sized] = {}
        self._outdated: list[Hashable] = []
        self.restart()

    @staticmethod
    def borrowed_from(table: Table) -> "Sizes":
        try:
            return table.setdefault(Sizes, []).pop()  # type: ignore[no-any-return]
        except IndexError:
            return Sizes(table)

    def give_back(self) -> None:
        self.restart()
        self._table[Sizes].append(self)

    def restart(self) -> None:
        while self._outdated:  # only now: within a stretch, equal operations must be one node
            self._table.pop(self._outdated.pop(), None)
            self._table.pop("route", None)  # where the C remembers nodes too
        self.bound: dict[Variable, int] = {}
        """The variables so far, each with the value that its site had the time before."""
        self._next = self._first
        self._met: dict[Hashable, Sized] = {}

    def saved(self) -> "Binding":
        return Binding({**self.bound}, self._next, {v: v.value for v in self.bound})

    def restore(self, binding: "Binding") -> None:
        """Its variables must still admit their values: see ``stretches/renaming.py``."""
        self.bound, self._next, self._met = {**binding.bound}, binding.after, {}
        for variable, value in binding.values.items():
            variable.value = value

    def keep_only(self, variables: Collection[Variable]) -> None:
        """Begin again from just after the last of ``variables``, so that others are bound anew."""
        bound = self.bound
        self.restart()
        for variable, then in bound.items():
            if all(each in self.bound for each in variables):
                break
            choices = itertools.chain.from_iterable(self._next.values())
            self._next = next((c.after for c in choices if c.variable is variable), {})
            self.bound[variable] = then

    def primitive(self, place: Hashable, key: tuple[Any, ...]) -> Sized:
        """Return the primitive that ``key`` starts with, with a size for each that changes."""
        if (general := self._met.get(key)) is not None:  # while constant, it had no site here
            return general
        primitive, *operands = key
        form, values = _taken_apart(primitive)
        if not values or (sizes := self.at((place, form), values, key, operands)) is None:
            return primitive  # type: ignore[no-any-return]
        if (general := self._general.get(found := (form, *sizes))) is None:
            general = self._general[found] = _put_together(primitive, sizes)
        self._met[key] = general
        return general

    def variable(self, place: Hashable, value: int) -> Any:
        """As ``at``, for one integer, as if it had been seen with another before."""
        if place not in self._sites:
            self._sites[place] = _Site([value + 1], None)
        return self.at(place, [value], None)[0]  # type: ignore[index]

    @fast_path
    def at(
        self, place: Hashable, values: Sequence[int], key: Hashable, operands: Sequence[Node] = ()
    ) -> list[Any] | None:
        """Return what stands for each of ``values``, or ``None`` if they have never changed."""
        if (site := self._sites.get(place)) is None:
            site = self._sites[place] = _Site(values, key)
        before, site.values = site.values, values
        for i in site.fixed:
            if values[i] != before[i]:
                site.fixed = [j for j in site.fixed if j != i]
                site.varying = sorted([*site.varying, i])
        if not site.varying:
            site.key = key
            return None
        if site.key is not None:  # or the first sizes, met again, would make a graph of their own
            self._outdated.append(site.key)
            site.key = None
        sizes: list[Any] = list(values)
        for i in site.varying:
            choices = self._next.setdefault((site, i), [])
            for choice in choices:
                if choice.admits(values[i]):
                    break
            else:
                if any(choice.variable is None for choice in choices):
                    site.erratic.add(i)
                guesses = (
                    () if i in site.erratic else self._formulas(values[i], before[i], operands)
                )
                choice = self._add(choices, values[i], guesses)
            if choice.variable is not None:
                self.bound[choice.variable], self._next = before[i], choice.after
            sizes[i] = choice.size
        return sizes

    def _add(self, choices: list[_Choice], now: int, guesses: Iterable[Any]) -> _Choice:
        """Guess a formula, once. If it was a coincidence, that costs one plan and no more."""
        formula = None if choices else next(iter(guesses), None)
        if formula is None:
            variable = Variable(now)
            choice = _Choice(variable.size, variable, variable.admits, {})
        else:
            evaluate = shape_evaluator((formula,))
            choice = _Choice(formula, None, lambda n: evaluate()[0] == n, {})
        # After the older variables, or it would take their values too, and then their conditions.
        choices.insert(sum(older.variable is not None for older in choices), choice)
        return choice

    def _formulas(self, now: int, then: int, operands: Sequence[Node]) -> Iterator[Any]:
        """Yield simple formulas that give both values, the likeliest first."""
        known = [*_measures(operands), *(variable.size for variable in self.bound)]
        seen = []
        for size in dict.fromkeys(size for size in known if type(size) is Size):
            with suppress(ZeroDivisionError):  # the last call may have had other conditions
                seen.append((size, size.value, size.at(lambda v: self.bound.get(v, v.value))))
        yield from (size for size, *values in seen if values == [now, then])
        for size, value, old in seen:
            if value != old and now - value == then - old:
                yield size + (now - value)
            if value != old and now + value == then + old:
                yield (now + value) - size
            if value and now and now % value == 0 and now // value * old == then:
                yield size * (now // value)


def kept_for(site: Hashable, kept: dict[Hashable, T], most: int, make: Callable[[], T]) -> T:
    """Return what is ``kept`` for one of a function's callers, so that its sizes vary apart.

    Any beyond the ``most`` are taken to be a single caller whose sizes vary, and share one.
    """
    site = site if site in kept or len(kept) < most else None
    return kept[site] if site in kept else kept.setdefault(site, make())


def _measures(operands: Sequence[Node]) -> Iterator[Any]:
    """Yield what a reshape or a concatenation of ``operands`` could have as a length."""
    shapes = [node.shape for node in operands]
    for shape in dict.fromkeys(shapes):
        ends = itertools.combinations(range(len(shape) + 1), 2)
        yield from (math.prod(shape[start:stop]) for start, stop in ends)
    for lengths in zip(*shapes, strict=False):
        yield from itertools.accumulate(lengths)


@functools.lru_cache(maxsize=4096)
def _taken_apart(primitive: Sized) -> tuple[Hashable, list[int]]:
    """Return all that ``primitive`` is but for its sizes, and then those."""
    values: list[int] = []
    if sizes_in(primitive):  # a graph is being replayed
        return primitive, values

    def blank(x: Any) -> Hashable:
        if isinstance(x, tuple):
            return tuple(map(blank, x))
        if isinstance(x, range):
            values.extend((x.start if x else 0, len(x)))
            values.extend((x.step,) if x.step > 1 else ())  # a diagonal's is the length of a row
            return "range", min(x.step, 2)
        values.extend(() if x is None else (x,))
        return x is None

    settings = vars(primitive).items()
    form = [blank(x) if name in primitive.sized else x for name, x in settings]
    return (type(primitive), *form), values


def _put_together(primitive: Sized, sizes: Sequence[Any]) -> Sized:
    given = iter(sizes)

    def filled(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(filled, x))
        if isinstance(x, range):
            return span_from(next(given), next(given), next(given) if x.step > 1 else x.step)
        return x if x is None else next(given)

    return primitive.with_sizes(filled)

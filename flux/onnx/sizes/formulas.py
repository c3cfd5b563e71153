"""Finding the formula that gives a number from the free lengths, from its value at each probe.

A formula has two or three unknowns, and must hold at every probe. So all the others test it.
"""

import copy
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flux.core.sizes import Size, Variable, computed, replaced
from flux.tree.leaves import Array

_DIVISORS = (*range(1, 33), 64, 100, 128, 256, 512, 1024)
_PERIODS = range(2, 9)
_POWERS = 1, -1, 0.5, -0.5, 2, -2
_MOST_PAIRED = 24
_FEWEST_VALUES = 4


class NoFormula(Exception):
    pass


class Formulas:
    """Knows each size that has been met, by its values, and builds new formulas on those."""

    def __init__(self, points: Sequence[Sequence[int]], others: Sequence[Sequence[int]]) -> None:
        """The variables take the values of the first point. The ``others`` give no values."""
        self.variables = [Variable(n) for n in points[0]]
        self._points, self._others = points, others
        self._sizes: dict[tuple[int, ...], Size] = {}
        self._counts: dict[tuple[int, ...], Size] = {}
        self._found: dict[Any, Any] = {}
        for variable, values in zip(self.variables, zip(*points, strict=True), strict=True):
            self._sizes[values] = variable.size

    def set_to(self, point: Sequence[int]) -> None:
        for variable, value in zip(self.variables, point, strict=True):
            variable.value = value

    def at(self, probe: int, x: Any) -> Any:
        """Return ``x`` with the value that each size in it has at one of the probes."""
        point = dict(zip(self.variables, self._points[probe], strict=True))
        return replaced(x, lambda size: size.at(point.__getitem__))

    def has_frozen_any(self) -> bool:
        """Tell whether, since the last call, code has taken a size that varies for an integer."""
        taken = [pair for variable in self.variables for pair in variable.conditions.items()]
        for variable in self.variables:
            variable.conditions.clear()
        return any(
            self.at(probe, size) != value
            for size, value in taken
            if type(value) is not bool  # a comparison only chooses between ways to the same result
            for probe in range(len(self._points))
        )

    def among(self, probes: tuple[int, ...]) -> "Formulas":
        """Return the formulas for a number that only some of the probes show."""
        if len(probes) == len(self._points):
            return self
        some = copy.copy(self)
        some._points, some._sizes, some._found = [self._points[i] for i in probes], {}, {}
        for values, size in self._sizes.items():
            if len(set(own := tuple(values[i] for i in probes))) >= _FEWEST_VALUES:
                some.learn(own, size)
        return some

    def knows(self, values: tuple[int, ...]) -> bool:
        return len(set(values)) == 1 or values in self._sizes

    def learn(self, values: tuple[int, ...], size: Size) -> None:
        self._sizes.setdefault(values, size)

    def learn_products(self, shape: Sequence[tuple[int, ...]]) -> None:
        """Note what a reshape or a mean of an array could count."""
        varying = [values for values in shape if values in self._sizes]
        for count in range(2, len(varying) + 1):
            for factors in itertools.combinations(varying, count):
                product = tuple(map(math.prod, zip(*factors, strict=True)))
                if product not in self._sizes:
                    self._sizes[product] = math.prod(self._sizes[f] for f in factors)  # type: ignore[assignment]

    def integer(self, values: Sequence[int]) -> Any:
        values = tuple(values)
        if len(set(values)) == 1:
            return values[0]
        if values not in self._sizes:
            self._sizes[values] = _first(self._integers(np.array(values, object)))
        return self._sizes[values]

    def count(self, values: Sequence[int]) -> Any:
        """As ``integer``, for a length or a position. These stop at 0, as that of x[:-3] does."""
        size = self.integer(values)
        if type(size) is not Size or min(values) < 0:
            return size
        if (key := tuple(values)) not in self._counts:
            points = (dict(zip(self.variables, point, strict=True)) for point in self._others)
            stops = any(size.at(point.__getitem__) < 0 for point in points)
            self._counts[key] = computed(max, size, 0) if stops else size
        return self._counts[key]

    def real(self, values: Sequence[float], precision: float = 1e-15) -> Any:
        """``precision`` is that of the dtype in which the values were computed."""
        if len({repr(value) for value in values}) == 1:
            return values[0]
        if (key := (*values, precision)) not in self._found:
            with np.errstate(all="ignore"):
                self._found[key] = _first(self._reals(np.array(values), 8 * precision))
        return self._found[key]

    def _known(self, dtype: Any) -> list[tuple[Array, Size]]:
        return [(np.array(values, dtype), size) for values, size in self._sizes.items()]

    def _integers(self, wanted: Array) -> Iterator[Any]:
        known = self._known(object)  # of Python's integers, which do not overflow
        for x, size in known:
            yield from _divided(wanted, x, size, _DIVISORS[:1])
        for x, size in known[::-1]:
            yield from _divided(wanted, x, size, _DIVISORS)
        for x, size in known:
            yield from _clamped(wanted, x, size)
            yield from _periodic(wanted, x, size)
            yield from _rounded(wanted, x, size)
            yield from (end - size for end in _rounded(wanted + x, x, size))
        for terms in (
            known[: len(self.variables)],
            *itertools.combinations(known[-_MOST_PAIRED:], 2),
        ):
            yield from _summed(wanted, terms)
        for (x, a), (y, b) in itertools.combinations_with_replacement(known[:_MOST_PAIRED], 2):
            yield from _divided(wanted, x * y, a * b, _DIVISORS[:1])
            for choose, pick in (min, np.minimum), (max, np.maximum):
                if (pick(x, y) == wanted).all():
                    yield computed(choose, a, b)

    def _reals(self, wanted: Array, tolerance: float) -> Iterator[Any]:
        if not np.isfinite(wanted).all():
            return
        for has_offset in False, True:
            for x, term in self._real_terms():
                if not np.isfinite(x).all() or x.min() == x.max():
                    continue
                low, high = abs(x).argmin(), abs(x).argmax()
                rise = wanted[high] - has_offset * wanted[low], x[high] - has_offset * x[low]
                slope = float(rise[0] / rise[1])
                offset = float(wanted[low] - slope * x[low]) if has_offset else 0.0
                slack = tolerance * (abs(wanted) + abs(offset))
                if (abs(slope * x + offset - wanted) <= slack).all():
                    yield term() * slope + offset if has_offset else term() * slope

    def _real_terms(self) -> Iterator[tuple[Array, Any]]:
        """Yield each term's values, and a function that makes its formula."""
        known = self._known(float)
        for x, size in known:  # the step of a linspace, which a single point has no use for
            yield 1 / np.maximum(x - 1, 1), lambda size=size: 1 / computed(max, size - 1, 1)
        for shift, (x, size) in itertools.product((0, -1, 1), known):
            base = size + shift
            for power in _POWERS:
                yield (x + shift) ** power, lambda b=base, p=power: b if p == 1 else b ** float(p)
            yield np.log(x + shift), lambda b=base: computed(math.log, b)
        for (x, a), (y, b) in itertools.permutations(known[:_MOST_PAIRED], 2):
            yield x / y, lambda a=a, b=b: a / b


def _first(formulas: Iterator[Any]) -> Any:
    for formula in formulas:
        return formula
    raise NoFormula


def _divided(wanted: Array, x: Array, size: Size, divisors: Sequence[int]) -> Iterator[Any]:
    """``(a * size + b) // divisor``, as a slice or a stride gives."""
    low, high = x.argmin(), x.argmax()
    slope = (wanted[high] - wanted[low]) / (x[high] - x[low])
    for divisor in divisors:
        if factor := round(slope * divisor):
            gaps = divisor * wanted - factor * x
            least, most = gaps.max(), gaps.min() + divisor - 1
            # Where the probes leave a choice, only rounding down or up is likely enough.
            for offset in [least] if least == most else [0, divisor - 1]:
                if least <= offset <= most:
                    yield (factor * size + offset) // divisor


def _rounded(wanted: Array, x: Array, size: Size) -> Iterator[Any]:
    """A size rounded up or down to a multiple."""
    if (unit := math.gcd(*wanted)) > 1:
        yield from (unit * count for count in _divided(wanted // unit, x, size, [unit]))


def _clamped(wanted: Array, x: Array, size: Size) -> Iterator[Any]:
    """``size + b`` or ``b - size``, kept within bounds, as a slice that ends early is."""
    low, high = wanted.min(), wanted.max()
    for sign in 1, -1:
        for offset in set(wanted - sign * x):
            line = sign * x + offset
            # A step between two distant probes could lie anywhere, so it must pass through both.
            passes = ((line > low) & (line < high)).any() or (low in line and high in line)
            if passes and (np.clip(line, low, high) == wanted).all():
                found = sign * size + offset
                found = computed(max, found, low) if line.min() < low else found
                yield computed(min, found, high) if line.max() > high else found


def _periodic(wanted: Array, x: Array, size: Size) -> Iterator[Any]:
    """What depends on a remainder, as the margins of a strided convolution do."""
    for period in _PERIODS:
        groups = [wanted[x % period == rest] for rest in range(period)]
        if all(len(group) > 1 and len(set(group)) == 1 for group in groups):
            yield computed(operator.getitem, tuple(group[0] for group in groups), size % period)


def _summed(wanted: Array, terms: Sequence[tuple[Array, Size]]) -> Iterator[Any]:
    """Whole multiples of several sizes, as a concatenation gives."""
    columns = np.stack([np.ones_like(wanted), *(x for x, _ in terms)], 1)
    solution = np.linalg.lstsq(columns.astype(float), wanted.astype(float))[0]
    offset, *factors = (round(float(n)) for n in solution)
    if (columns @ np.array([offset, *factors], object) == wanted).all():
        yield offset + sum(n * size for n, (_, size) in zip(factors, terms, strict=True))

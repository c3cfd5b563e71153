"""Sizes that change from call to call, so that one graph and one plan can serve them all.

The library computes with a ``Size`` as with an integer. Arithmetic gives another. Whatever looks at
its value, such as a comparison, leaves a condition on a ``Variable``, and a later call may give
that variable only values which meet all its conditions. So a decision that was once made about a
size stays right for as long as the size exists, and may be cached like any other.
"""

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

_serial = itertools.count().__next__
_by_name: "weakref.WeakValueDictionary[str, Size]" = weakref.WeakValueDictionary()


class Variable:
    """An integer that each call sets. It is bound after those that are older, or not at all."""

    def __init__(self, value: int) -> None:
        self.value = value
        self.serial, self.newest = _serial(), self
        self.conditions: dict[Size, Any] = {}
        """Sizes that depend on no newer variable, and the values that they must keep."""
        self.made: dict[Any, Size] = {}
        """Every such size, so that equal ones are the same object."""
        self._checked: tuple[Any, ...] = ()
        self._check: Callable[[], tuple[Any, ...]] = tuple
        self.size = _polynomial({(self,): 1})

    def admits(self, value: int) -> bool:
        """Take ``value``, and tell whether the conditions hold."""
        self.value = value
        if len(self._checked) != len(self.conditions):
            self._check, self._checked = evaluator(self.conditions), (*self.conditions.values(),)
        try:
            return self._check() == self._checked
        except ArithmeticError:  # an earlier condition would have ruled out this division
            return False


class _Call:
    """A pure function of sizes and plain numbers, which is called again when they change."""

    def __init__(self, function: Callable[..., Any], args: Any, newest: Variable) -> None:
        self.function, self.args, self.newest, self.serial = function, args, newest, _serial()


_Terms = dict[tuple[Variable | _Call, ...], int]
"""A polynomial: the coefficient of each product."""


def _method(operation: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if isinstance(other, np.integer):
            other = int(other)
        if type(other) not in (Size, int, bool, float):
            return NotImplemented
        return operation(other, self) if is_reflected else operation(self, other)

    return method


def _operator(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _method(operation), _method(operation, is_reflected=True)


def _comparison(compare: Callable[[Any, Any], bool]) -> Any:
    return _method(lambda a, b: compare(0, 0) if a is b else computed(compare, a, b).pinned())


def _add(a: Any, b: Any) -> Any:
    if not _are_whole(a, b):
        return computed(operator.add, a, b)
    terms = dict(_terms(a))
    for product, factor in _terms(b).items():
        terms[product] = terms.get(product, 0) + factor
    return _polynomial(terms)


def _multiply(a: Any, b: Any) -> Any:
    if not _are_whole(a, b):
        return computed(operator.mul, a, b)
    terms: _Terms = {}
    for (left, m), (right, n) in itertools.product(_terms(a).items(), _terms(b).items()):
        product = tuple(sorted(left + right, key=operator.attrgetter("serial")))
        terms[product] = terms.get(product, 0) + m * n
    return _polynomial(terms)


def _divide(a: Any, b: Any) -> Any:
    return computed(operator.floordiv, a, b) if (exact := quotient(a, b)) is None else exact


def _remainder(a: Any, b: Any) -> Any:
    return computed(operator.mod, a, b) if quotient(a, b) is None else 0


class Size:
    """A polynomial in variables and in functions of them. In a kernel's C, ``str`` is its name."""

    __slots__ = ("__weakref__", "_name", "is_whole", "newest", "terms")

    def __init__(self, terms: _Terms, newest: Variable) -> None:
        self.terms, self.newest, self._name = terms, newest, ""
        self.is_whole = isinstance(self.value, int)
        """If not, it is one call that gives a float or a tuple, and no algebra is done on it."""

    @property
    def value(self) -> Any:
        """What it is in this call. Nothing that is kept may depend on that, unless it is pinned."""
        return self.at(_value_of)

    def at(self, value_of: Callable[[Variable], Any], call: Any = operator.call) -> Any:
        """Return its value. With ``computed`` as ``call``, the variables may be given sizes."""

        def factor(x: Variable | _Call) -> Any:
            if isinstance(x, Variable):
                return value_of(x)
            return call(x.function, *replaced(x.args, lambda size: size.at(value_of, call)))

        (product, n), *others = self.terms.items()
        if n == len(product) == 1 and not others:
            return factor(product[0])
        return sum(n * math.prod(map(factor, product)) for product, n in self.terms.items())

    def pinned(self) -> Any:
        """Return its value, and make that a condition."""
        conditions = self.newest.conditions
        if self not in conditions:
            conditions[self] = self.value
        return conditions[self]

    __hash__ = object.__hash__
    __index__ = __int__ = pinned
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __add__, __radd__ = _operator(_add)
    __sub__, __rsub__ = _operator(lambda a, b: a + -b)
    __mul__, __rmul__ = _operator(_multiply)
    __floordiv__, __rfloordiv__ = _operator(_divide)
    __mod__, __rmod__ = _operator(_remainder)
    __divmod__, __rdivmod__ = _operator(lambda a, b: (a // b, a % b))
    __truediv__, __rtruediv__ = _operator(lambda a, b: computed(operator.truediv, a, b))
    __pow__, __rpow__ = _operator(lambda a, b: computed(operator.pow, a, b))
    __xor__, __rxor__ = _operator(lambda a, b: computed(operator.xor, a, b))
    __and__, __rand__ = _operator(lambda a, b: computed(operator.and_, a, b))
    __lshift__, __rlshift__ = _operator(lambda a, b: computed(operator.lshift, a, b))
    __rshift__, __rrshift__ = _operator(lambda a, b: computed(operator.rshift, a, b))

    def bit_length(self) -> Any:
        return computed(int.bit_length, self)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return self != 0  # type: ignore[no-any-return]

    def __float__(self) -> float:
        return float(self.pinned())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.pinned(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if any(type(x) not in (Size, np.ndarray) and hasattr(x, "__array_ufunc__") for x in args):
            return NotImplemented  # a box takes it as it is
        plain = (x.pinned() if type(x) is Size else x for x in args)
        return getattr(ufunc, method)(*plain, **options)

    def __repr__(self) -> str:
        return repr(self.value)

    def __str__(self) -> str:
        if not self._name:
            _by_name[name := f"size{_serial()}_"] = self
            self._name = name
        return self._name

    @staticmethod
    def named(name: str) -> "Size":
        return _by_name[name]


NAME = r"size\d+_"
"""The pattern of a size's name."""

_value_of = operator.attrgetter("value")


def _newest(variables: Iterable[Variable]) -> Variable:
    return max(variables, key=operator.attrgetter("serial"))


def _terms(x: Any) -> _Terms:
    return x.terms if type(x) is Size else {(): int(x)}


def _are_whole(*numbers: Any) -> bool:
    return all(x.is_whole if type(x) is Size else type(x) is not float for x in numbers)


def _polynomial(terms: _Terms) -> Any:
    terms = {product: n for product, n in terms.items() if n}
    if not any(terms):
        return terms.get((), 0)
    newest = _newest(x.newest for product in terms for x in product)
    if (key := frozenset(terms.items())) not in newest.made:
        newest.made[key] = Size(terms, newest)
    return newest.made[key]


def quotient(a: Any, b: Any) -> Any:
    """Return ``a // b`` if it leaves no remainder whatever the variables are, or else ``None``."""
    if a is b:
        return 1
    if not _are_whole(a, b):
        return None
    # Long division, from the term of the highest degree.
    rank: Any = lambda term: (len(term[0]), [x.serial for x in term[0]][::-1])  # noqa: E731
    (divisor, n), result = max(_terms(b).items(), key=rank), 0
    while type(a) is Size or a:
        product, m = max(_terms(a).items(), key=rank)
        rest = list(product)
        for x in divisor:
            if x not in rest:
                return None
            rest.remove(x)
        if not n or m % n:
            return None
        term = _polynomial({tuple(rest): m // n})
        result, a = result + term, a - term * b
    return result


def computed(function: Callable[..., Any], *args: Any) -> Any:
    """Return ``function(*args)``, which for sizes is left to each call and sets no condition."""
    if not (sizes := sizes_in(args)):
        return function(*args)
    made = (newest := _newest(size.newest for size in sizes)).made
    if (key := (function, *args, *map(type, args))) not in made:
        made[key] = _polynomial({(_Call(function, args, newest),): 1})
    return made[key]


def exceeds(a: Any, b: Any) -> Any:
    """Return ``a > b`` if that is known, and else a size that is 1 or 0, for a kernel to test."""
    return a > b if is_fixed((a, b)) else computed(int, computed(operator.gt, a, b))


def least(*sizes: Any) -> Any:
    return computed(min, *sizes)


def most(*sizes: Any) -> Any:
    return computed(max, *sizes)


def computed_each(count: int, function: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """As ``computed``, for a function that gives ``count`` numbers."""
    sizes = tuple(dict.fromkeys(sizes_in(args)))
    slots = {size: _Slot(i) for i, size in enumerate(sizes)}
    results = computed(_remembered, _of_sizes(function, replaced(args, slots.__getitem__)), *sizes)
    return tuple(computed(operator.getitem, results, i) for i in range(count))


@dataclass(frozen=True)
class _Slot:
    position: int


@functools.lru_cache(maxsize=4096)
def _of_sizes(function: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any]:
    """Return it as a function of the sizes alone, which are far quicker to look up than all."""

    def filled(x: Any, values: tuple[int, ...]) -> Any:
        if not isinstance(x, tuple):
            return values[x.position] if type(x) is _Slot else x
        parts = [filled(part, values) for part in x]
        return tuple(parts) if type(x) is tuple else type(x)(*parts)

    return lambda *values: function(*filled(args, values))


_remembered = functools.lru_cache(maxsize=1024)(operator.call)


def is_fixed(x: Any) -> bool:
    """Tell whether a number, or all of a flat tuple, is the same in every call."""
    return Size not in map(type, x) if type(x) is tuple else type(x) is not Size


def is_same(a: Any, b: Any) -> bool:
    """Tell whether two sizes, or tuples of them, are equal in every call. It sets no condition."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return a is b or (type(a) is not Size and type(b) is not Size and bool(a == b))


class HasSizes:
    """A value other than a tuple that may hold sizes."""

    __slots__ = ()

    def with_sizes(self, f: Callable[[Any], Any]) -> Any:
        """Return the same with ``f`` applied to each part that may."""
        raise NotImplementedError


def replaced(x: Any, f: Callable[[Size], Any]) -> Any:
    """Apply ``f`` to a size, or to those that ``x`` holds at any depth."""
    if type(x) is Size:
        return f(x)
    if not isinstance(x, tuple):
        return x.with_sizes(lambda part: replaced(part, f)) if isinstance(x, HasSizes) else x
    parts = [replaced(part, f) for part in x]
    return tuple(parts) if type(x) is tuple else type(x)(*parts)


def present(x: Any) -> Any:
    """Return ``x`` with the value that each size in it has in this call."""
    return replaced(x, _value_of)


def sizes_in(x: Any) -> list[Size]:
    found: list[Size] = []
    if type(x) is Size:
        found.append(x)
    elif isinstance(x, tuple):
        for part in x:
            if type(part) is not int:
                found += sizes_in(part)
    elif isinstance(x, HasSizes):
        x.with_sizes(lambda part: found.extend(sizes_in(part)) or part)  # type: ignore[func-returns-value]
    return found


def variables_in(sizes: Iterable[Size]) -> list[Variable]:
    found: dict[Variable, None] = {}
    for size in sizes:
        size.at(lambda variable: found.setdefault(variable) or variable.value)
    return list(found)


def evaluator(sizes: Iterable[Any]) -> Callable[[], tuple[Any, ...]]:
    """Return a function that does what ``present`` would for sizes and tuples, but quickly."""
    names: dict[Any, str] = {}
    scope: dict[str, Any] = {}
    lines: list[str] = []

    def given(x: Any) -> str:
        scope[name := f"given{len(scope)}"] = x
        return name

    def spelt(x: Any) -> str:
        if type(x) is tuple:
            return f"({''.join(spelt(part) + ', ' for part in x)})"
        if isinstance(x, tuple) and sizes_in(x):
            return f"{given(type(x))}{spelt(tuple(x))}"
        if not isinstance(x, Size | Variable | _Call):
            return str(x) if type(x) is int else given(x)
        if x not in names:
            if isinstance(x, Size):
                terms = (
                    [str(n)] * (n != 1 or not p) + [*map(spelt, p)] for p, n in x.terms.items()
                )
                code = " + ".join(map(" * ".join, terms))
            elif isinstance(x, Variable):
                code = f"{given(x)}.value"
            elif x.function is operator.getitem:
                code = "{}[{}]".format(*map(spelt, x.args))
            elif x.function in _INFIX:
                code = _INFIX[x.function].join(map(spelt, x.args))
            else:
                code = f"{given(x.function)}({', '.join(map(spelt, x.args))})"
            if not code.isidentifier():
                lines.append(f"n{len(lines)} = {code}")
            names[x] = code if code.isidentifier() else f"n{len(lines) - 1}"
        return names[x]

    result = spelt(tuple(sizes))
    exec("\n    ".join(["def evaluate():", *lines, f"return {result}"]), scope)
    return scope.pop("evaluate")  # type: ignore[no-any-return]


_INFIX = {
    operator.floordiv: " // ",
    operator.mod: " % ",
    operator.eq: " == ",
    operator.ne: " != ",
    operator.lt: " < ",
    operator.le: " <= ",
    operator.gt: " > ",
    operator.ge: " >= ",
}


@functools.lru_cache(maxsize=4096)
def shape_evaluator(shape: tuple[Any, ...]) -> Callable[[], tuple[int, ...]]:
    return evaluator(shape)
